// Windows made from other windows. None reaches past what is stored, and one that ends now goes on following.

import { toRange } from "./address.js";
import { DAY, HOUR, MINUTE, SECOND, stamp } from "./format.js";

export const SHORTEST_ZOOM_MS = 2 * SECOND;
/** A cursor this near to the right edge means now. */
const EDGE_SHARE = 0.98;

/** A length as the API reads it. @param {number} ms */
function windowOf(ms) {
  const [unitMs, unit] = /** @type {const} */ ([
    [DAY, "d"],
    [HOUR, "h"],
    [MINUTE, "m"],
  ]).find(([unitMs]) => ms % unitMs === 0) ?? [SECOND, "s"];
  return `${ms / unitMs}${unit}`;
}

/**
 * The window `factor` times as long, in which the time `about` keeps its place.
 * @param {Zoomable} shown @param {number} factor @param {number} about
 * @returns {{shown: Zoomable, changes: Arguments}}
 */
export function zoomed(shown, factor, about = (shown.start + shown.end) / 2) {
  const { stored } = shown;
  const earliest = Math.min(stored.start, shown.start);
  const latest = Math.max(stored.end, shown.end);
  const wanted = Math.max(Math.round(((shown.end - shown.start) * factor) / SECOND) * SECOND, SHORTEST_ZOOM_MS);
  const share = (about - shown.start) / (shown.end - shown.start);
  const staysAtNow = shown.follows && (factor > 1 || share > EDGE_SHARE);
  const wantedEnd = staysAtNow ? latest : Math.ceil((about + (1 - share) * wanted) / SECOND) * SECOND;
  const end = Math.min(Math.max(wantedEnd, earliest + wanted), latest);
  const start = Math.max(end - wanted, earliest);
  const follows = end === latest && (shown.follows || stored.grows);
  const changes =
    follows && start > earliest
      ? { window: windowOf(wanted), start: null, end: null }
      : toRange(stamp(start), follows ? null : stamp(end));
  return { shown: { start, end, follows, stored }, changes };
}

/** @param {Zoomable} shown */
export const canZoomOut = ({ start, end, follows, stored }) => start > stored.start || (!follows && end < stored.end);

/**
 * The window that shows a stretch of time with some margin.
 * @param {number} start @param {number | null} end Null if it goes on.
 * @param {number} latest The margin does not pass this time.
 */
export function around(start, end, latest = Infinity) {
  const last = end ?? Date.now();
  const margin = Math.min(Math.max((last - start) / 4, 10 * MINUTE), 2 * HOUR);
  const until = Math.max(Math.min(last + margin, latest), last + SECOND);
  return toRange(stamp(start - margin), end !== null && until < Date.now() ? stamp(until) : null);
}
