//! Turns what the schedulers say at each moment into stretches of time. It reads no clock and records nothing.

use std::collections::BTreeMap;

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{Allocation, AllocationWatch, Allocations, JobKey, Record, Timestamp};

/// A stretch goes on through a silence of this length, as while a kubelet restarts, if it is still there afterwards.
const LONGEST_SILENCE_MS: i64 = MINUTE_MS;
/// After a longer rest than this, one that has gone ends where it was last seen.
const LONGEST_REST_MS: i64 = 5 * SECOND_MS;

#[derive(Default)]
pub(super) struct Stretches {
    open: BTreeMap<JobKey, Allocation>,
    watch: Option<AllocationWatch>,
}

impl Stretches {
    /// `found` hold `now`, and are all that the `watched` GPUs have. Returns the present, and what is to be recorded.
    pub(super) fn advance(
        &mut self,
        now: Timestamp,
        found: Vec<Allocation>,
        watched: Vec<String>,
    ) -> (Allocations, Vec<Record>) {
        let goes_on = |until: Timestamp| (0..=LONGEST_SILENCE_MS).contains(&(now - until));
        self.open.retain(|_, open| goes_on(open.until));
        let mut before = std::mem::take(&mut self.open);
        let mut present = Allocations::default();
        for mut allocation in found {
            let is_same =
                |open: &Allocation| (&open.gpus, &open.mig_uuids) == (&allocation.gpus, &allocation.mig_uuids);
            if before.get(&allocation.job).is_some_and(is_same)
                && let Some(open) = before.remove(&allocation.job)
            {
                allocation.since = open.since;
                allocation.user = allocation.user.or(open.user);
            }
            self.open.insert(allocation.job.clone(), allocation.clone());
            present.items.push(allocation);
        }
        let mut records = Vec::new();
        for (job, mut gone) in before {
            if self.open.contains_key(&job) || gone.gpus.iter().all(|gpu| watched.contains(gpu)) {
                gone.has_ended = true;
                if now - gone.until <= LONGEST_REST_MS {
                    gone.until = now;
                }
                records.push(Record::Allocation(gone));
            } else {
                self.open.insert(job, gone);
            }
        }
        if !watched.is_empty() {
            let continued = self.watch.take().filter(|watch| watch.gpus == watched && goes_on(watch.until));
            let watch = AllocationWatch::new(watched, continued.map_or(now, |watch| watch.since), now);
            present.watches.push(self.watch.insert(watch).clone());
        }
        records.extend(present.items.iter().cloned().map(Record::Allocation));
        records.extend(present.watches.iter().cloned().map(Record::AllocationWatch));
        (present, records)
    }
}

#[cfg(test)]
mod tests {
    use gpulore_model::JobKind;

    use super::*;

    /// What is recorded when job 7 has `gpus` at `second`, as `since..until`, with `!` for an end that was seen.
    fn at(stretches: &mut Stretches, second: i64, gpus: &str, watched: &str) -> String {
        let now = Timestamp(second * SECOND_MS);
        let list = |text: &str| text.chars().map(String::from).collect::<Vec<_>>();
        let found = (!gpus.is_empty()).then(|| Allocation::new(JobKey::new(JobKind::Slurm, "7", ""), list(gpus), now));
        let show = |record: &Record| match record {
            Record::Allocation(it) => {
                format!(
                    "{} {}..{}{}",
                    it.gpus.concat(),
                    it.since.0 / 1000,
                    it.until.0 / 1000,
                    if it.has_ended { "!" } else { "" }
                )
            }
            Record::AllocationWatch(it) => format!("watch {}..{}", it.since.0 / 1000, it.until.0 / 1000),
            other => panic!("{other:?}"),
        };
        stretches.advance(now, Vec::from_iter(found), list(watched)).1.iter().map(show).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_stretch_outlasts_a_short_silence_and_ends_only_on_evidence() {
        let stretches = &mut Stretches::default();
        assert_eq!(at(stretches, 100, "a", "ab"), "a 100..100, watch 100..100");
        assert_eq!(at(stretches, 102, "", ""), "");
        assert_eq!(at(stretches, 130, "a", "ab"), "a 100..130, watch 100..130");
        assert_eq!(at(stretches, 132, "ab", "ab"), "a 100..132!, ab 132..132, watch 100..132");
        assert_eq!(at(stretches, 134, "", "a"), "watch 134..134");
        assert_eq!(at(stretches, 150, "", "ab"), "ab 132..132!, watch 150..150");
    }

    #[test]
    fn a_long_silence_or_a_step_of_the_clock_begins_another() {
        let stretches = &mut Stretches::default();
        at(stretches, 100, "a", "a");
        assert_eq!(at(stretches, 200, "a", "a"), "a 200..200, watch 200..200");
        assert_eq!(at(stretches, 50, "a", "a"), "a 50..50, watch 50..50");
    }
}
