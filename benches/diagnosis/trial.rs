//! Puts a scenario before a recorder, and holds its diagnosis against what was planted.

use std::sync::Arc;

use gpulore_model::{Access, Clock, DriverState, GpuInfo, GpuStatus, Live, LiveGpu, ReadError, Snapshot};
use gpulore_query::{Evaluator, Recording};
use serde_json::json;

use crate::node::{self, HOST};
use crate::scenario::{Fault, Scenario};

pub struct Trial {
    /// The planted fault's kind of finding, or the healthy workload.
    pub what: String,
    pub is_sick: bool,
    /// What was said, if a fault was missed or a healthy machine was warned of.
    pub mistake: Option<String>,
    /// Whether a GPU other than the sick one was warned of.
    pub is_misplaced: bool,
}

/// The driver's state, and the one GPU whose call is under way.
struct Collector(DriverState, Option<LiveGpu>);

impl Live for Collector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        Ok(Snapshot { gpus: self.1.iter().cloned().collect(), notes: Vec::new() })
    }

    fn driver(&self) -> DriverState {
        self.0.clone()
    }
}

pub fn run(seed: u64) -> Trial {
    let Scenario { node, workload, fault, unanswered_ms, description } = Scenario::generate(seed);
    let index = fault.map_or(0, |(_, index)| index);
    let waiting = unanswered_ms.map(|ms| LiveGpu {
        host: HOST.into(),
        info: GpuInfo { uuid: Some(node.key(index).id.to_string()), index: Some(index), ..GpuInfo::default() },
        status: GpuStatus::Stale,
        last_seen: None,
        detail: None,
        reading: None,
        processes: Err(String::new()),
        list_absence: None,
        fault: None,
        unanswered_ms: Some(ms),
    });
    let mut node = node.load();
    let has_no_driver = matches!(fault, Some((Fault::NoDriver, _)));
    let failing = DriverState::Failing { since: node.clock.now(), cause: "planted".into() };
    node.engine.live = Arc::new(Collector(if has_no_driver { failing } else { DriverState::Running }, waiting));
    node.engine.recording = Recording::Service { interval_ms: 1000 };
    let evaluator = Evaluator::new(node.engine.machine(&Access::default()), node.store.clone());
    evaluator.poll();

    let answer = node.diagnose(json!({"window": "all"}));
    let warnings = node::warnings(&answer);
    let place = if has_no_driver { json!(null) } else { json!(index) };
    let is_right = match fault {
        Some((fault, _)) => warnings.iter().any(|finding| finding["kind"] == fault.kind() && finding["index"] == place),
        None => warnings.is_empty(),
    };
    let said: Vec<_> = warnings.iter().filter_map(|finding| finding["summary"].as_str()).take(2).collect();
    Trial {
        what: fault.map_or(format!("{workload:?}"), |(fault, _)| fault.kind().into()),
        is_sick: fault.is_some(),
        mistake: (!is_right).then(|| format!("seed {seed}: {description}: {said:?}")),
        is_misplaced: fault.is_some() && warnings.iter().any(|finding| finding["index"] != place),
    }
}
