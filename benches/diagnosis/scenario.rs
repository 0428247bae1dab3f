//! One machine, drawn from a seed: its GPUs, how it is recorded, what it does and, for odd seeds, what is wrong.

use fastrand::Rng;
use gpulore_model::Metric::*;
use gpulore_model::{Event, EventKind, Process, ProcessKind, Record, Severity, throttle, xid};

use crate::node::{Moment, Node, START, python};
use crate::workload::{Demand, Habits, OTHERS, TRAINING, Workload, between};

/// The name, MiB, idle watts, power limit and highest clock in MHz.
type Model = (&'static str, f64, f64, f64, f64);

const MODELS: [Model; 6] = [
    ("T4", 15_360.0, 26.0, 70.0, 1590.0),
    ("V100", 32_768.0, 42.0, 300.0, 1530.0),
    ("RTX 4090", 24_564.0, 50.0, 450.0, 2700.0),
    ("L40S", 46_068.0, 70.0, 350.0, 2520.0),
    ("A100", 81_920.0, 62.0, 400.0, 1410.0),
    ("H100", 81_559.0, 80.0, 700.0, 1980.0),
];
/// Each interval in seconds, with the longest recording made at it, in hours.
const RECORDINGS: [(i64, f64); 5] = [(1, 2.5), (5, 5.0), (10, 8.0), (30, 24.0), (60, 48.0)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Leak,
    LeakInSteps,
    IdleHolder,
    Hang,
    Straggler,
    Thermal,
    PowerBrake,
    NarrowLink,
    Ecc,
    RowRemap,
    Xid,
    Lost,
    NvlinksDown,
    ResetRequired,
    Unresponsive,
    NoDriver,
    Orphan,
    Oom,
    Slowdown,
}

/// A fault that must be inferred is planted more often than one that the driver reports.
const FAULTS: [Fault; 26] = {
    use Fault::*;
    [
        Leak,
        Leak,
        LeakInSteps,
        IdleHolder,
        IdleHolder,
        Hang,
        Hang,
        Straggler,
        Straggler,
        Thermal,
        PowerBrake,
        NarrowLink,
        Ecc,
        RowRemap,
        Xid,
        Lost,
        NvlinksDown,
        ResetRequired,
        Unresponsive,
        NoDriver,
        Orphan,
        Orphan,
        Oom,
        Oom,
        Slowdown,
        Slowdown,
    ]
};

impl Fault {
    pub fn kind(self) -> &'static str {
        match self {
            Self::Leak | Self::LeakInSteps => "memory_leak",
            Self::IdleHolder => "idle_holder",
            Self::Hang => "suspected_hang",
            Self::Straggler => "straggler",
            Self::Thermal => "thermal_throttle",
            Self::PowerBrake => "power_brake",
            Self::NarrowLink | Self::NvlinksDown => "link_degraded",
            Self::Ecc => "ecc",
            Self::RowRemap => "row_remap",
            Self::Xid => "xid",
            Self::Lost => "gpu_lost",
            Self::ResetRequired => "reset_required",
            Self::Unresponsive => "gpu_unresponsive",
            Self::NoDriver => "driver_unavailable",
            Self::Orphan => "orphaned_memory",
            Self::Oom => "likely_oom",
            Self::Slowdown => "utilization_drop",
        }
    }
}

pub struct Scenario {
    pub node: Node,
    pub workload: Workload,
    /// With the index of its GPU.
    pub fault: Option<(Fault, u32)>,
    /// For how long the last driver call for that GPU, or else for the first, has been under way.
    pub unanswered_ms: Option<i64>,
    pub description: String,
}

/// One GPU's part in a scenario.
struct Gpu {
    model: Model,
    noise: f64,
    has_bus: bool,
    /// The lanes of its slot, and its NVLinks that are connected.
    lanes: f64,
    nvlinks: f64,
    /// Chips differ in the clock that they reach.
    silicon: f64,
    /// What, from which second, for how many seconds, and how badly from 0 to 1.
    fault: Option<(Fault, f64, f64, f64)>,
}

impl Scenario {
    pub fn generate(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let fault = (seed % 2 == 1).then(|| pick(random, &FAULTS));
        let kinds = if fault.is_some() || random.bool() { &TRAINING[..] } else { &OTHERS };
        let workload = pick(random, kinds);
        let (model, (interval_s, most_hours)) = (pick(random, &MODELS), pick(random, &RECORDINGS));
        // A recording that is coarser than the few seconds in which memory is full cannot show that it was.
        let (interval_s, most_hours) =
            if fault == Some(Fault::Oom) { pick(random, &RECORDINGS[..3]) } else { (interval_s, most_hours) };
        let length = (between(random, 2.0, most_hours) * 3600.0).round();
        let count =
            pick(random, &[1, 2, 4, 8][usize::from(matches!(fault, Some(Fault::Straggler | Fault::NvlinksDown)))..]);
        let (noise, sick, gravity) = (between(random, 0.0, 0.06), random.u32(..count), random.f64());
        let lasts = between(random, 40.0 * 60.0, 0.8 * length);
        let onset = length - lasts;
        // A quarter are recorded without processes, a quarter without the memory bus, and a quarter have a gap.
        let (has_processes, has_bus) = (random.u8(..4) > 0, random.u8(..4) > 0);
        let has_processes = has_processes || fault == Some(Fault::Orphan);
        let lanes = pick(random, &[8.0, 16.0, 16.0]);
        let nvlinks = pick(random, &[0.0, 4.0, 12.0, 18.0][usize::from(fault == Some(Fault::NvlinksDown))..]);
        let gap_at = if random.u8(..4) == 0 { between(random, 0.1, 0.9) * length } else { length };
        let gap = gap_at..gap_at + between(random, 60.0, 0.05 * length);

        let mut node = Node::new(length as i64, interval_s);
        let fault_of_all = fault;
        let shared = Habits::draw(random, length);
        for index in 0..count {
            let is_one_job = TRAINING.contains(&workload);
            let habits = if is_one_job { shared.clone() } else { Habits::draw(random, length) };
            let fault = fault.filter(|_| index == sick).map(|fault| (fault, onset, lasts, gravity));
            let gpu = Gpu { model, noise, has_bus, lanes, nvlinks, silicon: between(random, 0.94, 1.0), fault };
            // Half of the separate jobs have nothing but their numbers to tell them apart.
            let script = (!is_one_job && seed.is_multiple_of(4)).then(|| format!("job{index}.py"));
            node.gpu(index, model.0, |second| {
                let second = second as f64;
                let demand = gpu.afflict(habits.demand(workload, second), second);
                let mut moment = gpu.read(demand, second, random);
                if let Some(job) = demand.job {
                    let kind = if workload == Workload::Desktop { ProcessKind::Graphics } else { ProcessKind::Compute };
                    let process = Process { kind, script: script.clone(), ..python(1000 * (index + 1) + job) };
                    moment = moment.held_by(process, (demand.memory - demand.uncharged) * model.1);
                }
                moment.processes = moment.processes.filter(|_| has_processes);
                let is_driverless = fault_of_all == Some(Fault::NoDriver) && second >= onset;
                if gap.contains(&second) || is_driverless { Moment::default() } else { moment }
            });
        }
        let at = START + onset as i64 * 1000;
        let event = match fault {
            Some(Fault::Xid) => Some(xid::event(at, pick(random, &[48, 79, 95, 119, 140, 155]), None)),
            Some(Fault::Lost) => Some(Event::new(at, EventKind::GpuLost, Severity::Critical, "Lost")),
            None if random.u8(..4) == 0 => Some(xid::event(at, pick(random, &[43, 63, 92, 121]), None)),
            _ => None,
        };
        let unanswered_ms = match fault {
            Some(Fault::Unresponsive) => Some(random.i64(30_000..600_000)),
            None if random.u8(..4) == 0 => Some(random.i64(3000..30_000)),
            _ => None,
        };
        let key = node.key(sick);
        node.records.extend(event.map(|event| Record::Event(Some(key), event)));

        let description = format!(
            "{workload:?} on {count} {}, {:.1} h every {interval_s} s, processes: {has_processes}, bus: {has_bus}{}",
            model.0,
            length / 3600.0,
            fault.map(|fault| format!(", {fault:?} of {gravity:.2} for {:.1} h", lasts / 3600.0)).unwrap_or_default(),
        );
        Self { node, workload, fault: fault.map(|fault| (fault, sick)), unanswered_ms, description }
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Gpu {
    fn afflict(&self, demand: Demand, second: f64) -> Demand {
        let Some((fault, onset, lasts, gravity)) = self.fault.filter(|fault| second >= fault.1) else { return demand };
        // From 5% to 25% of the GPU by the end.
        let leaked = |share: f64| Demand { memory: demand.memory + (0.05 + 0.2 * gravity) * share, ..demand };
        let slowed = |to: f64| Demand { clock: demand.clock * to, power: demand.power * to, ..demand };
        let steps = 8.0 + (gravity * 977.0).fract() * 30.0;
        match fault {
            Fault::Leak => leaked((second - onset) / lasts),
            Fault::LeakInSteps => leaked(((second - onset) / lasts * steps).floor() / steps),
            Fault::IdleHolder => demand.paused(),
            Fault::Hang => demand.spinning(0.05 + 0.1 * gravity),
            Fault::Straggler => slowed(0.8 - 0.3 * gravity),
            Fault::Thermal => slowed(0.95 - 0.3 * gravity),
            Fault::PowerBrake => slowed(0.3),
            Fault::Orphan => Demand { job: None, ..demand.paused() },
            // Memory fills up within 10 s to 10 min, the job holds on for up to 15 s, and then it is gone.
            Fault::Oom => match (second - onset) / (10.0 + 590.0 * gravity) {
                filled if filled < 1.0 => Demand { memory: demand.memory + (0.995 - demand.memory) * filled, ..demand },
                _ if second - onset < 25.0 + 590.0 * gravity => Demand { memory: 0.995, ..demand },
                _ => Demand::default(),
            },
            Fault::Slowdown => {
                let share = 0.6 - 0.45 * gravity;
                Demand { utilization: demand.utilization * share, power: demand.power * share, ..demand }
            }
            _ => demand,
        }
    }

    fn read(&self, demand: Demand, second: f64, random: &mut Rng) -> Moment {
        let (_, total_mib, idle_watts, limit_watts, top_mhz) = self.model;
        let fault = self.fault.filter(|fault| second >= fault.1).map(|fault| fault.0);
        let has = |planted| fault == Some(planted);
        if has(Fault::Lost) {
            return Moment::default();
        }
        let busy = demand.utilization > 0.1;
        let mask = match () {
            _ if has(Fault::Thermal) && busy && random.f64() < 0.6 => throttle::SW_THERMAL,
            _ if has(Fault::PowerBrake) => throttle::POWER_BRAKE | throttle::HW_SLOWDOWN,
            _ if demand.power > 0.97 => throttle::POWER_CAP,
            _ if busy => 0,
            _ => throttle::IDLE,
        };
        let mut noisy = |value: f64| value * (1.0 + self.noise * (random.f64() + random.f64() - 1.0) * 2.0);
        let spins = demand.utilization == 1.0;
        let values = vec![
            (GpuUtilization, if spins { 100.0 } else { noisy(100.0 * demand.utilization).min(100.0) }),
            (MemoryUsed, demand.memory * total_mib),
            (MemoryTotal, total_mib),
            (PowerDraw, noisy(idle_watts + demand.power * (limit_watts - idle_watts))),
            (PowerLimit, limit_watts),
            (SmClock, noisy(demand.clock * self.silicon * top_mhz).clamp(210.0, top_mhz)),
            (Temperature, if has(Fault::Thermal) { 87.0 } else { noisy(32.0 + 45.0 * demand.power) }),
            (ThrottleReasons, mask as f64),
            (PcieGeneration, if busy { 4.0 } else { 1.0 }),
            (PcieGenerationMax, 4.0),
            (PcieWidth, if has(Fault::NarrowLink) { 4.0 } else { self.lanes }),
            (
                NvlinkActive,
                if self.fault.is_some_and(|fault| fault.0 == Fault::NvlinksDown) { 0.0 } else { self.nvlinks },
            ),
            (NvlinkTotal, 18.0),
            (RecoveryAction, f64::from(has(Fault::ResetRequired))),
            (PcieWidthMax, 16.0),
            (EccCorrected, (second * self.noise / 1000.0).floor()),
            (EccUncorrected, f64::from(has(Fault::Ecc))),
            (RemapPending, f64::from(has(Fault::RowRemap))),
        ];
        let moment = Moment { values, processes: Some(Vec::new()) };
        if self.has_bus { moment.with(MemoryUtilization, noisy(100.0 * demand.bus).min(100.0)) } else { moment }
    }
}
