// The jobs of the window, to search and to sort.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { MINUTE, counted, memory, percent, ranges, rounded, seconds, time } from "../format.js";
import {
  choice,
  empty,
  failure,
  jobLink,
  noMatch,
  notes,
  paged,
  rowsUpToPage,
  search,
  searchHint,
  table,
} from "../parts.js";
import { matching, userFilters } from "../search.js";
import { jobView, outcomeFlag, outcomeText } from "./job.js";

const JOBS_A_PAGE = 25;
const SEARCHED = 100;
const SORTS = [
  ["", "Latest"],
  ["gpu_hours", "GPU-hours"],
  ["unused", "Unused time"],
];

/** @param {Job} job */
const programOf = (job) => job.name ?? (job.gpu_hours === 0 ? "no process" : "");

/** @param {Arguments} scope @param {number} [freshMs] @returns {import("../search.js").List<Job>} */
const jobsOf = (scope, freshMs) => ({
  async read(filter) {
    const { answer, ...failed } = await ask("jobs", { ...scope, ...filter }, freshMs);
    return answer ? { answer: { ...answer, rows: answer.jobs } } : failed;
  },
  keyOf: (job) => job.job_id,
  fieldsOf: (job) => ({
    program: [programOf(job), job.user ?? "owner unknown", outcomeText(job), ...(job.hosts ?? [job.host])],
    user: [job.user],
    gpu: [...job.gpu_indices, ...ranges(job.gpu_indices)],
    job: [job.job_id],
    // A job's id begins with its kind.
    [job.job_id.split(":")[0]]: [job.job_id.replace(/^\w+:/, ""), job.job_id.replace(/^\w+:|@\w+$/g, "")],
  }),
  filtersFor: ({ field, text }) =>
    field === "gpu"
      ? [{ index: text.split("-")[0] }]
      : [...(field === "user" ? [] : [{ name: text }]), ...(!field || field === "user" ? userFilters(text) : [])],
});

/** @param {Context} context @param {Job} job */
function row({ manyHosts }, job) {
  const hosts = job.hosts?.length ? counted(job.hosts.length, "host") : job.host;
  const gpus = job.hosts?.length ? counted(job.gpu_indices.length, "GPU") : `GPU ${ranges(job.gpu_indices).join(", ")}`;
  return [
    [
      h("div", {}, jobLink(job.job_id, job.started_at) ?? job.job_id),
      h("span.owner", {}, job.user ?? "owner unknown", h("span.quiet", {}, ` ${programOf(job)}`)),
    ],
    outcomeFlag(job),
    [manyHosts && `${hosts ?? ""} `, job.gpu_indices.length ? gpus : "no GPU"],
    [h("div", {}, seconds(job.duration_seconds)), h("div.quiet", {}, `from ${time(job.started_at)}`)],
    rounded(job.gpu_hours),
    rounded(job.unused_gpu_hours),
    percent(job.mean_utilization_percent),
    memory(job.peak_memory_mib),
  ];
}

/** @param {Context} context */
export async function jobsView(context) {
  const { state, which, when } = context;
  if (state.job) return jobView(context, state.job);
  const limit = state.search ? SEARCHED : rowsUpToPage(state, JOBS_A_PAGE);
  const inWindow = jobsOf({ ...which, ...when, sort: state.sort, limit });
  const outcome = await (state.search ? matching(inWindow, state.search) : inWindow.read({}));
  const ever = jobsOf({ ...which, window: "all", limit }, MINUTE);
  const elsewhere = state.search && outcome.answer?.count === 0 ? await matching(ever, state.search) : null;
  return () => {
    const { answer } = outcome;
    if (!answer) return failure(outcome, "Jobs");
    const { rows, pager } = paged(state, answer.rows, JOBS_A_PAGE, answer.count);
    const toolbar = h(
      "div.toolbar",
      {},
      h("h2", {}, counted(answer.count, "job")),
      search("Job, program, user or outcome", state.search),
      choice("Sort by", "sort", SORTS, state.sort ?? ""),
    );
    const list = table(
      ["Job", "Outcome", "Where", ">Ran for", ">GPU-hours", ">Unused", ">Utilization", ">Peak memory"],
      rows.map((job) => row(context, job)),
    );
    const lives = elsewhere?.answer?.rows.map((job) => ({ start: job.started_at, end: job.ended_at }));
    const none = state.search ? noMatch("No job matches", lives ?? []) : empty("No job ran in this window");
    return [
      h("section.card.list.jobs", {}, toolbar, rows.length ? list : none, pager),
      notes(outcome),
      searchHint(answer.isPartial),
    ];
  };
}
