// What surrounds every view: the header, the choice of host, GPU and window, and the footer.

import { link, toHost, toView, toWindow } from "./address.js";
import { hasToken, offers } from "./api.js";
import { h, svg } from "./dom.js";
import { MINUTE, duration, figure, forPeople, gpuLabel, time, timeParts } from "./format.js";
import { choice, notice, sentence } from "./parts.js";
import { canZoomOut, zoomed } from "./zoom.js";

const WINDOWS = ["15m", "1h", "6h", "24h", "7d", "30d", "all"];
/** Past this many, a GPU is picked from its host's view. */
const MOST_GPUS_LISTED = 64;
const ZOOM_OUT = 3;
const TYPED_YEARS = { min: "1970-01-02T00:00", max: "2999-12-31T00:00" };

const brand = () =>
  h("a.brand", { href: "#" }, h("img", { src: "page/icon.svg", alt: "", width: 24, height: 24 }), "gpulore");

/** Each view's name in the address, its title, and whether it is offered. @param {Context} context @returns {[string | null, string, boolean][]} */
function viewsOf({ state, manyHosts }) {
  return [
    [null, manyHosts && !state.host ? "Hosts" : "GPUs", true],
    ["jobs", "Jobs", offers("jobs")],
    ["processes", "Processes", offers("process-history")],
    ["usage", "Usage", offers("usage")],
    ["events", "Events", offers("events")],
  ];
}

/** For the browser's tab and history. @param {Context} context */
export function title(context) {
  const { state, gpus, hosts } = context;
  const view = viewsOf(context).find(([name]) => name === (state.view ?? null));
  const gpu = gpus.find(({ uuid, index }) => (state.uuid ? uuid === state.uuid : String(index) === state.index));
  const parts = state.job ? [state.job] : [(state.view || !gpu) && view?.[1], gpu && gpuLabel(gpu)];
  return [...parts, state.host ?? (hosts.length === 1 && hosts[0]), "gpulore"].filter(Boolean).join(" · ");
}

/** @param {Context} context */
function header(context) {
  const { state, status, live, survey } = context;
  const tabs = viewsOf(context).map(
    ([view, title, shown]) =>
      shown && h("a", { href: link(toView(view)), "aria-current": (state.view ?? null) === view && "page" }, title),
  );
  const halfMoon = svg(
    "svg",
    { viewBox: "0 0 16 16", width: 16, height: 16 },
    svg("circle", { cx: 8, cy: 8, r: 6.5 }),
    svg("path", { d: "M8 1.5a6.5 6.5 0 0 1 0 13z" }),
  );
  return h(
    "header",
    {},
    brand(),
    h("nav", { "aria-label": "Views" }, tabs),
    h(
      "div.tools",
      {},
      [status, live, survey].some(({ answer }) => answer?.simulated) && h("span.simulated", {}, "Simulated data"),
      hasToken() && h("button", { "data-action": "sign-out" }, "Sign out"),
      h(
        "button.theme",
        { "data-action": "theme", "aria-label": "Switch between light and dark", title: "Light or dark" },
        halfMoon,
      ),
    ),
  );
}

/** @param {Context} context */
function scope({ state, gpus, hosts, manyHosts }) {
  const names = [...new Set([...hosts, ...(state.host ? [state.host] : [])])];
  const hostOptions = [["", "All"], ...names.map((host) => [host, host])];
  const onlyHost = !state.host && !manyHosts ? gpus[0]?.host : null;
  const gpuOptions = gpus.map((gpu) => [gpu.uuid ? `uuid:${gpu.uuid}` : `index:${gpu.index}`, gpuLabel(gpu)]);
  const byIndex = gpus.find((gpu) => String(gpu.index) === state.index)?.uuid;
  const uuid = state.uuid ?? byIndex;
  const chosen = uuid ? `uuid:${uuid}` : state.index ? `index:${state.index}` : "";
  if (chosen && !gpuOptions.some(([value]) => value === chosen))
    gpuOptions.push([chosen, chosen.replace(/^\w+:/, "").slice(0, 12)]);
  const listsGpus = (state.host || !manyHosts) && gpuOptions.length > 1 && gpus.length <= MOST_GPUS_LISTED;
  return h(
    "div.scope",
    {},
    h("h1", { hidden: names.length > 1 && !onlyHost }, onlyHost ?? names[0] ?? "This machine"),
    names.length > 1 && choice("Host", "host", hostOptions, state.host ?? ""),
    listsGpus && choice("GPU", "gpu", [["", "All"], ...gpuOptions], chosen),
    !listsGpus && chosen && gpus.length > 1 && h("a.button", { href: link(toHost(state.host ?? null)) }, "All GPUs"),
  );
}

/** A time as a `datetime-local` field holds it. @param {number} at */
const asField = (at) => new Date(at - new Date(at).getTimezoneOffset() * MINUTE).toISOString().slice(0, 19);

/** @param {Context} context */
function windowPicker({ when, shown: span }) {
  const presets = WINDOWS.map((window) =>
    h(
      "a",
      { href: link(toWindow(window)), "aria-current": when.window === window && !when.start && !when.end && "true" },
      window,
    ),
  );
  const withSeconds = span !== null && span.end - span.start < 15 * MINUTE;
  /** @param {string} label @param {"start" | "end"} name */
  const field = (label, name) =>
    h(
      "label",
      {},
      label,
      h("input", {
        type: "datetime-local",
        step: 1,
        ...TYPED_YEARS,
        name,
        required: true,
        value: span && asField(span[name]),
      }),
    );
  return h(
    "div.when",
    {},
    h(
      "details.range",
      {},
      h(
        "summary.button",
        {},
        span
          ? `${time(span.start, withSeconds)} – ${span.follows ? "now" : time(span.end, withSeconds)}`
          : "Pick a range",
      ),
      h("form.card", { name: "range" }, field("From", "start"), field("To", "end"), h("button.primary", {}, "Show")),
    ),
    h("a.button", { href: span && canZoomOut(span) && link(zoomed(span, ZOOM_OUT).changes) }, "Zoom out"),
    h("nav.presets", { "aria-label": "Window" }, presets),
  );
}

/** Why there are no live values, or why nothing is being stored. @param {Context} context */
function warnings({ live, status, survey, state }) {
  if (live.problem && !live.off && (survey.answer || !state.host)) {
    const title = status.answer?.fleet ? "The backend does not answer." : "No live readings.";
    return notice("warning", title, sentence(live.problem));
  }
  const stopped = status.answer && !status.answer.collecting && !status.answer.fleet;
  return stopped && notice("warning", "Not recording.", forPeople(status.answer?.notes.join(" ") ?? ""));
}

/** @param {Context} context */
function footer({ status: { answer } }) {
  const zone = timeParts(Date.now(), { timeZoneName: "short" }).split(" ").at(-1);
  const facts = [
    answer && `gpulore ${answer.version}`,
    answer?.interval_seconds && `a sample every ${duration(answer.interval_seconds * 1000)}`,
    answer?.oldest_sample_at && `history since ${time(answer.oldest_sample_at)}`,
    answer?.store_bytes && `${figure(Math.ceil(answer.store_bytes / 1e6))} MB on disk`,
    `times in ${zone}`,
  ];
  const failing = answer?.sources.filter((source) => !source.ok) ?? [];
  return h(
    "footer",
    {},
    h("p", {}, facts.filter(Boolean).join(" · ")),
    failing.length > 0 &&
      h(
        "details.sources",
        {},
        h("summary", {}, `Sources with trouble: ${failing.length}`),
        h(
          "ul",
          {},
          failing.map((source) => h("li", {}, `${source.name}: ${forPeople(source.detail)}`)),
        ),
      ),
  );
}

/** @param {Context} context @param {Child} view @param {Child} moment */
export function frame(context, view, moment) {
  // A job has GPUs and a window of its own.
  const controls = h("div.controls", { hidden: Boolean(context.state.job) }, scope(context), windowPicker(context));
  const main = h("main", {}, controls, h("div.warnings", {}, warnings(context)), h("div.view", {}, view));
  return h("div", {}, header(context), main, footer(context), moment);
}

export function signIn() {
  const form = h(
    "form.card.sign-in",
    { name: "sign-in", method: "dialog" },
    brand(),
    h("h1", {}, "Sign in"),
    h("p.quiet", {}, "This server asks for a token from its --token-file. It is kept in this tab only."),
    h(
      "label",
      {},
      "Token",
      h("input", { type: "password", id: "token", required: true, autocomplete: "current-password" }),
    ),
    hasToken() && h("p.notice.critical", { role: "alert" }, "That token was not accepted."),
    h("button.primary", {}, "Sign in"),
  );
  return h("div", {}, h("main", {}, form));
}
