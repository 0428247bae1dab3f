// Who was allocated how many GPU-hours, held them, used them and left them unused.

import { link, toRange, toView } from "../address.js";
import { ask, offers, urlOf } from "../api.js";
import { h } from "../dom.js";
import { energy, forPeople, percent, rounded, stamp } from "../format.js";
import { bar, choice, failure, gpuLink, jobLink, noData, notes, paged, rowsUpToPage, table, tiles } from "../parts.js";
import { askOverTime } from "./usage-chart.js";

const GROUPS_A_PAGE = 25;
const MOST_DOWNLOADED = 10_000;
/** A smaller part of a sum may be no more than its rounding. */
const ROUNDING_SHARE = 0.001;
const MACHINES = [
  ["gpu", "GPU"],
  ["host", "Host"],
];
const OWNERS = [
  ["user", "User"],
  ["account", "Account"],
  ["job", "Job"],
  ["process", "Process"],
  ["container", "Container"],
  ["pod", "Pod"],
  ["namespace", "Namespace"],
  ["slurm_job", "Slurm job"],
];
const SORTS = [
  ["unused", "Unused"],
  ["held", "Held"],
  ["idle", "Idle"],
  ["energy", "Energy"],
];

/** What the key `unknown` stands for, where that is not simply an unknown owner. @type {Record<string, string>} */
const OUTSIDE = {
  account: "In no known account",
  container: "In no known container",
  pod: "In no known pod",
  namespace: "In no known namespace",
  slurm_job: "In no known Slurm job",
};

/** @param {Figure | undefined} value */
const hours = (value) => rounded(value, " h");
/** In the price's own currency. @param {Figure | undefined} value */
const money = (value) =>
  value?.toLocaleString(undefined, { minimumFractionDigits: 2, maximumFractionDigits: 2 }) ?? "–";

/** A column is left out where its total is not known. @type {[keyof Amounts, string, Chart["format"]][]} */
const COLUMNS = [
  ["allocated_gpu_hours", "Allocated", hours],
  ["held_gpu_hours", "Held", hours],
  ["busy_gpu_hours", "Busy", hours],
  ["idle_gpu_hours", "Idle", hours],
  ["unused_gpu_hours", "Unused", hours],
  ["energy_kwh", "Energy", energy],
  ["cost", "Cost", money],
  ["unused_cost", "Unused cost", money],
];

/** @typedef {Answers["usage"]["groups"][number]} Group */

/** The work that was done while the GPUs were held. A GPU can also be busy with nobody holding it. @param {Answers["usage"]} usage */
function busyWhileHeld({ total: { busy_gpu_hours: busy, held_gpu_hours: held, idle_gpu_hours: idle }, groups }) {
  if (busy === null || held === null || idle === null) return null;
  const unheld = groups.find(({ key }) => key === null)?.busy_gpu_hours ?? 0;
  return Math.max(0, Math.min(busy - unheld, held - idle));
}

/** A group's name, leading to its jobs where the page can find them. @param {string} grouping @param {string} key */
function named(grouping, key) {
  const name = forPeople(key);
  if (grouping === "job") return jobLink(key) ?? name;
  if (grouping === "slurm_job") return jobLink(`slurm:${key}`, undefined, name) ?? name;
  if (!["user", "pod"].includes(grouping) || !offers("jobs")) return name;
  return h("a", { href: link({ ...toView("jobs"), search: `${grouping}:${key}`, sort: "unused" }) }, name);
}

/** Whose a row is. @param {Context} context @param {string} grouping @param {Group} group @param {boolean} knowsProcesses */
function holder(context, grouping, group, knowsProcesses) {
  /** @param {string} name @param {string} meaning */
  const explained = (name, meaning) => [h("em", {}, name), h("div.quiet", {}, meaning)];
  if (group.key === null && group.held_gpu_hours === null)
    return explained("Not known", "no process list was recorded");
  if (group.key === null && !knowsProcesses)
    return explained("Nobody, or not known", "no compute process, or no list of them");
  if (group.key === null) return explained("Nobody", "no compute process: rest, or graphics");
  if (group.key === "unknown") return explained(OUTSIDE[grouping] ?? "Owner unknown", "jobs without that label");
  return [
    (grouping !== "gpu" || !group.host) && h("strong", {}, named(grouping, group.key), " "),
    group.host && gpuLink(context, group),
  ];
}

/** @param {Answers["usage"]} usage */
function totals(usage) {
  const { total } = usage;
  const { allocated_gpu_hours: allocated, held_gpu_hours: held, busy_gpu_hours: busy, idle_gpu_hours: idle } = total;
  /** @param {Figure} hours */
  const share = (hours) => (hours !== null && held ? `${percent((100 * hours) / held)} of held` : undefined);
  const whileHeld = busyWhileHeld(usage);
  const unheld = whileHeld === null ? 0 : (busy ?? 0) - whileHeld;
  return [
    tiles([
      typeof allocated === "number" && ["Allocated GPU-hours", rounded(allocated)],
      ["Held GPU-hours", rounded(held)],
      ["Busy GPU-hours", rounded(whileHeld ?? busy), share(whileHeld)],
      ["Idle GPU-hours", rounded(idle), share(idle)],
      ["Unused GPU-hours", rounded(total.unused_gpu_hours)],
      ["Energy", rounded(total.energy_kwh), "kWh"],
      typeof total.cost === "number" && ["Cost", money(total.cost), `${money(total.unused_cost)} unused`],
    ]),
    h(
      "p.hint.unheld",
      { hidden: unheld <= ROUNDING_SHARE * (busy ?? 0) },
      `Another ${rounded(unheld)} GPU-hours were busy with no compute process to be seen: graphics, or work in another container or without a process list.`,
    ),
  ];
}

/** A group's hours, in the parts of its bar. @param {Amounts} amounts */
function partsOf(amounts) {
  const busy = amounts.busy_gpu_hours ?? 0;
  const unused = amounts.unused_gpu_hours ?? 0;
  const taken = Math.max(amounts.allocated_gpu_hours ?? 0, amounts.held_gpu_hours ?? 0);
  return { busy, unused, taken: Math.max(0, taken - busy - unused) };
}

/** @param {Context} context @param {Answers["usage"]} usage @param {string[]} grouping Its name and its title. */
function ranking(context, { total, count, notes, groups: all }, [grouping, title]) {
  // Past the limit comes the sum of the rest.
  const groups = all.slice(0, rowsUpToPage(context.state, GROUPS_A_PAGE));
  const most = Math.max(...groups.map(partsOf).map(({ busy, taken, unused }) => busy + taken + unused)) || 1;
  const columns = COLUMNS.filter(([name]) => typeof total[name] === "number");
  const knowsProcesses = !notes.some((note) => note.includes("process list"));
  const page = paged(context.state, groups, GROUPS_A_PAGE, count);
  const rows = page.rows.map((row) => [
    holder(context, grouping, row, knowsProcesses),
    bar(partsOf(row), most),
    ...columns.map(([name, , format]) => format(row[name])),
  ]);
  const list = table([title, "", ...columns.map(([, heading]) => `>${heading}`)], rows);
  const keys = [
    h("span.key.busy", {}, "Busy"),
    h("span.key.unused", {}, "Unused"),
    h("span.key.taken", {}, "The rest"),
  ];
  list.querySelector("th:nth-child(2)")?.append(...keys);
  return [list, page.pager];
}

/** This month and the one before, on the browser's calendar. */
function months() {
  const today = new Date();
  /** @param {number} ago */
  const first = (ago) => stamp(new Date(today.getFullYear(), today.getMonth() - ago).getTime());
  return [
    h("a.button", { href: link({ ...toRange(first(0), null), page: null }) }, "This month"),
    h("a.button", { href: link({ ...toRange(first(1), first(0)), page: null }) }, "Last month"),
  ];
}

/** @param {State} state @param {Arguments} question */
function reportTools(state, question) {
  /** @param {string} text @param {Arguments} changes */
  const download = (text, changes) => {
    const url = urlOf("usage", { ...question, ...changes, limit: MOST_DOWNLOADED, format: "csv" });
    return h("button", { "data-action": "download", "data-url": url }, text);
  };
  const price = h("input", { type: "number", name: "price", min: 0, step: "any", value: state.price });
  return h(
    "div.report-tools",
    {},
    months(),
    h("label.choice", {}, h("span", {}, "Price of a GPU-hour"), price),
    download("Download CSV", {}),
    download("CSV by day", { group_by: "day", then_by: question.group_by, sort: null }),
  );
}

/**
 * By the address's grouping. Without one it is by user or, where no user is known, by job.
 * @param {Context} context @param {string[][]} groupings @param {string} sort @param {string | undefined} group
 * @returns {Promise<{grouping: string[], question: Arguments, outcome: Outcome<Answers["usage"]>}>}
 */
async function askRanking(context, groupings, sort, group = context.state.group) {
  const { state, which, when } = context;
  const grouping = groupings.find(([name]) => name === group) ?? groupings[0];
  const price = Number(state.price) > 0 ? state.price : null;
  const question = { ...which, ...when, group_by: grouping[0], sort, price_per_gpu_hour: price };
  const outcome = await ask("usage", { ...question, limit: rowsUpToPage(state, GROUPS_A_PAGE) });
  const keys = outcome.answer?.groups.flatMap(({ key }) => key ?? []);
  const namesNobody = !group && keys?.join() === "unknown";
  return namesNobody ? askRanking(context, groupings, sort, "job") : { grouping, question, outcome };
}

/** @param {Context} context */
export async function usageView(context) {
  const { state } = context;
  const groupings = offers("processes") || offers("process-history") ? [...OWNERS, ...MACHINES] : MACHINES;
  const sort = state.sort ?? SORTS[0][0];
  const [{ grouping, question, outcome }, overTime] = await Promise.all([
    askRanking(context, groupings, sort),
    askOverTime(context),
  ]);
  return () => {
    const { answer } = outcome;
    if (!answer) return failure(outcome, "Usage");
    const tools = reportTools(state, question);
    if (Object.values(answer.total).every((amount) => amount === null)) return [tools, noData(context)];
    const toolbar = h(
      "div.toolbar",
      {},
      h("h2", {}, sort === "unused" ? "Who wastes most" : "Who used the GPUs"),
      choice("Group by", "group", groupings, grouping[0]),
      choice("Sort by", "sort", SORTS, sort),
    );
    const meanings =
      "Allocated: set aside by Slurm or Kubernetes. Held: with a compute process. Busy: utilization times time. " +
      "Idle: held minus busy. Unused: whole minutes, held or allocated, with no work at all.";
    return [
      tools,
      totals(answer),
      overTime(),
      h("section.card.list.usage", {}, toolbar, ranking(context, answer, grouping)),
      h("p.hint", {}, meanings),
      notes(outcome),
    ];
  };
}
