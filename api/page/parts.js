// Pieces that several views share.

import { link, selecting, toGpu, toJob, toWindow } from "./address.js";
import { offers } from "./api.js";
import { h, svg } from "./dom.js";
import { figure, forPeople, gpuLabel, time } from "./format.js";
import { around } from "./zoom.js";

const MOST_PAGES = 200;
/** Notes that tell a program how to ask otherwise, which the page's own controls do. */
const FOR_PROGRAMS =
  /leave out index and uuid|raise limit|summed as "other"|seconds_by_flag|^Null for want|Steps were lengthened|give an instance's uuid/;

/** @param {string} title @param {...Child} body */
export const empty = (title, ...body) => h("div.empty", {}, h("h2", {}, title), body);

/** @param {Severity} severity @param {string} title @param {...Child} body */
export const notice = (severity, title, ...body) => h(`p.notice.${severity}`, {}, h("strong", {}, title), " ", body);

/** The API's messages begin in lower case and have no full stop. @param {string} text */
export const sentence = (text) =>
  forPeople(text.charAt(0).toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : "."));

/** Advice, with the commands that it quotes set apart. @param {string} text */
export const withCode = (text) =>
  forPeople(text)
    .split(/`([^`]+)`/)
    .map((part, place) => (place % 2 ? h("code", {}, part) : part));

/** @param {Outcome<unknown>} outcome @param {string} what */
export function failure({ problem = "", off }, what, wayOut = h("a.button", { href: "#" }, "Start over")) {
  return empty(`${what} cannot be shown`, h("p", {}, sentence(problem)), !off && wayOut);
}

/** For a window without samples: what the store holds instead. @param {Context} context */
export function noData({ status, state, shown }) {
  const oldest = status.answer?.oldest_sample_at;
  if (status.answer && !oldest) {
    const remedy = "Samples appear here as soon as a GPU is read. To look at an nvidia-smi log, run gpulore import.";
    return empty("Nothing has been recorded yet", h("p", {}, remedy));
  }
  return empty(
    "No samples in this window",
    shown &&
      !status.answer?.fleet &&
      h("p", {}, `The store holds ${time(shown.stored.start)} to ${time(shown.stored.end)}.`),
    state.window !== "all" && h("a.button", { href: link(toWindow("all")) }, "Show all that is stored"),
  );
}

/** What the answers say about themselves. @param {...Outcome<Envelope>} outcomes */
export function notesOf(...outcomes) {
  const all = new Set(outcomes.flatMap((outcome) => outcome.answer?.notes ?? []));
  return [...all].filter((note) => !FOR_PROGRAMS.test(note)).map(forPeople);
}

/** @param {...Outcome<Envelope>} outcomes */
export function notes(...outcomes) {
  return h(
    "ul.notes",
    { "aria-label": "Notes" },
    notesOf(...outcomes).map((note) => h("li", {}, note)),
  );
}

/** @param {([label: string, value: string, aside?: string] | false)[]} items */
export function tiles(items) {
  /** @param {[string, string, string?]} item */
  const tile = ([label, value, aside]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value, aside && h("small", {}, ` ${aside}`)));
  return h(
    "dl.tiles",
    {},
    items.map((item) => item && tile(item)),
  );
}

/**
 * A heading may begin with `>` for a column of figures. On a phone each row becomes a card with its headings inside.
 * @param {string[]} headings @param {Child[][]} rows
 */
export function table(headings, rows) {
  const classes = headings.map((heading) => (heading.startsWith(">") ? ".figure" : ""));
  const labels = headings.map((heading) => heading.replace(/^>/, ""));
  /** @param {Child[]} cells */
  const row = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell, column) => h(`td${classes[column]}`, { "data-label": labels[column] }, cell)),
    );
  const head = h(
    "tr",
    {},
    labels.map((label, column) => h(`th${classes[column]}`, { scope: "col" }, label)),
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(row)));
}

/** Parts of a whole, side by side, each with its class. @param {Record<string, number>} amounts */
export function bar(amounts, whole = 1) {
  let left = 0;
  const parts = Object.entries(amounts).map(([name, amount]) => {
    const share = amount / whole;
    left += share;
    return svg(`rect.${name}`, { x: `${100 * (left - share)}%`, width: `${100 * share}%`, height: "100%" });
  });
  return svg("svg.bar", { "aria-hidden": "true" }, parts);
}

/** A choice that sets one part of the address. @param {string} label @param {string} name @param {string[][]} options @param {string} chosen */
export function choice(label, name, options, chosen) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("label.choice", {}, h("span", {}, label), h("select", { name }, items));
}

/** @param {string} label @param {string | undefined} value */
export function search(label, value) {
  return h(
    "form",
    { role: "search" },
    h("input", { type: "search", name: "search", value, placeholder: label, "aria-label": label }),
  );
}

/** How many rows to ask for, to have the address's page of a list. @param {State} state @param {number} size */
export const rowsUpToPage = (state, size) =>
  size * Math.min(Math.max(Math.floor(Number(state.page)) || 1, 1), MOST_PAGES);

/**
 * The address's page of a list, and the way to the others.
 * @template Row @param {State} state @param {Row[]} all The list, at least up to that page.
 * @param {number} size @param {number} count The list's whole length.
 */
export function paged(state, all, size, count = all.length) {
  const asked = rowsUpToPage(state, size);
  const page = Math.max(1, Math.min(asked / size, Math.ceil(all.length / size)));
  const first = (page - 1) * size;
  const rows = all.slice(first, first + size);
  const last = first + rows.length;
  // The API's lists end somewhere.
  const isAtLimit = last === all.length && (last < asked || page === MOST_PAGES);
  const pager =
    count > size &&
    h(
      "nav.more",
      { "aria-label": "Pages" },
      h("a.button", { href: page > 1 && link({ page: page - 1 }) }, "Previous"),
      ` ${figure(first + 1)} to ${figure(last)} of ${figure(count)} `,
      h("a.button", { href: last < count && !isAtLimit && link({ page: page + 1 }) }, "Next"),
      last < count && isAtLimit && h("p", {}, "To see the rest, search or choose a shorter window."),
    );
  return { rows, pager };
}

/**
 * For a search that finds nothing in the window.
 * @param {string} title @param {{start: string, end: string | null}[]} elsewhere The matches in all that is stored.
 */
export function noMatch(title, elsewhere) {
  const latest = elsewhere.toSorted((a, b) => Date.parse(a.start) - Date.parse(b.start)).at(-1);
  if (!latest) return empty(title);
  const href = link(around(Date.parse(latest.start), latest.end === null ? null : Date.parse(latest.end)));
  const when = `The latest match outside it ran from ${time(latest.start)} to ${latest.end ? time(latest.end) : "now"}.`;
  return empty(`${title} in this window`, h("p", {}, when), h("a.button", { href }, "Show that time"));
}

/** @param {boolean | undefined} isPartial */
export const searchHint = (isPartial) =>
  isPartial && h("p.hint", {}, "This list is long, so far down it only a program, or a whole id or name, is found.");

/** @param {Context} context @param {Partial<Gpu>} gpu */
export function gpuLink({ manyHosts, state }, gpu) {
  const host = manyHosts && !state.host ? (gpu.host ?? "") : "";
  const label = gpuLabel(gpu);
  return label
    ? h("a.gpu-link", { href: link(toGpu(gpu)) }, `${host} ${label}`.trim())
    : h("span.quiet", {}, host || "Machine");
}

/**
 * The charts around a stretch of time, with its beginning picked.
 * @param {Partial<Gpu>} gpu @param {string} at @param {string | null} until Null if it goes on.
 * @param {number} [latest] The margin does not pass this time.
 */
export function toMoment(gpu, at, until, latest) {
  const range = around(Date.parse(at), until === null ? null : Date.parse(until), latest);
  return { ...toGpu({}), ...selecting(gpu), ...range, at };
}

/** @param {Process} process @returns {Partial<Gpu>} */
export const gpuOf = (process) => ({ host: process.host, index: process.gpu_index, uuid: process.gpu_uuid });

/** @param {Process} process */
export function processName({ name, script, pid }) {
  return h(
    "span.process",
    {},
    h("strong", {}, script ?? name ?? "unknown"),
    h("span.quiet", {}, ` ${script && name ? `${name} · ` : ""}pid\u00a0${pid}`),
  );
}

/** @param {Partial<Omit<Process, "host">>} process @param {string} [ran] A time in its life. */
export function owner({ user, namespace, pod, slurm_job: job, container_id: container, job_id: id }, ran) {
  const place = id?.startsWith("run:")
    ? id
    : job
      ? `Slurm job ${job}`
      : pod
        ? `pod ${namespace ? `${namespace}/` : ""}${pod}`
        : container && `container ${container.slice(0, 12)}`;
  const where = jobLink(id, ran, place || undefined) ?? h("span.quiet", {}, place);
  return h("span.owner", {}, user ?? (place ? "" : "owner unknown"), " ", where);
}

/**
 * A link to a job's page, if this server has one.
 * @param {string | null | undefined} id @param {string} [ran] A time in its life. @param {string} [text]
 */
export function jobLink(id, ran, text) {
  return id && offers("job") ? h("a.job-link", { href: link(toJob(id, ran)) }, text ?? id) : null;
}
