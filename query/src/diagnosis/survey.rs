//! What could not be checked. It is a skip where data or permission was wanting, and otherwise a note.

use std::collections::BTreeMap;

use gpulore_model::{Absence, FindingKind, Metric, SourceHealth, text};

use super::case::Case;
use super::inquiry::Inquiry;
use super::rules::RULES;

/// A check that could not be made for want of data or permission.
#[derive(Debug)]
pub struct Skip {
    pub check: FindingKind,
    pub reason: String,
}

#[derive(Default)]
pub struct Survey {
    /// By check and cause, the GPUs concerned.
    skipped: BTreeMap<(FindingKind, String), Vec<String>>,
    /// By cause and the checks that it rules out, the GPUs concerned.
    excused: BTreeMap<(&'static str, Vec<FindingKind>), Vec<String>>,
    hardware_is_unchecked: bool,
    pub notes: Vec<String>,
    /// The checks for which the reader has said that it has no data at all.
    pub impossible: Vec<(FindingKind, String)>,
}

impl Survey {
    pub fn add(&mut self, case: &Case, too_early: impl Fn(FindingKind) -> Option<&'static str>) {
        // A GPU without samples lowers the coverage, which says it all.
        if case.gpu.recorded.and_then(|all| all.intersect(case.inquiry.window)).is_none() {
            self.hardware_is_unchecked |= case.gpu.imported;
            return;
        }
        let observed_ms = case.gpu.recorded.and_then(|all| all.intersect(case.span)).map_or(0, |all| all.length_ms());
        let mut skips = BTreeMap::new();
        let mut excuses: BTreeMap<&str, Vec<FindingKind>> = BTreeMap::new();
        let mut has_a_hardware_check = !case.gpu.imported;
        for spec in RULES.iter().map(|rule| rule.spec()) {
            let mut excuse = |cause| excuses.entry(cause).or_default().push(spec.kind);
            if self.impossible.iter().any(|(kind, _)| *kind == spec.kind) {
                continue;
            } else if observed_ms < spec.shortest_ms {
                excuse("too little time is recorded");
            } else if let Some(cause) = too_early(spec.kind) {
                excuse(cause);
            } else if let Some(reason) = spec.needs.iter().find_map(|any_of| why_wanting(case, any_of)) {
                self.hardware_is_unchecked |= spec.hardware && !case.gpu.imported;
                skips.insert(spec.kind, reason);
            } else if !spec.needs.iter().all(|any_of| any_of.iter().any(|&metric| case.has(metric))) {
                excuse("the hardware does not report what is needed");
            } else {
                has_a_hardware_check |= spec.hardware && !spec.needs.is_empty();
            }
        }
        self.hardware_is_unchecked |= !has_a_hardware_check;
        skips.extend(RULES.iter().filter_map(|rule| Some((rule.spec().kind, rule.obstacle(case)?))));

        let many_hosts = case.inquiry.gpus.iter().any(|gpu| gpu.host != case.gpu.host);
        let name = if many_hosts { format!("{} {}", text::inert(&case.gpu.host), case.label()) } else { case.label() };
        for skip in skips {
            self.skipped.entry(skip).or_default().push(name.clone());
        }
        for excuse in excuses {
            self.excused.entry(excuse).or_default().push(name.clone());
        }
    }

    /// Adds the skips and the notes, and tells whether any hardware went unchecked.
    pub fn finish(mut self, inquiry: &Inquiry, skipped: &mut Vec<Skip>, notes: &mut Vec<String>) -> bool {
        let on = |gpus: &[String]| match gpus {
            _ if gpus.len() == inquiry.gpus.len() => String::new(),
            [a, b, c, d, rest @ ..] if !rest.is_empty() => format!(" ({a}, {b}, {c}, {d} and {} more)", rest.len()),
            _ => format!(" ({})", gpus.join(", ")),
        };
        let is_possible = |kind| self.impossible.iter().all(|(impossible, _)| *impossible != kind);
        self.hardware_is_unchecked |=
            ![FindingKind::Xid, FindingKind::Ecc, FindingKind::RowRemap].into_iter().any(is_possible);
        skipped.extend(self.impossible.drain(..).map(|(check, reason)| Skip { check, reason }));
        for ((check, cause), gpus) in &self.skipped {
            skipped.push(Skip { check: *check, reason: format!("{cause}{}", on(gpus)) });
        }
        notes.append(&mut self.notes);
        for ((cause, checks), gpus) in &self.excused {
            let names: Vec<_> = checks.iter().map(|check| check.word()).collect();
            notes.push(format!("Not checked for {}: {cause}{}.", names.join(", "), on(gpus)));
        }
        if inquiry.processes_hidden {
            notes.push("Processes are hidden, so each GPU's memory and work are judged as a whole.".into());
        }
        if inquiry.gpus.iter().all(|gpu| gpu.imported) {
            return self.hardware_is_unchecked;
        }

        for rule in RULES {
            if let Some(reason) = rule.obstacle_of_machine(inquiry) {
                self.hardware_is_unchecked |= rule.spec().hardware;
                skipped.push(Skip { check: rule.spec().kind, reason });
            }
        }
        if let Some(why) =
            inquiry.failure_of(SourceHealth::KERNEL_LOG).filter(|_| inquiry.works(SourceHealth::NVML_EVENTS))
        {
            notes.push(format!("XIDs come from NVML alone, since the kernel log cannot be read: {why}."));
        }
        self.hardware_is_unchecked
    }
}

/// Why there is no value of `any_of`, unless there is one or the hardware simply does not have it.
fn why_wanting(case: &Case, any_of: &[Metric]) -> Option<String> {
    let first = *any_of.first()?;
    if case.gpu.imported {
        let what = first.info().smi_columns.first().copied().unwrap_or(first.name());
        return (!any_of.iter().any(|&metric| case.has(metric))).then(|| format!("the log has no values of {what}"));
    }
    // A collector asks for everything, so without a live reason to the contrary the GPU did not give it.
    let reading = case.live?.reading.as_ref()?;
    if any_of.iter().any(|metric| reading.values.contains_key(metric)) {
        return None;
    }
    let has_failed = |metric: &&Metric| match reading.absences.get(metric) {
        // One wrong value among right ones is no reason to doubt the rest.
        Some(Absence::Implausible) => !case.has(**metric),
        absence => absence.is_some_and(|absence| absence.is_a_failure()),
    };
    let failed = any_of.iter().find(has_failed)?;
    Some(format!("{} cannot be read: {}", failed.name(), reading.unavailable.get(failed)?))
}
