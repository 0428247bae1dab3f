//! What a rebuild could not save: gathered hour by hour, and then told by GPU and stretch of time.

use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Cause, Event, EventKind, Metric, Severity, Timestamp};
use serde::{Deserialize, Serialize};

use crate::codec::buffer::GpuHour;
use crate::segment::inventory::Inventory;

/// More would describe a failed disk, not its parts.
pub(crate) const MOST_NAMED: usize = 1000;
const MOST_METRICS_NAMED: usize = 5;

/// Something that was damaged beyond repair.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Loss {
    /// `None` where it is not known whose or when it was.
    pub host: Option<String>,
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    pub message: String,
    #[serde(skip)]
    pub(crate) gpu: Option<u32>,
}

impl Loss {
    pub(crate) fn unplaced(message: String) -> Self {
        Self { host: None, start: None, end: None, message, gpu: None }
    }

    /// A gap of the hours concerned, or else of the moment at which it was found.
    pub(crate) fn event(&self, now: Timestamp) -> Event {
        let event = Event::new(self.start.unwrap_or(now), EventKind::Gap, Severity::Warning, &self.message);
        Event { ended_at: Some(self.end.unwrap_or(now)), ..event.caused_by(Cause::Damage) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LostInHour {
    pub all_samples: bool,
    pub metrics: BTreeSet<Metric>,
    pub summaries: bool,
    pub processes: bool,
}

impl LostInHour {
    pub fn has_samples(&self) -> bool {
        self.all_samples || !self.metrics.is_empty()
    }

    fn describe(&self) -> String {
        let samples = match self.metrics.len() {
            _ if self.all_samples => Some("samples".into()),
            0 => None,
            1..=MOST_METRICS_NAMED => {
                Some(self.metrics.iter().map(|metric| metric.name()).collect::<Vec<_>>().join(", ") + " samples")
            }
            count => Some(format!("samples of {count} metrics")),
        };
        let others = [(self.summaries, "hourly summaries"), (self.processes, "process records")];
        let others = others.into_iter().filter(|(is_lost, _)| *is_lost).map(|(_, what)| what.to_owned());
        samples.into_iter().chain(others).collect::<Vec<_>>().join(" and ")
    }
}

/// One loss for each stretch of a GPU's hours that lost the same.
pub(crate) fn describe_losses(lost: &BTreeMap<GpuHour, LostInHour>, inventory: &Inventory) -> Vec<Loss> {
    let hours: Vec<_> = lost.iter().collect();
    let stretches = hours.chunk_by(|(a, in_a), (b, in_b)| (a.0, a.1 + 1) == **b && in_a == in_b);
    let describe = |stretch: &[(&GpuHour, &LostInHour)]| {
        let (&(gpu, hour), what) = stretch[0];
        let start = Timestamp(hour * HOUR_MS);
        let end = start + stretch.len() as i64 * HOUR_MS;
        let message = format!(
            "The {} of {} from {start} to {end} were lost to damage on disk.",
            what.describe(),
            inventory.label(gpu)
        );
        Loss {
            host: inventory.host(gpu).map(str::to_owned),
            start: Some(start),
            end: Some(end),
            message,
            gpu: Some(gpu),
        }
    };
    let mut losses: Vec<_> = stretches.clone().take(MOST_NAMED).map(describe).collect();
    let more = stretches.count() - losses.len();
    losses.extend((more > 0).then(|| Loss::unplaced(format!("{more} more stretches of history were lost."))));
    losses
}
