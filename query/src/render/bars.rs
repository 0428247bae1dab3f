//! A series as one line of bars.

use crate::number::Number;

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const MOST_BARS: usize = 72;

/// They rise from 0 to `top`.
pub(crate) struct Bars {
    values: Vec<Option<Number>>,
    top: f64,
    are_means: bool,
}

impl Bars {
    pub fn of_maxima(values: &[Option<Number>], top: f64) -> Self {
        Self { values: values.into(), top, are_means: false }
    }

    pub fn of_means(values: &[Option<Number>], top: f64) -> Self {
        Self { values: values.into(), top, are_means: true }
    }

    pub(super) fn len(&self) -> usize {
        self.values.len().min(MOST_BARS)
    }

    /// With a dot where there is no sample. In less room than there are steps, a bar stands for several.
    pub(super) fn draw(&self, room: usize) -> String {
        let count = self.len().min(room);
        let bar = |place: usize| {
            let steps = &self.values[place * self.values.len() / count..(place + 1) * self.values.len() / count];
            let known = || steps.iter().flatten().map(|number| number.0);
            let mean = |_| known().sum::<f64>() / known().count() as f64;
            let highest = known().reduce(f64::max);
            let value = if self.are_means { highest.map(mean) } else { highest };
            value
                .map_or('·', |value| LEVELS[((value / self.top.max(f64::MIN_POSITIVE) * 7.0).round() as usize).min(7)])
        };
        (0..count).map(bar).collect()
    }
}

/// Bars of maxima, for a line of text.
pub(crate) fn sparkline(values: &[Option<Number>], top: f64) -> String {
    Bars::of_maxima(values, top).draw(MOST_BARS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_shows_gaps_and_keeps_a_spike() {
        assert_eq!(sparkline(&[Some(0.0), Some(50.0), None, Some(100.0)].map(|step| step.map(Number)), 100.0), "▁▅·█");
        let spike: Vec<_> = (0..2000).map(|step| Some(Number(if step == 777 { 100.0 } else { 0.0 }))).collect();
        assert_eq!(sparkline(&spike, 100.0).matches('█').count(), 1);
    }

    #[test]
    fn a_bar_for_several_means_is_their_mean() {
        let means = [Some(0.0), Some(100.0), None, Some(100.0)].map(|step| step.map(Number));
        assert_eq!(Bars::of_means(&means, 100.0).draw(2), "▅█");
    }
}
