//! `summary`: totals over the physical GPUs at one moment.

use gpulore_model::{GpuStatus, Metric};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::moment::{At, Moment, Sampled};
use crate::number::{Number, whole};
use crate::question::Question;
use crate::render::{Cell, Exact, Text, UNKNOWN, pairs};

const TOTALLED: [Metric; 6] = [
    Metric::GpuUtilization,
    Metric::MemoryUtilization,
    Metric::MemoryUsed,
    Metric::MemoryTotal,
    Metric::Temperature,
    Metric::PowerDraw,
];

pub(crate) struct Summary;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub sampled: Sampled,
    /// Physical GPUs, whatever their status.
    pub device_count: usize,
    /// Those that the figures cover.
    pub ok_count: usize,
    pub avg_gpu_utilization: Option<Number>,
    /// Activity of the memory bus, not how full memory is.
    pub avg_memory_utilization: Option<Number>,
    pub total_memory_used_mib: Option<i64>,
    pub total_memory_total_mib: Option<i64>,
    pub max_temperature_celsius: Option<i64>,
    pub total_power_draw_watts: Option<i64>,
}

impl Question for Summary {
    const TOOL: &str = "gpu_summary";
    const SHORT: &str = "summary";
    const TITLE: &str = "Totals over all GPUs";
    const DESCRIPTION: &str = "Mean utilization, total memory and power, and top temperature at one moment. The \
        smallest answer to how busy a machine or fleet is; list_gpus has each GPU.";
    const EXAMPLES: &[(&str, &str)] = &[("", "How busy the machine is"), ("--at 'yesterday 22:00'", "How busy it was")];

    type Arguments = At;
    type Answer = Answer;

    fn answer(context: &Context, at: At) -> Result<Answer, Error> {
        let moment = Moment::observe(context, &at, &TOTALLED)?;
        at.which.note_narrowing(context, &moment.gpus, &moment.known);
        let states = || moment.gpus.iter().map(|gpu| moment.state(gpu));
        let ok_count = states().filter(|state| state.status == GpuStatus::Ok).count();
        let values = |metric: Metric| {
            let values: Vec<f64> = states().filter_map(|state| state.value(metric)).collect();
            if values.len() < ok_count {
                context.note(format!(
                    "{} of {ok_count} GPUs do not report {}.",
                    ok_count - values.len(),
                    metric.name()
                ));
            }
            Some(values).filter(|values| !values.is_empty())
        };
        let mean = |metric| values(metric).map(|all| Number::derived(all.iter().sum::<f64>() / all.len() as f64));
        let total = |metric| values(metric).map(|all| whole(all.iter().sum()));
        Ok(Answer {
            sampled: moment.sampled(),
            device_count: moment.gpus.len(),
            ok_count,
            avg_gpu_utilization: mean(Metric::GpuUtilization),
            avg_memory_utilization: mean(Metric::MemoryUtilization),
            total_memory_used_mib: total(Metric::MemoryUsed),
            total_memory_total_mib: total(Metric::MemoryTotal),
            max_temperature_celsius: values(Metric::Temperature).and_then(|all| all.into_iter().map(whole).max()),
            total_power_draw_watts: total(Metric::PowerDraw),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        answer.sampled.text().paragraph(pairs([
            ("GPUs", format!("{}, of which {} observed", answer.device_count, answer.ok_count)),
            ("mean utilization", with_unit(answer.avg_gpu_utilization.map(Exact), "%")),
            ("mean memory bus activity", with_unit(answer.avg_memory_utilization.map(Exact), "%")),
            ("memory used", with_unit(answer.total_memory_used_mib, " MiB")),
            ("memory total", with_unit(answer.total_memory_total_mib, " MiB")),
            ("highest temperature", with_unit(answer.max_temperature_celsius, " °C")),
            ("power", with_unit(answer.total_power_draw_watts, " W")),
        ]))
    }
}

fn with_unit(value: Option<impl Cell>, unit: &str) -> String {
    value.map_or(UNKNOWN.into(), |value| value.cell() + unit)
}
