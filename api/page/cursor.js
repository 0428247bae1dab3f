// Pointing at charts, by mouse, finger or keyboard. All charts share one time axis, and so one cursor. The cursor is a
// time, so it stays where it is when the window changes.

import { go, toRange } from "./address.js";
import { charts, endOf, shareOf } from "./chart.js";
import { byId, h, update } from "./dom.js";
import { MINUTE, SECOND, forPeople, stamp, time, words } from "./format.js";
import { SHORTEST_ZOOM_MS, zoomed } from "./zoom.js";

/** A press that moves less than this is a click. */
const DRAG_PX = 6;
const KEY_STEPS = 60;

/** Past a chart's end, the cursor is at that end. */
let cursor = Infinity;
/** Where a drag began. @type {number | null} */
let anchor = null;
/** A zoom that is not drawn yet, which the next key must go on from. @type {Zoomable | null} */
let awaited = null;
let isKeyboardPointing = false;

export const isDragging = () => anchor !== null;

/** @typedef {{element: HTMLElement, chart: Chart}} Target */

/** @param {EventTarget | null} inside @returns {Target | null} */
function targetOf(inside) {
  const element = inside instanceof Element ? inside.closest("[data-chart]") : null;
  const chart = element instanceof HTMLElement && charts.get(element.dataset.chart ?? "");
  return chart ? { element, chart } : null;
}

/** The nearest time on a chart: to the second, unless the steps are shorter. @param {Chart} chart @param {number} at */
function onChart(chart, at) {
  const inside = Math.max(chart.start, Math.min(Math.round(at), chart.end - 1));
  return chart.stepMs < SECOND ? inside : Math.max(chart.start, Math.floor(inside / SECOND) * SECOND);
}

/** @param {Chart} chart @param {number} at @param {number} nearMs */
function describe(chart, at, nearMs) {
  const step = Math.floor((at - chart.firstStep) / chart.stepMs);
  const [min, mean, max] = [chart.columns.min, chart.columns.mean, chart.columns.max].map(
    (column) => column?.[step] ?? null,
  );
  const near = chart.events.filter((event) => at >= Date.parse(event.at) - nearMs && at <= endOf(event) + nearMs);
  /** @param {GpuEvent} event */
  const line = (event) =>
    h(
      `div.${event.severity}`,
      {},
      h("b.severity", {}, words(event.kind), event.ongoing && ", ongoing"),
      ` ${forPeople(event.message)}`,
    );
  /** @param {Layer} layer */
  const level = ({ name, title, values }) =>
    h("div", {}, h(`span.key.${name}`, {}, title), h("strong", {}, chart.format(values[step])));
  const value = [
    h("strong", {}, mean === null ? "No sample" : chart.format(mean)),
    min !== max && h("span.quiet", {}, ` ${chart.format(min)} to ${chart.format(max)}`),
  ];
  return [
    h("div.quiet", {}, time(at, chart.stepMs < MINUTE)),
    h("div", {}, chart.layers && mean !== null ? chart.layers.map(level) : value),
    near.slice(0, 3).map(line),
  ];
}

/** Draws the cursor, and what is under it. @param {Target} target */
function point({ element, chart }) {
  const at = onChart(chart, cursor);
  const share = shareOf(chart, at);
  const anchorShare = shareOf(chart, anchor ?? at);
  const { style, classList } = document.body;
  style.setProperty("--cursor", `${100 * Math.min(share, anchorShare)}%`);
  style.setProperty("--selected", `${100 * Math.abs(share - anchorShare)}%`);
  classList.add("pointing");

  const box = element.getBoundingClientRect();
  const tip = byId("tip");
  update(tip, h("div", {}, describe(chart, at, ((chart.end - chart.start) * DRAG_PX) / box.width)));
  const left = box.left + share * box.width - tip.offsetWidth / 2;
  tip.style.left = `${Math.max(4, Math.min(left, document.documentElement.clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${box.top > tip.offsetHeight + 12 ? box.top - tip.offsetHeight - 6 : box.bottom + 6}px`;
}

function release() {
  anchor = null;
  isKeyboardPointing = false;
  document.body.classList.remove("pointing");
}

/** Has the keyboard's cursor read the charts that were just drawn. */
export function followRedraw() {
  awaited = null;
  const target = targetOf(document.activeElement);
  if (target && isKeyboardPointing) point(target);
}

/** Zooms to the selection if there is one, and otherwise picks the moment. @param {Target} target */
function choose({ element, chart }) {
  const [from, to] = [anchor ?? cursor, cursor].map((at) => onChart(chart, at)).sort((a, b) => a - b);
  const selectedPx = Math.abs(shareOf(chart, cursor) - shareOf(chart, anchor ?? cursor)) * element.clientWidth;
  release();
  element.focus({ preventScroll: true });
  if (selectedPx < DRAG_PX) go({ at: stamp(onChart(chart, cursor)), on: chart.gpu ?? null });
  else go(toRange(stamp(from), stamp(Math.max(to, from + SHORTEST_ZOOM_MS))));
}

/** @param {PointerEvent} event */
function onPointer(event) {
  const target = targetOf(event.target);
  if (!target) return release();
  const { element, chart } = target;
  const box = element.getBoundingClientRect();
  isKeyboardPointing = false;
  cursor = chart.start + ((chart.end - chart.start) * (event.clientX - box.left)) / box.width;
  if (event.type === "pointerdown" && event.button === 0) {
    anchor = cursor;
    element.setPointerCapture(event.pointerId);
  }
  point(target);
  if (event.type === "pointerup" && anchor !== null) choose(target);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.key === "Escape" && anchor !== null) {
    release();
    return event.preventDefault();
  }
  const target = targetOf(event.target);
  if (!target || event.ctrlKey || event.metaKey || event.altKey) return;
  const shown = awaited ?? target.chart;
  const at = Math.max(shown.start, Math.min(cursor, shown.end));
  const stepMs = (shown.end - shown.start) / KEY_STEPS;
  const moved = { ArrowLeft: at - stepMs, ArrowRight: at + stepMs, Home: shown.start, End: Infinity }[event.key];
  const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
  if (moved !== undefined) {
    anchor = event.shiftKey ? (anchor ?? at) : null;
    cursor = moved;
    isKeyboardPointing = true;
    point(target);
    byId("spoken").textContent = byId("tip").innerText;
  } else if (factor) {
    const zoom = zoomed(shown, factor, at);
    release();
    isKeyboardPointing = true;
    awaited = zoom.shown;
    go(zoom.changes);
  } else if (event.key === "Enter") choose(target);
  else return;
  event.preventDefault();
}

export function watchCharts() {
  for (const type of /** @type {const} */ (["pointerdown", "pointermove", "pointerup"])) {
    document.addEventListener(type, onPointer);
  }
  document.addEventListener("keydown", onKey);
  document.addEventListener("pointercancel", release);
  document.addEventListener("scroll", () => {
    const target = targetOf(document.activeElement);
    if (target && isKeyboardPointing) point(target);
    else release();
  });
  document.addEventListener("focusout", (event) => {
    const hasLeft = targetOf(event.target)?.element.matches(":not(:hover)");
    if (hasLeft && !document.querySelector(".chart:active")) release();
  });
}
