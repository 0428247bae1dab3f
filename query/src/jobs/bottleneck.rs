//! What held a job back. Each cause has a test on what was observed, and the first that passes is named.
//!
//! GPUs that are kept busy are not waiting for the host, however busy that is, and one full core alone proves nothing,
//! since CUDA spins while it waits. So the host is blamed only beside GPUs that have room.

use gpulore_model::time::{MINUTE_MS, SECOND_MS, format_duration_ms};
use gpulore_model::{Episode, FindingKind, Gpu, JobAccount, Severity, TreeUsage, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::sharing::{Share, Sharing};
use super::summary::Use;
use super::timeline::Timeline;
use crate::breakdown::sum;
use crate::number::Number;
use crate::select::named;

/// Less work than this shows no pattern.
const SHORTEST_WORK_MS: i64 = 10 * SECOND_MS;
/// Imports and loading take about this long, so a running job is not called unused sooner.
const USUAL_STARTUP_MS: i64 = 2 * MINUTE_MS;
const BUSY_PERCENT: f64 = 80.0;
/// Below this a GPU has room, so it may be waiting for the host.
const STARVED_PERCENT: f64 = 70.0;
const SATURATED_CORES: f64 = 0.9;
const WAITING_FOR_CPU_PERCENT: f64 = 25.0;
const WAITING_FOR_IO_PERCENT: f64 = 30.0;
/// Of the time from the first work to the last.
const PAUSED_SHARE: f64 = 0.2;
/// Of the job's duration.
const SLOWED_SHARE: f64 = 0.2;
/// Of the memory in use on a shared GPU.
const SMALL_SHARE: f64 = 0.1;
/// A GPU below the first only holds a context, if another of the job's is above the second.
const STRAY_PERCENTS: [f64; 2] = [1.0, 10.0];
/// Of utilization and of memory, both.
const LIGHT_PERCENT: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BottleneckKind {
    Gpu,
    Cpu,
    Io,
    Pauses,
    LightLoad,
    SlowedGpu,
    SharedGpu,
    Unused,
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Bottleneck {
    /// `gpu` means that its GPUs are kept busy.
    pub kind: BottleneckKind,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Cpu {
    pub mean_cores: Option<Number>,
    pub allowed_cores: Option<Number>,
    pub peak_rss_mib: Option<u64>,
    /// Of the time that its threads wanted a core, or of its own time if that is longer, the share without one.
    pub waiting_for_cpu_percent: Option<Number>,
    /// The share of its time in which one of its processes waited for a disk.
    pub waiting_for_io_percent: Option<Number>,
}

impl Cpu {
    pub(crate) fn of(accounts: &[JobAccount]) -> Self {
        let trees = || accounts.iter().map(|account| &account.tree);
        let percent = |part: fn(&TreeUsage) -> Option<i64>, whole: fn(&TreeUsage) -> Option<i64>| {
            let known = trees().filter_map(|tree| part(tree).zip(whole(tree)));
            let (part, whole) = known.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).filter(|&(_, whole)| whole > 0)?;
            Some(100.0 * part as f64 / whole as f64)
        };
        Self {
            mean_cores: percent(|tree| tree.cpu_ms, |tree| Some(tree.measured_ms))
                .map(|sum| Number::derived(sum / 100.0)),
            allowed_cores: trees().rev().find_map(|tree| tree.allowed_cores).map(Number::derived),
            peak_rss_mib: trees().filter_map(|tree| tree.peak_rss_mib).max(),
            waiting_for_cpu_percent: percent(
                |tree| tree.cpu_wait_ms,
                |tree| Some((tree.cpu_wait_ms? + tree.cpu_ms?).max(tree.measured_ms)),
            )
            .map(Number::derived),
            waiting_for_io_percent: percent(|tree| tree.io_wait_ms, |tree| Some(tree.measured_ms)).map(Number::derived),
        }
    }
}

pub(crate) struct Evidence<'a> {
    pub job: &'a Job,
    pub uses: &'a [Use],
    pub timeline: &'a Timeline,
    pub cpu: &'a Cpu,
    pub episodes: &'a [&'a Episode],
    pub sharing: Option<&'a Sharing>,
    pub is_running: bool,
    /// Its peak as a share of its fullest GPU's memory.
    pub memory_percent: Option<f64>,
}

fn found(kind: BottleneckKind, evidence: String, advice: &str) -> Option<Bottleneck> {
    Some(Bottleneck { kind, evidence, advice: advice.into() })
}

fn length(ms: i64) -> String {
    format_duration_ms((ms + SECOND_MS / 2) / SECOND_MS * SECOND_MS)
}

impl Evidence<'_> {
    pub fn bottleneck(&self) -> Bottleneck {
        let tests: [fn(&Self) -> Option<Bottleneck>; 11] = [
            Self::too_brief,
            Self::unobserved,
            Self::unused,
            Self::too_little_work,
            Self::slowed,
            Self::short_of_cpu,
            Self::waiting_for_io,
            Self::pausing,
            Self::shared,
            Self::busy,
            Self::light,
        ];
        tests.into_iter().find_map(|test| test(self)).unwrap_or_else(|| Bottleneck {
            kind: BottleneckKind::Unknown,
            evidence: format!(
                "Its GPUs were {:.0}% busy while it worked, and nothing observed says why.",
                self.utilization()
            ),
            advice:
                "Profile a few steps. Common causes are copies to the GPU without pinned memory, a loader with too \
                few workers or a slow source, and calls such as .item() that wait for the GPU."
                    .into(),
        })
    }

    fn utilization(&self) -> f64 {
        self.timeline.utilization.unwrap_or_default()
    }

    fn duration_ms(&self) -> i64 {
        self.job.window.length_ms()
    }

    fn active_ms(&self) -> i64 {
        self.timeline.working_ms + self.timeline.paused_ms
    }

    /// A short job may fall between two readings.
    fn too_brief(&self) -> Option<Bottleneck> {
        let evidence = format!("It ran for under {}, which is too short to tell.", length(SHORTEST_WORK_MS));
        found(BottleneckKind::Unknown, evidence, "Let it work for a minute or so.")
            .filter(|_| self.duration_ms() < SHORTEST_WORK_MS)
    }

    fn unobserved(&self) -> Option<Bottleneck> {
        let unobserved_ms = Some(self.timeline.unobserved_ms).filter(|ms| 2 * ms > self.duration_ms())?;
        let evidence = format!(
            "Utilization was not observed for {} of its {}.",
            length(unobserved_ms),
            length(self.duration_ms())
        );
        found(BottleneckKind::Unknown, evidence, "`gpulore status` says what is being recorded, and what is not.")
    }

    fn unused(&self) -> Option<Bottleneck> {
        let Timeline { working_ms, idle_tail_ms, .. } = *self.timeline;
        // A job may not have got to its GPUs yet.
        if self.is_running && self.duration_ms() < USUAL_STARTUP_MS {
            return None;
        }
        let total = sum(self.uses.iter().map(|of_a_gpu| of_a_gpu.usage));
        let untouched = self.job.gpus.len() - self.job.used_gpus().count();
        let is_unseen = self.job.used_gpus().next().is_none();
        if is_unseen && !self.job.would_be_seen {
            let evidence = "None of its processes was seen on a GPU, but not every process there is known.".into();
            return found(
                BottleneckKind::Unknown,
                evidence,
                "In a container, run gpulore in the host's PID namespace.",
            );
        }
        let (evidence, advice) = if is_unseen && !self.job.allocations.is_empty() {
            let evidence =
                format!("GPUs were allocated to it for {}, and it had no process on them.", length(self.duration_ms()));
            (evidence, "Release the allocation, or ask for no GPU. If it should use them, check that it finds CUDA.")
        } else if is_unseen {
            let advice =
                "If it should, check that its framework was built for CUDA and that the model is moved to the GPU.";
            ("None of its processes was seen on a GPU.".into(), advice)
        } else if working_ms == 0 {
            let evidence = format!("It held its GPUs, and no work was seen in {}.", length(self.duration_ms()));
            (evidence, "Release the GPU while it is not needed, or look for what the job waits for.")
        } else if total.busy_ms == Some(0.0) && total.unused_ms > Some(0.0) {
            let evidence = "It held its GPUs, and the work on them was all other jobs'.".into();
            (evidence, "Release the GPU while it is not needed, or look for what the job waits for.")
        } else if untouched > 0 {
            let evidence = format!("It never used {untouched} of the {} GPUs that it was given.", self.job.gpus.len());
            (evidence, "Ask for fewer GPUs, or start one rank for each, as torchrun --nproc-per-node does.")
        } else if let Some(strays) = self.strays() {
            let evidence = format!("It held memory on {strays} and never worked there.");
            (evidence, "Show it only the GPUs that it uses (CUDA_VISIBLE_DEVICES), or start one rank for each.")
        } else if 2 * idle_tail_ms > self.duration_ms() && idle_tail_ms >= SHORTEST_WORK_MS {
            let evidence = format!("It held its GPUs for {} after its last work.", length(idle_tail_ms));
            (evidence, "End the job when its work is done, and do what follows without a GPU.")
        } else {
            return None;
        };
        found(BottleneckKind::Unused, evidence, advice)
    }

    /// The GPUs on which it has only a context, as frameworks leave on every one that they can see.
    fn strays(&self) -> Option<String> {
        let [idle_percent, working_percent] = STRAY_PERCENTS;
        let percent = |of_a_gpu: &Use| Use::utilization(of_a_gpu.usage).map(|percent| percent.0);
        let works = self.uses.iter().any(|of_a_gpu| percent(of_a_gpu) >= Some(working_percent));
        let idle = self.uses.iter().filter(|of_a_gpu| percent(of_a_gpu).is_some_and(|percent| percent < idle_percent));
        let strays: Vec<&Gpu> = idle.map(|of_a_gpu| &of_a_gpu.gpu).collect();
        (works && !strays.is_empty() && self.active_ms() >= SHORTEST_WORK_MS).then(|| named(&strays, &self.job.gpus))
    }

    fn too_little_work(&self) -> Option<Bottleneck> {
        let active_ms = Some(self.active_ms()).filter(|&ms| ms < SHORTEST_WORK_MS)?;
        let evidence = format!("It worked for {}, which is too short to tell.", length(active_ms));
        found(BottleneckKind::Unknown, evidence, "Let it work for a minute or so.")
    }

    fn slowed(&self) -> Option<Bottleneck> {
        use FindingKind::{LinkDegraded, PowerBrake, Straggler, ThermalThrottle};
        let overlap_ms = |episode: &Episode| {
            let lasted = Window::new(episode.since, episode.ended_at.unwrap_or(self.job.window.end));
            lasted.intersect(self.job.window).map_or(0, Window::length_ms)
        };
        let warnings = self.episodes.iter().filter(|episode| episode.severity > Severity::Info);
        let of_each = self
            .job
            .gpus
            .iter()
            .flat_map(|gpu| [ThermalThrottle, PowerBrake, LinkDegraded, Straggler].map(|kind| (gpu, kind)));
        let totals = of_each.map(|(gpu, kind)| {
            let alike = warnings.clone().filter(|episode| episode.gpu == Some(gpu.id) && episode.kind == kind);
            (alike.map(|episode| overlap_ms(episode)).sum::<i64>(), gpu, kind)
        });
        let (slowed_ms, gpu, kind) = totals
            .max_by_key(|&(ms, ..)| ms)
            .filter(|&(ms, ..)| ms as f64 >= SLOWED_SHARE * self.duration_ms() as f64)?;
        let evidence =
            format!("{}: {}, for {} of the job's time.", gpu.label(), kind.title().to_lowercase(), length(slowed_ms));
        found(BottleneckKind::SlowedGpu, evidence, "Run it on other GPUs, and show this to the machine's operator.")
    }

    fn short_of_cpu(&self) -> Option<Bottleneck> {
        let cores = self.cpu.mean_cores?.0;
        let waiting =
            self.cpu.waiting_for_cpu_percent.map(|percent| percent.0).filter(|&it| it >= WAITING_FOR_CPU_PERCENT);
        // One core is full also while its thread only spins, so it takes waiting to blame that.
        let is_saturated =
            self.cpu.allowed_cores.is_some_and(|allowed| allowed.0 > 1.0 && cores >= SATURATED_CORES * allowed.0);
        if self.utilization() >= STARVED_PERCENT || (waiting.is_none() && !is_saturated) {
            return None;
        }
        let allowed = self.cpu.allowed_cores.map(|allowed| format!(" of {} allowed", allowed.0)).unwrap_or_default();
        let waited =
            waiting.map(|percent| format!(", and waited for a core {percent:.0}% of the time")).unwrap_or_default();
        let evidence =
            format!("Its GPUs were {:.0}% busy while it used {cores:.1}{allowed} cores{waited}.", self.utilization());
        let advice =
            "Give it more cores (--cpus-per-task, or the pod's CPU limit), or prepare the data ahead or on the GPU.";
        found(BottleneckKind::Cpu, evidence, advice)
    }

    fn waiting_for_io(&self) -> Option<Bottleneck> {
        let waiting = self.cpu.waiting_for_io_percent.filter(|percent| percent.0 >= WAITING_FOR_IO_PERCENT)?.0;
        let busy = Some(self.utilization()).filter(|&percent| percent < STARVED_PERCENT)?;
        let evidence = format!("Its GPUs were {busy:.0}% busy, and it waited for a disk {waiting:.0}% of the time.");
        found(
            BottleneckKind::Io,
            evidence,
            "Copy the data to a local disk, pack small files into shards, or read further ahead.",
        )
    }

    fn pausing(&self) -> Option<Bottleneck> {
        let Timeline { paused_ms, pauses, startup_ms, .. } = *self.timeline;
        if paused_ms as f64 >= PAUSED_SHARE * self.active_ms() as f64 {
            let share = 100 * paused_ms / self.active_ms();
            let times = match pauses {
                Some(1) => "once".into(),
                Some(pauses) => format!("{pauses} times"),
                None => "now and then".into(),
            };
            let evidence = format!(
                "Its GPUs stood still {times}, for {} in all: {share}% of its time at work.",
                length(paused_ms)
            );
            let advice = "See what it does in the pauses. Save checkpoints in the background or less often, and keep \
                loader workers alive between epochs.";
            return found(BottleneckKind::Pauses, evidence, advice);
        }
        let startup_ms = Some(startup_ms).filter(|ms| 2 * ms > self.duration_ms())?;
        let evidence =
            format!("It took {} of its {} to begin work on a GPU.", length(startup_ms), length(self.duration_ms()));
        found(
            BottleneckKind::Pauses,
            evidence,
            "Download, install and prepare data before taking a GPU, and cache the result.",
        )
    }

    fn shared(&self) -> Option<Bottleneck> {
        let Sharing { gpu, share } = self.sharing.filter(|_| self.utilization() >= BUSY_PERCENT)?;
        let (kind, evidence) = match *share {
            Share::OfWork(share) => (
                BottleneckKind::SharedGpu,
                format!(
                    "{gpu} was kept busy, but other jobs were on it too: this one's share was {:.0}%.",
                    100.0 * share
                ),
            ),
            // A neighbour that small is more likely an idle notebook than a rival.
            Share::OfMemory(share) if share > 1.0 - SMALL_SHARE => return None,
            Share::OfMemory(share) => (
                if share < SMALL_SHARE { BottleneckKind::Unknown } else { BottleneckKind::SharedGpu },
                format!(
                    "{gpu} was kept busy while other jobs held {:.0}% of the memory in use. Whose work it was is not known.",
                    100.0 * (1.0 - share)
                ),
            ),
        };
        found(kind, evidence, "Move it to a GPU of its own; `gpulore free` finds one.")
    }

    fn busy(&self) -> Option<Bottleneck> {
        let busy = Some(self.utilization()).filter(|&percent| percent >= BUSY_PERCENT)?;
        let advice = "The host keeps up. More speed must come from the GPU's own work: mixed precision, compiled kernels, \
            or more GPUs.";
        found(BottleneckKind::Gpu, format!("Its GPUs were {busy:.0}% busy while it worked."), advice)
    }

    fn light(&self) -> Option<Bottleneck> {
        let busy = Some(self.utilization()).filter(|&percent| percent <= LIGHT_PERCENT)?;
        let memory = self.memory_percent.filter(|&percent| percent <= LIGHT_PERCENT)?;
        let evidence = format!("Its GPUs were {busy:.0}% busy, and it took at most {memory:.0}% of their memory.");
        found(BottleneckKind::LightLoad, evidence, "Try a larger batch, or let it share a GPU or take a smaller one.")
    }
}
