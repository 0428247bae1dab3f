//! Reads the steps that have not been exported yet, a bounded stretch at a time.

use gpulore_model::exported;
use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Deadline, GpuInfo, Hints, Querier, ReadError, Steps, Timestamp, Window};

use crate::Sources;
use crate::series::{
    Attributes, Device, EventLog, Findings, Point, Points, Presence, XidTally, add_stored_gpus, add_stored_host,
    add_stored_jobs, add_stored_processes, devices, expired_ms, first_sampled,
};

/// A stretch is the longest time for which one diagnosis stands.
const STRETCH_MS: i64 = 10 * MINUTE_MS;
/// Bounds the points that are in memory at once.
const MAX_STRETCH_STEPS: i64 = 40;

pub struct Backlog {
    sources: Sources,
    host: Attributes,
    began: Timestamp,
    watching_since: Timestamp,
    /// The steps of the stretch that was read last. The next one begins at their end.
    read: Steps,
    /// Expired samples are counted up to here.
    expired_until: Timestamp,
    events: EventLog,
    xids: XidTally,
    findings: Findings,
}

pub struct Stretch {
    /// Oldest first.
    pub points: Vec<Point>,
    /// The end of its last step.
    pub end: Timestamp,
    /// Recorded time in it, or passed over before it, whose samples have expired.
    pub expired_ms: i64,
    /// Its length, if damage was found in it.
    pub damaged_ms: i64,
}

impl Backlog {
    pub fn new(sources: Sources, began: Timestamp, cursor: Timestamp) -> Self {
        Self {
            host: Attributes::of_host(&sources),
            began,
            // The collector starts beside the export, and its first tick may miss the step that is under way.
            watching_since: sources.clock.now() + sources.step_ms,
            read: Steps { window: Window::new(cursor, cursor), step_ms: sources.step_ms.max(1) },
            expired_until: cursor,
            events: EventLog::new(cursor),
            xids: XidTally::new(cursor),
            findings: Findings::default(),
            sources,
        }
    }

    /// The time that a step of the clock passed over is not one in which GPUs were down.
    pub fn watch_from(&mut self, at: Timestamp) {
        self.watching_since = at;
    }

    /// Goes on from the step that holds `at`, and returns its start.
    pub fn restart_at(&mut self, at: Timestamp) -> Timestamp {
        let cursor = at.floor(self.read.step_ms);
        *self = Self::new(self.sources.clone(), self.began.min(cursor), cursor);
        cursor
    }

    /// The next steps that end by `until`.
    pub fn next(&mut self, until: Timestamp, refused: u64) -> Result<Option<Stretch>, ReadError> {
        let cursor = self.read.window.end;
        if until.floor(self.sources.step_ms) <= cursor {
            return Ok(None);
        }
        let live = self.sources.live.snapshot().unwrap_or_default().gpus;
        let reader = self.sources.history.querier(&Hints::new(None, Some(cursor)), &Deadline::NEVER)?;
        let caveats_before = reader.caveats();
        let mut devices = devices(&*reader, &self.host, Window::new(cursor, until))?;

        // A step shorter than the interval would be empty more often than not.
        let newest =
            devices.iter().filter(|device| !device.gpu.is_mig()).max_by_key(|it| it.gpu.recorded.map(|span| span.end));
        let step_ms = Timestamp(newest.map_or(1, |device| device.gpu.interval_ms.max(1))).ceil(self.sources.step_ms).0;
        let stretch_ms = step_ms * (STRETCH_MS / step_ms).clamp(1, MAX_STRETCH_STEPS);
        let unwatched = Window::new(cursor, self.watching_since.min(until - step_ms));
        let start = first_sampled(&*reader, &devices, unwatched, 2 * stretch_ms)?.floor(step_ms).max(cursor);
        let window = Window::new(start, (start + stretch_ms).min(until).floor(step_ms));
        if window.length_ms() == 0 {
            return Ok(None);
        }
        devices.retain(|it| !it.gpu.is_mig() || it.gpu.recorded.and_then(|span| span.intersect(window)).is_some());

        let (expired_ms, expired_until) =
            self.newly_expired_ms(&*reader, &devices, Window::new(cursor, start), step_ms)?;
        let steps = Steps { window, step_ms };
        let mut points = Points::default();
        let status_now = |info: &GpuInfo| live.iter().find(|gpu| gpu.info.uuid == info.uuid).map(|gpu| gpu.status);
        let presence = Presence { began: self.began, watching_since: self.watching_since, status_now: &status_now };
        let reported = add_stored_gpus(&mut points, &*reader, &devices, steps, &presence)?;
        add_stored_processes(&mut points, &*reader, &devices, steps)?;
        add_stored_jobs(&mut points, &*reader, &self.host, &devices, steps)?;
        add_stored_host(&mut points, &*reader, &self.sources, steps)?;
        let damaged_ms = if reader.caveats() == caveats_before { 0 } else { window.length_ms() };
        self.xids.read_until(&*reader, &devices, window.end)?;
        // The last read that can fail, since it marks events as exported.
        self.events.add_until(&mut points, &*reader, &self.host, &devices, window.end)?;
        self.findings.read(&self.sources, &*reader, &devices, window.end);
        drop(reader);

        let step_ends: Vec<Timestamp> = (0..steps.count()).map(|step| steps.span(step).end).collect();
        self.findings.push(&mut points, None, &self.host, &step_ends);
        for (device, stamps) in devices.iter().zip(&reported) {
            if !device.gpu.is_mig() {
                self.xids.add(&mut points, device, stamps, true);
            }
            self.findings.push(&mut points, Some(device.gpu.id), &device.attributes, stamps);
        }
        let lag_ms = (self.sources.clock.now() - window.end).max(0);
        points.add(&self.host.series(exported::EXPORT_LAG), window.end, lag_ms as f64 / 1000.0);
        points.add(&self.host.series(exported::EXPORT_REFUSED), window.end, refused as f64);

        points.0.sort_by_key(|point| point.at);
        self.read = steps;
        self.expired_until = expired_until;
        Ok(Some(Stretch { points: points.0, end: window.end, expired_ms, damaged_ms }))
    }

    /// The recorded time that has expired in the hours that were `passed_over`, and in the hour that follows, and
    /// up to when that counts it.
    fn newly_expired_ms(
        &self,
        reader: &dyn Querier,
        devices: &[Device],
        passed_over: Window,
        step_ms: i64,
    ) -> Result<(i64, Timestamp), ReadError> {
        // Samples expire by whole hours, and a summary cannot be cut, so each hour is counted once and whole.
        let hour = passed_over.end.floor(HOUR_MS);
        let mut total_ms = 0;
        let mut counted_until = self.expired_until;
        for (start, end) in [(passed_over.start, hour), (passed_over.start.max(hour), hour + HOUR_MS)] {
            let start = start.max(self.expired_until);
            if start < end && end <= self.sources.clock.now() {
                let found_ms = expired_ms(reader, devices, Steps { window: Window::new(start, end), step_ms })?;
                total_ms += found_ms;
                if found_ms > 0 {
                    counted_until = end;
                }
            }
        }
        Ok((total_ms, counted_until))
    }

    /// Where the cursor may go once the last stretch's points are `done`, but for those `left`.
    pub fn whole_steps_until(&self, done: &[Point], left: &[Point]) -> Option<Timestamp> {
        let whole = (left.first()?.at - 1).min(done.last()?.at).floor(self.read.step_ms);
        (whole > self.read.window.start).then_some(whole)
    }
}
