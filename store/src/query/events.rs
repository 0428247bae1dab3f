//! Recorded events, and those that are derived from the processes' lives.

use std::cmp::Reverse;

use gpulore_model::{Episode, Event, EventKind, EventQuery, GpuId, Page, Severity, Timestamp, Window};

use crate::codec::presence::Presence;
use crate::codec::time::{ALL_TIMES, Times, hour_of, hours_in, times_in, times_of};
use crate::error::Result;
use crate::file::rows::Table;
use crate::query::pieces::{Piece, split_into_pieces};
use crate::query::processes::{collect_all, read_lives};
use crate::query::snapshot::Snapshot;
use crate::query::totals::ProcessTotals;
use crate::segment::events::{EventRow, LOOK_BACK_MS, time_key};
use crate::segment::findings::FindingRow;
use crate::segment::reader::{Reuse, Segments, process_counts};

/// Counts all matches, and holds little more than the newest `limit`.
struct Newest {
    limit: usize,
    page: Page<(Option<GpuId>, Event)>,
}

impl Newest {
    fn add(&mut self, gpu: Option<u32>, event: Event) {
        self.page.total += 1;
        self.page.items.push((gpu.map(GpuId), event));
        if self.page.items.len() > self.limit.saturating_mul(2).max(1000) {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.page.items.sort_by_key(|(gpu, event)| (Reverse(event.at), *gpu, event.kind, event.pid));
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

pub(crate) fn read_events(snapshot: &Snapshot, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>> {
    let (times, mut newest) = (times_in(query.window), Newest { limit: query.limit, page: Page::default() });
    if times.is_empty() {
        return Ok(newest.page);
    }
    let has_own_gpu = query.gpus.iter().any(|gpu| snapshot.head.inventory.is_local(gpu.0));
    // With no GPU known at all, what happened to the machine is all that there is to ask about.
    let is_about_this_machine = has_own_gpu || query.gpus.is_empty() && !snapshot.head.inventory.has_local();
    let mut consider = |row: EventRow, reach: i64| {
        let gpu = row.gpu;
        let is_selected = gpu.map_or(is_about_this_machine, |gpu| query.gpus.contains(&GpuId(gpu)));
        if is_selected && row.at < times.end && reach > times.start {
            row.event()
                .into_iter()
                .filter(|own| query.wants(own.kind, own.severity))
                .for_each(|own| newest.add(gpu, own));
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
    let wanted = [EventKind::ProcessStarted, EventKind::ProcessExited].map(|kind| query.wants(kind, Severity::Info));
    for gpu in query.gpus.iter().filter(|_| wanted.contains(&true)) {
        add_process_events(&snapshot.segments, &mut newest, gpu.0, &times, wanted)?;
    }
    newest.cut();
    Ok(newest.page)
}

fn add_process_events(
    segments: &Segments,
    newest: &mut Newest,
    gpu: u32,
    times: &Times,
    [starts, exits]: [bool; 2],
) -> Result<()> {
    // The window's first list may show that a process has gone whose last sample lies long before it.
    let from = list_before(segments, gpu, times.start)?.unwrap_or(times.start);
    let mut totals = ProcessTotals::new(Presence::extend);
    collect_all(segments, &mut totals, gpu, &(from..times.end))?;
    let present: Vec<_> = totals.entries.iter().map(|entry| (totals.member(entry), entry.value)).collect();
    for ((member, presence), life) in present.iter().zip(read_lives(segments, gpu, present.iter())?) {
        let gone_at =
            if exits && life.last_seen == presence.last_at { list_after(segments, gpu, life.last_seen)? } else { None };
        let moments = [
            (starts.then_some(life.first_seen), EventKind::ProcessStarted, "A process was first seen on the GPU."),
            (gone_at, EventKind::ProcessExited, "A process had left the GPU."),
        ];
        for (at, kind, message) in moments {
            if let Some(at) = at.filter(|at| times.contains(at)) {
                let event = Event::new(Timestamp(at), kind, Severity::Info, message);
                let process_name = life.owner.process(member.key).name;
                newest.add(Some(gpu), Event { pid: Some(member.key.0), process_name, ..event });
            }
        }
    }
    Ok(())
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
