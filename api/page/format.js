// Figures, times and names as people read them. An unknown figure is a dash, never 0.

export const SECOND = 1000;
export const MINUTE = 60 * SECOND;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;
const JOULES_PER_KWH = 3.6e6;

/** @param {Figure | undefined} value @param {string} unit @param {number} decimals */
export function figure(value, unit = "", decimals = 0) {
  if (value === null || value === undefined) return "–";
  return value.toLocaleString(undefined, { maximumFractionDigits: decimals }) + unit;
}

/** Three digits or so. @param {Figure | undefined} value @param {string} unit */
export function rounded(value, unit = "") {
  const size = Math.abs(value ?? 0);
  return figure(value, unit, size >= 100 ? 0 : size >= 1 ? 1 : size >= 0.1 ? 2 : 3);
}

/** @param {Figure | undefined} value */
export const percent = (value) => figure(value, "%");
/** @param {Figure | undefined} value */
export const celsius = (value) => figure(value, " °C");
/** @param {Figure | undefined} value */
export const watts = (value) => (value && value >= 10_000 ? rounded(value / 1000, " kW") : figure(value, " W"));

/** @param {Figure | undefined} value */
export const energy = (value) => rounded(value, " kWh");
/** @param {Figure | undefined} value */
export const seconds = (value) => (typeof value === "number" ? duration(value * SECOND) : "–");

/** Never in MiB, so that a column's figures compare at a glance. @param {Figure | undefined} mib */
export function memory(mib) {
  if (typeof mib !== "number") return "–";
  return Math.abs(mib) < 1024 ** 2 ? rounded(mib / 1024, " GiB") : rounded(mib / 1024 ** 2, " TiB");
}

/** @param {Figure | undefined} kib A second's. */
function traffic(kib) {
  if (typeof kib !== "number") return "–";
  const power = kib >= 1024 ** 2 ? 2 : kib >= 1024 ? 1 : 0;
  return rounded(kib / 1024 ** power, ` ${"KMG"[power]}iB/s`);
}

/** By the unit that ends a name. @type {Record<string, Chart["format"]>} */
const UNITS = {
  percent,
  celsius,
  watts,
  seconds,
  mib: memory,
  mib_per_hour: (value) => `${memory(value)}/h`,
  joules: (value) => energy(value && value / JOULES_PER_KWH),
  mhz: (value) => figure(value, " MHz"),
  kbps: traffic,
  mbps: (value) => traffic(value && value * 1024),
};

/** A metric or a piece of evidence: its name without the unit, and how to print its values. @param {string} name */
export function quantity(name) {
  const unit = Object.keys(UNITS).find((unit) => name.endsWith(`_${unit}`));
  /** @type {Chart["format"]} */
  const format = unit ? UNITS[unit] : (value) => rounded(value);
  return { title: words(unit ? name.slice(0, -unit.length - 1) : name), format };
}

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;

/** The two largest units. @param {number} ms */
export function duration(ms) {
  /** @type {[number, string][]} */
  const units = [
    [DAY, "d"],
    [HOUR, "h"],
    [MINUTE, "m"],
    [SECOND, "s"],
  ];
  const largest = units.findIndex(([size]) => ms >= size);
  if (largest < 0) return ms ? `${Math.round(ms)}ms` : "0s";
  const [[size, name], minor] = units.slice(largest);
  const rest = minor ? Math.floor((ms % size) / minor[0]) : 0;
  return `${Math.floor(ms / size)}${name}${rest ? ` ${rest}${minor[1]}` : ""}`;
}

/** @param {string | number} at @param {Intl.DateTimeFormatOptions} parts */
export const timeParts = (at, parts) => new Date(at).toLocaleString(undefined, { hourCycle: "h23", ...parts });

/** A local time, with its year where that is not this one. @param {string | number} at @param {boolean} withSeconds */
export function time(at, withSeconds = false) {
  const year = new Date(at).getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  const second = withSeconds ? "2-digit" : undefined;
  return timeParts(at, { year, month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second });
}

/** One of the API's sentences, with times, sizes and containers as the page shows them. @param {string} text */
export const forPeople = (text) =>
  text
    .replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, (at) => (Number.isNaN(Date.parse(at)) ? at : time(at)))
    .replace(/\b(\d+(?:\.\d+)?) (of|to) (?=[\d.]+ MiB)/g, (_, mib, word) => `${memory(Number(mib))} ${word} `)
    .replace(/\b(\d+(?:\.\d+)?) MiB\b(?!\/s)/g, (_, mib) => memory(Number(mib)))
    .replace(/\b(is|are) null\b/g, "$1 not known")
    .replace(/\b([0-9a-f]{12})[0-9a-f]{52}\b/g, "$1");

/** A time for the address, which means the same in every zone. @param {number} ms */
export const stamp = (ms) => new Date(Math.round(ms)).toISOString().replace(".000Z", "Z");

/** `memory_leak` as `Memory leak`. @param {string} name */
export function words(name) {
  const spaced = name
    .replaceAll("_", " ")
    .replace(/\b(gpus?|cpu|io|xid|ecc|mig|oom|sm|dram|tx|rx)\b/g, (word) => word.toUpperCase());
  const cased = spaced
    .replace("GPUS", "GPUs")
    .replace(/^others /, "others' ")
    .replace(/\bpcie\b/g, "PCIe")
    .replace(/\bnvlink\b/g, "NVLink");
  return cased.charAt(0).toUpperCase() + cased.slice(1);
}

/** @param {Partial<Gpu>} gpu */
export function gpuLabel(gpu) {
  const index = gpu.index ?? gpu.last_index;
  if (gpu.is_mig) return `MIG ${gpu.mig_profile ?? gpu.uuid?.slice(4, 12)}`;
  return typeof index !== "number" ? (gpu.uuid?.slice(0, 12) ?? "") : `GPU ${index}`;
}

/** Ascending indices in runs, such as `0-3`. @param {number[]} indices */
export function ranges(indices) {
  const firsts = indices.filter((index) => !indices.includes(index - 1));
  const lasts = indices.filter((index) => !indices.includes(index + 1));
  return firsts.map((first, run) => (first === lasts[run] ? String(first) : `${first}-${lasts[run]}`));
}

/** A GPU's identity. @param {Partial<Gpu>} gpu */
export const gpuKey = (gpu) => `${gpu.host}/${gpu.uuid ?? gpu.index ?? gpu.last_index}`;
