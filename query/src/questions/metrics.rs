//! `metrics`: every reading of one GPU at one moment, and why each missing one is missing.

use std::borrow::Cow;
use std::collections::BTreeMap;

use gpulore_model::{Gpu, GpuStatus, Metric, Timestamp, throttle};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::moment::{At, Moment, Sampled};
use crate::question::Question;
use crate::render::{Cell, Text, UNKNOWN, pairs};
use crate::rows::GpuName;
use crate::select::{listed, physical};

/// What a MIG instance shows of its physical GPU.
const FROM_THE_PARENT: [Metric; 4] =
    [Metric::PowerDraw, Metric::PowerLimit, Metric::Temperature, Metric::MemoryTemperature];

pub(crate) struct Metrics;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub sampled: Sampled,
    #[serde(flatten)]
    pub gpu: GpuName,
    pub status: GpuStatus,
    pub last_seen: Option<Timestamp>,
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub pci_bus_id: Option<String>,
    pub serial: Option<String>,
    #[serde(flatten)]
    pub values: EveryMetric,
    /// Why clocks are held down. Null where that is not known.
    pub throttle_reasons: Option<Vec<String>>,
    /// Why a metric is null.
    pub unavailable: BTreeMap<String, String>,
}

/// Each metric's value, rounded down. In JSON they stand beside the answer's other fields.
#[derive(Clone, Debug, Serialize)]
pub struct EveryMetric(pub BTreeMap<Metric, Option<i64>>);

impl<'de> Deserialize<'de> for EveryMetric {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Map::<String, Value>::deserialize(deserializer)?;
        Ok(Self(fields.iter().filter_map(|(name, value)| Some((Metric::from_name(name)?, value.as_i64()))).collect()))
    }
}

impl JsonSchema for EveryMetric {
    fn schema_name() -> Cow<'static, str> {
        "EveryMetric".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let names = || Metric::OF_GPUS.iter().map(|metric| metric.name());
        let properties: Map<_, _> = names().map(|name| (name.into(), json!({"type": ["integer", "null"]}))).collect();
        schemars::json_schema!({"type": "object", "properties": properties, "required": names().collect::<Vec<_>>()})
    }
}

impl Question for Metrics {
    const TOOL: &str = "get_gpu_metrics";
    const SHORT: &str = "metrics";
    const TITLE: &str = "Everything about one GPU";
    const DESCRIPTION: &str = "Every reading of one GPU at one moment: clocks, throttling, ECC, PCIe, NVLink, driver \
        version and more. Needs index or uuid. For all GPUs use list_gpus; for a stretch of time, get_gpu_stats.";
    const EXAMPLES: &[(&str, &str)] = &[("-i 0", "GPU 0, now"), ("-i 0 --at 03:12", "The same at 03:12")];

    type Arguments = At;
    type Answer = Answer;

    fn answer(context: &Context, at: At) -> Result<Answer, Error> {
        if !at.which.names_one() {
            return Err(Error::bad_argument("say which GPU, with index or uuid; list_gpus (`gpus`) shows them"));
        }
        let moment = Moment::observe(context, &at, Metric::OF_GPUS)?;
        let [gpu] = moment.gpus.as_slice() else {
            let gpus = listed(&moment.gpus.iter().collect::<Vec<&Gpu>>());
            return Err(Error::bad_argument(format!("that fits several GPUs, so give its host or uuid: {gpus}")));
        };
        let state = moment.state(gpu);
        let parent = physical(gpu, &moment.known);
        let source_of = |metric| if FROM_THE_PARENT.contains(&metric) { moment.state(parent) } else { state };
        let why_null = |metric: Metric| match &source_of(metric).reading {
            Some(reading) => reading.unavailable.get(&metric).map_or("no sample at this time", String::as_str).into(),
            None => "the GPU was not observed".into(),
        };
        let values = Metric::OF_GPUS.iter().map(|&metric| (metric, source_of(metric).whole(metric)));
        let of_either = |field: fn(&Gpu) -> &Option<String>| field(gpu).clone().or_else(|| field(parent).clone());
        let is_same_driver = !moment.driver_has_changed(context, parent)?;
        if !is_same_driver {
            context.note("The driver has changed since, so its versions are null; the driver_changed event has them.");
        }
        Ok(Answer {
            sampled: moment.sampled(),
            gpu: gpu.into(),
            status: state.status,
            last_seen: state.last_seen,
            driver_version: of_either(|gpu| &gpu.info.driver_version).filter(|_| is_same_driver),
            cuda_version: of_either(|gpu| &gpu.info.cuda_version).filter(|_| is_same_driver),
            pci_bus_id: of_either(|gpu| &gpu.info.pci_bus_id),
            serial: of_either(|gpu| &gpu.info.serial),
            values: EveryMetric(values.clone().collect()),
            throttle_reasons: moment
                .state(parent)
                .whole(Metric::ThrottleReasons)
                .map(|mask| throttle::names(mask as u64)),
            unavailable: (values.filter(|(_, value)| value.is_none()))
                .map(|(metric, _)| (metric.name().into(), why_null(metric)))
                .collect(),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let facts = [
            ("gpu", answer.gpu.short().cell()),
            ("host", answer.gpu.host.cell()),
            ("name", answer.gpu.name.cell()),
            ("uuid", answer.gpu.uuid.cell()),
            ("status", answer.status.cell()),
            ("driver_version", answer.driver_version.cell()),
            ("cuda_version", answer.cuda_version.cell()),
            ("pci_bus_id", answer.pci_bus_id.cell()),
            ("serial", answer.serial.cell()),
        ];
        let reasons = answer.throttle_reasons.as_ref().filter(|reasons| !reasons.is_empty());
        let reasons = reasons.map(|reasons| ("throttle_reasons", reasons.join(", ").cell()));
        let values = answer.values.0.iter().filter(|_| answer.status == GpuStatus::Ok).map(|(metric, value)| {
            let why_null = answer.unavailable.get(metric.name());
            (metric.name(), why_null.map_or_else(|| value.cell(), |why| format!("{UNKNOWN} ({})", why.cell())))
        });
        answer.sampled.text().paragraph(pairs(facts.into_iter().chain(reasons).chain(values)))
    }
}
