//! Alerts as people read them on a phone: what, where, whose, and what to do.

use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::text::inert;
use gpulore_model::time::{SECOND_MS, format_duration_ms, local_zone_name};
use gpulore_model::{JobKind, Process, ProcessKind};

use crate::alert::{Alert, Origin, Realness, Status};
use crate::ledger::FLAPPING_QUIET_MS;

/// Within ntfy's 4,096 bytes and Slack's 3,000 characters, with room for a title and a count of the rest.
const MOST_BYTES: usize = 2400;
const MOST_IN_FULL: usize = 3;
const MOST_LISTED: usize = 10;

pub struct Message {
    pub title: String,
    pub text: String,
}

impl Message {
    /// The worst come first in `alerts`. They are given in full, the next by their titles, and the rest as counts.
    pub fn of(alerts: &[&Alert], origin: &Origin) -> Option<Self> {
        let (worst, others) = alerts.split_first()?;
        let mut text = details(worst, origin);
        text.truncate(text.floor_char_boundary(MOST_BYTES));
        let mut left_out: BTreeMap<String, usize> = BTreeMap::new();
        for (place, alert) in (1..).zip(others) {
            let part = match place {
                ..MOST_IN_FULL => format!("\n\n{}\n{}", title(alert, origin), details(alert, origin)),
                MOST_IN_FULL => format!("\n\n{}", brief(alert, origin)),
                _ => format!("\n{}", brief(alert, origin)),
            };
            if place < MOST_LISTED && left_out.is_empty() && text.len() + part.len() <= MOST_BYTES {
                text += &part;
            } else {
                let over = if alert.status == Status::Resolved { " (over)" } else { "" };
                *left_out.entry(format!("{}{over}", alert.latest.episode.kind.word())).or_default() += 1;
            }
        }
        if !left_out.is_empty() {
            let counts: Vec<String> = left_out.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
            text += &format!("\n\nAnd {}. `gpulore diagnose` has them all.", counts.join(", "));
        }
        let more = if others.is_empty() { String::new() } else { format!(" (and {} more)", others.len()) };
        Some(Self { title: title(worst, origin) + &more, text })
    }
}

/// `CRITICAL node7 GPU 1: A lost GPU`.
pub fn title(alert: &Alert, origin: &Origin) -> String {
    let state = if alert.status == Status::Resolved { "resolved".into() } else { word(alert.severity) };
    let gpu = alert.latest.gpu_index().map(|index| format!(" GPU {index}")).unwrap_or_default();
    let what = alert.labels.get("xid").map_or(alert.latest.episode.kind.title().into(), |xid| format!("XID {xid}"));
    let title = format!("{} {}{gpu}: {what}", state.to_uppercase(), origin.host);
    inert(&match origin.realness {
        Realness::Observed => title,
        Realness::Simulated => format!("[simulated] {title}"),
        Realness::Test => format!("[test] {}: A test of gpulore's notifications", origin.host),
    })
}

/// The title, and whose job it hit.
fn brief(alert: &Alert, origin: &Origin) -> String {
    let job = alert.latest.episode.process.as_ref().map(|process| format!(" ({}{})", process.job_id(), whose(process)));
    title(alert, origin) + &inert(&job.unwrap_or_default())
}

fn whose(process: &Process) -> String {
    process.user.as_ref().map(|user| format!(" of {user}")).unwrap_or_default()
}

pub fn details(alert: &Alert, origin: &Origin) -> String {
    let episode = &alert.latest.episode;
    let flapping = (alert.is_flapping && alert.status == Status::Firing).then(|| {
        format!(
            "It keeps coming back, so the next message waits until it has been away for {}.",
            format_duration_ms(FLAPPING_QUIET_MS)
        )
    });
    let lines = [
        Some(episode.summary.clone()),
        owner(alert).map(|owner| format!("Job: {owner}")),
        Some(format!("When: {}", when(alert))),
        flapping,
        (alert.status == Status::Firing).then(|| format!("What to do: {}", episode.advice)),
        alert.link(origin),
    ];
    lines.iter().flatten().map(|line| inert(line)).collect::<Vec<_>>().join("\n")
}

/// `slurm:77 of ada, python train.py (pid 4001)`.
fn owner(alert: &Alert) -> Option<String> {
    let process = alert.latest.episode.process.as_ref()?;
    let user = whose(process);
    let names_its_job = process.job().kind == JobKind::Pid || process.kind == ProcessKind::Allocation;
    Some(if names_its_job {
        process.label() + &user
    } else {
        format!("{}{user}, {}", process.job_id(), process.label())
    })
}

fn when(alert: &Alert) -> String {
    let start = format!("{} {}", alert.since.to_local(), local_zone_name());
    let times = if alert.times > 1 { format!(", {} times", alert.times) } else { String::new() };
    match alert.latest.episode.ended_at.map(|end| end - alert.since) {
        None => format!("since {start}{times}"),
        Some(..SECOND_MS) => format!("{start}{times}"),
        Some(ms) => format!("{start}{times}; over after {}", format_duration_ms(ms - ms % SECOND_MS)),
    }
}
