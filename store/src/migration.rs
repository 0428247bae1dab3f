//! Gives digests, unused time and memory to the days that lack them, as those of earlier releases do. A recorder does so
//! in the background, the latest days first. Each commit stands alone, so it can stop anywhere and go on at the next start.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::file::slabs::Packer;
use crate::segment::digests::days_without_digest;
use crate::segment::ledgers::update_day;
use crate::shared::Shared;

/// How long one commit may keep sealing waiting.
const BATCH: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Migration {
    /// By GPU and day. `None` until the store has been searched for them.
    waiting: Option<Vec<(u32, i64)>>,
    done: usize,
}

impl Migration {
    /// Converts a few days. Returns whether more are waiting.
    pub fn step(&mut self, shared: &Shared) -> Result<bool> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            unknown => unknown.insert(days_without_digest(shared.main.read()?.rows())?),
        };
        if waiting.is_empty() {
            return Ok(false);
        }
        shared.condition.lock().migration = Some((self.done, self.done + waiting.len()));
        let count = shared.commit(&mut shared.main.writer(), |tables, meta| {
            let mut packer = Packer::new(meta.commit);
            let began = Instant::now();
            let mut count = 0;
            for &(gpu, day) in waiting.iter().rev().take_while(|_| began.elapsed() < BATCH) {
                update_day(tables, &mut packer, gpu, day)?;
                count += 1;
            }
            Ok(count)
        })?;
        waiting.truncate(waiting.len() - count);
        self.done += count;
        shared.condition.lock().migration = (!waiting.is_empty()).then_some((self.done, self.done + waiting.len()));
        Ok(!waiting.is_empty())
    }
}
