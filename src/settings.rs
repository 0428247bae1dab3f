//! The flags that commands share. Each is also a `GPULORE_*` variable.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use clap::Args;
use clap::builder::BoolishValueParser;
use gpulore_api::Tokens;
use gpulore_model::text::{bounded, inert, read_small_file};
use gpulore_model::time::{HOUR_MS, SECOND_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{Access, GpuFilter};
use gpulore_query::{Policy, Tools};

use crate::notifications::NotifySettings;

#[derive(Clone, Args)]
pub struct Settings {
    #[command(flatten, next_help_heading = "Where to ask")]
    pub source: SourceSettings,
    #[command(flatten, next_help_heading = "What may be seen")]
    pub access: AccessSettings,
    #[command(flatten, next_help_heading = RECORDING)]
    pub recording: RecordingSettings,
    #[command(flatten, next_help_heading = FLEET)]
    pub fleet: FleetSettings,
    /// Only `serve` has these flags, and hands them on to its recorder here.
    #[arg(skip)]
    pub notify: NotifySettings,
}

pub const RECORDING: &str = "Recording";
pub const FLEET: &str = "Fleet";

#[derive(Clone, Args)]
pub struct SourceSettings {
    /// The folder of the store [default: ~/.local/share/gpulore/<machine id>]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A simulated 8-GPU node with days of history, in a store of its own
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub demo: bool,
    /// The Unix socket of the store's owner [default: the system service's, else gpulore.sock in the data directory]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Ask the gpulore that serves this address, such as https://node7:4780
    #[arg(long)]
    pub url: Option<String>,
    /// Bearer tokens, one a line. A server accepts any of them, and a client sends the first
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// A certificate authority (PEM) to trust for --url
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Args)]
pub struct AccessSettings {
    /// The indices or UUIDs of the GPUs to watch. The rest are never sampled or shown [default: all]
    #[arg(long, value_name = "LIST")]
    gpus: Option<GpuFilter>,
    /// Record and show no process, stored ones included
    #[arg(long, value_parser = BoolishValueParser::new())]
    no_processes: bool,
    /// The tools to offer. The others do not exist on any surface [default: all]
    #[arg(long, value_name = "LIST")]
    tools: Option<Tools>,
    /// Append a JSON line for each call, with its answer, to this file [default: a server's stderr, without answers]
    #[arg(long, value_name = "FILE")]
    pub audit_log: Option<PathBuf>,
}

#[derive(Clone, Args)]
pub struct RecordingSettings {
    /// The time between readings, from 100ms to 1h
    #[arg(long = "interval", value_name = "DURATION", default_value = "1s", value_parser = duration(100, HOUR_MS))]
    pub interval_ms: i64,
    /// The most that a crash or a power cut can lose
    #[arg(long = "flush-interval", value_name = "DURATION", default_value = "5s", value_parser = duration(100, HOUR_MS))]
    pub flush_interval_ms: i64,
    /// How long raw samples are kept. Saved in the store [default: 30d]
    #[arg(long = "retention", value_name = "DURATION", value_parser = duration(SECOND_MS, i64::MAX))]
    pub retention_ms: Option<i64>,
    /// How long hourly summaries, events and process records are kept. Saved in the store [default: 400d]
    #[arg(long = "summary-retention", value_name = "DURATION", value_parser = duration(SECOND_MS, i64::MAX))]
    pub summary_retention_ms: Option<i64>,
    /// The cap on the store's allocated bytes; the oldest raw samples go first. Saved in the store [default: 2GiB]
    #[arg(long = "max-size", value_name = "SIZE", value_parser = size)]
    pub max_bytes: Option<u64>,
    /// The host in answers and exports. Changing it keeps the history [default: the machine's]
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    host_name: Option<String>,
    /// NVML's library [default: the loader's path, then where Colab, WSL, GKE and the GPU Operator put it]
    #[arg(long, value_name = "FILE")]
    pub nvml_lib: Option<PathBuf>,
    /// Where the owners of processes are read
    #[arg(long, value_name = "DIR", default_value = "/proc")]
    pub proc_root: PathBuf,
    /// Leave idle GPUs that can suspend alone, which saves a laptop's battery. auto: on a machine with a battery
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    let_gpus_sleep: When,
    /// Where batteries and the GPUs' power states are read
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    pub sys_root: PathBuf,
    /// Where XIDs are read: the device, or a growing file in its format
    #[arg(long, value_name = "FILE", default_value = "/dev/kmsg")]
    pub kernel_log: PathBuf,
    /// Where the names of pods are read
    #[arg(long, value_name = "DIR", default_value = "/var/log/pods")]
    pub pod_log_dir: PathBuf,
    /// Where Slurm's prolog lists allocations: a file for each GPU, with `JOBID [UID [ACCOUNT]]` for each job
    #[arg(long, value_name = "DIR")]
    pub allocation_dir: Option<PathBuf>,
    /// A line there that is older counts only while its job has a process on a GPU. Give it more than the longest job
    #[arg(long = "allocation-max-age", value_name = "DURATION", default_value = "14d", value_parser = duration(SECOND_MS, i64::MAX))]
    pub allocation_max_age_ms: i64,
    /// The kubelet's socket for allocations, usually /var/lib/kubelet/pod-resources/kubelet.sock
    #[arg(long, value_name = "PATH")]
    pub pod_resources_socket: Option<PathBuf>,
    /// The time that one exported point stands for. With --fleet-url, the step that the nodes use
    #[arg(long = "otlp-step", value_name = "DURATION", default_value = "15s", value_parser = duration(SECOND_MS, HOUR_MS))]
    pub otlp_step_ms: i64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum When {
    Auto,
    Always,
    Never,
}

#[derive(Clone, Args)]
pub struct FleetSettings {
    /// Answer from this Prometheus-compatible backend instead of the local store
    #[arg(long, value_name = "URL")]
    pub fleet_url: Option<String>,
    /// Whose series are read there. auto is gpulore's if there are any, else dcgm-exporter's
    #[arg(long, value_name = "SCHEMA", default_value = "auto", value_parser = ["auto", "gpulore", "dcgm"])]
    pub fleet_schema: String,
    /// How long a silent GPU there counts as current
    #[arg(long = "fleet-stale-after", value_name = "DURATION", default_value = "2m", value_parser = duration(SECOND_MS, 24 * HOUR_MS))]
    pub fleet_stale_after_ms: i64,
    /// The longest wait for one of the backend's replies
    #[arg(long = "fleet-timeout", value_name = "DURATION", default_value = "30s", value_parser = duration(100, HOUR_MS))]
    pub fleet_timeout_ms: i64,
    /// A file that holds the backend's bearer token
    #[arg(long, value_name = "FILE")]
    pub fleet_token_file: Option<PathBuf>,
    /// A file that holds user:password for the backend
    #[arg(long, value_name = "FILE")]
    pub fleet_basic_auth_file: Option<PathBuf>,
    /// The tenant, sent as X-Scope-OrgID
    #[arg(long, value_name = "NAME")]
    pub fleet_tenant: Option<String>,
    /// A certificate authority (PEM) to trust for the backend
    #[arg(long, value_name = "FILE")]
    pub fleet_ca_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkSettings {
    /// The address to serve on. Any but a loopback one needs --token-file or --insecure-no-auth
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:4780", value_parser = address)]
    pub listen: SocketAddr,
    /// Let anyone who can reach --listen read everything
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub insecure_no_auth: bool,
    /// Serve HTTPS with this certificate chain (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Host names to accept besides localhost and IP addresses
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub allowed_hosts: Vec<String>,
}

impl AccessSettings {
    pub fn policy(&self) -> Policy {
        let access = Access { gpus: self.gpus.clone(), hide_processes: self.no_processes };
        Policy { tools: self.tools.unwrap_or_default(), access }
    }
}

impl RecordingSettings {
    pub fn lets_gpus_sleep(&self) -> bool {
        match self.let_gpus_sleep {
            When::Auto => gpulore_collector::has_battery(&self.sys_root),
            When::Always => true,
            When::Never => false,
        }
    }

    pub fn host_name(&self) -> String {
        self.host_name.clone().unwrap_or_else(machine_name)
    }
}

impl SourceSettings {
    pub fn tokens(&self) -> anyhow::Result<Option<Tokens>> {
        let read =
            |path: &Path| Tokens::parse(&read_small_file(path)?).map_err(|why| format!("{}: {why}", path.display()));
        self.token_file.as_deref().map(read).transpose().map_err(|why| anyhow!("--token-file: {why}"))
    }
}

pub fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The Slurm job that this process runs in, which may hide the GPUs of other jobs from it.
pub fn own_slurm_job() -> Option<String> {
    std::env::var("SLURM_JOB_ID").ok().filter(|job| !job.is_empty())
}

pub fn duration(least_ms: i64, most_ms: i64) -> impl Fn(&str) -> Result<i64, String> + Clone {
    move |text| match parse_duration_ms(text).map_err(|error| error.to_string())? {
        ms if ms < least_ms => Err(format!("the least is {}", format_duration_ms(least_ms))),
        ms if ms > most_ms => Err(format!("the most is {}", format_duration_ms(most_ms))),
        ms => Ok(ms),
    }
}

fn size(text: &str) -> Result<u64, String> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().map_err(|_| "write a size like 500MiB or 2GiB")?.as_u64();
    if bytes >= 1_000_000 { Ok(bytes) } else { Err("the least is 1MB; write the unit too, as in 2GiB".into()) }
}

fn host_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let is_plain = !name.is_empty() && inert(&bounded(name)) == name;
    if is_plain { Ok(name.into()) } else { Err("a host name is 1 to 128 printable characters".into()) }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let port_alone = text.parse().ok().map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let resolved = port_alone.or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6));
    resolved.ok_or_else(|| "write an address and a port, like 127.0.0.1:4780, 0.0.0.0:4780 or [::1]:4780".into())
}

/// Why this process has opened a store, which decides whether it records, logs and serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Serve,
    Mcp,
    /// Records as `Mcp` does, for a command whose stderr is no log.
    Quiet,
    /// Records nothing, and changes nothing.
    OneCommand,
    /// One command that changes the store, such as an import.
    Change,
    /// Records for the moment that `gpulore health` or `gpulore free` takes.
    HealthCheck,
}

impl Role {
    pub fn stays(self) -> bool {
        matches!(self, Self::Serve | Self::Mcp | Self::Quiet)
    }

    pub fn records(self) -> bool {
        !matches!(self, Self::OneCommand | Self::Change)
    }
}
