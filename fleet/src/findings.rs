//! What the nodes have diagnosed. Each exports, at every step, its findings of the day up to then.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use gpulore_model::exported::{self, key};
use gpulore_model::text::inert;
use gpulore_model::time::DAY_MS;
use gpulore_model::{Action, Episode, FindingKind, GpuId, Process, ReadError, Severity, Timestamp, Window};

use crate::promql::{BY_GPU, Fold, Selector};
use crate::response::{Labels, Row};
use crate::roster::{Roster, Selection};
use crate::view::View;

const BY_FINDING: &[&str] =
    &[key::HOST, key::GPU, key::KIND, key::SEVERITY, key::HARDWARE, key::ACTION, key::PID, key::XID, key::ORDINAL];

/// One series. A finding that gets worse goes on as another.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Series {
    /// Or the handle of its machine.
    gpu: GpuId,
    kind: FindingKind,
    severity: Severity,
    hardware: bool,
    /// Older nodes send none.
    action: Option<Action>,
    pid: Option<u32>,
    xid: Option<u32>,
    ordinal: Option<u32>,
}

impl Series {
    fn of(roster: &Roster, selection: &Selection, labels: &Labels) -> Option<Self> {
        Some(Self {
            gpu: match labels.get(key::GPU) {
                Some(_) => roster.find(labels).filter(|&gpu| selection.has(gpu))?,
                None => roster.machine_handle(labels, selection)?,
            },
            action: labels.word(key::ACTION),
            kind: labels.word(key::KIND)?,
            severity: labels.word(key::SEVERITY)?,
            hardware: labels.parsed(key::HARDWARE)?,
            pid: labels.parsed(key::PID),
            xid: labels.parsed(key::XID),
            ordinal: labels.parsed(key::ORDINAL),
        })
    }
}

pub fn read(view: &View, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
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
    let owner = exported::process_texts(&mut Process::default()).map(|(name, _)| name);
    let terms = [
        fold(seen(exported::LAST), Fold::Max, &[&[key::ADVICE, key::FINDING_ID][..], &owner].concat()),
        fold(seen(exported::ENDED), Fold::Last, &[]),
        fold(seen(exported::FIRST), Fold::Last, &[]),
        fold(Selector::new(exported::FINDING), Fold::Last, &[]),
        fold(Selector::new(exported::FINDING), Fold::Max, &[]),
        fold(Selector::new(exported::FINDING_EVIDENCE), Fold::Last, &[key::EVIDENCE]),
        gpus_seen.folded(Fold::Max, stamps.length_ms(), BY_GPU),
    ];
    let [made, ended, since, is_active, was_active, numbers, gpus_seen] = view.each(terms, stamps.end)?;
    let keyed = |rows| keyed(roster, &selection, rows);
    let [ended, since, is_active, was_active] =
        [&ended, &since, &is_active, &was_active].map(|rows| keyed(rows).collect::<HashMap<Series, &Row>>());
    let mut evidence: HashMap<Series, Vec<(String, f64)>> = HashMap::new();
    keyed(&numbers)
        .for_each(|(of, row)| evidence.entry(of).or_default().extend(row.labels.text(key::EVIDENCE).zip(row.value())));
    let mut last_report: HashMap<GpuId, Timestamp> = HashMap::new();
    let reporters = |row: &Row| [roster.find(&row.labels), roster.machine_handle(&row.labels, &selection)];
    let reports = gpus_seen.iter().chain(&made).flat_map(|row| reporters(row).map(|gpu| gpu.zip(row.time())));
    for (gpu, at) in reports.flatten() {
        last_report.entry(gpu).and_modify(|last| *last = at.max(*last)).or_insert(at);
    }

    let mut made: Vec<_> = keyed(&made).collect();
    made.sort_by_cached_key(|(series, row)| (Reverse(row.time()), *series));
    let (mut findings, mut told, mut latest) = (Vec::new(), HashSet::new(), HashMap::new());
    for (series, row) in made {
        let Series { gpu, kind, severity, hardware, action, pid, xid, .. } = series;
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
        let active = stands && holds(&is_active);
        let ended_at = ended.get(&series).and_then(|row| row.time()).filter(|&end| end >= since && !active);
        let touches_window = match ended_at {
            Some(end) => end > window.start || since >= window.start,
            None => since >= window.start || holds(&was_active) || (stands && holds_the_day),
        };
        if (stands || has_aged_out) && !is_superseded && touches_window && told.insert(series) {
            let id = row.labels.text(key::FINDING_ID).unwrap_or_else(|| format!("{:x}-{}", since.0, findings.len()));
            let place = match roster.machine(gpu) {
                Some(host) => host.into(),
                None => roster.member(gpu).map(|member| format!("{} of {}", member.gpu.label(), member.gpu.host))?,
            };
            let what = xid.map_or(kind.title().into(), |xid| format!("XID {xid}"));
            findings.push(Episode {
                variant: id.clone(),
                id,
                gpu: Some(gpu),
                kind,
                since,
                ended_at: (!active).then(|| ended_at.unwrap_or(last_made)),
                severity,
                action: action.unwrap_or(Action::presumed(hardware && active, severity)),
                hardware,
                process: pid.map(|pid| Arc::new(process(pid, &row.labels))),
                tells_of_processes: false,
                summary: inert(&format!("{what}: {place}{}.", if active { "" } else { ", no longer active" })),
                evidence: evidence.remove(&series).unwrap_or_default(),
                advice: inert(&row.labels.get(key::ADVICE).unwrap_or_default().chars().take(1000).collect::<String>()),
            });
        }
    }
    Ok(findings)
}

fn keyed<'a>(roster: &Roster, selection: &Selection, rows: &'a [Row]) -> impl Iterator<Item = (Series, &'a Row)> {
    rows.iter().filter_map(|row| Some((Series::of(roster, selection, &row.labels)?, row)))
}

fn process(pid: u32, labels: &Labels) -> Process {
    let mut process = Process { pid, ..Process::default() };
    exported::process_texts(&mut process).into_iter().for_each(|(name, text)| *text = labels.text(name));
    process
}
