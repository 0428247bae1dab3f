// The verdict and its findings.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { SECOND, counted, figure, gpuKey, inLocalTime, time, words } from "../format.js";
import { gpuLink, momentLink, notesOf, notice, sentence } from "../parts.js";

const FINDINGS_AT_FIRST = 6;
const MOST_FINDINGS = 200;

/** The default diagnosis has its own window, which begins no earlier than the recording. @param {Context} context */
export function diagnose({ which, when, state, freshMs }) {
  const isUsual = !state.window && !state.start && !state.end && when.window !== "all";
  return ask("diagnose", { ...which, ...(isUsual ? {} : when) }, Math.min(freshMs, 20 * SECOND));
}

/** @param {Context} context @param {Finding} finding */
function row(context, finding) {
  const { kind, severity, since, ended_at, active, summary, advice, action, evidence, episodes } = finding;
  const numbers = Object.entries(evidence).map(([name, value]) =>
    h("div", {}, h("dt", {}, words(name)), h("dd", {}, figure(value, "", 2))),
  );
  return h(
    `li.finding.${severity}`,
    {},
    h("span.where", {}, gpuLink(context, finding)),
    h(
      `details.${kind}`,
      {},
      h(
        "summary",
        {},
        h("strong.severity", {}, h("span.unseen", {}, `${severity}: `), words(kind)),
        h("span.what", {}, inLocalTime(summary)),
        h("span.since", {}, active ? h("b", {}, "ongoing") : "ended"),
      ),
      h(
        "div.more-detail",
        {},
        h("p", {}, action && action !== "none" && h("b.action", {}, `${words(action)}. `), advice),
        episodes.length > 1 &&
          h("p.episodes", {}, `The latest of ${counted(episodes.length, "episode")} in this window.`),
        h("dl.evidence", {}, numbers),
        h("a.button", { href: momentLink(finding, since, ended_at) }, `Show from ${time(since)}`),
      ),
    ),
  );
}

/** @param {Answers["diagnose"]} diagnosis */
function headline({ verdict, findings }) {
  const serious = findings.filter((finding) => finding.severity !== "info");
  const ongoing = serious.filter((finding) => finding.active).length;
  if (verdict === "OK") return "Nothing is wrong in this window";
  if (verdict === "INCOMPLETE") return "Nothing found, but not everything was observed";
  return `${counted(serious.length, "problem")}, ${ongoing ? `${figure(ongoing)} ongoing` : "none ongoing"}`;
}

/** @param {Context} context @param {Outcome<Answers["diagnose"]>} outcome */
export function verdictCard(context, { answer, problem, off }) {
  if (!answer) return h("div", { hidden: off }, notice("warning", "No verdict.", sentence(problem ?? "")));
  const listed = answer.findings.slice(0, MOST_FINDINGS);
  // An earlier case of the same problem on the same GPU can wait.
  const subjects = listed.map((finding) => `${finding.kind} ${gpuKey(finding)}`);
  const first = listed.filter((_, place) => subjects.indexOf(subjects[place]) === place).slice(0, FINDINGS_AT_FIRST);
  const rows = first.map((finding) => row(context, finding));
  const rest = listed.filter((finding) => !first.includes(finding)).map((finding) => row(context, finding));
  const reasons = [
    ...new Set([
      ...answer.skipped.map((skip) => `${words(skip.check)} was not checked: ${skip.reason}`),
      ...notesOf({ answer }),
    ]),
  ];
  const hidden = answer.findings.length - rows.length;
  const restTitle =
    rest.length < hidden ? `The next ${rest.length} of ${figure(hidden)} more` : `${figure(hidden)} more`;
  return h(
    `section.card.verdict.${answer.verdict.toLowerCase()}`,
    { "aria-label": "Verdict" },
    h(
      "div.headline",
      {},
      h("h2", {}, h("span.badge", {}, answer.verdict), " ", headline(answer)),
      reasons.length > 0 &&
        h(
          "details.reasons",
          {},
          h("summary", {}, counted(reasons.length, "note")),
          h(
            "ul",
            {},
            reasons.map((reason) => h("li", {}, reason)),
          ),
        ),
    ),
    h("ul.findings", {}, rows),
    rest.length > 0 && h("details.rest", {}, h("summary", {}, restTitle), h("ul.findings", {}, rest)),
  );
}
