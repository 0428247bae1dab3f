//! What a rule is. Each judges one kind of trouble, and describes every episode of it that a case shows.

use gpulore_model::{Action, Episode, FindingKind, Metric, ProcessRecord, ReadError, Severity, Timestamp};

use super::case::{Case, MachineCase};
use super::inquiry::Inquiry;

pub trait Rule: Sync {
    fn spec(&self) -> Spec;

    /// `host` has the cases of all the GPUs of the same machine, this one included.
    fn judge(&self, _case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        Ok(Outcome::Judged(Vec::new()))
    }

    /// The troubles of this machine that are no known GPU's.
    fn judge_machine(&self, _machine: &MachineCase) -> Vec<Episode> {
        Vec::new()
    }

    /// Why it cannot be checked, where that is not for want of a metric in its `Spec`.
    fn obstacle(&self, _case: &Case) -> Option<String> {
        None
    }

    /// The same for all of this machine's GPUs at once.
    fn obstacle_of_machine(&self, _inquiry: &Inquiry) -> Option<String> {
        None
    }

    /// Ends an open episode that `judge` no longer gives, but only on evidence that its cause has gone.
    /// For most rules it is enough that all they need is being read.
    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let is_read = |any_of: &&[Metric]| any_of.iter().any(|&metric| case.latest(metric).is_some());
        Ok(ended(open, self.spec().needs.iter().all(is_read).then(|| case.observed_until())))
    }

    /// When the cause of an open episode went, if `judge_machine` no longer gives it.
    fn conclude_machine(&self, machine: &MachineCase, open: &Episode) -> Option<Timestamp> {
        machine.rebooted_since(open.since)
    }
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub kind: FindingKind,
    /// Whether the machine is at fault, rather than a job.
    pub hardware: bool,
    /// The rule needs a value of at least one metric from each list.
    pub needs: &'static [&'static [Metric]],
    /// With less recorded time, it is too early to tell. That makes a note; `judge` checks durations itself.
    pub shortest_ms: i64,
    /// The advice once an episode that needed an operator has ended.
    pub afterwards: &'static str,
}

impl Spec {
    pub const fn of_hardware(kind: FindingKind, needs: &'static [&'static [Metric]]) -> Self {
        let afterwards = "Nothing now: it has ended. Watch for a repeat, and have the machine inspected if one comes.";
        Self { kind, hardware: true, needs, shortest_ms: 0, afterwards }
    }

    pub const fn of_a_job(kind: FindingKind, needs: &'static [&'static [Metric]], shortest_ms: i64) -> Self {
        Self { hardware: false, shortest_ms, ..Self::of_hardware(kind, needs) }
    }

    /// An episode of this kind, to be completed with `..`. It gets its GPU and its id afterwards.
    pub fn episode(self, advice: Advice, since: Timestamp, ended_at: Option<Timestamp>) -> Episode {
        Episode {
            id: String::new(),
            gpu: None,
            kind: self.kind,
            variant: String::new(),
            since,
            ended_at: ended_at.map(|end| end.max(since)),
            severity: advice.severity,
            action: advice.action,
            hardware: self.hardware,
            process: None,
            tells_of_processes: false,
            summary: String::new(),
            evidence: Vec::new(),
            advice: advice.text.into(),
        }
    }

    /// An episode whose sentence names `holder`, if the job's process is known.
    pub fn episode_of(
        self,
        holder: Option<&ProcessRecord>,
        advice: Advice,
        since: Timestamp,
        ended_at: Option<Timestamp>,
    ) -> Episode {
        let Some(ProcessRecord { process, first_seen, .. }) = holder else {
            return self.episode(advice, since, ended_at);
        };
        Episode {
            variant: format!("{}/{}", process.pid, process.incarnation),
            process: Some(process.clone()),
            tells_of_processes: true,
            ..self.episode(advice, since.max(*first_seen), ended_at)
        }
    }
}

pub enum Outcome {
    Judged(Vec<Episode>),
    /// Nothing is wrong with the data, but it cannot settle the matter yet. The text says why, for a note.
    TooEarly(&'static str),
}

/// How much an episode matters and what to do about it, as a type and in words that say the same.
#[derive(Clone, Copy)]
pub struct Advice {
    pub severity: Severity,
    pub action: Action,
    pub text: &'static str,
}

impl Advice {
    pub const fn info(action: Action, text: &'static str) -> Self {
        Self { severity: Severity::Info, action, text }
    }

    pub const fn warning(action: Action, text: &'static str) -> Self {
        Self { severity: Severity::Warning, action, text }
    }

    pub const fn critical(action: Action, text: &'static str) -> Self {
        Self { severity: Severity::Critical, action, text }
    }
}

/// `open` as it is once it has ended, if there is a time at which it did.
pub fn ended(open: &Episode, at: Option<Timestamp>) -> Option<Episode> {
    Some(Episode { ended_at: Some(at?.max(open.since)), ..open.clone() })
}
