//! Memory errors and row remaps: counts and flags whose rise is an event.

use std::collections::BTreeMap;

use gpulore_model::EventKind::{Ecc, RowRemap};
use gpulore_model::Severity::{Critical, Info, Warning};
use gpulore_model::{Cause, Event, Metric, Timestamp};

/// Keeps `count` in `known`, and returns the event if it has risen.
pub(super) fn rise(known: &mut BTreeMap<Metric, i64>, metric: Metric, at: Timestamp, count: i64) -> Option<Event> {
    let (kind, cause, severity) = match metric {
        Metric::EccCorrected => (Ecc, Cause::Corrected, Info),
        Metric::EccUncorrected => (Ecc, Cause::Uncorrected, Critical),
        Metric::RemappedCorrectable => (RowRemap, Cause::Remapped, Info),
        Metric::RemappedUncorrectable => (RowRemap, Cause::Remapped, Warning),
        Metric::RemapPending => (RowRemap, Cause::Pending, Warning),
        Metric::RemapFailed => (RowRemap, Cause::Failed, Critical),
        _ => return None,
    };
    let more = match known.insert(metric, count) {
        Some(before) if count >= before => count - before,
        // The count was restarted, so all that it holds is new.
        Some(_) if kind == Ecc => count,
        // These still matter when they are first seen.
        None if matches!(cause, Cause::Uncorrected | Cause::Pending | Cause::Failed) => count,
        _ => 0,
    };
    if more == 0 {
        return None;
    }
    let message = match metric {
        Metric::EccCorrected => format!("Memory errors that ECC corrected: {more} more."),
        Metric::EccUncorrected => format!("Memory errors that ECC could not correct: {more} more. Reset the GPU."),
        Metric::RemappedCorrectable => format!("Memory rows replaced after corrected errors: {more} more."),
        Metric::RemappedUncorrectable => format!("Memory rows replaced after uncorrected errors: {more} more."),
        Metric::RemapPending => "A failing memory row will be replaced at the next GPU reset.".into(),
        _ => "A failing memory row could not be replaced. Take the GPU out of service.".into(),
    };
    Some(Event::new(at, kind, severity, message).caused_by(cause))
}
