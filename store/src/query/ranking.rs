//! The highest-ranking processes of a window, and how many there were in all.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use gpulore_model::{GpuId, Page, ProcessId, ProcessOrder, ProcessQuery, ProcessRecord, Timestamp};

use crate::codec::owner::{Member, ProcessKey};
use crate::codec::presence::Presence;
use crate::codec::time::times_in;
use crate::error::Result;
use crate::query::cover::{FoldedPeriod, cover_window};
use crate::query::processes::read_lives;
use crate::query::sieve::{Sieve, rules_out};
use crate::query::top::{Top, unfold_all};
use crate::segment::digests::{ProcessRank, process_rank};
use crate::segment::lines::{Halves, Line};
use crate::segment::reader::Segments;
use crate::segment::schema::ProcessRow;

type Ranking = Top<(ProcessRank, u32, ProcessKey), (Member, Presence)>;

pub(crate) fn ranked_processes(segments: &Segments, query: &ProcessQuery) -> Result<Page<ProcessRecord>> {
    let offer = |top: &mut Ranking, gpu: u32, line: Line| {
        if let Some(presence) = line.presence {
            top.offer((process_rank(&presence, query.order), gpu, line.member.key), (line.member, presence));
        }
        Ok(())
    };
    let mut top = Ranking::new(query.limit);
    let mut sieve = Sieve::new(&query.filter);
    let mut total = 0;
    let mut folded = Vec::new();
    for &GpuId(gpu) in &query.gpus {
        let mut cover = cover_window(segments, gpu, &times_in(query.window), Halves::Presence)?;
        if sieve.passes_all() {
            folded.append(&mut cover.folded);
        }
        let mut add = |line: Line| {
            if !sieve.passes(&line.member) {
                return Ok(());
            }
            total += 1;
            offer(&mut top, gpu, line)
        };
        cover.lines.into_iter().try_for_each(&mut add)?;
        unfold_all(segments, cover.folded, Halves::Presence, |period| rules_out(segments, period, &query.filter), add)?;
    }
    total += folded.iter().map(|period| period.bounds.count).sum::<usize>();
    let bound = |FoldedPeriod { gpu, bounds, .. }: &FoldedPeriod| {
        (if query.order == ProcessOrder::PeakMemory { bounds.largest } else { bounds.longest }, *gpu, bounds.least_key)
    };
    top.search(segments, folded, Halves::Presence, bound, offer)?;

    let mut best = Vec::from_iter(top.items);
    best.sort_by_key(|((_, gpu, _), _)| *gpu);
    let mut records = Vec::new();
    for of_one_gpu in best.chunk_by(|(a, _), (b, _)| a.1 == b.1) {
        let gpu = of_one_gpu[0].0.1;
        let lives = read_lives(segments, gpu, of_one_gpu.iter().map(|(_, present)| present))?;
        for ((place, (member, presence)), life) in of_one_gpu.iter().zip(lives) {
            records.push((*place, process_record(gpu, member.key, presence, &life)));
        }
    }
    records.sort_unstable_by_key(|(place, _)| *place);
    Ok(Page { total, items: records.into_iter().map(|(_, record)| record).collect() })
}

fn process_record(gpu: u32, key: ProcessKey, presence: &Presence, life: &ProcessRow) -> ProcessRecord {
    ProcessRecord {
        id: ProcessId(BuildHasherDefault::<DefaultHasher>::new().hash_one((gpu, key))),
        gpu: GpuId(gpu),
        process: Arc::new(life.owner.process(key)),
        first_seen: Timestamp(life.first_seen),
        last_seen: Timestamp(life.last_seen),
        peak_memory_mib: presence.peak_mib().map(f64::from),
        peak_at: presence.memory.map(|memory| Timestamp(memory.max_at)),
        mean_memory_mib: presence.memory.map(|memory| memory.sum as f64 / memory.weight as f64),
        last_memory_mib: presence.memory.map(|memory| memory.last.into()),
    }
}
