// Finds the rows of a list by whatever they show. The API's filters each match one label, and most want it whole, so
// the page matches the head of the list itself, and uses those filters to reach the rows beyond.

/** A word may name its field, as in `user:ada`, or as rows do, as in `Slurm job 63680`. */
const FIELD = /(?<=^|\s)(?:slurm\s+)?(user|pod|job|container|(?:pid|gpu)(?=[:\s]+\d))(?::\s*|\s+)(?=\S)/gi;
const MATCHED_WHOLE = ["user", "pid", "gpu"];
/** The API is asked about this many of a search's words. */
const MOST_WORDS_ASKED = 3;

/** @typedef {{field: string | undefined, text: string}} Word */
/** @typedef {Record<string, (string | number | null | undefined)[]>} Fields */

/** @param {string} search @returns {Word[]} */
function wordsOf(search) {
  const words = search.replace(FIELD, "$1:").split(/[\s·,]+/);
  return words.filter(Boolean).map((word) => {
    const [, field, text = word] = /^(user|pod|job|pid|gpu|container):(.+)/i.exec(word) ?? [];
    return { field: field?.toLowerCase(), text };
  });
}

/** @param {Fields} fields @param {Word} word */
function has(fields, { field, text }) {
  const values = field ? (fields[field] ?? []) : Object.values(fields).flat();
  const texts = values.flatMap((value) => value?.toString().toLowerCase() ?? []);
  const wanted = text.toLowerCase();
  return field && MATCHED_WHOLE.includes(field) ? texts.includes(wanted) : texts.some((own) => own.includes(wanted));
}

/**
 * @template Row
 * @typedef {object} List
 * @property {(filter: Arguments) => Promise<Outcome<Listed<Row>>>} read
 * @property {(row: Row) => string} keyOf
 * @property {(row: Row) => Fields} fieldsOf
 * @property {(word: Word) => Arguments[]} filtersFor The API's filters that may find a word.
 */

/**
 * The rows that have every word of `search`.
 * @template Row @param {List<Row>} list @param {string} search
 * @returns {Promise<Outcome<Listed<Row>>>}
 */
export async function matching({ read, keyOf, fieldsOf, filtersFor }, search) {
  const head = await read({});
  if (!head.answer) return head;
  const words = wordsOf(search);
  const isPartial = head.answer.count > head.answer.rows.length;
  const filters = isPartial ? words.slice(0, MOST_WORDS_ASKED).flatMap(filtersFor) : [];
  const answers = [head, ...(await Promise.all(filters.map(read)))];
  const all = new Map(answers.flatMap(({ answer }) => answer?.rows ?? []).map((row) => [keyOf(row), row]));
  const rows = [...all.values()].filter((row) => words.every((word) => has(fieldsOf(row), word)));
  return { answer: { ...head.answer, count: rows.length, rows, isPartial } };
}

/** A user's name as it was typed, and as it is usually spelt. @param {string} text */
export const userFilters = (text) => [{ user: text }, { user: text.toLowerCase() }];
