//! The lines around the tables: which moment is shown, how the host is doing, and the keys.

use std::collections::{BTreeSet, HashMap};

use gpulore_model::Timestamp;
use gpulore_model::time::{SECOND_MS, format_duration_ms};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::parts::{gib, known, meter, put, strain_colour, time_of_day};
use crate::app::App;
use crate::source::HostLoad;
use crate::view::{GpuKey, Prompt};

/// Readings that have been awaited this long are no longer called live.
const PATIENCE_MS: i64 = 3 * SECOND_MS;

pub(super) fn heading(app: &App, area: Rect, buffer: &mut Buffer) {
    let timeline = &app.view.timeline;
    let gpus = app.moment.as_ref().map(|moment| moment.gpus.as_ref());
    let answer = gpus.and_then(Result::ok);
    let sampled_at = answer.and_then(|answer| answer.sampled.sampled_at);
    let ago = |at: Timestamp| format_duration_ms(Timestamp(timeline.now - at).floor(SECOND_MS).0.max(SECOND_MS));
    let (state, colour) = match (app.shown_at(), gpus) {
        (Some(at), _) => (format!("PAST, {} ago", ago(at)), Color::Yellow),
        (None, None) => ("STARTING".into(), Color::Reset),
        (None, Some(Err(_))) => ("NO READINGS".into(), Color::Red),
        _ if app.waited_ms() >= PATIENCE_MS => {
            (format!("NO ANSWER for {}", ago(timeline.now - app.waited_ms())), Color::Red)
        }
        _ => ("LIVE".into(), Color::Green),
    };
    let at = app.shown_at().or(sampled_at).unwrap_or(timeline.now);
    let mut line =
        Line::from(vec![format!(" {state} ").fg(colour).reversed().bold(), format!(" {}", at.to_local()).bold()]);
    let is_on_its_way = app.shown_at() != timeline.at();
    let of_hosts = (app.hosts.len() > 1).then(|| format!("{} hosts", app.hosts.len()));
    let host = app.only_host().or(app.view.host.as_deref()).map(String::from).or(of_hosts);
    let older_sample = sampled_at.filter(|&sampled_at| at - sampled_at >= SECOND_MS);
    let after = [
        answer.filter(|answer| answer.simulated).map(|_| "  SIMULATED".magenta().bold()),
        is_on_its_way.then(|| format!("  → {}", timeline.at().map_or("now".into(), time_of_day)).into()),
        host.map(|host| format!("  {host}").bold()),
        older_sample.map(|at| format!("  sampled at {}", time_of_day(at)).dim()),
    ];
    let zone = format!(" {}", app.options.zone).dim();
    let after: Vec<Span> = after.into_iter().flatten().collect();
    if line.width() + zone.width() + after.iter().map(Span::width).sum::<usize>() <= usize::from(area.width) {
        line.push_span(zone);
    }
    line.extend(after);
    with_aside(line, app.driver.as_slice(), area, buffer);
}

/// Writes `line`, and at the right the first of `asides` that fits beside it.
fn with_aside(line: Line, asides: &[String], area: Rect, buffer: &mut Buffer) {
    let mut asides = asides.iter().map(|aside| Line::from(aside.as_str()).dim().right_aligned());
    if let Some(aside) = asides.find(|aside| line.width() + 2 + aside.width() <= usize::from(area.width)) {
        put(aside, area, buffer);
    }
    put(line, area, buffer);
}

pub(super) fn host(app: &App, area: Rect, buffer: &mut Buffer) {
    let mut line = Line::default();
    if app.only_host().is_some() {
        let unknown = HostLoad::default();
        let load = app.host_load().unwrap_or(&unknown);
        let width = (area.width / 13).min(20);
        let fullness = load.memory_used_mib.zip(load.memory_total_mib).map(|(used, total)| used / total);
        line.push_span(" CPU ");
        line.extend(meter(load.cpu_percent.map(|percent| percent / 100.0), width, Color::Green));
        line.push_span(format!(" {:>4}  RAM ", known(load.cpu_percent.map(|percent| format!("{percent:.0}%")))));
        line.extend(meter(fullness, width, strain_colour(fullness.unwrap_or(0.0), 0.85, 0.95)));
        let total = load.memory_total_mib.map(|mib| format!("/{}", gib(mib))).unwrap_or_default();
        line.push_span(format!(" {}", known(load.memory_used_mib.map(|mib| format!("{}{total} GiB", gib(mib))))));
    } else if app.hosts.len() > 1 {
        line.push_span(" h shows one host at a time".dim());
    }
    with_aside(line, &totals(app), area, buffer);
}

/// `8 × H100, 4100 W`, and shorter forms of that. A GPU counts once, however many MIG instances it has.
fn totals(app: &App) -> Vec<String> {
    let physical: HashMap<_, _> = app.devices().iter().map(|device| (GpuKey::physical(&device.gpu), device)).collect();
    let count = physical.len();
    let watts = physical.values().filter_map(|device| device.power_draw_watts).reduce(i64::saturating_add);
    let power = watts.map(|watts| format!(", {watts} W")).unwrap_or_default();
    let models: BTreeSet<_> = physical.values().map(|device| device.gpu.model()?.split(" MIG ").next()).collect();
    let named = models.first().copied().flatten().filter(|_| models.len() == 1);
    let named = named.into_iter().flat_map(|model| [model, model.split(' ').next().unwrap_or(model)]);
    let plain = (count > 0).then(|| format!("{count} GPU{}{power}", if count > 1 { "s" } else { "" }));
    named.map(|model| format!("{count} × {model}{power}")).chain(plain).collect()
}

/// `page_rows` is how many lines of a page are on the screen.
pub(super) fn keys(app: &App, page_rows: u16, area: Rect, buffer: &mut Buffer) {
    let view = &app.view;
    let line = if let Some((prompt, text)) = &view.prompt {
        let label = if *prompt == Prompt::Time { "Go to (03:12, 2h ago, yesterday 22:00): " } else { "Filter: " };
        Line::from(vec![label.bold(), text.as_str().into(), " ".reversed()])
    } else if let Some(message) = &view.message {
        Line::from(message.as_str()).yellow().bold()
    } else if view.jump.is_some() {
        Line::from("Looking for an event…")
    } else if let Some((_, first)) = view.page {
        let below =
            app.page_text().map_or(0, |text| text.lines().count()).saturating_sub(first + usize::from(page_rows));
        let scroll = if below > 0 { format!("scroll ({below} more)") } else { "scroll".into() };
        hints(&[("Esc", "back"), ("↑↓", scroll.as_str())], area.width)
    } else {
        let now = ("n", "now");
        let mut keys = vec![("←→", "time"), ("↑↓", "zoom"), ("e", "event"), now, ("j k", "select"), ("Enter", "job")];
        keys.retain(|key| *key != now || view.timeline.at().is_some());
        keys.extend([("/", "filter"), ("s", "sort"), ("g", "GPU"), ("m", "metric"), ("t", "go to"), ("f", "findings")]);
        hints(&keys, area.width)
    };
    put(line, area, buffer);
}

/// As many of `keys` as fit before the two that are always shown.
fn hints(keys: &[(&str, &str)], width: u16) -> Line<'static> {
    let hint = |(key, meaning): &(&str, &str)| Line::from(vec![format!(" {key} ").bold(), format!("{meaning} ").dim()]);
    let always = [("?", "keys"), ("q", "quit")].each_ref().map(hint);
    let mut used: usize = always.iter().map(Line::width).sum();
    let fits = |hint: &Line| {
        used += hint.width();
        used <= usize::from(width)
    };
    keys.iter().map(hint).take_while(fits).chain(always).flatten().collect()
}
