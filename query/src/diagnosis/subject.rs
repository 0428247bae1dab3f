//! What is to be diagnosed.

use gpulore_model::{Clock, DriverState, Gpu, Live, Reader, Snapshot, SourceHealth, Timestamp, Window};

pub struct Subject<'a> {
    pub reader: &'a dyn Reader,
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

impl Subject<'_> {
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
