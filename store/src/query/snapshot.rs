//! The store at one moment: its segments, and what else the head held then.

use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{Gpu, GpuId, Subject, Timestamp, Window};

use crate::codec::time::ALL_TIMES;
use crate::error::Result;
use crate::segment::head::HeadState;
use crate::segment::reader::{Damage, Segments};

/// The store at one moment.
pub(crate) struct Snapshot {
    pub segments: Segments<'static>,
    pub head: HeadState,
}

impl Snapshot {
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let mut gpus = Vec::new();
        for (number, row) in self.head.inventory.rows().filter(|(_, row)| !row.is_host()) {
            let span = self.segments.span(number)?;
            // Nothing is left of these but the name.
            if span.is_none() && (row.host.is_some() || row.is_mig() && row.displaced) {
                continue;
            }
            gpus.push(Gpu {
                id: GpuId(number),
                host: row.host.clone().unwrap_or_else(|| self.head.inventory.host_name.clone()),
                info: row.info(),
                displaced: row.displaced,
                imported: row.host.is_some(),
                retired: row.retired,
                recorded: span
                    .map(|span| Window::new(Timestamp(span.first_at), Timestamp(span.last_at + span.interval))),
                interval_ms: span.map_or(SECOND_MS, |span| span.interval),
            });
        }
        Ok(gpus)
    }

    /// The number by which a subject's rows are keyed. Of hosts, only this machine has series.
    pub fn number_of(&self, subject: &Subject) -> Option<u32> {
        match subject {
            Subject::Gpu(gpu) => Some(gpu.0),
            Subject::Host(name) => {
                self.head.inventory.host_number().filter(|_| **name == *self.head.inventory.host_name)
            }
        }
    }

    /// A sentence for a stretch that could not be read.
    pub fn describe(&self, damage: &Damage) -> String {
        let times = damage.first_hour * HOUR_MS..(damage.last_hour + 1) * HOUR_MS;
        let what = damage.gpu.map_or("the events, findings or accounts of jobs".into(), |gpu| {
            format!("the history of {}", self.head.inventory.label(gpu))
        });
        let when = if times == ALL_TIMES {
            String::new()
        } else {
            format!(" from {} to {}", Timestamp(times.start), Timestamp(times.end))
        };
        if damage.is_lost {
            format!("Some of {what}{when} was lost to damage on disk.")
        } else {
            format!("Some of {what}{when} is damaged on disk, and is left out; `gpulore check` names what.")
        }
    }
}
