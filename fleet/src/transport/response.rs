//! What the Prometheus HTTP API answers.

use std::fmt;
use std::str::FromStr;

use gpulore_model::Timestamp;
use gpulore_model::text::bounded;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};

#[derive(Deserialize)]
pub struct Response<T> {
    pub data: Option<T>,
    pub error: Option<String>,
    pub warnings: Option<Vec<String>>,
    /// A VictoriaMetrics cluster lacks one of its nodes.
    #[serde(default, rename = "isPartial")]
    pub is_partial: bool,
}

#[derive(Deserialize)]
pub struct Results {
    pub result: Vec<Row>,
}

/// One series of a vector or a matrix.
#[derive(Deserialize)]
pub struct Row {
    #[serde(rename = "metric")]
    pub labels: Labels,
    value: Option<Sample>,
    #[serde(default)]
    values: Vec<Sample>,
}

impl Row {
    pub fn value(&self) -> Option<f64> {
        self.value.as_ref()?.1.0
    }

    /// A value that is a time.
    pub fn time(&self) -> Option<Timestamp> {
        self.value().map(time_of)
    }

    /// A value that `timestamp` gave.
    pub fn stamp(&self) -> Option<Timestamp> {
        self.value().map(|seconds| time_of(seconds * 1000.0))
    }

    /// A matrix's points, or a vector's one.
    pub fn points(&self) -> impl Iterator<Item = (Timestamp, f64)> {
        let samples = self.values.iter().chain(&self.value);
        samples.filter_map(|Sample(seconds, value)| Some((time_of(seconds * 1000.0), value.0?)))
    }
}

pub fn time_of(unix_ms: f64) -> Timestamp {
    Timestamp(unix_ms.round() as i64).clamp(Timestamp::EPOCH, Timestamp::MAX)
}

#[derive(Deserialize)]
struct Sample(f64, Number);

/// Sent as text. NaN and the infinities are no value.
struct Number(Option<f64>);

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Text::deserialize(deserializer)?.0.parse().ok().filter(|number: &f64| number.is_finite())))
    }
}

/// Names and values in turn, in one allocation: an answer may have a hundred thousand rows.
#[derive(Default)]
pub struct Labels {
    text: String,
    ends: Vec<[usize; 2]>,
}

impl Labels {
    /// The label that an attribute became.
    pub fn get(&self, attribute: &str) -> Option<&str> {
        let mut start = 0;
        self.ends.iter().find_map(|&[name_end, end]| {
            let name = &self.text[std::mem::replace(&mut start, end)..name_end];
            let same = |(has, wanted)| has == if wanted == b'.' { b'_' } else { wanted };
            (name.len() == attribute.len() && name.bytes().zip(attribute.bytes()).all(same))
                .then(|| &self.text[name_end..end])
        })
    }

    pub fn text(&self, attribute: &str) -> Option<String> {
        self.get(attribute).map(bounded)
    }

    pub fn parsed<T: FromStr>(&self, attribute: &str) -> Option<T> {
        self.get(attribute)?.parse().ok()
    }

    pub fn word<T: serde::de::DeserializeOwned>(&self, attribute: &str) -> Option<T> {
        gpulore_model::exported::from_word(self.get(attribute)?)
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self { text: String::with_capacity(96), ends: Vec::new() })
    }
}

impl<'de> Visitor<'de> for Labels {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("labels")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), Text(value))) = map.next_entry()? {
            self.text.extend([&*name, &*value]);
            self.ends.push([self.text.len() - value.len(), self.text.len()]);
        }
        Ok(self)
    }
}

/// Copied only if it holds an escape.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);
