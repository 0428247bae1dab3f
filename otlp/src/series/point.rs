//! A point, and the series and attributes that it belongs to.

use std::fmt;
use std::sync::Arc;

use gpulore_model::exported::{self, Instrument, key};
use gpulore_model::text::is_inert;
use gpulore_model::{GpuInfo, Process, Timestamp};

use crate::Sources;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Text(Arc<str>),
    Number(i64),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        // Labels end up in terminals and dashboards. A line's end is escaped wherever it would matter.
        let is_unsafe = |c| !is_inert(c) && c != '\n';
        Self::Text(if text.contains(is_unsafe) { text.replace(is_unsafe, "\u{fffd}").into() } else { text.into() })
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(formatter),
            Self::Number(number) => number.fmt(formatter),
        }
    }
}

/// Whom a point is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attributes(Vec<(&'static str, Value)>);

impl Attributes {
    pub fn of_host(sources: &Sources) -> Self {
        Self::default()
            .with(key::HOST, &*sources.host_name)
            .with_some(key::SIMULATED, sources.simulated.then_some("true"))
    }

    /// A missing GPU keeps its last index, so that its `up` stays one series.
    pub fn and_gpu(self, info: &GpuInfo) -> Self {
        (self.with_some(key::GPU, info.uuid.as_deref()).with_some(key::INDEX, info.index))
            .with_some(key::PARENT, info.mig.as_ref().map(|mig| &*mig.parent_uuid))
    }

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.0.push((key, value.into()));
        self
    }

    pub fn with_some(mut self, key: &'static str, value: Option<impl Into<Value>>) -> Self {
        self.0.extend(value.map(|value| (key, value.into())));
        self
    }

    pub(super) fn with_texts<const N: usize>(self, texts: [(&'static str, &mut Option<String>); N]) -> Self {
        texts.into_iter().fold(self, |attributes, (key, text)| attributes.with_some(key, text.take()))
    }

    pub(super) fn with_labels(self, process: &Process) -> Self {
        let kind = self.with(key::PROCESS_TYPE, exported::word(process.kind));
        let identified = kind.with_some(key::INCARNATION, process.is_holder().then(|| process.incarnation.to_string()));
        process.labels().fold(identified, |attributes, (label, text)| attributes.with(label.attribute(), text))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(&'static str, Value)> {
        self.0.iter()
    }

    pub fn series(&self, instrument: Instrument) -> Arc<Series> {
        let text = |value: &Value| if let Value::Text(text) = value { text.len() } else { 8 };
        let point_bytes = 24 + self.iter().map(|(key, value)| 10 + key.len() + text(value)).sum::<usize>();
        Arc::new(Series { instrument, attributes: self.clone(), point_bytes })
    }
}

pub struct Series {
    pub instrument: Instrument,
    pub attributes: Attributes,
    /// A little more than each point takes in a request.
    pub point_bytes: usize,
}

pub struct Point {
    pub series: Arc<Series>,
    pub at: Timestamp,
    pub value: f64,
}

#[derive(Default)]
pub struct Points(pub Vec<Point>);

impl Points {
    /// An unknown value is no point.
    pub fn add(&mut self, series: &Arc<Series>, at: Timestamp, value: impl Into<Option<f64>>) {
        let value = value.into().filter(|value| value.is_finite());
        self.0.extend(value.map(|value| Point { series: series.clone(), at, value }));
    }
}
