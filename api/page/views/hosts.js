// Many hosts: totals, the verdict, and a row for each host, the worst first.

import { link, toHost, toView, toWindow } from "../address.js";
import { ask } from "../api.js";
import { allOf } from "../context.js";
import { h, svg } from "../dom.js";
import { MINUTE, counted, gpuKey, gpuLabel, memory, percent, rounded, time, words } from "../format.js";
import { bar, notes, paged, search, table } from "../parts.js";
import { askTotals } from "./totals.js";
import { diagnose, verdictCard } from "./verdict.js";

const HOSTS_A_PAGE = 50;
const MOST_HOSTS = 2000;
/** Each host's span is a question of its own, so with more hosts it is not asked at every refresh. */
const FEW_HOSTS = 8;
const MOST_SQUARES = 16;
/** What is wrong now comes before what has ended. */
const RANK = { info: 0, warning: 2, critical: 4 };
const ENDED_RANK = 1;
const SILENT_RANK = 3;
const SOUND = ["ok", "asleep"];

/** @typedef {{name: string, gpus: Gpu[], devices: Device[], peaks: number[], busyHours: Figure, findings: Finding[]}} Host */

/** @param {Figure[]} values */
const known = (values) => values.filter((value) => value !== null);
/** @param {number[]} values */
const sum = (values) => (values.length ? values.reduce((a, b) => a + b) : null);
/** @param {Host} host */
const silent = (host) => host.devices.filter((device) => !SOUND.includes(device.status));
/** @param {Finding} finding */
const rankOf = ({ active, severity }) => (active ? RANK[severity] : Math.min(RANK[severity], ENDED_RANK));
/** @param {Host} host */
const rank = (host) => Math.max(silent(host).length ? SILENT_RANK : 0, ...host.findings.map(rankOf));

/** @param {Context} context @param {Finding[]} findings @param {Answers["usage"]["groups"]} usage */
function byHost({ hosts: names, gpus, live, survey }, findings, usage) {
  /** @type {Map<string | null, Host>} */
  const hosts = new Map(
    names.map((name) => [name, { name, gpus: [], devices: [], peaks: [], busyHours: null, findings: [] }]),
  );
  for (const gpu of gpus) hosts.get(gpu.host)?.gpus.push(gpu);
  for (const device of live.answer?.devices ?? []) hosts.get(device.host)?.devices.push(device);
  for (const { host, max = [] } of survey.answer?.series ?? []) hosts.get(host)?.peaks.push(...known(max));
  for (const group of usage) {
    const host = hosts.get(group.key);
    if (host) host.busyHours = group.busy_gpu_hours;
  }
  for (const finding of findings) hosts.get(finding.host)?.findings.push(finding);
  return [...hosts.values()].sort((a, b) => rank(b) - rank(a));
}

/** A square for each GPU, filled as high as it is busy. @param {Host} host */
function squares({ gpus, devices }) {
  const shown = gpus.slice(0, MOST_SQUARES).map((gpu, place) => {
    const device = devices.find((device) => gpuKey(device) === gpuKey(gpu));
    const [x, height] = [18 * place, 0.18 * (device?.gpu_utilization_percent ?? 0)];
    const isSilent = device && !SOUND.includes(device.status);
    return svg(
      "g",
      {},
      svg("title", {}, `${gpuLabel(gpu)}: ${isSilent ? device.status : percent(device?.gpu_utilization_percent)}`),
      svg(isSilent ? "rect.silent" : "rect.track", { x, width: 15, height: 18, rx: 2 }),
      svg("rect.busy", { x, y: 18 - height, width: 15, height, rx: 2 }),
    );
  });
  return svg(
    "svg.squares",
    { width: 18 * shown.length, height: 18, role: "img", "aria-label": counted(gpus.length, "GPU") },
    shown,
  );
}

/** @param {Host} host */
function state(host) {
  const serious = host.findings.filter(({ severity }) => severity !== "info").toSorted((a, b) => rankOf(b) - rankOf(a));
  const worst = serious.filter((finding) => serious.find(({ kind }) => kind === finding.kind) === finding);
  const flags = worst.map(({ kind, severity, active }) =>
    active ? h(`span.flag.${severity}`, {}, words(kind)) : h("span.flag.info", {}, `${words(kind)}, ended`),
  );
  if (silent(host).length)
    flags.unshift(h("span.flag.critical", {}, `${counted(silent(host).length, "GPU")} not reporting`));
  if (flags.length) return flags;
  return h(
    "span.quiet",
    {},
    host.devices.length ? "Reporting" : host.gpus.length ? "History only" : "No samples in this window",
  );
}

/** @param {Host} host */
function hostName({ name, gpus }) {
  const href = link({ ...toView(null), ...toHost(name), ...(gpus.length ? {} : toWindow("all")) });
  const model = gpus[0]?.name ? `${gpus.length} × ${gpus[0].name}` : counted(gpus.length, "GPU");
  return [h("a.host", { href }, name), gpus.length > 0 && h("div.quiet", {}, model)];
}

/** @param {Host} host */
function utilizationNow({ devices }) {
  const busy = known(devices.map((device) => device.gpu_utilization_percent));
  return percent(busy.length ? (sum(busy) ?? 0) / busy.length : null);
}

/** @param {Host} host */
function memoryNow({ devices }) {
  const used = sum(known(devices.map((device) => device.memory_used_mib)));
  const total = sum(known(devices.map((device) => device.memory_total_mib)));
  return [memory(used), used !== null && total !== null && bar({ memory: used / total })];
}

/** @param {Host} host @param {Historical | undefined} all */
const recorded = (host, all) =>
  all && [h("div", {}, time(all.start)), h("div", {}, ` to ${host.devices.length ? "now" : time(all.end)}`)];

/** @param {Context} context */
export async function hostsView(context) {
  const { when, live, status } = context;
  const [diagnosis, totals, usage] = await Promise.all([
    diagnose(context),
    askTotals(context, true),
    ask("usage", { ...when, group_by: "host", limit: MOST_HOSTS }),
  ]);
  const wanted = context.state.search?.toLowerCase() ?? "";
  const hosts = byHost(context, diagnosis.answer?.findings ?? [], usage.answer?.groups ?? []).filter((host) =>
    `${host.name} ${host.gpus[0]?.name ?? ""}`.toLowerCase().includes(wanted),
  );
  const { rows, pager } = paged(context.state, hosts, HOSTS_A_PAGE);
  // A fleet's survey has only some GPUs, and its backend would be asked too much for each host's span.
  const isStore = !status.answer?.fleet;
  const freshMs = rows.length > FEW_HOSTS ? MINUTE : undefined;
  const spans = await Promise.all(isStore ? rows.map((host) => allOf(host.name, freshMs)) : []);
  const hasLive = hosts.some((host) => host.devices.length > 0);
  /** @type {[string, (host: Host, place: number) => Child, boolean][]} */
  const all = [
    ["Host", hostName, true],
    ["State", state, true],
    ["GPUs now", (host) => host.devices.length > 0 && squares(host), hasLive],
    [">Utilization now", utilizationNow, hasLive],
    [">Memory now", memoryNow, hasLive],
    [">Peak utilization", ({ peaks }) => percent(peaks.length ? Math.max(...peaks) : null), isStore],
    [">Busy in window", (host) => rounded(host.busyHours, " h"), true],
    [">Recorded", (host, place) => recorded(host, spans[place].answer), isStore],
  ];
  const columns = all.filter(([, , isShown]) => isShown);
  return () => [
    verdictCard(context, diagnosis),
    totals.tiles(),
    h(
      "section.card.list.hosts",
      {},
      h("div.toolbar", {}, h("h2", {}, counted(hosts.length, "host")), search("Find a host", context.state.search)),
      table(
        columns.map(([heading]) => heading),
        rows.map((host, place) => columns.map(([, cell]) => cell(host, place))),
      ),
      pager,
    ),
    notes(live, usage),
  ];
}
