//! Which moment is shown, and which stretch of time the charts span around it.

use gpulore_model::time::{HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{Steps, Timestamp, Window};

/// The time that one column of a chart stands for, at each zoom.
const STEPS_MS: [i64; 14] = [
    SECOND_MS,
    2 * SECOND_MS,
    5 * SECOND_MS,
    15 * SECOND_MS,
    30 * SECOND_MS,
    MINUTE_MS,
    2 * MINUTE_MS,
    5 * MINUTE_MS,
    10 * MINUTE_MS,
    30 * MINUTE_MS,
    HOUR_MS,
    3 * HOUR_MS,
    12 * HOUR_MS,
    24 * HOUR_MS,
];
const FIRST_ZOOM: usize = 2;

pub(crate) struct Timeline {
    pub now: Timestamp,
    /// The moment and the end of the charts, unless both follow the present.
    past: Option<(Timestamp, Timestamp)>,
    zoom: usize,
    columns: i64,
}

impl Timeline {
    pub fn new(now: Timestamp, columns: u16, window_ms: Option<i64>) -> Self {
        let mut timeline = Self { now, past: None, zoom: FIRST_ZOOM, columns: columns.max(1).into() };
        if let Some(window_ms) = window_ms {
            timeline.span(window_ms);
        }
        timeline
    }

    /// Shows all of `window`, at its last moment.
    pub fn show(&mut self, window: Window) {
        self.span(window.length_ms());
        let last = (window.end - 1).min(self.now - 1);
        self.past = Some((last, (last + 1).ceil(self.step_ms())));
    }

    /// Takes the finest zoom at which the charts span this long.
    fn span(&mut self, length_ms: i64) {
        self.zoom = STEPS_MS.partition_point(|step_ms| step_ms * self.columns < length_ms).min(STEPS_MS.len() - 1);
    }

    /// `None` while it follows the present.
    pub fn at(&self) -> Option<Timestamp> {
        self.past.map(|(at, _)| at)
    }

    pub fn step_ms(&self) -> i64 {
        STEPS_MS[self.zoom]
    }

    /// One for each column.
    pub fn steps(&self) -> Steps {
        let end = self.past.map_or(self.latest_end(), |(_, end)| end);
        Steps { window: Window::new(end - self.length_ms(), end), step_ms: self.step_ms() }
    }

    /// The charts stay where they are while they hold `at`. A time that has not come yet is the present.
    pub fn go_to(&mut self, at: Timestamp) {
        let at = at.max(Timestamp::EPOCH);
        let window = self.steps().window;
        self.past = (at < self.now).then_some((at, window.end));
        if !window.contains(at) {
            self.centre();
        }
    }

    pub fn follow(&mut self) {
        self.past = None;
    }

    /// By `count` times `step_ms`, to a multiple of that.
    pub fn move_by(&mut self, count: i64, step_ms: i64) {
        let from = self.at().unwrap_or(self.now);
        self.go_to(if count < 0 { from.ceil(step_ms) } else { from.floor(step_ms) } + count * step_ms);
    }

    pub fn turn_page(&mut self, direction: i64) {
        self.move_by(direction * (self.columns / 2).max(1), self.step_ms());
    }

    /// Outwards for a positive `levels`.
    pub fn zoom_by(&mut self, levels: isize) {
        self.zoom = self.zoom.saturating_add_signed(levels).min(STEPS_MS.len() - 1);
        self.centre();
    }

    pub fn resize(&mut self, columns: u16) {
        self.columns = columns.max(1).into();
        self.centre();
    }

    fn centre(&mut self) {
        let end = |at: Timestamp| (at + 1 + self.length_ms() / 2).ceil(self.step_ms());
        let end = |at: Timestamp| end(at).min(at.floor(self.step_ms()) + self.length_ms()).min(self.latest_end());
        self.past = self.at().map(|at| (at, end(at)));
    }

    fn length_ms(&self) -> i64 {
        self.columns * self.step_ms()
    }

    fn latest_end(&self) -> Timestamp {
        (self.now + 1).ceil(self.step_ms())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp(1_772_323_201_234);

    #[test]
    fn the_moment_stays_in_the_charts_through_every_move_and_zoom() {
        for columns in [0, 1, 2, 73, 500] {
            let mut timeline = Timeline::new(NOW, columns, None);
            for round in 0..400 {
                match round % 4 {
                    0 => timeline.turn_page(-1),
                    1 => timeline.move_by(-1, SECOND_MS),
                    2 => timeline.zoom_by(if round < 200 { 1 } else { -1 }),
                    _ => timeline.move_by(-3, timeline.step_ms()),
                }
                let (at, steps) = (timeline.at().unwrap(), timeline.steps());
                assert!(steps.window.contains(at) && steps.count() == usize::from(columns.max(1)), "{at} {steps:?}");
            }
        }
    }

    #[test]
    fn moving_past_the_present_follows_it_again() {
        let mut timeline = Timeline::new(NOW, 70, None);
        timeline.move_by(-1, 5000);
        assert_eq!(timeline.at(), Some(NOW - 1234));
        timeline.move_by(1, 5000);
        assert_eq!(timeline.at(), None);
    }
}
