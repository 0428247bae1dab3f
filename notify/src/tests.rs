//! One target through outages, restarts, flapping and storms, on a clock that the tests move.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::time::DAY_MS;
use gpulore_model::{
    Action, Clock, Episode, FindingKind, Gpu, GpuId, GpuInfo, ManualClock, Memos, Process, ProcessKind, Severity,
    Timestamp, Window,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::alert::{Origin, Realness};
use crate::finding::Finding;
use crate::ledger::MOST_EPISODES;
use crate::sender::{Context, Sender};
use crate::target::{Target, TargetFile};
use crate::transport::Failure;

/// 2026-03-01 00:00 UTC.
const START: Timestamp = Timestamp(1_772_323_200_000);

#[derive(Default)]
struct Notes(Mutex<BTreeMap<String, String>>);

impl Memos for Notes {
    fn memo(&self, key: &str) -> Option<String> {
        self.0.lock().get(key).cloned()
    }

    fn set_memo(&self, key: &str, value: String) {
        self.0.lock().insert(key.into(), value);
    }
}

struct Lab {
    clock: Arc<ManualClock>,
    context: Context,
    target: Target,
    sender: Sender,
    stored: Vec<Finding>,
    /// While it is set, requests fail and ask for this wait.
    outage: Option<Duration>,
    requests: usize,
    received: Vec<Value>,
}

impl Lab {
    fn new(kind: &str) -> Self {
        let clock = Arc::new(ManualClock::new(START));
        let public_url = Some("https://node7.example/".parse().unwrap());
        let context = Context {
            origin: Origin { host: "node7".into(), public_url, realness: Realness::Observed },
            least_severity: Severity::Warning,
            hides_processes: false,
            memos: Arc::new(Notes::default()),
            clock: clock.clone(),
        };
        let target = TargetFile::parse(&format!("{kind} http://receiver.example/hush")).targets.remove(0);
        let sender = Sender::new(&target, context.clone());
        Self { clock, context, target, sender, stored: Vec::new(), outage: None, requests: 0, received: Vec::new() }
    }

    fn restart(&mut self) {
        self.sender = Sender::new(&self.target, self.context.clone());
    }

    /// A GPU is lost now, and hits a job. The test may make something else of it.
    fn begin(&mut self, index: u32) -> &mut Episode {
        let info = GpuInfo { uuid: Some(format!("GPU-{index}")), index: Some(index), ..GpuInfo::default() };
        let gpu = Gpu {
            id: GpuId(index),
            host: "node7".into(),
            info,
            displaced: false,
            imported: false,
            retired: false,
            recorded: None,
            interval_ms: 1000,
        };
        let episode = Episode {
            id: format!("e{}", self.stored.len()),
            gpu: Some(gpu.id),
            kind: FindingKind::GpuLost,
            variant: String::new(),
            since: self.clock.now(),
            ended_at: None,
            severity: Severity::Critical,
            action: Action::Reboot,
            hardware: true,
            process: Some(process_of("ada")),
            tells_of_processes: false,
            summary: format!("GPU {index} fell off the bus."),
            evidence: Vec::new(),
            advice: "Reboot the node.".into(),
        };
        self.stored.push(Finding { episode, gpu: Some(gpu) });
        &mut self.stored.last_mut().unwrap().episode
    }

    /// An XID that is over as it comes.
    fn passing(&mut self, index: u32, xid: u32) -> &mut Episode {
        let episode = self.begin(index);
        episode.kind = FindingKind::Xid;
        episode.variant = xid.to_string();
        episode.severity = Severity::Warning;
        episode.hardware = false;
        episode.ended_at = Some(episode.since);
        episode
    }

    fn end_all(&mut self) {
        for finding in &mut self.stored {
            finding.episode.ended_at.get_or_insert(self.clock.now());
        }
    }

    fn pass(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.clock.advance(1000);
            let window = Window::new(self.sender.horizon(), Timestamp::MAX);
            let findings = self.stored.iter().filter(|finding| finding.episode.touches(window)).cloned().collect();
            self.sender.take_turn(&self.target, findings, |body| {
                self.requests += 1;
                match self.outage {
                    Some(wait) => return Err(Failure { why: "it is down".into(), retry_after: Some(wait) }),
                    None => self.received.push(body.clone()),
                }
                Ok(())
            });
        }
    }

    /// The status of each alert in a webhook's bodies.
    fn statuses(&self) -> Vec<&str> {
        let alerts = self.received.iter().flat_map(|body| body["alerts"].as_array().unwrap());
        alerts.map(|alert| alert["status"].as_str().unwrap()).collect()
    }

    fn text(&self, place: usize) -> &str {
        self.received[place]["text"].as_str().unwrap()
    }
}

fn process_of(user: &str) -> Arc<Process> {
    let text = |text: &str| Some(text.to_owned());
    let process = Process { pid: 4001, user: text(user), name: text("python"), ..Process::default() };
    Arc::new(Process { script: text("train.py"), slurm_job: text("77"), ..process })
}

#[test]
fn a_finding_is_told_once_as_it_begins_and_once_as_it_ends_whenever_the_sender_restarts() {
    for restart_at in (0..200).step_by(7) {
        let mut lab = Lab::new("webhook");
        lab.begin(1);
        for second in 0..200 {
            if second == restart_at {
                lab.restart();
            }
            if second == 50 {
                lab.end_all();
            }
            lab.pass(1);
            assert_eq!(lab.received.len(), if second < 109 { 1 } else { 2 }, "at {second}");
        }
        assert_eq!(lab.statuses(), ["firing", "resolved"]);
        let [firing, resolved] = [0, 1].map(|place| &lab.received[place]["alerts"][0]);
        assert_eq!((&firing["labels"], &firing["fingerprint"]), (&resolved["labels"], &resolved["fingerprint"]));
        let labels =
            ["kind", "severity", "host", "gpu_index", "uuid", "user", "job_id"].map(|it| &firing["labels"][it]);
        assert_eq!(json!(labels), json!(["gpu_lost", "critical", "node7", "1", "GPU-1", "ada", "slurm:77"]));
        assert_eq!([&firing["endsAt"], &resolved["endsAt"]], ["0001-01-01T00:00:00Z", "2026-03-01T00:00:50Z"]);
    }
}

#[test]
fn what_came_and_went_in_an_outage_of_days_is_told_afterwards() {
    let mut lab = Lab::new("webhook");
    lab.outage = Some(Duration::ZERO);
    lab.begin(1);
    lab.pass(600);
    assert!(lab.requests < 50, "{}", lab.requests);
    let health = lab.sender.state.health(&lab.target);
    assert!(!health.ok && health.detail.ends_with("it is down; 1 waiting"), "{health:?}");
    lab.end_all();
    lab.clock.advance(3 * DAY_MS);
    lab.pass(30);
    lab.restart();
    lab.outage = None;
    lab.pass(300);
    assert_eq!(lab.statuses(), ["firing", "resolved"]);
    assert!(lab.sender.state.health(&lab.target).ok);
}

#[test]
fn a_wait_that_the_target_asks_for_is_kept() {
    let mut lab = Lab::new("slack");
    lab.outage = Some(Duration::from_secs(100));
    lab.begin(1);
    lab.pass(100);
    assert_eq!(lab.requests, 1);
    lab.pass(1);
    assert_eq!(lab.requests, 2);
}

#[test]
fn a_new_target_hears_of_what_goes_on_and_is_severe_enough() {
    let mut lab = Lab::new("webhook");
    lab.begin(0).since = START - DAY_MS;
    let old = lab.passing(1, 31);
    (old.since, old.ended_at) = (START - 600_000, Some(START - 600_000));
    lab.begin(2).severity = Severity::Info;
    lab.pass(200);
    assert_eq!(lab.statuses(), ["firing"]);
    assert_eq!(lab.received[0]["commonLabels"]["gpu_index"], "0");
}

#[test]
fn one_that_grows_worse_is_told_again_and_one_that_eases_or_finds_its_owner_is_not() {
    let mut lab = Lab::new("webhook");
    let episode = lab.passing(1, 31);
    (episode.ended_at, episode.process) = (None, None);
    lab.pass(10);
    lab.stored[0].episode.process = Some(process_of("ada"));
    lab.pass(10);
    assert_eq!(lab.statuses(), ["firing"]);
    lab.stored[0].episode.severity = Severity::Critical;
    lab.pass(10);
    lab.stored[0].episode.severity = Severity::Info;
    lab.end_all();
    lab.pass(100);
    assert_eq!(lab.statuses(), ["firing", "firing", "resolved"]);
}

#[test]
fn alertmanager_is_told_that_the_milder_alert_has_ended_when_one_grows_worse() {
    let mut lab = Lab::new("alertmanager");
    lab.begin(1).severity = Severity::Warning;
    lab.pass(10);
    lab.stored[0].episode.severity = Severity::Critical;
    lab.pass(1);
    let [worse, milder] = [0, 1].map(|place| &lab.received[1][place]);
    assert_eq!([&worse["labels"]["severity"], &worse["endsAt"]], ["critical", "2026-03-02T00:00:11Z"]);
    assert_eq!(milder["labels"], lab.received[0][0]["labels"]);
    assert_eq!(milder["endsAt"], "2026-03-01T00:00:11Z");
}

#[test]
fn two_unused_allocations_of_one_gpu_are_two_alerts() {
    let mut lab = Lab::new("webhook");
    for job in ["300", "301"] {
        let episode = lab.passing(1, 0);
        let allocation = Process { kind: ProcessKind::Allocation, slurm_job: Some(job.into()), ..Process::default() };
        episode.process = Some(Arc::new(allocation));
        episode.tells_of_processes = true;
    }
    lab.pass(1);
    assert_eq!(lab.statuses(), ["firing", "firing"]);
}

#[test]
fn flapping_is_folded_however_fast_it_is() {
    for (period, messages) in [(5, 2), (100, 6), (600, 6)] {
        let mut lab = Lab::new("slack");
        for _ in 0..12 {
            lab.begin(1);
            lab.pass(period);
            lab.end_all();
            lab.pass(period);
        }
        lab.pass(1800);
        assert_eq!(lab.received.len(), messages, "every {period} s");
        let last = lab.text(messages - 1);
        assert!(last.starts_with("RESOLVED") && last.contains(&format!("{} times", 13 - messages / 2)), "{last}");
    }
}

#[test]
fn a_storm_is_a_few_short_messages_and_holds_back_no_other_gpus_failure() {
    let mut lab = Lab::new("ntfy");
    for xid in 0..50 {
        (0..8).for_each(|index| _ = lab.passing(index, xid));
        lab.pass(1);
    }
    assert_eq!(lab.received.len(), 4);
    lab.begin(5);
    lab.pass(1);
    let last = &lab.received[4];
    assert_eq!(last["title"], "CRITICAL node7 GPU 5: A lost GPU (and 320 more)");
    assert_eq!((&last["topic"], &last["priority"]), (&json!("hush"), &json!(5)));
    let text = last["message"].as_str().unwrap();
    assert!(text.len() < 3000 && text.contains("And 311 xid."), "{text}");
    assert_eq!(text.matches("slurm:77 of ada").count(), 10);
}

#[test]
fn people_hear_once_of_what_is_over_at_once_and_programs_hear_of_its_end_too() {
    for (kind, messages) in [("slack", 1), ("webhook", 2)] {
        let mut lab = Lab::new(kind);
        lab.passing(1, 31);
        lab.pass(200);
        assert_eq!(lab.received.len(), messages);
    }
}

#[test]
fn two_users_crashes_on_one_gpu_are_two_alerts() {
    let mut lab = Lab::new("webhook");
    lab.passing(1, 31);
    lab.passing(1, 31).process = Some(process_of("bo"));
    lab.pass(1);
    assert_eq!(lab.statuses(), ["firing", "firing"]);
}

#[test]
fn alertmanager_is_reminded_until_five_minutes_after_the_end() {
    let mut lab = Lab::new("alertmanager");
    lab.begin(1);
    lab.pass(100);
    assert_eq!(lab.received.len(), 4);
    assert_eq!(lab.received[3][0]["endsAt"], "2026-03-02T00:01:31Z");
    lab.end_all();
    lab.pass(400);
    let resolved = lab.received.iter().filter(|body| body[0]["endsAt"] == "2026-03-01T00:01:40Z").count();
    assert_eq!(resolved, 11);
    assert!(lab.received.iter().all(|body| body[0]["labels"] == lab.received[0][0]["labels"]));
    lab.received.clear();
    lab.pass(100);
    assert_eq!(lab.received, [] as [Value; 0]);
}

#[test]
fn a_full_queue_gives_up_the_oldest_that_have_ended_and_says_so() {
    let mut lab = Lab::new("webhook");
    lab.begin(1);
    for xid in 0..MOST_EPISODES as u32 + 49 {
        lab.passing(0, xid);
        lab.clock.advance(1000);
    }
    lab.pass(3);
    assert_eq!(lab.statuses().len(), MOST_EPISODES);
    assert_eq!(lab.received[0]["alerts"][0]["labels"]["kind"], "gpu_lost");
    assert!(lab.sender.state.health(&lab.target).detail.contains("; 50 were never sent"));
}

#[test]
fn a_clock_that_leaps_ahead_and_comes_back_silences_nothing() {
    let mut lab = Lab::new("webhook");
    lab.clock.step_to(START + 45 * DAY_MS);
    lab.pass(2);
    lab.clock.step_to(START);
    lab.pass(2);
    lab.passing(1, 31);
    lab.pass(70);
    assert_eq!(lab.statuses(), ["firing", "resolved"]);
}

#[test]
fn a_message_says_what_where_whose_and_what_to_do_and_names_stay_text() {
    let mut lab = Lab::new("slack");
    lab.context.origin.realness = Realness::Simulated;
    lab.restart();
    lab.begin(1).process = Some(process_of("<!here>@all\n&"));
    lab.pass(1);
    let lines: Vec<&str> = lab.text(0).lines().filter(|line| !line.starts_with("When: since 2026-0")).collect();
    let expected = [
        "[simulated] CRITICAL node7 GPU 1: A lost GPU",
        "GPU 1 fell off the bus.",
        "Job: slurm:77 of &lt;!here&gt;@\u{200b}all\\n&amp;, python train.py (pid 4001)",
        "What to do: Reboot the node.",
        "https://node7.example/#host=node7&amp;uuid=GPU-1&amp;finding=gpu_lost&amp;at=2026-03-01T00%3A00%3A00Z",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn once_processes_are_hidden_an_earlier_alerts_owner_is_too() {
    let mut lab = Lab::new("webhook");
    lab.begin(1);
    lab.pass(1);
    lab.context.hides_processes = true;
    lab.stored[0].episode.process = None;
    lab.restart();
    lab.end_all();
    lab.pass(70);
    assert!(!lab.received[1].to_string().contains("ada"));
}
