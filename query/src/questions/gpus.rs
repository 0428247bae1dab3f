//! `gpus`: each GPU or MIG instance with its status, utilization and memory.

use gpulore_model::{Gpu, GpuStatus, Metric, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::moment::{At, Moment, Sampled};
use crate::question::Question;
use crate::render::{Csv, NO_GPUS, Text};
use crate::rows::{GpuName, Rows, Wording};

const SHOWN: [Metric; 3] = [Metric::GpuUtilization, Metric::MemoryUsed, Metric::MemoryTotal];

pub(crate) struct Gpus;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub sampled: Sampled,
    pub count: usize,
    /// How many of them have the status `ok`.
    pub ok_count: usize,
    pub devices: Rows<Device>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Device {
    #[serde(flatten)]
    pub gpu: GpuName,
    /// Only `ok` has values.
    pub status: GpuStatus,
    pub last_seen: Option<Timestamp>,
    pub gpu_utilization_percent: Option<i64>,
    pub memory_used_mib: Option<i64>,
    pub memory_total_mib: Option<i64>,
}

impl Question for Gpus {
    const TOOL: &str = "list_gpus";
    const SHORT: &str = "gpus";
    const TITLE: &str = "Which GPUs are there, and how busy?";
    const DESCRIPTION: &str = "Lists the GPUs with their status, utilization and memory, now or at a past moment. \
        Start here to learn indices and UUIDs, or to find a free GPU. A GPU in MIG mode is listed as its instances.";
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.devices.items));

    type Arguments = At;
    type Answer = Answer;

    fn answer(context: &Context, at: At) -> Result<Answer, Error> {
        let moment = Moment::observe(context, &at, &SHOWN)?;
        at.which.note_narrowing(context, &moment.gpus, &moment.known);
        let instances: Vec<&Gpu> = moment.known.iter().filter(|gpu| gpu.is_mig()).collect();
        let device = |gpu: &Gpu| {
            let state = moment.state(gpu);
            Device {
                gpu: gpu.into(),
                status: state.status,
                last_seen: state.last_seen,
                gpu_utilization_percent: state.whole(Metric::GpuUtilization),
                memory_used_mib: state.whole(Metric::MemoryUsed),
                memory_total_mib: state.whole(Metric::MemoryTotal),
            }
        };
        let mut devices = Vec::new();
        for gpu in &moment.gpus {
            let listed = devices.len();
            devices.extend(instances.iter().copied().filter(|instance| instance.is_instance_of(gpu)).map(device));
            if devices.len() == listed {
                devices.push(device(gpu));
            }
        }
        Ok(Answer {
            sampled: moment.sampled(),
            count: devices.len(),
            ok_count: devices.iter().filter(|device| device.status == GpuStatus::Ok).count(),
            devices: Rows::all(devices, Wording::gpus("unobserved and the busiest")),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = GpuName::table(&answer.devices.items, |device| &device.gpu)
            .left("NAME", |device| &device.gpu.name)
            .left("STATUS", |device| device.status)
            .right("UTIL %", |device| device.gpu_utilization_percent)
            .right("USED MiB", |device| device.memory_used_mib)
            .right("TOTAL MiB", |device| device.memory_total_mib)
            .left("LAST SEEN", |device| device.last_seen.filter(|_| device.status != GpuStatus::Ok))
            .if_known()
            .left("UUID", |device| &device.gpu.uuid);
        answer.sampled.text().paragraph(table.or(NO_GPUS))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.devices.shrink(context, share, |device| match device.status {
            GpuStatus::Ok => device.gpu_utilization_percent.unwrap_or(0) as f64,
            _ => f64::INFINITY,
        })
    }
}
