//! The last pass over a CSV, on several cores.
//!
//! Most of the time goes into cutting lines into cells and reading their numbers. For a line that is plainly a row,
//! that needs nothing but the header above it. So each worker parses a chunk ahead, as if the head's last header still
//! held, and then waits for its turn to hand the rows to the reader in order. Any other line, and any row under another
//! header, is read by the reader itself in that turn.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::reader::Reader;
use super::row::Row;
use super::walk::PlainRows;
use crate::error::LogError;
use crate::intake::Intake;
use crate::shapes::shape::Progress;
use crate::text::{self, Line, Text};

/// A third of the work is done in turn, so more workers would only wait.
const WORKERS: usize = 3;

/// What only one worker has at a time.
struct Turn<'t, 'a> {
    reader: &'t mut Reader,
    intake: &'t mut Intake<'a>,
    progress: Progress,
    line_number: u64,
}

struct Ahead<'a> {
    line: Line<'a>,
    is_parsed: bool,
    row: Row<'a>,
}

pub fn read(text: &mut Text, reader: &mut Reader, intake: &mut Intake) -> Result<(), LogError> {
    let name = intake.name.clone();
    let mut turn = Turn { reader, intake, progress: Progress::default(), line_number: 0 };
    text.head().try_for_each(|line| turn.take(line, None))?;
    if text.is_all_in_head() {
        return Ok(());
    }
    let plain = turn.reader.plain_rows();
    thread::scope(|scope| {
        let (mut passes, turns): (Vec<_>, Vec<_>) = (0..WORKERS).map(|_| mpsc::channel()).unzip();
        let _ = passes[0].send(turn);
        passes.rotate_left(1);
        let mut queues = Vec::new();
        let mut workers = Vec::new();
        for (turns, next) in turns.into_iter().zip(passes) {
            let (queue, chunks) = mpsc::sync_channel(2);
            let worker = thread::Builder::new().spawn_scoped(scope, || work(plain.as_ref(), chunks, turns, next));
            workers.push(worker.map_err(|cause| LogError::Read { file: name.clone(), cause })?);
            queues.push(queue);
        }
        for queue in queues.iter().cycle() {
            let Some(chunk) = text.next_below_head()? else { break };
            // A worker that has refused the file takes no more.
            if queue.send(chunk).is_err() {
                break;
            }
        }
        drop(queues);
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn work<'t, 'a>(
    plain: Option<&PlainRows>,
    chunks: Receiver<String>,
    turns: Receiver<Turn<'t, 'a>>,
    next: Sender<Turn<'t, 'a>>,
) -> Result<(), LogError> {
    let mut spare = Vec::new();
    for chunk in chunks {
        let mut lines = emptied(spare);
        lines.extend(text::lines(&chunk, 0).map(|line| Ahead { line, is_parsed: false, row: Row::default() }));
        for ahead in &mut lines {
            ahead.is_parsed = plain.is_some_and(|plain| plain.parse(ahead.line.text, &mut ahead.row));
        }
        // The turn never comes once another worker has refused the file.
        let Ok(mut turn) = turns.recv() else { break };
        for ahead in &lines {
            turn.take(ahead.line, plain.zip(ahead.is_parsed.then_some(&ahead.row)))?;
        }
        let _ = next.send(turn);
        spare = emptied(lines);
    }
    Ok(())
}

/// The same memory, for the lines of another chunk. New memory would cost more than the parsing does.
fn emptied<'b>(lines: Vec<Ahead<'_>>) -> Vec<Ahead<'b>> {
    lines.into_iter().map_while(|_| None).collect()
}

impl Turn<'_, '_> {
    fn take(&mut self, line: Line, parsed: Option<(&PlainRows, &Row)>) -> Result<(), LogError> {
        self.line_number += 1;
        let line = Line { number: self.line_number, ..line };
        self.progress.take(line, self.intake, |intake| match parsed {
            Some((plain, row)) => self.reader.take_parsed(line, plain, row, intake),
            None => self.reader.take(line, intake),
        })
    }
}
