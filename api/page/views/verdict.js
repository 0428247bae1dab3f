// The verdict and its findings.

import { link } from "../address.js";
import { ask } from "../api.js";
import { h } from "../dom.js";
import { counted, duration, figure, forPeople, gpuKey, quantity, time, words } from "../format.js";
import { gpuLink, jobLink, notesOf, notice, sentence, toMoment, withCode } from "../parts.js";

const FINDINGS_AT_FIRST = 6;
const MOST_FINDINGS = 200;

/** The default diagnosis has its own window, which begins no earlier than the recording. @param {Context} context */
export function diagnose({ which, when, state }) {
  const isUsual = !state.window && !state.start && !state.end && when.window !== "all";
  return ask("diagnose", { ...which, ...(isUsual ? {} : when) });
}

/** Whether the address names it, by its kind or its id. @param {State} state @param {Finding} finding */
const isAsked = (state, finding) => [finding.kind, finding.id].includes(state.finding ?? "");

/** @param {Finding} finding */
function lasted({ since, ended_at: ended }) {
  if (!ended) return `Since ${time(since)}.`;
  const ms = Date.parse(ended) - Date.parse(since);
  return ms > 0 ? `From ${time(since)}, for ${duration(ms)}.` : `At ${time(since, true)}.`;
}

/** @param {Context} context @param {Finding} finding */
export function findingRow(context, finding) {
  const { kind, severity, since, ended_at: ended, active, summary, advice, action, evidence, episodes } = finding;
  const numbers = Object.entries(evidence).map(([name, value]) => {
    const { title, format } = quantity(name);
    return h("div", {}, h("dt", {}, title), h("dd", {}, format(value)));
  });
  // A margin that reached a later episode would have the finding describe that one.
  const latest = context.follows || context.state.job ? undefined : context.shown?.end;
  const href = link({ ...toMoment(finding, since, ended, latest), finding: kind });
  return h(
    `li.finding.${severity}${isAsked(context.state, finding) ? ".asked" : ""}`,
    {},
    h("span.where", {}, gpuLink(context, finding)),
    h(
      `details.${kind}`,
      {},
      h(
        "summary",
        {},
        h("strong.severity", {}, h("span.unseen", {}, `${severity}: `), words(kind)),
        h("span.what", {}, forPeople(summary)),
        h("span.since", {}, active ? h("b", {}, "ongoing") : ended ? `ended ${time(ended)}` : "ended"),
      ),
      h(
        "div.more-detail",
        {},
        h("p", {}, action && action !== "none" && h("b.action", {}, `${words(action)}. `), withCode(advice)),
        h(
          "p.episodes.quiet",
          {},
          lasted(finding),
          episodes.length > 1 && ` It is the latest of ${counted(episodes.length, "episode")} in this window.`,
        ),
        numbers.length > 0 && h("dl.evidence", {}, numbers),
        h(
          "p.ways",
          {},
          h("a.button", { href }, `Show from ${time(since)}`),
          jobLink(finding.job_id, since, "The job's report"),
        ),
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
  /** @param {Finding} finding */
  const rank = (finding) => (!isAsked(context.state, finding) ? 2 : finding.since === context.moment ? 0 : 1);
  const listed = answer.findings.toSorted((a, b) => rank(a) - rank(b)).slice(0, MOST_FINDINGS);
  // An earlier case of the same problem on the same GPU can wait.
  const subjects = listed.map((finding) => `${finding.kind} ${gpuKey(finding)}`);
  const first = listed.filter((_, place) => subjects.indexOf(subjects[place]) === place).slice(0, FINDINGS_AT_FIRST);
  const rows = first.map((finding) => findingRow(context, finding));
  const rest = listed.filter((finding) => !first.includes(finding)).map((finding) => findingRow(context, finding));
  const reasons = [
    ...new Set([
      ...answer.skipped.map((skip) => `${words(skip.check)} was not checked: ${forPeople(skip.reason)}`),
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
