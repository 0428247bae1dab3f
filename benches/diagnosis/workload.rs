//! What healthy machines do, the look-alikes of every fault among it.

use fastrand::Rng;

pub fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least + (most - least) * random.f64()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    SteadyTraining,
    AllocatesThenHolds,
    SettlingAllocator,
    Sawtooth,
    CheckpointPauses,
    WaitsAtABarrier,
    PowerCapped,
    MemoryBoundInference,
    TrainingThenInference,
    ServerWithFewRequests,
    JobsOneAfterAnother,
    JobsSideBySide,
    JobsThatReserveAll,
    ServerWithADay,
    ManagedMemory,
    Desktop,
    Free,
}

use Workload::*;

/// Those in which every GPU works for one job, so that any fault can be planted in them.
pub const TRAINING: [Workload; 7] =
    [SteadyTraining, AllocatesThenHolds, SettlingAllocator, Sawtooth, CheckpointPauses, WaitsAtABarrier, PowerCapped];
pub const OTHERS: [Workload; 10] = [
    MemoryBoundInference,
    TrainingThenInference,
    ServerWithFewRequests,
    JobsOneAfterAnother,
    JobsSideBySide,
    JobsThatReserveAll,
    ServerWithADay,
    ManagedMemory,
    Desktop,
    Free,
];

/// What a job asks of a GPU, each from 0 to 1. Power runs from idle to the limit.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub utilization: f64,
    pub bus: f64,
    pub power: f64,
    pub memory: f64,
    pub clock: f64,
    /// The part of `memory` that the driver charges to no process.
    pub uncharged: f64,
    /// Which of the GPU's successive jobs it is, if any.
    pub job: Option<u32>,
}

impl Demand {
    pub fn paused(self) -> Self {
        Self { utilization: 0.0, bus: 0.0, power: 0.06, ..self }
    }

    pub fn spinning(self, power: f64) -> Self {
        Self { utilization: 1.0, bus: 0.0, power, ..self }
    }
}

/// One job's habits, drawn once.
#[derive(Clone)]
pub struct Habits {
    work: Demand,
    /// A period in seconds, a length within it, a share and a moment, which each workload reads in its own way.
    period: f64,
    pause: f64,
    share: f64,
    turn: f64,
    requests: Vec<f64>,
}

impl Habits {
    pub fn draw(random: &mut Rng, length: f64) -> Self {
        let mut between = |least, most| between(random, least, most);
        let work = Demand {
            utilization: between(0.8, 1.0),
            bus: between(0.25, 0.7),
            power: between(0.55, 0.92),
            memory: between(0.15, 0.55),
            clock: between(0.8, 1.0),
            uncharged: 0.0,
            job: Some(0),
        };
        let (period, mean_wait) = (between(900.0, 3600.0), between(20.0, 1800.0));
        let (pause, share, turn) = (between(20.0, 0.25 * period), between(0.0, 1.0), between(0.1, 0.9) * length);
        let requests = std::iter::successors(Some(0.0), |at| Some(at - mean_wait * between(0.0, 1.0).max(1e-9).ln()));
        Self { work, period, pause, share, turn, requests: requests.take_while(|&at| at < length).collect() }
    }

    pub fn demand(&self, workload: Workload, second: f64) -> Demand {
        let Self { work, period, pause, share, turn, .. } = *self;
        let pausing = second % period >= period - pause;
        let memory = |memory| Demand { memory, ..work };
        let inference = Demand { utilization: 0.99, bus: 0.6 + 0.3 * share, power: 0.25 + 0.3 * share, ..work };
        match workload {
            SteadyTraining | JobsSideBySide => work,
            AllocatesThenHolds => memory(work.memory * (0.1 + second / (60.0 + 1200.0 * share)).min(1.0)),
            SettlingAllocator => memory(work.memory * (1.0 - 0.3 * (-second / (120.0 + 1200.0 * share)).exp())),
            Sawtooth => memory(work.memory + 0.2 * (second / (30.0 + 1500.0 * share * share)).fract()),
            CheckpointPauses if pausing => memory(work.memory + 0.1 * share).paused(),
            WaitsAtABarrier if pausing => work.spinning(0.1),
            CheckpointPauses | WaitsAtABarrier => work,
            PowerCapped => Demand { power: 1.0, ..work },
            MemoryBoundInference => Demand { memory: 0.9, ..inference },
            TrainingThenInference if second < turn => work,
            TrainingThenInference => inference,
            ServerWithFewRequests => {
                let last = self.requests[self.requests.partition_point(|&at| at <= second) - 1];
                let serving = Demand { utilization: 0.7, memory: 0.9, ..inference };
                if second - last < 5.0 + 40.0 * share { serving } else { serving.paused() }
            }
            JobsOneAfterAnother if !pausing => {
                let job = (second / period) as u32;
                let kind = if job % 3 == 2 { inference } else { work };
                Demand { memory: 0.1 + (0.08 * f64::from(job)) % 0.8, job: Some(job), ..kind }
            }
            JobsThatReserveAll if !pausing => {
                let filled = (second % period / (20.0 + 200.0 * share)).min(1.0);
                Demand { memory: (0.975 + 0.02 * share) * filled, job: Some((second / period) as u32), ..work }
            }
            ServerWithADay => {
                let daytime = ((second + turn) / 86_400.0 * std::f64::consts::TAU).cos();
                Demand { utilization: 0.45 + (0.1 + 0.25 * share) * daytime, memory: 0.9, ..inference }
            }
            ManagedMemory => Demand { uncharged: 0.9 * work.memory, ..work },
            Desktop => Demand { utilization: 0.02 * share, memory: 0.02 + 0.06 * share, ..work.paused() },
            JobsOneAfterAnother | JobsThatReserveAll | Free => Demand::default(),
        }
    }
}
