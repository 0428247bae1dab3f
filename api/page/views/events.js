// What happened, newest first.

import { link } from "../address.js";
import { ask, offers } from "../api.js";
import { h } from "../dom.js";
import { counted, duration, figure, forPeople, gpuKey, time, words } from "../format.js";
import { choice, empty, failure, gpuLink, notes, owner, paged, rowsUpToPage, table, toMoment } from "../parts.js";

const EVENTS_A_PAGE = 50;
const MOST_MARKS = 300;
const SILENCES = ["gpu_lost", "gap", "sleep"];
const SEVERITIES = [
  ["", "Any"],
  ["warning", "Warning or worse"],
  ["critical", "Critical"],
];
const KINDS = [
  ["", "Hardware and recording"],
  ["xid", "XIDs"],
  ["throttle", "Throttling"],
  ["ecc,row_remap", "Memory errors"],
  ["gap,reboot,clock_step", "Gaps and reboots"],
];
const PROCESS_KINDS = ["process_started,process_exited", "Processes starting and exiting"];

/** A GPU's own event, or its machine's. @param {GpuEvent} event @param {Gpu} gpu */
const concerns = (event, gpu) =>
  gpuKey(event) === gpuKey(gpu) || (!event.uuid && event.index === null && event.host === gpu.host);

/**
 * Marks the episodes that go on: a slowdown without an end, and the latest silence of a GPU that is still silent.
 * @param {Context} context @param {GpuEvent[]} events Newest first.
 */
function withOngoing({ live, follows }, events) {
  const devices = live.answer?.devices ?? [];
  const seen = new Set();
  /** @param {GpuEvent} event */
  const isStillSilent = (event) => {
    const key = `${event.kind} ${gpuKey(event)}`;
    if (seen.has(key)) return false;
    seen.add(key);
    const own = devices.filter((device) => concerns(event, device));
    /** A window in the past does not show whether the GPU came back later. @param {Device} device */
    const stayedAway = ({ last_seen: last }) => follows || Date.parse(last ?? "") <= Date.parse(event.at);
    return own.length > 0 && own.every((device) => device.status !== "ok" && stayedAway(device));
  };
  return events.map((event) => {
    const lasts = event.kind === "throttle" || (SILENCES.includes(event.kind) && isStillSilent(event));
    return { ...event, ongoing: lasts && !event.ended_at };
  });
}

/**
 * The events to mark on charts. Of too many, those are the newest of each severity, so that a storm hides nothing worse.
 * @param {Context} context @param {Arguments} scope
 */
export async function askMarks(context, scope) {
  /** @type {Map<string, GpuEvent>} */
  const found = new Map();
  const remarks = [];
  for (const [severity] of SEVERITIES) {
    const { answer } = await ask("events", { ...scope, min_severity: severity || undefined, limit: MOST_MARKS });
    if (!answer) break;
    answer.events.forEach((event) => found.set(JSON.stringify(event), event));
    remarks.push(...answer.notes);
    if (answer.count <= answer.events.length) break;
    if (!severity) remarks.push(`Of ${figure(answer.count)} events, the charts mark the newest and the worst.`);
  }
  const events = [...found.values()].sort((a, b) => Date.parse(b.at) - Date.parse(a.at));
  /** @param {Gpu} gpu */
  const marksOf = (gpu) => withOngoing(context, events).filter((event) => concerns(event, gpu));
  return { outcome: { answer: { notes: remarks, complete: true } }, marksOf };
}

/** @param {Context} context @param {GpuEvent} event */
function row(context, event) {
  const { at, ended_at: ended, ongoing, pid, occurrences } = event;
  const program = [event.process_name, event.script].filter(Boolean).join(" ");
  const asides = [pid !== undefined && `${program} pid ${pid}`.trim(), occurrences && `${figure(occurrences)} times`];
  return [
    h("a.time", { href: link(toMoment(event, at, ongoing ? null : (ended ?? at))) }, time(at, true)),
    h(`strong.severity.${event.severity}`, {}, h("span.unseen", {}, `${event.severity}: `), words(event.kind)),
    gpuLink(context, event),
    [
      forPeople(event.message),
      h("span.quiet", {}, ` ${asides.filter(Boolean).join(" · ")} `),
      event.job_id && owner(event, at),
    ],
    ongoing ? h(`span.flag.${event.severity}`, {}, "ongoing") : ended && duration(Date.parse(ended) - Date.parse(at)),
  ];
}

/** @param {Context} context */
export async function eventsView(context) {
  const { state, which, when } = context;
  const limit = rowsUpToPage(state, EVENTS_A_PAGE);
  const outcome = await ask("events", { ...which, ...when, kinds: state.kinds, min_severity: state.severity, limit });
  return () => {
    if (!outcome.answer) return failure(outcome, "Events");
    const { events, count } = outcome.answer;
    const page = paged(state, withOngoing(context, events), EVENTS_A_PAGE, count);
    const rows = page.rows.map((event) => row(context, event));
    const toolbar = h(
      "div.toolbar",
      {},
      h("h2", {}, counted(count, "event")),
      choice("Show", "kinds", offers("process-history") ? [...KINDS, PROCESS_KINDS] : KINDS, state.kinds ?? ""),
      choice("Severity", "severity", SEVERITIES, state.severity ?? ""),
    );
    const list = rows.length
      ? table(["When", "What", "Where", "Details", ">Lasted"], rows)
      : empty("No such event in this window");
    return [h("section.card.list.events", {}, toolbar, list, page.pager), notes(outcome)];
  };
}
