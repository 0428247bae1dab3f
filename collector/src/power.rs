//! Watches the GPUs' power states in sysfs, which does not wake them as any call into the driver would.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::bus::BusAddress;
use crate::context::Context;
use crate::source::Source;
use crate::state::{Machine, Power, Tracker};

pub(crate) struct PowerStates {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    sys_root: PathBuf,
}

/// Whether the machine runs on a battery of its own. A mouse's has the scope `Device`.
pub fn has_battery(sys_root: &Path) -> bool {
    let mut supplies = fs::read_dir(sys_root.join("class/power_supply")).into_iter().flatten().flatten();
    supplies.any(|supply| word(&supply.path(), "type") == "Battery" && word(&supply.path(), "scope") != "Device")
}

/// Empty if it cannot be read.
fn word(folder: &Path, file: &str) -> String {
    gpulore_model::text::read_small_file(&folder.join(file)).unwrap_or_default().trim().to_owned()
}

impl PowerStates {
    pub(crate) fn new(context: Arc<Context>, tracker: Arc<Tracker>, sys_root: PathBuf) -> Self {
        Self { context, tracker, sys_root }
    }

    fn read(&self, address: BusAddress) -> Power {
        let folder = self.sys_root.join(format!("bus/pci/drivers/nvidia/{address}.0/power"));
        match (word(&folder, "control").as_str(), word(&folder, "runtime_status").as_str()) {
            ("auto", "suspended" | "suspending") => Power::Suspended,
            ("auto", "active" | "resuming") => Power::Awake,
            _ => Power::AlwaysOn,
        }
    }
}

impl Source for PowerStates {
    const NAME: &str = "sleep";
    const PERIOD: Duration = Duration::from_millis(250);

    fn poll(&mut self) -> Result<String, String> {
        // Its job may take a GPU at any moment, and is to be seen from then on.
        if self.context.runs.is_any_under_way() {
            self.tracker.update(|machine| machine.see_power(&[]));
            return Ok("the GPUs are read while a run is under way".into());
        }
        let addresses = self.tracker.read(Machine::addresses);
        let read = |address: Option<BusAddress>| address.map_or(Power::AlwaysOn, |address| self.read(address));
        let powers: Vec<Power> = addresses.into_iter().map(read).collect();
        Ok(self.tracker.update(|machine| machine.see_power(&powers)).into())
    }
}
