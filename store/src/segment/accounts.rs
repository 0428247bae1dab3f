//! The accounts of jobs as they are stored. Allocations and their watches are rows of the same form, with kinds of
//! their own.
//!
//! They are ordered by how long they lasted (an hour at most, a day at most, or longer) and then by their beginning.
//! So a window needs three scans, of which only the last looks back further than a day.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Allocation, AllocationWatch, JobAccount, JobEnd, JobKey, JobKind, Timestamp};
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::time::Times;
use crate::codec::to_bytes;
use crate::error::Result;
use crate::file::rows::{Table, WriteTables};
use crate::segment::events::time_key;

/// The longest account of each class.
const CLASSES_MS: [i64; 3] = [HOUR_MS, DAY_MS, i64::MAX];

const EXIT_CODE_TAG: u8 = 0;
const SIGNAL_TAG: u8 = 1;
const SLURM_ACCOUNT_TAG: u8 = 2;
const MIG_UUIDS_TAG: u8 = 3;

/// It is followed by the job's own kind.
const ALLOCATION_KIND: &str = "allocation:";
const WATCH_KIND: &str = "allocation_watch";

/// By their identities.
pub(crate) type AccountRows = BTreeMap<Vec<u8>, Arc<AccountRow>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AccountRow {
    /// The store's age when it was last recorded.
    pub stored_at: i64,
    kind: String,
    name: String,
    instance: String,
    pub since: i64,
    pub until: i64,
    has_ended: bool,
    user: Option<String>,
    program: Option<String>,
    given_gpus: Vec<String>,
    measured_ms: i64,
    cpu_ms: Option<i64>,
    cpu_wait_ms: Option<i64>,
    io_wait_ms: Option<i64>,
    allowed_cores: Option<f64>,
    peak_rss_mib: Option<u64>,
    unreadable: Option<String>,
    host_oom_kill: bool,
    extras: Extras,
}

impl AccountRow {
    pub fn new(account: JobAccount, stored_at: i64) -> Self {
        let mut extras = Extras::default();
        match account.end {
            Some(JobEnd::Exited { code }) => extras.set(EXIT_CODE_TAG, Some(code)),
            Some(JobEnd::Killed { signal }) => extras.set(SIGNAL_TAG, Some(signal)),
            _ => {}
        }
        Self {
            stored_at,
            kind: <&str>::from(account.job.kind).into(),
            name: account.job.name,
            instance: account.job.instance,
            since: account.since.0,
            until: account.until.0,
            has_ended: account.end.is_some(),
            user: account.user,
            program: account.program,
            given_gpus: account.given_gpus,
            measured_ms: account.tree.measured_ms,
            cpu_ms: account.tree.cpu_ms,
            cpu_wait_ms: account.tree.cpu_wait_ms,
            io_wait_ms: account.tree.io_wait_ms,
            allowed_cores: account.tree.allowed_cores,
            peak_rss_mib: account.tree.peak_rss_mib,
            unreadable: account.tree.unreadable,
            host_oom_kill: account.host_oom_kill,
            extras,
        }
    }

    fn of_stretch(job: JobKey, gpus: Vec<String>, [since, until]: [Timestamp; 2], stored_at: i64) -> Self {
        Self { until: until.0, given_gpus: gpus, ..Self::new(JobAccount::new(job, since), stored_at) }
    }

    pub fn of_allocation(allocation: Allocation, stored_at: i64) -> Self {
        let Allocation { job, since, until, has_ended, gpus, mig_uuids, user, account, .. } = allocation;
        let mut row = Self { has_ended, user, ..Self::of_stretch(job, gpus, [since, until], stored_at) };
        row.kind.insert_str(0, ALLOCATION_KIND);
        row.extras.set(SLURM_ACCOUNT_TAG, account);
        row.extras.set(MIG_UUIDS_TAG, Some(mig_uuids).filter(|uuids| !uuids.is_empty()));
        row
    }

    pub fn of_watch(watch: AllocationWatch, stored_at: i64) -> Self {
        let no_job = JobKey::new(JobKind::Pid, "", "");
        Self { kind: WATCH_KIND.into(), ..Self::of_stretch(no_job, watch.gpus, [watch.since, watch.until], stored_at) }
    }

    pub fn stored_at(self, stored_at: i64) -> Self {
        Self { stored_at, ..self }
    }

    pub fn is_watch(&self) -> bool {
        self.kind == WATCH_KIND
    }

    pub fn watch(self) -> AllocationWatch {
        AllocationWatch::new(self.given_gpus, Timestamp(self.since), Timestamp(self.until))
    }

    /// `None` for any other row.
    pub fn allocation(self) -> Option<Allocation> {
        let job = JobKey::new(self.kind.strip_prefix(ALLOCATION_KIND)?.parse().ok()?, self.name, self.instance);
        let mut allocation = Allocation::new(job, self.given_gpus, Timestamp(self.since));
        allocation.until = Timestamp(self.until);
        allocation.has_ended = self.has_ended;
        allocation.mig_uuids = self.extras.get(MIG_UUIDS_TAG).unwrap_or_default();
        allocation.user = self.user;
        allocation.account = self.extras.get(SLURM_ACCOUNT_TAG);
        Some(allocation)
    }

    /// `None` for any other row, such as a kind of job that only a later version knows.
    pub fn account(self) -> Option<JobAccount> {
        let job = JobKey::new(self.kind.parse().ok()?, self.name, self.instance);
        let exited = self.extras.get(EXIT_CODE_TAG).map(|code| JobEnd::Exited { code });
        let killed = self.extras.get(SIGNAL_TAG).map(|signal| JobEnd::Killed { signal });
        let mut account = JobAccount::new(job, Timestamp(self.since));
        account.until = Timestamp(self.until);
        account.end = exited.or(killed).or(self.has_ended.then_some(JobEnd::Gone));
        account.user = self.user;
        account.program = self.program;
        account.given_gpus = self.given_gpus;
        account.tree.measured_ms = self.measured_ms;
        account.tree.cpu_ms = self.cpu_ms;
        account.tree.cpu_wait_ms = self.cpu_wait_ms;
        account.tree.io_wait_ms = self.io_wait_ms;
        account.tree.allowed_cores = self.allowed_cores;
        account.tree.peak_rss_mib = self.peak_rss_mib;
        account.tree.unreadable = self.unreadable;
        account.host_oom_kill = self.host_oom_kill;
        Some(account)
    }

    pub fn identity(&self) -> Vec<u8> {
        [&time_key(self.since)[..], &to_bytes(&(&self.kind, &self.name, &self.instance))].concat()
    }

    fn key_in(&self, class: usize) -> Vec<u8> {
        [vec![class as u8], self.identity()].concat()
    }

    pub fn key(&self) -> Vec<u8> {
        self.key_in(CLASSES_MS.partition_point(|&longest| longest < self.until - self.since))
    }

    /// Orders the forms that one account has had.
    pub fn version(&self) -> (i64, u64) {
        (self.until, self.has_ended.into())
    }

    /// The ranges of keys that hold every account that touches `times`.
    pub fn key_ranges(times: &Times) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        let key = |class: usize, at| [&[class as u8][..], &time_key(at)].concat();
        let range = move |(class, longest)| (key(class, times.start.saturating_sub(longest)), key(class, times.end));
        CLASSES_MS.into_iter().enumerate().map(range)
    }

    pub fn put_if_newer(&self, tables: &mut WriteTables) -> Result<()> {
        let stored = |class| tables.rows().get_intact::<Self>(Table::Accounts, &self.key_in(class)).transpose();
        let stored = (0..CLASSES_MS.len()).find_map(stored).transpose()?;
        if stored.is_none_or(|stored| stored.version() < self.version()) { self.put(tables) } else { Ok(()) }
    }

    /// Stores it in place of any earlier form of it.
    pub fn put(&self, tables: &mut WriteTables) -> Result<()> {
        (0..CLASSES_MS.len()).try_for_each(|class| tables.remove(Table::Accounts, &self.key_in(class)))?;
        tables.put(Table::Accounts, &self.key(), &to_bytes(self))
    }
}
