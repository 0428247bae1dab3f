//! Stepped series in answers: their size, making them coarser, and the points that a trend is fitted to.

use gpulore_model::time::format_duration_ms;
use gpulore_model::{Step, Steps, Timestamp, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::number::Number;
use crate::render::{Paragraph, Tone};

pub(crate) const MAX_POINTS: u32 = 2000;
/// A byte of figures costs a model about twice the tokens of one of words, so an agent gets fewer: some 12,000 tokens.
pub(crate) const AGENT_SERIES_BYTES: usize = 20_000;
/// The most steps in one answer, over all its series.
const MAX_STEPS_IN_ALL: usize = 100_000;
/// Below this, cutting rows keeps more than cutting steps.
const FEWEST_POINTS: usize = 8;

pub(crate) type Series = Vec<Option<Step>>;

/// The steps that an answer's series share.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Grid {
    pub first_step_at: Timestamp,
    pub step_seconds: Number,
    #[serde(skip, default = "no_steps")]
    pub(crate) steps: Steps,
}

/// Steps are needed only while an answer is made, not when it is read back.
fn no_steps() -> Steps {
    Steps { window: Window::new(Timestamp::EPOCH, Timestamp::EPOCH), step_ms: 1 }
}

impl Grid {
    /// The start of the step at `index`.
    pub fn step_at(&self, index: usize) -> Timestamp {
        self.first_step_at + self.step_ms().saturating_mul(index as i64)
    }

    fn step_ms(&self) -> i64 {
        (self.step_seconds.0 * 1000.0).round() as i64
    }

    /// How to read the bars of `rows`, which are `what`.
    pub(crate) fn legend<R>(&self, rows: &[R], what: &str) -> Paragraph {
        let step = format_duration_ms(self.step_ms());
        let legend = format!("Bars rise from 0 and show {what}, from steps of {step}; a dot is a gap.");
        Paragraph::Prose(Tone::Aside, if rows.is_empty() { String::new() } else { legend })
    }

    /// `steps`, or longer ones if `series` series of them would be too much for one answer.
    pub(crate) fn bounded(context: &Context, steps: Steps, series: usize) -> Self {
        let most_points = (MAX_STEPS_IN_ALL / series.max(1)).max(2);
        if steps.count() <= most_points {
            return Self::new(steps);
        }
        Self::coarser_than_asked(context, Steps::round(steps.window, most_points, steps.step_ms))
    }

    fn new(steps: Steps) -> Self {
        Self { first_step_at: steps.first(), step_seconds: Number::seconds(steps.step_ms), steps }
    }

    fn coarser_than_asked(context: &Context, steps: Steps) -> Self {
        let step = format_duration_ms(steps.step_ms);
        let note = format!(
            "Steps were lengthened to {step} to keep the answer small, and each still has its true maximum; \
             ask for fewer series or a shorter window to see more."
        );
        context.truncated("steps", note);
        Self::new(steps)
    }

    /// Lengthens the steps by a whole factor, to leave about `share` of them. `None` if they are already few.
    pub(crate) fn coarsen(&mut self, context: &Context, share: f64) -> Option<Merger> {
        let fine = self.steps;
        if fine.count() < 2 * FEWEST_POINTS {
            return None;
        }
        let points = ((fine.count() as f64 * share) as usize).max(FEWEST_POINTS);
        let round_ms = Steps::round(fine.window, points, 2 * fine.step_ms).step_ms;
        let coarse = Steps { window: fine.window, step_ms: Timestamp(round_ms).ceil(fine.step_ms).0 };
        *self = Self::coarser_than_asked(context, coarse);
        Some(Merger { fine, coarse })
    }
}

/// Moves series from a grid's former steps to its longer ones.
pub(crate) struct Merger {
    fine: Steps,
    coarse: Steps,
}

impl Merger {
    pub fn merge<T: Clone>(&self, series: &mut Vec<Option<T>>, combine: impl Fn(T, T) -> T) {
        let mut merged = vec![None; self.coarse.count()];
        for (index, step) in series.drain(..).enumerate() {
            let into = merged.get_mut(self.coarse.index_of(self.fine.span(index).start));
            if let Some((into, step)) = into.zip(step) {
                *into = Some(match into.take() {
                    Some(earlier) => combine(earlier, step),
                    None => step,
                });
            }
        }
        *series = merged;
    }
}

pub(crate) fn merge_steps(earlier: Step, later: Step) -> Step {
    let covered_ms = earlier.covered_ms + later.covered_ms;
    let later_share = later.covered_ms as f64 / covered_ms.max(1) as f64;
    Step {
        min: earlier.min.min(later.min),
        mean: earlier.mean + (later.mean - earlier.mean) * later_share,
        max: earlier.max.max(later.max),
        last: later.last,
        covered_ms,
    }
}

/// One number of each step.
pub(crate) fn column(series: &Series, number: impl Fn(&Step) -> Number) -> Vec<Option<Number>> {
    series.iter().map(|step| step.as_ref().map(&number)).collect()
}

/// Each filled step's mean, at its middle.
pub(crate) fn mean_points(series: &Series, steps: Steps) -> Vec<(Timestamp, f64)> {
    let middle = |span: Window| span.start + span.length_ms() / 2;
    let mut points = Vec::with_capacity(series.len());
    points.extend(
        series.iter().enumerate().filter_map(|(index, step)| Some((middle(steps.span(index)), step.as_ref()?.mean))),
    );
    points
}
