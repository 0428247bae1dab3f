//! What a server's handlers share: the service, and a queue for each kind of call, so that no kind delays another.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::Deadline;
use gpulore_query::{Call, Entry};

use crate::body::BodyReader;
use crate::extent::Extent;
use crate::operation::Operation;
use crate::queue::{Limits, Queue};
use crate::service::{McpHandler, Service};

pub(crate) struct ServerState {
    pub service: Arc<dyn Service>,
    pub mcp: McpHandler,
    pub bodies: BodyReader,
    pub probes: Queue,
    pub scrapes: Queue,
    /// Live questions, and whatever else reads no window of history.
    pub quick_calls: Queue,
    /// Questions about a short window, which would else wait a hundred times as long as they run.
    brief_questions: Queue,
    historical_questions: Queue,
    exports: Queue,
    checks: Queue,
    imports: Queue,
    backups: Queue,
    repairs: Queue,
    /// A sweep's runs begin and end together.
    runs: Queue,
    /// The operations that are done at once.
    commands: Queue,
}

impl ServerState {
    /// Few calls run at once, so that a crowd costs neither the collector its ticks nor the machine its memory.
    pub fn new(service: Arc<dyn Service>, mcp: McpHandler) -> Self {
        let calls = |running, waiting| Queue::new(Limits { running, waiting, longest_wait: Duration::from_secs(5) });
        let operations = |running| Queue::new(Limits { running, waiting: 24, longest_wait: Duration::from_secs(60) });
        Self {
            service,
            mcp,
            bodies: BodyReader::new(),
            // A probe's own timeout ends its wait.
            probes: Queue::new(Limits { running: 4, waiting: 128, longest_wait: Deadline::LONGEST_QUESTION }),
            scrapes: calls(3, 128),
            quick_calls: calls(3, 256),
            brief_questions: calls(3, 256),
            historical_questions: calls(3, 256),
            exports: operations(4),
            checks: operations(2),
            imports: operations(2),
            backups: operations(2),
            repairs: operations(2),
            runs: calls(8, 512),
            commands: operations(2),
        }
    }

    pub fn queue_for_question(&self, question: &Entry, extent: &Extent) -> &Queue {
        let arguments = question.input_schema().get("properties");
        let is_historical = arguments.is_some_and(|arguments| arguments.get("window").is_some());
        match (is_historical, extent.is_brief()) {
            (false, _) => &self.quick_calls,
            (true, true) => &self.brief_questions,
            (true, false) => &self.historical_questions,
        }
    }

    pub fn queue_for_operation(&self, operation: Operation, call: &Call) -> &Queue {
        match operation {
            Operation::Export => &self.exports,
            // It only fetches what the last backup had to leave out.
            Operation::Check if call.arguments.get("backup").is_some_and(|id| id != "") => &self.commands,
            Operation::Check => &self.checks,
            Operation::Import => &self.imports,
            Operation::Backup => &self.backups,
            Operation::Repair => &self.repairs,
            Operation::Run => &self.runs,
            _ => &self.commands,
        }
    }
}
