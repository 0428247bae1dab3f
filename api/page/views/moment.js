// Who ran at the picked moment. A fault often ends its job within that second, so those that had just left are listed too.

import { NO_MOMENT, link, selecting } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { MINUTE, SECOND, duration, figure, gpuKey, gpuLabel, memory, percent, stamp, time } from "../format.js";
import { bar, gpuLink, gpuOf, jobLink, notes, owner, processName, sentence, table } from "../parts.js";

const MOST_PROCESSES = 100;
/** How long before the moment a process may have left, besides two samples. */
const JUST_BEFORE_MS = 2 * MINUTE;

/** @typedef {Process & {memory_used_mib: Figure, sm_utilization_percent?: Figure, last_seen?: string}} Row */

/** The GPU whose chart was clicked, or else the one that the address selects. @param {Context} context */
function chosenGpu({ state, gpus, live }) {
  const known = [...gpus, ...(live.answer?.devices ?? [])];
  /** @param {Gpu} gpu */
  const isSelected = ({ uuid, index }) =>
    state.uuid ? uuid?.toLowerCase() === state.uuid.toLowerCase() : String(index) === state.index;
  return known.find((gpu) => gpuKey(gpu) === state.on) ?? known.find(isSelected);
}

/** @param {Process} process */
const keyOf = (process) => `${gpuKey(gpuOf(process))} ${process.pid}`;

/** @param {Row[]} rows */
const largestFirst = (rows) => rows.toSorted((a, b) => (b.memory_used_mib ?? 0) - (a.memory_used_mib ?? 0));

/** The processes that were seen shortly before `at`. @param {Context} context @param {Arguments} which @param {number} at */
async function justBefore({ survey }, which, at) {
  const start = at - JUST_BEFORE_MS - 2 * Math.min((survey.answer?.resolution_seconds ?? 0) * SECOND, 5 * MINUTE);
  const window = { start: stamp(start), end: stamp(at) };
  const { answer } = await ask("process-history", { ...which, ...window, limit: MOST_PROCESSES, points: 1 });
  // Once only summaries are left, the window is widened to hours.
  const near = answer?.processes.filter((one) => Date.parse(one.last_seen) >= start && Date.parse(one.first_seen) < at);
  return (near ?? []).map((process) => {
    const hasLeft = Date.parse(process.last_seen) <= at;
    return { ...process, memory_used_mib: hasLeft ? process.last_memory_mib : null };
  });
}

/** @param {Row} row @param {number} at */
function absence({ last_seen: last }, at) {
  if (!last) return null;
  const agoMs = at - Date.parse(last);
  const text =
    agoMs < 0 ? "seen before and after" : agoMs < SECOND ? "last seen then" : `last seen ${duration(agoMs)} before`;
  return [" ", h("span.flag.warning", {}, text)];
}

/** Why there is no process to list. @param {Outcome<Envelope>} outcome @param {string} where */
function whyNone({ answer, problem, off }, where) {
  if (off) return "Process data is switched off on this server.";
  if (problem) return sentence(problem);
  return answer?.complete ? `No process was on ${where}.` : `Who was on ${where} at this moment is not known.`;
}

/** @param {Device | undefined} device @param {string | undefined} moment */
function allocation(device, moment) {
  const jobs = device?.allocated_to?.map((id) => [" ", jobLink(id, moment) ?? id]) ?? [];
  return jobs.length > 0 && h("p.allocation", {}, "Allocated to", jobs);
}

/** @param {Context} context */
export async function momentPanel(context) {
  const { state, moment } = context;
  if (!state.at) return null;
  const at = Date.parse(moment ?? "");
  const gpu = chosenGpu(context);
  const host = { host: gpu?.host ?? state.host };
  const which = gpu ? selecting(gpu) : host;
  const [own, everyone, before, devices] = await Promise.all([
    ask("processes", { ...which, at: state.at }),
    ask("processes", { ...host, at: state.at }),
    moment ? justBefore(context, which, at) : [],
    gpu && moment ? ask("gpus", { ...which, at: moment }) : null,
  ]);
  const present = own.answer?.processes ?? [];
  const listed = new Set(present.map(keyOf));
  const first = [...largestFirst(before.filter((process) => !listed.has(keyOf(process)))), ...largestFirst(present)];
  // On one GPU's page the others would only take room from its charts, unless it has nothing to show.
  const isEnough = (state.uuid || state.index) && first.length > 0;
  const beside = isEnough ? [] : (everyone.answer?.processes ?? []);
  const others = largestFirst(beside.filter((process) => !listed.has(keyOf(process))));
  const all = [...first, ...others];
  const most = Math.max(1, ...all.slice(0, MOST_PROCESSES).map((row) => row.memory_used_mib ?? 0));
  const rows = all
    .slice(0, MOST_PROCESSES)
    .map((row) => [
      [processName(row), absence(row, at)],
      owner(row, row.last_seen ?? moment),
      gpuLink(context, gpuOf(row)),
      percent(row.sm_utilization_percent),
      [memory(row.memory_used_mib), bar({ memory: (row.memory_used_mib ?? 0) / most })],
    ]);
  const list = table(["Process", "Owner", "GPU", ">SM share", ">Memory"], rows);
  list.querySelectorAll("tbody tr").forEach((row, place) => {
    if (gpu) row.className = place < first.length ? "chosen" : "beside";
  });
  const where = gpu ? gpuLabel(gpu) : "the GPUs";
  return h(
    "aside.moment",
    { "aria-label": "Processes at the chosen moment" },
    h(
      "div.toolbar",
      {},
      h("h2", {}, gpu ? `${where} at ` : "At ", moment ? time(moment, true) : state.at),
      h("a.button", { href: link(NO_MOMENT), title: "Escape" }, "Close"),
    ),
    h(
      "div.scroller",
      {},
      present.length === 0 && allocation(devices?.answer?.devices[0], moment),
      first.length === 0 && h("p.none", {}, whyNone(own, where), others.length > 0 && " On the other GPUs:"),
      rows.length > 0 && list,
      rows.length < all.length && h("p.more", {}, `The first ${figure(rows.length)} of ${figure(all.length)}`),
      !own.answer?.complete && (present.length > 0 || first.length === 0) && notes(own),
    ),
  );
}
