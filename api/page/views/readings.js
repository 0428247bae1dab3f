// All of one GPU's metrics in words, and the charts of the one that is picked: a counter as its rate, and a mask as the
// time under each of its flags.

import { link, selecting } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { SECOND, duration, figure, percent, quantity, time, watts, words } from "../format.js";

/** Where a metric's name would not say it plainly. @type {Record<string, string>} */
const TITLES = {
  memory_utilization_percent: "Memory bus activity",
  throttle_reasons_mask: "Clocks held down by",
  throttle_power_cap_seconds: "Slowed by the power cap",
  throttle_sw_thermal_seconds: "Slowed for heat by the driver",
  throttle_hw_thermal_seconds: "Slowed for heat by the GPU",
  throttle_power_brake_seconds: "Slowed by the power brake",
  pcie_width_lanes: "PCIe lanes",
  pcie_max_width_lanes: "PCIe lanes at most",
  pcie_max_generation: "PCIe generation at most",
  nvlink_active_links: "NVLinks up",
  nvlink_total_links: "NVLinks in all",
  power_instant_watts: "Power at an instant",
  process_count: "Processes",
  process_list_partial: "Processes may be hidden",
  recovery_action: "The driver asks for",
};
/** @type {Record<string, string>} */
const THROTTLE_REASONS = {
  gpu_idle: "being idle",
  applications_clocks_setting: "a clock setting",
  sw_power_cap: "the power cap",
  hw_slowdown: "a hardware slowdown",
  sync_boost: "its sync group",
  sw_thermal_slowdown: "heat",
  hw_thermal_slowdown: "great heat",
  hw_power_brake_slowdown: "the power brake",
  display_clock_setting: "the display",
};
const RECOVERY_ACTIONS = ["nothing", "a GPU reset", "a reboot", "a stop to peer traffic", "a drain and reset"];

/** @param {string} reason */
const reasonInWords = (reason) => THROTTLE_REASONS[reason] ?? words(reason);
/** @param {string[]} reasons */
const reasonsInWords = (reasons) => reasons.map(reasonInWords).join(", ") || "nothing";

/** @param {MetricInfo} metric @returns {{title: string, format: Chart["format"]}} */
function described({ name, unit }) {
  const plain = quantity(name);
  /** @param {(value: number) => string} print @returns {Chart["format"]} */
  const asState = (print) => (value) => (typeof value === "number" ? print(Math.round(value)) : "–");
  const states = {
    recovery_action: asState((value) => RECOVERY_ACTIONS[value] ?? figure(value)),
    performance_state: asState((value) => `P${value}`),
  }[name];
  const format = states ?? (unit === "flag" ? asState((value) => (value ? "yes" : "no")) : plain.format);
  return { title: TITLES[name] ?? plain.title, format };
}

/** @param {Context} context */
export const gpuMetrics = ({ status }) => status.answer?.metrics.filter((metric) => !metric.of_host) ?? [];

/** A counter's gain in each step. It is unknown after a gap and across a reset. @param {Columns} columns */
function gains({ min = [], max = [] }) {
  return max.map((value, step) => {
    const before = max[step - 1] ?? null;
    return value === null || before === null || (min[step] ?? 0) < before ? null : value - before;
  });
}

/** @param {MetricInfo} metric @param {Series} series @param {Grid} grid @returns {Plot[]} */
export function plotsOf(metric, series, grid) {
  const { title, format } = described(metric);
  /** @param {number} step */
  const secondsIn = (step) => {
    const start = grid.firstStep + step * grid.stepMs;
    return (Math.min(start + grid.stepMs, grid.end) - Math.max(start, grid.start)) / SECOND;
  };
  if (series.seconds_by_flag) {
    const flags = Object.entries(series.seconds_by_flag);
    if (flags.length === 0) return [{ title: `${title} nothing`, format: percent, columns: series, top: 100 }];
    return flags.map(([flag, seconds]) => {
      const mean = seconds.map((set, step) => set && Math.min(100, (100 * set) / secondsIn(step)));
      return { title: `${title} ${reasonInWords(flag)}, share of time`, format: percent, columns: { mean }, top: 100 };
    });
  }
  if (!metric.is_counter) return [{ title, format, columns: series, top: 0 }];
  // A step that the window's end cuts may hold a single sample, which gives no rate.
  /** @param {number} scale */
  const rates = (scale) =>
    gains(series).map((gain, step) =>
      gain === null || secondsIn(step) * SECOND < grid.stepMs ? null : (scale * gain) / secondsIn(step),
    );
  if (metric.unit === "joules")
    return [{ title: `${title}, as power`, format: watts, columns: { mean: rates(1) }, top: 0 }];
  if (metric.unit === "seconds") {
    return [{ title: `${title}, share of time`, format: percent, columns: { mean: rates(100) }, top: 100 }];
  }
  return [
    { title: `${title}, new in each ${duration(grid.stepMs)}`, format, columns: { mean: gains(series) }, top: 1 },
  ];
}

/** @param {MetricInfo} metric @param {Readings} readings */
function reading(metric, readings) {
  const value = readings[metric.name];
  if (typeof value !== "number") return null;
  if (metric.unit === "mask") return reasonsInWords(readings.throttle_reasons ?? []);
  return described(metric).format(value) + (metric.is_counter && metric.unit !== "count" ? " so far" : "");
}

/** @param {MetricInfo} metric @param {Series | undefined} series */
function range(metric, series) {
  const values = [...(series?.min ?? []), ...(series?.max ?? [])].filter((value) => value !== null);
  if (!series || values.length === 0) return null;
  if (series.seconds_by_flag) return reasonsInWords(Object.keys(series.seconds_by_flag));
  const [lowest, highest] = [Math.min(...values), Math.max(...values)].map(described(metric).format);
  return lowest === highest ? lowest : `${lowest} to ${highest}`;
}

/** A counter's reading says little of a window, and its gain does. @param {MetricInfo} metric @param {Statistics | undefined} statistics */
const gain = (metric, statistics) =>
  typeof statistics?.increase === "number" ? `+${described(metric).format(statistics.increase)}` : null;

/** Each metric's text over the window. @param {Context} context @param {Gpu} gpu */
async function askWindow(context, gpu) {
  const scope = { ...selecting(gpu), ...context.when };
  /** @param {boolean} counters */
  const names = (counters) =>
    gpuMetrics(context)
      .flatMap((metric) => (Boolean(metric.is_counter) === counters ? metric.name : []))
      .join();
  const [history, stats] = await Promise.all([
    ask("history", { ...scope, metrics: names(false), points: 1 }),
    ask("stats", { ...scope, metrics: names(true) }),
  ]);
  /** @param {MetricInfo} metric */
  return (metric) =>
    metric.is_counter
      ? gain(metric, stats.answer?.gpus[0]?.metrics[metric.name])
      : range(
          metric,
          history.answer?.series.find((series) => series.metric === metric.name),
        );
}

/**
 * The list of a GPU's readings: of now or the moment if it has any, and otherwise of the window.
 * @param {Context} context @param {Gpu} gpu @param {Readings | undefined} readings
 */
export async function readingsCard(context, gpu, readings) {
  const { state, moment } = context;
  const textOf = readings
    ? (/** @type {MetricInfo} */ metric) => reading(metric, readings)
    : await askWindow(context, gpu);
  const items = gpuMetrics(context).flatMap((metric) => {
    const { name, description } = metric;
    const text = textOf(metric);
    if (text === null) return [];
    const isPicked = state.metric === name;
    const attributes = {
      href: link({ metric: isPicked ? null : name }),
      title: description,
      "aria-current": isPicked && "true",
    };
    return h("a", attributes, h("span", {}, described(metric).title), h("b", {}, text));
  });
  const title = !readings ? "in this window" : moment ? `at ${time(moment, true)}` : "now";
  const heading = h("h2", {}, `Readings ${title}`, h("small", {}, " Pick one to chart it"));
  return items.length > 0 && h("section.card.readings", {}, heading, h("div", {}, items));
}
