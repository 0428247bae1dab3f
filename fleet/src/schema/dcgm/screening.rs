//! Where diagnosis should look. Its rules judge a GPU minute by minute, which is too much to read of a large fleet. So
//! for each kind of finding the backend looks for a sign that is looser than the rule, and only the GPUs that show one
//! are examined.

use std::collections::{BTreeSet, HashSet};

use gpulore_model::dcgm::{self, key};
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{
    EventKind, EventQuery, FindingKind, GpuId, GpuStatus, Metric, ProcessFilter, ReadError, Screening, Severity,
    Window, xid,
};

use super::NO_PROCESSES;
use super::context::Context;
use super::dialect::BY_GPU;
use super::inventory::GRID_BYTES;
use super::terms::{Terms, either};
use super::xids;
use crate::transport::{Fold, Matchers, Selector, pieces, subquery};

/// Up to this many GPUs, all are examined.
const FEW_GPUS: usize = 64;
/// A trouble that reaches into the window may show its sign this long before.
const LEAD_MS: i64 = 3 * HOUR_MS;
/// As far back as diagnosis looks for an XID that has had no reset since.
const XID_LOOK_BACK_MS: i64 = 30 * DAY_MS;
const ON_THE_NODE: &str = "only a recorder on the node can tell; dcgm-exporter just goes silent";

/// For each list, a check needs at least one of its metrics.
type Needs = &'static [&'static [Metric]];

/// The first so many of [`CHECKS`] are of the hardware.
const HARDWARE_CHECKS: usize = 5;
/// The checks that series can feed, the most urgent first.
const CHECKS: &[(FindingKind, Needs)] = {
    use FindingKind as Kind;
    use Metric::*;
    &[
        (Kind::Ecc, &[&[EccUncorrected, EccUncorrectedLifetime]]),
        (Kind::RowRemap, &[&[RemapFailed, RemapPending]]),
        (Kind::ThermalThrottle, &[&[ThrottleReasons, ThrottleSwThermal]]),
        (Kind::PowerBrake, &[&[ThrottleReasons]]),
        (Kind::LinkDegraded, &[&[PcieWidth, PcieGeneration]]),
        (Kind::SuspectedHang, &[&[GpuUtilization], &[PowerDraw]]),
        (Kind::MemoryLeak, &[&[MemoryUsed]]),
        (Kind::Straggler, &[&[SmClock], &[GpuUtilization]]),
        (Kind::IdleHolder, &[&[GpuUtilization], &[MemoryUsed]]),
        (Kind::AllocatedUnused, &[&[MemoryUsed]]),
        (Kind::UtilizationDrop, &[&[GpuUtilization]]),
        (Kind::LikelyOom, &[&[MemoryUsed], &[MemoryTotal]]),
        (Kind::MemoryNearFull, &[&[MemoryUsed], &[MemoryTotal]]),
        (Kind::PowerCapped, &[&[ThrottleReasons, PowerLimit]]),
    ]
};

pub fn screen(context: &Context, gpus: &[GpuId], window: Window, hardware_only: bool) -> Result<Screening, ReadError> {
    let mut screening = Screening::default();
    screening.skipped = skipped(context.terms(window));
    let mut instances = context.inventory.devices.iter().filter(|device| device.gpu.is_mig());
    if !hardware_only && instances.any(|instance| gpus.contains(&instance.card)) {
        context.api.note(
            "A GPU in MIG mode is examined as a whole, so an idle, unused or full instance is not found; \
             jobs with sort=unused shows idle ones.",
        );
    }
    if gpus.len() > FEW_GPUS || hardware_only {
        let span = Window::new(window.start - LEAD_MS, window.end.min(context.api.now));
        let checks = if hardware_only { &CHECKS[..HARDWARE_CHECKS] } else { CHECKS };
        screening.suspects = Some(suspects(context, gpus, checks, window, span)?);
    }
    Ok(screening)
}

fn skipped(terms: Terms) -> Vec<(FindingKind, String)> {
    let mut skipped = vec![
        (FindingKind::DriverUnavailable, ON_THE_NODE.into()),
        (FindingKind::GpuUnresponsive, ON_THE_NODE.into()),
        (FindingKind::ResetRequired, "dcgm-exporter does not show the recovery that the driver asks for".into()),
        (FindingKind::OrphanedMemory, NO_PROCESSES.into()),
    ];
    if !terms.dialect.has(dcgm::LAST_XID) {
        let why = format!("the backend has no {}, which some exporters show only after an XID", dcgm::LAST_XID);
        skipped.push((FindingKind::Xid, why));
    }
    if !terms.dialect.names_jobs() {
        let why = format!("no series has a label {} or {}", key::POD, key::SLURM_JOB);
        skipped.push((FindingKind::AllocatedUnused, why));
    }
    for (kind, needs) in CHECKS {
        let lacking = needs.iter().find(|any_of| !any_of.iter().any(|&metric| terms.has(metric)));
        if let Some(field) = lacking.and_then(|any_of| dcgm::FIELDS.iter().find(|field| field.metric == any_of[0])) {
            skipped
                .push((*kind, format!("the backend has no {}; add it to the exporter's list of fields", field.name)));
        }
    }
    skipped
}

fn suspects(
    context: &Context,
    gpus: &[GpuId],
    checks: &[(FindingKind, Needs)],
    window: Window,
    span: Window,
) -> Result<Vec<(GpuId, FindingKind)>, ReadError> {
    let is_missing = |gpu: &&GpuId| {
        context.inventory.device(**gpu).is_some_and(|device| device.status == GpuStatus::Missing && !device.gpu.retired)
    };
    let mut suspects: Vec<_> = gpus.iter().filter(is_missing).map(|&gpu| (gpu, FindingKind::GpuLost)).collect();

    // A gauge holds a job's XID for months, so an old one matters only if it needs an operator.
    let highest = xids::highest(context, gpus, span)?;
    let start = (span.start - XID_LOOK_BACK_MS).max(context.oldest()? - 1).min(span.start);
    let mut numbers = xids::numbers(context, &Vec::from_iter(highest.keys().copied()), Window::new(start, span.end))?;
    numbers.extend(highest.into_iter().map(|(gpu, number)| (gpu, number as u32)));
    numbers.retain(|&(_, number)| xid::explain(number, None).action.concerns_the_node());
    let lasting: BTreeSet<GpuId> = numbers.into_iter().map(|(gpu, _)| gpu).collect();
    suspects.extend(lasting.into_iter().map(|gpu| (gpu, FindingKind::Xid)));
    let kinds = vec![EventKind::Xid];
    let query = EventQuery { gpus: gpus.to_vec(), window, kinds, min_severity: Severity::Info, limit: usize::MAX };
    let mut reports = xids::events(context, &query)?.items;
    reports.sort_by_key(|record| std::cmp::Reverse(record.event.severity));
    suspects.extend(reports.iter().filter_map(|record| Some((record.subject.gpu()?, FindingKind::Xid))));

    let asked: HashSet<&GpuId> = gpus.iter().collect();
    for &(kind, _) in checks {
        let mut found = Vec::new();
        for piece in pieces(span) {
            for batch in context.inventory.whole_or_batches(gpus, GRID_BYTES) {
                let signs =
                    Signs { terms: context.terms(piece), matchers: &batch.matchers, length_ms: piece.length_ms() };
                // One request each, so that none takes the backend too long.
                for sign in signs.of(kind).into_iter().flatten() {
                    let rows = context.api.query(&format!("group by ({}) ({sign})", BY_GPU.join(",")), piece.end)?;
                    found.extend(rows.iter().filter_map(|row| context.inventory.card(&row.labels)));
                }
            }
        }
        found.sort_unstable();
        suspects.extend(found.into_iter().filter(|gpu| asked.contains(gpu)).map(|gpu| (gpu, kind)));
    }
    Ok(suspects)
}

/// Terms that have a result for each series that shows a sign of trouble in the `length_ms` up to their time.
struct Signs<'a> {
    terms: Terms<'a>,
    matchers: &'a Matchers,
    length_ms: i64,
}

impl Signs<'_> {
    fn of(&self, kind: FindingKind) -> Vec<Option<String>> {
        use Metric::*;
        match kind {
            FindingKind::Ecc => vec![
                self.reaches(EccUncorrected, 1.0),
                self.moves(EccUncorrectedLifetime),
                self.moves(EccCorrected).or(self.moves(EccCorrectedLifetime)),
            ],
            FindingKind::RowRemap => vec![
                self.reaches(RemapFailed, 1.0),
                self.reaches(RemapPending, 1.0),
                self.moves(RemappedCorrectable),
                self.moves(RemappedUncorrectable),
            ],
            // The bits of heat and of the power brake are the highest that matter.
            FindingKind::ThermalThrottle => vec![self.reaches(ThrottleReasons, 8.0), self.moves(ThrottleSwThermal)],
            FindingKind::LinkDegraded => {
                vec![self.trails(PcieWidth, 0.99), self.trails(PcieGeneration, 0.99), self.moves(PcieReplays)]
            }
            FindingKind::SuspectedHang => vec![self.spins()],
            FindingKind::MemoryLeak => vec![self.climbs(10, 10.0), self.climbs(60, 30.0)],
            FindingKind::Straggler => vec![self.trails(SmClock, 0.87)],
            FindingKind::IdleHolder => vec![self.idles()],
            FindingKind::AllocatedUnused => self.lies_empty(),
            FindingKind::UtilizationDrop => vec![self.drops()],
            FindingKind::MemoryNearFull => vec![self.fills()],
            FindingKind::PowerCapped => vec![self.reaches(ThrottleReasons, 4.0).or(self.is_at_its_limit())],
            // Another kind's sign covers it.
            _ => Vec::new(),
        }
    }

    /// A fold of each series of `metric` over some minutes.
    fn recent(&self, metric: Metric, fold: Fold, minutes: i64, minutes_ago: i64) -> Option<String> {
        let value = |more: Matchers| {
            move |series: &Selector| {
                fold.of(&series.and(self.matchers).and(&more).range(minutes * MINUTE_MS, minutes_ago * MINUTE_MS))
            }
        };
        if metric != Metric::GpuUtilization {
            return self.terms.readings(metric, false, value(Matchers::default()));
        }
        either([
            self.terms.readings(metric, false, value(Matchers::default().equal(key::MIG_ID, ""))),
            self.terms.readings(metric, true, value(Matchers::default().present(key::MIG_ID))),
        ])
    }

    fn overall(&self, metric: Metric, fold: Fold) -> Option<String> {
        Some(self.terms.dialect.selector(metric)?.and(self.matchers).over(fold, self.length_ms))
    }

    fn ever(&self, condition: &str, every_minutes: i64) -> String {
        subquery(Fold::Count, condition, self.length_ms, every_minutes * MINUTE_MS, 0)
    }

    fn reaches(&self, metric: Metric, value: f64) -> Option<String> {
        self.terms
            .readings(metric, false, |series| series.and(self.matchers).over(Fold::Max, self.length_ms))
            .map(|highest| format!("{highest} >= {value}"))
    }

    fn moves(&self, metric: Metric) -> Option<String> {
        let extreme = |fold| self.terms.raw(metric, fold, self.matchers, self.length_ms, 0, BY_GPU);
        Some(format!("{} > {}", extreme(Fold::Max)?, extreme(Fold::Min)?))
    }

    fn idles(&self) -> Option<String> {
        let work = self.recent(Metric::GpuUtilization, Fold::Max, 25, 0)?;
        // It had the memory 20 minutes ago too, so it is no job that has only just begun.
        let held = |minutes_ago| self.recent(Metric::MemoryUsed, Fold::Max, 5, minutes_ago);
        Some(self.ever(&format!("{work} < 5 and {} >= 1000 and {} >= 1000", held(0)?, held(20)?), 5))
    }

    /// Old drivers count what they reserve as used, which is up to 3 GiB.
    fn lies_empty(&self) -> Vec<Option<String>> {
        let sign = |allocated: &Matchers| {
            let used = self.terms.dialect.selector(Metric::MemoryUsed)?.and(self.matchers).and(allocated);
            let was_there = Fold::Count.of(&used.range(5 * MINUTE_MS, 20 * MINUTE_MS));
            Some(self.ever(&format!("{} < 3000 and {was_there}", used.over(Fold::Max, 25 * MINUTE_MS)), 5))
        };
        self.terms.dialect.allocated(&ProcessFilter::default()).iter().map(sign).collect()
    }

    fn spins(&self) -> Option<String> {
        let watts = self.recent(Metric::PowerDraw, Fold::Mean, 5, 0)?;
        let when_full = format!("{watts} and {} >= 95", self.recent(Metric::GpuUtilization, Fold::Mean, 5, 0)?);
        let lowest = subquery(Fold::Min, &when_full, self.length_ms, 5 * MINUTE_MS, 0);
        Some(format!("{lowest} <= 0.6 * {}", self.overall(Metric::PowerDraw, Fold::Max)?))
    }

    /// The floor of its memory rose by `mib` twice in a row.
    fn climbs(&self, minutes: i64, mib: f64) -> Option<String> {
        let [now, before, first] =
            [0, 1, 2].map(|ago| self.recent(Metric::MemoryUsed, Fold::Min, minutes, ago * minutes));
        let before = before?;
        Some(self.ever(&format!("{} - {before} >= {mib} and {before} - {} >= {mib}", now?, first?), minutes))
    }

    fn drops(&self) -> Option<String> {
        let now = self.recent(Metric::GpuUtilization, Fold::Mean, 20, 0)?;
        let before = self.recent(Metric::GpuUtilization, Fold::Mean, 20, 30)?;
        Some(self.ever(&format!("({now} >= 2) <= 0.7 * ({before} >= 35)"), 10))
    }

    /// While busy, it was below `share` of the highest among the busy GPUs of its model and host.
    fn trails(&self, metric: Metric, share: f64) -> Option<String> {
        let peers = ["instance", key::HOSTS[0], key::HOSTS[1], key::MODEL];
        let work = self.recent(Metric::GpuUtilization, Fold::Mean, 5, 0)?;
        let busy = format!("({} and {work} >= 50)", self.recent(metric, Fold::Mean, 5, 0)?);
        let highest = Fold::Max.across(&peers, &busy);
        Some(self.ever(&format!("{busy} <= on ({}) group_left () {share} * {highest}", peers.join(",")), 5))
    }

    fn fills(&self) -> Option<String> {
        let total = self.terms.readings(Metric::MemoryTotal, false, |series| {
            series.and(self.matchers).over(Fold::Last, self.length_ms)
        })?;
        Some(format!("{} >= 0.93 * {total}", self.overall(Metric::MemoryUsed, Fold::Max)?))
    }

    fn is_at_its_limit(&self) -> Option<String> {
        Some(format!(
            "{} >= 0.97 * {}",
            self.overall(Metric::PowerDraw, Fold::Max)?,
            self.overall(Metric::PowerLimit, Fold::Min)?
        ))
    }
}
