//! Answers questions from one history and one present.

use std::sync::Arc;

use gpulore_model::{Access, Clock, Health, History, Live, ReadError, Snapshot};

use crate::context::Context;
use crate::diagnosis::{Evaluator, Fitness, Machine, Requirements};
use crate::recorder::{Recorder, Recording};
use crate::{Answerer, Call, Entry, Error, ErrorKind, Policy, Tools, export};

#[derive(Clone)]
#[non_exhaustive]
pub struct Engine {
    pub history: Arc<dyn History>,
    pub live: Arc<dyn Live>,
    pub clock: Arc<dyn Clock>,
    pub recording: Recording,
    pub policy: Policy,
    /// The parts that `status` reports on.
    pub health: Vec<Arc<dyn Health>>,
    pub simulated: bool,
    /// This machine's name, for findings that are no GPU's.
    pub host_name: Option<String>,
    /// What stores this machine's findings, in a recorder.
    pub evaluator: Option<Arc<Evaluator>>,
}

struct NoCollector;

impl Live for NoCollector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        Err(ReadError::Unavailable("no collector is running".into()))
    }
}

impl Engine {
    /// An engine with a past alone. Set its fields for more.
    pub fn new(history: Arc<dyn History>, clock: Arc<dyn Clock>) -> Self {
        Self {
            history,
            live: Arc::new(NoCollector),
            clock,
            recording: Recording::Off,
            policy: Policy::default(),
            health: Vec::new(),
            simulated: false,
            host_name: None,
            evaluator: None,
        }
    }

    /// The history as the policy lets it be seen. Nothing reads the unrestricted one.
    pub fn visible_history(&self) -> Arc<dyn History> {
        self.policy.access.history(self.history.clone())
    }

    pub fn visible_live(&self) -> Arc<dyn Live> {
        self.policy.access.live(self.live.clone())
    }

    /// Why samples are not being stored, if they are not.
    pub fn not_ready(&self) -> Option<String> {
        self.recorder().not_ready()
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder {
            recording: self.recording,
            simulated: self.simulated,
            clock: self.clock.as_ref(),
            health: &self.health,
            host_name: self.host_name.as_deref(),
            evaluator: self.evaluator.as_deref(),
            hides_gpus: self.policy.access.gpus.is_some(),
            hides_processes: self.policy.access.hide_processes,
        }
    }

    /// This machine as the policy and `access` let it be seen.
    pub fn machine(&self, access: &Access) -> Machine {
        Machine {
            history: access.history(self.visible_history()),
            live: access.live(self.visible_live()),
            clock: self.clock.clone(),
            health: self.health.clone(),
            processes_hidden: self.policy.access.hide_processes || access.hide_processes,
        }
    }

    /// Whether this machine is fit for jobs.
    pub fn fitness(&self, call: &Call) -> Result<Fitness, Error> {
        if self.history.capabilities().of_other_machines {
            return Err(Error::bad_argument("health judges one node; ask that node, or use diagnose for a fleet"));
        }
        let requirements = Requirements::of(&call.arguments)?;
        let is_a_first_look = self.recording == Recording::Off;
        let fitness = Fitness::of(&self.machine(&call.access), &requirements, is_a_first_look);
        Ok(Fitness { simulated: self.simulated, ..fitness })
    }

    /// Writes raw samples as CSV.
    pub fn export(&self, call: &Call, output: &mut dyn std::io::Write) -> Result<(), Error> {
        self.policy.require_export()?;
        self.with_context(call, |context| export::write(context, &call.arguments, output))
    }

    fn with_context<T>(&self, call: &Call, run: impl FnOnce(Context) -> T) -> T {
        let history = call.access.history(self.visible_history());
        let live = call.access.live(self.visible_live());
        run(Context::new(self.recorder(), call, history.as_ref(), live.as_ref()))
    }
}

impl Answerer for Engine {
    fn tools(&self) -> Tools {
        self.policy.offered()
    }

    fn ask(&self, question: &'static Entry, call: &Call) -> Result<String, Error> {
        let span = tracing::info_span!(
            target: "gpulore::question",
            "question",
            otel.name = question.tool,
            otel.status_code = tracing::field::Empty,
            gpulore.transport = call.transport.name(),
        );
        let _entered = span.enter();
        Policy { tools: self.tools(), access: call.access.clone() }.require(question)?;
        call.deadline.check()?;
        let run = |context: Context| ((question.run)(question, &context, &call.arguments), context.may_lack_gpus.get());
        let (mut answer, may_lack_gpus) = self.with_context(call, run);
        // Just after a first start the store lacks the GPUs that the collector is still finding. A snapshot waits for it.
        if (may_lack_gpus || answer.as_ref().is_err_and(|error| error.kind == ErrorKind::UnknownGpu))
            && self.recording.interval_ms().is_some()
            && self.live.snapshot().is_ok()
        {
            answer = self.with_context(call, run).0;
        }
        // A read that was interrupted may have become a note or a skipped check, so such an answer is not given.
        let answer = call.deadline.check().map_err(Error::from).and(answer);
        if answer.is_err() {
            span.record("otel.status_code", "error");
        }
        answer
    }
}
