//! Which processes are listed, in which order, and which one is selected.

use std::cmp::Ordering;

use gpulore_query::questions::processes::Row;

use crate::view::{GpuKey, Page};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Sort {
    #[default]
    Gpu,
    Memory,
    Sm,
    Rss,
    User,
    Job,
    Pid,
}

impl Sort {
    pub fn next(self) -> Self {
        match self {
            Self::Gpu => Self::Memory,
            Self::Memory => Self::Sm,
            Self::Sm => Self::Rss,
            Self::Rss => Self::User,
            Self::User => Self::Job,
            Self::Job => Self::Pid,
            Self::Pid => Self::Gpu,
        }
    }

    /// Whether the largest comes first, unless the order is reversed.
    pub fn descends(self) -> bool {
        matches!(self, Self::Memory | Self::Sm | Self::Rss)
    }

    fn compare(self, a: &Row, b: &Row) -> Ordering {
        match self {
            // The order in which they are answered.
            Self::Gpu => Ordering::Equal,
            Self::Memory => b.memory_used_mib.cmp(&a.memory_used_mib),
            Self::Sm => b.sm_utilization_percent.cmp(&a.sm_utilization_percent),
            Self::Rss => b.rss_mib.cmp(&a.rss_mib),
            Self::User => a.process.labels.user.cmp(&b.process.labels.user),
            Self::Job => a.process.job_id.cmp(&b.process.job_id),
            Self::Pid => a.process.pid.cmp(&b.process.pid),
        }
    }
}

#[derive(Default)]
pub(crate) struct ProcessView {
    pub sort: Sort,
    pub is_reversed: bool,
    pub filter: String,
    /// The one user whose processes are listed.
    pub user: Option<String>,
    /// By its PID and GPU, so that the selection stays on a process while the rows move.
    selected: Option<(u32, GpuKey)>,
}

impl ProcessView {
    pub fn filtered_by(filter: String) -> Self {
        Self { filter, ..Self::default() }
    }

    pub fn list<'a>(&self, all: &'a [Row], gpu: Option<&GpuKey>) -> Vec<&'a Row> {
        let is_on = |row: &Row, gpu: &GpuKey| {
            *gpu == gpu_of(row) || (gpu.uuid.is_some() && gpu.uuid == row.process.labels.mig_uuid)
        };
        let is_wanted = |row: &&Row| {
            gpu.is_none_or(|gpu| is_on(row, gpu))
                && (self.user.is_none() || self.user == row.process.labels.user)
                && matches(row, &self.filter)
        };
        let mut rows: Vec<&Row> = all.iter().filter(is_wanted).collect();
        rows.sort_by(|a, b| self.sort.compare(a, b));
        if self.is_reversed {
            rows.reverse();
        }
        rows
    }

    /// The first row, if the selected one is not among `rows`.
    pub fn selected_place(&self, rows: &[&Row]) -> usize {
        let is_selected = |row: &&Row| self.selected == Some((row.process.pid, gpu_of(row)));
        rows.iter().position(is_selected).unwrap_or(0)
    }

    pub fn select(&mut self, process: Option<(u32, GpuKey)>) {
        self.selected = process;
    }

    pub fn select_by(&mut self, rows: &[&Row], places: isize) {
        let place = self.selected_place(rows).saturating_add_signed(places);
        self.selected = rows.get(place).or(rows.last()).map(|row| (row.process.pid, gpu_of(row)));
    }
}

fn gpu_of(Row { process, .. }: &Row) -> GpuKey {
    let index = process.gpu_index.filter(|_| process.gpu_uuid.is_none());
    GpuKey { host: Some(process.host.clone()), uuid: process.gpu_uuid.clone(), index }
}

/// Whether each word of `filter` is in one of the row's names, in any letter case.
fn matches(row: &Row, filter: &str) -> bool {
    filter.split_whitespace().all(|word| {
        let Row { process, .. } = row;
        let labels = &process.labels;
        let pid = process.pid.to_string();
        let labels =
            [&labels.user, &labels.name, &labels.script, &labels.slurm_job, &labels.pod, &labels.namespace].into_iter();
        let mut names = labels.flatten().chain([&process.job_id, &process.host, &pid]);
        names.any(|name| name.to_lowercase().contains(&word.to_lowercase()))
    })
}

pub(crate) fn report_of(Row { process, .. }: &Row) -> Page {
    // A label alone would mean the latest run that had it.
    let run = process.labels.run_id.as_ref().map(|run| format!("@{run}")).unwrap_or_default();
    Page::Job { id: format!("{}{run}", process.job_id), host: Some(process.host.clone()) }
}
