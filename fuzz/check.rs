//! What must hold for any input: an import does not panic, and either refuses it or gives records that a store takes.

use std::collections::HashSet;

use gpulore_import::{DateOrder, LogImport, LogOptions, LogReport};
use gpulore_model::text::MAX_NAME_CHARS;
use gpulore_model::time::HOUR_MS;
use gpulore_model::{Record, Timestamp, Window};
use libfuzzer_sys::Corpus;

/// Keeps a target to its own parser: an input that another one has read is not built on.
pub fn import_as(format: &str, bytes: &[u8]) -> Corpus {
    if import(bytes).is_some_and(|report| report.format != format) { Corpus::Reject } else { Corpus::Keep }
}

/// `None` if it is refused.
pub fn import(bytes: &[u8]) -> Option<LogReport> {
    let mut log = LogImport::new(options(bytes.len())).ok()?;
    log.read("fuzzed", bytes).ok()?;
    let mut gpus = HashSet::new();
    let mut latest = Timestamp::EPOCH;
    let mut check = |record: Record| {
        let (gpu, at, interval_ms) = match record {
            Record::Gpu(key, _) => {
                assert!(key.id.chars().count() <= MAX_NAME_CHARS);
                assert!(gpus.insert(key), "a GPU is named twice");
                return Ok(());
            }
            Record::Samples(samples) => {
                assert!(samples.values.iter().all(|(metric, value)| metric.is_plausible(*value)));
                assert!(samples.at >= latest, "readings are out of order");
                latest = samples.at;
                (samples.gpu, samples.at, samples.interval_ms)
            }
            Record::Processes(list) => {
                let mut labels = list.processes.iter().flat_map(|sample| sample.process.labels());
                assert!(labels.all(|(_, text)| text.chars().count() <= MAX_NAME_CHARS));
                (list.gpu, list.at, list.interval_ms)
            }
            other => panic!("no log has {other:?}"),
        };
        assert!(gpus.contains(&gpu) && Window::ALL.contains(at) && (1..=HOUR_MS).contains(&interval_ms));
        Ok(())
    };
    log.finish(&mut check).ok()
}

/// The input's length picks the flags, so that a seed or a crash is a plain log.
fn options(length: usize) -> LogOptions {
    let with_times = LogOptions { start: Some(Timestamp(1_781_092_800_000)), every_ms: Some(1000), ..LogOptions::default() };
    let columns = ["timestamp", "utilization.gpu", "memory.used"].map(String::from).into();
    match length % 8 {
        0 | 1 => with_times,
        2 => LogOptions { gpu_count: Some(2), date_order: Some(DateOrder::DayFirst), ..with_times },
        3 => LogOptions { columns: Some(columns), gpu_count: Some(3), host: Some("lab".into()), ..LogOptions::default() },
        _ => LogOptions::default(),
    }
}
