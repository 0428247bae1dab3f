//! Reads the whole store, and names what is damaged.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Deadline, GpuId, Metric, SeriesId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::codec::time::hours_in_mask;
use crate::error::{Fault, Result, StoreError, intact};
use crate::file::rows::{Row, Table};
use crate::file::slabs::Bundle;
use crate::progress::Progress;
use crate::query::snapshot::Snapshot;
use crate::segment::losses::MOST_NAMED;
use crate::segment::schema::{DayRow, HourRow, LedgerRow, Part, parse_period_key};
use crate::shared::Shared;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckReport {
    /// How many hours of a series were decoded and found whole.
    pub chunks: u64,
    /// The samples in those.
    pub samples: u64,
    /// A sentence for each damaged part. Everything else still answers.
    pub damaged: Vec<String>,
}

/// Damage that it finds has a recorder repair the store.
pub(crate) fn check_store(
    shared: &Shared,
    deadline: &Deadline,
    progress: &dyn Fn(Progress),
) -> Result<CheckReport, StoreError> {
    let check = || {
        let is_substituted = shared.is_read_only() && shared.repair.lock().is_some();
        let pages_are_intact = is_substituted || shared.main.writer().pages_are_intact()?;
        let mut report = check_tables(&shared.snapshot()?, deadline, progress)?;
        if !pages_are_intact && report.damaged.is_empty() {
            report.damaged.push("A page of the database's own structure is damaged".into());
        }
        shared.is_suspect.fetch_or(!report.damaged.is_empty(), Ordering::SeqCst);
        Ok(report)
    };
    // A seal that opens the file for writing meanwhile ends the snapshot.
    check().or_else(|_: Fault| check()).map_err(|fault| shared.error(fault))
}

fn check_tables(snapshot: &Snapshot, deadline: &Deadline, progress: &dyn Fn(Progress)) -> Result<CheckReport> {
    let mut report = CheckReport::default();
    let mut damaged = BTreeSet::new();
    let total = snapshot.segments.rows().all(Table::Hours).count() as u64;
    for table in Table::ALL.into_iter().filter(|&table| table != Table::Slabs) {
        for (done, row) in (0..).zip(snapshot.segments.rows().all(table)) {
            deadline.check()?;
            let row = row?;
            let found = match (table, &row.value) {
                (_, None) => None,
                (Table::Hours, _) => {
                    progress(Progress { step: "checking", done, total });
                    intact(check_hour(snapshot, &row, &mut report))?
                }
                (Table::Days, _) => intact(check_day(snapshot, &row))?,
                (Table::Ledgers, _) => intact(check_ledger(snapshot, &row))?,
                _ => continue,
            };
            let room = MOST_NAMED.saturating_sub(damaged.len());
            damaged.extend(found.unwrap_or_else(|| vec![describe_row(snapshot, table, &row)]).into_iter().take(room));
        }
    }
    Ok(CheckReport { damaged: damaged.into_iter().collect(), ..report })
}

fn place(snapshot: &Snapshot, row: &Row, period_ms: i64) -> Result<String> {
    let (gpu, period) = parse_period_key(&row.key)?;
    let unit = if period_ms == DAY_MS { "day" } else { "hour" };
    Ok(format!("of {} for the {unit} from {}", snapshot.head.inventory.label(gpu), Timestamp(period * period_ms)))
}

fn describe_row(snapshot: &Snapshot, table: Table, row: &Row) -> String {
    let place = match table {
        Table::Hours | Table::Ledgers => place(snapshot, row, HOUR_MS).ok(),
        Table::Days => place(snapshot, row, DAY_MS).ok(),
        _ => None,
    };
    let place = place.map_or(String::new(), |place| format!(", apparently that {place},"));
    format!("A row of the table `{}`{place} is damaged", table.name())
}

/// The numbers in the tags of the parts that cannot be read.
fn unreadable(snapshot: &Snapshot, bundle: &Bundle) -> Result<BTreeSet<u8>> {
    let mut numbers = BTreeSet::new();
    for tag in bundle.tags() {
        if intact(bundle.read(snapshot.segments.rows(), tag))?.is_none() {
            numbers.insert(tag as u8);
        }
    }
    Ok(numbers)
}

fn check_hour(snapshot: &Snapshot, row: &Row, report: &mut CheckReport) -> Result<Vec<String>> {
    let ((gpu, hour), mut damaged) = (parse_period_key(&row.key)?, Vec::new());
    for metric in Part::Values.numbers_in(&row.decode::<HourRow>()?.chunks).filter_map(Metric::from_id) {
        let chunk = match metric {
            Metric::ProcessCount => snapshot.segments.sealed_lists((gpu, hour)).map(|lists| lists.counts),
            _ => snapshot.segments.sealed_chunk(SeriesId { gpu: GpuId(gpu), metric }, hour),
        };
        match intact(chunk)? {
            Some(chunk) => (report.chunks, report.samples) = (report.chunks + 1, report.samples + chunk.len() as u64),
            None => {
                damaged.push(format!("The {} samples {} are damaged", metric.name(), place(snapshot, row, HOUR_MS)?))
            }
        }
    }
    Ok(damaged)
}

fn check_day(snapshot: &Snapshot, row: &Row) -> Result<Vec<String>> {
    let ((gpu, number), day) = (parse_period_key(&row.key)?, row.decode::<DayRow>()?);
    let place = place(snapshot, row, DAY_MS)?;
    let metrics = &unreadable(snapshot, &day.summaries)? | &unreadable(snapshot, &day.minutes)?;
    let name = |metric| Metric::from_id(metric).map_or("unknown", Metric::name);
    let mut damaged: Vec<_> =
        metrics.into_iter().map(|metric| format!("The {} summaries {place} are damaged", name(metric))).collect();
    for hour in hours_in_mask(number, day.hours & !day.expired) {
        if intact(snapshot.segments.hour_row((gpu, hour)))?.flatten().is_none() {
            damaged.push(format!(
                "The samples of {} for the hour from {} are lost",
                snapshot.head.inventory.label(gpu),
                Timestamp(hour * HOUR_MS)
            ));
        }
    }
    Ok(damaged)
}

fn check_ledger(snapshot: &Snapshot, row: &Row) -> Result<Vec<String>> {
    let ledger: LedgerRow = row.decode()?;
    let is_whole = unreadable(snapshot, &ledger.processes)?.is_empty()
        && unreadable(snapshot, &ledger.others)?.is_empty()
        && unreadable(snapshot, &ledger.curves)?.is_empty();
    Ok(if is_whole {
        Vec::new()
    } else {
        vec![format!("The process records {} are damaged", place(snapshot, row, HOUR_MS)?)]
    })
}
