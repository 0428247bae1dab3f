//! What this backend's dcgm-exporter series are like: which fields there are, and which labels name a GPU's job.
//!
//! A file on each node chooses the fields, and the scrape's configuration renames labels, so both are asked of the
//! backend's index for each question.

use std::collections::HashSet;
use std::sync::Arc;

use gpulore_model::dcgm::{self, Field, key};
use gpulore_model::time::DAY_MS;
use gpulore_model::{
    Condition, Grouping, Label, Matching, Metric, Process, ProcessFilter, ProcessKind, ReadError, Window,
};

use super::terms::either;
use crate::shares::Holder;
use crate::transport::{Api, Labels, Matchers, NAME, Row, Selector, labels};

/// The label of a GPU's UUID, and its spelling in the exporter's old namespace.
pub const BY_GPU: &[&str] = &[key::UUID, "uuid"];
pub const BY_INSTANCE: &[&str] = &[key::UUID, "uuid", key::MIG_ID];

/// Any of these shows that a GPU is there. Memory comes first, since a MIG instance and a virtual GPU have it too.
pub const SIGNS_OF_LIFE: [Metric; 4] =
    [Metric::MemoryUsed, Metric::GpuUtilization, Metric::Temperature, Metric::PowerDraw];

/// A scrape adds the pod and container of the exporter itself, where the series has no label of that name.
const OF_THE_EXPORTER: [(&str, &str); 2] =
    [(key::POD, ".*dcgm-exporter.*"), (key::CONTAINER, "exporter|dcgm-exporter|nvidia-dcgm-exporter|gpulore")];
/// [`Dialect::marked`] sets these, so that they outlast a sum that leaves out the pod's name and the job's id.
const IN_A_POD: &str = "in_a_pod";
const IN_A_SLURM_JOB: &str = "in_a_slurm_job";

#[derive(Clone, Copy)]
struct PodLabels {
    pod: &'static str,
    namespace: &'static str,
}

/// The first that any series has is meant for all: beside `exported_pod`, `pod` is always the exporter's own.
const POD_LABELS: [PodLabels; 3] = [
    PodLabels { pod: "exported_pod", namespace: "exported_namespace" },
    PodLabels { pod: "pod_name", namespace: "pod_namespace" },
    PodLabels { pod: key::POD, namespace: key::NAMESPACE },
];

/// Whether these names of series are enough to find GPUs by.
pub fn is_among(names: &HashSet<String>) -> bool {
    dcgm::FIELDS.iter().any(|field| SIGNS_OF_LIFE.contains(&field.metric) && names.contains(field.name))
}

#[derive(Default)]
pub struct Dialect {
    names: HashSet<String>,
    pods: Option<PodLabels>,
    has_slurm_jobs: bool,
    /// The place of the [witness](Self::witness) among the signs of life.
    witness: usize,
}

impl Dialect {
    /// The GPUs that are asked about match one of `scopes`.
    pub fn read(api: &Api, scopes: &[Matchers], reach: Window) -> Result<Self, ReadError> {
        let names = api.label_values(NAME, &[], reach)?;
        let names = names.into_iter().filter(|name| name.starts_with("DCGM_FI_")).collect();
        let mut dialect = Self { names, ..Self::default() };
        dialect.choose_witness(api, scopes)?;
        // Each pod starts new series, so a long look into the index is costly where there are any.
        let last_day = Window::new(reach.start.max(reach.end - DAY_MS), reach.end);
        dialect.read_job_labels(api, last_day)?;
        if !dialect.names_jobs() && last_day != reach {
            dialect.read_job_labels(api, reach)?;
        }
        match api.attempt(|| dialect.two_spellings(api, reach)) {
            Ok(None) => {}
            Ok(Some((own, other))) => api.incomplete(format!(
                "Some series name their pod in the label {other} instead of {own}, as after a change of honorLabels. \
                 Their GPUs count as nobody's."
            )),
            Err(ReadError::Refused(why)) => api.incomplete(format!("Some pods may be left out, since {why}.")),
            Err(other) => return Err(other),
        }
        Ok(dialect)
    }

    /// The sign of life that the most GPUs have now. One with unified memory has no figure of that.
    fn choose_witness(&mut self, api: &Api, scopes: &[Matchers]) -> Result<(), ReadError> {
        let devices = |sign: Selector| {
            either(scopes.iter().map(|scope| Some(format!("group by ({}) ({})", labels(BY_INSTANCE), sign.and(scope)))))
        };
        let each: Vec<Option<String>> = self.signs_of_life().map(devices).collect();
        let [first, others @ ..] = each.as_slice() else { return Ok(()) };
        let Some((first, others)) = first.as_ref().zip(either(others.to_vec())) else { return Ok(()) };
        if api.query(&format!("count({others} unless {first})"), api.now)?.is_empty() {
            return Ok(());
        }
        let any = format!("({first} or {others})");
        let lacking: Vec<String> = each.iter().flatten().map(|own| format!("count({any} unless {own})")).collect();
        let count = |rows: &Vec<Row>| rows.first().and_then(|row| row.value()).map_or(0, |count| count as usize);
        let counts: Vec<usize> = api.instant(&lacking, api.now)?.iter().map(count).collect();
        let fewest = counts.iter().copied().min().unwrap_or_default();
        self.witness = counts.iter().position(|&count| count == fewest).unwrap_or_default();
        if fewest > 0 {
            api.incomplete(format!(
                "No one field is shown for all GPUs, so the jobs of {fewest} of them are not seen."
            ));
        }
        Ok(())
    }

    /// The label in which pods are looked for, and another that names some of the pods of `reach`.
    fn two_spellings(&self, api: &Api, reach: Window) -> Result<Option<(&'static str, &'static str)>, ReadError> {
        let Some((witness, own)) = self.witness().zip(self.pods) else { return Ok(None) };
        let names = api.label_names(&witness, reach)?;
        for other in POD_LABELS.into_iter().filter(|other| other.pod != own.pod && names.contains(other.pod)) {
            let mut named = Self { pods: Some(other), ..Self::default() }.of_pods().unwrap_or_default();
            if other.pod == key::POD {
                named = named.equal(own.pod, "");
            }
            if api.label_names(&witness.and(&named), reach)?.contains(other.pod) {
                return Ok(Some((own.pod, other.pod)));
            }
        }
        Ok(None)
    }

    fn read_job_labels(&mut self, api: &Api, window: Window) -> Result<(), ReadError> {
        let Some(witness) = self.witness() else { return Ok(()) };
        let labels = api.label_names(&witness, window)?;
        let has = |label: &str| labels.contains(label);
        self.has_slurm_jobs = has(key::SLURM_JOB);
        self.pods = POD_LABELS.into_iter().find(|labels| has(labels.pod)).map(|labels| PodLabels {
            // A scrape renames only the labels that it has itself.
            namespace: if has(labels.namespace) { labels.namespace } else { key::NAMESPACE },
            ..labels
        });
        if let Some(of_pods) = self.of_pods().filter(|_| self.may_name_the_exporter())
            && !api.label_names(&witness.and(&of_pods), window)?.contains(key::POD)
        {
            self.pods = None;
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn field(&self, metric: Metric) -> Option<Field> {
        let mut fields = dcgm::FIELDS.iter().chain([&dcgm::ENGINE_ACTIVE]);
        fields.find(|field| field.metric == metric && self.has(field.name)).copied()
    }

    pub fn selector(&self, metric: Metric) -> Option<Selector> {
        self.field(metric).map(|field| Selector::named(field.name.into()))
    }

    pub fn signs_of_life(&self) -> impl Iterator<Item = Selector> {
        SIGNS_OF_LIFE.into_iter().filter_map(|metric| self.selector(metric))
    }

    /// The series that stands for a GPU where only its presence or its labels matter.
    pub fn witness(&self) -> Option<Selector> {
        self.signs_of_life().nth(self.witness)
    }

    pub fn names_jobs(&self) -> bool {
        self.pods.is_some() || self.has_slurm_jobs
    }

    fn may_name_the_exporter(&self) -> bool {
        self.pods.is_some_and(|labels| labels.pod == key::POD)
    }

    fn of_pods(&self) -> Option<Matchers> {
        let named = Matchers::default().present(self.pods?.pod);
        Some(self.exporters_own().fold(named, |named, (label, pattern)| named.unlike(label, pattern)))
    }

    fn exporters_own(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        OF_THE_EXPORTER.into_iter().filter(|_| self.may_name_the_exporter())
    }

    /// Together they match the series of allocated GPUs, at least where those pass `filter`.
    pub fn allocated(&self, filter: &ProcessFilter) -> Vec<Matchers> {
        let mut narrowed = Matchers::default();
        for condition @ Condition { matching, text, .. } in filter.conditions() {
            let Some(label) = self.label_of(condition.label) else { return Vec::new() };
            // A pod may be named by its UID, which has 36 characters.
            if matching == Matching::Whole && text.len() != 36 && text.len() < 1000 {
                narrowed = narrowed.equal(label, text);
            }
        }
        let of_slurm = self.has_slurm_jobs.then(|| Matchers::default().present(key::SLURM_JOB));
        let all = of_slurm.into_iter().chain(self.of_pods()).filter(|_| filter.pid.is_none());
        all.map(|allocated| allocated.and(&narrowed)).collect()
    }

    /// The label that holds one of a process's, if any does.
    pub fn label_of(&self, label: Label) -> Option<&'static str> {
        match label {
            Label::Pod => self.pods.map(|labels| labels.pod),
            Label::Namespace => self.pods.map(|labels| labels.namespace),
            Label::PodUid => self.pods.map(|_| key::POD_UID),
            Label::SlurmJob => self.has_slurm_jobs.then_some(key::SLURM_JOB),
            _ => None,
        }
    }

    fn of_jobs(&self) -> impl Iterator<Item = &'static str> {
        Label::ALL.iter().filter_map(|&label| self.label_of(label))
    }

    /// The labels that tell allocations apart, on a GPU or a MIG instance.
    pub fn by_allocation(&self) -> Vec<&'static str> {
        BY_INSTANCE.iter().copied().chain(self.of_jobs()).collect()
    }

    /// The labels of a [marked](Self::marked) term from which [`Self::holder`] tells the groups of each GPU apart.
    pub fn by_owner(&self, groupings: &[Grouping]) -> Vec<&'static str> {
        let needs = |label: Label, grouping: &Grouping| match grouping.label() {
            Some(own) => [own.scope(), Some(own), own.stand_in()].contains(&Some(label)),
            None => grouping.needs_processes(),
        };
        let needed = Label::ALL.iter().filter(|&&label| groupings.iter().any(|grouping| needs(label, grouping)));
        BY_GPU
            .iter()
            .copied()
            .chain([IN_A_POD, IN_A_SLURM_JOB])
            .chain(needed.filter_map(|&label| self.label_of(label)))
            .collect()
    }

    /// `term`, with a mark on each result that is a job's.
    pub fn marked(&self, term: &str) -> String {
        let of_pods = self.pods.map(|labels| (IN_A_POD, "1", labels.pod, ".+"));
        let of_the_exporter = self.exporters_own().map(|(label, pattern)| (IN_A_POD, "", label, pattern));
        let of_slurm = self.has_slurm_jobs.then_some((IN_A_SLURM_JOB, "1", key::SLURM_JOB, ".+"));
        of_pods.into_iter().chain(of_the_exporter).chain(of_slurm).fold(
            term.into(),
            |term, (mark, value, label, pattern)| {
                format!(r#"label_replace({term},"{mark}","{value}","{label}","{pattern}")"#)
            },
        )
    }

    /// Whose a result of a [marked](Self::marked) term is.
    pub fn holder(&self, labels: &Labels) -> Holder {
        let is_in_a_pod = labels.get(IN_A_POD).is_some();
        if is_in_a_pod || labels.get(IN_A_SLURM_JOB).is_some() {
            Holder::Known(Arc::new(self.process(labels, is_in_a_pod)))
        } else if self.names_jobs() {
            Holder::Nobody
        } else {
            Holder::Unknown
        }
    }

    /// The job of a series that is [allocated](Self::allocated).
    pub fn job(&self, labels: &Labels) -> Option<Process> {
        Some(self.process(labels, true)).filter(|job| job.pod.is_some() || job.slurm_job.is_some())
    }

    fn process(&self, labels: &Labels, is_in_a_pod: bool) -> Process {
        let mut job = Process { kind: ProcessKind::Allocation, ..Process::default() };
        for &label in Label::ALL.iter().filter(|&&label| is_in_a_pod || label == Label::SlurmJob) {
            job.set(label, self.label_of(label).and_then(|name| labels.text(name)));
        }
        job
    }
}
