//! What Slurm and the kubelet have allocated. The runs and the notebook were started by hand, and have no allocation.

use gpulore_model::{Allocation, AllocationWatch, JobKind, Process, Timestamp, Window};

use super::node::uuid;
use super::story::{FORGOTTEN_SHELL, GPU_COUNT, Job, SWEEP_GPU, slurm_id};

/// Those that end in `window` or outlast it, as they stand at its end. None is known from before `known_since`.
pub fn allocations(window: Window, known_since: Timestamp) -> impl Iterator<Item = Allocation> {
    let at = window.end - 1;
    let of_jobs = Job::first_ranks(window).map(|job| (job.process(), job.given_gpus(), job.span));
    let ended_shells = FORGOTTEN_SHELL.touching(window).filter(move |span| window.contains(span.end));
    let shells = ended_shells.chain(FORGOTTEN_SHELL.during(at)).map(|span| {
        let owner =
            Process { user: Some("robotics".into()), slurm_job: Some(slurm_id(span.start)), ..Process::default() };
        (owner, vec![SWEEP_GPU], span)
    });
    of_jobs.chain(shells).filter_map(move |(owner, gpus, span)| {
        let job = Some(owner.job()).filter(|job| matches!(job.kind, JobKind::Slurm | JobKind::Pod))?;
        let mut allocation = Allocation::new(job, gpus.into_iter().map(uuid).collect(), span.start.max(known_since));
        allocation.until = at.min(span.end);
        allocation.has_ended = at >= span.end;
        allocation.account = owner.slurm_job.and(owner.user.as_deref()).map(|user| slurm_account(user).into());
        allocation.user = owner.user;
        Some(allocation)
    })
}

fn slurm_account(user: &str) -> &'static str {
    match user {
        "vision" | "robotics" => "perception",
        _ => "language",
    }
}

pub fn watch(since: Timestamp, until: Timestamp) -> AllocationWatch {
    AllocationWatch::new((0..GPU_COUNT).map(uuid).collect(), since, until)
}
