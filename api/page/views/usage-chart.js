// How many GPUs were allocated, held, busy and unused, step by step. Each step is a question of its own, so that steps
// follow the browser's clock and can be as short as a minute.

import { ask } from "../api.js";
import { axis, draw, roundSteps } from "../chart.js";
import { h } from "../dom.js";
import { HOUR, MINUTE, duration, rounded, stamp } from "../format.js";

const MOST_STEPS = 32;
/** A fleet's backend works hard for each. */
const MOST_STEPS_OF_A_FLEET = 8;
/** A step that ended this long ago is asked for again only this often. */
const SETTLED_MS = 3 * MINUTE;
/** Unused time is drawn on top of busy time. @type {{name: string, title: string, amount: keyof Amounts, depth: number, over?: keyof Amounts}[]} */
const LAYERS = [
  { name: "allocated", title: "Allocated", amount: "allocated_gpu_hours", depth: 0 },
  { name: "taken", title: "Held", amount: "held_gpu_hours", depth: 3 },
  { name: "busy", title: "Busy", amount: "busy_gpu_hours", depth: 1 },
  { name: "unused", title: "Unused", amount: "unused_gpu_hours", depth: 2, over: "busy_gpu_hours" },
];

/** @param {Context} context @param {Span} span @returns {Promise<Partial<Amounts>>} */
async function meanGpus({ which }, { start, end }) {
  const question = { ...which, start: stamp(start), end: stamp(end), group_by: "host", limit: 1 };
  const { answer } = await ask("usage", question, Date.now() - end > SETTLED_MS ? SETTLED_MS : undefined);
  const means = LAYERS.map(({ amount }) => {
    const hours = answer?.total[amount] ?? null;
    return [amount, hours && (hours * HOUR) / (end - start)];
  });
  return Object.fromEntries(means);
}

/** @param {Context} context @returns {Promise<() => Child>} */
export async function askOverTime(context) {
  const { shown, moment, status } = context;
  if (!shown) return () => null;
  const grid = { ...shown, ...roundSteps(shown, status.answer?.fleet ? MOST_STEPS_OF_A_FLEET : MOST_STEPS, MINUTE) };
  const asked = [];
  for (let start = grid.firstStep; start < grid.end; start += grid.stepMs) {
    const span = {
      start: Math.max(start, grid.start, grid.stored.start),
      end: Math.min(start + grid.stepMs, grid.end),
    };
    // The newest seconds of an allocation may not be stored yet, so a step that has only just begun would seem to fall.
    const isNew = grid.follows && start > grid.start && grid.end - start < Math.min(grid.stepMs / 4, 2 * MINUTE);
    const isEmpty = isNew || span.end <= span.start || span.start >= grid.stored.end;
    asked.push(isEmpty ? /** @type {Partial<Amounts>} */ ({}) : meanGpus(context, span));
  }
  const steps = await Promise.all(asked);
  return () => {
    const layers = LAYERS.map(({ amount, over, ...layer }) => {
      const values = steps.map((step) => step[amount] ?? null);
      const heights = values.map((value, step) => value && value + ((over && steps[step][over]) ?? 0));
      return { ...layer, values, heights };
    }).filter(({ values }) => values.some((value) => value !== null));
    const mean = steps.map((_, step) => {
      const known = layers.flatMap(({ heights }) => heights[step] ?? []);
      return known.length ? Math.max(...known) : null;
    });
    /** @type {Chart} */
    const chart = {
      label: "GPUs over time",
      ...grid,
      columns: { mean },
      layers,
      top: Math.ceil(Math.max(1, ...mean.map((value) => value ?? 0)) - 0.01),
      format: (value) => rounded(value, rounded(value) === "1" ? " GPU" : " GPUs"),
      events: [],
    };
    return h(
      "section.card.over-time",
      {},
      h(
        "div.toolbar",
        {},
        h("h2", {}, "GPUs over time", h("small", {}, ` the mean of each ${duration(grid.stepMs)}`)),
        h(
          "div",
          {},
          layers.map(({ name, title }) => h(`span.key.${name}`, {}, title)),
        ),
      ),
      draw("usage", chart, { moment, scale: true }),
      axis(grid, 8),
    );
  };
}
