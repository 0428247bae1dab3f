//! Events: those that nodes export a point for, and the starts and exits that their process series show.

use std::cmp::Reverse;
use std::collections::HashMap;

use gpulore_model::exported::{self, key};
use gpulore_model::text::inert;
use gpulore_model::time::DAY_MS;
use gpulore_model::{
    Event, EventKind, EventQuery, EventRecord, Label, Page, ReadError, Severity, Subject, Timestamp, Window,
};

use super::context::Context;
use super::inventory::Selection;
use super::moments::LIST_INTERVAL_MS;
use super::names::selector;
use super::processes::{describe, described, newest};
use crate::transport::{Fold, Labels, Row, time_of};

/// Up to this many events, all are read. Past it, the backend counts them and only the newest are.
const FEW: usize = 2000;
/// How long after a window the ends of its episodes are looked for.
const ENDS_WITHIN_MS: i64 = DAY_MS;

pub fn read(context: &Context, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
    if query.gpus.is_empty() || query.window.start >= context.api.now {
        return Ok(Page::default());
    }
    let selection = context.inventory()?.select(&query.gpus, query.window);
    let exported = exported_events(context, query, &selection)?;
    let derived = process_events(context, query, &selection)?;
    let mut items: Vec<_> = exported.items.into_iter().chain(derived.items).collect();
    items.sort_by_cached_key(|EventRecord { subject, event, .. }| {
        (Reverse(event.at), Reverse(subject.gpu().is_some()), subject.clone(), event.kind, event.xid, event.pid)
    });
    items.truncate(query.limit);
    Ok(Page { total: exported.total + derived.total, items })
}

fn exported_events(
    context: &Context,
    query: &EventQuery,
    selection: &Selection,
) -> Result<Page<EventRecord>, ReadError> {
    if !query.kinds.is_empty() && query.kinds.iter().all(|kind| kind.is_about_a_process()) {
        return Ok(Page::default());
    }
    let inventory = context.inventory()?;
    let window = query.window;
    let severities =
        [Severity::Info, Severity::Warning, Severity::Critical].into_iter().filter(|&it| it >= query.min_severity);
    let mut matchers = selection.matchers.clone().any_of(key::SEVERITY, severities.map(exported::word));
    if !query.kinds.is_empty() {
        matchers = matchers.any_of(key::KIND, query.kinds.iter().map(exported::word));
    }
    let all = selector(exported::EVENT).and(&matchers);

    // An event's point has its own time, not a step's end, so the range begins just before the window.
    let starts = all.clone().equal(key::EDGE, exported::FIRST);
    let length_ms = window.length_ms() + 1;
    let count = format!("sum({})", starts.over(Fold::Count, length_ms));
    // The newest events all belong to the series whose last events are newest.
    let newest = format!("min(topk({}, {}))", query.limit.clamp(1, 1_000_000), starts.over(Fold::Max, length_ms));
    let series = format!("count({})", starts.over(Fold::Count, length_ms));
    let [count, newest, series] =
        context.api.each([count, newest, series], window.end - 1)?.map(|rows| rows.first().and_then(Row::value));
    let count = count.filter(|&count| selection.is_exact && count > FEW as f64);
    let since = count.and(newest).filter(|_| series >= Some(query.limit as f64)).map_or(window.start, time_of);

    let until = (window.end + ENDS_WITHIN_MS).min(context.api.now);
    let mut events: HashMap<_, EventRecord> = HashMap::new();
    for row in context.api.query(&all.range(until - since + 2, 0), until)? {
        let Some(subject) = inventory.selected(&row.labels, selection) else { continue };
        let is_end = row.labels.get(key::EDGE) == Some(exported::LAST);
        for (stamp, began) in row.points() {
            let Some(mut event) = describe_event(&row.labels, time_of(began)) else { continue };
            event.ended_at = is_end.then_some(stamp);
            let identity = (subject.clone(), event.at, event.kind, event.reason.clone(), event.xid);
            if events.get(&identity).is_none_or(|known| known.event.ended_at < event.ended_at) {
                events.insert(identity, EventRecord { subject: subject.clone(), event, process: None });
            }
        }
    }
    let reaches_in =
        |event: &Event| event.at < window.end && (event.at >= window.start || event.ended_at > Some(window.start));
    let items: Vec<_> = events.into_values().filter(|record| reaches_in(&record.event)).collect();
    Ok(Page { total: items.len().max(count.unwrap_or_default() as usize), items })
}

fn describe_event(labels: &Labels, at: Timestamp) -> Option<Event> {
    let message = inert(&labels.get(key::MESSAGE).unwrap_or_default().chars().take(1000).collect::<String>());
    Some(Event {
        reason: labels.text(key::REASON),
        count: labels.parsed(key::COUNT).unwrap_or(1),
        action: labels.word(key::ACTION),
        pci_bus_id: labels.text(key::PCI_BUS_ID),
        xid: labels.parsed(key::XID),
        pid: labels.parsed(key::PID),
        process_name: labels.text(Label::Name.attribute()),
        ..Event::new(at, labels.word(key::KIND)?, labels.word(key::SEVERITY)?, message)
    })
}

fn process_events(
    context: &Context,
    query: &EventQuery,
    selection: &Selection,
) -> Result<Page<EventRecord>, ReadError> {
    let wants = |kind| query.wants(kind, Severity::Info);
    if !wants(EventKind::ProcessStarted) && !wants(EventKind::ProcessExited) {
        return Ok(Page::default());
    }
    // One step on shows who outlived the window.
    let inventory = context.inventory()?;
    let stamps =
        Window::new(query.window.start, (query.window.end + 2 * inventory.step_ms(&query.gpus)).min(context.api.now));
    let seen = selector(exported::PROCESS_SEEN).and(&selection.matchers);
    let rows = context.api.query(&seen.folded(Fold::Max, stamps.length_ms(), &described()), stamps.end)?;
    let mut items = Vec::new();
    for ((gpu, pid, first_seen), (last_seen, labels)) in newest(inventory, &rows) {
        let has_exited = inventory.device(gpu)?.last_seen.is_some_and(|seen| seen - last_seen > LIST_INTERVAL_MS);
        let edges = [
            (EventKind::ProcessStarted, Some(first_seen), "A process was first seen on the GPU."),
            (EventKind::ProcessExited, has_exited.then_some(last_seen), "A process had left the GPU."),
        ];
        for (kind, at, message) in edges.into_iter().filter(|edge| selection.has(gpu) && wants(edge.0)) {
            let Some(at) = at.filter(|&at| query.window.contains(at)) else { continue };
            let process = describe(labels);
            let process_name = process.name.clone();
            let event = Event { pid: Some(pid), process_name, ..Event::new(at, kind, Severity::Info, message) };
            items.push(EventRecord { subject: Subject::Gpu(gpu), event, process: Some(process) });
        }
    }
    Ok(Page { total: items.len(), items })
}
