//! What the nodes have diagnosed. Each exports, at every step, its findings of the day up to then.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use gpulore_model::exported::{self, key};
use gpulore_model::text::inert;
use gpulore_model::time::DAY_MS;
use gpulore_model::{Finding, FindingKind, Gpu, GpuId, ReadError, Severity, Timestamp, Window};

use crate::promql::{BY_GPU, Fold, Selector};
use crate::response::{Labels, Row};
use crate::roster::Roster;
use crate::view::View;

const BY_FINDING: &[&str] =
    &[key::HOST, key::GPU, key::KIND, key::SEVERITY, key::HARDWARE, key::PID, key::XID, key::ORDINAL];

/// One series. A finding that gets worse goes on as another.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Series {
    gpu: GpuId,
    kind: FindingKind,
    severity: Severity,
    hardware: bool,
    pid: Option<u32>,
    xid: Option<u32>,
    ordinal: Option<u32>,
}

impl Series {
    fn of(roster: &Roster, labels: &Labels) -> Option<Self> {
        Some(Self {
            gpu: roster.find(labels)?,
            kind: labels.word(key::KIND)?,
            severity: labels.word(key::SEVERITY)?,
            hardware: labels.parsed(key::HARDWARE)?,
            pid: labels.parsed(key::PID),
            xid: labels.parsed(key::XID),
            ordinal: labels.parsed(key::ORDINAL),
        })
    }
}

pub fn read(view: &View, gpus: &[GpuId], window: Window) -> Result<Vec<Finding>, ReadError> {
    let roster = view.roster()?;
    let (stamps, selection) = (view.stamps(window, roster.step_ms(gpus)), roster.select(gpus, window));
    view.note(
        "Findings are each node's own, of the day up to its last push. Only a node can tell which checks it skipped.",
    );
    let fold = |selector: Selector, fold, more: &[&str]| {
        selector.and(&selection.matchers).folded(fold, stamps.length_ms(), &[BY_FINDING, more].concat())
    };
    let seen = |edge| Selector::new(exported::FINDING_SEEN).equal(key::EDGE, edge);
    let gpus_seen = Selector::new(exported::GPU_SEEN).equal(key::EDGE, exported::LAST).and(&selection.matchers);
    let terms = [
        fold(seen(exported::LAST), Fold::Max, &[key::ADVICE]),
        fold(seen(exported::FIRST), Fold::Last, &[]),
        fold(Selector::new(exported::FINDING), Fold::Last, &[]),
        fold(Selector::new(exported::FINDING), Fold::Max, &[]),
        fold(Selector::new(exported::FINDING_EVIDENCE), Fold::Last, &[key::EVIDENCE]),
        gpus_seen.folded(Fold::Max, stamps.length_ms(), BY_GPU),
    ];
    let [made, since, is_active, was_active, numbers, gpus_seen] = view.each(terms, stamps.end)?;
    let by_series = |rows| -> HashMap<Series, &Row> { keyed(roster, rows).collect() };
    let (since, is_active, was_active) = (by_series(&since), by_series(&is_active), by_series(&was_active));
    let mut evidence: HashMap<Series, Vec<(String, f64)>> = HashMap::new();
    keyed(roster, &numbers)
        .for_each(|(of, row)| evidence.entry(of).or_default().extend(row.labels.text(key::EVIDENCE).zip(row.value())));
    let mut last_report: HashMap<GpuId, Timestamp> = HashMap::new();
    for (gpu, at) in gpus_seen.iter().chain(&made).filter_map(|row| roster.find(&row.labels).zip(row.time())) {
        last_report.entry(gpu).and_modify(|last| *last = at.max(*last)).or_insert(at);
    }

    let mut made: Vec<_> = keyed(roster, &made).filter(|(series, _)| selection.has(series.gpu)).collect();
    made.sort_by_cached_key(|(series, row)| (Reverse(row.time()), *series));
    let (mut findings, mut told, mut latest) = (Vec::new(), HashSet::new(), HashMap::new());
    for (series, row) in made {
        let Series { gpu, kind, severity, hardware, pid, xid, .. } = series;
        let (Some(last_made), Some(since)) = (row.time(), since.get(&series).and_then(|row| row.time())) else {
            continue;
        };
        let holds = |rows: &HashMap<Series, &Row>| rows.get(&series).and_then(|row| row.value()) > Some(0.0);
        let report = last_report.get(&gpu).copied().unwrap_or(last_made);
        // The terms of one request may see a push by halves, so a finding stands a little longer than it is made.
        let stands = report - last_made <= roster.recent_ms;
        let is_superseded =
            *latest.entry((gpu, kind, xid, pid.filter(|_| xid.is_none()))).or_insert(last_made) > last_made;
        // One that is younger than a day and no longer made has been withdrawn.
        let has_aged_out = report - since > DAY_MS - roster.recent_ms;
        let holds_the_day = report - window.start > DAY_MS - roster.recent_ms;
        let touches_window = since >= window.start || holds(&was_active) || (stands && holds_the_day);
        if (stands || has_aged_out) && !is_superseded && touches_window && told.insert(series) {
            let active = stands && holds(&is_active);
            findings.push(Finding {
                kind,
                severity,
                gpu,
                pid,
                since,
                active,
                hardware,
                summary: summary(&roster.member(gpu)?.gpu, kind, xid, active),
                evidence: evidence.remove(&series).unwrap_or_default(),
                advice: inert(&row.labels.get(key::ADVICE).unwrap_or_default().chars().take(1000).collect::<String>()),
            });
        }
    }
    Ok(findings)
}

fn keyed<'a>(roster: &Roster, rows: &'a [Row]) -> impl Iterator<Item = (Series, &'a Row)> {
    rows.iter().filter_map(|row| Some((Series::of(roster, &row.labels)?, row)))
}

/// Never names a process: see `Reader::reported_findings`.
fn summary(gpu: &Gpu, kind: FindingKind, xid: Option<u32>, active: bool) -> String {
    let what = match kind {
        FindingKind::GpuLost => "A lost GPU",
        FindingKind::Xid => &xid.map_or("An XID".into(), |xid| format!("XID {xid}")),
        FindingKind::Ecc => "Memory errors",
        FindingKind::RowRemap => "Remapping of memory rows",
        FindingKind::ThermalThrottle => "Thermal throttling",
        FindingKind::PowerBrake => "The power brake",
        FindingKind::PowerCapped => "Running at the power limit",
        FindingKind::LinkDegraded => "A degraded link",
        FindingKind::MemoryLeak => "A job's memory growing as a leak does",
        FindingKind::MemoryNearFull => "Memory nearly full",
        FindingKind::IdleHolder => "A job holding memory without work",
        FindingKind::SuspectedHang => "A job that seems to hang",
        FindingKind::Straggler => "Slower than its peers",
        FindingKind::DriverUnavailable => "A driver that does not start",
        FindingKind::GpuUnresponsive => "Driver calls that do not return",
        FindingKind::ResetRequired => "The driver asking for a reset",
        FindingKind::OrphanedMemory => "Memory that no process accounts for",
        FindingKind::LikelyOom => "A job that likely ran out of memory",
        FindingKind::UtilizationDrop => "A job's utilization falling",
    };
    inert(&format!("{what}: {} of {}{}.", gpu.label(), gpu.host, if active { "" } else { ", no longer active" }))
}
