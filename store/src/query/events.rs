//! Recorded events, and those that are derived from the processes' lives.

use std::cmp::Reverse;
use std::sync::Arc;

use gpulore_model::{
    Episode, Event, EventKind, EventQuery, EventRecord, GpuId, Page, Severity, Subject, Timestamp, Window,
};

use crate::codec::owner::{Owner, ProcessKey};
use crate::codec::time::{ALL_TIMES, hour_of, hours_in, overlap, times_in, times_of};
use crate::error::{Fault, Result};
use crate::file::rows::Table;
use crate::query::cover::{Cover, FoldedPeriod, cover_window};
use crate::query::pieces::{Piece, split_into_pieces};
use crate::query::processes::{read_lives, whole_hours};
use crate::query::snapshot::Snapshot;
use crate::query::top::Top;
use crate::segment::events::{EventRow, LOOK_BACK_MS, time_key};
use crate::segment::findings::FindingRow;
use crate::segment::lines::{Halves, Line};
use crate::segment::reader::{Reuse, Segments, process_counts};
use crate::segment::schema::ProcessRow;

/// Counts all matches, and holds little more than the newest `limit`.
struct Newest {
    limit: usize,
    page: Page<EventRecord>,
}

impl Newest {
    fn add(&mut self, record: EventRecord) {
        self.page.items.push(record);
        if self.page.items.len() > self.limit.saturating_mul(2).max(1000) {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.page.items.sort_by_key(|EventRecord { subject, event, .. }| {
            (Reverse(event.at), subject.gpu(), event.kind, event.pid)
        });
        self.page.items.truncate(self.limit);
    }
}

pub(crate) fn read_episodes(snapshot: &Snapshot, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>> {
    let times = times_in(window);
    let mut rows: Vec<FindingRow> = snapshot.head.findings.values().map(|row| FindingRow::clone(row)).collect();
    for (from, to) in FindingRow::key_ranges(times.start, times.end) {
        for found in snapshot.segments.rows().scan(Table::Findings, &from, Some(&to)) {
            let row = snapshot.segments.tolerate(None, hours_in(&times), found?.decode::<FindingRow>())?;
            rows.extend(row.filter(|row| !snapshot.head.findings.contains_key(&row.id)));
        }
    }
    let is_wanted = |own: &Episode| own.touches(window) && own.gpu.is_none_or(|gpu| gpus.contains(&gpu));
    Ok(rows.into_iter().filter_map(FindingRow::episode).filter(is_wanted).collect())
}

pub(crate) fn read_events(snapshot: &Snapshot, query: &EventQuery) -> Result<Page<EventRecord>> {
    let (times, mut newest) = (times_in(query.window), Newest { limit: query.limit, page: Page::default() });
    if times.is_empty() {
        return Ok(newest.page);
    }
    let has_own_gpu = query.gpus.iter().any(|gpu| snapshot.head.inventory.is_local(gpu.0));
    // With no GPU known at all, what happened to the machine is all that there is to ask about.
    let is_about_this_machine = has_own_gpu || query.gpus.is_empty() && !snapshot.head.inventory.has_local();
    let host = Subject::Host(snapshot.head.inventory.host_name.as_str().into());
    let mut consider = |row: EventRow, reach: i64| {
        let gpu = row.gpu;
        let is_selected = gpu.map_or(is_about_this_machine, |gpu| query.gpus.contains(&GpuId(gpu)));
        if is_selected
            && row.at < times.end
            && reach > times.start
            && let Some(event) = row.event().filter(|own| query.wants(own.kind, own.severity))
        {
            newest.page.total += 1;
            newest.add(EventRecord {
                subject: gpu.map_or(host.clone(), |gpu| Subject::Gpu(GpuId(gpu))),
                event,
                process: None,
            });
        }
    };
    for (table, from) in [(Table::Events, times.start - LOOK_BACK_MS), (Table::Episodes, 0)] {
        for found in snapshot.segments.rows().scan(table, &time_key(from), Some(&time_key(times.end))) {
            let found = found?;
            if let Some(row) = snapshot.segments.tolerate(None, hours_in(&times), found.decode::<EventRow>())?
                && !snapshot.head.events.contains_key(&found.key)
            {
                let reach = row.reach();
                consider(row, reach);
            }
        }
    }
    for row in snapshot.head.events.values() {
        consider(row.clone(), if row.is_ongoing() { i64::MAX } else { row.reach() });
    }
    let kinds = [EventKind::ProcessStarted, EventKind::ProcessExited];
    let kinds: Vec<_> = kinds.into_iter().filter(|&kind| query.wants(kind, Severity::Info)).collect();
    if !kinds.is_empty() {
        let found = process_events(&snapshot.segments, query, &kinds)?;
        newest.page.total += found.total;
        found.items.into_iter().for_each(|record| newest.add(record));
    }
    newest.cut();
    Ok(newest.page)
}

/// A process's start or exit. `None` comes before every one at its time.
type Moment = (Reverse<i64>, Option<(u32, EventKind, ProcessKey)>);

fn process_events(segments: &Segments, query: &EventQuery, kinds: &[EventKind]) -> Result<Page<EventRecord>> {
    let times = times_in(query.window);
    // Offers those of a life's events that lie in the window, and returns how many they are.
    let offer = |top: &mut Top<Moment, Owner>, gpu: u32, key: ProcessKey, life: ProcessRow, is_last_seen: bool| {
        let mut count = 0;
        for &kind in kinds {
            let at = match kind {
                EventKind::ProcessStarted => Some(life.first_seen),
                _ if is_last_seen => list_after(segments, gpu, life.last_seen)?,
                _ => None,
            };
            if let Some(at) = at.filter(|at| times.contains(at)) {
                top.offer((Reverse(at), Some((gpu, kind, key))), life.owner.clone());
                count += 1;
            }
        }
        Ok::<_, Fault>(count)
    };
    let offer_contained = |top: &mut Top<Moment, Owner>, gpu: u32, Line { member, presence, .. }: Line| {
        let Some(presence) = presence else { return Ok(0) };
        let life = ProcessRow { first_seen: presence.first_at, last_seen: presence.last_at, owner: member.owner };
        offer(top, gpu, member.key, life, true)
    };
    let mut top = Top::new(query.limit);
    let mut total = 0;
    let mut inside = Vec::new();
    for &GpuId(gpu) in &query.gpus {
        // The window's first list may show that a process has gone whose last sample lies long before it.
        let from = list_before(segments, gpu, times.start)?.unwrap_or(times.start);
        // Only lives matter here, and the ledgers of whole hours have those.
        let Cover { lines, mut folded, .. } =
            cover_window(segments, gpu, &whole_hours(&(from..times.end)), Halves::Presence)?;
        let listed: Vec<_> = lines.into_iter().filter_map(|line| line.presence.map(|own| (line.member, own))).collect();
        for ((member, presence), life) in listed.iter().zip(read_lives(segments, gpu, listed.iter())?) {
            let is_last_seen = life.last_seen == presence.last_at;
            total += offer(&mut top, gpu, member.key, life, is_last_seen)?;
        }
        while let Some(period) = folded.pop() {
            if overlap(&period.period.times(), &times) == period.period.times() {
                total += period.bounds.count * kinds.len();
                inside.push(period);
                continue;
            }
            let (lines, finer) = period.unfold(segments, Halves::Presence)?;
            for line in lines {
                total += offer_contained(&mut top, gpu, line)?;
            }
            folded.extend(finer);
        }
    }
    let bound = |period: &FoldedPeriod| (Reverse(period.period.times().end - 1), None);
    top.search(segments, inside, Halves::Presence, bound, |top, gpu, line| offer_contained(top, gpu, line).map(drop))?;
    Ok(Page { total, items: top.items.into_iter().filter_map(process_event).collect() })
}

fn process_event(((Reverse(at), what), owner): (Moment, Owner)) -> Option<EventRecord> {
    let (gpu, kind, key) = what?;
    let has_started = kind == EventKind::ProcessStarted;
    let message = if has_started { "A process was first seen on the GPU." } else { "A process had left the GPU." };
    let process = Arc::new(owner.process(key));
    let event = Event::new(Timestamp(at), kind, Severity::Info, message);
    let event = Event { pid: Some(process.pid), process_name: process.name.clone(), ..event };
    Some(EventRecord { subject: Subject::Gpu(GpuId(gpu)), event, process: Some(process) })
}

/// When the last list before `at` was read, however long before.
fn list_before(segments: &Segments, gpu: u32, at: i64) -> Result<Option<i64>> {
    if let Some(near) = segments.last_before(process_counts(gpu), at)? {
        return Ok(Some(near.at));
    }
    Ok(list_span(segments, gpu, split_into_pieces(segments, process_counts(gpu), &(0..at), true)?.last())?
        .map(|(_, last)| last)
        .filter(|&last| last < at))
}

/// When the first list after the one at `at` was read, however long after.
fn list_after(segments: &Segments, gpu: u32, at: i64) -> Result<Option<i64>> {
    let series = process_counts(gpu);
    if segments.is_expired((gpu, hour_of(at)))?
        && let Some(summary) = segments.sealed_summary(series, hour_of(at))?.filter(|summary| at < summary.last.at)
    {
        // Only the interval is left to go by.
        return Ok(Some((at + summary.last.interval).min(summary.last.at)));
    }
    if let Some(near) = segments.next_at(series, at + 1)? {
        return Ok(Some(near));
    }
    let later = times_of(hour_of(at)).end..ALL_TIMES.end;
    Ok(list_span(segments, gpu, split_into_pieces(segments, series, &later, true)?.first())?.map(|(first, _)| first))
}

/// When the first and the last list of a piece were read.
fn list_span(segments: &Segments, gpu: u32, piece: Option<&Piece>) -> Result<Option<(i64, i64)>> {
    let series = process_counts(gpu);
    let summary = match piece {
        None => None,
        Some(Piece::Hour { summary, .. }) => Some(*summary),
        Some(piece @ Piece::Day { day, row }) => {
            segments.tolerate(gpu, piece.hours(), segments.day_summary(series, *day, row))?
        }
        Some(Piece::Samples { hour }) => {
            let chunk = segments.chunk(series, *hour, Reuse::Again)?;
            return Ok(chunk.times.at.first().copied().zip(chunk.times.at.last().copied()));
        }
    };
    Ok(summary.map(|summary| (summary.first_at, summary.last.at)))
}
