//! Runs the rules over a window, and over as much around it as it takes to see each episode begin and end.

use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Action, Episode, FindingKind, Gpu, GpuId, Metric, ReadError, Timestamp, Window};

use super::gather::{Host, gather};
use super::inquiry::Inquiry;
use super::merge::{merge, overlap};
use super::rule::{Outcome, Rule, ended};
use super::rules::RULES;
use super::survey::{Skip, Survey};
use super::timeline::FINE_REACH_MS;
use super::{allocated, suspects};

/// However short the window, a rule sees this much before its end.
const LOOK_BACK_MS: i64 = DAY_MS;
/// An episode that begins with the span may have begun before, so the span is made this many times as long.
const WIDENING: i64 = 8;
const MOST_GPUS_TO_WIDEN: usize = 16;

#[derive(Debug, Default)]
pub struct Report {
    /// Those that touch the window, in no order.
    pub episodes: Vec<Episode>,
    /// Those that are not stored as they are here. One that is stored as active is among them however long ago it ended.
    pub changed: Vec<Episode>,
    /// Whether one has begun or ended that the store does not know of.
    pub has_news: bool,
    pub skipped: Vec<Skip>,
    pub notes: Vec<String>,
    /// Whether a GPU had no check of its hardware at all, or one failed for want of a reading.
    pub hardware_is_unchecked: bool,
    /// The GPUs of a fleet that show a sign of trouble, and for which there was no room.
    pub unexamined: BTreeMap<GpuId, FindingKind>,
}

pub fn examine(inquiry: &Inquiry) -> Result<Report, ReadError> {
    examine_for(inquiry, false)
}

/// The same, but it may leave out the troubles of jobs.
pub fn examine_hardware(inquiry: &Inquiry) -> Result<Report, ReadError> {
    examine_for(inquiry, true)
}

fn examine_for(inquiry: &Inquiry, hardware_only: bool) -> Result<Report, ReadError> {
    let mut report = Report::default();
    let mut survey = Survey::default();
    let ids: Vec<GpuId> = inquiry.gpus.iter().map(|gpu| gpu.id).collect();
    let examinations: Vec<_> = if let Some(screening) = inquiry.reader.screen(&ids, inquiry.window, hardware_only)? {
        let plan = suspects::plan(inquiry, &screening);
        report.unexamined = plan.unexamined;
        survey.impossible = screening.skipped;
        plan.batches.into_iter().map(|gpus| (None, Examination::of_a_fleet(inquiry, gpus))).collect()
    } else {
        // Logs are grouped apart from this machine, even under its name.
        let mut hosts: BTreeMap<Option<&str>, Vec<&Gpu>> = BTreeMap::new();
        hosts.extend(inquiry.with_machine.then_some((None, Vec::new())));
        for gpu in inquiry.gpus {
            hosts.entry(gpu.imported.then_some(&gpu.host)).or_default().push(gpu);
        }
        let is_this_machine = |log: Option<&str>| log.is_none() && inquiry.with_machine;
        hosts.into_iter().map(|(log, gpus)| (log, Examination::new(inquiry, gpus, is_this_machine(log)))).collect()
    };
    for (log, examination) in examinations {
        let stored = examination.stored()?;
        for episode in examination.run(&stored, &mut survey)? {
            let is_wanted = episode.touches(inquiry.window) || (inquiry.present.is_some() && episode.is_active());
            let twin = stored.iter().find(|twin| twin.id == episode.id);
            let was_active = twin.is_some_and(Episode::is_active);
            report.has_news |= log.is_none() && was_active != episode.is_active() && (is_wanted || was_active);
            report.changed.extend((twin != Some(&episode) && (is_wanted || was_active)).then(|| episode.clone()));
            report.episodes.extend(is_wanted.then_some(episode));
        }
    }
    report.hardware_is_unchecked = survey.finish(inquiry, &mut report.skipped, &mut report.notes);
    Ok(report)
}

/// One machine's part of an inquiry, or that of a few of a fleet's.
struct Examination<'a> {
    inquiry: &'a Inquiry<'a>,
    selected: Vec<GpuId>,
    /// The selected GPUs, and the others that could be their peers.
    gpus: Vec<&'a Gpu>,
    with_machine: bool,
    is_a_fleet: bool,
    needed: Vec<Metric>,
    /// The end of the window, or just after now if that is what it means.
    end: Timestamp,
}

/// The rules' judgement of one span.
struct Pass<'a> {
    host: Host<'a>,
    span: Window,
    episodes: Vec<Episode>,
    /// For each GPU and rule that had one, the reason why it was too early to tell.
    too_early: BTreeMap<(GpuId, FindingKind), &'static str>,
}

impl<'a> Examination<'a> {
    fn new(inquiry: &'a Inquiry<'a>, mut gpus: Vec<&'a Gpu>, with_machine: bool) -> Self {
        let selected: Vec<GpuId> = gpus.iter().map(|gpu| gpu.id).collect();
        let hosts: BTreeSet<_> = gpus.iter().map(|&gpu| (&gpu.host, gpu.imported)).collect();
        let is_peer = |gpu: &&Gpu| {
            let is_beside = hosts.contains(&(&gpu.host, gpu.imported));
            is_beside && !gpu.is_mig() && !gpu.retired && !selected.contains(&gpu.id)
        };
        gpus.extend(inquiry.inventory.iter().filter(is_peer));
        let needed = RULES.iter().flat_map(|rule| rule.spec().needs).flat_map(|any_of| *any_of).copied().collect();
        let end = if inquiry.present.is_some() { inquiry.window.end.max(inquiry.now + 1) } else { inquiry.window.end };
        Self { inquiry, selected, gpus, with_machine, is_a_fleet: false, needed, end }
    }

    fn of_a_fleet(inquiry: &'a Inquiry<'a>, gpus: Vec<&'a Gpu>) -> Self {
        let mut examination = Self { is_a_fleet: true, ..Self::new(inquiry, gpus, false) };
        examination.gpus.sort_by(|a, b| a.host.cmp(&b.host));
        examination
    }

    fn usual_start(&self) -> Timestamp {
        self.inquiry.window.start.min(self.end - LOOK_BACK_MS).max(Timestamp::EPOCH).floor(HOUR_MS)
    }

    fn stored(&self) -> Result<Vec<Episode>, ReadError> {
        // After the clock has stepped back, an open episode may begin in the future.
        let end = if self.inquiry.present.is_some() { Timestamp::MAX } else { self.end };
        let mut stored = self.inquiry.reader.episodes(&self.selected, Window::new(self.usual_start(), end))?;
        stored.retain(|episode| episode.gpu.is_some() || self.with_machine);
        Ok(stored)
    }

    fn run(&self, stored: &[Episode], survey: &mut Survey) -> Result<Vec<Episode>, ReadError> {
        let mut pass = self.look_back(stored)?;
        for case in pass.host.cases.iter().filter(|case| self.selected.contains(&case.gpu.id)) {
            survey.add(case, |kind| pass.too_early.get(&(case.gpu.id, kind)).copied());
        }
        survey.notes.append(&mut pass.host.notes);
        let recorded_until = self.gpus.iter().filter_map(|gpu| Some(gpu.recorded?.end)).max();
        // A sample stands for an interval, so the newest may end after now.
        let until = recorded_until.unwrap_or(self.end).min(self.inquiry.now);
        if self.end >= until {
            return self.settle(stored.to_vec(), pass);
        }

        // The window ends before the recording does, so what goes on at its end may have ended since.
        let mut found = pass.episodes;
        found.retain(|episode| !stored.iter().any(|known| overlap(known, episode)));
        for end in [(self.end + FINE_REACH_MS).min(until + 1), until + 1] {
            if found.iter().any(|episode| episode.is_active() && episode.touches(self.inquiry.window)) {
                let mut later = self.pass(Window::new(pass.span.start, end))?;
                later.episodes.retain(|later| found.iter().any(|known| known.is_active() && overlap(known, later)));
                found = self.settle(found, later)?;
            }
            if end > until {
                break;
            }
        }
        Ok(stored.iter().cloned().chain(found).collect())
    }

    /// The pass up to the window's end that sees the beginning of every episode.
    fn look_back(&self, stored: &[Episode]) -> Result<Pass<'a>, ReadError> {
        let open = stored.iter().filter(|episode| episode.is_active()).map(|episode| episode.since - LOOK_BACK_MS / 8);
        let mut start = open.fold(self.usual_start(), Timestamp::min).max(Timestamp::EPOCH).floor(HOUR_MS);
        loop {
            let mut pass = self.pass(Window::new(start, self.end))?;
            let is_cut = |episode: &Episode| {
                let gpu = self.gpus.iter().find(|gpu| Some(gpu.id) == episode.gpu);
                let first_slots = pass.host.cases.first().and_then(|case| case.timeline.slots.get(..2));
                gpu.and_then(|gpu| gpu.recorded).is_some_and(|recorded| recorded.start < start)
                    && first_slots.is_none_or(|slots| episode.since < slots[1].end)
                    && episode.since >= start
                    && episode.touches(self.inquiry.window)
                    && !stored.iter().any(|known| overlap(known, episode))
            };
            if !pass.episodes.iter().any(is_cut) {
                return Ok(pass);
            }
            // Weeks of many GPUs are too much to ask of a backend for that.
            if self.is_a_fleet && self.selected.len() > MOST_GPUS_TO_WIDEN {
                pass.host
                    .notes
                    .push(format!("A finding since about {start} may be older; give host to see its start."));
                return Ok(pass);
            }
            start = (self.end - WIDENING * (self.end - start)).max(Timestamp::EPOCH).floor(HOUR_MS);
            if self.is_a_fleet {
                start = self
                    .gpus
                    .iter()
                    .filter_map(|gpu| Some(gpu.recorded?.start))
                    .min()
                    .map_or(start, |first| start.max(first));
            }
        }
    }

    fn pass(&self, span: Window) -> Result<Pass<'a>, ReadError> {
        let host = gather(self.inquiry, &self.gpus, &self.needed, span, self.is_a_fleet)?;
        let mut episodes = Vec::new();
        let mut too_early = BTreeMap::new();
        for rule in RULES {
            let machines = host.cases.chunk_by(|a, b| !self.is_a_fleet || a.gpu.host == b.gpu.host);
            let cases = machines.flat_map(|machine| machine.iter().map(move |case| (case, machine)));
            for (case, machine) in cases.filter(|(case, _)| self.selected.contains(&case.gpu.id)) {
                match rule.judge(case, machine)? {
                    Outcome::Judged(found) => {
                        let found = found.into_iter().filter_map(|episode| allocated::attribute(case, episode));
                        episodes.extend(found.map(|episode| identify(episode, Some(case.gpu))));
                    }
                    Outcome::TooEarly(why) => _ = too_early.insert((case.gpu.id, rule.spec().kind), why),
                }
            }
            if self.with_machine {
                episodes.extend(rule.judge_machine(&host.machine).into_iter().map(|episode| identify(episode, None)));
            }
        }
        episodes.iter_mut().for_each(soften);
        Ok(Pass { host, span, episodes, too_early })
    }

    /// `known` as `pass` shows it, with what `pass` adds.
    fn settle(&self, known: Vec<Episode>, mut pass: Pass) -> Result<Vec<Episode>, ReadError> {
        let mut merged = merge(known, std::mem::take(&mut pass.episodes), self.end - FINE_REACH_MS);
        for place in merged.unconfirmed {
            let open = &mut merged.episodes[place];
            let Some(rule) = rule_of(open) else { continue };
            let concluded = match pass.host.cases.iter().find(|case| Some(case.gpu.id) == open.gpu) {
                None => ended(open, rule.conclude_machine(&pass.host.machine, open)),
                Some(case) if case.gpu.retired => ended(open, Some(case.observed_until())),
                Some(case) if open.hardware && pass.too_early.contains_key(&(case.gpu.id, open.kind)) => None,
                Some(case) => rule.conclude(case, open)?,
            };
            if let Some(concluded) = concluded {
                *open = concluded;
                soften(open);
            }
        }
        Ok(merged.episodes)
    }
}

fn rule_of(episode: &Episode) -> Option<&'static dyn Rule> {
    RULES.iter().copied().find(|rule| rule.spec().kind == episode.kind)
}

/// Gives an episode its GPU, and an id that follows from what it is, so that a log's are the same each time.
fn identify(mut episode: Episode, gpu: Option<&Gpu>) -> Episode {
    let whose = gpu.map(|gpu| gpu.info.uuid.clone().unwrap_or(gpu.id.0.to_string())).unwrap_or_default();
    let what = format!("{whose} {} {} {}", episode.kind.word(), episode.variant, episode.since.0);
    episode.id = format!("{:x}{:08x}", episode.since.0 / 1000, crc32fast::hash(what.as_bytes()));
    episode.gpu = gpu.map(|gpu| gpu.id);
    if let Some(recorded) = gpu.filter(|gpu| gpu.retired && episode.is_active()).and_then(|gpu| gpu.recorded) {
        episode.ended_at = Some(recorded.end.max(episode.since));
    }
    episode
}

/// What has ended needs no operator any more.
fn soften(episode: &mut Episode) {
    if let Some(rule) = rule_of(episode).filter(|_| !episode.is_active() && episode.action.concerns_the_node()) {
        episode.action = Action::Watch;
        episode.advice = rule.spec().afterwards.into();
    }
}
