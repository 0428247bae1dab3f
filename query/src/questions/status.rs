//! `status`: the state of the recorder itself, of each of its sources, and the catalogue of metrics.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use gpulore_model::{Extent, Metric, MetricKind, PresentQuery, SourceHealth, SubjectKind, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::number::Number;
use crate::question::Question;
use crate::render::{Cell, Csv, Exact, Table, Text, pairs};
use crate::rows::{Rows, Wording};
use crate::{Error, Recording};

pub(crate) struct Status;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    pub version: String,
    /// Whether samples are being stored now.
    pub collecting: bool,
    /// Whether the answers come from a backend that many machines export to.
    pub fleet: bool,
    pub interval_seconds: Option<Number>,
    pub oldest_sample_at: Option<Timestamp>,
    pub newest_sample_at: Option<Timestamp>,
    pub store_bytes: Option<u64>,
    /// Implausible values that were dropped since the collector started.
    pub rejected_samples: Option<Number>,
    /// Other running totals, such as `missed_ticks` and `export_lag_seconds`.
    #[serde(flatten)]
    pub figures: BTreeMap<String, Number>,
    pub sources: Rows<SourceHealth>,
    pub metrics: Vec<MetricRow>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MetricRow {
    pub name: String,
    pub unit: String,
    pub description: String,
    /// It is the machine's own, not a GPU's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub of_host: bool,
    /// It only grows, so its rate is what matters.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_counter: bool,
}

impl Question for Status {
    const TOOL: &str = "get_collector_status";
    const SHORT: &str = "status";
    const TITLE: &str = "What is being recorded, since when, and what is not?";
    const DESCRIPTION: &str = "The recorder itself: whether it collects, how far back history goes, each source's \
        health, and what each metric means. Pick this when an answer is empty or incomplete. For the GPUs' health \
        use diagnose_gpus.";
    const EXAMPLES: &[(&str, &str)] = &[("", "Is it recording, and since when?")];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.sources.items));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, _: Arguments) -> Result<Answer, Error> {
        let recorder = &context.recorder;
        // Gives a collector that has only just started the time for its first reading.
        if recorder.recording.interval_ms().is_some() {
            context.snapshot_if_recording(&PresentQuery::ALL);
        }
        // This is the question that explains a broken store, so it must outlive one.
        let extent = context.querier().and_then(|querier| querier.extent()).unwrap_or_else(|error| {
            context.incomplete(format!("History cannot be read: {error}."));
            Extent::default()
        });
        let (interval_ms, note) = match recorder.recording {
            Recording::Service { interval_ms } => (Some(interval_ms), None),
            Recording::Session { interval_ms } => (Some(interval_ms), Some(crate::period::SESSION_NOTE)),
            Recording::Off => (None, Some("Nothing is being recorded; run `gpulore serve` to start.")),
            Recording::Fleet => (None, Some("This process records nothing: it reads what the nodes export.")),
        };
        note.into_iter().for_each(|note| context.note(note));
        let not_ready = recorder.not_ready();
        not_ready.iter().for_each(|why| context.incomplete(format!("Not ready: {}.", why.trim_end_matches('.'))));

        let mut figures = BTreeMap::new();
        for (name, value) in recorder.health.iter().flat_map(|part| part.figures()) {
            figures.entry(name.to_owned()).or_insert(Number(0.0)).0 += value;
        }
        let describe = |metric: &Metric| {
            let info = metric.info();
            MetricRow {
                name: info.name.into(),
                unit: info.unit.into(),
                description: info.description.into(),
                of_host: info.subject == SubjectKind::Host,
                is_counter: info.kind == MetricKind::Counter,
            }
        };
        Ok(Answer {
            version: env!("CARGO_PKG_VERSION").into(),
            collecting: interval_ms.is_some() && not_ready.is_none(),
            fleet: context.capabilities.of_other_machines,
            interval_seconds: interval_ms.map(Number::seconds),
            oldest_sample_at: extent.oldest_sample_at,
            newest_sample_at: extent.newest_sample_at,
            store_bytes: extent.bytes,
            rejected_samples: figures.remove("rejected_samples"),
            figures,
            sources: Rows::all(
                recorder.sources(),
                Wording { field: "sources", kept: "failing", remedy: "ask over HTTP for all" },
            ),
            metrics: Metric::ALL.iter().map(describe).collect(),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let facts = [
            ("version", answer.version.cell()),
            ("collecting", answer.collecting.cell()),
            ("fleet", answer.fleet.cell()),
            ("interval_seconds", answer.interval_seconds.map(Exact).cell()),
            ("oldest_sample_at", answer.oldest_sample_at.cell()),
            ("newest_sample_at", answer.newest_sample_at.cell()),
            ("store_bytes", answer.store_bytes.map(|bytes| ByteSize(bytes).to_string()).cell()),
            ("rejected_samples", answer.rejected_samples.map(Exact).cell()),
        ];
        let figures = answer.figures.iter().map(|(name, &figure)| {
            let is_size = name.ends_with("_bytes");
            (name.as_str(), if is_size { ByteSize(figure.0 as u64).to_string() } else { Exact(figure).cell() })
        });
        let sources = Table::of(&answer.sources.items)
            .left("SOURCE", |source| &source.name)
            .left("OK", |source| source.ok)
            .prose("DETAIL", |source| [&source.detail]);
        Text::default().paragraph(pairs(facts.into_iter().chain(figures))).paragraph(sources.or(""))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.sources.shrink(context, share, |source| f64::from(!source.ok))
    }
}
