//! `backlog_store DIR HOURS` makes a demo store whose last hours wait to be exported, for tests and benchmarks.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use gpulore_demo::Demo;
use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{Clock, ManualClock, ProcessList, Record, Samples, SystemClock};
use gpulore_otlp::{Exporter, Sources};
use gpulore_query::Engine;
use gpulore_store::{Options, Store};

/// The interval of the demo's latest history.
const DEMO_INTERVAL_MS: i64 = 5 * SECOND_MS;

fn main() -> anyhow::Result<()> {
    let [_, directory, hours] = &std::env::args().collect::<Vec<_>>()[..] else { anyhow::bail!("usage: DIR HOURS") };
    let now = SystemClock.now();
    let clock = Arc::new(ManualClock::new(now - hours.parse::<i64>()? * HOUR_MS));
    std::fs::create_dir_all(directory)?;
    let store = Store::open(Path::new(directory), Options::new("demo", clock.clone()))?;
    switch_export_on(&store, clock.clone())?;
    while clock.now() < now {
        let from = clock.now();
        clock.advance(((from + 1).ceil(HOUR_MS).min(now)) - from);
        let mut import = store.import()?;
        Demo::backfill(Some(from - 1), clock.now(), &mut |record| {
            each_second(record).into_iter().try_for_each(|record| import.add(record)).map_err(std::io::Error::other)
        })?;
        import.publish()?;
    }
    Ok(store.close()?)
}

/// Leaves a cursor at the clock's time. Nothing is sent, since no step has ended.
fn switch_export_on(store: &Arc<Store>, clock: Arc<ManualClock>) -> anyhow::Result<()> {
    let sources = Sources {
        history: store.clone(),
        live: Engine::new(store.clone(), clock.clone()).live,
        findings: Arc::new(|_| Ok(Vec::new())),
        clock,
        host_name: "demo".into(),
        step_ms: 60 * SECOND_MS,
        simulated: true,
    };
    let variables = |name: &str| match name {
        "OTEL_EXPORTER_OTLP_ENDPOINT" => Some("http://127.0.0.1:1".into()),
        "OTEL_EXPORTER_OTLP_PROTOCOL" => Some("grpc".into()),
        _ => None,
    };
    Exporter::from_vars(sources, store.clone(), "", &variables)?.context("export is off")?.stop();
    Ok(())
}

/// Repeats samples, so that the store holds as many as one that was recorded at the default interval.
fn each_second(record: Record) -> Vec<Record> {
    let (offsets, interval_ms) = ((0..DEMO_INTERVAL_MS).step_by(SECOND_MS as usize), SECOND_MS);
    match record {
        Record::Samples(one) if one.interval_ms == DEMO_INTERVAL_MS => {
            offsets.map(|ms| Record::Samples(Samples { at: one.at + ms, interval_ms, ..one.clone() })).collect()
        }
        Record::Processes(one) if one.interval_ms == DEMO_INTERVAL_MS => {
            offsets.map(|ms| Record::Processes(ProcessList { at: one.at + ms, interval_ms, ..one.clone() })).collect()
        }
        other => vec![other],
    }
}
