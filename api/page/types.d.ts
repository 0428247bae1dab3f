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
}

interface ProcessRecord extends Process {
  first_seen: string;
  last_seen: string;
  running: boolean | null;
  peak_memory_mib: Figure;
  peak_at: string | null;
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
}

interface Finding extends Gpu {
  kind: string;
  severity: Severity;
  since: string;
  ended_at: string | null;
  episodes: { since: string; ended_at: string | null }[];
  action: string | null;
  active: boolean;
  summary: string;
  evidence: Record<string, number>;
  advice: string;
}

interface Amounts {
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
    metrics: { name: string; unit: string; description: string }[];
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
  history: Stepped & { series: (Gpu & Columns & { metric: string })[] };
  "process-history": Stepped & { count: number; processes: ProcessRecord[] };
  events: Historical & { count: number; events: GpuEvent[] };
  usage: Historical & { total: Amounts; count: number; groups: (Amounts & Partial<Gpu> & { key: string | null })[] };
  diagnose: Historical & { verdict: string; findings: Finding[]; skipped: { check: string; reason: string }[] };
}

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
    | "limit"
    | "page",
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
  /** The physical GPUs of the address's host, or of all hosts, and how they are now. */
  gpus: Gpu[];
  live: Outcome<Answers["gpus"]>;
  /** Says where the window begins and ends, and which GPUs have history in it. A fleet's lists only some. */
  survey: Outcome<Answers["history"]>;
  hosts: string[];
  manyHosts: boolean;
  /** How long an answer about the window is good for. */
  freshMs: number;
}

interface Chart {
  label: string;
  start: number;
  end: number;
  firstStep: number;
  stepMs: number;
  columns: Columns;
  /** The least value at the chart's top edge. */
  top: number;
  format: (value: Figure | undefined) => string;
  events: GpuEvent[];
}
