//! What the nodes have diagnosed. Each exports, at every step, its findings of the day up to then.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use gpulore_model::exported::{self, key};
use gpulore_model::text::inert;
use gpulore_model::time::DAY_MS;
use gpulore_model::{Action, Episode, FindingKind, GpuId, Label, ReadError, Severity, Subject, Timestamp, Window};

use super::context::Context;
use super::inventory::{Inventory, Selection};
use super::names::{BY_SUBJECT, selector};
use super::processes::describe;
use crate::transport::{Fold, Labels, Row, Selector};

const BY_FINDING: &[&str] =
    &[key::HOST, key::GPU, key::KIND, key::SEVERITY, key::HARDWARE, key::ACTION, key::PID, key::XID, key::ORDINAL];

/// One series. A finding that gets worse goes on as another.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Series {
    subject: Subject,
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
    fn of(inventory: &Inventory, selection: &Selection, labels: &Labels) -> Option<Self> {
        Some(Self {
            subject: inventory.selected(labels, selection)?,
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

pub fn read(context: &Context, gpus: &[GpuId], window: Window) -> Result<Vec<(Subject, Episode)>, ReadError> {
    let inventory = context.inventory()?;
    let stamps = context.api.stamps(window, inventory.step_ms(gpus));
    let selection = inventory.select(gpus, window);
    context.api.note(
        "Findings are each node's own, of the day up to its last push. Only a node can tell which checks it skipped.",
    );
    let fold = |selector: Selector, fold, more: &[&str]| {
        selector.and(&selection.matchers).folded(fold, stamps.length_ms(), &[BY_FINDING, more].concat())
    };
    let seen = |edge| selector(exported::FINDING_SEEN).equal(key::EDGE, edge);
    let gpus_seen = selector(exported::GPU_SEEN).equal(key::EDGE, exported::LAST).and(&selection.matchers);
    let owner: Vec<_> = Label::ALL.iter().map(|label| label.attribute()).collect();
    let terms = [
        fold(
            seen(exported::LAST),
            Fold::Max,
            &[&[key::ADVICE, key::FINDING_ID, key::PROCESS_TYPE, key::INCARNATION][..], &owner].concat(),
        ),
        fold(seen(exported::ENDED), Fold::Last, &[]),
        fold(seen(exported::FIRST), Fold::Last, &[]),
        fold(selector(exported::FINDING), Fold::Last, &[]),
        fold(selector(exported::FINDING), Fold::Max, &[]),
        fold(selector(exported::FINDING_EVIDENCE), Fold::Last, &[key::EVIDENCE]),
        gpus_seen.folded(Fold::Max, stamps.length_ms(), BY_SUBJECT),
    ];
    let [made, ended, since, is_active, was_active, numbers, gpus_seen] = context.api.each(terms, stamps.end)?;
    let keyed = |rows| keyed(inventory, &selection, rows);
    let [ended, since, is_active, was_active] =
        [&ended, &since, &is_active, &was_active].map(|rows| keyed(rows).collect::<HashMap<Series, &Row>>());
    let mut evidence: HashMap<Series, Vec<(String, f64)>> = HashMap::new();
    keyed(&numbers)
        .for_each(|(of, row)| evidence.entry(of).or_default().extend(row.labels.text(key::EVIDENCE).zip(row.value())));
    let mut last_report: HashMap<Subject, Timestamp> = HashMap::new();
    for (row, at) in gpus_seen.iter().chain(&made).filter_map(|row| Some((row, row.time()?))) {
        let host = row.labels.get(key::HOST).map(|host| Subject::Host(host.into()));
        for reporter in host.into_iter().chain(inventory.find(&row.labels).map(Subject::Gpu)) {
            last_report.entry(reporter).and_modify(|last| *last = at.max(*last)).or_insert(at);
        }
    }

    let mut made: Vec<_> = keyed(&made).collect();
    made.sort_by_cached_key(|(series, row)| (Reverse(row.time()), series.clone()));
    let mut findings = Vec::new();
    let mut told = HashSet::new();
    let mut latest = HashMap::new();
    for (series, row) in made {
        let Series { ref subject, kind, severity, hardware, action, pid, xid, .. } = series;
        let (Some(last_made), Some(since)) = (row.time(), since.get(&series).and_then(|row| row.time())) else {
            continue;
        };
        let holds = |rows: &HashMap<Series, &Row>| rows.get(&series).and_then(|row| row.value()) > Some(0.0);
        let report = last_report.get(subject).copied().unwrap_or(last_made);
        // The terms of one request may see a push by halves, so a finding stands a little longer than it is made.
        let stands = report - last_made <= inventory.recent_ms;
        let is_superseded =
            *latest.entry((subject.clone(), kind, xid, pid.filter(|_| xid.is_none()))).or_insert(last_made) > last_made;
        // One that is younger than a day and no longer made has been withdrawn.
        let has_aged_out = report - since > DAY_MS - inventory.recent_ms;
        let holds_the_day = report - window.start > DAY_MS - inventory.recent_ms;
        let active = stands && holds(&is_active);
        let ended_at = ended.get(&series).and_then(|row| row.time()).filter(|&end| end >= since && !active);
        let touches_window = match ended_at {
            Some(end) => end > window.start || since >= window.start,
            None => since >= window.start || holds(&was_active) || (stands && holds_the_day),
        };
        if (stands || has_aged_out) && !is_superseded && touches_window && told.insert(series.clone()) {
            let id = row.labels.text(key::FINDING_ID).unwrap_or_else(|| format!("{:x}-{}", since.0, findings.len()));
            let (host, place) = match subject {
                Subject::Host(host) => (&**host, host.to_string()),
                Subject::Gpu(id) => {
                    let gpu = &inventory.device(*id)?.gpu;
                    (&*gpu.host, format!("{} of {}", gpu.label(), gpu.host))
                }
            };
            let what = xid.map_or(kind.title().into(), |xid| format!("XID {xid}"));
            let process = pid.map(|_| describe(&row.labels));
            // As on the node, the runs of one program are episodes of one trouble.
            let variant = match process.as_ref().filter(|process| process.is_holder() && xid.is_none() && !hardware) {
                Some(process) => format!("{host} {:?}", [&process.user, &process.name, &process.script]),
                None => format!("{host} {id}"),
            };
            let episode = Episode {
                variant,
                id,
                gpu: subject.gpu(),
                kind,
                since,
                ended_at: (!active).then(|| ended_at.unwrap_or(last_made)),
                severity,
                action: action.unwrap_or(Action::presumed(hardware && active, severity)),
                hardware,
                process,
                tells_of_processes: false,
                summary: inert(&format!("{what}: {place}{}.", if active { "" } else { ", no longer active" })),
                evidence: evidence.remove(&series).unwrap_or_default(),
                advice: inert(&row.labels.get(key::ADVICE).unwrap_or_default().chars().take(1000).collect::<String>()),
            };
            findings.push((subject.clone(), episode));
        }
    }
    Ok(findings)
}

fn keyed<'a>(inventory: &Inventory, selection: &Selection, rows: &'a [Row]) -> impl Iterator<Item = (Series, &'a Row)> {
    rows.iter().filter_map(|row| Some((Series::of(inventory, selection, &row.labels)?, row)))
}
