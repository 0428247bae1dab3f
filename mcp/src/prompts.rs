//! The prompts: each leads an agent through one common task, with the tools that are offered.

use gpulore_model::text::quoted;
use gpulore_query::{Arguments, Tools};
use rmcp::model::{GetPromptResult, Prompt, PromptArgument, PromptMessage, Role};
use serde_json::Value;

struct Guide {
    name: &'static str,
    title: &'static str,
    task: &'static str,
    /// Names and descriptions. None is required, since some clients cannot ask for one.
    arguments: &'static [(&'static str, &'static str)],
    /// A tool, and what to do with it. Without the first one's tool, the prompt is not offered.
    steps: &'static [(&'static str, &'static str)],
    report: &'static str,
}

const JOB: (&str, &str) = ("job", "A job id, a run's label, a Slurm id, a pod or a PID. Default: the last job");
const HOST: (&str, &str) = ("host", "One machine of a fleet");
const CAUTION: &str = "Give figures with their units and times. Where an answer has `complete: false`, say what was not \
    observed, and draw no conclusion from it. Say so if the data is simulated.";

const GUIDES: [Guide; 3] = [
    Guide {
        name: "post_mortem",
        title: "Why did a job die?",
        task: "Find out why a GPU job died, hung or slowed down.",
        arguments: &[JOB, ("at", "About when it happened, such as 03:12, if the job is not known"), HOST],
        steps: &[
            (
                "get_job_report",
                "with `job`. Read `outcome`, `ended_at`, `findings`, and each GPU's peak memory and `shared_with`. \
                 If only a time is given, first find the job that ended then.",
            ),
            ("list_jobs", "with `start` and `end` around that time, only if the job is not known or not found."),
            (
                "get_gpu_events",
                "from ten minutes before the job's end to two minutes after it, on all GPUs: the first fault is the \
                 cause, and later ones may be its effects.",
            ),
            ("get_gpu_processes", "with `at` a second or two before the end, if memory ran out: who else held it?"),
            ("get_process_history", "with `job`, if its own memory was the largest: did it grow steadily, or jump?"),
            ("diagnose_gpus", "for the job's GPUs up to now: is the cause still active, and what is its `action`?"),
        ],
        report: "Report the cause and its evidence, a short timeline, whether the job, a neighbour or the hardware was \
            at fault, and what to do before running it again. If the evidence names no cause, say that.",
    },
    Guide {
        name: "right_size_job",
        title: "What should a job ask for?",
        task: "Work out how many GPUs, how much GPU memory and how many cores a job should ask for.",
        arguments: &[JOB, ("compare_to", "Another run of it, such as one with another batch size"), HOST],
        steps: &[
            (
                "get_job_report",
                "with `job`, and `compare_to` if given. Read `bottleneck`, `time`, `cpu`, and each GPU's peak memory \
                 against its total. A job that failed or still runs may not have reached its peak.",
            ),
            ("get_process_history", "with `job`: memory that still grows needs more room than its peak so far."),
            (
                "get_gpu_stats",
                "with `job` and the metrics gpu_utilization_percent, sm_active_percent and power_draw_watts. High \
                 utilization with little activity or power means that a smaller GPU may do.",
            ),
            ("find_free_gpus", "with the `memory_mib` and `count` that you would advise, to say where it fits now."),
        ],
        report: "Advise a number of GPUs, GPU memory with a tenth to spare, cores and RAM, each beside what was measured. \
            Name any GPU that it never used, and the one change that would speed it up most. Frameworks cache memory, \
            so the peak is what the job held and may be more than it needs.",
    },
    Guide {
        name: "find_waste",
        title: "Which GPU time is wasted?",
        task: "Find the GPU time that is held or allocated and does no work, and whose it is.",
        arguments: &[
            ("window", "How far back to look. Default: 7d"),
            ("price_per_gpu_hour", "To put a cost on it, in any currency"),
            HOST,
        ],
        steps: &[
            (
                "get_gpu_usage",
                "with `window` (7d unless given), `group_by: user`, `sort: unused` and any price. Waste is \
                 `unused_gpu_hours`, the minutes without any work; `idle_gpu_hours` also counts a server at 40%.",
            ),
            ("list_jobs", "with the same window and `sort: unused`, for the jobs behind it."),
            (
                "diagnose_gpus",
                "with `active: true`, for what could be freed now: idle holders, unused allocations, hangs.",
            ),
            ("get_job_report", "for the worst three jobs: was the time lost at the start, in pauses or after the end?"),
        ],
        report: "Report the unused GPU-hours and their share of all, the largest owners and jobs with the reason for \
            each, and what could be freed right now. A service that waits for requests may be idle on purpose, so \
            suggest whom to ask rather than what to kill.",
    },
];

fn is_offered(tool: &str, tools: Tools) -> bool {
    tools.iter().any(|question| question.tool == tool)
}

fn offered(tools: Tools) -> impl Iterator<Item = &'static Guide> {
    GUIDES.iter().filter(move |guide| guide.steps.first().is_some_and(|(tool, _)| is_offered(tool, tools)))
}

pub(crate) fn list(tools: Tools) -> Vec<Prompt> {
    let argument = |&(name, description): &(&str, &str)| {
        PromptArgument::new(name).with_description(description).with_required(false)
    };
    let prompt = |guide: &Guide| {
        Prompt::new(guide.name, Some(guide.task), Some(guide.arguments.iter().map(argument).collect()))
            .with_title(guide.title)
    };
    offered(tools).map(prompt).collect()
}

pub(crate) fn get(name: &str, arguments: &Arguments, tools: Tools) -> Result<GetPromptResult, String> {
    let Some(guide) = offered(tools).find(|guide| guide.name == name) else {
        let names: Vec<_> = offered(tools).map(|guide| guide.name).collect();
        return Err(format!("{} is no prompt; there are: [{}]", quoted(name), names.join(", ")));
    };
    let mut text = format!("{} Use gpulore's tools.\n", guide.task);
    for (name, value) in arguments {
        let known: Vec<_> = guide.arguments.iter().map(|(name, _)| *name).collect();
        if !known.contains(&name.as_str()) {
            return Err(format!("{} is no argument of {}; there are: {}", quoted(name), guide.name, known.join(", ")));
        }
        let value = match value {
            Value::Null => String::new(),
            Value::String(text) => text.trim().into(),
            other => other.to_string(),
        };
        if !value.is_empty() {
            text += &format!("Given: {name} is {}.\n", quoted(&value));
        }
    }
    let steps = guide.steps.iter().filter(|(tool, _)| is_offered(tool, tools));
    text.extend(steps.zip(1..).map(|((tool, how), number)| format!("\n{number}. Call {tool} {how}")));
    text += &format!("\n\n{}\n\n{CAUTION}", guide.report);
    Ok(GetPromptResult::new(vec![PromptMessage::new_text(Role::User, text)]).with_description(guide.task))
}
