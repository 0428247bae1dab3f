// The parts of the API's answers that the page reads, and the page's own shared shapes.

type Figure = number | null;
type Severity = "info" | "warning" | "critical";
type Child = Node | string | null | undefined | false | Child[];
type Arguments = Record<string, string | number | null | undefined>;

interface Envelope {
  complete: boolean;
  notes: string[];
  simulated?: boolean;
}

interface Historical extends Envelope {
  resolution_seconds: Figure;
  start: string;
  end: string;
}

interface Stepped extends Historical {
  first_step_at: string;
  step_seconds: number;
}

interface Gpu {
  host: string | null;
  index: Figure;
  last_index?: number;
  uuid: string | null;
  name: string | null;
  is_mig?: boolean;
  parent_gpu?: string;
  mig_profile?: string | null;
}

interface Device extends Gpu {
  status: string;
  users?: string[] | null;
  allocated_to?: string[] | null;
  last_seen: string | null;
  gpu_utilization_percent: Figure;
  memory_used_mib: Figure;
  memory_total_mib: Figure;
}

interface Readings extends Device, Envelope {
  driver_version: string | null;
  cuda_version: string | null;
  pci_bus_id: string | null;
  throttle_reasons: string[] | null;
  unavailable: Record<string, string>;
  [field: string]: unknown;
}

interface Columns {
  min?: Figure[];
  mean: Figure[];
  max?: Figure[];
}

interface Series extends Columns {
  metric: string;
  seconds_by_flag?: Record<string, Figure[]>;
}

interface Statistics {
  samples: number;
  coverage: number;
  mean?: Figure;
  max?: Figure;
  increase?: Figure;
}

interface MetricInfo {
  name: string;
  unit: string;
  description: string;
  of_host?: boolean;
  is_counter?: boolean;
}

interface Process {
  host: string;
  pid: number;
  name: string | null;
  script: string | null;
  user: string | null;
  gpu_index: Figure;
  gpu_uuid: string | null;
  container_id: string | null;
  pod: string | null;
  namespace: string | null;
  slurm_job: string | null;
  job_id?: string;
}

interface ProcessRecord extends Process {
  first_seen: string;
  last_seen: string;
  running: boolean | null;
  peak_memory_mib: Figure;
  peak_at: string | null;
  last_memory_mib: Figure;
  growth_mib_per_hour: Figure;
  memory_mib: Figure[];
}

interface GpuEvent extends Gpu {
  at: string;
  ended_at: string | null;
  kind: string;
  severity: Severity;
  message: string;
  occurrences?: number;
  pid?: number;
  process_name?: string;
  script?: string | null;
  /** Set by the page, for an episode that has not ended. */
  ongoing?: boolean;
  job_id?: string;
}

interface Finding extends Gpu {
  id: string;
  kind: string;
  severity: Severity;
  since: string;
  ended_at: string | null;
  episodes: { since: string; ended_at: string | null }[];
  action: string | null;
  job_id?: string;
  active: boolean;
  summary: string;
  evidence: Record<string, number>;
  advice: string;
}

type Compared = "duration_seconds" | "mean_utilization_percent" | "peak_memory_mib" | "energy_kwh";

interface Job {
  job_id: string;
  name: string | null;
  user: string | null;
  host: string | null;
  hosts?: string[];
  gpu_indices: number[];
  started_at: string;
  ended_at: string | null;
  duration_seconds: number;
  outcome: string;
  exit_code?: Figure;
  gpu_hours: Figure;
  allocated_gpu_hours: Figure;
  unused_gpu_hours: Figure;
  account?: string;
  energy_kwh: Figure;
  mean_utilization_percent: Figure;
  peak_memory_mib: Figure;
}

interface JobGpu extends Gpu {
  mean_utilization_percent: Figure;
  peak_memory_mib: Figure;
  memory_total_mib: Figure;
  shared_with: string[];
}

interface Report extends Job, Historical {
  gpus: JobGpu[];
  time: Record<`${"startup" | "working" | "paused" | "idle_tail" | "unobserved"}_seconds`, Figure>;
  cpu: Record<"mean_cores" | "allowed_cores" | "peak_rss_mib" | `waiting_for_${"cpu" | "io"}_percent`, Figure> | null;
  bottleneck: { kind: string; evidence: string; advice: string };
  findings: (Omit<Finding, keyof Gpu | "evidence" | "episodes" | "active"> & { gpu_index: Figure; host?: string })[];
  comparison?: { job_id: string } & Record<Compared, { this: Figure; other: Figure; change_percent: Figure }>;
}

interface Amounts {
  allocated_gpu_hours: Figure;
  unused_gpu_hours: Figure;
  cost?: Figure;
  unused_cost?: Figure;
  held_gpu_hours: Figure;
  busy_gpu_hours: Figure;
  idle_gpu_hours: Figure;
  energy_kwh: Figure;
}

interface Answers {
  "openapi.json": { paths: Record<string, unknown> };
  status: Envelope & {
    version: string;
    collecting: boolean;
    fleet: boolean;
    interval_seconds: Figure;
    oldest_sample_at: string | null;
    newest_sample_at: string | null;
    store_bytes: Figure;
    sources: { name: string; ok: boolean; detail: string }[];
    metrics: MetricInfo[];
  };
  gpus: Envelope & { devices: Device[] };
  metrics: Readings;
  summary: Envelope & {
    device_count: number;
    ok_count: number;
    avg_gpu_utilization: Figure;
    total_memory_used_mib: Figure;
    total_memory_total_mib: Figure;
    max_temperature_celsius: Figure;
    total_power_draw_watts: Figure;
  };
  processes: Envelope & { processes: (Process & { memory_used_mib: Figure; sm_utilization_percent: Figure })[] };
  history: Stepped & { series: (Gpu & Series)[]; hosts?: ({ host: string } & Series)[] };
  stats: Historical & {
    gpus: (Gpu & { metrics: Record<string, Statistics> })[];
    overall?: { metric: string; mean?: number; max?: number }[];
  };
  "process-history": Stepped & { count: number; processes: ProcessRecord[] };
  jobs: Historical & { count: number; jobs: Job[] };
  job: Report;
  events: Historical & { count: number; events: GpuEvent[] };
  usage: Historical & { total: Amounts; count: number; groups: (Amounts & Partial<Gpu> & { key: string | null })[] };
  diagnose: Historical & { verdict: string; findings: Finding[]; skipped: { check: string; reason: string }[] };
}

/** A list, or its head. `isPartial` says that a search may have missed some rows. */
type Listed<Row> = Envelope & { count: number; rows: Row[]; isPartial?: boolean };

/** An answer, or why there is none. `off` is a question that this server does not offer. */
interface Outcome<T> {
  answer?: T;
  problem?: string;
  off?: boolean;
}

/** All that the address can hold. */
type State = Partial<
  Record<
    | "view"
    | "host"
    | "index"
    | "uuid"
    | "window"
    | "start"
    | "end"
    | "at"
    | "metric"
    | "search"
    | "sort"
    | "group"
    | "severity"
    | "kinds"
    | "on"
    | "finding"
    | "ran"
    | "page"
    | "job"
    | "compare"
    | "price",
    string
  >
>;

/** What every view starts from. */
interface Context {
  state: State;
  status: Outcome<Answers["status"]>;
  /** The arguments that select the address's GPUs, and its window. */
  which: Arguments;
  when: Arguments;
  /** Whether the window ends now, and so moves on. */
  follows: boolean;
  shown: Zoomable | null;
  /** The address's `at`, if that is a time. */
  moment: string | undefined;
  /** The physical GPUs of the address's host, or of all hosts, and how they are now. */
  gpus: Gpu[];
  live: Outcome<Answers["gpus"]>;
  /** Says where the window begins and ends, and which GPUs have history in it. A fleet's lists only some. */
  survey: Outcome<Answers["history"]>;
  hosts: string[];
  manyHosts: boolean;
}

interface Span {
  start: number;
  end: number;
}

/** A window, and all that is stored around it. */
interface Zoomable extends Span {
  follows: boolean;
  stored: Span & { grows: boolean };
}

interface Grid extends Zoomable {
  firstStep: number;
  stepMs: number;
}

/** What to draw, wherever in time that is. */
interface Plot {
  title: string;
  columns: Columns;
  /** The least value at the chart's top edge. */
  top: number;
  format: (value: Figure | undefined) => string;
}

/** One of several series on a chart. Its name is its class. */
interface Layer {
  name: string;
  title: string;
  values: Figure[];
  /** Where its top edge is drawn. A greater depth is further back. */
  heights: Figure[];
  depth: number;
}

interface Chart extends Grid, Omit<Plot, "title"> {
  /** Drawn in place of the columns, which then give only the scale and the gaps. */
  layers?: Layer[];
  label: string;
  /** The key of the GPU that a click on it singles out. */
  gpu?: string;
  events: GpuEvent[];
}
