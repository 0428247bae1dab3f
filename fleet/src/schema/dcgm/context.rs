//! What the reads of one question share: the requests, the dialect, the inventory, the cache, and the choice of a
//! [`Method`] for each GPU.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};

use gpulore_model::dcgm::key;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, format_duration_ms};
use gpulore_model::{GpuId, Hints, Metric, ReadError, Subject, Timestamp, Window};

use super::dialect::{BY_GPU, Dialect, is_among};
use super::inventory::{Batch, EXPECTED_FOR_MS, GRID_BYTES, Inventory, host_asked, scopes_of};
use super::stretches::Search;
use super::terms::{Method, Terms, plausible};
use crate::cache::{Cache, Column, Naming};
use crate::schema::why_empty;
use crate::settings::{FleetSchema, FleetSettings};
use crate::transport::{Api, Fold, Labels, Matchers, NAME, pieces, subquery};

/// Repeated series are looked for in parts of this many scrapes.
const SCRAPES_PER_PART: i64 = 20;
/// In a larger fleet, the start of history is found from one GPU of each host.
const FEW_GPUS: usize = 256;

/// A fold of a metric over the `length_ms` up to a time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Figure {
    pub metric: Metric,
    pub method: Method,
    pub fold: Fold,
    pub length_ms: i64,
}

/// Which of some GPUs cannot be read raw in a window, and so perhaps not in a part of it.
struct Probe {
    /// `None` for repeated series, else the metric that has sentinels.
    metric: Option<Metric>,
    window: Window,
    asked: HashSet<GpuId>,
    flagged: HashSet<GpuId>,
}

pub struct Context<'a> {
    pub api: Api<'a>,
    pub dialect: Dialect,
    pub inventory: Inventory,
    /// How far back history is looked for.
    pub memory: Window,
    oldest: OnceCell<Timestamp>,
    cache: Cache<Figure>,
    probes: RefCell<Vec<Probe>>,
}

impl<'a> Context<'a> {
    pub fn open(api: Api<'a>, settings: &FleetSettings, hints: &Hints) -> Result<Self, ReadError> {
        let mut memory = api.memory(hints);
        // A question about a job looks back for a year, of which a backend seldom keeps much.
        while let Some(oldest) = pieces(memory).next().filter(|oldest| oldest.end < memory.end)
            && !is_among(&api.label_values(NAME, &[], oldest)?)
        {
            memory.start = oldest.end;
        }
        let since = hints.since.unwrap_or(api.now).min(api.now - EXPECTED_FOR_MS).max(memory.start);
        let read = |reach| -> Result<_, ReadError> {
            let dialect = Dialect::read(&api, &scopes_of(host_asked(hints)), reach)?;
            let inventory = Inventory::read(&api, &dialect, hints, reach, settings.stale_after_ms)?;
            Ok((dialect, inventory))
        };
        let (mut dialect, mut inventory) = read(Window::new(since, api.now))?;
        // An answer can then say when there last was anything.
        if inventory.devices.is_empty() && since > memory.start {
            (dialect, inventory) = read(memory)?;
        }
        if inventory.devices.is_empty() {
            api.incomplete(why_empty(&api, FleetSchema::Dcgm, memory));
        }
        let (oldest, cache, probes) = Default::default();
        Ok(Self { api, dialect, inventory, memory, oldest, cache, probes })
    }

    pub fn interval_ms(&self) -> i64 {
        self.inventory.pace.scrape_ms
    }

    pub fn terms(&self, window: Window) -> Terms<'_> {
        Terms::new(&self.dialect, self.interval_ms(), window)
    }

    pub fn note_resolution(&self) {
        self.api.note(format!(
            "This rests on dcgm-exporter's readings, {} apart: what happened between two is not seen.",
            format_duration_ms(self.inventory.pace.reading_ms)
        ));
    }

    /// The fleet's first point. Short looks a day apart find a time that has points, and only what lies before that
    /// is read.
    pub fn oldest(&self) -> Result<Timestamp, ReadError> {
        if let Some(&oldest) = self.oldest.get() {
            return Ok(oldest);
        }
        let devices = &self.inventory.devices;
        let Some((witness, any)) = self.dialect.witness().zip(devices.first()) else { return Ok(self.api.now) };
        let scopes: Vec<_> = if devices.len() <= FEW_GPUS {
            let all: Vec<_> = devices.iter().map(|device| device.card).collect();
            self.inventory.raw_batches(&all).into_iter().map(|batch| batch.matchers).collect()
        } else {
            vec![Matchers::default().equal_if(key::INDEX, any.gpu.info.index)]
        };
        let some = witness.and(&scopes.first().cloned().unwrap_or_default());
        let mut end = self.api.now;
        for piece in pieces(self.memory) {
            let offsets = (1..=piece.length_ms() / DAY_MS).rev().map(|days| days * DAY_MS);
            let offsets: Vec<i64> = offsets.chain([12, 6, 1].map(|hours| hours * HOUR_MS)).collect();
            let look = |&offset_ms: &i64| format!("count({})", Fold::Count.of(&some.range(5 * MINUTE_MS, offset_ms)));
            let answers = self.api.instant(&offsets.iter().map(look).collect::<Vec<_>>(), piece.end)?;
            if let Some(place) = answers.iter().position(|rows| !rows.is_empty()) {
                end = piece.end - offsets[place];
                break;
            }
        }
        // Every result is one series, so any number of GPUs needs few parts.
        let search =
            Search { selectors: &[witness], scopes: &scopes, gpus: 2000, by: &[], interval_ms: self.interval_ms() };
        let found = search.within(&self.api, Window::new(self.memory.start.min(end - 1), end))?;
        let firsts = found.iter().map(|stretch| stretch.first).chain(devices.iter().filter_map(|it| it.first_seen));
        let oldest = firsts.chain(devices.iter().map(|device| device.last_seen)).fold(end, Timestamp::min);
        Ok(*self.oldest.get_or_init(|| oldest))
    }

    pub fn columns(&self, wanted: &[(Figure, &[Subject])], stamps: Window) -> Result<Vec<Column>, ReadError> {
        self.cache.columns(&self.api, self, wanted, stamps)
    }

    pub fn batches(&self, gpus: &[GpuId], method: Method) -> Vec<Batch> {
        if method == Method::Raw { self.inventory.raw_batches(gpus) } else { self.inventory.batches(gpus, GRID_BYTES) }
    }

    /// `gpus` by the quickest method that gives all of `metrics` rightly in `stamps`.
    pub fn by_method(
        &self,
        metrics: &[Metric],
        gpus: &[GpuId],
        stamps: Window,
    ) -> Result<BTreeMap<Method, Vec<GpuId>>, ReadError> {
        let is_instance = |gpu: &GpuId| self.inventory.device(*gpu).is_some_and(|device| device.gpu.is_mig());
        let (instances, mut raw): (Vec<GpuId>, Vec<GpuId>) = gpus.iter().copied().partition(is_instance);
        let mut merged = Vec::new();
        for metric in [None].into_iter().chain(metrics.iter().copied().map(Some)) {
            let flagged = self.flagged(metric, &raw, stamps)?;
            merged.extend(raw.extract_if(.., |gpu| flagged.contains(gpu)));
        }
        let all = [(Method::Raw, raw), (Method::Merged, merged), (Method::Instances, instances)];
        Ok(all.into_iter().filter(|(_, gpus)| !gpus.is_empty()).collect())
    }

    fn flagged(&self, metric: Option<Metric>, gpus: &[GpuId], stamps: Window) -> Result<HashSet<GpuId>, ReadError> {
        let covers = |probe: &&Probe| {
            probe.metric == metric
                && probe.window.union(stamps) == probe.window
                && gpus.iter().all(|gpu| probe.asked.contains(gpu))
        };
        if let Some(probe) = self.probes.borrow().iter().find(covers) {
            return Ok(probe.flagged.clone());
        }
        let flagged = match metric {
            None => self.with_repeats(gpus, stamps)?,
            Some(metric) => self.with_sentinels(metric, gpus, stamps)?,
        };
        let asked = gpus.iter().copied().collect();
        self.probes.borrow_mut().push(Probe { metric, window: stamps, asked, flagged: flagged.clone() });
        Ok(flagged)
    }

    /// Those in MIG mode, and those with more points in some part of the window than one series would have.
    fn with_repeats(&self, gpus: &[GpuId], stamps: Window) -> Result<HashSet<GpuId>, ReadError> {
        let Some(witness) = self.dialect.witness() else { return Ok(HashSet::new()) };
        let scrapes = (stamps.length_ms() / self.interval_ms()).clamp(2, SCRAPES_PER_PART);
        let part_ms = scrapes * self.interval_ms();
        let end = stamps.end.ceil(part_ms);
        // The part before shows those that repeat all along, where the only other one is not over yet.
        let length_ms = end - stamps.start.floor(part_ms) + part_ms;
        let mut terms = Vec::new();
        for batch in self.inventory.raw_batches(gpus) {
            let series = witness.and(&batch.matchers);
            let points = series.folded(Fold::Count, part_ms, BY_GPU);
            terms.push(format!("{} > {}", subquery(Fold::Max, &points, length_ms, part_ms, 0), scrapes + 1));
            terms.push(series.and(&Matchers::default().present(key::MIG_ID)).folded(Fold::Count, length_ms, BY_GPU));
        }
        let rows = self.api.instant(&terms, end)?;
        Ok(rows.iter().flatten().filter_map(|row| self.inventory.card(&row.labels)).collect())
    }

    fn with_sentinels(&self, metric: Metric, gpus: &[GpuId], stamps: Window) -> Result<HashSet<GpuId>, ReadError> {
        let subjects: Vec<_> = gpus.iter().copied().map(Subject::Gpu).collect();
        let highest = Figure { metric, method: Method::Raw, fold: Fold::Max, length_ms: stamps.length_ms() };
        let highest = self.columns(&[(highest, &subjects)], stamps)?.pop().unwrap_or_default();
        let (least, most) = plausible(metric);
        let is_junk = |subject: &&Subject| highest.value(subject).is_some_and(|max| !(least..=most).contains(&max));
        Ok(subjects.iter().filter(is_junk).filter_map(Subject::gpu).collect())
    }
}

impl Naming for Context<'_> {
    type Figure = Figure;

    fn terms(&self, figure: &Figure, subjects: &[Subject], stamps: Window) -> Vec<String> {
        let &Figure { metric, method, fold, length_ms } = figure;
        let gpus: Vec<_> = subjects.iter().filter_map(Subject::gpu).collect();
        let term =
            |batch: Batch| Context::terms(self, stamps).folded((metric, method, fold), &batch.matchers, length_ms, 0);
        self.batches(&gpus, method).into_iter().filter_map(term).collect()
    }

    fn subject(&self, labels: &Labels) -> Option<Subject> {
        self.inventory.find(labels).map(Subject::Gpu)
    }
}
