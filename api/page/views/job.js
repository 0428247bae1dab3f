// One job: how it ended, what held it back, its charts and findings, and how it compares with another.

import { NO_MOMENT, link, toGpu, toView, toWindow } from "../address.js";
import { ask } from "../api.js";
import { axis, draw, gridOf } from "../chart.js";
import { spanOf } from "../context.js";
import { h } from "../dom.js";
import {
  DAY,
  MINUTE,
  SECOND,
  energy,
  forPeople,
  gpuKey,
  gpuLabel,
  memory,
  percent,
  rounded,
  seconds,
  stamp,
  time,
  words,
} from "../format.js";
import { bar, choice, failure, jobLink, notes, sentence, table, tiles, withCode } from "../parts.js";
import { around } from "../zoom.js";
import { askMarks } from "./events.js";
import { MAIN, chartHint, highest, withLimits } from "./gpus.js";
import { findingRow } from "./verdict.js";

/** @typedef {import("./gpus.js").Main} Main */

const MOST_TO_COMPARE_WITH = 50;
/** The jobs to compare with are of this long before and after. */
const COMPARABLE_MS = 7 * DAY;
const POINTS = 200;
/** In shorter steps, the host's samples would have gaps between them. */
const HOST_INTERVAL_MS = 5 * SECOND;
const MOST_GPUS_CHARTED = 16;
/** Each outcome's words, and how much it matters. @type {Record<string, [string, Severity | "ok"]>} */
const OUTCOMES = {
  running: ["running", "ok"],
  succeeded: ["succeeded", "ok"],
  failed: ["failed", "critical"],
  likely_gpu_oom: ["likely out of GPU memory", "critical"],
  host_oom_kill: ["killed for host memory", "critical"],
  xid: ["died of an XID", "critical"],
  gpu_lost: ["lost its GPU", "critical"],
  unknown: ["ended unobserved", "warning"],
};
/** @type {Record<string, string>} */
const BOTTLENECKS = {
  gpu: "The GPU was kept busy",
  cpu: "The GPU waited for the CPU",
  io: "The GPU waited for storage",
  pauses: "Pauses kept the GPU idle",
  light_load: "The work was too light for the GPU",
  slowed_gpu: "The GPU was slowed",
  shared_gpu: "The GPU was shared",
  unused: "A GPU went unused",
  unknown: "The bottleneck is not known",
};
/** @type {[keyof Report["time"], string, string][]} */
const PHASES = [
  ["startup_seconds", "Starting up", "unused"],
  ["working_seconds", "Working", "busy"],
  ["paused_seconds", "Paused", "unused"],
  ["idle_tail_seconds", "Idle at the end", "unused"],
  ["unobserved_seconds", "Not observed", "unobserved"],
];
/** @type {[Compared, string, Chart["format"]][]} */
const COMPARED = [
  ["duration_seconds", "Ran for", seconds],
  ["mean_utilization_percent", "Utilization", percent],
  ["peak_memory_mib", "Peak memory", memory],
  ["energy_kwh", "Energy", energy],
];
/** @type {Main[]} */
const OF_THE_HOST = [
  { name: "host_cpu_percent", title: "CPU", format: percent, top: 100 },
  { name: "host_memory_used_mib", title: "Memory", format: memory, top: 0, limit: "host_memory_total_mib" },
  { name: "host_cpu_pressure_percent", title: "Waiting for a core", format: percent, top: 100 },
  { name: "host_io_pressure_percent", title: "Waiting for a disk", format: percent, top: 100 },
];

/** @param {Job} job */
export function outcomeText({ outcome, exit_code: code }) {
  return (OUTCOMES[outcome]?.[0] ?? outcome) + (code ? `, status ${code}` : "");
}

/** @param {Job} job */
export const outcomeFlag = (job) => h(`span.flag.${OUTCOMES[job.outcome]?.[1] ?? "info"}`, {}, outcomeText(job));

/**
 * A name means its latest job, so `ran` may point to an earlier one.
 * @param {string} id @param {State} state
 */
async function askReport(id, { ran, host }) {
  const latest = await ask("job", { job: id });
  const at = Date.parse(ran ?? "");
  if (!latest.answer || !(at < Date.parse(latest.answer.started_at) - MINUTE)) return latest;
  const name = latest.answer.job_id.replace(/@\w+$/, "");
  const then = await ask("jobs", { host, name, start: stamp(at - MINUTE), end: stamp(at + MINUTE) }, MINUTE);
  const earlier = then.answer?.jobs.find((job) => job.job_id.startsWith(`${name}@`));
  return earlier ? ask("job", { job: earlier.job_id }) : latest;
}

/** @param {Context} context @param {string} id */
export async function jobView(context, id) {
  const { start, end, compare } = context.state;
  const report = await askReport(id, context.state);
  const job = report.answer;
  if (!job) {
    const href = link({ ...toView("jobs"), ...toWindow("all"), search: id });
    return () => failure(report, "This job", h("a.button", { href }, "Search all jobs for it"));
  }
  const scope = { job: job.job_id, start, end };
  const life = spanOf(job);
  const nearby = { start: stamp(life.start - COMPARABLE_MS), end: stamp(life.start + COMPARABLE_MS) };
  /** @param {Main[]} metrics @param {number} points */
  const history = (metrics, points) => ask("history", { ...scope, metrics: withLimits(metrics).join(), points });
  const chartedMs = (Date.parse(end ?? "") || life.end) - (Date.parse(start ?? "") || life.start);
  const [compared, ofGpus, ofHosts, events, others] = await Promise.all([
    compare ? ask("job", { job: job.job_id, compare_to: compare }) : null,
    history(MAIN, POINTS),
    history(OF_THE_HOST, Math.max(1, Math.min(POINTS, Math.floor(chartedMs / HOST_INTERVAL_MS)))),
    askMarks(context, scope),
    ask("jobs", { ...nearby, user: job.user, limit: MOST_TO_COMPARE_WITH }, MINUTE),
  ]);
  /** @type {Zoomable} */
  const shown = { ...life, follows: false, stored: { ...life, grows: false } };
  return () => [
    heading(context, job),
    tiles([
      ["Ran for", seconds(job.duration_seconds)],
      ["GPU-hours", rounded(job.gpu_hours)],
      typeof job.allocated_gpu_hours === "number" && ["Allocated GPU-hours", rounded(job.allocated_gpu_hours)],
      Boolean(job.unused_gpu_hours) && ["Unused GPU-hours", rounded(job.unused_gpu_hours)],
      ["Mean utilization", percent(job.mean_utilization_percent)],
      ["Peak memory", memory(job.peak_memory_mib)],
      ["Energy", energy(job.energy_kwh)],
    ]),
    findings(context, job),
    h(
      "section.card.gpus.tall",
      { "aria-label": "Its GPUs", hidden: job.gpus.length === 0 },
      heads(MAIN, ofGpus.answer),
      job.gpus
        .slice(0, MOST_GPUS_CHARTED)
        .map((gpu) => gpuRow({ ...context, shown }, job, gpu, ofGpus.answer, events.marksOf(gpu))),
      job.gpus.length > MOST_GPUS_CHARTED && h("p.more", {}, `The first ${MOST_GPUS_CHARTED} of its GPUs`),
    ),
    hostCard({ ...context, shown }, ofHosts.answer),
    chartHint("The charts are of whole GPUs, and the bold figures are the job's own. "),
    h("div.job-halves", {}, timeCard(job), cpuCard(job)),
    comparison(context, job, compared, others.answer?.jobs ?? []),
    notes(report),
  ];
}

/** @param {Context} context @param {Report} job */
function heading({ state }, job) {
  const { kind, evidence, advice } = job.bottleneck;
  const span = `${time(job.started_at)} to ${job.ended_at ? time(job.ended_at) : "now"}`;
  const whole = { start: null, end: null };
  return h(
    "section.card.job",
    { "aria-label": "Job" },
    h(
      "div.toolbar",
      {},
      h("h2", {}, job.job_id, " ", outcomeFlag(job)),
      (state.start || state.end) && h("a.button", { href: link(whole) }, "Chart the whole job"),
      h("a.button", { href: link({ ...toView("jobs"), ...whole, ...NO_MOMENT }) }, "All jobs"),
    ),
    h(
      "p.quiet",
      {},
      [job.name, job.user, job.account, job.hosts?.join(", ") ?? job.host, span].filter(Boolean).join(" · "),
    ),
    h("h3.bottleneck", {}, BOTTLENECKS[kind] ?? words(kind)),
    h("p", {}, forPeople(evidence), " ", withCode(advice)),
  );
}

/** @param {Context} context @param {Report} job */
function findings(context, job) {
  const rows = job.findings.map((finding) => {
    const alike = job.gpus.filter((gpu) => gpu.index === finding.gpu_index && gpu.host === (finding.host ?? gpu.host));
    // On several hosts an index alone does not say which GPU.
    const gpu = alike.length === 1 ? alike[0] : { host: null, index: finding.gpu_index, uuid: null, name: null };
    return findingRow(context, { evidence: {}, episodes: [], active: !finding.ended_at, ...finding, ...gpu });
  });
  return h("section.card.verdict.info", { "aria-label": "Findings", hidden: !rows.length }, h("ul.findings", {}, rows));
}

/** @param {{name: string, title: string}[]} metrics @param {Stepped | undefined} history */
function heads(metrics, history) {
  const cells = metrics.map(({ name, title }) =>
    h("div", { "data-metric": name }, h("h2", {}, title), history && axis(gridOf(history, null))),
  );
  return h("div.heads", {}, h("div.quiet"), cells);
}

/**
 * @param {Context} context @param {Stepped} history @param {Main} metric
 * @param {{of: string, gpu?: string, series: Series[], events: GpuEvent[], own?: Child}} subject
 */
function cell(
  { shown, moment },
  history,
  { name, title, format, limit, top: least },
  { of, gpu, series, events, own },
) {
  const columns = series.find(({ metric }) => metric === name);
  const top = highest(series.find(({ metric }) => metric === limit)?.max ?? []) ?? least;
  const peak = highest(columns?.max ?? []);
  const label = `${title} of ${of}`;
  const chart = columns && { label, gpu, ...gridOf(history, shown), columns, top, format, events };
  return h(
    "div.metric",
    { "data-metric": name },
    h("div.value", {}, h("span.title", {}, title), own, peak !== null && h("small.peak", {}, `peak ${format(peak)}`)),
    chart && draw(`${gpu ?? of} ${name}`, chart, { moment }),
  );
}

/**
 * The charts are of the whole GPU, and the bold figures the job's own.
 * @param {Context} context @param {Job} job @param {JobGpu} gpu @param {Answers["history"] | undefined} history
 * @param {GpuEvent[]} events
 */
function gpuRow(context, job, gpu, history, events) {
  const isUsed = gpu.peak_memory_mib !== null || gpu.mean_utilization_percent !== null;
  /** @type {Record<string, Child>} */
  const own = {
    gpu_utilization_percent: [h("strong", {}, percent(gpu.mean_utilization_percent)), h("small", {}, "its mean")],
    memory_used_mib: [h("strong", {}, memory(gpu.peak_memory_mib)), h("small", {}, "its peak")],
  };
  const series = history?.series.filter((series) => gpuKey(series) === gpuKey(gpu)) ?? [];
  const subject = { of: gpuLabel(gpu), gpu: gpuKey(gpu), series, events };
  const cells = MAIN.map(
    (metric) => history && cell(context, history, metric, { ...subject, own: isUsed && own[metric.name] }),
  );
  const during = around(Date.parse(job.started_at), job.ended_at ? Date.parse(job.ended_at) : null);
  const name = h(
    "div.name",
    {},
    h("h3", {}, h("a", { href: link({ ...toGpu(gpu), ...during }) }, gpuLabel(gpu))),
    h("span.model", {}, job.hosts ? gpu.host : gpu.name),
    !isUsed && h("span.flag.warning", {}, "never used"),
    gpu.shared_with.length > 0 &&
      h(
        "span.model",
        {},
        "shared with",
        gpu.shared_with.map((id) => [" ", jobLink(id, job.started_at)]),
      ),
  );
  return h("div.gpu", {}, name, cells);
}

/** The whole machine meanwhile, where that was recorded. @param {Context} context @param {Answers["history"] | undefined} history */
function hostCard(context, history) {
  const recorded = history?.hosts?.filter((series) => highest(series.max ?? []) !== null) ?? [];
  const rows = [...new Set(recorded.map((series) => series.host))].slice(0, MOST_GPUS_CHARTED).map((host) => {
    const subject = { of: host, series: recorded.filter((series) => series.host === host), events: [] };
    const cells = OF_THE_HOST.map((metric) => history && cell(context, history, metric, subject));
    return h("div.gpu", {}, h("div.name", {}, h("h3", {}, host), h("span.model", {}, "the whole machine")), cells);
  });
  return h(
    "section.card.machine",
    { "aria-label": "Its machine", hidden: !rows.length },
    heads(OF_THE_HOST, history),
    rows,
  );
}

/** @param {Report} job */
function timeCard(job) {
  const rows = PHASES.filter(([phase]) => job.time[phase] !== 0).map(([phase, title, paint]) => [
    phase === "startup_seconds" && job.ended_at && !job.time.working_seconds ? "Without any work" : title,
    bar({ [paint]: job.time[phase] ?? 0 }, job.duration_seconds || 1),
    seconds(job.time[phase]),
  ]);
  return h("section.card.list.phases", {}, h("h2", {}, "Where the time went"), table(["", "", ">"], rows));
}

/** @param {Report} job */
function cpuCard({ cpu }) {
  const allowed = typeof cpu?.allowed_cores === "number" ? ` of ${rounded(cpu.allowed_cores)}` : "";
  const rows = [
    ["Cores used", rounded(cpu?.mean_cores) + allowed],
    ["Waiting for a core", percent(cpu?.waiting_for_cpu_percent)],
    ["Waiting for a disk", percent(cpu?.waiting_for_io_percent)],
    ["Peak resident memory", memory(cpu?.peak_rss_mib)],
  ];
  return h("section.card.list.cpu", {}, h("h2", {}, "Its processes, loaders included"), table(["", ">"], rows));
}

/** @param {Context} context @param {Job} job @param {Outcome<Report> | null} compared @param {Job[]} others */
function comparison({ state }, job, compared, others) {
  // Runs of the same program are the likeliest to be compared.
  const likeliest = others.toSorted((a, b) => Number(b.name === job.name) - Number(a.name === job.name));
  const options = likeliest
    .filter((other) => other.job_id !== job.job_id)
    .map((other) => [other.job_id, [other.job_id, other.name, time(other.started_at)].filter(Boolean).join(" · ")]);
  if (state.compare && !options.some(([id]) => id === state.compare)) options.unshift([state.compare, state.compare]);
  const figures = compared?.answer?.comparison;
  const rows = COMPARED.map(([name, title, format]) => {
    const { this: own, other, change_percent: change } = figures?.[name] ?? {};
    return [title, format(own), format(other), `${(change ?? 0) > 0 ? "+" : ""}${percent(change)}`];
  });
  const picker = choice("With", "compare", [["", "Choose a job"], ...options], state.compare ?? "");
  return h(
    "section.card.list.comparison",
    {},
    h("div.toolbar", {}, h("h2", {}, "Comparison"), picker),
    figures && table(["", ">This job", `>${figures.job_id}`, ">Change"], rows),
    compared?.problem && h("p.none", {}, sentence(compared.problem)),
  );
}
