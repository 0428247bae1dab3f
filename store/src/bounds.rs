//! What a record may hold.

use gpulore_model::text::MAX_NAME_CHARS;
use gpulore_model::{
    Allocation, AllocationWatch, GpuInfo, GpuKey, HostSamples, JobAccount, Metric, ProcessList, Record, Samples,
    Timestamp, Window,
};

use crate::codec::MAX_INTERVAL_MS;
use crate::error::Result;

const MAX_MESSAGE_CHARS: usize = 4096;
const MAX_ACCOUNT_BYTES: usize = 16 << 10;
const MAX_LIST_ROWS: usize = 65_536;

/// Says what is wrong with a record, apart from its values, its key and its processes' texts.
pub(crate) fn check(record: &Record) -> Result<(), String> {
    match record {
        Record::Gpu(_, GpuInfo { uuid, index: _, name, pci_bus_id, serial, driver_version, cuda_version, mig }) => {
            let mig = mig.iter().flat_map(|mig| [Some(mig.parent_uuid.as_str()), mig.profile.as_deref()]);
            check_names(
                [uuid, name, pci_bus_id, serial, driver_version, cuda_version]
                    .map(Option::as_deref)
                    .into_iter()
                    .chain(mig),
            )
        }
        Record::Absent(_) => Ok(()),
        Record::Samples(Samples { values, .. }) | Record::Host(HostSamples { values, .. })
            if values.len() > usize::from(u8::MAX) =>
        {
            Err(format!("one reading has {} values, more than there are metrics", values.len()))
        }
        Record::Processes(ProcessList { processes, .. }) if processes.len() > MAX_LIST_ROWS => {
            Err(format!("one process list has {} rows, over the {MAX_LIST_ROWS} allowed", processes.len()))
        }
        Record::Samples(Samples { at, interval_ms, .. })
        | Record::Host(HostSamples { at, interval_ms, .. })
        | Record::Processes(ProcessList { at, interval_ms, .. }) => {
            if !(1..=MAX_INTERVAL_MS).contains(interval_ms) {
                return Err(format!("an interval of {interval_ms} ms is not between 1 ms and 1 h"));
            }
            check_time(*at)
        }
        Record::Job(account) => {
            let JobAccount { job, user, program, given_gpus, tree, .. } = account;
            let optional = [user, program, &tree.unreadable].into_iter().flatten();
            let texts = [&job.name, &job.instance].into_iter().chain(optional).chain(given_gpus);
            check_account(texts, [account.since, account.until])
        }
        Record::Allocation(Allocation { job, since, until, gpus, mig_uuids, user, account, .. }) => {
            let texts = [&job.name, &job.instance].into_iter().chain(gpus).chain(mig_uuids).chain(user).chain(account);
            check_account(texts, [*since, *until])
        }
        Record::AllocationWatch(AllocationWatch { since, until, gpus, .. }) => {
            check_account(gpus.iter(), [*since, *until])
        }
        Record::Event(_, event) => {
            if event.message.chars().nth(MAX_MESSAGE_CHARS).is_some() {
                return Err(format!("an event's message is over {MAX_MESSAGE_CHARS} characters"));
            }
            check_names([&event.reason, &event.process_name, &event.pci_bus_id].map(Option::as_deref))?;
            [event.at].into_iter().chain(event.ended_at).try_for_each(check_time)
        }
    }
}

fn check_account<'a>(texts: impl Iterator<Item = &'a String>, times: [Timestamp; 2]) -> Result<(), String> {
    if texts.map(|text| 1 + text.len()).sum::<usize>() > MAX_ACCOUNT_BYTES {
        return Err(format!("the texts of a job's account are over {MAX_ACCOUNT_BYTES} bytes"));
    }
    times.into_iter().try_for_each(check_time)
}

pub(crate) fn check_key(key: &GpuKey) -> Result<(), String> {
    check_names([key.host.as_deref(), Some(&key.id)])
}

pub(crate) fn check_processes(list: &ProcessList) -> Result<(), String> {
    list.processes.iter().try_for_each(|sample| check_names(sample.process.labels().map(|(_, text)| Some(text))))
}

/// The store derives the process count itself.
pub(crate) fn is_storable(&(metric, value): &(Metric, i64)) -> bool {
    metric != Metric::ProcessCount && metric.is_plausible(value)
}

fn check_time(at: Timestamp) -> Result<(), String> {
    if Window::ALL.contains(at) {
        Ok(())
    } else {
        Err(format!("the time {} is not between the years 1970 and 2169", at.0))
    }
}

fn check_names<'a>(names: impl IntoIterator<Item = Option<&'a str>>) -> Result<(), String> {
    let is_too_long = |name: &str| name.len() > MAX_NAME_CHARS && name.chars().nth(MAX_NAME_CHARS).is_some();
    match names.into_iter().flatten().find(|name| is_too_long(name)) {
        Some(name) => {
            Err(format!("the name {} is over {MAX_NAME_CHARS} characters", gpulore_model::text::quoted(name)))
        }
        None => Ok(()),
    }
}
