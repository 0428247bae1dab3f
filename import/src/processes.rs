//! A process log's rows, in order of time, as each GPU's list in each round.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Process, ProcessKind, ProcessList, ProcessSample, Record, Timestamp};

use super::error::LogError;
use super::gpus::Gpus;
use super::spool::{ProcessRow, Row};

pub const MAX_ROWS_IN_ROUND: usize = 16_384;
/// Past this many processes, every further one is taken for a reuse of its PID, which costs no memory.
const MAX_KNOWN: usize = 1 << 20;
/// A torn row takes a process out of one round, so only the second missed round ends it.
const MISSED_ROUNDS: u32 = 2;
/// nvidia-smi writes nothing while no process runs, so a long silence is an absence too.
const SILENT_INTERVALS: i64 = 10;
const LEAST_SILENCE_MS: i64 = 5 * SECOND_MS;

pub type Emit<'a> = &'a mut dyn FnMut(&Record) -> Result<(), LogError>;

struct Round {
    at: Timestamp,
    interval_ms: i64,
    /// By GPU and PID, each with its own time.
    rows: BTreeMap<(usize, u32), (Timestamp, ProcessRow)>,
}

struct Running {
    process: Arc<Process>,
    last_seen: Timestamp,
    missed_rounds: u32,
}

pub struct ProcessLists<'a> {
    gpus: &'a Gpus,
    file_names: &'a [String],
    /// By file and host, since each file has rounds of its own.
    open: BTreeMap<(usize, usize), Round>,
    watched: HashMap<(usize, usize), Vec<usize>>,
    /// Per GPU, by PID.
    running: Vec<HashMap<u32, Running>>,
    /// Every GPU, PID and name so far.
    known: HashSet<(u32, u32, u32)>,
}

impl<'a> ProcessLists<'a> {
    pub fn new(gpus: &'a Gpus, file_names: &'a [String]) -> Self {
        let running = gpus.all().iter().map(|_| HashMap::new()).collect();
        Self { gpus, file_names, open: BTreeMap::new(), watched: HashMap::new(), running, known: HashSet::new() }
    }

    /// A row that only says that there was a list opens a round, in which the GPU may have no process.
    pub fn add(&mut self, row: &Row, interval_ms: i64, emit: Emit) -> Result<(), LogError> {
        let Row { at, file, gpu, .. } = *row;
        let process = row.process();
        let key = process.as_ref().map(|process| (gpu, process.key()));
        let source = (file, self.gpus.all()[gpu].host);
        let comes_again = |round: &Round| match key {
            Some(key) => round.rows.get(&key).is_some_and(|&(seen, _)| seen != at),
            None => round.at != at,
        };
        let over = self.open.extract_if(.., |&open, round| {
            at - round.at > round.interval_ms / 2 || open == source && comes_again(round)
        });
        let over = over.collect();
        self.close(over, emit)?;
        let round = self.open.entry(source).or_insert_with(|| Round { at, interval_ms, rows: BTreeMap::new() });
        if round.rows.len() == MAX_ROWS_IN_ROUND {
            let why = format!("it lists over {MAX_ROWS_IN_ROUND} processes at {at}; check its columns");
            return Err(LogError::Refused { file: self.file_names[file].clone(), why });
        }
        if let Some((key, process)) = key.zip(process) {
            round.rows.entry(key).or_insert((at, process));
        }
        Ok(())
    }

    pub fn finish(mut self, emit: Emit) -> Result<(), LogError> {
        let open = std::mem::take(&mut self.open);
        self.close(open.into_iter().collect(), emit)
    }

    fn close(&mut self, mut rounds: Vec<((usize, usize), Round)>, emit: Emit) -> Result<(), LogError> {
        rounds.sort_by_key(|(_, round)| round.at);
        for (source, Round { at, interval_ms, rows }) in rounds {
            let mut lists: BTreeMap<_, _> = self.watched_by(source).iter().map(|&gpu| (gpu, Vec::new())).collect();
            for &gpu in lists.keys() {
                // Overlapping files bring the same round again, which is no second miss.
                let missing = self.running[gpu].values_mut().filter(|running| running.last_seen < at);
                missing.for_each(|running| running.missed_rounds += 1);
            }
            for ((gpu, _), (_, row)) in rows {
                let process = self.identify(gpu, &row, at, interval_ms);
                lists.entry(gpu).or_default().push(ProcessSample {
                    process,
                    memory_mib: row.memory_mib,
                    sm_percent: row.sm_percent,
                });
            }
            for (gpu, processes) in lists {
                self.running[gpu].retain(|_, running| running.missed_rounds < MISSED_ROUNDS);
                let gpu = self.gpus.all()[gpu].key.clone();
                emit(&Record::Processes(ProcessList { gpu, at, interval_ms, processes }))?;
            }
        }
        Ok(())
    }

    /// The GPUs on which a file would show a process: those that it names, and those that no process log names.
    fn watched_by(&mut self, (file, host): (usize, usize)) -> &[usize] {
        let gpus = self.gpus.all();
        self.watched.entry((file, host)).or_insert_with(|| {
            let on_host = || (0..gpus.len()).filter(|&gpu| gpus[gpu].host == host && !gpus[gpu].is_mig());
            let by_uuid = on_host().any(|gpu| gpus[gpu].process_files.contains(&file) && gpus[gpu].info.uuid.is_some());
            let unused = |gpu: usize| by_uuid && gpus[gpu].process_files.is_empty() && gpus[gpu].info.uuid.is_some();
            on_host().filter(|&gpu| gpus[gpu].process_files.contains(&file) || unused(gpu)).collect()
        })
    }

    fn identify(&mut self, gpu: usize, row: &ProcessRow, at: Timestamp, interval_ms: i64) -> Arc<Process> {
        let silence_ms = (SILENT_INTERVALS * interval_ms).max(LEAST_SILENCE_MS);
        if let Some(running) = self.running[gpu].get_mut(&row.key())
            && (row.name.is_none() || running.process.name == row.name)
            && at - running.last_seen <= silence_ms
        {
            running.last_seen = at;
            running.missed_rounds = 0;
            return running.process.clone();
        }
        // The first holder of a PID is known by its name alone, so that it stays one process over logs that are
        // imported one by one. A later holder is also known by the second of its start.
        let name = row.labels_hash();
        let first = self.known.len() < MAX_KNOWN && self.known.insert((gpu as u32, row.pid, name));
        let started = if first { 0 } else { (at.0 / SECOND_MS) as u64 };
        let kind = match row.name.as_deref() {
            // pmon cuts a name short.
            Some("nvidia-cuda-mps-server" | "nvidia-cuda-mps") => ProcessKind::MpsServer,
            _ if row.is_graphics => ProcessKind::Graphics,
            _ => ProcessKind::Compute,
        };
        let process = Arc::new(Process {
            pid: row.pid,
            incarnation: started << 32 | u64::from(name),
            kind,
            name: row.name.clone(),
            user: row.user.clone(),
            ..Process::default()
        });
        self.running[gpu].insert(row.key(), Running { process: process.clone(), last_seen: at, missed_rounds: 0 });
        process
    }
}
