//! No point is dropped uncounted: each one reaches the backend, or is refused by one that takes others.

use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::Health;
use gpulore_model::time::DAY_MS;

use crate::node::{Node, START, eventually, figure, job, stamps};
use crate::receiver::{Point, Received, Receiver, Reply, status};

type Series = (String, BTreeMap<String, String>);

fn series(point: &Point) -> Series {
    (point.name.clone(), point.attributes.clone())
}

struct Export {
    taken: BTreeSet<(Series, i64)>,
    refused: usize,
    requests: usize,
}

/// Exports a backlog in which `jobs` processes ran.
fn export(seconds: i64, jobs: u32, grpc: bool, backend: impl FnMut(&Received) -> Reply + Send + 'static) -> Export {
    let node = Node::with_backlog(0);
    *node.jobs.lock() = (0..jobs).map(|number| job(100 + number, Some(500))).collect();
    node.run(seconds, 10);
    let receiver = Receiver::start(grpc, None);
    receiver.answer(backend);
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    Export {
        taken: receiver.accepted().iter().map(|point| (series(point), point.at_ms)).collect(),
        refused: figure(&exporter, "export_refused_points") as usize,
        requests: receiver.request_count(),
    }
}

/// Against a backend that refuses a whole request for one bad point, exactly the others arrive.
#[track_caller]
fn export_all_but(seconds: i64, jobs: u32, grpc: bool, code: u16, is_bad: fn(&str, i64) -> bool) -> Export {
    let whole = export(seconds, jobs, false, |_| Reply::Ok).taken;
    let found = export(seconds, jobs, grpc, move |request| {
        if request.points.iter().any(|point| is_bad(&point.name, point.at_ms)) { status(code) } else { Reply::Ok }
    });
    let good: BTreeSet<_> = whole.iter().filter(|((name, _), at_ms)| !is_bad(name, *at_ms)).cloned().collect();
    assert!(found.taken == good, "{code}: {} of {} good points arrived", found.taken.len(), good.len());
    assert_eq!(found.refused, whole.len() - good.len(), "{code}");
    found
}

#[test]
fn no_outage_behind_a_gateway_that_answers_empty_requests_costs_a_point() {
    let over_http = [200, 302, 400, 401, 403, 404, 413, 429, 500, 501].map(|code| (false, code));
    let over_grpc = [0, 2, 3, 7, 8, 12, 13, 16].map(|code| (true, code));
    for (grpc, code) in over_http.into_iter().chain(over_grpc) {
        let node = Node::with_backlog(60);
        let receiver = Receiver::start(grpc, None);
        receiver.answer(move |request| match code {
            _ if request.points.is_empty() => Reply::Ok,
            0 | 200 => Reply::SignInPage,
            _ => status(code),
        });
        let exporter = node.export_to(&receiver, &[("OTEL_METRIC_EXPORT_INTERVAL", "1")]);
        eventually(|| receiver.request_count() > 30);
        let source = exporter.sources().remove(0);
        assert!(!source.ok && source.detail.contains("last error") && !source.detail.contains('\x1b'), "{source:?}");
        assert_eq!(figure(&exporter, "export_lag_seconds"), 62.0, "{code}");

        receiver.answer(|_| Reply::Ok);
        node.await_export(&exporter);
        assert_eq!(stamps(&receiver, "hw.power"), [15, 30, 45, 60], "{code}");
        assert!(exporter.sources()[0].ok && figure(&exporter, "export_refused_points") == 0.0, "{code}");
    }
}

#[test]
fn credentials_and_rate_limits_are_waited_out_even_if_a_probe_would_be_taken() {
    for code in [401, 403, 404, 429] {
        let mut refusals = 0..12;
        let found = export(15, 0, false, move |request| {
            if request.points.len() > 1 && refusals.next().is_some() { status(code) } else { Reply::Ok }
        });
        assert_eq!((found.refused, found.requests), (0, 13), "{code}");
    }
}

#[test]
fn a_balancer_with_one_replica_down_costs_no_point() {
    let whole = export(30, 0, false, |_| Reply::Ok).taken;
    for code in [400, 500] {
        let mut replies = [false, true].into_iter().cycle();
        let found = export(30, 0, false, move |_| if replies.next() == Some(true) { Reply::Ok } else { status(code) });
        assert!(found.taken == whole && found.refused == 0, "{code}");
    }
}

#[test]
fn old_points_are_counted_and_take_no_new_ones_with_them() {
    for (grpc, code) in [(false, 400), (false, 500), (true, 3), (true, 13)] {
        export_all_but(60, 0, grpc, code, |_, at_ms| at_ms <= START.0 + 30_000);
    }
}

#[test]
fn a_long_backlog_that_is_too_old_takes_a_few_requests_a_step() {
    let found = export_all_but(900, 4, false, 400, |_, at_ms| at_ms < START.0 + 900_000);
    assert!(found.requests < 60 * 7, "{}", found.requests);
}

#[test]
fn series_that_are_always_refused_cost_no_others_and_are_searched_for_once() {
    let found = export_all_but(300, 8, false, 400, |name, _| name.contains("process."));
    assert!(found.requests < found.refused / 2, "{} for {}", found.requests, found.refused);
}

#[test]
fn a_backend_that_takes_no_new_series_refuses_the_probe_and_still_gets_the_old_ones() {
    export_all_but(30, 1, false, 400, |name, _| name.contains("process.") || name.contains("probe"));
}

#[test]
fn an_outage_at_any_moment_of_a_search_costs_no_good_point() {
    let is_bad = |request: &Received| request.points.iter().any(|point| point.name == "hw.energy");
    let calm = export(15, 0, false, move |request| if is_bad(request) { status(400) } else { Reply::Ok });
    assert_eq!(calm.refused, 1);
    for start in 0..calm.requests {
        let mut requests = 0..;
        let found = export(15, 0, false, move |request| match requests.next().unwrap() {
            number if (start..start + 15).contains(&number) => status(500),
            _ if is_bad(request) => status(400),
            _ => Reply::Ok,
        });
        assert!(found.taken == calm.taken && found.refused == 1, "from request {start}");
    }
}

#[test]
fn the_backend_is_told_how_many_points_it_refused() {
    let node = Node::with_backlog(15);
    let receiver = Receiver::http();
    receiver.answer_first([Reply::Partial(7)]);
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    node.run(15, 50);
    node.await_export(&exporter);
    let told = receiver.accepted().into_iter().rfind(|point| point.name == "gpulore.export.refused_points");
    assert_eq!(told.unwrap().value, 7.0);
}

#[test]
fn samples_that_expire_during_an_outage_are_counted() {
    let node = Node::with_backlog(58);
    node.clock.advance(DAY_MS);
    node.store.flush().unwrap();
    node.clock.advance(40 * DAY_MS);
    node.store.expire().unwrap();
    let receiver = Receiver::http();
    let exporter = node.export_to(&receiver, &[]);
    node.await_export(&exporter);
    assert_eq!(figure(&exporter, "export_skipped_seconds"), 60.0);
    assert!(exporter.sources()[0].detail.contains("expired"));
}
