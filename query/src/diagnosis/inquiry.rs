//! What is to be diagnosed.

use gpulore_model::{
    Clock, DriverState, Event, EventQuery, Gpu, GpuId, Live, Metric, Page, Querier, ReadError, Reading, Snapshot,
    SourceHealth, Timestamp, Window,
};

pub struct Inquiry<'a> {
    pub reader: &'a dyn Querier,
    /// The selected physical GPUs.
    pub gpus: &'a [Gpu],
    /// Every visible GPU, for peers and MIG instances.
    pub inventory: &'a [Gpu],
    /// Whether troubles of this machine that are no known GPU's are wanted too.
    pub with_machine: bool,
    pub window: Window,
    pub now: Timestamp,
    /// When the window reaches now and a collector runs.
    pub present: Option<&'a Present>,
    pub sources: &'a [SourceHealth],
    pub processes_hidden: bool,
}

/// What a running collector knows and no store does.
pub struct Present {
    /// Just after the snapshot, for which it may have waited.
    pub at: Timestamp,
    /// Empty without a driver.
    pub snapshot: Snapshot,
    pub driver: DriverState,
    pub uptime_ms: i64,
}

impl Inquiry<'_> {
    pub fn reading_at(&self, gpu: GpuId, at: Timestamp) -> Result<Option<Reading>, ReadError> {
        Ok(self.reader.readings_at(&[gpulore_model::Subject::Gpu(gpu)], Metric::OF_GPUS, at)?.pop().flatten())
    }

    /// Newest first, each with its GPU unless it concerns the whole machine.
    pub fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        let Page { total, items } = self.reader.events(query)?;
        Ok(Page { total, items: items.into_iter().map(|record| (record.subject.gpu(), record.event)).collect() })
    }

    /// The trouble of a part of the recorder, if it has one.
    pub fn failure_of(&self, source: &str) -> Option<&str> {
        let failed = self.sources.iter().find(|known| known.name == source && !known.ok)?;
        Some(failed.detail.trim_end_matches('.'))
    }

    pub fn works(&self, source: &str) -> bool {
        self.sources.iter().any(|known| known.name == source && known.ok)
    }
}

impl Present {
    pub fn of(live: &dyn Live, snapshot: Snapshot, clock: &dyn Clock) -> Self {
        Self { snapshot, driver: live.driver(), at: clock.now(), uptime_ms: clock.since_boot().as_millis() as i64 }
    }
}
