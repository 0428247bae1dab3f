//! A span cut into a bounded number of slots: fine around one moment, where "is it still so?" is decided, and coarser
//! away from it.

use std::ops::Range;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{ReadError, Step, Steps, Timestamp, Window};

/// One series, with an entry for each slot of a [`Timeline`].
pub type Track = Vec<Option<Step>>;

const SLOTS_PER_TIER: usize = 300;
/// Slots of one length, which is one that a store keeps summaries of.
struct Tier {
    /// How far from the focus it reaches.
    reach_ms: i64,
    slot_ms: i64,
}

const TIERS: [Tier; 3] = [
    Tier { reach_ms: FINE_REACH_MS, slot_ms: MINUTE_MS },
    Tier { reach_ms: DAY_MS, slot_ms: 5 * MINUTE_MS },
    Tier { reach_ms: Timestamp::MAX.0, slot_ms: HOUR_MS },
];
/// This much on each side of the focus is cut by the minute.
pub const FINE_REACH_MS: i64 = 3 * HOUR_MS;
/// A shorter span is cut finer than by the minute.
const SHORT_SPAN_MS: i64 = 10 * MINUTE_MS;

#[derive(Debug, Default)]
pub struct Timeline {
    tiers: Vec<Steps>,
    interval_ms: i64,
    /// Oldest first.
    pub slots: Vec<Window>,
}

/// A stretch of slots in which a condition held. Slots that say nothing neither break it nor count towards its time.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub slots: Range<usize>,
    pub observed_ms: i64,
    /// Whether nothing contradicts it afterwards.
    pub open: bool,
}

impl Timeline {
    pub fn new(span: Window, focus: Timestamp, interval_ms: i64) -> Self {
        let focus = focus.ceil(MINUTE_MS).min(span.end).max(span.start);
        let mut tiers = Vec::new();
        let mut covered = Window::new(focus, focus);
        for Tier { reach_ms, slot_ms } in TIERS {
            let start = (focus - reach_ms).max(span.start).floor(HOUR_MS).max(span.start);
            let end = (focus + reach_ms).min(span.end).ceil(HOUR_MS).min(span.end);
            let slot_ms = if span.length_ms() < SHORT_SPAN_MS { 0 } else { slot_ms };
            let cut = |part: Window| {
                (part.start < part.end).then(|| Steps::round(part, SLOTS_PER_TIER, slot_ms.max(interval_ms)))
            };
            tiers.splice(..0, cut(Window::new(start, covered.start)));
            tiers.extend(cut(Window::new(covered.end, end)));
            covered = Window::new(start, end);
        }
        Self::of(tiers, interval_ms)
    }

    fn of(tiers: Vec<Steps>, interval_ms: i64) -> Self {
        let slots = tiers.iter().flat_map(|&tier| (0..tier.count()).map(move |index| tier.span(index))).collect();
        Self { tiers, interval_ms, slots }
    }

    /// The same with its last minutes cut finer, for states of the hardware, whose change must show in seconds.
    pub fn with_fine_end(&self) -> Self {
        const FINE_END_MS: i64 = 3 * MINUTE_MS;
        let mut tiers = self.tiers.clone();
        if let Some(last) = tiers.pop_if(|last| last.step_ms == MINUTE_MS) {
            let Window { start, end } = last.window;
            let cut = (end - FINE_END_MS).floor(MINUTE_MS).max(start);
            tiers.extend((start < cut).then(|| Steps { window: Window::new(start, cut), ..last }));
            tiers.push(Steps::round(Window::new(cut, end), SLOTS_PER_TIER, self.interval_ms));
        }
        Self::of(tiers, self.interval_ms)
    }

    pub fn length_ms(&self) -> i64 {
        self.tiers.iter().map(|tier| tier.window.length_ms()).sum()
    }

    /// Joins the runs that are less than `apart_ms` apart, for a condition that comes and goes.
    pub fn join(&self, runs: Vec<Run>, apart_ms: i64) -> Vec<Run> {
        let mut joined: Vec<Run> = Vec::new();
        for run in runs {
            let start = self.span(&run.slots).start;
            match joined.last_mut().filter(|last| start - self.span(&last.slots).end < apart_ms) {
                Some(last) => {
                    last.slots.end = run.slots.end;
                    last.observed_ms += run.observed_ms;
                    last.open = run.open;
                }
                None => joined.push(run),
            }
        }
        joined
    }

    /// Joins what `read` gives for each tier into `count` tracks.
    pub fn read(
        &self,
        count: usize,
        read: impl Fn(Steps) -> Result<Vec<Track>, ReadError>,
    ) -> Result<Vec<Track>, ReadError> {
        let mut tracks = vec![Track::new(); count];
        for &tier in self.tiers.iter().filter(|_| count > 0) {
            tracks.iter_mut().zip(read(tier)?).for_each(|(track, part)| track.extend(part));
        }
        tracks.iter_mut().for_each(|track| track.resize(self.slots.len(), None));
        Ok(tracks)
    }

    pub fn all(&self) -> Range<usize> {
        0..self.slots.len()
    }

    /// The slots that overlap `window`.
    pub fn within(&self, window: Window) -> Range<usize> {
        let first = self.slots.partition_point(|slot| slot.end <= window.start);
        first..self.slots.partition_point(|slot| slot.start < window.end).max(first)
    }

    /// From the start of the first of `slots`, which are not empty, to the end of the last.
    pub fn span(&self, slots: &Range<usize>) -> Window {
        Window::new(self.slots[slots.start].start, self.slots[slots.end - 1].end)
    }
}

/// The runs among `slots`. `judge` says whether the condition holds in a slot and how long was observed there.
pub fn runs(slots: Range<usize>, judge: impl Fn(usize) -> Option<(bool, i64)>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for slot in slots {
        match (judge(slot), runs.last_mut().filter(|run| run.open)) {
            (Some((true, observed_ms)), Some(run)) => {
                run.slots.end = slot + 1;
                run.observed_ms += observed_ms;
            }
            (Some((true, observed_ms)), None) => runs.push(Run { slots: slot..slot + 1, observed_ms, open: true }),
            (Some((false, _)), Some(run)) => run.open = false,
            _ => {}
        }
    }
    runs
}

/// The mean of `steps`, weighted by time.
pub fn mean(steps: impl IntoIterator<Item = Step>) -> Option<f64> {
    let add = |(sum, ms), step: Step| (sum + step.mean * step.covered_ms as f64, ms + step.covered_ms);
    let (sum, ms) = steps.into_iter().fold((0.0, 0), add);
    (ms > 0).then(|| sum / ms as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_tile_any_window_and_are_bounded_in_number() {
        let end = Timestamp(1_772_323_200_000 + 1_234_567);
        for length_ms in [1, 4000, HOUR_MS, 5 * HOUR_MS, DAY_MS, 7 * DAY_MS, 4000 * DAY_MS] {
            for interval_ms in [7, 1000, 7 * MINUTE_MS, HOUR_MS] {
                let window = Window::new(end - length_ms, end);
                for focus in [end, end - length_ms / 3] {
                    let timeline = Timeline::new(window, focus, interval_ms);
                    for timeline in [timeline.with_fine_end(), timeline] {
                        assert_eq!(timeline.span(&timeline.all()), window);
                        assert!(timeline.slots.windows(2).all(|pair| pair[0].end == pair[1].start));
                        assert!(timeline.slots.len() <= (2 * TIERS.len() + 1) * (SLOTS_PER_TIER + 1));
                    }
                }
            }
        }
    }

    #[test]
    fn a_slot_that_says_nothing_neither_breaks_a_run_nor_counts() {
        let said = [Some(true), None, Some(true), Some(false), Some(true), None];
        let found = runs(0..said.len(), |slot| said[slot].map(|holds| (holds, 10)));
        assert_eq!(
            found,
            [Run { slots: 0..3, observed_ms: 20, open: false }, Run { slots: 4..5, observed_ms: 10, open: true }]
        );
    }
}
