//! The machine's own metrics, from `/proc`. A container's `/proc` shows the same figures as its host's.
//!
//! Each metric has a reader in [`READERS`]. One that gives nothing leaves a gap in that series alone, as pressure
//! does on a kernel where it is switched off.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{HostSamples, Metric, Record};
use procfs::FromRead;

use crate::context::Context;
use crate::source::Source;

enum Reading {
    /// In the metric's unit.
    Level(f64),
    /// Two running totals. The metric is the first one's rise as a percentage of the second's.
    Share { part: u64, whole: u64 },
}

/// It is given the folder `/proc`, and the time that the machine has been awake.
type Reader = fn(&Path, Duration) -> Option<Reading>;

const READERS: &[(Metric, Reader)] = &[
    (Metric::HostCpu, |proc, _| busy_ticks(proc)),
    (Metric::HostMemoryUsed, |proc, _| memory_used(proc)),
    (Metric::HostCpuPressure, |proc, awake| stalled(&proc.join("pressure/cpu"), awake)),
    (Metric::HostIoPressure, |proc, awake| stalled(&proc.join("pressure/io"), awake)),
    (Metric::HostMemoryPressure, |proc, awake| stalled(&proc.join("pressure/memory"), awake)),
    (Metric::HostMemoryTotal, |proc, _| memory_total(proc)),
];

fn busy_ticks(proc: &Path) -> Option<Reading> {
    // The first line sums all cores: user, nice, system, idle, iowait, irq, softirq, steal. Guests are part of user.
    let stat = std::fs::read_to_string(proc.join("stat")).ok()?;
    let fields = stat.lines().next()?.strip_prefix("cpu ")?.split_whitespace().take(8);
    let ticks: Vec<u64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let whole = ticks.iter().try_fold(0, |sum: u64, &ticks| sum.checked_add(ticks))?;
    Some(Reading::Share { part: whole - ticks.get(3)? - ticks.get(4)?, whole })
}

fn memory_used(proc: &Path) -> Option<Reading> {
    let memory = procfs::Meminfo::from_file(proc.join("meminfo")).ok()?;
    Some(Reading::Level((memory.mem_total.checked_sub(memory.mem_available?)? >> 20) as f64))
}

fn memory_total(proc: &Path) -> Option<Reading> {
    Some(Reading::Level((procfs::Meminfo::from_file(proc.join("meminfo")).ok()?.mem_total >> 20) as f64))
}

/// The time in which some task waited, from the first line of a pressure file.
fn stalled(file: &Path, awake: Duration) -> Option<Reading> {
    let some = procfs::parse_pressure_record(std::fs::read_to_string(file).ok()?.lines().next()?).ok()?;
    Some(Reading::Share { part: some.total, whole: awake.as_micros() as u64 })
}

/// Turns readings into values, for which it keeps each share's last totals.
struct Sampler {
    proc: PathBuf,
    totals: HashMap<Metric, (u64, u64)>,
}

impl Sampler {
    /// The values in native units, and the metrics that could not be read.
    fn sample(&mut self, awake: Duration) -> (Vec<(Metric, i64)>, Vec<Metric>) {
        let mut values = Vec::new();
        let mut unread = Vec::new();
        for &(metric, read) in READERS {
            let before = self.totals.remove(&metric);
            let value = match read(&self.proc, awake) {
                Some(Reading::Level(value)) => Some(value),
                Some(Reading::Share { part, whole }) => {
                    self.totals.insert(metric, (part, whole));
                    before.and_then(|(part_before, whole_before)| {
                        Some(100.0 * part.checked_sub(part_before)? as f64 / whole.checked_sub(whole_before)? as f64)
                    })
                }
                None => {
                    unread.push(metric);
                    None
                }
            };
            values.extend(value.and_then(|value| metric.to_native(value)).map(|native| (metric, native)));
        }
        (values, unread)
    }
}

pub(crate) struct Host {
    context: Arc<Context>,
    sampler: Sampler,
}

impl Host {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, sampler: Sampler { proc: "/proc".into(), totals: HashMap::new() } }
    }
}

impl Source for Host {
    const NAME: &str = "host";
    const PERIOD: Duration = Duration::from_secs(5);

    fn poll(&mut self) -> Result<String, String> {
        let now = self.context.now();
        let (values, unread) = self.sampler.sample(now.awake);
        if !values.is_empty() {
            let interval_ms = Self::PERIOD.as_millis() as i64;
            self.context.outlet.record(Record::Host(HostSamples { at: now.wall, interval_ms, values }));
        }
        let names: Vec<&str> = unread.iter().map(|metric| metric.name()).collect();
        match unread.len() {
            0 => Ok("the machine's own metrics are read".into()),
            count if count < READERS.len() => Ok(format!("/proc does not give {}", names.join(", "))),
            _ => Err("/proc gives none of the machine's metrics; under systemd, ProcSubset must not hide them".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_metric_of_a_host_has_a_reader() {
        assert_eq!(READERS.iter().map(|&(metric, _)| metric).collect::<Vec<_>>(), Metric::OF_HOSTS);
    }

    #[test]
    fn a_share_is_of_the_time_between_two_readings_and_a_missing_file_costs_only_its_metric() {
        let proc = tempfile::tempdir().unwrap();
        std::fs::create_dir(proc.path().join("pressure")).unwrap();
        let mut sampler = Sampler { proc: proc.path().into(), totals: HashMap::new() };
        let mut sample = |ticks: &str, stalled_us: u64, seconds| {
            std::fs::write(proc.path().join("stat"), format!("cpu  {ticks}\ncpu0 1 1 1 1\n")).unwrap();
            let pressure = format!("some avg10=0.00 avg60=0.00 avg300=0.00 total={stalled_us}\n");
            std::fs::write(proc.path().join("pressure/io"), pressure).unwrap();
            sampler.sample(Duration::from_secs(seconds))
        };
        assert_eq!(sample("100 0 50 800 50 0 0 0 40 0", 7_000_000, 10).0, []);
        let (values, unread) = sample("300 0 100 1450 150 0 0 0 90 0", 7_500_000, 15);
        assert_eq!(values, [(Metric::HostCpu, 250), (Metric::HostIoPressure, 100)]);
        let lacking =
            [Metric::HostMemoryUsed, Metric::HostCpuPressure, Metric::HostMemoryPressure, Metric::HostMemoryTotal];
        assert_eq!(unread, lacking);
    }
}
