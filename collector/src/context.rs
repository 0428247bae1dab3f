//! What every source is given: the settings, the clocks, facts about this boot, the ways to the store, and what the
//! sources tell each other.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{Clock, Timestamp};
use parking_lot::Mutex;

use crate::allocations::Grant;
use crate::events::EventLog;
use crate::jobs::Runs;
use crate::outlet::Outlet;
use crate::owner::Holders;
use crate::settings::Settings;

/// The kernel gives its first PID namespace a fixed number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";

pub(crate) struct Context {
    pub(crate) settings: Settings,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) boot_id: Option<String>,
    /// Only then is the driver certain to list every process, by the PID that the proc root knows it by.
    pub(crate) in_host_pid_namespace: bool,
    pub(crate) outlet: Arc<Outlet>,
    pub(crate) events: Mutex<EventLog>,
    pub(crate) holders: Holders,
    pub(crate) runs: Runs,
    /// The PIDs that the kernel has killed for want of memory, and when, until they are matched with jobs.
    pub(crate) oom_kills: Mutex<Vec<(u32, Timestamp)>>,
    /// What the schedulers said last.
    pub(crate) grants: Mutex<Vec<Grant>>,
}

/// The three clocks of [`Clock`] at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    pub(crate) wall: Timestamp,
    pub(crate) awake: Duration,
    pub(crate) since_boot: Duration,
}

impl Context {
    pub(crate) fn new(settings: Settings, outlet: Outlet, clock: Arc<dyn Clock>) -> Self {
        let boot_id = std::fs::read_to_string(settings.proc_root.join("sys/kernel/random/boot_id"));
        let namespace = std::fs::read_link(settings.proc_root.join("self/ns/pid"));
        let outlet = Arc::new(outlet);
        let boot_id = boot_id.ok().map(|id| id.trim().to_owned());
        Self {
            holders: Holders::default(),
            runs: Runs::recall(outlet.clone(), boot_id.clone()),
            oom_kills: Mutex::default(),
            grants: Mutex::default(),
            boot_id,
            in_host_pid_namespace: namespace.is_ok_and(|namespace| namespace == Path::new(HOST_PID_NAMESPACE)),
            events: Mutex::new(EventLog::new(outlet.clone())),
            settings,
            clock,
            outlet,
        }
    }

    /// Reads the clocks again if it was interrupted between them, which would look like a step.
    pub(crate) fn now(&self) -> Now {
        loop {
            let now = Now { since_boot: self.clock.since_boot(), wall: self.clock.now(), awake: self.clock.awake() };
            if self.clock.since_boot().saturating_sub(now.since_boot) < Duration::from_millis(100) {
                return now;
            }
        }
    }
}
