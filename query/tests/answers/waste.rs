//! Allocated and unused hours, their cost, and that they add up however they are grouped.

use std::ops::Range;

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Allocation, AllocationWatch, JobKey, JobKind, Process, Record};
use gpulore_query::{Answerer, Call, Entry, ErrorKind, Transport};
use serde_json::{Value, json};

use crate::node::{Loaded, Moment, Node, START, python};
use crate::{HOUR, MINUTE, assert_no_warning, free, h100, noted, one_gpu, only_warning, time};

const FIGURES: [&str; 9] = [
    "allocated_gpu_hours",
    "held_gpu_hours",
    "busy_gpu_hours",
    "idle_gpu_hours",
    "unused_gpu_hours",
    "memory_gib_hours",
    "energy_kwh",
    "cost",
    "unused_cost",
];

fn of_job(pid: u32, job: u32) -> Process {
    Process { slurm_job: Some(job.to_string()), user: Some(format!("user{}", job % 3)), ..python(pid) }
}

impl Node {
    /// Allocations are known throughout.
    fn watched(mut self, gpus: u32) -> Self {
        let uuids = (0..gpus).map(|index| self.key(index).id.to_string()).collect();
        self.records.push(Record::AllocationWatch(AllocationWatch::new(uuids, START, START + self.length_s * 1000)));
        self
    }

    fn allocated(mut self, gpu: u32, job: u32, seconds: Range<i64>) -> Self {
        let key = JobKey::new(JobKind::Slurm, job.to_string(), "");
        let mut allocation = Allocation::new(key, vec![self.key(gpu).id.to_string()], START + seconds.start * 1000);
        allocation.until = START + seconds.end * 1000;
        allocation.has_ended = seconds.end < self.length_s;
        allocation.user = of_job(0, job).user;
        allocation.account = Some(format!("account{}", job % 2));
        self.records.push(Record::Allocation(allocation));
        self
    }
}

/// As JSON text, for a caller whose clocks are `offset_ms` ahead of UTC.
fn usage_in(node: &Loaded, offset_ms: i64, arguments: Value) -> String {
    let mut call = Call::new(arguments.as_object().unwrap().clone(), Transport::Cli);
    call.calendar = Some(format!("0:{offset_ms} Here").parse().unwrap());
    node.engine.ask(Entry::find("usage").unwrap(), &call).unwrap()
}

fn usage(node: &Loaded, arguments: Value) -> Value {
    serde_json::from_str(&usage_in(node, 0, arguments)).unwrap()
}

fn table(answer: &Value, fields: &[&str]) -> Value {
    let row = |group: &Value| fields.iter().map(|field| group[field].clone()).collect::<Value>();
    answer["groups"].as_array().unwrap().iter().map(row).collect()
}

/// Four hours. Job 1 serves at 40% on GPU 0. Job 2 has GPU 1 throughout, and a process there for two hours, of which
/// it works in the first. Job 3 has GPU 2 for three hours and never touches it.
fn cluster() -> Loaded {
    let mut node = Node::new(4 * HOUR, 30);
    node.gpu(0, "H100", |_| h100(40.0, 300.0, 2048.0).held_by(of_job(11, 1), 2048.0));
    node.gpu(1, "H100", |second| match second / HOUR {
        hour @ (0 | 1) => h100(if hour == 0 { 90.0 } else { 0.0 }, 300.0, 1024.0).held_by(of_job(12, 2), 1024.0),
        _ => free(),
    });
    node.gpu(2, "H100", |_| free());
    node.watched(3).allocated(0, 1, 0..4 * HOUR).allocated(1, 2, 0..4 * HOUR).allocated(2, 3, 0..3 * HOUR).load()
}

#[test]
fn waste_is_the_minutes_without_work_and_what_is_paid_for_is_the_allocation() {
    let node = cluster();
    let asked = json!({"window": "4h", "group_by": "job", "sort": "unused", "price_per_gpu_hour": "2.5"});
    let fields =
        ["key", "allocated_gpu_hours", "held_gpu_hours", "unused_gpu_hours", "memory_gib_hours", "cost", "unused_cost"];
    let expected = json!([
        ["slurm:2", 4, 2, 3, 2, 10, 7.5],
        ["slurm:3", 3, 0, 3, 0, 7.5, 7.5],
        ["slurm:1", 4, 4, 0, 8, 10, 0],
        [null, 0, 0, 0, 0, 0, 0],
    ]);
    assert_eq!(table(&usage(&node, asked), &fields), expected);
    let by_account = usage(&node, json!({"window": "4h", "group_by": "account", "then_by": "user"}));
    let expected = json!([
        ["account1", "user1", 4, 4],
        ["account1", "user0", 3, 0],
        ["account0", "user2", 4, 2],
        [null, null, 0, 0]
    ]);
    assert_eq!(table(&by_account, &["key", "then_key", "allocated_gpu_hours", "held_gpu_hours"]), expected);
    assert!(by_account["total"].get("cost").is_none(), "{by_account}");
}

#[test]
fn an_allocation_is_a_job_and_shows_on_its_gpu() {
    let mut node = cluster();
    let listed = node.ask("jobs", json!({"sort": "unused"}));
    assert_eq!(json!([listed["count"], listed["jobs"][2]["job_id"]]), json!([3, "slurm:1"]));
    let job = node.ask("job", json!({"job": "3"}));
    let fields = ["gpu_indices", "outcome", "user", "account", "gpu_hours", "allocated_gpu_hours", "unused_gpu_hours"];
    assert_eq!(json!(fields.map(|field| job[field].clone())), json!([[2], "exited", "user0", "account1", 0, 3, 3]));
    assert_eq!(json!([job["bottleneck"]["kind"], job["findings"][0]["kind"]]), json!(["unused", "allocated_unused"]));
    let allocated = |node: &Loaded, second| {
        let gpus = node.ask("gpus", json!({"at": time(second)}));
        gpus["devices"].as_array().unwrap().iter().map(|gpu| gpu["allocated_to"].clone()).collect::<Value>()
    };
    assert_eq!(allocated(&node, 3 * HOUR + MINUTE), json!([["slurm:1"], ["slurm:2"], []]));

    node.engine.policy.access.hide_processes = true;
    assert_eq!(allocated(&node, HOUR), json!([null, null, null]));
    let total = &usage(&node, json!({"window": "4h", "group_by": "day", "price_per_gpu_hour": 1}))["total"];
    assert!(["allocated_gpu_hours", "unused_gpu_hours", "cost"].iter().all(|field| total[field].is_null()), "{total}");
}

#[test]
fn without_a_source_held_hours_are_paid_for_and_idle_sharers_split_by_their_memory() {
    let node = one_gpu(|_| h100(0.0, 70.0, 4096.0).held_by(python(1), 3072.0).held_by(python(2), 1024.0)).load();
    let answer = usage(&node, json!({"window": "2h", "group_by": "job", "sort": "unused", "price_per_gpu_hour": 2}));
    let fields = ["key", "allocated_gpu_hours", "unused_gpu_hours", "cost"];
    assert_eq!(table(&answer, &fields), json!([["pid:1", null, 1.5, 2], ["pid:2", null, 0.5, 2]]));
}

#[test]
fn a_month_is_the_callers_and_comes_as_csv() {
    let node = cluster();
    // Two hours behind UTC, the first two of the four are February's.
    let asked = json!({"month": "2026-02", "group_by": "day", "then_by": "user", "limit": 1, "price_per_gpu_hour": 1});
    let json = usage_in(&node, -2 * HOUR_MS, asked);
    let answer: Value = serde_json::from_str(&json).unwrap();
    assert!(answer["end"] == time(2 * HOUR) && answer["truncated"] == true && noted(&answer, "zone Here"), "{answer}");
    let csv = Entry::find("usage").unwrap().csv(&json).unwrap();
    let rows: Vec<Vec<&str>> = csv.lines().map(|line| line.split(',').collect()).collect();
    let cost = rows[0].iter().position(|&name| name == "cost").unwrap();
    let cells: Vec<_> = rows.iter().map(|row| [row[0], row[1], row[cost]]).collect();
    assert_eq!(cells, [["key", "then_key", "cost"], ["2026-02-28", "user1", "2"], ["2026-02-28", "other", "4"]]);

    for wrong in
        [json!({"month": "March"}), json!({"month": "2026-03", "window": "1h"}), json!({"price_per_gpu_hour": "2,50"})]
    {
        assert_eq!(node.refusal("usage", wrong).kind, ErrorKind::BadArgument);
    }
}

#[test]
fn an_allocation_is_unused_after_half_an_hour_without_a_process_of_its_own_job() {
    let held_by = |job| move |_| h100(90.0, 500.0, 9000.0).held_by(of_job(5, job), 9000.0);
    let finding =
        only_warning(&one_gpu(|_| free()).watched(1).allocated(0, 7, HOUR..2 * HOUR).answer(), "allocated_unused");
    let fields = ["job_id", "user", "pid", "since", "active"];
    assert_eq!(json!(fields.map(|field| finding[field].clone())), json!(["slurm:7", "user1", null, time(HOUR), true]));
    let released = only_warning(&one_gpu(held_by(8)).watched(1).allocated(0, 7, 0..HOUR).answer(), "allocated_unused");
    assert_eq!(released["ended_at"], time(HOUR));

    let beside = |slurm_job: Option<&str>, user: &str| {
        let process =
            gpulore_model::Process { slurm_job: slurm_job.map(Into::into), user: Some(user.into()), ..of_job(5, 7) };
        let gpu = one_gpu(move |_| h100(90.0, 500.0, 9000.0).held_by(process.clone(), 9000.0));
        gpu.watched(1).allocated(0, 7, 0..2 * HOUR).answer()
    };
    assert_no_warning(&beside(Some("sEKNKTV3WPV500"), "user1"));
    assert_no_warning(&beside(None, "user1"));
    only_warning(&beside(None, "squatter"), "allocated_unused");
    assert_no_warning(&one_gpu(held_by(7)).watched(1).allocated(0, 7, 0..2 * HOUR).answer());
    assert_no_warning(&one_gpu(|_| free()).watched(1).allocated(0, 7, HOUR..HOUR + 29 * MINUTE).answer());
    // A process that could not be looked up may be the job's.
    let nameless = |_| h100(90.0, 500.0, 9000.0).held_by(python(5), 9000.0);
    assert_no_warning(&one_gpu(nameless).watched(1).allocated(0, 7, 0..2 * HOUR).answer());
}

#[test]
fn an_allocation_that_is_never_touched_is_unused_also_beside_another_jobs_process() {
    let node = one_gpu(|_| h100(0.0, 70.0, 900.0).held_by(of_job(5, 8), 900.0)).watched(1);
    let node = node.allocated(0, 7, 0..2 * HOUR).allocated(0, 8, 0..2 * HOUR).load();
    let answer = usage(&node, json!({"window": "2h", "group_by": "job"}));
    assert_eq!(
        table(&answer, &["key", "allocated_gpu_hours", "unused_gpu_hours"]),
        json!([["slurm:8", 1, 1], ["slurm:7", 1, 1]])
    );
}

#[test]
fn a_lost_gpu_names_the_job_that_had_it_then_and_not_the_one_before() {
    let hit = |next: Option<Process>, allocation: Option<u32>| {
        let mut node = Node::new(10 * MINUTE, 1);
        node.gpu(0, "H100", |second| match second {
            ..560 => free().held_by(of_job(1, 100), 900.0),
            _ => next.iter().fold(free(), |moment, next| moment.held_by(next.clone(), 500.0)),
        });
        let node = allocation.into_iter().fold(node.watched(1), |node, job| node.allocated(0, job, 562..10 * MINUTE));
        let loss = crate::event(10 * MINUTE - 1, gpulore_model::EventKind::GpuLost, gpulore_model::Severity::Critical);
        only_warning(&node.event(Some(0), loss).answer(), "gpu_lost")["job_id"].clone()
    };
    assert_eq!(
        json!([hit(Some(of_job(2, 101)), None), hit(None, Some(102)), hit(None, None)]),
        json!(["slurm:101", "slurm:102", null])
    );
}

/// Ten minutes of one GPU.
struct Block {
    is_observed: bool,
    percent: f64,
    holders: Vec<Process>,
}

/// Two GPUs for 50 hours, and the allocated, held and unused hours that a count of their seconds gives.
fn random_cluster(random: &mut fastrand::Rng) -> (Loaded, [f64; 3]) {
    const LENGTH_S: i64 = 50 * HOUR;
    const BLOCK_S: i64 = 10 * MINUTE;
    let mut node = Node::new(LENGTH_S, MINUTE).watched(2);
    let mut seconds = [0.0; 3];
    for gpu in 0..2 {
        let block = |number: i64| Block {
            is_observed: random.u8(..10) > 0,
            percent: if random.bool() { 0.0 } else { random.u8(1..=100).into() },
            holders: (0..random.u32(..3))
                .map(|rank| of_job(100 + 3 * number as u32 + rank, number as u32 / 40 + rank))
                .collect(),
        };
        let blocks: Vec<Block> = (0..LENGTH_S / BLOCK_S).map(block).collect();
        node.gpu(gpu, "H100", |second| match &blocks[(second / BLOCK_S) as usize] {
            Block { is_observed: false, .. } => Moment::default(),
            Block { percent, holders, .. } => holders
                .iter()
                .fold(h100(*percent, 300.0, 0.0), |moment, holder| moment.held_by(holder.clone(), holder.pid.into())),
        });
        let starts: Vec<i64> = (0..9).map(|_| random.i64(0..LENGTH_S - 6 * HOUR)).collect();
        let allocations: Vec<Range<i64>> =
            starts.into_iter().map(|start| start..start + random.i64(1..5 * HOUR)).collect();
        for (job, own) in (0..).zip(&allocations) {
            node = node.allocated(gpu, job, own.clone());
        }
        for second in 0..LENGTH_S {
            let Block { is_observed, percent, holders } = &blocks[(second / BLOCK_S) as usize];
            let minute = second / MINUTE * MINUTE;
            let whole =
                (0_u32..).zip(&allocations).filter(|(_, own)| own.start <= minute && minute + MINUTE <= own.end);
            let is_absent = |job: u32| holders.iter().all(|holder| holder.slurm_job != Some(job.to_string()));
            let unused = match (holders.is_empty(), *percent == 0.0) {
                (false, true) => 1.0,
                (true, true) => whole.count().min(1) as f64,
                (false, false) => {
                    whole.clone().filter(|(job, _)| is_absent(*job)).count() as f64 / whole.count().max(1) as f64
                }
                (true, false) => 0.0,
            };
            let is_allocated = allocations.iter().any(|own| own.contains(&second));
            let counts = [f64::from(is_allocated), f64::from(!holders.is_empty()), unused];
            seconds.iter_mut().zip(counts).filter(|_| *is_observed).for_each(|(sum, count)| *sum += count);
        }
    }
    (node.load(), seconds.map(|seconds| seconds / HOUR as f64))
}

#[track_caller]
fn assert_adds_up(parts: &[Value], whole: &Value, what: &Value) {
    for figure in FIGURES {
        let sum: f64 = parts.iter().filter_map(|part| part[figure].as_f64()).sum();
        let expected = whole[figure].as_f64().unwrap();
        assert!((sum - expected).abs() <= 2e-5 * expected, "{figure} of {what}: {sum} is not {expected}");
    }
}

#[test]
fn groups_sum_to_the_total_days_to_the_month_and_no_second_counts_twice() {
    let groupings = ["gpu", "host", "user", "process", "job", "account", "slurm_job", "pod", "day", "week"];
    for seed in 0..2 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (node, expected) = random_cluster(&mut random);
        let total = usage(&node, json!({"month": "2026-03", "price_per_gpu_hour": 1.7}))["total"].clone();
        for (figure, hours) in ["allocated_gpu_hours", "held_gpu_hours", "unused_gpu_hours"].into_iter().zip(expected) {
            assert!(
                (total[figure].as_f64().unwrap() - hours).abs() < 1e-3,
                "seed {seed}: {figure} is not {hours} in {total}"
            );
        }
        for group_by in groupings {
            for then_by in [None, random.choice(groupings), random.choice(groupings)] {
                let limit = random.choice([1, 3, 1000]);
                let asked = json!({"month": "2026-03", "group_by": group_by, "then_by": then_by, "limit": limit, "price_per_gpu_hour": 1.7});
                let offset_ms = random.choice([0, HOUR_MS, 5 * HOUR_MS + HOUR_MS / 2]).unwrap();
                let answer: Value = serde_json::from_str(&usage_in(&node, offset_ms, asked.clone())).unwrap();
                assert_adds_up(answer["groups"].as_array().unwrap(), &total, &asked);
                assert_adds_up(&[answer["total"].clone()], &total, &asked);
            }
        }
        let cut = time(random.i64(1..50 * HOUR));
        let halves = [[time(0), cut.clone()], [cut.clone(), time(50 * HOUR)]].map(|[start, end]| {
            usage(&node, json!({"start": start, "end": end, "price_per_gpu_hour": 1.7}))["total"].clone()
        });
        assert_adds_up(&halves, &total, &cut);
    }
}
