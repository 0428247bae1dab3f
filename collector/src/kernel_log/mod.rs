//! The driver's errors in the kernel log. Some, such as a GPU that falls off the bus, may show nowhere else.
//!
//! The log is read from the start of this boot, whether or not the driver works. A cursor in a memo keeps a restart
//! from reading a line twice.

mod line;
mod reader;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{Cause, Event, EventKind, Timestamp};

use crate::bus::BusAddress;
use crate::context::Context;
use crate::events::Reporter;
use crate::source::Source;
use crate::state::Tracker;
use line::Position;
use reader::{Next, Reader};

/// In one poll, so that an endless flood cannot keep the cursor from being saved.
const MAX_RECORDS: usize = 200_000;
/// That wait to be matched with jobs.
const MAX_OOM_KILLS: usize = 4096;
const MEMO: &str = "collector.kernel_log";

pub(crate) struct KernelLog {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    reader: Option<Reader>,
    /// The last line that gave an event, and the boot that it is from.
    cursor: Option<(Option<String>, Position)>,
    overruns: u64,
}

impl Source for KernelLog {
    const NAME: &str = gpulore_model::SourceHealth::KERNEL_LOG;
    const PERIOD: Duration = Duration::from_millis(250);

    fn poll(&mut self) -> Result<String, String> {
        // A line names its GPU by an address, which is known only once the GPUs have been found.
        let outcome = if self.tracker.await_settled() { self.read() } else { Ok(()) };
        let path = self.context.settings.kernel_log.display();
        match outcome {
            Ok(()) if self.overruns == 0 => Ok(format!("XIDs come from {path}")),
            Ok(()) => Ok(format!("XIDs come from {path}; times that it overwrote unread lines: {}", self.overruns)),
            Err(error) => Err(format!(
                "{path} cannot be read: {error}. It takes CAP_SYSLOG or kernel.dmesg_restrict=0, and in a container \
                 the device itself"
            )),
        }
    }

    fn finish(&mut self) {
        if self.reader.is_some() {
            _ = self.read();
        }
    }
}

impl KernelLog {
    pub(crate) fn new(context: Arc<Context>, tracker: Arc<Tracker>) -> Self {
        Self { cursor: context.outlet.recall(MEMO), reader: None, overruns: 0, context, tracker }
    }

    fn open(&self) -> io::Result<Reader> {
        let mut reader = Reader::open(&self.context.settings.kernel_log)?;
        if reader.is_file {
            reader.skip_earlier_boots(self.context.clock.awake(), self.cursor.as_ref().map(|cursor| cursor.1))?;
        }
        Ok(reader)
    }

    fn read(&mut self) -> io::Result<()> {
        let mut reader = self.reader.take().map_or_else(|| self.open(), Ok)?;
        let before = self.cursor.clone();
        let outcome = self.take_records(&mut reader);
        if self.cursor != before {
            self.context.outlet.remember(MEMO, &self.cursor);
            self.context.events.lock().flush();
        }
        outcome?;
        if !(reader.is_file && reader.was_rotated(&self.context.settings.kernel_log)?) {
            self.reader = Some(reader);
        }
        Ok(())
    }

    fn take_records(&mut self, reader: &mut Reader) -> io::Result<()> {
        for _ in 0..MAX_RECORDS {
            match reader.next()? {
                Next::Record(record) => {
                    if let Some((position, message)) = line::split(&record)
                        && (reader.caught_up || !self.was_taken(position))
                    {
                        self.take(position, self.time_of(position, reader), message);
                    }
                }
                Next::Overrun => self.overruns += 1,
                Next::NothingYet => break,
            }
        }
        Ok(())
    }

    fn take(&mut self, position: Position, at: Timestamp, message: &str) {
        if let Some(event) = line::event(at, message) {
            self.cursor = Some((self.context.boot_id.clone(), position));
            self.record(event);
        } else if let Some(pid) = line::oom_victim(message).filter(|_| self.context.in_host_pid_namespace) {
            let mut kills = self.context.oom_kills.lock();
            if kills.len() < MAX_OOM_KILLS {
                kills.push((pid, at));
            }
        }
    }

    fn was_taken(&self, position: Position) -> bool {
        self.cursor.as_ref().is_some_and(|(boot_id, last)| {
            *boot_id == self.context.boot_id && position.sequence <= last.sequence && position.awake_us <= last.awake_us
        })
    }

    fn time_of(&self, position: Position, reader: &Reader) -> Timestamp {
        let now = self.context.now();
        // The kernel's own clock drifts over months, so a record that has just arrived is better dated now.
        if reader.caught_up && !reader.is_file {
            return now.wall;
        }
        let age = now.awake.saturating_sub(Duration::from_micros(position.awake_us));
        (now.wall - age.as_millis() as i64).max(Timestamp::EPOCH)
    }

    fn record(&self, mut event: Event) {
        let access = &self.context.settings.access;
        if access.hide_processes {
            event.pid = None;
            event.process_name = None;
        }
        let bus = event.pci_bus_id.as_deref().and_then(BusAddress::parse);
        let gpu = bus.and_then(|bus| self.tracker.read(|machine| machine.gpu_at(bus)));
        if gpu.is_none() && event.cause() != Some(Cause::NvSwitch) {
            // It may be of a GPU that is not to be shown.
            if access.gpus.is_some() {
                return;
            }
            if let Some(bus) = bus {
                event.message += &format!(" It came from PCI {bus}, where no known GPU is.");
            }
        }
        let mut events = self.context.events.lock();
        if event.kind == EventKind::Xid {
            events.xid(gpu.as_ref(), Reporter::KernelLog, event);
        } else {
            events.raise(gpu.as_ref(), event);
        }
    }
}
