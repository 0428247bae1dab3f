// The tiles above the charts. They are of now, of the picked moment or of the window, and always say which.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { celsius, figure, gpuLabel, memory, percent, timeParts, watts } from "../format.js";
import { tiles } from "../parts.js";

/** @param {Answers["summary"]} summary @param {string} when */
function ofAMoment(summary, when) {
  const total = summary.total_memory_total_mib;
  return tiles([
    [`GPUs reporting ${when}`, figure(summary.ok_count), `of ${figure(summary.device_count)}`],
    [`Utilization ${when}`, percent(summary.avg_gpu_utilization)],
    [`Memory ${when}`, memory(summary.total_memory_used_mib), total ? `of ${memory(total)}` : undefined],
    [`Power ${when}`, watts(summary.total_power_draw_watts)],
    [`Hottest ${when}`, celsius(summary.max_temperature_celsius)],
  ]);
}

/** Each GPU counts for as long as it was observed. @param {Answers["stats"]} stats */
function meanUtilization({ overall, gpus }) {
  const metric = "gpu_utilization_percent";
  const known = gpus.flatMap((gpu) => (typeof gpu.metrics[metric]?.mean === "number" ? [gpu.metrics[metric]] : []));
  const weight = known.reduce((sum, { coverage }) => sum + coverage, 0);
  const weighted = known.reduce((sum, { mean, coverage }) => sum + (mean ?? 0) * coverage, 0);
  return overall?.find((total) => total.metric === metric)?.mean ?? (weight ? weighted / weight : null);
}

/** @param {Context} context @param {Answers["stats"]} stats */
function ofTheWindow({ manyHosts, state }, stats) {
  /** @param {string} metric @param {Chart["format"]} format @returns {[string, string?]} */
  const highest = (metric, format) => {
    /** @param {Answers["stats"]["gpus"][number]} gpu */
    const peakOf = (gpu) => gpu.metrics[metric]?.max ?? -Infinity;
    const gpu = stats.gpus.filter((gpu) => peakOf(gpu) > -Infinity).toSorted((a, b) => peakOf(b) - peakOf(a))[0];
    const peak = stats.overall?.find((total) => total.metric === metric)?.max ?? (gpu ? peakOf(gpu) : null);
    if (!gpu || peakOf(gpu) !== peak) return [format(peak)];
    return [format(peak), `on ${manyHosts && !state.host ? `${gpu.host} ` : ""}${gpuLabel(gpu)}`];
  };
  return tiles([
    ["Mean utilization in this window", percent(meanUtilization(stats))],
    ["Peak memory in this window", ...highest("memory_used_mib", memory)],
    ["Peak power in this window", ...highest("power_draw_watts", watts)],
    ["Hottest in this window", ...highest("temperature_celsius", celsius)],
  ]);
}

/**
 * The tiles, and the window's statistics if some GPU has no present value to show.
 * @param {Context} context @param {boolean} withTiles
 */
export async function askTotals(context, withTiles) {
  const { which, when, follows, moment, live, status } = context;
  const sound = live.answer?.devices.filter((device) => device.status === "ok") ?? [];
  const isOfNow = follows && sound.length > 0;
  // In a fleet some GPU is always silent, and statistics are costly.
  const needsStats = !isOfNow || (!status.answer?.fleet && sound.length !== live.answer?.devices.length);
  const [summary, stats] = await Promise.all([
    withTiles && (isOfNow || moment) ? ask("summary", { ...which, at: moment }) : null,
    needsStats ? ask("stats", { ...which, ...when }) : null,
  ]);
  const hasSamples = stats?.answer?.gpus.some((gpu) => Object.values(gpu.metrics).some(({ samples }) => samples));
  return {
    stats: stats?.answer,
    tiles() {
      if (summary?.answer?.ok_count)
        return ofAMoment(summary.answer, moment ? `at ${timeParts(moment, { timeStyle: "medium" })}` : "now");
      return withTiles && stats?.answer && hasSamples ? ofTheWindow(context, stats.answer) : h("dl", { hidden: true });
    },
  };
}
