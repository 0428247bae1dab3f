//! What a column's heading says.
//!
//! nvidia-smi's names and gpulore's own are looked up. Any other is cut into words, and has a meaning only if every
//! word is known: `gpu_mem_used_mb` is read, but `gpu_mem_allocated_mb` is another quantity, and is not.

use std::collections::HashMap;
use std::sync::LazyLock;

use gpulore_model::{Metric, throttle};

/// Everyday names rank below nvidia-smi's, and among them those that say "GPU" come first.
pub const EVERYDAY_RANK: usize = 10;
const MAX_HEADING_BYTES: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Until its values show which of the next four it is.
    AnyTime,
    Stamp,
    Date,
    TimeOfDay,
    Elapsed,
    Host,
    /// Until its values show whether it is an index, a UUID, a bus id or a name.
    AnyGpu,
    Index,
    Uuid,
    BusId,
    GpuName,
    Serial,
    Driver,
    Pid,
    ProcessName,
    ProcessMemory,
    User,
    /// `rank` is 0 for the column that is preferred, where several hold one metric.
    Metric {
        metric: Metric,
        rank: usize,
    },
    /// `Active` or `Not Active`, for one bit of the throttle mask.
    ThrottleReason(u64),
    Ignored,
}

impl Role {
    pub fn is_data(self) -> bool {
        matches!(self, Self::Metric { .. } | Self::ThrottleReason(_) | Self::Pid)
    }

    pub fn metric(self) -> Option<Metric> {
        match self {
            Self::Metric { metric, .. } => Some(metric),
            Self::ProcessMemory => Some(Metric::MemoryUsed),
            _ => None,
        }
    }
}

const FIELDS: [(Role, &[&str]); 11] = [
    (Role::AnyTime, &["timestamp", "time"]),
    (Role::Host, &["host", "hostname", "node", "nodename", "server", "machine"]),
    (Role::Index, &["index", "gpu_index"]),
    (Role::Uuid, &["uuid", "gpu_uuid"]),
    (Role::BusId, &["pci.bus_id", "gpu_bus_id", "bus_id"]),
    (Role::GpuName, &["name", "gpu_name"]),
    (Role::Serial, &["serial", "gpu_serial"]),
    (Role::Driver, &["driver_version", "driver"]),
    (Role::Pid, &["pid", "process_id"]),
    (Role::ProcessName, &["process_name", "process", "command", "cmd"]),
    (Role::User, &["user", "username"]),
];

static ROLES: LazyLock<HashMap<String, Role>> = LazyLock::new(|| {
    let mut roles = HashMap::new();
    for (role, names) in FIELDS {
        roles.extend(names.iter().map(|name| (spelling(name), role)));
    }
    roles.extend(["usedmemory", "usedgpumemory"].map(|name| (name.into(), Role::ProcessMemory)));
    // A store counts the processes in the lists that it is given.
    for &metric in Metric::OF_GPUS.iter().filter(|&&metric| metric != Metric::ProcessCount) {
        let names = [metric.name()].into_iter().chain(metric.info().smi_columns.iter().copied());
        roles.extend(names.enumerate().map(|(rank, name)| (spelling(name), Role::Metric { metric, rank })));
    }
    for bit in (0..=throttle::DISPLAY_CLOCKS.ilog2()).map(|shift| 1 << shift) {
        for group in ["clocks_event_reasons", "clocks_throttle_reasons"] {
            roles.insert(spelling(&format!("{group}.{}", throttle::names(bit).concat())), Role::ThrottleReason(bit));
        }
    }
    roles
});

/// A name without its letter case and punctuation, which people and spreadsheets change.
pub fn spelling(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// `power.draw [W]` as its name and unit.
pub fn name_and_unit(heading: &str) -> (&str, &str) {
    let (name, unit) = heading.split_once(['[', '(']).unwrap_or((heading, ""));
    (name.trim(), unit.trim().trim_end_matches([']', ')']).trim())
}

/// The role of one of nvidia-smi's or gpulore's names.
pub fn listed_role(name: &str) -> Option<Role> {
    ROLES.get(&spelling(name)).copied()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    Gpu,
    /// The machine's own CPU, memory or disks.
    Host,
    Memory,
    /// Both of them.
    VideoMemory,
    Utilization,
    Usage,
    Used,
    Total,
    Max,
    Temperature,
    Power,
    Limit,
    Clock,
    Core,
    Fan,
    Encoder,
    Decoder,
    State,
    Time,
    Elapsed,
    Epoch,
    Utc,
    Id,
    Name,
    /// Adds nothing.
    Filler,
    Unit(&'static str),
    Number(u32),
    Unknown,
}

const VOCABULARY: [(Word, &[&str]); 41] = [
    (Word::Gpu, &["gpu", "nvidia", "nvml", "smi", "device", "card", "cuda"]),
    (Word::Host, &["cpu", "ram", "host", "system", "sys", "swap", "disk", "rss", "battery", "loadavg"]),
    (Word::Memory, &["memory", "mem"]),
    (Word::VideoMemory, &["vram", "gmem", "fb", "hbm"]),
    (Word::Utilization, &["utilization", "utilisation", "util", "utils", "load", "busy"]),
    (Word::Usage, &["usage", "use"]),
    (Word::Used, &["used", "draw", "consumption"]),
    (Word::Total, &["total", "tot", "capacity"]),
    (Word::Max, &["max"]),
    (Word::Temperature, &["temperature", "temp"]),
    (Word::Power, &["power", "pwr", "pow"]),
    (Word::Limit, &["limit", "cap"]),
    (Word::Clock, &["clock", "clocks", "clk", "freq", "frequency"]),
    (Word::Core, &["core", "sm", "graphics", "gr", "gfx", "compute"]),
    (Word::Fan, &["fan"]),
    (Word::Encoder, &["encoder", "enc"]),
    (Word::Decoder, &["decoder", "dec"]),
    (Word::State, &["pstate"]),
    (Word::Time, &["timestamp", "time", "stamp", "ts", "t", "date", "datetime", "unix", "iso", "wall", "local"]),
    (Word::Elapsed, &["elapsed", "rel", "relative", "since", "start"]),
    (Word::Epoch, &["epoch"]),
    (Word::Utc, &["utc", "gmt"]),
    (Word::Id, &["id", "idx", "index", "number", "num", "no"]),
    (Word::Name, &["name", "model", "product"]),
    (
        Word::Filler,
        &["current", "cur", "in", "of", "speed", "rate", "deg", "degrees", "avg", "average", "mean", "volatile"],
    ),
    (Word::Unit("%"), &["pct", "percent", "percentage", "perc"]),
    (Word::Unit("fraction"), &["fraction", "frac", "ratio"]),
    (Word::Unit("MiB"), &["mib", "mb"]),
    (Word::Unit("GiB"), &["gib", "gb"]),
    (Word::Unit("KiB"), &["kib", "kb"]),
    (Word::Unit("bytes"), &["bytes", "b"]),
    (Word::Unit("W"), &["w", "watts", "watt"]),
    (Word::Unit("mW"), &["mw", "milliwatts"]),
    (Word::Unit("C"), &["c", "celsius", "degc"]),
    (Word::Unit("F"), &["f", "fahrenheit"]),
    (Word::Unit("MHz"), &["mhz"]),
    (Word::Unit("GHz"), &["ghz"]),
    (Word::Unit("s"), &["s", "sec", "secs", "second", "seconds"]),
    (Word::Unit("ms"), &["ms", "millis"]),
    (Word::Unit("min"), &["min", "mins", "minutes"]),
    (Word::Unit("ns"), &["ns", "us"]),
];

/// The words of one run of letters, which may be several without a break, as in `memused`.
fn push_words(letters: &str, words: &mut Vec<Word>) {
    let vocabulary = || VOCABULARY.iter().flat_map(|(word, names)| names.iter().map(move |name| (*word, *name)));
    let mut rest = letters;
    while !rest.is_empty() {
        let fits = |name: &str| {
            name == rest && (name.len() > 1 || rest == letters) || name.len() > 2 && rest.starts_with(name)
        };
        let Some((word, name)) = vocabulary().filter(|(_, name)| fits(name)).max_by_key(|(_, name)| name.len()) else {
            return words.push(Word::Unknown);
        };
        words.push(word);
        rest = &rest[name.len()..];
    }
}

/// What a heading is made of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Words(Vec<Word>);

impl Words {
    pub fn of(heading: &str) -> Self {
        // Alone, such a letter is more likely a spreadsheet's name for a column than a unit.
        let is_a_letter = ["b", "c", "f", "w"].iter().any(|letter| heading.trim().eq_ignore_ascii_case(letter));
        if heading.len() > MAX_HEADING_BYTES || is_a_letter {
            return Self(vec![Word::Unknown]);
        }
        let mut text = heading.replace('%', " pct ").replace('℃', " c ");
        for unit in ["MiB", "GiB", "KiB", "MHz", "GHz", "mW"] {
            text = text.replace(unit, &format!(" {} ", unit.to_lowercase()));
        }
        let letters: Vec<char> = text.chars().collect();
        let continues = |a: &char, b: &char| {
            a.is_alphabetic() && b.is_alphabetic() && !(a.is_lowercase() && b.is_uppercase())
                || a.is_ascii_digit() && b.is_ascii_digit()
        };
        let mut words = Vec::new();
        for run in letters.chunk_by(continues).filter(|run| run[0].is_alphanumeric()) {
            let run = run.iter().collect::<String>().to_lowercase();
            match run.parse() {
                Ok(number) => words.push(Word::Number(number)),
                Err(_) => push_words(&run, &mut words),
            }
        }
        Self(words)
    }

    pub fn has(&self, word: Word) -> bool {
        self.0.contains(&word)
    }

    pub fn says_gpu(&self) -> bool {
        self.has(Word::Gpu) || self.has(Word::VideoMemory)
    }

    pub fn unit(&self) -> Option<&'static str> {
        self.0.iter().rev().find_map(|word| if let Word::Unit(unit) = word { Some(*unit) } else { None })
    }

    /// The GPU that a heading such as `gpu1_util` is about, in a log that has all its GPUs in one row.
    pub fn gpu(&self) -> Option<u32> {
        let mut numbers =
            self.0.iter().filter_map(|word| if let Word::Number(number) = word { Some(*number) } else { None });
        numbers.next().filter(|number| *number < 64 && self.has(Word::Gpu) && numbers.next().is_none())
    }

    /// Whether someone would expect it to be read.
    pub fn looks_like_a_reading(&self) -> bool {
        use Word::*;
        let measures = [Memory, VideoMemory, Utilization, Usage, Temperature, Power, Clock, Fan];
        !self.has(Host) && measures.into_iter().any(|word| self.has(word))
    }

    pub fn role(&self) -> Role {
        use Word::*;
        if self.0.iter().any(|word| matches!(word, Number(_))) && self.gpu().is_none() {
            return Role::Ignored;
        }
        let subjects = self.0.iter().filter(|word| !matches!(word, Gpu | Filler | Unit(_) | Number(_)));
        let mut subjects: Vec<Word> = subjects.map(|word| if *word == VideoMemory { Memory } else { *word }).collect();
        subjects.sort_unstable();
        subjects.dedup();
        let is_share = matches!(self.unit(), Some("%" | "fraction"));
        let is_size = matches!(self.unit(), Some("MiB" | "GiB" | "KiB" | "bytes"));
        let metric = match (&subjects[..], self.unit()) {
            ([Time | Elapsed | Epoch | Utc, rest @ ..], _)
                if !self.says_gpu() && rest.iter().all(|word| matches!(word, Elapsed | Epoch | Utc)) =>
            {
                return Role::AnyTime;
            }
            ([], Some("s" | "ms")) if !self.says_gpu() => return Role::AnyTime,
            ([], None) if self.has(Gpu) && self.gpu().is_none() => return Role::AnyGpu,
            ([Id], None) if self.gpu().is_none() => return Role::AnyGpu,
            ([Name], None) if self.has(Gpu) && self.gpu().is_none() => return Role::GpuName,
            ([Memory] | [Memory, Usage | Used] | [Memory, Usage, Used], _) if !is_share => Metric::MemoryUsed,
            ([] | [Used | Usage] | [Memory, Utilization], _) if is_size => Metric::MemoryUsed,
            ([Memory, Total | Max], _) if !is_share => Metric::MemoryTotal,
            ([Total], _) if is_size => Metric::MemoryTotal,
            ([Memory, Utilization], _) if !self.has(VideoMemory) => Metric::MemoryUtilization,
            ([Utilization | Usage] | [Utilization | Usage, Core], None | Some("%" | "fraction")) => {
                Metric::GpuUtilization
            }
            ([] | [Core], Some("%")) if self.has(Gpu) => Metric::GpuUtilization,
            ([Temperature] | [Temperature, Core], _) | ([], Some("C")) => Metric::Temperature,
            ([Memory, Temperature], _) => Metric::MemoryTemperature,
            ([Power] | [Usage | Used, Power], _) | ([] | [Used], Some("W" | "mW")) if !is_share => Metric::PowerDraw,
            ([Power, Limit] | [Max, Power], _) => Metric::PowerLimit,
            ([Memory, Clock], _) => Metric::MemoryClock,
            ([Clock] | [Clock, Core], _) | ([] | [Core], Some("MHz")) => Metric::SmClock,
            ([Fan], _) => Metric::FanSpeed,
            ([Encoder] | [Utilization | Usage, Encoder], _) => Metric::EncoderUtilization,
            ([Decoder] | [Utilization | Usage, Decoder], _) => Metric::DecoderUtilization,
            ([State], _) => Metric::PerformanceState,
            _ => return Role::Ignored,
        };
        let metric =
            if metric == Metric::MemoryUsed && self.unit() == Some("MHz") { Metric::MemoryClock } else { metric };
        Role::Metric { metric, rank: EVERYDAY_RANK + usize::from(!self.says_gpu()) }
    }
}
