//! A digest is the ledger of a whole day, or of a crowded hour, with its short-lived processes folded away.
//!
//! A process is *contained* in a period if its whole life lies there and it left before the period's last list. It then
//! appears in no other period, so it can be counted without being named. A digest lists only the other processes. Of
//! the contained ones it keeps their number, their usage by owner and by job, and bounds on how high any of them ranks.
//!
//! Digests are worked out from the ledgers, and readers use the ledgers wherever there is none. So one that would no
//! longer be true is simply removed, and a store of format 1 gains them a few days at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;

use fnv::FnvHasher;
use gpulore_model::{GpuId, Grouping, JobKey, ProcessOrder, Usage, UsageKey};
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::owner::{Member, ProcessKey};
use crate::codec::presence::{Presence, StoredUsage, StoredWaste, load_usage, store_usage, store_waste};
use crate::codec::time::{Times, hours_of_day};
use crate::codec::to_bytes;
use crate::error::{Fault, Result, intact};
use crate::file::rows::{Row, Rows, Table, WriteTables};
use crate::segment::label_index::LabelIndex;
use crate::segment::lines::{Halves, JoinedLines, Line, StoredLines, ledger_lines};
use crate::segment::period::{DigestPart, Period};
use crate::segment::reader::QuickMap;
use crate::segment::schema::{LedgerRow, ProcessRow, parse_period_key, period_key, process_key};

/// Up to this many contained processes are listed like the rest.
const FEW: usize = 16;
/// Sums by owner or job are kept if they are this many times fewer than the processes.
const LEAST_SHRINKING: usize = 4;
/// A day's lines are joined in memory. With more than this, only its hours get digests.
const MOST_LINES_OF_A_DAY: usize = 100_000;
/// Any other grouping is answered from the ledgers.
const GROUPINGS: [Grouping; 6] =
    [Grouping::User, Grouping::Container, Grouping::Pod, Grouping::Namespace, Grouping::SlurmJob, Grouping::Account];

#[derive(Serialize, Deserialize)]
pub(crate) struct Digest {
    total: StoredUsage,
    nobody: StoredUsage,
    pub listed: StoredLines,
    pub folded: Option<Folded>,
    extras: Extras,
}

/// The parts of a digest that an earlier release did not write.
#[derive(Serialize, Deserialize)]
struct DigestWaste {
    /// The total's and nobody's.
    sums: [StoredWaste; 2],
    listed: Vec<StoredWaste>,
    /// The sum of the folded, and the most of any one.
    folded: Option<[StoredWaste; 2]>,
    /// How many of its ledgers lack theirs.
    outdated_hours: u32,
}

/// What a digest adds up to.
pub(crate) struct DigestSums {
    pub total: Usage,
    pub nobody: Usage,
    /// `None` if an earlier release wrote the digest itself.
    pub outdated_hours: Option<u32>,
}

impl Digest {
    const WASTE_TAG: u8 = 0;

    /// Also completes its lines and its bounds.
    pub fn unpack(&mut self) -> DigestSums {
        let waste: Option<DigestWaste> = self.extras.get(Self::WASTE_TAG);
        let sums = DigestSums {
            total: load_usage(self.total, waste.as_ref().map(|waste| waste.sums[0])),
            nobody: load_usage(self.nobody, waste.as_ref().map(|waste| waste.sums[1])),
            outdated_hours: waste
                .as_ref()
                .map(|waste| waste.outdated_hours)
                .or((self.total[0] <= Some(0)).then_some(0)),
        };
        if let Some(DigestWaste { listed, folded, .. }) = waste {
            self.listed.wastes = listed;
            if let Some(bounds) = &mut self.folded {
                bounds.wastes = folded;
            }
        }
        sums
    }
}

/// What is known of a period's contained processes without reading them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Folded {
    pub count: usize,
    /// How many of them have usage, its sum, and the most that any one has of each part.
    pub holders: usize,
    usage: StoredUsage,
    most_usage: StoredUsage,
    #[serde(skip)]
    wastes: Option<[StoredWaste; 2]>,
    /// The ranks of the first by peak memory and of the first by lifetime.
    pub largest: ProcessRank,
    pub longest: ProcessRank,
    pub least_key: ProcessKey,
    pub highest_pid: u32,
}

impl Folded {
    pub fn usage(&self) -> Usage {
        load_usage(self.usage, self.wastes.map(|[sum, _]| sum))
    }

    pub fn most_usage(&self) -> Usage {
        load_usage(self.most_usage, self.wastes.map(|[_, most]| most))
    }
}

/// The lower, the earlier in a ranking: a size, and then when the process was first there.
pub(crate) type ProcessRank = (Reverse<i64>, i64);

pub(crate) fn process_rank(presence: &Presence, order: ProcessOrder) -> ProcessRank {
    let size = match order {
        ProcessOrder::PeakMemory => presence.peak_mib().map_or(-1, i64::from),
        ProcessOrder::Lifetime => presence.last_at - presence.first_at,
    };
    (Reverse(size), presence.first_at)
}

/// The usage of contained processes by some key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sums<K> {
    usages: Vec<(K, StoredUsage)>,
    extras: Extras,
}

/// By the name of their group, which is `None` where it is unknown.
pub(crate) type GroupSums = Sums<Option<String>>;
/// By the kind, name and instance of their job.
pub(crate) type JobUsages = Sums<(String, String, String)>;

impl<K> Sums<K> {
    const WASTE_TAG: u8 = 0;

    fn new(sums: impl Iterator<Item = (K, Usage)>) -> Self {
        let (usages, wastes): (_, Vec<_>) =
            sums.map(|(key, usage)| ((key, store_usage(usage)), store_waste(usage))).unzip();
        let mut extras = Extras::default();
        extras.set(Self::WASTE_TAG, Some(wastes));
        Self { usages, extras }
    }

    pub fn into_usages(self) -> impl Iterator<Item = (K, Usage)> {
        let mut wastes = self.extras.get::<Vec<StoredWaste>>(Self::WASTE_TAG).unwrap_or_default().into_iter();
        self.usages.into_iter().map(move |(key, usage)| (key, load_usage(usage, wastes.next())))
    }
}

/// Some processes of one job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobSum {
    /// The one that comes first by peak memory, and its rank.
    pub member: Member,
    pub rank: ProcessRank,
    pub first_seen: i64,
    pub last_seen: i64,
}

impl JobSum {
    pub fn of(member: Member, presence: &Presence) -> Self {
        let rank = process_rank(presence, ProcessOrder::PeakMemory);
        Self { member, rank, first_seen: presence.first_at, last_seen: presence.last_at }
    }

    pub fn join(&mut self, other: Self) {
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
        if (other.rank, other.member.key, &other.member.owner) < (self.rank, self.member.key, &self.member.owner) {
            self.rank = other.rank;
            self.member = other.member;
        }
    }
}

/// The jobs of the contained processes, by which they are counted without being read. In order.
pub(crate) type JobHashes = Vec<u64>;

pub(crate) fn job_hash(job: &JobKey) -> u64 {
    let mut hasher = FnvHasher::default();
    for part in [job.kind.into(), job.name.as_str(), job.instance.as_str()] {
        hasher.write(part.as_bytes());
        hasher.write_u8(0xff);
    }
    hasher.finish()
}

/// The rows of one digest.
type DigestRows = Vec<(DigestPart, Vec<u8>)>;

/// `lives` has the first and last sample of each process, where that is known.
fn make_digest(
    times: &Times,
    [total, nobody]: [Usage; 2],
    outdated_hours: u32,
    lines: Vec<Line>,
    lives: &QuickMap<ProcessKey, Times>,
) -> (Digest, DigestRows) {
    let last_list = lines.iter().filter_map(|line| line.presence).map(|own| own.last_at).max();
    let is_contained = |line: &Line| {
        let is_whole_life = |own: Presence| lives.get(&line.member.key) == Some(&(own.first_at..own.last_at));
        line.presence.is_some_and(|own| Some(own.last_at) < last_list && is_whole_life(own))
    };
    let (mut contained, mut listed): (Vec<_>, Vec<_>) = lines.into_iter().partition(is_contained);
    if contained.len() <= FEW {
        listed.append(&mut contained);
    }
    let listed = StoredLines::new(&listed, times.start);
    let folded = fold_lines(&contained);
    let mut extras = Extras::default();
    let sums = [total, nobody].map(store_waste);
    let waste =
        DigestWaste { sums, listed: listed.wastes.clone(), folded: folded.and_then(|own| own.wastes), outdated_hours };
    extras.set(Digest::WASTE_TAG, Some(waste));
    let digest = Digest { total: store_usage(total), nobody: store_usage(nobody), listed, folded, extras };
    (digest, sum_by_owner(&contained))
}

fn fold_lines(contained: &[Line]) -> Option<Folded> {
    let first_by = |order| contained.iter().filter_map(|line| Some(process_rank(&line.presence?, order))).min();
    let usages = || contained.iter().filter_map(|line| line.usage);
    let combined = |store: fn(Usage) -> StoredUsage, combine: fn(u64, u64) -> u64| {
        let parts = |a: StoredUsage, b: StoredUsage| {
            std::array::from_fn(|part| [a[part], b[part]].into_iter().flatten().reduce(combine))
        };
        usages().map(store).fold([None; 4], parts)
    };
    Some(Folded {
        count: contained.len(),
        holders: usages().count(),
        usage: combined(store_usage, u64::saturating_add),
        most_usage: combined(store_usage, u64::max),
        wastes: Some([combined(store_waste, u64::saturating_add), combined(store_waste, u64::max)]),
        largest: first_by(ProcessOrder::PeakMemory)?,
        longest: first_by(ProcessOrder::Lifetime)?,
        least_key: contained.iter().map(|line| line.member.key).min()?,
        highest_pid: contained.iter().map(|line| line.member.key.0).max()?,
    })
}

fn sum_by_owner(contained: &[Line]) -> DigestRows {
    let is_worth_keeping = |sums: usize| !contained.is_empty() && sums <= FEW.max(contained.len() / LEAST_SHRINKING);
    let mut groups = GROUPINGS.map(|_| BTreeMap::<Option<String>, Usage>::new());
    let mut jobs = BTreeMap::<JobKey, JobSum>::new();
    let mut job_usages = BTreeMap::<JobKey, Usage>::new();
    let mut labels = LabelIndex::default();
    for Line { member, presence, usage } in contained {
        let process = Arc::new(member.owner.process(member.key));
        labels.add(&process);
        if let Some(usage) = *usage {
            *job_usages.entry(process.job()).or_default() += usage;
        }
        for ((grouping, sums), &usage) in GROUPINGS.iter().zip(&mut groups).zip(usage.iter().cycle()) {
            let name =
                if let UsageKey::Named(name) = grouping.key(GpuId(0), Some(&process)) { Some(name) } else { None };
            *sums.entry(name).or_default() += usage;
        }
        if let Some(sum) = presence.filter(|_| process.is_holder()).map(|own| JobSum::of(member.clone(), &own)) {
            jobs.entry(process.job()).and_modify(|known| known.join(sum.clone())).or_insert(sum);
        }
    }
    let mut rows = DigestRows::new();
    for (grouping, sums) in GROUPINGS.iter().zip(groups).filter(|(_, sums)| is_worth_keeping(sums.len())) {
        let sums = GroupSums::new(sums.into_iter());
        rows.extend(grouping.label().map(|label| (DigestPart::Groups(label), to_bytes(&sums))));
    }
    rows.extend(is_worth_keeping(jobs.len()).then(|| (DigestPart::Jobs, to_bytes(&Vec::from_iter(jobs.values())))));
    if is_worth_keeping(job_usages.len()) {
        let stored = |(job, usage): (JobKey, _)| ((<&str>::from(job.kind).to_owned(), job.name, job.instance), usage);
        rows.push((DigestPart::JobUsages, to_bytes(&JobUsages::new(job_usages.into_iter().map(stored)))));
    }
    if !contained.is_empty() {
        let mut hashes: JobHashes = jobs.keys().map(job_hash).collect();
        hashes.sort_unstable();
        rows.extend([(DigestPart::Labels, to_bytes(&labels.finish())), (DigestPart::JobHashes, to_bytes(&hashes))]);
    }
    rows
}

/// Works out afresh the digests of a day and of its hours. A damaged ledger leaves its hour and its day without one.
pub(crate) fn digest_day(tables: &mut WriteTables, gpu: u32, day: i64) -> Result<()> {
    let mut whole_day = Some(JoinedLines::default());
    let mut sums = [Usage::default(); 2];
    let mut outdated_hours = 0;
    let mut lives = QuickMap::default();
    for hour in hours_of_day(day) {
        let period = Period::Hour(hour);
        let read =
            tables.rows().get::<LedgerRow>(Table::Ledgers, &period_key(gpu, hour)).and_then(|ledger| match ledger {
                Some(ledger) if ledger.is_lost() => Err(Fault::Lost),
                Some(ledger) => Ok((
                    ledger_lines(tables.rows(), &ledger, hour, Halves::Both)?,
                    ledger.sums(),
                    u32::from(ledger.is_outdated()),
                )),
                None => Ok(Default::default()),
            });
        let Some((lines, usages, outdated)) = intact(read)? else {
            whole_day = None;
            replace_digest(tables, gpu, period, None)?;
            continue;
        };
        whole_day.take_if(|joined| joined.lines.len() + lines.len() > MOST_LINES_OF_A_DAY);
        if whole_day.is_none() {
            lives.clear();
        }
        for line in &lines {
            if !lives.contains_key(&line.member.key)
                && let Some(life) =
                    tables.rows().get_intact::<ProcessRow>(Table::Processes, &process_key(gpu, line.member.key))?
            {
                lives.insert(line.member.key, life.first_seen..life.last_seen);
            }
            if let Some(joined) = &mut whole_day {
                joined.add(line.clone());
            }
        }
        outdated_hours += outdated;
        sums.iter_mut().zip(usages).for_each(|(sum, usage)| *sum += usage);
        let digest = make_digest(&period.times(), usages, outdated, lines, &lives);
        replace_digest(tables, gpu, period, Some(digest).filter(|(digest, _)| digest.folded.is_some()))?;
    }
    let period = Period::Day(day);
    let digest = whole_day
        .filter(|_| sums[0] != Usage::default())
        .map(|day| make_digest(&period.times(), sums, outdated_hours, day.lines, &lives));
    replace_digest(tables, gpu, period, digest)
}

/// Writes only the rows that differ, since most of a day's hours are as they were an hour ago.
fn replace_digest(
    tables: &mut WriteTables,
    gpu: u32,
    period: Period,
    digest: Option<(Digest, DigestRows)>,
) -> Result<()> {
    let Some((digest, mut rows)) = digest else { return period.remove_digest(tables, gpu) };
    rows.push((DigestPart::Main, to_bytes(&digest)));
    for part in DigestPart::all() {
        let key = period.key(gpu, part);
        match rows.iter().find(|(own, _)| *own == part) {
            Some((_, bytes))
                if intact(tables.rows().get_bytes(Table::Digests, &key))?.flatten().as_ref() == Some(bytes) => {}
            Some((_, bytes)) => tables.put(Table::Digests, &key, bytes)?,
            None => tables.remove(Table::Digests, &key)?,
        }
    }
    Ok(())
}

/// The days that have ledgers but no digest, or an earlier release's, the latest last.
pub(crate) fn days_without_digest(rows: &dyn Rows) -> Result<Vec<(u32, i64)>> {
    let mut days = Vec::new();
    for row in rows.all(Table::Days) {
        let Some((gpu, day)) = row.map(|row| row.value.and(parse_period_key(&row.key).ok()))? else { continue };
        let hours = hours_of_day(day);
        let has_ledger = || rows.around(Table::Ledgers, &period_key(gpu, *hours.start()));
        let is_in_day =
            |row: &Row| parse_period_key(&row.key).is_ok_and(|(own, hour)| own == gpu && hours.contains(&hour));
        let is_wanting =
            |found: Option<Digest>| found.is_none_or(|mut digest| digest.unpack().outdated_hours.is_none());
        if rows.get(Table::Digests, &Period::Day(day).key(gpu, DigestPart::Main)).is_ok_and(is_wanting)
            && intact(has_ledger())?.is_some_and(|[_, next]| next.as_ref().is_some_and(is_in_day))
        {
            days.push((gpu, day));
        }
    }
    days.sort_by_key(|&(gpu, day)| (day, gpu));
    Ok(days)
}
