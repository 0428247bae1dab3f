//! Outages, restarts and wrong clocks.

use std::time::{Duration, Instant, SystemTime};

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Clock, Health, Timestamp};

use crate::node::{Node, START, STEP_MS, eventually, figure, stamps};
use crate::receiver::{Receiver, Reply, status};

/// Every step's end up to `steps`, in seconds since the start.
fn every_step(steps: i64) -> Vec<i64> {
    (1..=steps).map(|step| step * STEP_MS / 1000).collect()
}

/// Exports a minute, and returns how many points were refused.
fn export_a_minute(receiver: &Receiver) -> f64 {
    let node = Node::with_backlog(60);
    let exporter = node.export_to(receiver, &[]);
    node.await_export(&exporter);
    figure(&exporter, "export_refused_points")
}

#[test]
fn a_retryable_answer_delays_points_and_loses_none() {
    for (grpc, codes) in [(false, &[429, 502, 503, 504][..]), (true, &[1, 4, 10, 11, 14, 15])] {
        let receiver = Receiver::start(grpc, None);
        receiver.answer_first(codes.iter().map(|&code| status(code)));
        assert_eq!(export_a_minute(&receiver), 0.0);
        assert_eq!(stamps(&receiver, "hw.power"), every_step(4));
        let requests = receiver.requests();
        assert!(requests.len() == codes.len() + 1 && requests.iter().all(|request| request.body == requests[0].body));
    }
}

#[test]
fn the_wait_that_the_backend_asks_for_is_kept() {
    // A google.rpc.Status whose RetryInfo says one second.
    const RETRY_INFO: &str = "CAgaMAoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIECgIIAQ";
    type Value = fn() -> String;
    let waits: [(bool, u16, &str, Value); 3] = [
        (false, 429, "retry-after", || "1".into()),
        (false, 503, "retry-after", || httpdate::fmt_http_date(SystemTime::now() + Duration::from_millis(2100))),
        (true, 8, "grpc-status-details-bin", || RETRY_INFO.into()),
    ];
    std::thread::scope(|scope| {
        for (grpc, code, header, value) in waits {
            scope.spawn(move || {
                let (receiver, mut first) = (Receiver::start(grpc, None), true);
                receiver.answer(move |_| {
                    if std::mem::take(&mut first) { Reply::Status(code, vec![(header, value())]) } else { Reply::Ok }
                });
                export_a_minute(&receiver);
                let requests = receiver.requests();
                assert!(requests[1].when - requests[0].when >= Duration::from_secs(1), "{code}");
                assert_eq!(requests[1].body, requests[0].body);
            });
        }
    });
}

#[test]
fn a_partial_success_is_counted_and_never_sent_again() {
    for grpc in [false, true] {
        let receiver = Receiver::start(grpc, None);
        receiver.answer_first([Reply::Partial(7)]);
        assert_eq!((export_a_minute(&receiver), receiver.request_count()), (7.0, 1));
    }
}

#[test]
fn a_request_that_is_too_large_is_halved_even_below_one_step() {
    let whole = Receiver::http();
    export_a_minute(&whole);
    let too_large = || Reply::Status(8, vec![("grpc-message", "grpc: received message larger than max".into())]);
    for grpc in [false, true] {
        let receiver = Receiver::start(grpc, None);
        receiver.answer(move |request| match request.points.len() {
            ..=5 => Reply::Ok,
            _ if grpc => too_large(),
            _ => status(413),
        });
        assert_eq!(export_a_minute(&receiver), 0.0);
        assert_eq!(receiver.accepted().len(), whole.accepted().len());
        assert_eq!(stamps(&receiver, "hw.power"), every_step(4));
    }
}

#[test]
fn a_backend_that_never_answers_gets_a_fresh_connection() {
    for grpc in [false, true] {
        let (node, receiver) = (Node::with_backlog(60), Receiver::start(grpc, None));
        receiver.answer(|request| if request.connection == 0 { Reply::Hang } else { Reply::Ok });
        let exporter = node.export_to(&receiver, &[("OTEL_EXPORTER_OTLP_TIMEOUT", "500")]);
        node.await_export(&exporter);
        assert!(exporter.sources()[0].detail.contains("no answer within 500ms"));
        assert!(stamps(&receiver, "hw.power").starts_with(&every_step(4)));
    }
}

#[test]
fn a_backend_that_never_answers_delays_neither_recording_nor_the_stop() {
    let (node, receiver) = (Node::with_backlog(60), Receiver::http());
    receiver.answer(|_| Reply::Hang);
    let exporter = node.export_to(&receiver, &[("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")]);
    eventually(|| receiver.request_count() == 1);
    let began = Instant::now();
    node.run(60, 50);
    exporter.stop();
    assert!(began.elapsed() < Duration::from_secs(60));

    receiver.answer(|_| Reply::Ok);
    node.await_export(&node.export_to(&receiver, &[]));
    assert_eq!(stamps(&receiver, "hw.power"), every_step(8));
}

#[test]
fn a_restart_sends_the_backlog_once_oldest_first_and_in_bounded_requests() {
    let (node, receiver) = (Node::with_backlog(60), Receiver::http());
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    exporter.stop();
    node.run(3600, 50);
    let node = node.restart();
    node.await_export(&node.export_to(&receiver, &[]));
    assert_eq!(stamps(&receiver, "hw.power"), every_step(244));
    assert!(receiver.request_count() > 6 && receiver.requests().iter().all(|request| request.body.len() <= 1_000_000));
}

#[test]
fn export_begins_when_it_is_first_switched_on_and_a_stop_sends_the_last_steps() {
    let (node, receiver) = (Node::new(), Receiver::http());
    node.run(60, 50);
    let exporter = node.export_to(&receiver, &[("OTEL_METRIC_EXPORT_INTERVAL", "3600000")]);
    node.run(30, 50);
    exporter.stop();
    assert_eq!(stamps(&receiver, "hw.power"), [75, 90]);
}

#[test]
fn points_from_a_leap_of_the_clock_are_held_back() {
    let (node, receiver) = (Node::with_backlog(60), Receiver::http());
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    let true_time = node.clock.now();
    node.clock.step_to(true_time + 3000 * DAY_MS);
    node.run(60, 50);
    eventually(|| exporter.sources()[0].detail.contains("the clock leapt"));
    node.clock.step_to(true_time + 60_000);
    node.run(30, 50);
    node.await_export(&exporter);
    assert_eq!(stamps(&receiver, "hw.power"), [15, 30, 45, 60, 75, 135, 150]);
    assert!(receiver.accepted().iter().all(|point| point.at_ms <= node.clock.now().0));
}

#[test]
fn a_leap_that_lasts_is_believed_and_the_cursor_comes_back_from_it() {
    let (node, receiver) = (Node::with_backlog(60), Receiver::http());
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    node.clock.step_to(START + 3000 * DAY_MS);
    node.run(HOUR_MS / 1000 + 2, 50);
    node.await_export(&exporter);
    assert_eq!(stamps(&receiver, "hw.power").iter().filter(|&&second| second > 3000 * 86_400).count(), 240);
    assert!(receiver.request_count() < 300, "the years between were not passed over");

    node.clock.step_to(START + 2 * HOUR_MS);
    node.run(62, 50);
    eventually(|| stamps(&receiver, "hw.power").ends_with(&[7215, 7230, 7245, 7260]));
}

#[test]
fn a_cursor_that_was_saved_in_the_future_does_not_stay_there() {
    let (node, receiver) = (Node::new(), Receiver::http());
    node.clock.step_to(START + 3000 * DAY_MS);
    node.export_to(&receiver, &[]).stop();
    node.clock.step_to(START);
    let _exporter = node.export_to(&receiver, &[]);
    eventually(|| {
        node.run(15, 50);
        !stamps(&receiver, "hw.power").is_empty()
    });
}

#[test]
fn a_start_under_a_clock_that_is_years_ahead_exports_nothing_of_that_time() {
    let (node, receiver) = (Node::with_backlog(0), Receiver::http());
    node.clock.step_to(START + 3000 * DAY_MS);
    node.run(60, 50);
    let exporter = node.export_to(&receiver, &[]);
    eventually(|| exporter.sources()[0].detail.contains("the clock leapt"));
    node.clock.step_to(START + 60_000);
    node.run(17, 50);
    node.await_export(&exporter);
    assert_eq!(stamps(&receiver, "hw.power"), [15, 75]);
}

#[test]
fn a_clock_that_starts_in_1970_and_is_then_set_sends_nothing_twice() {
    for restarts in [false, true] {
        let (node, receiver) = (Node::with_backlog(60), Receiver::http());
        let mut exporter = node.export_to(&receiver, &[]);
        node.await_export(&exporter);
        exporter.stop();
        node.clock.step_to(Timestamp(DAY_MS));
        exporter = node.export_to(&receiver, &[]);
        eventually(|| {
            node.clock.advance(1000);
            figure(&exporter, "export_lag_seconds") > 0.0
        });
        if restarts {
            exporter.stop();
            // Ten minutes on, the clock starts over once more.
            node.clock.advance(600_000);
            node.export_to(&receiver, &[]).stop();
            node.clock.step_to(Timestamp(DAY_MS));
            node.export_to(&receiver, &[]).stop();
        }
        node.clock.step_to(START + 120_000);
        node.run(17, 50);
        if restarts {
            exporter = node.export_to(&receiver, &[]);
        }
        node.await_export(&exporter);
        assert_eq!(stamps(&receiver, "hw.power"), [15, 30, 45, 60, 75, 135]);
    }
}

#[test]
fn cloned_machines_are_told_apart_by_their_host_name() {
    let (node, receiver) = (Node::with_backlog(15), Receiver::http());
    node.await_export(&node.export_to(&receiver, &[("OTEL_RESOURCE_ATTRIBUTES", "k8s.cluster.name=a%20b")]));
    let resource = Vec::from_iter(receiver.requests()[0].resource.iter().map(|(key, value)| format!("{key}={value}")));
    assert_eq!(resource, ["k8s.cluster.name=a b", "service.instance.id=node-a/machine-id", "service.name=gpulore"]);
}
