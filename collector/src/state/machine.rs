//! The state machine of the driver and the GPUs. It reads no clock, takes no lock and writes nothing: it is told the
//! time and each [`Report`], and leaves a list of [`Effect`]s.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::Severity::{Critical, Info};
use gpulore_model::time::format_duration_ms;
use gpulore_model::{Cause, DriverState, Event, EventKind, Gpu, GpuKey, GpuStatus, Record, Timestamp};

use super::gpu::{GpuState, Uptime, shelf_life};
use super::messages::{Effect, Epoch, Report, Saved, Totals};
use super::sleep::{Power, Sleep, Step};
use super::status::{self, Index, Silent};
use crate::bus::BusAddress;
use crate::context::Now;
use crate::driver::{DriverInfo, Fault, LoadError};
use crate::settings::Settings;

/// How long the driver may take to start before that is reported as a fault.
const LOAD_LIMIT: Duration = Duration::from_secs(6);
/// How long a GPU may take to give its first reading.
const FIRST_READING_LIMIT: Duration = Duration::from_secs(3);
/// The time is set several times a second, so a leap of this size means that gpulore itself did not run.
const LEAST_STALL: Duration = Duration::from_millis(1500);

pub(super) enum Phase {
    Loading,
    Up(DriverInfo),
    Down(LoadError),
}

pub(crate) struct Machine {
    pub(super) settings: Settings,
    pub(super) now: Now,
    pub(super) uptime: Uptime,
    pub(super) epoch: Epoch,
    pub(super) phase: Phase,
    /// When the phase began: by the wall clock, and in running time.
    phase_began: (Timestamp, Duration),
    pub(super) paused_until: Option<Timestamp>,
    pub(super) stopped: bool,
    pub(super) sleep: Sleep,
    pub(super) indices: Vec<Index>,
    pub(super) gpus: BTreeMap<GpuKey, GpuState>,
    /// The indices at which the driver counts a GPU that has never been identified.
    pub(super) nameless: Silent,
    /// In running time.
    pub(super) xids_polled: Duration,
    pub(crate) totals: Totals,
    saved: Saved,
    pub(super) effects: Vec<Effect>,
}

impl Machine {
    pub(super) fn new(settings: Settings, known: Vec<Gpu>, saved: Saved, now: Now) -> Self {
        Self {
            uptime: Uptime { awake: now.awake, running: Duration::ZERO },
            epoch: Epoch::default(),
            phase: Phase::Loading,
            phase_began: (now.wall, Duration::ZERO),
            paused_until: None,
            stopped: false,
            sleep: Sleep::default(),
            indices: Vec::new(),
            gpus: known.into_iter().filter_map(GpuState::expected).collect(),
            nameless: Silent::new(),
            xids_polled: Duration::ZERO,
            totals: Totals::default(),
            effects: Vec::new(),
            settings,
            now,
            saved,
        }
    }

    pub(super) fn set_time(&mut self, now: Now) {
        let passed = now.awake.saturating_sub(self.now.awake);
        if passed < LEAST_STALL {
            self.uptime.running += passed;
        } else if passed > shelf_life(self.settings.interval_ms) && self.is_watching() {
            let start = now.wall - passed.as_millis() as i64;
            let event = gap(start, Cause::NotRunning, "Nothing was recorded while gpulore was stopped or frozen.");
            self.effects.push(Effect::Raise(None, Event { ended_at: Some(now.wall), ..event }));
        }
        self.uptime.awake = now.awake;
        self.now = now;
        if self.paused_until.is_some() && self.saved.pause_ends.is_some_and(|ends| now.since_boot >= ends) {
            self.resume();
        }
    }

    /// Returns `false`, and changes nothing, if `epoch` is over.
    pub(super) fn handle(&mut self, epoch: Epoch, report: Report) -> bool {
        if epoch != self.epoch {
            return false;
        }
        match report {
            Report::DriverDown(error) => self.driver_is_down(error),
            Report::DriverUp(info) => self.driver_is_up(info),
            Report::Outdated => self.reload(),
            Report::Identified { index, key, info } => {
                self.gpus.entry(key.clone()).or_default().identify(info);
                self.effects.push(Effect::Record(Record::Gpu(key.clone(), info.clone())));
                // If another GPU was here, the other indices have most likely moved as well.
                if matches!(self.set_index(index, Index::Identified(key.clone())), Some(Index::Identified(old)) if old != *key)
                {
                    self.reload();
                }
            }
            Report::Hidden { index, key } => {
                self.gpus.remove(key);
                self.set_index(index, Index::Hidden);
            }
            Report::Failed { index, fault } => match self.indices.get(index as usize) {
                Some(Index::Identified(key)) => _ = self.gpus.get_mut(key).map(|gpu| gpu.fault = Some(fault)),
                _ => _ = self.set_index(index, Index::Failed(fault)),
            },
            Report::Read { key, readings, processes } => {
                let Some(gpu) = self.gpus.get_mut(key) else { return false };
                self.totals.rejected_samples += readings.rejected;
                self.effects.extend(gpu.absorb(key, readings, processes, self.uptime).into_iter().map(Effect::Record));
                if gpu.status == Some(GpuStatus::Ok) {
                    return true;
                }
            }
            Report::TickDone { key, pacing } => {
                if let Some(gpu) = self.gpus.get_mut(key) {
                    gpu.pacing = pacing;
                    gpu.has_full_reading = true;
                }
                return true;
            }
            Report::XidStream { key, fault } => _ = self.gpus.get_mut(key).map(|gpu| gpu.xid_stream = fault),
            Report::XidsPolled => self.xids_polled = self.uptime.running,
        }
        self.reconcile();
        true
    }

    fn set_index(&mut self, number: u32, index: Index) -> Option<Index> {
        self.indices.get_mut(number as usize).map(|old| std::mem::replace(old, index))
    }

    fn enter(&mut self, phase: Phase) {
        if !matches!((&self.phase, &phase), (Phase::Down(_), Phase::Down(_))) {
            self.phase_began = (self.now.wall, self.uptime.running);
        }
        self.phase = phase;
    }

    fn reload(&mut self) {
        self.epoch.0 += 1;
        self.enter(Phase::Loading);
    }

    fn driver_is_down(&mut self, error: LoadError) {
        if !matches!(&self.phase, Phase::Down(known) if *known == error) {
            tracing::warn!("{}; gpulore keeps trying", error.cause);
            self.enter(Phase::Down(error));
            self.drop_readings();
        }
    }

    fn driver_is_up(&mut self, info: &DriverInfo) {
        let version = info.version.as_deref().unwrap_or("of unknown version");
        tracing::info!(gpus = info.gpu_count, "driver {version} through {}", info.library.display());
        self.enter(Phase::Up(info.clone()));
        self.xids_polled = self.uptime.running;
        self.indices = vec![Index::Opening; info.gpu_count as usize];
        self.gpus.values_mut().for_each(GpuState::expect_first_reading);
        self.effects.push(Effect::EndGap(Cause::NoDriver, self.now.wall));
        if info.version.is_some() && info.version != self.saved.driver_version {
            if let Some(before) = self.saved.driver_version.replace(version.into()) {
                let message = format!("The NVIDIA driver changed from {before} to {version}.");
                self.effects
                    .push(Effect::Raise(None, Event::new(self.now.wall, EventKind::DriverChanged, Info, message)));
            }
            self.save();
        }
    }

    /// For when nothing is being read any more.
    fn drop_readings(&mut self) {
        for gpu in self.gpus.values_mut() {
            gpu.expect_first_reading();
            gpu.status = gpu.status.map(|status| if status.is_well() { GpuStatus::Stale } else { status });
        }
        self.effects.push(Effect::EndUnobserved(None, self.now.wall));
    }

    fn save(&mut self) {
        self.effects.push(Effect::Save(self.saved.clone()));
    }

    pub(crate) fn pause(&mut self, length: Duration) {
        tracing::info!("paused for {}", format_duration_ms(length.as_millis() as i64));
        self.paused_until = Some(self.now.wall + length.as_millis() as i64);
        self.saved.pause_ends = Some(self.now.since_boot.saturating_add(length));
        self.save();
        self.epoch.0 += 1;
        self.sleep.interrupt();
        self.drop_readings();
        let event = gap(self.now.wall, Cause::Paused, "Nothing is recorded while gpulore is paused.");
        self.effects.push(Effect::Begin(None, event));
    }

    /// Goes on with the last collector's pause: a GPU may be in mid-reset.
    pub(crate) fn continue_pause(&mut self) {
        if let Some(left) = self.saved.pause_ends.and_then(|ends| ends.checked_sub(self.now.since_boot)) {
            self.pause(left);
        }
    }

    pub(crate) fn resume(&mut self) {
        if self.paused_until.take().is_some() {
            self.saved.pause_ends = None;
            self.save();
            self.enter(Phase::Loading);
            self.effects.push(Effect::EndGap(Cause::Paused, self.now.wall));
        }
    }

    /// The GPUs that the driver had when it was last loaded.
    fn present(&self) -> impl Iterator<Item = (&GpuKey, &GpuState)> {
        self.gpus.iter().filter(|(_, gpu)| gpu.status.is_some_and(|status| status != GpuStatus::Missing))
    }

    pub(crate) fn addresses(&self) -> Vec<Option<BusAddress>> {
        self.present().map(|(_, gpu)| gpu.info.pci_bus_id.as_deref().and_then(BusAddress::parse)).collect()
    }

    /// Takes the power state at each of [`Self::addresses`], and says what is being done about sleep.
    pub(crate) fn see_power(&mut self, powers: &[Power]) -> &'static str {
        let are_idle = self.is_watching() && self.nameless.is_empty() && self.present().all(|(_, gpu)| gpu.is_idle());
        let interval = Duration::from_millis(self.settings.interval_ms as u64);
        let keys: Vec<GpuKey> = self.present().map(|(key, _)| key.clone()).collect();
        let now = self.now.wall;
        if self.present().any(|(_, gpu)| gpu.has_a_holder()) {
            self.sleep.see_a_job();
        }
        match self.sleep.see(powers, are_idle, self.uptime.running, interval) {
            Some(Step::LetGo) => {
                self.epoch.0 += 1;
                self.drop_readings();
                for key in keys {
                    self.gpus.entry(key.clone()).and_modify(|gpu| gpu.status = Some(GpuStatus::Asleep));
                    let event = Event::new(now, EventKind::Sleep, Info, "The GPU is idle, and is left alone to sleep.");
                    self.effects.push(Effect::Begin(Some(key), event));
                }
            }
            Some(Step::TakeUp) => self.enter(Phase::Loading),
            Some(Step::GiveUp(waited)) => {
                let start = now - waited.as_millis() as i64;
                let message = "Nothing was recorded while gpulore waited in vain for the idle GPUs to suspend.";
                self.effects.push(Effect::EndUnobserved(None, start));
                self.effects
                    .push(Effect::Raise(None, Event { ended_at: Some(now), ..gap(start, Cause::Paused, message) }));
                self.enter(Phase::Loading);
            }
            None => {}
        }
        match self.sleep.is_resting() {
            true if self.sleep.have_all_suspended() => "the GPUs are suspended",
            true => "the GPUs are left alone, and have yet to suspend",
            false if powers.contains(&Power::AlwaysOn) => "a GPU here may not suspend, so all are read without a break",
            false => "the GPUs are left alone once they are idle",
        }
    }

    pub(crate) fn stop(&mut self) {
        self.stopped = true;
        self.epoch.0 += 1;
        self.drop_readings();
    }

    pub(crate) fn forget(&mut self, uuid: &str) -> Result<(), String> {
        let Some((key, gpu)) = self.gpus.iter().find(|(key, _)| key.id.eq_ignore_ascii_case(uuid)) else {
            return Ok(());
        };
        let key = key.clone();
        if (self.is_watching() || self.sleep.is_resting())
            && gpu.status.is_some_and(|status| status != GpuStatus::Missing)
        {
            return Err(format!(
                "the driver still counts {}. Only a GPU that has been removed can be forgotten",
                key.id
            ));
        }
        self.gpus.remove(&key);
        self.saved.lost.remove(&*key.id);
        self.save();
        Ok(())
    }

    /// Brings every status up to date.
    pub(crate) fn reconcile(&mut self) {
        if let Some(cause) = self.outage().filter(|_| !self.stopped) {
            let event = gap(self.now.wall, Cause::NoDriver, &format!("Nothing is recorded: {cause}."));
            self.effects.push(Effect::Begin(None, event));
        }
        if !self.is_watching() {
            return;
        }
        let overdue = self.phase_age() > FIRST_READING_LIMIT;
        let mut statuses = Vec::new();
        for index in &self.indices {
            if let Index::Identified(key) = index
                && let Some(gpu) = self.gpus.get(key)
                && let Some(status) = status::of_identified(gpu, self.settings.interval_ms, self.now.awake, overdue)
            {
                statuses.push((key.clone(), status));
            }
        }
        // Until every index has answered, an unseen GPU may yet turn up at another.
        if overdue || !self.indices.contains(&Index::Opening) {
            let (others, nameless) = status::of_unidentified(&self.indices, &mut self.gpus, &self.settings);
            statuses.extend(others);
            self.set_nameless(nameless);
        }
        for (key, status) in statuses {
            self.set_status(&key, status);
        }
    }

    fn set_nameless(&mut self, nameless: Silent) {
        for number in 0..self.indices.len() as u32 {
            let name = || format!("index {number}");
            if let Some(Some(fault)) = nameless.get(&number) {
                let message = format!("GPU {number} is lost, and its UUID is not known: {fault}.");
                self.report_loss(&name(), None, Cause::Lost, message);
            } else if !self.saved.lost.is_empty() && matches!(self.indices[number as usize], Index::Identified(_)) {
                self.report_return(&name(), None, format!("GPU {number} answers again."));
            }
        }
        self.nameless = nameless;
    }

    fn set_status(&mut self, key: &GpuKey, status: GpuStatus) {
        let is_hung = self.gpus.get(key).and_then(|gpu| self.unanswered(gpu)).is_some();
        let Some(gpu) = self.gpus.get_mut(key) else { return };
        let now = self.now.wall;
        let last_read = gpu.last_seen.filter(|_| gpu.heard.is_some());
        let edge = match status {
            GpuStatus::Ok => last_read.unwrap_or(now),
            _ => last_read.map_or(now, |at| now.min(at + self.settings.interval_ms)),
        };
        let has_changed = gpu.status.replace(status) != Some(status);
        if has_changed {
            gpu.displaced = status == GpuStatus::Missing;
            self.effects.push(Effect::EndUnobserved(Some(key.clone()), edge));
        }
        // Also without a change, since a pause ends a GPU's own gap.
        let own_gap = |cause, why| {
            Effect::Begin(Some(key.clone()), gap(edge, cause, &format!("Nothing is recorded of this GPU while {why}.")))
        };
        match status {
            GpuStatus::Ok if has_changed => self.report_return(&key.id, Some(key), "The GPU answers again.".into()),
            GpuStatus::Stale if is_hung => {
                self.effects.push(own_gap(Cause::Stale, "a driver call for it has not returned"))
            }
            GpuStatus::Lost => {
                let message = format!("The GPU is lost: {}.", gpu.fault.unwrap_or(Fault::Lost));
                self.effects.push(own_gap(Cause::Lost, "it is lost"));
                self.report_loss(&key.id, Some(key), Cause::Lost, message);
            }
            GpuStatus::Missing if has_changed => {
                self.effects.push(Effect::Record(Record::Absent(key.clone())));
                let message = "The GPU is missing: the driver no longer lists it.".into();
                self.report_loss(&key.id, Some(key), Cause::Missing, message);
            }
            _ => {}
        }
    }

    fn report_loss(&mut self, name: &str, gpu: Option<&GpuKey>, cause: Cause, message: String) {
        if self.saved.lost.insert(name.into()) {
            tracing::warn!(gpu = name, "{message}");
            self.save();
            let event = Event::new(self.now.wall, EventKind::GpuLost, Critical, message).caused_by(cause);
            self.effects.push(Effect::Raise(gpu.cloned(), event));
        }
    }

    fn report_return(&mut self, name: &str, gpu: Option<&GpuKey>, message: String) {
        if self.saved.lost.remove(name) {
            tracing::info!(gpu = name, "{message}");
            self.save();
            let event = Event::new(self.now.wall, EventKind::GpuReturned, Info, message);
            self.effects.push(Effect::Raise(gpu.cloned(), event));
        }
    }

    fn phase_age(&self) -> Duration {
        self.uptime.running - self.phase_began.1
    }

    fn is_watching(&self) -> bool {
        !self.has_let_go() && !self.stopped && matches!(self.phase, Phase::Up(_))
    }

    /// Whether the driver is to stay unloaded for now.
    pub(super) fn has_let_go(&self) -> bool {
        self.paused_until.is_some() || self.sleep.is_resting()
    }

    /// For how long a driver call for this GPU has been outstanding, once that is longer than it should be.
    pub(super) fn unanswered(&self, gpu: &GpuState) -> Option<Duration> {
        let Some(heard) = gpu.heard else {
            return Some(self.phase_age()).filter(|age| self.is_watching() && *age > FIRST_READING_LIMIT);
        };
        let silence = self.uptime.running - heard.running;
        // Its thread sleeps until the next tick before it calls again.
        let interval = Duration::from_millis(self.settings.interval_ms as u64);
        (silence > shelf_life(self.settings.interval_ms)).then(|| silence - interval)
    }

    pub(crate) fn driver_state(&self) -> DriverState {
        let since = self.phase_began.0;
        match &self.phase {
            _ if self.paused_until.is_some() => DriverState::Unknown,
            Phase::Up(_) => DriverState::Running,
            Phase::Down(LoadError { is_installed: true, cause }) => {
                DriverState::Failing { since, cause: cause.clone() }
            }
            Phase::Down(LoadError { cause, .. }) => DriverState::NotInstalled { since, cause: cause.clone() },
            Phase::Loading if self.phase_age() <= LOAD_LIMIT => DriverState::Unknown,
            Phase::Loading => {
                let cause = format!(
                    "the NVIDIA driver has been starting for {} s. If nvidia-smi is slow too, run nvidia-persistenced; \
                     if it hangs, the machine needs a reboot",
                    self.phase_age().as_secs()
                );
                DriverState::Failing { since, cause }
            }
        }
    }

    /// Why the driver cannot be used.
    pub(super) fn outage(&self) -> Option<String> {
        match self.driver_state() {
            DriverState::Failing { cause, .. } | DriverState::NotInstalled { cause, .. } => Some(cause),
            _ => None,
        }
    }

    /// Whether a first full reading is still worth waiting for.
    pub(super) fn is_settling(&self) -> bool {
        let is_read = |index: &Index| match index {
            Index::Opening => false,
            Index::Identified(key) => self.gpus.get(key).is_none_or(|gpu| gpu.has_full_reading || gpu.fault.is_some()),
            Index::Failed(_) | Index::Hidden => true,
        };
        match self.phase {
            _ if self.has_let_go() || self.stopped => false,
            Phase::Loading => self.phase_age() <= LOAD_LIMIT,
            Phase::Up(_) => self.phase_age() <= FIRST_READING_LIMIT && !self.indices.iter().all(is_read),
            Phase::Down(_) => false,
        }
    }

    /// Whether the driver, as it is loaded, gives nothing to watch.
    pub(crate) fn every_gpu_fails(&self) -> bool {
        self.indices.iter().all(|index| match index {
            Index::Identified(key) => self.gpus.get(key).is_some_and(|gpu| gpu.fault.is_some()),
            other => matches!(other, Index::Failed(_)),
        })
    }

    pub(crate) fn knows(&self, gpu: &GpuKey) -> bool {
        self.gpus.contains_key(gpu)
    }

    /// The watched GPU at an address. A replaced GPU had the same address as its successor.
    pub(crate) fn gpu_at(&self, bus: BusAddress) -> Option<GpuKey> {
        let is_there = |gpu: &GpuState| gpu.info.pci_bus_id.as_deref().and_then(BusAddress::parse) == Some(bus);
        let is_watched = |gpu: &GpuState| gpu.status.is_some() || self.settings.watches(gpu.info.index, &gpu.info);
        let candidates = self.gpus.iter().filter(|(_, gpu)| is_there(gpu) && is_watched(gpu));
        candidates.min_by_key(|(_, gpu)| gpu.displaced).map(|(key, _)| key.clone())
    }
}

fn gap(at: Timestamp, cause: Cause, message: &str) -> Event {
    Event::new(at, EventKind::Gap, Info, message).caused_by(cause)
}
