// Asks the public API. The token lives in this tab's session storage and travels only in a header.

const TOKEN = "gpulore.token";
const TIMEOUT_MS = 30_000;
/** The server answers only a few questions at once, and the page is not its only client. */
const MOST_AT_ONCE = 3;
const RETRIES_WHEN_BUSY = 2;
/** An answer about the past is used again for ten times as long as it took, so quick ones are always fresh. */
const KEPT_TIMES_ITS_COST = 10;
const SHORTEST_KEPT_MS = 1000;
const LONGEST_KEPT_MS = 30_000;
const LIVE = ["status", "gpus", "metrics", "summary", "processes"];

/** A failure that concerns every question, not just the one asked. */
export class Interruption extends Error {
  /** @param {"sign-in" | "gone" | "busy"} kind */
  constructor(kind) {
    super(kind);
    this.kind = kind;
  }
}

/** @type {Map<string, {until: number, outcome: Promise<Outcome<unknown>>}>} */
const remembered = new Map();
/** @type {((value?: unknown) => void)[]} */
const waiting = [];
let underWay = 0;
/** @type {Set<string> | null} */
let offered = null;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @param {string | null} token */
export function setToken(token) {
  if (token === null) sessionStorage.removeItem(TOKEN);
  else sessionStorage.setItem(TOKEN, token);
  forget();
}

export function forget() {
  remembered.clear();
  offered = null;
}

/** Learns which questions the server offers. */
export async function discover() {
  const { answer } = await ask("openapi.json", {}, 5 * 60_000);
  offered = answer ? new Set(Object.keys(answer.paths).map((path) => path.slice(path.lastIndexOf("/") + 1))) : null;
}

/** @param {keyof Answers} question */
export const offers = (question) => question === "openapi.json" || (offered?.has(question) ?? true);

/** @param {keyof Answers} question @param {Arguments} given */
export function urlOf(question, given) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(given)) {
    if (value !== null && value !== undefined) query.set(name, String(value));
  }
  return `api/v1/${question}${query.size ? "?" : ""}${query}`;
}

/**
 * @template {keyof Answers} Q
 * @param {Q} question @param {Arguments} given
 * @param {number} [freshMs] How long this answer may be used again, if that does not follow from its cost.
 * @returns {Promise<Outcome<Answers[Q]>>}
 */
export function ask(question, given = {}, freshMs = LIVE.includes(question) ? SHORTEST_KEPT_MS : undefined) {
  if (!offers(question)) return Promise.resolve({ off: true, problem: "This is switched off on this server." });
  const url = urlOf(question, given);
  const now = performance.now();
  for (const [key, { until }] of remembered) if (until <= now) remembered.delete(key);
  let entry = remembered.get(url);
  if (!entry) {
    const asked = inTurn(url);
    // While it is under way, a refresh waits for it rather than ask again.
    const made = { until: Infinity, outcome: asked.then(({ outcome }) => outcome) };
    asked.then(
      ({ outcome, tookMs }) => {
        const byCostMs = Math.min(Math.max(KEPT_TIMES_ITS_COST * tookMs, SHORTEST_KEPT_MS), LONGEST_KEPT_MS);
        made.until = outcome.answer ? performance.now() + (freshMs ?? byCostMs) : 0;
      },
      () => (made.until = 0),
    );
    remembered.set(url, made);
    entry = made;
  }
  return /** @type {Promise<Outcome<Answers[Q]>>} */ (entry.outcome);
}

/** @param {string} url */
async function inTurn(url) {
  if (underWay >= MOST_AT_ONCE) await new Promise((resolve) => waiting.push(resolve));
  else underWay += 1;
  try {
    const began = performance.now();
    const outcome = await outcomeOf(await request(url, RETRIES_WHEN_BUSY));
    return { outcome, tookMs: performance.now() - began };
  } finally {
    const next = waiting.shift();
    if (next) next();
    else underWay -= 1;
  }
}

/** @param {string} url @param {number} retries @returns {Promise<Response>} */
async function request(url, retries) {
  const token = sessionStorage.getItem(TOKEN);
  // A header cannot carry other characters, so such a token is wrong.
  if (token && /[^ -~]/.test(token)) throw new Interruption("sign-in");
  const headers = token ? { Authorization: `Bearer ${token}` } : undefined;
  const reply = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => null);
  if (!reply) throw new Interruption("gone");
  if (reply.status === 401) throw new Interruption("sign-in");
  if (reply.status === 429) {
    if (retries === 0) throw new Interruption("busy");
    const seconds = Math.min(Number(reply.headers.get("Retry-After")) || 1, 10);
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    return request(url, retries - 1);
  }
  return reply;
}

/** @param {Response} reply @returns {Promise<Outcome<unknown>>} */
async function outcomeOf(reply) {
  // Whatever is not JSON comes from a proxy that has lost the server.
  const body = await reply.json().catch(() => null);
  if (!body) throw new Interruption("gone");
  return reply.ok ? { answer: body } : { problem: String(body.detail ?? reply.statusText) };
}

/** Saves an answer as a file, which a link cannot do with a token. Gives the reason if there is none. @param {string} url */
export async function download(url) {
  const reply = await request(url, RETRIES_WHEN_BUSY);
  const name = /filename="(.+)"/.exec(reply.headers.get("Content-Disposition") ?? "")?.[1];
  if (!name) return (await outcomeOf(reply)).problem;
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(await reply.blob());
  link.click();
  URL.revokeObjectURL(link.href);
}
