//! Which points are pushed.

use std::collections::HashSet;

use gpulore_model::{
    Access, Allocation, AllocationWatch, Clock, Event, EventKind, GpuInfo, GpuKey, GpuStatus, JobKey, JobKind, Metric,
    MigInfo, Record, Severity, Sink,
};

use crate::node::{Node, START, UUID, finding, job, stamps};
use crate::receiver::{Point, Receiver};

const MIB: f64 = 1_048_576.0;

/// The accepted points of `name` that have these attributes, as seconds since the start and values.
fn points(receiver: &Receiver, name: &str, having: &[(&str, &str)]) -> Vec<(f64, f64)> {
    let has = |point: &Point| {
        having.iter().all(|(key, value)| point.attributes.get(*key).map_or("", String::as_str) == *value)
    };
    let points = receiver.accepted().into_iter().filter(|point| point.name == name && has(point));
    points.map(|point| ((point.at_ms - START.0) as f64 / 1000.0, point.value)).collect()
}

fn export(node: &Node) -> Receiver {
    let receiver = Receiver::http();
    node.await_export(&node.export_to(&receiver, &[]));
    receiver
}

#[test]
fn a_point_is_its_steps_mean_at_its_end_and_a_spike_survives_in_the_maximum() {
    let node = Node::with_backlog(0);
    node.run(12, 10);
    node.run(1, 85);
    node.run(17, 10);
    let receiver = export(&node);
    let general =
        [("hw.gpu.task", "general"), ("host.name", "node-a"), ("hw.id", UUID), ("gpu.index", "0"), ("simulated", "")];
    assert_eq!(points(&receiver, "hw.gpu.utilization", &general), [(15.0, 0.15), (30.0, 0.1)]);
    assert_eq!(points(&receiver, "gpulore.gpu.utilization.max", &[]), [(15.0, 0.85), (30.0, 0.1)]);
    assert_eq!(points(&receiver, "hw.power", &[("hw.type", "gpu")])[0].1, 300.5);
    assert_eq!(points(&receiver, "hw.gpu.memory.usage", &[])[0].1, 2048.0 * MIB);
    assert_eq!(points(&receiver, "hw.energy", &[]), [(15.0, 14.0 * 300.0), (30.0, 29.0 * 300.0)]);
    assert_eq!(points(&receiver, "gpulore.step.gpu.time", &[("state", "busy")]), [(15.0, 2.25), (30.0, 1.5)]);
    assert_eq!(points(&receiver, "gpulore.step.gpu.energy", &[]), [(15.0, 4500.0), (30.0, 4500.0)]);
    assert!(receiver.accepted().iter().any(|point| point.name == "hw.power" && point.unit == "W"));
}

#[test]
fn a_stale_gpu_has_no_metrics_and_is_reported_down() {
    let node = Node::with_backlog(30);
    let receiver = Receiver::http();
    let exporter = node.export_to(&receiver, &[]);
    node.run(11, 50);
    node.await_export(&exporter);
    node.live.lock().as_mut().unwrap().status = GpuStatus::Lost;
    node.clock.advance(34_000);
    node.await_export(&exporter);
    assert_eq!(stamps(&receiver, "hw.power"), [15, 30, 45]);
    assert_eq!(points(&receiver, "gpulore.gpu.up", &[])[2..], [(45.0, 1.0), (60.0, 0.0), (75.0, 0.0)]);
    assert_eq!(points(&receiver, "gpulore.gpu.down", &[("status", "lost")]), [(60.0, 1.0), (75.0, 1.0)]);
    assert_eq!(points(&receiver, "gpulore.step.gpu.time", &[("state", "observed")])[2..], [(45.0, 13.0)]);
    assert_eq!(points(&receiver, "gpulore.gpu.seen", &[("edge", "last")])[4].1, (START + 43_000).0 as f64);
}

#[test]
fn a_sleep_that_is_sent_after_its_end_is_not_reported_down() {
    let node = Node::with_backlog(28);
    let sleep = Event::new(node.clock.now(), EventKind::Sleep, Severity::Info, "asleep");
    node.clock.advance(45_000);
    node.event(Event { ended_at: Some(node.clock.now()), ..sleep });
    node.run(17, 50);
    let up = points(&export(&node), "gpulore.gpu.up", &[]);
    assert_eq!(up[..5], [15.0, 30.0, 45.0, 60.0, 75.0].map(|at| (at, 1.0)));
}

#[test]
fn the_time_in_which_the_recorder_was_off_has_no_points() {
    let node = Node::with_backlog(28);
    node.clock.advance(86_400_000);
    node.run(32, 50);
    assert_eq!(stamps(&export(&node), "gpulore.gpu.up"), [15, 30, 86_445, 86_460]);
}

#[test]
fn an_exited_process_ends_and_one_without_known_memory_is_still_there() {
    let node = Node::with_backlog(0);
    *node.jobs.lock() = vec![job(7, Some(1000)), job(8, None)];
    node.run(18, 50);
    node.jobs.lock().remove(0);
    node.run(27, 50);
    let receiver = export(&node);
    let seven = [("process.pid", "7"), ("process.owner", "ada"), ("k8s.pod.name", "train-0")];
    assert_eq!(points(&receiver, "gpulore.process.memory.usage", &[]), [(15.0, 1000.0 * MIB), (30.0, 1000.0 * MIB)]);
    assert_eq!(points(&receiver, "gpulore.process.last_seen", &seven).last(), Some(&(30.0, (START + 19_000).0 as f64)));
    assert_eq!(points(&receiver, "gpulore.process.last_seen", &[("process.pid", "8")]).len(), 3);
    let held = |pid| points(&receiver, "gpulore.step.process.time", &[("process.pid", pid), ("state", "held")]);
    assert_eq!((held("7"), held("8")), (vec![(15.0, 6.5), (30.0, 2.5)], vec![(15.0, 6.5), (30.0, 12.5), (45.0, 15.0)]));
}

#[test]
fn the_largest_processes_have_series_and_the_rest_are_summed() {
    let node = Node::with_backlog(0);
    *node.jobs.lock() = (1..=40).map(|pid| job(pid, Some(pid))).collect();
    node.run(15, 50);
    let receiver = export(&node);
    assert_eq!(points(&receiver, "gpulore.process.memory.usage", &[]).len(), 33);
    let rest = [("process.pid", ""), ("process.executable.name", "other")];
    assert_eq!(points(&receiver, "gpulore.process.memory.usage", &rest), [(15.0, 36.0 * MIB)]);
    let series: HashSet<_> =
        receiver.accepted().into_iter().map(|point| (point.name, point.attributes, point.at_ms)).collect();
    assert_eq!(series.len(), receiver.accepted().len());
    assert!(series.iter().all(|(_, attributes, _)| attributes.len() < 30));
}

#[test]
fn hidden_processes_and_gpus_do_not_leave_the_machine() {
    let mut node = Node::with_backlog(0);
    *node.jobs.lock() = vec![job(7, Some(1000))];
    node.event(Event { xid: Some(31), pid: Some(7), process_name: Some("python".into()), ..node.xid() });
    node.run(15, 50);
    let other = GpuKey::local("GPU-other");
    node.store.record(Record::Gpu(
        other.clone(),
        GpuInfo { uuid: Some("GPU-other".into()), index: Some(1), ..Default::default() },
    ));
    node.sample(other, START, 1000, vec![(Metric::GpuUtilization, 5)]);
    node.access = Access { gpus: "0".parse().ok(), hide_processes: true };
    let sent = format!("{:?}", export(&node).accepted());
    assert!(sent.contains("gpulore.event") && sent.contains("hw.power"));
    assert!(["process", "python", "GPU-other", "held"].iter().all(|hidden| !sent.contains(hidden)), "{sent}");
}

#[test]
fn each_xid_counts_from_zero_and_a_late_event_is_sent_once() {
    let (node, receiver) = (Node::with_backlog(0), Receiver::http());
    node.event(node.xid());
    node.run(3, 50);
    node.event(node.xid());
    node.run(12, 50);
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    let throttle = Event::new(START + 9000, EventKind::Throttle, Severity::Warning, "Too hot");
    node.event(Event { ended_at: Some(START + 16_000), ..throttle });
    for _ in 0..2 {
        node.run(15, 50);
        node.await_export(&exporter);
    }
    assert_eq!(
        points(&receiver, "gpulore.xid.count", &[("xid", "79")]),
        [(14.999, 0.0), (15.0, 2.0), (30.0, 2.0), (45.0, 2.0)]
    );
    let began = (START + 9000).0 as f64;
    assert_eq!(points(&receiver, "gpulore.event", &[("message", "Too hot")]), [(9.0, began), (16.0, began)]);
    assert_eq!(points(&receiver, "gpulore.event", &[("xid", "79")]).len(), 2);
}

#[test]
fn a_finding_is_one_from_its_start_and_zero_once_cured() {
    let (node, receiver) = (Node::with_backlog(45), Receiver::http());
    *node.findings.lock() = vec![finding(&node, START + 20_000), finding(&node, START + 40_000)];
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    node.findings.lock()[0].active = false;
    node.run(15, 50);
    node.await_export(&exporter);
    let first = [("kind", "link_degraded"), ("severity", "warning"), ("action", "inspect"), ("ordinal", "")];
    assert_eq!(points(&receiver, "gpulore.finding", &first), [(30.0, 1.0), (45.0, 1.0), (60.0, 0.0)]);
    assert_eq!(points(&receiver, "gpulore.finding", &[("hardware", "true"), ("action", "watch")]), [(60.0, 0.0)]);
    assert_eq!(points(&receiver, "gpulore.finding", &[("ordinal", "2")]), [(45.0, 1.0), (60.0, 1.0)]);
}

#[test]
fn a_mig_instance_names_its_parent_and_is_never_down() {
    let node = Node::with_backlog(60);
    let (key, mig) =
        (GpuKey::local("MIG-a"), Some(MigInfo { parent_uuid: UUID.into(), profile: Some("1g.10gb".into()) }));
    node.store.record(Record::Gpu(
        key.clone(),
        GpuInfo { uuid: Some("MIG-a".into()), index: Some(0), mig, ..Default::default() },
    ));
    node.sample(key, START + 20_000, 1000, vec![(Metric::MemoryUsed, 5)]);
    let receiver = export(&node);
    assert_eq!(points(&receiver, "gpulore.gpu.up", &[("hw.parent", UUID)]), [(30.0, 1.0)]);
    assert_eq!(points(&receiver, "gpulore.gpu.info", &[("gpu.mig.profile", "1g.10gb")]).len(), 1);
}

#[test]
fn an_interval_longer_than_the_step_lengthens_the_step() {
    let node = Node::new();
    node.export_to(&Receiver::http(), &[]).stop();
    for _ in 0..3 {
        node.sample(GpuKey::local(UUID), node.clock.now(), 60_000, vec![(Metric::PowerDraw, 1000)]);
        node.clock.advance(60_000);
    }
    node.clock.advance(2000);
    let receiver = export(&node);
    assert_eq!(points(&receiver, "gpulore.gpu.up", &[]), [(60.0, 1.0), (120.0, 1.0), (180.0, 1.0)]);
    assert_eq!(points(&receiver, "gpulore.gpu.seen", &[("step_ms", "60000")]).len(), 6);
}

#[test]
fn every_simulated_point_says_so() {
    let mut node = Node::with_backlog(15);
    node.simulated = true;
    let sent = export(&node).accepted();
    assert!(!sent.is_empty() && sent.iter().all(|point| point.attributes["simulated"] == "true"));
}

#[test]
fn an_unused_minute_counts_whole_in_its_last_step_also_if_each_is_exported_at_once() {
    let node = Node::with_backlog(0);
    let receiver = Receiver::http();
    let exporter = node.export_to(&receiver, &[]);
    let mut allocation = Allocation::new(JobKey::new(JobKind::Slurm, "77", ""), vec![UUID.into()], START);
    for _ in 0..12 {
        node.run(15, 0);
        allocation.until = node.clock.now().min(START + 160_000);
        allocation.has_ended = allocation.until < node.clock.now();
        node.store.record(Record::Allocation(allocation.clone()));
        node.store.record(Record::AllocationWatch(AllocationWatch::new(vec![UUID.into()], START, node.clock.now())));
        node.await_export(&exporter);
    }
    let sum = |name, state| points(&receiver, name, &[("state", state)]).iter().map(|point| point.1).sum::<f64>();
    assert_eq!(sum("gpulore.step.process.time", "allocated"), 160.0);
    // There was work in the first minute, and the allocation ended within the third.
    assert_eq!(["gpulore.step.process.time", "gpulore.step.gpu.time"].map(|name| sum(name, "unused")), [60.0; 2]);
    let ended = points(&receiver, "gpulore.allocation.seen", &[("edge", "ended"), ("slurm.job.id", "77")]);
    assert_eq!(ended[0], (165.0, (START + 160_000).0 as f64));
}
