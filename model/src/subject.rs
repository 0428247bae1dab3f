//! What a series or an event is about: a whole machine, or one GPU.

use std::sync::Arc;

use crate::{GpuId, Metric, SubjectKind};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    /// By the name that its GPUs have as their `host`.
    Host(Arc<str>),
    /// A GPU or a MIG instance.
    Gpu(GpuId),
}

impl Subject {
    pub fn kind(&self) -> SubjectKind {
        match self {
            Self::Host(_) => SubjectKind::Host,
            Self::Gpu(_) => SubjectKind::Gpu,
        }
    }

    pub fn gpu(&self) -> Option<GpuId> {
        match self {
            Self::Host(_) => None,
            Self::Gpu(id) => Some(*id),
        }
    }
}

/// One metric of one subject.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesRef {
    pub subject: Subject,
    pub metric: Metric,
}

impl SeriesRef {
    pub fn of_gpu(gpu: GpuId, metric: Metric) -> Self {
        Self { subject: Subject::Gpu(gpu), metric }
    }

    /// Each of `metrics` for each of `subjects`, subject by subject.
    pub fn all(subjects: impl IntoIterator<Item = Subject>, metrics: &[Metric]) -> Vec<Self> {
        let of = |subject: Subject| metrics.iter().map(move |&metric| Self { subject: subject.clone(), metric });
        subjects.into_iter().flat_map(of).collect()
    }
}
