//! `gpus`: each GPU or MIG instance with its status, utilization and memory.

use std::collections::BTreeSet;

use gpulore_model::{Gpu, GpuStatus, Metric, ProcessSample, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::moment::{At, Moment, Sampled};
use crate::number::whole;
use crate::question::Question;
use crate::render::{Csv, Model, Text, joined};
use crate::rows::{GpuName, Rows, Wording};
use crate::select::physical;

const SHOWN: [Metric; 10] = [
    Metric::GpuUtilization,
    Metric::MemoryUsed,
    Metric::MemoryTotal,
    Metric::MemoryReserved,
    Metric::PowerDraw,
    Metric::Temperature,
    Metric::PowerLimit,
    Metric::FanSpeed,
    Metric::SmClock,
    Metric::SmActive,
];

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
    pub memory_free_mib: Option<i64>,
    pub power_draw_watts: Option<i64>,
    pub power_limit_watts: Option<i64>,
    pub temperature_celsius: Option<i64>,
    pub fan_speed_percent: Option<i64>,
    pub sm_clock_mhz: Option<i64>,
    pub sm_active_percent: Option<i64>,
    /// Whose compute processes are on it. Null where the list is not known.
    pub users: Option<Vec<String>>,
    /// The ids of the jobs that a scheduler has given it to. Null without a source of allocations.
    pub allocated_to: Option<Vec<String>>,
}

impl Question for Gpus {
    const TOOL: &str = "list_gpus";
    const SHORT: &str = "gpus";
    const TITLE: &str = "Which GPUs are there, and how busy?";
    const DESCRIPTION: &str = "Each GPU or MIG instance with its status, utilization, memory, power and users, now \
        or at a past moment. Start here for indices and UUIDs. To place a job use find_free_gpus; for all readings \
        of one GPU, get_gpu_metrics.";
    const EXAMPLES: &[(&str, &str)] = &[("", "All of them, now"), ("-i 0,1 --at 3am", "Two of them last night")];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.devices.items));

    type Arguments = At;
    type Answer = Answer;

    fn answer(context: &Context, at: At) -> Result<Answer, Error> {
        let moment = Moment::observe_processes(context, &at, &SHOWN)?;
        at.which.note_narrowing(context, &moment.gpus, &moment.known);
        let gpus = moment.devices();
        let parents: Vec<&Gpu> = gpus.iter().map(|gpu| physical(gpu, &moment.known)).collect();
        let lists = moment.processes(context, &parents)?;
        let mut allocated = moment.allocated_to(context, &gpus)?.into_iter();
        let device = |((&gpu, &parent), list): ((&&Gpu, &&Gpu), Result<Vec<ProcessSample>, _>)| {
            let state = moment.state(gpu);
            let users = |list: Vec<ProcessSample>| {
                let own = list.iter().filter(|row| !gpu.is_mig() || row.process.mig_uuid == gpu.info.uuid);
                let holders = own.filter(|row| row.process.is_holder());
                let users = holders.map(|row| row.process.user.clone().unwrap_or("unknown".into()));
                users.collect::<BTreeSet<_>>().into_iter().collect()
            };
            Device {
                gpu: gpu.into(),
                status: state.status,
                last_seen: state.last_seen,
                gpu_utilization_percent: state.whole(Metric::GpuUtilization),
                memory_used_mib: state.whole(Metric::MemoryUsed),
                memory_total_mib: state.whole(Metric::MemoryTotal),
                memory_free_mib: state.memory_free_mib().map(whole),
                power_draw_watts: moment.state(parent).whole(Metric::PowerDraw),
                temperature_celsius: moment.state(parent).whole(Metric::Temperature),
                power_limit_watts: moment.state(parent).whole(Metric::PowerLimit),
                fan_speed_percent: moment.state(parent).whole(Metric::FanSpeed),
                sm_clock_mhz: moment.state(parent).whole(Metric::SmClock),
                sm_active_percent: state.whole(Metric::SmActive),
                users: list.ok().map(users),
                allocated_to: allocated.next().flatten(),
            }
        };
        let devices: Vec<Device> = gpus.iter().zip(&parents).zip(lists).map(device).collect();
        Ok(Answer {
            sampled: moment.sampled(),
            count: devices.len(),
            ok_count: devices.iter().filter(|device| device.status == GpuStatus::Ok).count(),
            devices: Rows::all(devices, Wording::gpus("unobserved and the busiest")),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = GpuName::table(&answer.devices.items, |device| &device.gpu)
            .left("NAME", |device| Model(&device.gpu))
            .left("STATUS", |device| device.status)
            .right("UTIL %", |device| device.gpu_utilization_percent)
            .right("USED MiB", |device| device.memory_used_mib)
            .right("TOTAL MiB", |device| device.memory_total_mib)
            .right("W", |device| device.power_draw_watts)
            .if_known()
            .right("°C", |device| device.temperature_celsius)
            .if_known()
            .left("USERS", |device| joined(device.users.iter().flatten().map(|user| Some(user.as_str())), ","))
            .if_known()
            .left("ALLOCATED TO", |device| {
                joined(device.allocated_to.iter().flatten().map(|id| Some(id.as_str())), ",")
            })
            .if_known()
            .left("LAST SEEN", |device| device.last_seen.filter(|_| device.status != GpuStatus::Ok))
            .if_known()
            .ids("UUID", |device| &device.gpu.uuid)
            .spare(&["UUID", "NAME", "°C", "W", "ALLOCATED TO", "LAST SEEN"]);
        answer.sampled.text().paragraph(table.or("No GPUs."))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.devices.shrink(context, share, |device| match device.status {
            GpuStatus::Ok => device.gpu_utilization_percent.unwrap_or(0) as f64,
            _ => f64::INFINITY,
        })
    }
}
