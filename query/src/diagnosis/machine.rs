//! This machine's history and present together, for an examination that no question has asked for.

use std::sync::Arc;

use gpulore_model::{Clock, Deadline, Gpu, Health, Hints, History, Live, ReadError, SourceHealth, Window};

use super::examine::{Report, examine};
use super::inquiry::{Inquiry, Present};

/// This machine, as someone may see it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Machine {
    pub history: Arc<dyn History>,
    pub live: Arc<dyn Live>,
    pub clock: Arc<dyn Clock>,
    pub health: Vec<Arc<dyn Health>>,
    pub processes_hidden: bool,
}

impl Machine {
    pub(crate) fn present(&self) -> Present {
        Present::of(self.live.as_ref(), self.live.snapshot().unwrap_or_default(), self.clock.as_ref())
    }

    /// The last `length_ms`, this instant included.
    pub(crate) fn last(&self, length_ms: i64) -> Window {
        let now = self.clock.now();
        Window::new(now - length_ms, now + 1)
    }

    /// The report comes with the GPUs that its episodes refer to.
    pub(crate) fn examine(&self, present: Option<&Present>, window: Window) -> Result<(Report, Vec<Gpu>), ReadError> {
        let reader = self.history.querier(&Hints::new(None, Some(window.start)), &Deadline::NEVER)?;
        let inventory = reader.gpus()?;
        let gpus: Vec<Gpu> = inventory.iter().filter(|gpu| !gpu.imported && !gpu.is_mig()).cloned().collect();
        let sources: Vec<SourceHealth> = self.health.iter().flat_map(|part| part.sources()).collect();
        let report = examine(&Inquiry {
            reader: reader.as_ref(),
            gpus: &gpus,
            inventory: &inventory,
            with_machine: true,
            window,
            now: self.clock.now(),
            present,
            sources: &sources,
            processes_hidden: self.processes_hidden,
        })?;
        Ok((report, gpus))
    }
}
