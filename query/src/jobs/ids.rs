//! The ids of jobs. A bare name means the job that had it last, so every earlier job of that name gets a suffix.

use std::cell::RefCell;
use std::collections::HashMap;

use gpulore_model::time::DAY_MS;
use gpulore_model::{Gpu, JobKey, JobKind, JobQuery, Process, ProcessFilter, ReadError, Timestamp, Window};

use super::catalogue::{Sighting, by_log, in_log};
use super::job::filters_for;
use crate::context::Context;
use crate::error::Error;

/// Up to this far back, all the jobs are read at once. Further back each name is looked up, since they may be many.
const AT_ONCE_MS: i64 = DAY_MS;
/// Past this many look-ups, it is quicker to read them all.
const MOST_LOOK_UPS: usize = 32;

/// Six hex digits of what tells a job from the others of its name. They are handed out, so the hash is a fixed one.
pub(super) fn suffix(key: &JobKey) -> String {
    format!("{:06x}", crc32fast::hash(key.instance.as_bytes()) >> 8)
}

/// The id that always finds this job.
pub(super) fn full_id(key: &JobKey) -> String {
    if key.instance.is_empty() { key.to_string() } else { format!("{key}@{}", suffix(key)) }
}

/// Gives jobs their ids, by finding out which job has had each name last.
pub(crate) struct JobIds<'a, 'c> {
    context: &'a Context<'c>,
    gpus: Vec<&'a Gpu>,
    /// From when the earliest of the jobs to be named was still there.
    window: Window,
    found: RefCell<Namesakes>,
}

#[derive(Default)]
struct Namesakes {
    /// The start and the instance of the latest job of each name.
    latest: HashMap<(JobKind, String), (Timestamp, String)>,
    is_whole: bool,
    /// To be read at once. An id that is not looked up then has its suffix, whether it needs it or not.
    are_too_many: bool,
    look_ups: usize,
}

impl Namesakes {
    fn add(&mut self, JobKey { kind, name, instance }: JobKey, start: Timestamp) {
        let known = self.latest.entry((kind, name)).or_insert((start, instance.clone()));
        // Of two that started together, a lookup takes the lower key.
        if start > known.0 || (start == known.0 && instance < known.1) {
            *known = (start, instance);
        }
    }
}

impl<'a, 'c> JobIds<'a, 'c> {
    /// For jobs that were there at `since` or later. Nothing is read until an id is asked for.
    pub fn since(context: &'a Context<'c>, inventory: &'a [Gpu], since: Timestamp) -> Self {
        let gpus: Vec<&Gpu> = inventory.iter().filter(|gpu| !gpu.is_mig()).collect();
        let end = gpus.iter().filter_map(|gpu| Some(gpu.recorded?.end)).fold(context.now + 1, Timestamp::max);
        Self { context, gpus, window: Window::new(since.min(end - 1), end), found: RefCell::default() }
    }

    /// Takes all the jobs since then from a caller that has read them anyway.
    pub fn knowing(self, sightings: &[Sighting]) -> Self {
        let mut found = Namesakes { is_whole: true, ..Namesakes::default() };
        sightings.iter().for_each(|sighting| found.add(sighting.key.clone(), sighting.window.start));
        Self { found: RefCell::new(found), ..self }
    }

    pub fn of_process(&self, gpu: &Gpu, process: &Process) -> Result<String, Error> {
        self.of(&in_log(process.job(), gpu.imported.then_some(&gpu.host)))
    }

    pub fn of(&self, key: &JobKey) -> Result<String, Error> {
        let name = (key.kind, key.name.clone());
        let mut found = self.found.borrow_mut();
        if key.instance.is_empty() {
            return Ok(key.to_string());
        }
        if !found.is_whole && !found.latest.contains_key(&name) {
            let is_recent = self.window.length_ms() <= AT_ONCE_MS && !self.context.capabilities.of_other_machines;
            if !found.are_too_many && (is_recent || found.look_ups >= MOST_LOOK_UPS) {
                match self.read(&mut found, ProcessFilter::default()) {
                    Err(ReadError::Refused(_)) => found.are_too_many = true,
                    read => found.is_whole = read.map(|()| true)?,
                }
            }
            if !found.is_whole && found.look_ups >= MOST_LOOK_UPS {
                return Ok(full_id(key));
            } else if !found.is_whole {
                found.look_ups += 1;
                filters_for(key.kind, &key.name).into_iter().try_for_each(|filter| self.read(&mut found, filter))?;
            }
        }
        let is_latest = found.latest.get(&name).is_none_or(|(_, instance)| *instance == key.instance);
        Ok(if is_latest { key.to_string() } else { full_id(key) })
    }

    fn read(&self, found: &mut Namesakes, filter: ProcessFilter) -> Result<(), ReadError> {
        for (log, gpus) in by_log(self.gpus.iter().copied()) {
            let query = JobQuery { gpus, window: self.window, filter: filter.clone(), limit: usize::MAX };
            for span in self.context.querier()?.jobs(&query)?.items {
                found.add(in_log(span.key, log), span.first_seen);
            }
        }
        Ok(())
    }
}
