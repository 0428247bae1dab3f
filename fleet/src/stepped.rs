//! Series in steps. The backend folds the points of each step, in one range query whose times are multiples of its step.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use gpulore_model::{FlagTimes, ReadError, Steps, Window};

use crate::transport::{Api, Labels};

/// The bits that a plausible mask can have.
pub const FLAG_BITS: usize = 16;

/// The steps that have points, by their index, each with the value of each of `N` terms.
pub type Filled<const N: usize> = BTreeMap<usize, [Option<f64>; N]>;

/// For the place of each source and each subject that `subject_of` finds, its steps.
/// `terms_of` gives a source's terms for a step of some length.
pub fn read<S, K: Eq + Hash, const N: usize>(
    api: &Api,
    sources: &[S],
    steps: Steps,
    terms_of: impl Fn(&S, i64) -> [String; N],
    subject_of: impl Fn(&Labels) -> Option<K>,
) -> Result<HashMap<(usize, K), Filled<N>>, ReadError> {
    let mut found: HashMap<_, Filled<N>> = HashMap::new();
    let terms = |length_ms| sources.iter().flat_map(|source| terms_of(source, length_ms)).collect();
    visit(api, steps, terms, |term, labels, points| {
        let Some(subject) = subject_of(&labels) else { return };
        let series = found.entry((term / N, subject)).or_default();
        for (index, value) in points {
            series.entry(index).or_insert([None; N])[term % N] = Some(value);
        }
    })?;
    Ok(found)
}

/// Shows `see` each row of `terms`: the place of its term, its labels, and its values by the index of their step.
pub fn visit(
    api: &Api,
    steps: Steps,
    terms: impl Fn(i64) -> Vec<String>,
    mut see: impl FnMut(usize, Labels, Vec<(usize, f64)>),
) -> Result<(), ReadError> {
    let Some(past) = steps.window.intersect(Window::new(steps.window.start, api.now)) else { return Ok(()) };
    // A step that the window cuts is read by itself, so that nothing from outside gets in.
    let whole = Window::new(past.start.ceil(steps.step_ms).min(past.end), past.end.floor(steps.step_ms));
    let parts = [Window::new(past.start, whole.start), whole, Window::new(whole.end.max(whole.start), past.end)];
    for part in parts.into_iter().filter(|part| part.length_ms() > 0) {
        let length_ms = steps.step_ms.min(part.length_ms());
        let terms = terms(length_ms);
        let count = part.length_ms() / length_ms;
        let answers = if count == 1 {
            api.instant(&terms, part.end)?
        } else {
            api.range(&terms, part.start + length_ms, length_ms, count)?
        };
        for (term, rows) in answers.into_iter().enumerate() {
            for row in rows {
                let points = row.points().filter(|&(at, _)| part.contains(at - 1));
                let points = points.map(|(at, value)| (steps.index_of(at - 1), value)).collect();
                see(term, row.labels, points);
            }
        }
    }
    Ok(())
}

/// From how many points had each bit set, and last how many there were.
pub fn flag_times(points: &[Option<f64>; FLAG_BITS + 1], point_ms: i64) -> FlagTimes {
    let ms = |term: usize| points[term].unwrap_or(0.0) as i64 * point_ms;
    let set_ms = (0..FLAG_BITS).map(|bit| (1 << bit, ms(bit))).filter(|&(_, ms)| ms > 0).collect();
    FlagTimes { known_ms: ms(FLAG_BITS), set_ms }
}
