//! `processes`: who is on each GPU at one moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Gpu, Metric, Process, ProcessState, Vitals};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::jobs::JobIds;
use crate::moment::{At, Moment, Sampled};
use crate::period::note_partial_lists;
use crate::question::Question;
use crate::render::{Csv, Text};
use crate::rows::{ProcessName, Rows, Wording};
use crate::select::{named, physical};

pub(crate) struct Processes;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub sampled: Sampled,
    pub count: usize,
    pub processes: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    #[serde(flatten)]
    pub process: ProcessName,
    pub memory_used_mib: Option<u32>,
    pub sm_utilization_percent: Option<u8>,
    /// On the host. Known only now, and on the machine that it runs on; so is `rss_mib`.
    pub state: Option<ProcessState>,
    pub rss_mib: Option<u64>,
}

impl Question for Processes {
    const TOOL: &str = "get_gpu_processes";
    const SHORT: &str = "processes";
    const TITLE: &str = "Who is on the GPUs?";
    const DESCRIPTION: &str = "The processes on the GPUs at one moment, with memory, user, script and job. Give `at` \
        for who held the memory then. For a stretch of time use get_process_history.";
    const EXAMPLES: &[(&str, &str)] = &[("", "Who is there now"), ("-i 3 --at 03:12", "Who held GPU 3's memory then")];
    const ABOUT_PROCESSES: bool = true;
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.processes.items));

    type Arguments = At;
    type Answer = Answer;

    fn answer(context: &Context, at: At) -> Result<Answer, Error> {
        let moment = Moment::observe_processes(context, &at, &[Metric::ProcessListPartial])?;
        at.which.note_narrowing(context, &moment.gpus, &moment.known);
        let parents: Vec<&Gpu> = moment.gpus.iter().map(|gpu| physical(gpu, &moment.known)).collect();
        let vitals = |process: &Process| if moment.is_live() { context.vitals(process) } else { Vitals::default() };
        let ids = JobIds::since(context, &moment.known, moment.at - MINUTE_MS);
        let mut rows = Vec::new();
        let mut unread: BTreeMap<String, Vec<&Gpu>> = BTreeMap::new();
        for ((gpu, parent), list) in moment.gpus.iter().zip(&parents).zip(moment.processes(context, &parents)?) {
            match list {
                Ok(mut list) => {
                    list.retain(|sample| !gpu.is_mig() || sample.process.mig_uuid == gpu.info.uuid);
                    list.sort_by_key(|sample| (Reverse(sample.memory_mib), sample.process.pid));
                    for sample in list {
                        let mut process = ProcessName::new(parent, &sample.process);
                        // A later job may have taken its name.
                        if !moment.is_live() {
                            process.job_id = ids.of_process(parent, &sample.process)?;
                        }
                        let Vitals { state, rss_mib, .. } = vitals(&sample.process);
                        rows.push(Row {
                            process,
                            memory_used_mib: sample.memory_mib,
                            sm_utilization_percent: sample.sm_percent,
                            state,
                            rss_mib,
                        });
                    }
                }
                Err(why) if moment.state(gpu).status.is_well() => unread.entry(why).or_default().push(gpu),
                // The note on the GPU itself says why.
                Err(_) => {}
            }
        }
        for (why, gpus) in unread {
            context.incomplete(format!("There is no process list of {}: {why}.", named(&gpus, &moment.gpus)));
        }
        let is_partial = |gpu: &&Gpu| moment.state(gpu).value(Metric::ProcessListPartial) > Some(0.0);
        let partial: Vec<&Gpu> = parents.into_iter().filter(is_partial).collect();
        if !partial.is_empty() {
            note_partial_lists(context, &named(&partial, &moment.gpus));
        }
        let wording = Wording { field: "processes", kept: "largest", remedy: "give host or index to see others" };
        Ok(Answer { sampled: moment.sampled(), count: rows.len(), processes: Rows::all(rows, wording) })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = ProcessName::table(&answer.processes.items, |row| &row.process)
            .left("TYPE", |row| &row.process.r#type)
            .right("MEMORY MiB", |row| row.memory_used_mib)
            .right("SM %", |row| row.sm_utilization_percent)
            .left("STATE", |row| row.state.map(word))
            .if_known()
            .left("WORKLOAD", |row| row.process.workload())
            .if_known()
            .spare(&["TYPE", "STATE", "SM %"]);
        let when_empty = if answer.complete { "No processes." } else { "No process is known." };
        answer.sampled.text().paragraph(table.or(when_empty))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.processes.shrink(context, share, |row| row.memory_used_mib.unwrap_or(0).into())
    }
}
