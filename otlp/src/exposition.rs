//! `/metrics`: the latest values, under the names that Prometheus gives the pushed series.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::exported::{self, Instrument, Kind, key};
use gpulore_model::{
    Deadline, Detail, GpuStatus, Health, Hints, LiveGpu, Metric, ProcessFilter, ProcessOrder, ProcessQuery, Querier,
    ReadError, SeriesRef, Timestamp, Window,
};
use parking_lot::Mutex;

use crate::series::{
    Attributes, Device, Findings, Point, Points, ProcessStep, XidTally, add_latest_host, add_presence, add_processes,
    add_value, devices,
};
use crate::text_format::Families;
use crate::{Sources, dcgm};

/// A scrape does not wait longer for the store, and then shows live values alone.
const PATIENCE: Duration = Duration::from_secs(2);

/// The figures of [`Health`] that are shown.
const FIGURES: [(&str, Instrument); 3] = [
    (crate::exporter::LAG_FIGURE, exported::EXPORT_LAG),
    (crate::exporter::REFUSED_FIGURE, exported::EXPORT_REFUSED),
    ("rejected_samples", exported::REJECTED_SAMPLES),
];

pub struct Exposition {
    sources: Sources,
    health: Vec<Arc<dyn Health>>,
    memory: Mutex<(XidTally, Findings)>,
}

impl Exposition {
    pub fn new(sources: Sources, health: Vec<Arc<dyn Health>>) -> Self {
        let memory = Mutex::new((XidTally::new(sources.clock.now()), Findings::default()));
        Self { sources, health, memory }
    }

    /// Prometheus's text format. Live values are shown without the store, and known GPUs without the driver.
    pub fn render(&self) -> Result<String, ReadError> {
        let live = self.sources.live.snapshot().map(|snapshot| snapshot.gpus);
        let (host, now) = (Attributes::of_host(&self.sources), self.sources.clock.now());
        let step = Window::new(now - self.sources.step_ms, now + 1);
        let stored = self.stored(step);
        if let (Err(_), Err(error)) = (&live, &stored) {
            return Err(error.clone());
        }
        let live = live.unwrap_or_default();
        let mut points = Points::default();
        for gpu in &live {
            let peaks = stored.as_ref().ok().and_then(|(devices, reader)| {
                Peaks::read(&**reader, devices.iter().find(|device| device.gpu.info.uuid == gpu.info.uuid)?, step).ok()
            });
            add_live(&mut points, &host.clone().and_gpu(&gpu.info), gpu, &peaks.unwrap_or_default(), now);
        }
        if let Ok((devices, reader)) = &stored {
            self.add_known(&mut points, &**reader, devices, &live, now);
            if let Err(error) = add_latest_host(&mut points, &**reader, &self.sources, step, now) {
                tracing::debug!("the host's metrics are left out of a scrape: {error}");
            }
        }
        self.add_health(&mut points, &host, now);
        Ok(text(&points.0))
    }

    /// The same under dcgm-exporter's names. Without the driver it is an error, so that the scrape's `up` is 0.
    pub fn render_as_dcgm(&self) -> Result<String, ReadError> {
        let gpus = self.sources.live.snapshot()?.gpus;
        let now = self.sources.clock.now();
        let last_xids = self.stored(Window::new(now, now + 1)).and_then(|(devices, reader)| {
            let xids = &mut self.memory.lock().0;
            xids.read_until(&*reader, &devices, now + 1)?;
            let last = |device: Device| device.gpu.info.uuid.zip(xids.last_number(device.gpu.id));
            Ok(devices.into_iter().filter_map(last).collect())
        });
        Ok(dcgm::render(&self.sources, &gpus, last_xids.ok().as_ref()))
    }

    fn stored(&self, window: Window) -> Result<(Vec<Device>, Box<dyn Querier + '_>), ReadError> {
        let hints = Hints::new(None, Some(window.start));
        let reader = self.sources.history.querier(&hints, &Deadline::NEVER.within(PATIENCE))?;
        Ok((devices(&*reader, &Attributes::of_host(&self.sources), window)?, reader))
    }

    fn add_known(
        &self,
        points: &mut Points,
        reader: &dyn Querier,
        devices: &[Device],
        live: &[LiveGpu],
        now: Timestamp,
    ) {
        let (xids, findings) = &mut *self.memory.lock();
        let counted = xids.read_until(reader, devices, now).is_ok();
        findings.read(&self.sources, reader, devices, now);
        findings.add(points, None, &Attributes::of_host(&self.sources), now);
        for device @ Device { gpu, attributes } in devices.iter().filter(|device| !device.gpu.retired) {
            if !live.iter().any(|live| live.info.uuid == gpu.info.uuid) {
                if gpu.is_mig() {
                    continue;
                }
                add_presence(points, attributes, &gpu.info, &[(now, GpuStatus::Unobserved)]);
            }
            if counted && !gpu.is_mig() {
                xids.add(points, device, &[now], false);
            }
            findings.add(points, Some(gpu.id), attributes, now);
        }
    }

    fn add_health(&self, points: &mut Points, host: &Attributes, now: Timestamp) {
        let mut sources: BTreeMap<String, bool> = BTreeMap::new();
        for source in self.health.iter().flat_map(|part| part.sources()) {
            *sources.entry(source.name).or_insert(true) &= source.ok;
        }
        for (name, ok) in sources {
            points.add(&host.clone().with(key::SOURCE, name).series(exported::SOURCE_UP), now, f64::from(ok));
        }
        let figures: Vec<_> = self.health.iter().flat_map(|part| part.figures()).collect();
        for (name, instrument) in FIGURES {
            let parts = figures.iter().filter(|figure| figure.0 == name).map(|figure| figure.1);
            points.add(&host.series(instrument), now, parts.reduce(|sum, part| sum + part));
        }
    }
}

/// The highest samples of the last step's length.
#[derive(Default)]
struct Peaks {
    metrics: HashMap<Metric, f64>,
    process_mib: HashMap<(u32, u64), f64>,
}

impl Peaks {
    fn read(reader: &dyn Querier, device: &Device, window: Window) -> Result<Self, ReadError> {
        let gpu = device.gpu.id;
        let metrics = Metric::OF_GPUS.iter().copied().filter(|&metric| Instrument::max_of(metric).is_some());
        let series: Vec<_> = metrics.map(|metric| SeriesRef::of_gpu(gpu, metric)).collect();
        let maxima = series.iter().zip(reader.aggregates(&series, window, Detail::Peak)?);
        let (filter, order) = (ProcessFilter::default(), ProcessOrder::PeakMemory);
        let query = ProcessQuery { gpus: vec![gpu], window, filter, order, limit: usize::MAX };
        let records = if device.gpu.is_mig() { Vec::new() } else { reader.processes(&query)?.items };
        Ok(Self {
            metrics: maxima.filter_map(|(series, found)| Some((series.metric, found.max?))).collect(),
            process_mib: (records.iter())
                .filter_map(|record| Some(((record.process.pid, record.process.incarnation), record.peak_memory_mib?)))
                .collect(),
        })
    }
}

fn add_live(points: &mut Points, attributes: &Attributes, gpu: &LiveGpu, peaks: &Peaks, now: Timestamp) {
    add_presence(points, attributes, &gpu.info, &[(now, gpu.status)]);
    let Some(reading) = &gpu.reading else { return };
    let highest = |latest: f64, earlier: Option<&f64>| earlier.map_or(latest, |earlier| earlier.max(latest));
    for (&metric, &value) in &reading.values {
        add_value(points, attributes, metric, [(now, value, highest(value, peaks.metrics.get(&metric)))]);
    }
    let samples = gpu.processes.as_deref().ok().filter(|_| gpu.info.mig.is_none()).unwrap_or_default();
    let processes: Vec<_> = samples.iter().map(|sample| (&*sample.process, None)).collect();
    let steps = samples.iter().map(|sample| {
        let mean_mib = sample.memory_mib.map(f64::from);
        let earlier = peaks.process_mib.get(&(sample.process.pid, sample.process.incarnation));
        let max_mib = mean_mib.map(|latest| highest(latest, earlier));
        ProcessStep { mean_mib, max_mib, sm_percent: sample.sm_percent, ..Default::default() }
    });
    add_processes(points, attributes, &processes, [(now, steps.enumerate().collect())]);
}

fn text(points: &[Point]) -> String {
    let mut families = Families::default();
    for Point { series, value, .. } in points {
        let instrument = series.instrument;
        let labels = series.attributes.clone().with(key::SCRAPED, "true");
        let is_counter = instrument.kind == Kind::Counter;
        families.add(&instrument.prometheus_name(), is_counter, instrument.description, &labels, Some(*value));
    }
    families.to_string()
}
