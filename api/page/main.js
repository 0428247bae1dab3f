// Shows the view that the address names, and keeps it current.

import { NO_MOMENT, amend, current, go, link, toHost, toRange } from "./address.js";
import { Interruption, download, forget, setToken } from "./api.js";
import { charts, thinAxes } from "./chart.js";
import { markCurrent, markOutdated, watchServer } from "./connection.js";
import { gather } from "./context.js";
import { followRedraw, isDragging, watchCharts } from "./cursor.js";
import { byId, update } from "./dom.js";
import { SECOND, stamp } from "./format.js";
import { frame, signIn, title } from "./frame.js";
import { eventsView } from "./views/events.js";
import { gpusView } from "./views/gpus.js";
import { hostsView } from "./views/hosts.js";
import { jobsView } from "./views/jobs.js";
import { momentPanel } from "./views/moment.js";
import { processesView } from "./views/processes.js";
import { usageView } from "./views/usage.js";

const THEME = "gpulore.theme";
const REFRESH_MS = 5 * SECOND;
const FLEET_REFRESH_MS = 30 * SECOND;
const RETRY_MS = 3 * SECOND;
const TYPING_PAUSE_MS = 300;
/** A view asks its questions, and then gives the function that draws it. @type {Map<string, (context: Context) => Promise<() => Child>>} */
const VIEWS = new Map(
  Object.entries({ jobs: jobsView, processes: processesView, usage: usageView, events: eventsView }),
);

const app = byId("app");
let newestRefresh = 0;
let timer = 0;
/** The address that is drawn. @type {State | null} */
let drawn = null;

async function refresh() {
  clearTimeout(timer);
  const thisRefresh = ++newestRefresh;
  try {
    const context = await gather();
    const { state } = context;
    const opening = context.manyHosts && !state.host && !state.uuid ? hostsView : gpusView;
    const [render, moment] = await Promise.all([
      (VIEWS.get(state.view ?? "") ?? opening)(context),
      momentPanel(context),
    ]);
    if (thisRefresh !== newestRefresh) return;
    charts.clear();
    // Without the moment's panel the page would be shorter, and jump.
    if (drawn?.at && !state.at) app.style.minHeight = `${scrollY + innerHeight}px`;
    update(app, frame(context, render(), moment));
    markCurrent();
    thinAxes();
    reveal(state);
    followRedraw();
    drawn = state;
    document.title = title(context);
    refreshAfter(context.status.answer?.fleet ? FLEET_REFRESH_MS : REFRESH_MS);
  } catch (error) {
    if (thisRefresh !== newestRefresh) return;
    const kind = error instanceof Interruption ? error.kind : "fault";
    if (kind === "sign-in") {
      app.replaceChildren(...signIn().childNodes);
      drawn = null;
      markCurrent();
      byId("token").focus();
      return;
    }
    markOutdated(kind);
    forget();
    refreshAfter(RETRY_MS);
    if (kind === "fault") throw error;
  }
}

/** Brings into view whatever has just been asked for. @param {State} state */
function reveal(state) {
  /** @param {...keyof State} names */
  const changed = (...names) => names.some((name) => drawn?.[name] !== state[name]);
  const isElsewhere = drawn && changed("view", "host", "uuid", "index", "page", "job");
  if (isElsewhere || (state.at && changed("at"))) app.style.minHeight = "";
  if (isElsewhere || (state.finding && changed("finding"))) scrollTo(0, 0);
  if (isElsewhere || changed("finding")) app.querySelector(".asked details")?.setAttribute("open", "");
  document.documentElement.style.scrollPaddingBottom = `${(app.querySelector(".moment")?.clientHeight ?? 0) + 24}px`;
  if (changed("metric")) app.querySelector(".metric.picked")?.scrollIntoView({ block: "nearest" });
  else if (state.at && changed("at")) app.querySelector(".chart:focus")?.scrollIntoView({ block: "nearest" });
}

/** @param {number} ms */
function refreshAfter(ms) {
  clearTimeout(timer);
  timer = setTimeout(() => (document.hidden || isDragging() ? refreshAfter(SECOND) : refresh()), ms);
}

function reload() {
  app.setAttribute("aria-busy", "true");
  refresh();
}

/** @param {Event} event */
function onChange({ target }) {
  if (!(target instanceof HTMLSelectElement)) return;
  const [by, gpu] = target.value.split(/:(.*)/);
  if (target.name === "host") go(toHost(target.value));
  else if (target.name === "gpu")
    go({ uuid: by === "uuid" ? gpu : null, index: by === "index" ? gpu : null, page: null, on: null });
  else go({ [target.name]: target.value, page: null });
}

/** The view follows what is typed, and one search is one step for the back button. @param {Event} event */
function onInput({ target }) {
  if (!(target instanceof HTMLInputElement) || (target.name !== "search" && target.name !== "price")) return;
  if (!current()[target.name]) history.pushState(null, "", link({}));
  amend({ [target.name]: target.value.trim(), page: null });
  app.setAttribute("aria-busy", "true");
  // A refresh that is under way would put the old text back.
  newestRefresh += 1;
  refreshAfter(TYPING_PAUSE_MS);
}

function closeRangePicker() {
  const picker = document.querySelector(".range[open]");
  if (picker?.matches(":focus-within")) picker.querySelector("summary")?.focus();
  picker?.removeAttribute("open");
  return Boolean(picker);
}

/** @param {SubmitEvent} event */
function onSubmit(event) {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  const values = [...form.querySelectorAll("input")].map((input) => input.value.trim());
  if (form.name === "range") {
    const [start, end] = values.map((local) => Date.parse(local)).sort((a, b) => a - b);
    closeRangePicker();
    return go({ ...toRange(stamp(start), stamp(Math.max(end, start + SECOND))), ...NO_MOMENT });
  }
  if (form.name === "sign-in") setToken(values[0].replace(/^Bearer\s+/i, ""));
  reload();
}

/** @param {HTMLButtonElement} button */
async function save(button) {
  button.setCustomValidity("");
  const problem = await download(button.dataset.url ?? "").catch(() => "the server does not answer");
  if (!problem) return;
  button.setCustomValidity(`Nothing was saved: ${problem}.`);
  button.reportValidity();
}

/** @param {MouseEvent} event */
function onClick({ target }) {
  if (!(target instanceof Element)) return;
  if (!target.closest(".range")) closeRangePicker();
  const action = target.closest("[data-action]")?.getAttribute("data-action");
  if (action === "sign-out") {
    setToken(null);
    reload();
  } else if (action === "download" && target instanceof HTMLButtonElement) {
    save(target);
  } else if (action === "theme") {
    const { dataset } = document.documentElement;
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
    localStorage.setItem(THEME, dataset.theme);
  }
}

/** Escape closes one thing at a time. @param {KeyboardEvent} event */
function onKey({ key, defaultPrevented }) {
  if (key === "Escape" && !defaultPrevented && !closeRangePicker() && current().at) go(NO_MOMENT);
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
watchCharts();
addEventListener("hashchange", reload);
addEventListener("resize", thinAxes);
document.addEventListener("change", onChange);
document.addEventListener("input", onInput);
document.addEventListener("submit", onSubmit);
document.addEventListener("click", onClick);
document.addEventListener("keydown", onKey);
watchServer(refresh);
reload();
