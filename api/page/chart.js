// Draws one series: the mean as a line in its min-to-max band, gaps as gaps, and events as marks.

import { h, svg } from "./dom.js";
import { DAY, HOUR, MINUTE, SECOND, timeParts } from "./format.js";

/** The paths' own coordinates, which are stretched to the chart's size. */
const WIDTH = 1000;
const HEIGHT = 100;
const LABEL_GAP_PX = 6;
const TICKS_MS = [
  ...[1, 5, 15, 30].flatMap((count) => [count * SECOND, count * MINUTE]),
  ...[2 * MINUTE, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR],
  ...[1, 2, 7, 14, 30, 90, 365, 3650].map((days) => days * DAY),
].sort((a, b) => a - b);

/** The charts on the page by their key, for the pointer and the keyboard. @type {Map<string, Chart>} */
export const charts = new Map();

/** @param {Stepped} answer @param {Zoomable | null} shown The window that a zoom starts from. */
export function gridOf(answer, shown) {
  const span = { start: Date.parse(answer.start), end: Date.parse(answer.end) };
  return {
    ...span,
    follows: shown?.follows ?? false,
    stored: shown?.stored ?? { ...span, grows: false },
    firstStep: Date.parse(answer.first_step_at),
    stepMs: answer.step_seconds * SECOND,
  };
}

/** @param {GpuEvent} event */
export const endOf = (event) => (event.ongoing ? Infinity : Date.parse(event.ended_at ?? event.at));

/** How far across a chart a time lies, from 0 to 1. @param {Chart} chart @param {number} at */
export const shareOf = ({ start, end }, at) => Math.min(1, Math.max(0, (at - start) / (end - start)));

/** The stretches of steps that all have a value, or all lack one. @param {Figure[]} values */
function stretches(values) {
  /** @type {{from: number, to: number, filled: boolean}[]} */
  const found = [];
  values.forEach((value, step) => {
    const last = found.at(-1);
    if (last?.filled === (value !== null)) last.to = step + 1;
    else found.push({ from: step, to: step + 1, filled: value !== null });
  });
  return found;
}

/** @param {Chart} chart @param {boolean} shadeGaps */
function plot(chart, shadeGaps) {
  const { mean, min, max = mean } = chart.columns;
  const known = [...max, ...(min ?? [])].filter((value) => value !== null);
  const top = Math.max(chart.top, ...known) || 1;
  const bottom = Math.min(0, ...known);
  /** @param {number} step */
  const x = (step) => (WIDTH * shareOf(chart, chart.firstStep + step * chart.stepMs)).toFixed(1);
  /** @param {Figure} value */
  const y = (value) => (HEIGHT * (0.97 - (0.87 * ((value ?? 0) - bottom)) / (top - bottom))).toFixed(1);
  let [line, band, under, gaps] = ["", "", "", ""];
  for (const { from, to, filled } of stretches(mean)) {
    if (!filled) {
      // The newest step may simply not have its first sample yet.
      if (from < mean.length - 1) gaps += `M${x(from)} 0H${x(to)}V${HEIGHT}H${x(from)}Z`;
      continue;
    }
    /** @param {Figure[]} values */
    const points = (values) => [
      `${x(from)} ${y(values[from])}`,
      ...values.slice(from, to).map((value, step) => `${x(from + step + 0.5)} ${y(value)}`),
      `${x(to)} ${y(values[to - 1])}`,
    ];
    line += `M${points(mean).join("L")}`;
    under += `M${points(mean).join("L")}V${HEIGHT}H${x(from)}Z`;
    if (min) band += `M${[...points(max), ...points(min).reverse()].join("L")}Z`;
  }
  /** @param {Layer} layer */
  const stairs = ({ name, heights }) => {
    const flights = stretches(heights).filter(({ filled }) => filled);
    const outlines = flights.map(({ from, to }) => {
      const treads = heights.slice(from, to).map((value, step) => `V${y(value)}H${x(from + step + 1)}`);
      return `M${x(from)} ${y(0)}${treads.join("")}V${y(0)}`;
    });
    return svg(`path.layer.${name}`, { d: outlines.join("") });
  };
  const paths = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
    svg("path.gaps", { d: shadeGaps ? gaps : "" }),
    svg("path.grid", { d: [top, (top + bottom) / 2].map((value) => `M0 ${y(value)}H${WIDTH}`).join("") }),
    chart.layers?.toSorted((a, b) => b.depth - a.depth).map(stairs) ?? [
      svg("path.under", { d: under }),
      svg("path.band", { d: band }),
      svg("path.line", { d: line }),
    ],
  );
  return { paths, top, isEmpty: known.length === 0 };
}

/** @param {Chart} chart @param {GpuEvent} event */
function mark(chart, event) {
  const from = 100 * shareOf(chart, Date.parse(event.at));
  const to = 100 * shareOf(chart, endOf(event));
  return svg(
    `g.mark.${event.severity}`,
    { "data-kind": event.kind },
    svg("rect", { x: `${from}%`, width: `${to - from}%`, height: "100%" }),
    svg("line", { x1: `${from}%`, x2: `${from}%`, y2: "100%" }),
    svg("circle", { cx: `${from}%`, cy: 3.5, r: 2.5 }),
  );
}

/**
 * @param {string} key Tells it from the page's other charts.
 * @param {Chart} chart
 * @param {{moment?: string, shadeGaps?: boolean, scale?: boolean}} options
 */
export function draw(key, chart, { moment, shadeGaps = true, scale = false }) {
  charts.set(key, chart);
  const { paths, top, isEmpty } = plot(chart, shadeGaps);
  const at = Date.parse(moment ?? "");
  const momentX = at >= chart.start && at <= chart.end && `${100 * shareOf(chart, at)}%`;
  return h(
    "div.chart",
    {
      "data-chart": key,
      tabindex: 0,
      role: "application",
      "aria-label": `${chart.label}. Arrows move through time, Enter shows that moment, plus and minus zoom.`,
    },
    svg(
      "svg",
      { "aria-hidden": "true" },
      paths,
      chart.events.map((event) => mark(chart, event)),
      momentX && svg("line.moment-line", { x1: momentX, x2: momentX, y2: "100%" }),
      isEmpty && svg("text.no-samples", { x: "50%", y: "55%" }, "no samples"),
      scale && !isEmpty && svg("text.scale", { x: 4, y: "10%", dy: -3 }, chart.format(top)),
    ),
  );
}

/** @param {number} at */
const offset = (at) => new Date(at).getTimezoneOffset() * MINUTE;

/** About `most` steps of a round length, which begin at round local times. @param {Span} span @param {number} most */
export function roundSteps({ start, end }, most, shortestMs = 0) {
  const stepMs = TICKS_MS.find((ms) => ms >= shortestMs && (end - start) / ms <= most) ?? end - start;
  return { stepMs, firstStep: Math.floor((start - offset(start)) / stepMs) * stepMs + offset(start) };
}

/** Round local times under a chart. @param {{start: number, end: number}} span @param {number} most */
export function axis({ start, end }, most = 4) {
  const everyMs = roundSteps({ start, end }, most).stepMs;
  const labels = [];
  for (
    let local = Math.ceil((start - offset(start)) / everyMs) * everyMs;
    local + offset(local) < end;
    local += everyMs
  ) {
    const at = local + offset(local + offset(local));
    const share = (at - start) / (end - start);
    /** @type {Intl.DateTimeFormatOptions} */
    const clock = { hour: "2-digit", minute: "2-digit", second: everyMs < MINUTE ? "2-digit" : undefined };
    const text = timeParts(at, local % DAY === 0 && everyMs >= MINUTE ? { month: "short", day: "numeric" } : clock);
    const anchor = share < 0.05 ? "start" : share > 0.95 ? "end" : "middle";
    labels.push(svg("text", { x: `${100 * share}%`, y: 11, "text-anchor": anchor }, text));
  }
  return svg("svg.axis", { "aria-hidden": "true" }, labels);
}

/** Where times would overprint, leaves every second one, or every third. Only the drawn page knows their widths. */
export function thinAxes() {
  const axes = [...document.querySelectorAll(".axis")].map((axis) => [...axis.querySelectorAll("text")]);
  const strides = axes.map((labels) => {
    const boxes = labels.map((label) => label.getBoundingClientRect());
    /** @param {number} stride */
    const overprints = (stride) =>
      boxes.some((box, place) => place % stride === 0 && box.right + LABEL_GAP_PX > boxes[place + stride]?.left);
    let stride = 1;
    while (overprints(stride)) stride += 1;
    return stride;
  });
  axes.forEach((labels, axis) => {
    labels.forEach((label, place) => label.setAttribute("visibility", place % strides[axis] ? "hidden" : "visible"));
  });
}
