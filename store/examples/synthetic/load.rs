//! Utilization, memory, power and temperature of an H100, second by second.
//!
//! An hour is spliced from pieces of 2 to 15 minutes, each of one kind of work with levels and noise of its own. The
//! figures follow public nvidia-smi logs. Power has two decimals and half a watt of noise, and utilization flickers by one.

use std::f64::consts::TAU;

#[derive(Clone, Copy, Default)]
enum Work {
    /// Steps of a few seconds, each with a dip in power while gradients are exchanged.
    Training,
    /// A server that always has requests, and whose power wanders with their number.
    Serving,
    /// A server that waits between requests.
    Bursts,
    #[default]
    Idle,
}

#[derive(Default)]
struct Piece {
    work: Work,
    seconds_left: u32,
    percent: f64,
    watts: f64,
    /// The standard deviation of power from one second to the next.
    unrest_watts: f64,
    step_seconds: f64,
    mib: i64,
}

pub struct Load {
    random: fastrand::Rng,
    piece: Piece,
    is_waiting: bool,
    drift_watts: f64,
    watts: f64,
    celsius: f64,
    cached_mib: i64,
}

impl Load {
    pub fn new(gpu: u32, hour: i64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(hour as u64 * 64 + u64::from(gpu)),
            piece: Piece::default(),
            is_waiting: false,
            drift_watts: 0.0,
            watts: 400.0,
            celsius: 50.0,
            cached_mib: 0,
        }
    }

    fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * self.random.f64()
    }

    /// Close to normal, with a standard deviation of 1.
    fn noise(&mut self) -> f64 {
        (self.random.u64(..).to_le_bytes().map(f64::from).iter().sum::<f64>() - 1020.0) / 209.0
    }

    fn next_piece(&mut self) -> Piece {
        let (work, percent, watts, unrest_watts) = match self.random.u8(..20) {
            0..6 => (Work::Training, 100.0, self.between(480.0, 680.0), self.between(2.0, 15.0)),
            6..12 => (Work::Serving, self.between(84.0, 97.0), self.between(330.0, 520.0), self.between(1.0, 8.0)),
            12..15 => (Work::Bursts, self.between(80.0, 95.0), self.between(280.0, 420.0), self.between(1.0, 6.0)),
            _ => (Work::Idle, 0.0, self.between(68.0, 72.0), 0.03),
        };
        Piece {
            work,
            seconds_left: self.random.u32(120..=900),
            percent,
            watts,
            unrest_watts,
            step_seconds: self.between(1.3, 14.0),
            mib: if matches!(work, Work::Idle) { 517 } else { self.random.i64(30_000..78_000) },
        }
    }

    /// Utilization, and the power that it calls for.
    fn demand(&mut self) -> (f64, f64) {
        let Piece { work, seconds_left, percent, watts, unrest_watts, step_seconds, .. } = self.piece;
        // Now and then a long prompt or a slow batch moves it by far more than usual.
        let jolt = if self.random.u8(..25) == 0 { 4.0 } else { 1.0 };
        self.drift_watts = 0.85 * self.drift_watts + jolt * unrest_watts * self.noise();
        let watts = watts + self.drift_watts;
        match work {
            Work::Training if self.random.u8(..14) == 0 => {
                let share = self.between(0.0, 1.0);
                (percent * share, watts * (0.55 + 0.45 * share))
            }
            Work::Training => {
                let dip = (f64::from(seconds_left) / step_seconds * TAU).sin().max(0.0).powi(2);
                (percent - 3.0 * dip, watts * (1.0 - 0.12 * dip))
            }
            Work::Serving => (percent + jolt * self.noise(), watts),
            Work::Bursts => {
                self.is_waiting ^= self.random.f64() < 1.0 / (2.0 + step_seconds);
                if self.is_waiting { (0.0, 120.0) } else { (percent + jolt * self.noise(), watts) }
            }
            Work::Idle => (percent, watts),
        }
    }

    /// The next second's percent, MiB, milliwatts and degrees.
    pub fn next(&mut self) -> [i64; 4] {
        if self.piece.seconds_left == 0 {
            self.piece = self.next_piece();
            self.cached_mib = 0;
        }
        self.piece.seconds_left -= 1;
        let (percent, watts) = self.demand();
        // The driver averages power over a second, and a change may come at any moment of that.
        self.watts += (watts.min(700.0) - self.watts) * self.between(0.5, 1.0);
        self.celsius += (26.0 + self.watts / 15.0 - self.celsius) * 0.15;
        if !matches!(self.piece.work, Work::Idle) && self.random.u8(..40) == 0 {
            self.cached_mib = self.random.i64(0..=100) * 2;
        }
        let percent = (percent.round() as i64 + self.random.i64(-1..=1)).clamp(0, 100);
        let milliwatts = ((self.watts + 0.5 * self.noise()) * 100.0) as i64 * 10;
        let celsius = self.celsius + self.watts / 1200.0 * self.noise();
        [percent, self.piece.mib + self.cached_mib, milliwatts, celsius as i64]
    }
}
