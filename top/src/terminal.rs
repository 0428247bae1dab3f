//! The terminal, and the loop that waits for a key, a signal, a reply or the next second.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use gpulore_model::Clock;
use gpulore_model::time::SECOND_MS;
use gpulore_query::Answerer;
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use ratatui::crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode};
use ratatui::crossterm::{cursor, execute};
use signal_hook::consts::{
    SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
};
use signal_hook::iterator::Signals;

use crate::app::{App, Part, SAMPLE_DELAY_MS, Task};
use crate::keys::{self, Command};
use crate::source::Reply;
use crate::{Options, screen};

/// Each would otherwise end the process with the terminal still in raw mode.
const ENDING: [i32; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU];
/// A whole frame goes out in one write, so that none is seen half drawn.
const FRAME_BYTES: usize = 64 << 10;

enum Message {
    Input(Event),
    Command(Command),
    Reply(Task, Box<Reply>),
    Failure(io::Error),
}

/// Shows the view on `output`, which is a terminal, until the user or a signal ends it.
pub fn run(answerer: Arc<dyn Answerer>, clock: &dyn Clock, options: Options, output: File) -> io::Result<()> {
    let (sender, messages) = channel();
    watch_signals(&sender)?;
    let mut screen = Screen::open(output)?;
    spawn("keys", &sender, |sender| {
        while sender.send(Message::Input(event::read()?)).is_ok() {}
        Ok(())
    })?;
    let mut workers = Workers { answerer, replies: sender, tasks: HashMap::new() };
    let tick_ms = options.refresh_ms.clamp(1, SECOND_MS);
    let mut size = screen.terminal.size()?;
    let mut app = App::new(options, size.width, clock.now());
    let mut is_urgent = true;
    loop {
        app.view.timeline.now = clock.now();
        app.due().into_iter().try_for_each(|task| workers.give(task))?;
        // Replies that were asked for together are drawn together, unless the user is waiting.
        let mut wait_ms = if is_urgent { 0 } else { app.gathering_ms() };
        if wait_ms == 0 {
            screen.terminal.draw(|frame| screen::draw(&app, frame.buffer_mut()))?;
            wait_ms = tick_ms - (clock.now() - SAMPLE_DELAY_MS).0.rem_euclid(tick_ms);
        }
        let first = messages.recv_timeout(Duration::from_millis(wait_ms.unsigned_abs())).ok();
        is_urgent = app.moment.is_none();
        app.view.timeline.now = clock.now();
        for message in first.into_iter().chain(messages.try_iter()) {
            is_urgent |= !matches!(message, Message::Reply(..));
            let command = match message {
                Message::Input(Event::Key(key)) if key.kind != KeyEventKind::Release => {
                    keys::press(&mut app, key, screen::page_rows(size.height))
                }
                Message::Input(Event::Resize(..)) => Some(Command::Repaint),
                Message::Input(_) => None,
                Message::Command(command) => Some(command),
                Message::Reply(task, reply) => {
                    app.take(&task, *reply);
                    None
                }
                Message::Failure(error) => return Err(error),
            };
            match command {
                None => continue,
                Some(Command::Quit) => return Ok(()),
                Some(Command::Suspend) => {
                    screen.leave();
                    signal_hook::low_level::emulate_default_handler(SIGTSTP)?;
                }
                Some(Command::Repaint) => {}
            }
            screen.enter()?;
            size = screen.terminal.size()?;
            screen.terminal.resize(size.into())?;
            app.resize(size.width);
        }
    }
}

fn watch_signals(sender: &Sender<Message>) -> io::Result<()> {
    let mut signals = Signals::new(ENDING.iter().chain(&[SIGTSTP, SIGCONT, SIGXFSZ]))?;
    let command = |signal| match signal {
        SIGTSTP => Command::Suspend,
        // A limit on file sizes is then a failed write, like a full disk.
        SIGCONT | SIGXFSZ => Command::Repaint,
        _ => Command::Quit,
    };
    spawn("signals", sender, move |sender| {
        let _ = signals.forever().try_for_each(|signal| sender.send(Message::Command(command(signal))).ok());
        Ok(())
    })
}

/// A thread whose failure or panic ends the loop, which would otherwise wait for it for ever.
fn spawn(
    name: &'static str,
    sender: &Sender<Message>,
    work: impl FnOnce(&Sender<Message>) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    let guarded = move || {
        let ended = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&sender)));
        if let Err(error) = ended.unwrap_or_else(|_| Err(io::Error::other(format!("the thread for {name} panicked")))) {
            let _ = sender.send(Message::Failure(error));
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(guarded).map(drop)
}

/// A thread for each part, so that a slow question holds up neither the keys nor the live readings.
struct Workers {
    answerer: Arc<dyn Answerer>,
    replies: Sender<Message>,
    tasks: HashMap<Part, Sender<Task>>,
}

impl Workers {
    fn give(&mut self, task: Task) -> io::Result<()> {
        let worker = match self.tasks.entry(task.part()) {
            Entry::Occupied(worker) => worker.into_mut(),
            Entry::Vacant(place) => {
                let (worker, tasks) = channel::<Task>();
                let answerer = self.answerer.clone();
                spawn("questions", &self.replies, move |replies| {
                    for task in tasks {
                        let reply = task.perform(answerer.as_ref());
                        let _ = replies.send(Message::Reply(task, Box::new(reply)));
                    }
                    Ok(())
                })?;
                place.insert(worker)
            }
        };
        worker.send(task).map_err(|_| io::Error::other("a thread for questions has ended"))
    }
}

/// Dropping it gives the terminal back as it was, also in a panic.
struct Screen {
    terminal: Terminal<CrosstermBackend<BufWriter<File>>>,
    is_alternate: bool,
}

impl Screen {
    fn open(output: File) -> io::Result<Self> {
        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::with_capacity(FRAME_BYTES, output)))?;
        let mut screen = Self { terminal, is_alternate: false };
        screen.enter()?;
        Ok(screen)
    }

    fn enter(&mut self) -> io::Result<()> {
        // After a SIGSTOP the shell has set its own mode, while crossterm still takes the terminal for raw.
        disable_raw_mode()?;
        enable_raw_mode()?;
        if !std::mem::replace(&mut self.is_alternate, true) {
            execute!(self.terminal.backend_mut(), EnterAlternateScreen)?;
        }
        Ok(())
    }

    /// The terminal may be gone, and then there is nothing to restore.
    fn leave(&mut self) {
        self.is_alternate = false;
        let _ = disable_raw_mode();
        let _ = execute!(self.terminal.backend_mut(), LeaveAlternateScreen, cursor::Show);
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}
