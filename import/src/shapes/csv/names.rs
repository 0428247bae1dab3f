//! What a column's heading says.
//!
//! nvidia-smi's names and gpulore's own are looked up. Any other is cut into words, and has a meaning only if every
//! word is known: `gpu_mem_used_mb` is read, but `gpu_mem_allocated_mb` is another quantity, and is not.

use std::collections::HashMap;
use std::sync::LazyLock;

use gpulore_model::{Metric, throttle};

/// Everyday names rank below nvidia-smi's.
pub const EVERYDAY_RANK: usize = 10;
const MAX_HEADING_BYTES: usize = 200;
/// Each with its milliseconds.
const TIME_UNITS: [(&str, f64); 7] =
    [("ns", 1e-6), ("us", 1e-3), ("ms", 1.0), ("s", 1e3), ("min", 60e3), ("h", 3600e3), ("days", 86_400e3)];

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

/// The role of a cell that is a GPU's UUID or its bus id, whatever its heading says.
pub fn role_of_id(cell: &str) -> Option<Role> {
    let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    match cell.split([':', '.']).collect::<Vec<_>>()[..] {
        _ if cell.starts_with("GPU-") || cell.starts_with("MIG-") => Some(Role::Uuid),
        [domain, bus, device, function] if domain.len() >= 4 && function.len() == 1 => {
            [domain, bus, device, function].into_iter().all(is_hex).then_some(Role::BusId)
        }
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Word {
    Gpu,
    /// The machine's own CPU, memory or disks.
    Host,
    /// The machine's memory, unless the heading says that it is the GPU's.
    Ram,
    Memory,
    /// Both of them.
    VideoMemory,
    Utilization,
    Usage,
    Used,
    Total,
    Max,
    Average,
    Speed,
    Rate,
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
    /// Of a process in a distributed job, which has a GPU to itself.
    Rank,
    Name,
    /// Adds nothing.
    Filler,
    Unit(&'static str),
    Number(u32),
    Unknown,
}

const VOCABULARY: [(Word, &str); 49] = [
    (Word::Gpu, "gpu nvidia nvml smi device card cuda 显卡"),
    (Word::Host, "cpu host system sys swap disk rss battery loadavg 系统"),
    (Word::Ram, "ram 内存"),
    (Word::Memory, "memory mem"),
    (Word::VideoMemory, "vram gmem fb hbm 显存"),
    (Word::Utilization, "utilization utilisation util utils load busy activity 利用率 使用率 占用率"),
    (Word::Usage, "usage use"),
    (Word::Used, "used draw consumption consumed occupied 已用 使用 使用量 占用"),
    (Word::Total, "total tot capacity 总 总量"),
    (Word::Max, "max"),
    (Word::Average, "avg average mean"),
    (Word::Speed, "speed"),
    (Word::Rate, "rate"),
    (Word::Temperature, "temperature temp 温度"),
    (Word::Power, "power pwr pow wattage 功率 功耗"),
    (Word::Limit, "limit cap"),
    (Word::Clock, "clock clocks clk freq frequency"),
    (Word::Core, "core sm graphics gr gfx compute"),
    (Word::Fan, "fan"),
    (Word::Encoder, "encoder enc"),
    (Word::Decoder, "decoder dec"),
    (Word::State, "pstate"),
    (Word::Time, "timestamp time stamp ts t date datetime unix iso wall local monotonic 时间 时间戳"),
    (Word::Elapsed, "elapsed rel relative since start offset runtime"),
    (Word::Epoch, "epoch"),
    (Word::Utc, "utc gmt"),
    (Word::Id, "id idx index number num no 编号"),
    (Word::Rank, "rank"),
    (Word::Name, "name model product 名称"),
    (Word::Filler, "current cur in of deg degrees volatile instant hh mm ss hms"),
    (Word::Unit("%"), "pct percent percentage perc"),
    (Word::Unit("fraction"), "fraction frac ratio"),
    (Word::Unit("MiB"), "mib mb"),
    (Word::Unit("GiB"), "gib gb"),
    (Word::Unit("KiB"), "kib kb"),
    (Word::Unit("bytes"), "bytes b"),
    (Word::Unit("W"), "w watts watt"),
    (Word::Unit("mW"), "mw milliwatts"),
    (Word::Unit("C"), "c celsius degc"),
    (Word::Unit("F"), "f fahrenheit"),
    (Word::Unit("MHz"), "mhz"),
    (Word::Unit("GHz"), "ghz"),
    (Word::Unit("ns"), "ns nanos nanoseconds"),
    (Word::Unit("us"), "us µs μs usec micros microseconds"),
    (Word::Unit("ms"), "ms msec millis milliseconds"),
    (Word::Unit("s"), "s sec secs second seconds 秒"),
    (Word::Unit("min"), "m min mins minute minutes"),
    (Word::Unit("h"), "h hr hrs hour hours"),
    (Word::Unit("days"), "days"),
];

/// The words of one run of letters, which may be several without a break, as in `memused`.
fn push_words(letters: &str, words: &mut Vec<Word>) {
    let vocabulary = || VOCABULARY.iter().flat_map(|(word, names)| names.split(' ').map(move |name| (*word, name)));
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
        let is_a_letter =
            ["b", "c", "f", "h", "m", "w"].iter().any(|letter| heading.trim().eq_ignore_ascii_case(letter));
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
        let says_gpu = words.contains(&Word::Gpu) && !words.contains(&Word::Host);
        let settled = |word| match word {
            Word::Ram if says_gpu => [Word::Memory, Word::Filler],
            Word::Ram => [Word::Memory, Word::Host],
            other => [other, Word::Filler],
        };
        Self(words.into_iter().flat_map(settled).filter(|word| *word != Word::Filler).collect())
    }

    pub fn has(&self, word: Word) -> bool {
        self.0.contains(&word)
    }

    pub fn says_gpu(&self) -> bool {
        self.has(Word::Gpu) || self.has(Word::VideoMemory)
    }

    pub fn says_memory(&self) -> bool {
        self.has(Word::Memory) || self.has(Word::VideoMemory)
    }

    /// The unit, and its length, if it is one of time.
    pub fn time_unit(&self) -> Option<(&'static str, f64)> {
        TIME_UNITS.into_iter().find(|(unit, _)| self.unit() == Some(unit))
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
        let has_a_gpus_unit = self.has(Gpu) && self.unit().is_some() && self.time_unit().is_none();
        !self.has(Host) && (has_a_gpus_unit || measures.into_iter().any(|word| self.has(word)))
    }

    pub fn role(&self) -> Role {
        use Word::*;
        if self.0.iter().any(|word| matches!(word, Number(_))) && self.gpu().is_none() {
            return Role::Ignored;
        }
        let is_subject = |word: &&Word| match word {
            Gpu | Average | Unit(_) | Number(_) => false,
            Speed => !self.has(Fan) && !self.has(Clock),
            Rate => !self.has(Utilization) && (!self.has(Usage) || self.says_memory()),
            _ => true,
        };
        let subjects = self.0.iter().filter(is_subject);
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
            ([], Some(_)) if !self.says_gpu() && self.time_unit().is_some() && self.0.len() == 1 => {
                return Role::AnyTime;
            }
            // A lowest value, or an amount over time.
            _ if TIME_UNITS.iter().any(|(unit, _)| self.has(Unit(unit))) => return Role::Ignored,
            ([Rank] | [Time | Id, Rank], None) => return Role::AnyGpu,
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
            ([Memory, Clock], _) | ([Memory, Speed], Some("MHz" | "GHz")) => Metric::MemoryClock,
            ([Clock] | [Clock, Core], _) | ([] | [Core] | [Speed] | [Speed, Core], Some("MHz")) => Metric::SmClock,
            ([Fan], _) => Metric::FanSpeed,
            ([Encoder] | [Utilization | Usage, Encoder], _) => Metric::EncoderUtilization,
            ([Decoder] | [Utilization | Usage, Decoder], _) => Metric::DecoderUtilization,
            ([State], _) => Metric::PerformanceState,
            _ => return Role::Ignored,
        };
        let metric =
            if metric == Metric::MemoryUsed && self.unit() == Some("MHz") { Metric::MemoryClock } else { metric };
        // The reading itself comes first, then one that says "GPU", then one that cannot be a share.
        let may_be_share = metric == Metric::MemoryUsed && !is_size;
        let lacks = [self.has(Average), !self.says_gpu(), may_be_share, may_be_share && !self.has(Used)];
        Role::Metric {
            metric,
            rank: EVERYDAY_RANK + lacks.into_iter().fold(0, |rank, lack| 2 * rank + usize::from(lack)),
        }
    }
}
