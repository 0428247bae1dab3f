//! Who is on a GPU: the compute, graphics and MPS lists as one, with each process's share of the SMs.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::{Metric, ProcessKind};
use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::nvmlProcessInfo_v2_t as Row;

use super::mig::Instance;
use super::probes::MIB;
use super::raw::{self, List};
use crate::driver::{Fault, Listed};

const LISTS: [List; 3] = [List::Compute, List::MpsClients, List::Graphics];
/// While calls are being spared, an empty graphics or MPS list is left out this many times before it is read again.
const MAX_SKIPS: u8 = 4;
/// From this version on, the driver lists only the processes of the caller's PID namespace.
const FIRST_DRIVER_WITH_NAMESPACES: u32 = 545;
/// The driver itself may use this much memory. A process needs more for its CUDA context alone.
const DRIVERS_OWN_MIB: i64 = 100;

pub(super) struct Request {
    /// SM shares are of the time after this.
    pub(super) since_us: u64,
    pub(super) is_busy: bool,
    /// What the whole GPU has in use.
    pub(super) memory_mib: Option<i64>,
    /// Whether the lists have proved slow, and nothing suggests that they have changed.
    pub(super) spare_calls: bool,
}

#[derive(Default)]
pub(super) struct MergedList {
    pub(super) rows: Vec<Listed>,
    /// Which processes may be left out, and why.
    pub(super) lacks: Option<String>,
    /// How many implausible values were dropped.
    pub(super) rejected: u64,
}

/// How one of the lists was when it was last read.
#[derive(Clone, Copy, Default)]
struct LastRead {
    had_rows: bool,
    skips_left: u8,
}

pub(super) struct Lists {
    in_host_pid_namespace: bool,
    hides_other_namespaces: bool,
    last: [LastRead; LISTS.len()],
}

impl Lists {
    pub(super) fn new(in_host_pid_namespace: bool, driver_version: Option<&str>) -> Self {
        let major = driver_version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let knows_namespaces = major.is_none_or(|major| major >= FIRST_DRIVER_WITH_NAMESPACES);
        Self {
            in_host_pid_namespace,
            hides_other_namespaces: !in_host_pid_namespace && knows_namespaces,
            last: Default::default(),
        }
    }

    pub(super) fn read(
        &mut self,
        gpu: &Device,
        instances: &[Instance],
        request: &Request,
    ) -> Result<MergedList, Fault> {
        let mut list = MergedList::default();
        let mut merged = BTreeMap::<u32, Merged>::new();
        for (which, last) in LISTS.into_iter().zip(&mut self.last) {
            if request.spare_calls && last.skips_left > 0 {
                last.skips_left -= 1;
                continue;
            }
            last.skips_left = 0;
            let rows = match fetch(gpu, instances, which) {
                Ok(rows) => rows,
                // Going on without it would say that its processes have exited.
                Err(fault) if which == List::Compute || last.had_rows || fault.is_fatal() => return Err(fault),
                Err(fault) if fault.is_unsupported() => continue,
                Err(fault) => {
                    let name = if which == List::Graphics { "graphics processes" } else { "MPS clients" };
                    list.lacks = Some(format!("{name} are not listed: {fault}"));
                    continue;
                }
            };
            last.had_rows = !rows.is_empty();
            if rows.is_empty() && which != List::Compute {
                last.skips_left = MAX_SKIPS;
            }
            for (position, row) in rows.iter().enumerate() {
                let is_sound =
                    merged.entry(row.pid).or_insert_with(|| Merged::new(which, row)).add(which, position, row);
                list.rejected += u64::from(!is_sound);
            }
        }
        // PID 0 is a placeholder, as on Jetson, unless it holds the memory of processes in other namespaces.
        merged.retain(|pid, row| *pid != 0 || (!self.in_host_pid_namespace && row.memory_mib() > Some(0)));
        let shares = if merged.is_empty() { None } else { sm_shares(gpu, request, &mut list.rejected)? };
        list.rows = merged.into_iter().map(|(pid, merged)| merged.finish(pid, instances, shares.as_ref())).collect();
        if self.hides_other_namespaces && !explains_all_use(&list.rows, request) {
            let why = "processes outside gpulore's PID namespace are not listed, and those that are do not account \
                       for the GPU's use. Run gpulore in the host's PID namespace";
            list.lacks = Some(why.into());
        }
        Ok(list)
    }
}

/// Whether the GPU's own readings leave no room for a process that is not among `rows`.
fn explains_all_use(rows: &[Listed], request: &Request) -> bool {
    let listed_mib: i64 = rows.iter().filter_map(|row| row.memory_mib).map(i64::from).sum();
    let has_no_worker = request.is_busy && rows.is_empty();
    !has_no_worker && request.memory_mib.is_some_and(|used_mib| used_mib - listed_mib <= DRIVERS_OWN_MIB)
}

/// Under MIG, a GPU's own lists need privileges that its instances' lists do not.
fn fetch(gpu: &Device, instances: &[Instance], list: List) -> Result<Vec<Row>, Fault> {
    match raw::processes(gpu, list) {
        Err(fault) if !instances.is_empty() && !fault.is_fatal() => {
            let mut rows = Vec::new();
            for instance in instances {
                let inside = |row| Row { gpuInstanceId: instance.ids.0, computeInstanceId: instance.ids.1, ..row };
                rows.extend(raw::processes(&instance.device, list)?.into_iter().map(inside));
            }
            Ok(rows)
        }
        other => other,
    }
}

/// Each sampled process's mean share, or `None` for one whose samples are all junk.
type Shares = HashMap<u32, Option<u8>>;

fn sm_shares(gpu: &Device, request: &Request, rejected: &mut u64) -> Result<Option<Shares>, Fault> {
    let samples = match raw::process_utilization(gpu, request.since_us) {
        Ok(samples) => samples,
        // No sample means that all were idle, unless the GPU itself says otherwise.
        Err(Fault::NoData) if !request.is_busy => Vec::new(),
        Err(Fault::ResetRequired) => return Err(Fault::ResetRequired),
        Err(_) => return Ok(None),
    };
    let mut sums = HashMap::<u32, (u32, u32)>::new();
    for (pid, percent) in samples {
        let (sum, count) = sums.entry(pid).or_default();
        if percent <= 100 {
            *sum += percent;
            *count += 1;
        } else {
            *rejected += 1;
        }
    }
    let means = sums.into_iter().map(|(pid, (sum, count))| (pid, sum.checked_div(count).map(|mean| mean as u8)));
    Ok(Some(means.collect()))
}

/// One process, from all the rows that have its PID.
struct Merged {
    kind: ProcessKind,
    is_mps_client: bool,
    instance: (u32, u32),
    /// By the place that it is held in, so that a process in two lists is not counted twice.
    bytes: BTreeMap<(u32, u32, usize), u64>,
}

impl Merged {
    fn new(list: List, row: &Row) -> Self {
        let kind = if list == List::Graphics { ProcessKind::Graphics } else { ProcessKind::Compute };
        Self {
            kind,
            is_mps_client: false,
            instance: (row.gpuInstanceId, row.computeInstanceId),
            bytes: BTreeMap::new(),
        }
    }

    /// Returns `false` if the row's memory is implausible.
    fn add(&mut self, list: List, position: usize, row: &Row) -> bool {
        self.is_mps_client |= list == List::MpsClients;
        if !Metric::MemoryUsed.is_plausible((row.usedGpuMemory / MIB) as i64) {
            // The driver's way of saying that it does not know.
            return row.usedGpuMemory == u64::MAX;
        }
        // Every process of another PID namespace may be listed as 0, so those rows add up.
        let place = (row.gpuInstanceId, row.computeInstanceId, if row.pid == 0 { position } else { 0 });
        let bytes = self.bytes.entry(place).or_default();
        *bytes = row.usedGpuMemory.max(*bytes);
        true
    }

    fn memory_mib(&self) -> Option<u32> {
        (self.bytes.values().copied().reduce(u64::saturating_add)? / MIB).try_into().ok()
    }

    fn finish(self, pid: u32, instances: &[Instance], shares: Option<&Shares>) -> Listed {
        // An MPS client's work is credited to the server, so having no sample does not make it idle.
        let unsampled = (!self.is_mps_client).then_some(0);
        Listed {
            pid,
            kind: self.kind,
            mig_uuid: instances
                .iter()
                .find(|instance| instance.ids == self.instance)
                .and_then(|at| at.info.uuid.clone()),
            memory_mib: self.memory_mib(),
            sm_percent: shares.and_then(|shares| shares.get(&pid).copied().unwrap_or(unsampled)),
        }
    }
}
