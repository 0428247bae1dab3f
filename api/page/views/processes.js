// Each process's memory over the window, exited ones included.

import { link } from "../address.js";
import { ask } from "../api.js";
import { axis, draw, gridOf } from "../chart.js";
import { h } from "../dom.js";
import { MINUTE, counted, duration, gpuKey, memory, time } from "../format.js";
import {
  choice,
  empty,
  failure,
  gpuLink,
  gpuOf,
  noMatch,
  notes,
  owner,
  paged,
  processName,
  rowsUpToPage,
  search,
  searchHint,
  table,
} from "../parts.js";
import { matching, userFilters } from "../search.js";

const PROCESSES_A_PAGE = 25;
const SEARCHED = 500;
/** Slower growth is shown as none. */
const FLAT_MIB_PER_HOUR = 5;
const SORTS = [
  ["", "Peak memory"],
  ["growth", "Growth"],
];

/** @typedef {ProcessRecord & {steps: Stepped}} Row */

/** @param {import("../search.js").Word} word */
function filtersFor({ field, text }) {
  const pid = /^\d{1,9}$/.test(text) ? [{ pid: text }] : [];
  const pod = { pod: text.toLowerCase().split("/").at(-1) };
  /** @type {Record<string, Arguments[]>} */
  const byField = {
    pid,
    user: userFilters(text),
    pod: [pod],
    job: [{ slurm_job: text }, { job: text }],
    container: [{ job: `container:${text}` }],
    gpu: [{ index: text }],
  };
  return field ? byField[field] : [{ name: text }, ...pid, ...byField.user, pod, ...byField.job];
}

/** @param {Arguments} scope @param {number} [freshMs] @returns {import("../search.js").List<Row>} */
const processesOf = (scope, freshMs) => ({
  async read(filter) {
    const { answer, ...failed } = await ask("process-history", { ...scope, ...filter }, freshMs);
    return answer
      ? { answer: { ...answer, rows: answer.processes.map((row) => ({ ...row, steps: answer })) } }
      : failed;
  },
  keyOf: (row) => `${gpuKey(gpuOf(row))} ${row.pid} ${row.first_seen}`,
  fieldsOf: (row) => ({
    program: [row.name, row.script, row.host, row.user ?? "owner unknown", stateOf(row)],
    pid: [row.pid],
    gpu: [row.gpu_index],
    user: [row.user],
    pod: [row.pod && `${row.namespace ?? ""}/${row.pod}`],
    job: [row.slurm_job, row.job_id],
    container: [row.pod ? null : row.container_id],
  }),
  filtersFor,
});

/** @param {ProcessRecord} process */
const stateOf = ({ running }) => (running ? "running" : running === null ? "last seen" : "exited");

/** @param {ProcessRecord} process */
function life(process) {
  const { first_seen: first, last_seen: last, running } = process;
  const length = duration(Date.parse(last) - Date.parse(first));
  const state = running ? h("b.running", {}, stateOf(process)) : `${stateOf(process)} ${time(last)}`;
  return [h("div", {}, length), h("div.quiet", {}, state)];
}

/** @param {Figure} mib An hour's. */
function growth(mib) {
  if (mib === null) return "–";
  if (Math.abs(mib) < FLAT_MIB_PER_HOUR) return h("span.quiet", {}, "flat");
  return h("b", {}, `${mib > 0 ? "+" : ""}${memory(mib)}/h`);
}

/** @param {Context} context @param {Row[]} processes */
function listOf(context, processes) {
  const top = Math.max(0, ...processes.map((process) => process.peak_memory_mib ?? 0));
  const rows = processes.map((process, place) => {
    const { peak_memory_mib: peak, peak_at: peakAt } = process;
    const gpu = gpuKey(gpuOf(process));
    const chart = {
      label: `Memory of pid ${process.pid}`,
      gpu,
      ...gridOf(process.steps, context.shown),
      columns: { mean: process.memory_mib },
      top,
      format: memory,
      events: [],
    };
    const toPeak = peakAt && { href: link({ at: peakAt, on: gpu }), title: `At ${time(peakAt, true)}` };
    return [
      [h("div", {}, processName(process)), owner(process, process.first_seen)],
      gpuLink(context, gpuOf(process)),
      draw(`process ${place}`, chart, { moment: context.moment, shadeGaps: false }),
      toPeak ? h("a", toPeak, memory(peak)) : memory(peak),
      growth(process.growth_mib_per_hour),
      life(process),
    ];
  });
  const list = table(["Process", "GPU", "Memory", ">Peak", ">Growth", ">Ran for"], rows);
  list.querySelector("th:nth-child(3)")?.append(axis(gridOf(processes[0].steps, null), 6));
  return list;
}

/** @param {Context} context */
export async function processesView(context) {
  const { state, which, when } = context;
  const limit = state.search ? SEARCHED : rowsUpToPage(state, PROCESSES_A_PAGE);
  const inWindow = processesOf({ ...which, ...when, sort: state.sort, limit, points: 200 });
  const outcome = await (state.search ? matching(inWindow, state.search) : inWindow.read({}));
  const ever = processesOf({ ...which, window: "all", limit, points: 1 }, MINUTE);
  const elsewhere = state.search && outcome.answer?.count === 0 ? await matching(ever, state.search) : null;
  return () => {
    const { answer } = outcome;
    if (!answer) return failure(outcome, "Processes");
    const { rows, pager } = paged(state, answer.rows, PROCESSES_A_PAGE, answer.count);
    const toolbar = h(
      "div.toolbar",
      {},
      h("h2", {}, counted(answer.count, "process")),
      search("Program, user, job, pod or PID", state.search),
      choice("Sort by", "sort", SORTS, state.sort ?? ""),
    );
    const lives = elsewhere?.answer?.rows.map((row) => ({
      start: row.first_seen,
      end: row.running ? null : row.last_seen,
    }));
    const none = state.search
      ? noMatch("No process matches", lives ?? [])
      : empty("No process was recorded in this window");
    return [
      h("section.card.list.processes", {}, toolbar, rows.length ? listOf(context, rows) : none, pager),
      notes(outcome),
      searchHint(answer.isPartial),
    ];
  };
}
