// Says when the server is gone. A question may take long, so a hung server is told by a probe of its own.

import { byId, h, update } from "./dom.js";
import { SECOND, time } from "./format.js";
import { notice } from "./parts.js";

const PROBE_EVERY_MS = 3 * SECOND;
const PROBE_TIMEOUT_MS = 5 * SECOND;
const TROUBLES = {
  gone: "The server does not answer.",
  busy: "The server is busy.",
  fault: "The page could not be drawn.",
};

/** @type {number | null} */
let drawnAt = null;

/** @param {Node} [banner] */
function show(banner) {
  update(byId("connection"), h("div", {}, banner));
  byId("app").classList.toggle("outdated", Boolean(banner));
  byId("app").removeAttribute("aria-busy");
}

export function markCurrent() {
  drawnAt = Date.now();
  show();
}

/** @param {keyof typeof TROUBLES} trouble */
export function markOutdated(trouble) {
  const age = drawnAt !== null && `This is how things were at ${time(drawnAt, true)}. `;
  show(notice("critical", TROUBLES[trouble], age, "Trying again…"));
}

/** @param {() => void} onReturn */
export async function watchServer(onReturn) {
  let wasGone = false;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, PROBE_EVERY_MS));
    if (document.hidden) continue;
    const probe = fetch("healthz", { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) });
    const reply = await probe.catch(() => null);
    // A proxy that has lost the server answers with an error of its own.
    const isGone = !reply || reply.status >= 500;
    await reply?.text().catch(() => null);
    if (isGone) markOutdated("gone");
    else if (wasGone) onReturn();
    wasGone = isGone;
  }
}
