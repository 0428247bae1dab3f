//! What each key does.

use gpulore_model::text::MAX_NAME_CHARS;
use gpulore_model::time::{SECOND_MS, parse_time};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::app::App;
use crate::processes::report_of;
use crate::view::{Edge, GpuKey, Jump, Page, Place, Prompt};

/// It fits a terminal of 80 by 24.
pub(crate) const HELP: &str = "\
Time       Left Right   one column back or on; with Shift, ten
           PgUp PgDn    half a chart back or on
           , .          one second back or on
           Up Down      zoom in or out (also + and -)
           e E          the event before or after, such as an XID
           p P          the start or exit of a process before or after
           t            go to a time, such as 03:12 or yesterday 22:00
           n End        back to now
           Home a       the first recorded second; all that is recorded
           Space        hold this second, or go on
GPUs       g G  0-9     choose a GPU for the charts and the processes
           h H          the next or previous host of a fleet
           m            chart utilization, memory, power, temperature or CPU
           c            hide or show the large charts
Processes  j k  Tab     select one
           Enter        the report on its job
           s r          sort by the next column; reverse the order
           / u          filter by user, job, program or PID; only your own
Lists      f l J        the findings, events or jobs of the day up to then
           i            every reading of the chosen GPU
Always     Esc          close a list, or show everything again
           q            leave (gpulore top only reads: no key changes anything)
";

/// What only the terminal can do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Command {
    Quit,
    Suspend,
    Repaint,
}

/// `page_rows` is how many lines of a page are on the screen.
pub(crate) fn press(app: &mut App, key: KeyEvent, page_rows: usize) -> Option<Command> {
    app.view.message = None;
    if key.modifiers.contains(KeyModifiers::CONTROL) {
        match key.code {
            // Ctrl-\ arrives as Ctrl-4.
            KeyCode::Char('c' | '4') => return Some(Command::Quit),
            KeyCode::Char('z') => return Some(Command::Suspend),
            KeyCode::Char('l') => return Some(Command::Repaint),
            // What some terminals send for Backspace and Enter.
            KeyCode::Char('h') => return press(app, KeyCode::Backspace.into(), page_rows),
            KeyCode::Char('j') => return press(app, KeyCode::Enter.into(), page_rows),
            KeyCode::Char(_) => return None,
            _ => {}
        }
    }
    if app.view.prompt.is_some() {
        type_in(app, key.code);
    } else if matches!(key.code, KeyCode::Char('q' | 'Q')) {
        return Some(Command::Quit);
    } else if app.view.page.is_some() {
        in_page(app, key.code, page_rows);
    } else if !in_time(app, key) {
        on_main_screen(app, key.code);
    }
    None
}

/// False for a key that has nothing to do with time.
fn in_time(app: &mut App, key: KeyEvent) -> bool {
    let view = &mut app.view;
    let timeline = &mut view.timeline;
    let before = timeline.at();
    let stride = if key.modifiers.is_empty() { 1 } else { 10 };
    match key.code {
        KeyCode::Left => timeline.move_by(-stride, timeline.step_ms()),
        KeyCode::Right => timeline.move_by(stride, timeline.step_ms()),
        KeyCode::PageUp => timeline.turn_page(-1),
        KeyCode::PageDown => timeline.turn_page(1),
        KeyCode::Char(',') => timeline.move_by(-1, SECOND_MS),
        KeyCode::Char('.') => timeline.move_by(1, SECOND_MS),
        KeyCode::Up | KeyCode::Char('+' | '=') => timeline.zoom_by(-1),
        KeyCode::Down | KeyCode::Char('-') => timeline.zoom_by(1),
        KeyCode::Char(' ') if before.is_none() => {
            let shown = app.moment.as_ref().and_then(|moment| moment.gpus.as_ref().ok()?.sampled.sampled_at);
            timeline.go_to(shown.unwrap_or(timeline.now).min(timeline.now - 1));
        }
        KeyCode::Char('n' | ' ') | KeyCode::End => {
            timeline.follow();
            view.note_move();
        }
        KeyCode::Home | KeyCode::Char('a') => {
            view.note_move();
            view.edge = Some(if key.code == KeyCode::Home { Edge::First } else { Edge::Last });
        }
        KeyCode::Char(letter @ ('e' | 'E' | 'p' | 'P')) => {
            let from = view.event.as_ref().map_or(Place::before(before.unwrap_or(timeline.now)), Place::of);
            let of_processes = letter.eq_ignore_ascii_case(&'p');
            view.jump = Some(Jump { from, is_backwards: letter.is_lowercase(), of_processes });
        }
        _ => return false,
    }
    if view.timeline.at() != before {
        view.note_move();
    }
    true
}

fn on_main_screen(app: &mut App, key: KeyCode) {
    let view = &mut app.view;
    match key {
        KeyCode::Char('t') => view.prompt = Some((Prompt::Time, String::new())),
        KeyCode::Char('/') => view.prompt = Some((Prompt::Filter, view.processes.filter.clone())),
        KeyCode::Char('m') => view.charted = view.charted.next(),
        KeyCode::Char('c') => view.shows_charts ^= true,
        KeyCode::Char('r') => view.processes.is_reversed ^= true,
        KeyCode::Char('s') => {
            view.processes.sort = view.processes.sort.next();
            view.processes.is_reversed = false;
        }
        KeyCode::Char('u') if app.options.user.is_none() => view.message = Some("Your user name is not known.".into()),
        KeyCode::Char('u') => view.processes.user = view.processes.user.take().xor(app.options.user.clone()),
        KeyCode::Char('j') | KeyCode::Tab => select_process(app, 1),
        KeyCode::Char('k') | KeyCode::BackTab => select_process(app, -1),
        KeyCode::Char(letter @ ('g' | 'G')) => {
            let place = in_turn(app.chosen_place(), app.devices().len(), letter == 'g');
            choose_gpu(app, place);
        }
        KeyCode::Char(digit @ '0'..='9') => {
            // The same digit goes on through a GPU's MIG instances, and then back to all.
            let mut places = app.chosen_place().map_or(0, |place| place + 1)..app.devices().len();
            let is_its = |place: &usize| app.devices()[*place].gpu.index == digit.to_digit(10);
            if !app.chosen_place().is_some_and(|place| is_its(&place)) {
                places.start = 0;
            }
            let place = places.find(is_its);
            choose_gpu(app, place);
        }
        KeyCode::Char(letter @ ('h' | 'H')) if app.hosts.len() > 1 => {
            let place = app.hosts.iter().position(|host| Some(host) == view.host.as_ref());
            let of_the_gpu = view.gpu.as_ref().and_then(|gpu| gpu.host.clone()).filter(|_| place.is_none());
            let next = in_turn(place, app.hosts.len(), letter == 'h').map(|place| app.hosts[place].clone());
            app.choose_host(of_the_gpu.or(next));
        }
        KeyCode::Esc => {
            view.gpu = None;
            view.processes.user = None;
            view.processes.filter.clear();
            if view.host != app.options.host {
                app.choose_host(app.options.host.clone());
            }
        }
        _ => app.view.page = page_for(app, key).map(|page| (page, 0)),
    }
}

fn page_for(app: &App, key: KeyCode) -> Option<Page> {
    match key {
        KeyCode::Char('?' | 'h') | KeyCode::F(1) => Some(Page::Keys),
        KeyCode::Char('f') => Some(Page::Findings),
        KeyCode::Char('l') => Some(Page::Events),
        KeyCode::Char('J') => Some(Page::Jobs),
        KeyCode::Char('i') => {
            let device = app.devices().get(app.chosen_place().unwrap_or(0))?;
            Some(Page::Readings(GpuKey::of(&device.gpu)))
        }
        KeyCode::Enter => {
            let rows = app.processes();
            rows.get(app.view.processes.selected_place(&rows)).copied().map(report_of)
        }
        _ => None,
    }
}

/// The place after or before `place` among `count`, where `None` stands for all and comes between last and first.
fn in_turn(place: Option<usize>, count: usize, is_forwards: bool) -> Option<usize> {
    let next =
        if is_forwards { Some(place.map_or(0, |place| place + 1)) } else { place.unwrap_or(count).checked_sub(1) };
    next.filter(|&next| next < count)
}

fn choose_gpu(app: &mut App, place: Option<usize>) {
    app.view.gpu = place.map(|place| GpuKey::of(&app.devices()[place].gpu));
}

fn select_process(app: &mut App, places: isize) {
    let Some(Ok(answer)) = app.moment.as_ref().map(|moment| &moment.processes) else { return };
    let rows = app.view.processes.list(&answer.processes.items, app.view.gpu.as_ref());
    app.view.processes.select_by(&rows, places);
}

fn in_page(app: &mut App, key: KeyCode, rows: usize) {
    let last = app.page_text().map_or(0, |text| text.lines().count()).saturating_sub(rows);
    let other = page_for(app, key).filter(|_| key != KeyCode::Enter);
    let Some((page, first)) = app.view.page.take() else { return };
    let first = match key {
        KeyCode::Up | KeyCode::Char('k') => first.saturating_sub(1),
        KeyCode::Down | KeyCode::Char('j') => first + 1,
        KeyCode::PageUp => first.saturating_sub(rows),
        KeyCode::PageDown | KeyCode::Char(' ') => first + rows,
        KeyCode::Home => 0,
        KeyCode::End => last,
        // The key that opened a page closes it, as does any that has no meaning here.
        _ => return app.view.page = other.filter(|other| *other != page).map(|other| (other, 0)),
    };
    app.view.page = Some((page, first.min(last)));
}

fn type_in(app: &mut App, key: KeyCode) {
    let view = &mut app.view;
    let Some((prompt, mut text)) = view.prompt.take() else { return };
    match key {
        KeyCode::Char(c) if text.chars().count() < MAX_NAME_CHARS => text.push(c),
        KeyCode::Backspace => drop(text.pop()),
        KeyCode::Esc => text.clear(),
        _ => {}
    }
    if prompt == Prompt::Filter {
        view.processes.filter = text.clone();
    }
    if !matches!(key, KeyCode::Enter | KeyCode::Esc) {
        view.prompt = Some((prompt, text));
    } else if prompt == Prompt::Time && !text.trim().is_empty() {
        match parse_time(&text, view.timeline.now) {
            Ok(time) if time.at > view.timeline.now => view.message = Some("That time is yet to come.".into()),
            Ok(time) => {
                view.timeline.go_to(time.at);
                view.note_move();
            }
            Err(error) => view.message = Some(error.to_string()),
        }
    }
}
