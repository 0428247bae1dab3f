use std::sync::Arc;

use gpulore_model::{Absence, GpuInfo, GpuStatus, Health, Live, LiveGpu, ReadError, Reading, Snapshot, SourceHealth};
use gpulore_query::Recording;

use super::*;

/// A collector that sees GPU 0, and the state of its sources of XIDs.
#[derive(Clone)]
struct Collector {
    status: GpuStatus,
    reading: Reading,
    nvml_events: bool,
    kernel_log: bool,
}

impl Default for Collector {
    fn default() -> Self {
        Self { status: GpuStatus::Ok, reading: Reading::default(), nvml_events: true, kernel_log: true }
    }
}

impl Live for Collector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        let gpu = LiveGpu {
            list_absence: None,
            fault: None,
            unanswered_ms: None,
            host: node::HOST.into(),
            info: GpuInfo { uuid: Some("GPU-0".into()), index: Some(0), ..GpuInfo::default() },
            status: self.status,
            last_seen: None,
            detail: None,
            reading: (self.status == GpuStatus::Ok).then(|| self.reading.clone()),
            processes: Ok(training().processes.unwrap()),
        };
        Ok(Snapshot { gpus: vec![gpu], notes: Vec::new() })
    }
}

impl Health for Collector {
    fn sources(&self) -> Vec<SourceHealth> {
        let source = |name, ok| SourceHealth::new(name, ok, "permission denied");
        vec![source(SourceHealth::NVML_EVENTS, self.nvml_events), source(SourceHealth::KERNEL_LOG, self.kernel_log)]
    }
}

fn watched(node: Node, collector: Collector) -> Value {
    let (mut loaded, collector) = (node.load(), Arc::new(collector));
    loaded.engine.recording = Recording::Service { interval_ms: 10_000 };
    loaded.engine.live = collector.clone();
    loaded.engine.health = vec![collector];
    loaded.diagnose(json!({}))
}

fn skipped(answer: &Value) -> Vec<&str> {
    answer["skipped"].as_array().unwrap().iter().map(|skip| skip["check"].as_str().unwrap()).collect()
}

fn healthy() -> Node {
    one_gpu(|_| training())
}

#[test]
fn a_short_window_no_peers_and_absent_hardware_are_notes() {
    let answer = watched(one_gpu_for(20, |_| training()), Collector::default());
    assert_eq!((&answer["verdict"], &answer["node_health"]), (&json!("OK"), &json!("OK")), "{answer}");
    let notes = answer["notes"].to_string();
    assert!(notes.contains("memory_leak, idle_holder") && notes.contains("ecc, row_remap"), "{notes}");
    assert!(watched(healthy(), Collector::default())["notes"].to_string().contains("straggler: no other GPU"));
}

#[test]
fn xids_are_skipped_only_when_neither_source_works() {
    let answer = watched(healthy(), Collector { kernel_log: false, ..Collector::default() });
    assert!(answer["verdict"] == "OK" && answer["notes"].to_string().contains("kernel log"), "{answer}");
    let answer = watched(healthy(), Collector { kernel_log: false, nvml_events: false, ..Collector::default() });
    assert_eq!((&answer["verdict"], skipped(&answer)), (&json!("INCOMPLETE"), vec!["xid"]));
    assert_eq!(answer["node_health"], "INCOMPLETE");
}

#[test]
fn a_reading_that_is_denied_skips_its_check() {
    let mut collector = Collector::default();
    collector.reading.unavailable.insert(EccUncorrected, "no permission".into());
    collector.reading.absences.insert(EccUncorrected, Absence::NoPermission);
    // Its words do not matter.
    collector.reading.unavailable.insert(RemapPending, "error: no permission, it failed".into());
    collector.reading.absences.insert(RemapPending, Absence::Unsupported);
    let answer = watched(healthy(), collector);
    assert_eq!((&answer["verdict"], skipped(&answer)), (&json!("INCOMPLETE"), vec!["ecc"]));
    assert_eq!(answer["node_health"], "INCOMPLETE");
}

#[test]
fn a_log_is_never_ok_for_the_columns_that_it_lacks() {
    let mut log = Node { host: Some("lab"), ..Node::new(HOUR, 30) };
    log.gpu(0, "H100", |_| training().with(ThrottleReasons, 0.0));
    let answer = log.answer();
    assert_eq!(
        (&answer["verdict"], skipped(&answer)),
        (&json!("INCOMPLETE"), vec!["xid", "ecc", "row_remap", "link_degraded"])
    );
    assert!(answer["skipped"][1]["reason"].as_str().unwrap().contains("ecc.errors.uncorrected.volatile.total"));
}

#[test]
fn a_log_of_watts_alone_says_nothing_of_the_hardware() {
    let health = |moment: Moment| {
        let mut log = Node { host: Some("lab"), ..Node::new(HOUR, 30) };
        log.gpu(0, "H100", |_| moment.clone());
        log.answer()["node_health"].clone()
    };
    let watts = Moment::default().with(PowerDraw, 300.0);
    assert_eq!([health(watts.clone()), health(watts.with(EccUncorrected, 0.0))], ["INCOMPLETE", "OK"]);
}

#[test]
fn findings_can_be_narrowed_without_changing_the_verdict() {
    let node = one_gpu(|_| idle().with(MemoryUsed, 80_000.0)).event(Some(0), xid(HOUR, 31, "")).load();
    let kinds = |arguments| {
        let answer = node.diagnose(arguments);
        assert_eq!(answer["verdict"], "WARNING");
        answer["findings"].as_array().unwrap().iter().map(|finding| finding["kind"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(kinds(json!({"active": true})), ["idle_holder", "memory_near_full"]);
    assert_eq!(kinds(json!({"active": "false"})), ["xid"]);
    assert_eq!(kinds(json!({"min_severity": "warning"})), ["idle_holder", "xid"]);
    assert_eq!(kinds(json!({"min_severity": "critical"})), [""; 0]);
}

#[test]
fn only_an_active_hardware_fault_counts_against_the_node() {
    let verdicts = |node| {
        let answer = watched(node, Collector::default());
        json!([answer["verdict"], answer["node_health"]])
    };
    let fault = || xid(HOUR, 48, "");
    assert_eq!(verdicts(one_gpu(|_| idle())), json!(["WARNING", "OK"]));
    assert_eq!(verdicts(healthy().event(Some(0), fault())), json!(["CRITICAL", "CRITICAL"]));
    let rebooted = healthy().event(Some(0), fault()).event(None, event(HOUR + 60, EventKind::Reboot, Severity::Info));
    assert_eq!(verdicts(rebooted), json!(["CRITICAL", "OK"]));
}

#[test]
fn a_gpu_that_is_lost_or_missing_now_is_critical_and_a_stale_one_is_unobserved() {
    for (status, health) in
        [(GpuStatus::Lost, "CRITICAL"), (GpuStatus::Missing, "CRITICAL"), (GpuStatus::Stale, "INCOMPLETE")]
    {
        assert_eq!(watched(healthy(), Collector { status, ..Collector::default() })["node_health"], health);
    }
}

#[test]
fn with_processes_hidden_a_finding_names_none() {
    let crash = Event { pid: Some(100), process_name: Some("python".into()), ..xid(HOUR, 31, "") };
    let mut loaded = one_gpu(|_| idle()).event(Some(0), crash).load();
    assert!(loaded.diagnose(json!({})).to_string().contains("python"));
    loaded.engine.policy.access.hide_processes = true;
    let answer = loaded.diagnose(json!({}));
    assert_eq!(warnings(&answer).iter().map(|finding| &finding["pid"]).collect::<Vec<_>>(), [&Value::Null; 2]);
    assert!(!answer.to_string().contains("python") && skipped(&answer).is_empty(), "{answer}");
}

/// A quick part of the diagnosis benchmark, on seeds that it does not report.
#[test]
fn planted_faults_are_found_and_healthy_machines_are_not_warned_of() {
    let trials: Vec<_> = (0..24).map(trial::run).collect();
    assert_eq!(trials.iter().filter_map(|trial| trial.mistake.as_ref()).collect::<Vec<_>>(), [""; 0]);
    assert!(!trials.iter().any(|trial| trial.is_misplaced));
    let kinds: std::collections::HashSet<_> =
        trials.iter().filter(|trial| trial.is_sick).map(|trial| &trial.what).collect();
    assert!(kinds.len() >= 8, "{kinds:?}");
}
