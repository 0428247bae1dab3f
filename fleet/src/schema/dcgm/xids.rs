//! XIDs, which are the only events. The exporter has a gauge that holds the last one's number, so an XID is a change of
//! that gauge, across all of a GPU's series. A repeat of the same number cannot be seen. Some exporters show no gauge
//! before the first XID, so its absence from a GPU's scrapes counts as 0.
//!
//! The backend says in which parts of the window the gauge was not steady, and only those are read point by point.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpulore_model::dcgm::LAST_XID;
use gpulore_model::time::{DAY_MS, MINUTE_MS};
use gpulore_model::{
    EventKind, EventQuery, EventRecord, GpuId, Page, ReadError, Steps, Subject, Timestamp, Window, xid,
};

use super::context::Context;
use super::dialect::BY_GPU;
use super::inventory::RAW_BYTES;
use crate::stepped;
use crate::transport::{Fold, Matchers, Selector, pieces, subquery};

const PARTS: usize = 48;
/// Anything higher is one of DCGM's sentinels.
const HIGHEST_XID: f64 = 999.0;
/// After a silence, a number that the gauge had within this time before is no new XID.
const REMEMBERED_MS: i64 = 7 * DAY_MS;
/// [`numbers`] sees the highest number of each such time.
const LOOK_MS: i64 = 10 * MINUTE_MS;

/// The numbers that a GPU's gauge shows at once. Empty for 0, and `None` before it has been seen.
type Shown = Option<BTreeSet<u32>>;

fn gauge() -> Selector {
    Selector::named(LAST_XID.into())
}

/// The highest value in `window` of each of `gpus` whose gauge was not 0 all along.
pub fn highest(context: &Context, gpus: &[GpuId], window: Window) -> Result<HashMap<GpuId, f64>, ReadError> {
    let mut found = HashMap::new();
    for piece in pieces(window).filter(|_| context.dialect.has(LAST_XID)) {
        let batches = context.inventory.raw_batches(gpus);
        let terms =
            batches.iter().map(|batch| gauge().and(&batch.matchers).folded(Fold::Max, piece.length_ms(), BY_GPU));
        let terms: Vec<_> = terms.map(|highest| format!("{highest} > 0")).collect();
        for row in context.api.instant(&terms, piece.end)?.into_iter().flatten() {
            found.extend(context.inventory.card(&row.labels).zip(row.value()));
        }
    }
    let asked: BTreeSet<_> = gpus.iter().collect();
    found.retain(|gpu, _| asked.contains(gpu));
    Ok(found)
}

/// The numbers that the gauges of `gpus` have shown in `window`. One that soon gave way to a higher one is missed.
pub fn numbers(context: &Context, gpus: &[GpuId], window: Window) -> Result<BTreeSet<(GpuId, u32)>, ReadError> {
    let mut found = BTreeSet::new();
    for batch in context.inventory.batches(gpus, RAW_BYTES) {
        let highest = gauge().and(&batch.matchers).over(Fold::Max, LOOK_MS);
        let shown = format!("count_values by ({}) (\"xid\", {highest} > 0 <= {HIGHEST_XID})", BY_GPU.join(","));
        for piece in pieces(Window::new(window.start, window.end.ceil(LOOK_MS))) {
            for row in context.api.query(&subquery(Fold::Count, &shown, piece.length_ms(), LOOK_MS, 0), piece.end)? {
                found.extend(context.inventory.card(&row.labels).zip(row.labels.parsed::<u32>("xid")));
            }
        }
    }
    Ok(found)
}

pub fn events(context: &Context, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
    let wants_xids = query.kinds.is_empty() || query.kinds.contains(&EventKind::Xid);
    if query.kinds != [EventKind::Xid] {
        context.api.note("XIDs are the only events that dcgm-exporter shows.");
    }
    if wants_xids && !context.dialect.has(LAST_XID) {
        context.api.note(format!("The backend has no {LAST_XID}, which some exporters show only after an XID."));
    }
    // A point at the window's start is its own, and one at its end is not.
    let window =
        Window::new(query.window.start.max(context.oldest()?) - 1, (query.window.end - 1).min(context.api.now));
    if window.length_ms() == 0 || !wants_xids {
        return Ok(Page::default());
    }
    let gpus: Vec<GpuId> = highest(context, &query.gpus, window)?.into_keys().collect();
    let mut items = Vec::new();
    for batch in context.inventory.batches(&gpus, RAW_BYTES) {
        items.extend(changes(context, &batch.matchers, &batch.gpus, window)?);
    }
    items.retain(|record| query.wants(EventKind::Xid, record.event.severity) && query.window.contains(record.event.at));
    items.sort_by_key(|record| (Reverse(record.event.at), record.subject.gpu(), record.event.xid));
    let total = items.len();
    items.truncate(query.limit);
    if total > 0 {
        context.api.note("dcgm-exporter keeps only a GPU's last XID, so a repeat of the same number is not seen.");
    }
    Ok(Page { total, items })
}

fn changes(
    context: &Context,
    matchers: &Matchers,
    gpus: &[GpuId],
    window: Window,
) -> Result<Vec<EventRecord>, ReadError> {
    let series = gauge().and(matchers);
    let witness = context.dialect.witness().unwrap_or_else(gauge).and(matchers);
    let mut shown = before(context, &series, gpus, window.start)?;
    let mut events = Vec::new();
    for piece in pieces(window) {
        let parts = Steps::round(piece, PARTS, 4 * context.interval_ms());
        let folds = [(&series, Fold::Min), (&series, Fold::Max), (&series, Fold::Count), (&witness, Fold::Count)];
        let terms = |_: &(), length_ms| folds.map(|(series, fold)| series.folded(fold, length_ms, BY_GPU));
        let extremes = stepped::read(&context.api, &[()], parts, terms, |labels| context.inventory.card(labels))?;
        for index in 0..parts.count() {
            let mut unsteady = Vec::new();
            for &gpu in gpus {
                let Some(&[min, max, points, scraped]) = extremes.get(&(0, gpu)).and_then(|own| own.get(&index)) else {
                    continue;
                };
                let [min, max, points, scraped] = [min, max, points, scraped].map(Option::unwrap_or_default);
                let was_absent = scraped - points > 2.0;
                if points == 0.0 && !was_absent {
                    continue;
                }
                let known = shown.entry(gpu).or_default();
                if max == 0.0 {
                    *known = Some(BTreeSet::new());
                } else if min != max
                    || was_absent
                    || (max <= HIGHEST_XID && known.as_ref().is_none_or(|known| !known.contains(&(max as u32))))
                {
                    unsteady.push(gpu);
                }
            }
            for ((gpu, at), numbers) in scrapes(context, &unsteady, parts.span(index))? {
                let known = shown.entry(gpu).or_default();
                for &number in
                    numbers.iter().filter(|number| known.as_ref().is_none_or(|known| !known.contains(number)))
                {
                    let mut event = xid::event(at, number, None);
                    if known.is_none() {
                        event.message += " It is the first that the exporter showed of this GPU, and may be older.";
                    }
                    events.push(EventRecord { subject: Subject::Gpu(gpu), event, process: None });
                }
                *known = Some(numbers);
            }
        }
    }
    Ok(events)
}

/// What each gauge showed last before `start`.
fn before(
    context: &Context,
    series: &Selector,
    gpus: &[GpuId],
    start: Timestamp,
) -> Result<HashMap<GpuId, Shown>, ReadError> {
    let just_before = scrapes(context, gpus, Window::new(start - 4 * context.interval_ms(), start))?;
    let mut shown: HashMap<GpuId, Shown> =
        just_before.into_iter().map(|((gpu, _), numbers)| (gpu, Some(numbers))).collect();
    if shown.len() < gpus.len() {
        let last_values = Fold::Last.of(&series.range(REMEMBERED_MS, 0));
        let query = format!("count_values by ({}) (\"xid\", {last_values})", BY_GPU.join(","));
        let mut earlier: HashMap<GpuId, BTreeSet<u32>> = HashMap::new();
        for row in context.api.query(&query, start)? {
            if let Some(gpu) = context.inventory.card(&row.labels).filter(|gpu| !shown.contains_key(gpu)) {
                earlier.entry(gpu).or_default().extend(row.labels.parsed::<u32>("xid"));
            }
        }
        shown.extend(earlier.into_iter().map(|(gpu, numbers)| (gpu, Some(numbers))));
    }
    Ok(shown)
}

/// The numbers in each scrape of `gpus` after the start of `window`, up to and at its end.
fn scrapes(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
) -> Result<BTreeMap<(GpuId, Timestamp), BTreeSet<u32>>, ReadError> {
    let mut scrapes: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    // A gauge that is missing from a scrape or two has not been reset.
    let absent_ms = 2 * context.interval_ms();
    for batch in context.inventory.batches(gpus, RAW_BYTES) {
        let read = |series: Selector, more_ms: i64| {
            context.api.query(&series.and(&batch.matchers).range(window.length_ms() + more_ms + 2, 0), window.end)
        };
        let mut shown_at = BTreeSet::new();
        for row in read(gauge(), absent_ms)? {
            let Some(gpu) = context.inventory.card(&row.labels) else { continue };
            for (at, value) in row.points() {
                shown_at.insert((gpu, at));
                if at > window.start && value <= HIGHEST_XID {
                    scrapes.entry((gpu, at)).or_default().extend((value > 0.0).then_some(value as u32));
                }
            }
        }
        for row in read(context.dialect.witness().unwrap_or_else(gauge), 0)? {
            let Some(gpu) = context.inventory.card(&row.labels) else { continue };
            for (at, _) in row.points().filter(|&(at, _)| at > window.start) {
                if shown_at.range((gpu, at - absent_ms)..=(gpu, at + absent_ms)).next().is_none() {
                    scrapes.entry((gpu, at)).or_default();
                }
            }
        }
    }
    Ok(scrapes)
}
