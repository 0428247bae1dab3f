// Finds out what every view needs: the window, the moment, the hosts and the GPUs.

import { NO_MOMENT, amend, current } from "./address.js";
import { ask, discover } from "./api.js";
import { DAY, MINUTE, SECOND, gpuKey, stamp } from "./format.js";
import { around } from "./zoom.js";

/** How far a zoom goes back where the oldest sample is not known, as in a fleet. */
const LONGEST_HISTORY_MS = 400 * DAY;

/** Without a window in the address: the last day, or as much as there is. @param {Context["status"]} status */
function usualWindow({ answer }) {
  const { oldest_sample_at: oldest, newest_sample_at: newest } = answer ?? {};
  if (newest && Date.now() - Date.parse(newest) > DAY) return { window: "all" };
  const ageMs = Date.now() - Date.parse(oldest ?? "");
  return ageMs > 0 && ageMs < DAY && !answer?.fleet ? { start: oldest } : { window: "24h" };
}

/** A time without a zone is in the browser's, like all that the page shows. NaN for any other. @param {string} text */
function localTime(text) {
  if (/^\d{4}-\d\d-\d\d([T ][\d:.]+)?$/.test(text))
    return Date.parse(`${text.slice(0, 10)}T${text.slice(11) || "00:00"}`);
  const said = /^(?:(today|yesterday) )?([01]?\d|2[0-3])(?::([0-5]\d)(?::([0-5]\d))?)? ?(am|pm)?$/;
  const [, day, hour, minute, second, half] = said.exec(text.toLowerCase()) ?? [];
  if (half ? Number(hour) > 12 : !minute) return NaN;
  const at = new Date();
  const hours = half ? (Number(hour) % 12) + (half === "pm" ? 12 : 0) : Number(hour);
  at.setHours(hours, Number(minute ?? 0), Number(second ?? 0), 0);
  const isYesterday = day ? day === "yesterday" : at.getTime() > Date.now();
  return isYesterday ? at.setDate(at.getDate() - 1) : at.getTime();
}

/** Whether `text` is a time as the page writes it. @param {string} text */
const isStamp = (text) => /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)$/.test(text) && !Number.isNaN(Date.parse(text));

/** Rewrites the times that someone typed into the address, so that they mean the same later and elsewhere. */
async function settleTimes() {
  for (const name of /** @type {const} */ (["start", "end", "at"])) {
    const at = localTime(current()[name] ?? "");
    if (!Number.isNaN(at)) amend({ [name]: stamp(at) });
  }
  const { at } = current();
  if (!at || isStamp(at)) return;
  // The server reads more ways to write a time, such as "2h ago".
  const { answer } = await ask("history", { end: at, window: "1s", points: 1 });
  if (answer && current().at === at) amend({ at: answer.end });
}

/** The live list has a partitioned GPU's instances in its place. @param {Device} device @returns {Gpu} */
const physical = (device) =>
  device.is_mig ? { host: device.host, index: device.index, uuid: device.parent_gpu ?? null, name: null } : device;

/** @param {Gpu[]} gpus */
const hostsOf = (gpus) => [...new Set(gpus.flatMap((gpu) => gpu.host ?? []))];

/** @param {{start: string, end: string}} answer */
export const spanOf = ({ start, end }) => ({ start: Date.parse(start), end: Date.parse(end) });

/** All that a store holds of a host, or of all hosts. @param {string | undefined} host @param {number} [freshMs] */
export const allOf = (host, freshMs) => ask("history", { host, window: "all", points: 1 }, freshMs);

/** @param {State} state @returns {Promise<Context>} */
async function contextOf(state) {
  const status = await ask("status");
  const fleet = status.answer?.fleet ?? false;
  const { host, index, uuid, window, start, end } = state;
  /** @type {Arguments} */
  const when = window || start || end ? { window, start, end } : usualWindow(status);
  const [live, survey, ever, ofHost] = await Promise.all([
    ask("gpus", { host }),
    ask("history", { host, ...when, points: 1 }, fleet ? MINUTE : undefined),
    fleet ? ask("gpus", {}, MINUTE) : allOf(undefined),
    fleet ? null : allOf(host),
  ]);

  const present = [...(live.answer?.devices.map(physical) ?? []), ...(survey.answer?.series ?? [])];
  const gpus = [...new Map(present.map((gpu) => [gpuKey(gpu), gpu])).values()];
  const known = ever.answer && ("devices" in ever.answer ? ever.answer.devices : ever.answer.series);
  const hosts = hostsOf([...gpus, ...(known ?? [])]).sort((a, b) => a.localeCompare(b, undefined, { numeric: true }));
  const manyHosts = fleet || hostsOf(gpus).length > 1;

  const grows = live.answer?.devices.some((device) => device.status !== "unobserved") ?? false;
  const follows = when.window === "all" ? grows : !when.end && !(when.start && when.window);
  const all = ofHost?.answer ? spanOf(ofHost.answer) : { start: Date.now() - LONGEST_HISTORY_MS, end: Date.now() };
  const shown = survey.answer ? { ...spanOf(survey.answer), follows, stored: { ...all, grows } } : null;
  const moment = state.at && isStamp(state.at) ? state.at : undefined;
  const which = { host, index, uuid };
  return { state, status, which, when, follows, shown, moment, gpus, live, survey, hosts, manyHosts };
}

/** @param {Context} context */
function hasMomentOutside({ moment, shown, state }) {
  // A job's page has a window of its own.
  if (!moment || !shown || state.job) return false;
  return Date.parse(moment) < shown.start || (Date.parse(moment) > shown.end && !shown.follows);
}

/** A notification names a finding and its beginning. The window becomes that episode's, whatever has happened since. */
async function settleEpisode() {
  const address = location.hash;
  const { host, index, uuid, finding: kind, at = "", on, window, start, end } = current();
  if (!kind || !isStamp(at) || on || window || start || end) return;
  const since = Date.parse(at);
  const earlier = stamp(since - MINUTE);
  const asked = await ask("diagnose", { host, index, uuid, start: earlier });
  // A host is known by its GPUs, and one whose driver has never started has none.
  const { answer } = asked.answer || uuid || index ? asked : await ask("diagnose", { start: earlier });
  const alike = answer?.findings.filter((one) => one.kind === kind && (asked.answer || one.host === host)) ?? [];
  const episodes = alike.flatMap((finding) => finding.episodes);
  /** @param {{since: string}} episode */
  const distance = (episode) => Math.abs(Date.parse(episode.since) - since);
  const own = episodes.toSorted((a, b) => distance(a) - distance(b)).find((one) => distance(one) <= MINUTE);
  const until = own ? own.ended_at : at;
  const later = episodes.map((one) => Date.parse(one.since)).filter((next) => next > Date.parse(until ?? ""));
  const range = around(since, until ? Date.parse(until) : null, Math.min(...later) - SECOND);
  if (location.hash === address) amend({ ...range, host: !asked.answer && own ? null : host });
}

/** @returns {Promise<Context>} */
export async function gather() {
  await discover();
  await settleTimes();
  await settleEpisode();
  const address = location.hash;
  const context = await contextOf(current());
  if (!hasMomentOutside(context) || location.hash !== address) return context;
  // A window that someone chose stays, and the usual one moves to the moment.
  const { window, start, end } = context.state;
  const at = Date.parse(context.moment ?? "");
  amend(window || start || end ? NO_MOMENT : around(at, at));
  return contextOf(current());
}
