// The address holds all state, so that it can be pasted to a colleague and the back button undoes a zoom.

/** What belongs to one view, and is dropped on the way to another. */
const SETTINGS = "metric finding search sort group severity kinds page job ran compare price".split(" ");

/** @returns {State} */
export function current() {
  return Object.fromEntries([...new URLSearchParams(location.hash.slice(1))].filter(([, value]) => value));
}

/** The address with these changes; null removes a part. @param {Arguments} changes */
export function link(changes) {
  const parts = Object.entries({ ...current(), ...changes }).filter(([, value]) => value !== null && value !== "");
  const defined = parts.flatMap(([name, value]) => (value === undefined ? [] : [[name, String(value)]]));
  // A bare "#" would scroll to the top.
  return `#${new URLSearchParams(defined).toString().replaceAll("%3A", ":") || "/"}`;
}

/** @param {Arguments} changes */
export function go(changes) {
  location.hash = link(changes);
}

/** Changes the address with no step for the back button, and without drawing the page anew. @param {Arguments} changes */
export function amend(changes) {
  history.replaceState(null, "", link(changes));
}

export const NO_MOMENT = { at: null, on: null };

/** The change to another view. @param {string | null} view */
export const toView = (view) => ({ ...Object.fromEntries(SETTINGS.map((name) => [name, null])), view });

/**
 * A job's own page, which has the job's GPUs and window.
 * @param {string} job @param {string} [ran] A time in its life, which tells it from later jobs of its name.
 */
export function toJob(job, ran) {
  return { ...toView("jobs"), ...NO_MOMENT, job, ran, index: null, uuid: null, start: null, end: null };
}

/** @param {string | null} host */
export const toHost = (host) => ({ host, index: null, uuid: null, page: null, on: null });

/** The arguments that select one GPU, by its UUID where it has one, since indices can move. @param {Partial<Gpu>} gpu */
export const selecting = (gpu) => ({ host: gpu.host, uuid: gpu.uuid ?? null, index: gpu.uuid ? null : gpu.index });

/** @param {Partial<Gpu>} gpu */
export const toGpu = (gpu) => ({ ...toView(null), ...selecting(gpu), on: null });

/** @param {string} window */
export const toWindow = (window) => ({ window, start: null, end: null, ...NO_MOMENT });

/** @param {string} start @param {string | null} end */
export const toRange = (start, end) => ({ window: null, start, end });
