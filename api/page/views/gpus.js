// One host: the verdict, then a row of charts for every GPU, or everything about the one that is picked.

import { link, selecting, toGpu } from "../address.js";
import { ask } from "../api.js";
import { axis, draw, gridOf } from "../chart.js";
import { h } from "../dom.js";
import { celsius, gpuKey, gpuLabel, memory, percent, time, watts } from "../format.js";
import { failure, jobLink, noData, notes, paged } from "../parts.js";
import { askMarks } from "./events.js";
import { gpuMetrics, plotsOf, readingsCard } from "./readings.js";
import { askTotals } from "./totals.js";
import { diagnose, verdictCard } from "./verdict.js";

const GPUS_A_PAGE = 16;
const MOST_HOLDERS = 2;

/** @typedef {{name: string, title: string, format: Chart["format"], limit?: string, top: number}} Main */
/** @type {Main[]} */
export const MAIN = [
  { name: "gpu_utilization_percent", title: "Utilization", format: percent, top: 100 },
  { name: "memory_used_mib", title: "Memory", format: memory, limit: "memory_total_mib", top: 0 },
  { name: "power_draw_watts", title: "Power", format: watts, limit: "power_limit_watts", top: 0 },
  { name: "temperature_celsius", title: "Temperature", format: celsius, top: 100 },
];
/** The names of some metrics, and of those that give their scales. @param {Main[]} metrics */
export const withLimits = (metrics) => metrics.flatMap(({ name, limit }) => (limit ? [name, limit] : [name]));
/** Reasons for lower clocks that are a fault, and not the GPU's ordinary economy. */
const SLOWDOWNS = ["hw_slowdown", "sw_thermal_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown"];
/** @type {Record<string, Severity>} */
const STATUSES = { unobserved: "info", asleep: "info", stale: "warning" };

/**
 * @typedef {object} Row
 * @property {Gpu} gpu
 * @property {Outcome<Answers["history"]>} history
 * @property {Device & Partial<Readings>} [readings] Of the picked moment, or else of now.
 * @property {Record<string, Statistics>} [statistics]
 * @property {GpuEvent[]} marks
 */

/** @param {Row} row @param {string | undefined} metric */
function valueOf({ readings }, metric) {
  const value = metric && readings?.[metric];
  return typeof value === "number" ? value : null;
}

/** @param {Row} row @param {string | undefined} metric */
const seriesOf = ({ gpu, history }, metric) =>
  history.answer?.series.find((series) => series.metric === metric && gpuKey(series) === gpuKey(gpu));

/** @param {Figure[]} values */
export const highest = (values) =>
  values.reduce((most, value) => (value === null ? most : Math.max(most ?? value, value)), null);

/** The window's own limit, where it was read, since today's may be another. @param {Row} row @param {string} [limit] */
const limitOf = (row, limit) => highest(seriesOf(row, limit)?.max ?? []) ?? valueOf(row, limit);

/** The GPUs that the address selects. A MIG instance is known only from the live list. @param {Context} context */
function selected({ state, gpus, live }) {
  const { index, uuid } = state;
  if (uuid)
    return [...gpus, ...(live.answer?.devices ?? [])]
      .filter((gpu) => gpu.uuid?.toLowerCase() === uuid.toLowerCase())
      .slice(0, 1);
  return gpus.filter((gpu) => index === undefined || String(gpu.index) === index);
}

/** @param {Context} context */
export async function gpusView(context) {
  const { state, which, when, moment, live, status } = context;
  const all = selected(context);
  const isOne = all.length === 1;
  const picked = isOne ? gpuMetrics(context).find(({ name }) => name === state.metric) : undefined;
  const metrics = isOne ? withLimits(MAIN) : MAIN.map(({ name }) => name);
  const extra = MAIN.some(({ name }) => name === picked?.name) ? undefined : picked;
  const page = paged(state, all, GPUS_A_PAGE);
  /** @param {Arguments} gpus */
  const history = (gpus) => ask("history", { ...gpus, ...when, metrics: metrics.join(), points: isOne ? 400 : 200 });
  const together = page.pager ? null : history(which);

  /** @param {Gpu} gpu */
  const read = async (gpu) => {
    const hasValues = moment || !live.problem || live.off;
    const [series, readings] = await Promise.all([
      together ?? history(selecting(gpu)),
      hasValues ? ask("metrics", { ...selecting(gpu), at: moment }) : null,
    ]);
    const listed = moment ? undefined : live.answer?.devices.find((device) => gpuKey(device) === gpuKey(gpu));
    const isOfTheWindow = (moment || context.follows) && readings?.answer?.status === "ok";
    const list = isOne && (await readingsCard(context, gpu, isOfTheWindow ? readings.answer : undefined));
    return { gpu, history: series, list, readings: readings?.answer ?? /** @type {Row["readings"]} */ (listed) };
  };
  const [found, whole, ofExtra, diagnosis, events, totals] = await Promise.all([
    Promise.all(page.rows.map(read)),
    together,
    // Asked alone, so that its steps are as long as its own samples are apart.
    extra && ask("history", { ...which, ...when, metrics: extra.name, points: 400 }),
    diagnose(context),
    askMarks(context, { ...which, ...when }),
    askTotals(context, !isOne),
  ]);

  return () => {
    const first = whole ?? found[0].history;
    if (first.problem && !first.off) return failure(first, "The GPUs");
    /** @type {Row[]} */
    const rows = found.map((row) => ({
      ...row,
      statistics: totals.stats?.gpus.find((gpu) => gpuKey(gpu) === gpuKey(row.gpu))?.metrics,
      marks: events.marksOf(row.gpu),
    }));
    // A machine whose driver does not start has a finding, and no GPU.
    const verdict = verdictCard(context, diagnosis);
    const hasFindings = Boolean(diagnosis.answer?.findings.length);
    if (rows.length === 0) return first.off ? failure(first, "The GPUs") : [hasFindings && verdict, noData(context)];
    const hasSamples = rows.some((row) => metrics.some((name) => highest(seriesOf(row, name)?.max ?? []) !== null));
    const isWatched = rows.some((row) => (row.readings?.status ?? "unobserved") !== "unobserved");
    const isLog = !status.answer?.fleet && live.answer?.devices.every((device) => device.status === "unobserved");
    return [
      verdict,
      totals.tiles(),
      h("div", {}, !hasSamples && !first.off && noData(context)),
      (hasSamples || isWatched || first.off) &&
        (isOne ? oneGpu(context, rows[0], extra, ofExtra) : manyGpus(context, rows)),
      page.pager,
      found[0].list,
      notes(isLog || !context.follows ? {} : live, first, events.outcome),
    ];
  };
}

/** Who is on a GPU now or, if nobody is, which jobs it is allocated to. @param {Device | undefined} device */
function holders(device) {
  const users = device?.users ?? [];
  const jobs = users.length ? [] : (device?.allocated_to ?? []);
  const more = Math.max(users.length, jobs.length) - MOST_HOLDERS;
  return h(
    "span.model.holders",
    {},
    users.length > 0 && `used by ${users.slice(0, MOST_HOLDERS).join(", ")}`,
    jobs.length > 0 && ["allocated to", jobs.slice(0, MOST_HOLDERS).map((id) => [" ", jobLink(id) ?? id])],
    more > 0 && ` and ${more} more`,
  );
}

/** @param {Context} context @param {Row} row */
function nameOf({ moment, follows, live }, { gpu, readings }) {
  const status = readings?.status;
  const instances = live.answer?.devices.filter((device) => device.parent_gpu && device.parent_gpu === gpu.uuid) ?? [];
  const lastSeen = readings?.last_seen && `last seen ${time(readings.last_seen, true)}`;
  const when = moment ? " then" : follows ? "" : " now";
  const isThrottled = readings?.throttle_reasons?.some((reason) => SLOWDOWNS.includes(reason));
  return h(
    "div.name",
    {},
    h("h3", {}, h("a", { href: link(toGpu(gpu)), title: gpu.uuid }, gpuLabel(gpu))),
    h("span.model", {}, gpu.name ?? readings?.name),
    follows && !moment && holders(live.answer?.devices.find((device) => gpuKey(device) === gpuKey(gpu))),
    status &&
      status !== "ok" &&
      (status !== "unobserved" || moment) &&
      h(`span.flag.${STATUSES[status] ?? "critical"}`, { title: lastSeen }, status, when),
    isThrottled && h("span.flag.warning", {}, "throttled", when),
    instances.map((instance) => h("a.flag.info", { href: link(toGpu(instance)) }, gpuLabel(instance))),
  );
}

/**
 * The figures above a chart. A window in the past has its own mean, and never today's value.
 * @param {Context} context @param {Row} row @param {Main} metric @param {boolean} withLimit
 */
function figures({ moment, follows }, row, { name, format, limit }, withLimit) {
  const value = moment || follows ? valueOf(row, name) : null;
  const lead = value ?? row.statistics?.[name]?.mean ?? null;
  const peak = highest(seriesOf(row, name)?.max ?? []);
  const most = withLimit ? limitOf(row, limit) : null;
  return [
    (lead !== null || peak === null) && h("strong", {}, format(lead)),
    lead !== null && h("small", {}, value === null ? "mean" : moment ? "then" : "now"),
    peak !== null && h("small.peak", {}, `peak ${format(peak)}`, most !== null && ` of ${format(most)}`),
  ];
}

/** @param {Context} context @param {Row} row @param {Plot} plot @param {boolean} isLarge */
function chartOf({ moment, shown }, { gpu, history, marks }, { title, ...plot }, isLarge) {
  if (!history.answer) return null;
  const grid = gridOf(history.answer, shown);
  const label = `${title} of ${gpuLabel(gpu)}`;
  const chart = { label, gpu: gpuKey(gpu), ...grid, ...plot, events: marks };
  return [draw(`${gpuKey(gpu)} ${title}`, chart, { moment, scale: isLarge }), isLarge && axis(grid, 6)];
}

/**
 * One metric of one GPU: its figures, and its chart on the scale of all `rows`.
 * @param {Context} context @param {Row} row @param {Main} metric @param {Row[]} rows @param {boolean} isLarge
 */
function cell(context, row, metric, rows, isLarge) {
  const { name, title, format } = metric;
  const columns = seriesOf(row, name);
  const peaks = rows.flatMap((other) => [valueOf(other, metric.limit), ...(seriesOf(other, name)?.max ?? [])]);
  const top = Math.max(metric.top, limitOf(row, metric.limit) ?? highest(peaks) ?? 0);
  return h(
    `div.metric${context.state.metric === name ? ".picked" : ""}`,
    { "data-metric": name },
    h(
      "div.value",
      { title: row.readings?.unavailable?.[name] },
      h("span.title", {}, title),
      figures(context, row, metric, isLarge),
    ),
    columns && chartOf(context, row, { title, format, columns, top }, isLarge),
  );
}

export const chartHint = (lead = "") =>
  h(
    "p.hint",
    {},
    lead + "The line is the mean, the band runs from minimum to maximum. Drag to zoom; click to see who ran then.",
  );

/** @param {Context} context @param {Row[]} rows */
function manyGpus(context, rows) {
  const { answer } = rows[0].history;
  /** @param {Main} metric */
  const heading = ({ name, title }) =>
    h("div", { "data-metric": name }, h("h2", {}, title), answer && axis(gridOf(answer, null)));
  /** @param {Row} row */
  const line = (row) =>
    h(
      `div.gpu${context.moment && context.state.on === gpuKey(row.gpu) ? ".chosen" : ""}`,
      {},
      nameOf(context, row),
      MAIN.map((metric) => cell(context, row, metric, rows, false)),
    );
  const corner = h("div.quiet", {}, context.moment && `At ${time(context.moment, true)}`);
  return [
    h("section.card.gpus", { "aria-label": "GPUs" }, h("div.heads", {}, corner, MAIN.map(heading)), rows.map(line)),
    answer && chartHint(),
  ];
}

/** @param {Context} context @param {Row} row @param {MetricInfo} [picked] @param {Row["history"]} history The picked metric's. */
function oneGpu(context, row, picked, history = {}) {
  const { driver_version: driver, cuda_version: cuda, pci_bus_id: bus } = row.readings ?? {};
  const facts = [row.gpu.uuid, bus, driver && `driver ${driver}`, cuda && `CUDA ${cuda}`].filter(Boolean).join(" · ");
  const head = h("div.about", {}, nameOf(context, row), h("span.quiet", {}, facts));
  const cells = MAIN.map((metric) => cell(context, row, metric, [row], true));
  const { answer } = history;
  const series = picked && seriesOf({ ...row, history }, picked.name);
  const extras = (series && answer ? plotsOf(picked, series, gridOf(answer, null)) : []).map((plot) => {
    const peak = highest(plot.columns.max ?? plot.columns.mean);
    const title = [h("span.title", {}, plot.title), peak !== null && h("small", {}, `peak ${plot.format(peak)}`)];
    const attributes = { "data-metric": picked?.name };
    return h(
      "div.metric.extra.picked",
      attributes,
      h("div.value", {}, title),
      chartOf(context, { ...row, history }, plot, true),
    );
  });
  return [h("section.card.one-gpu", { "aria-label": "GPU" }, head, cells, extras), row.history.answer && chartHint()];
}
