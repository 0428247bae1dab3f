//! `--allocation-dir`: a file for each GPU, with a line `JOBID [UID [ACCOUNT [ARRAY_TASK]]]` for each job.
//!
//! A crash leaves lines behind. One is passed over if it was written before this boot, or has been there for longer
//! than the longest job with no process of its job on a GPU. The files themselves are never changed.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpulore_model::text::{bounded, inert, quoted, read_small_file};
use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{JobKey, JobKind, Timestamp};

use super::answer::{Answer, Grant};
use super::devices::{self, Device};
use crate::context::Context;
use crate::state::KnownGpu;

const MEMO: &str = "collector.allocation_lines";
const MAX_FILES: usize = 1024;
const MAX_LINES: usize = 256;
const MAX_ID_BYTES: usize = 64;
const FORM: &str = "write JOBID [UID [ACCOUNT]]";
/// The time of the boot moves when the clock is corrected.
const BOOT_SLACK_MS: i64 = 10 * SECOND_MS;

/// When a line was written at the latest, and whether that was in this boot.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
struct Origin {
    at: Timestamp,
    is_of_this_boot: bool,
}

pub(super) struct Folder {
    context: Arc<Context>,
    path: PathBuf,
    max_age_ms: i64,
    booted_at: Option<Timestamp>,
    /// By file and job. A file's own time will not do, since each job that comes or goes renews it.
    origins: BTreeMap<String, Origin>,
}

impl Folder {
    pub(super) fn new(context: Arc<Context>, path: PathBuf, max_age_ms: i64) -> Self {
        let stat = fs::read_to_string(context.settings.proc_root.join("stat")).unwrap_or_default();
        let boot_seconds = stat.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<u32>().ok());
        let booted_at = boot_seconds.map(|seconds| Timestamp(i64::from(seconds) * SECOND_MS));
        let (boot_id, mut origins): (Option<String>, BTreeMap<_, Origin>) =
            context.outlet.recall(MEMO).unwrap_or_default();
        if boot_id != context.boot_id {
            for origin in origins.values_mut() {
                origin.is_of_this_boot = false;
            }
        }
        Self { context, path, max_age_ms, booted_at, origins }
    }

    pub(super) fn read(&mut self, known: &[KnownGpu], answer: &mut Answer) -> Result<(), String> {
        let folder = inert(&self.path.display().to_string());
        let entries =
            fs::read_dir(&self.path).and_then(|entries| entries.take(MAX_FILES + 1).collect::<Result<Vec<_>, _>>());
        let mut entries = entries.map_err(|error| format!("--allocation-dir {folder} cannot be read: {error}"))?;
        if entries.len() > MAX_FILES {
            return Err(format!(
                "--allocation-dir {folder} has over {MAX_FILES} files, where it should have one for each GPU"
            ));
        }
        entries.sort_by_key(fs::DirEntry::file_name);
        let mut origins = BTreeMap::new();
        for entry in entries {
            let name = entry.file_name().to_string_lossy().into_owned();
            // Locks, drafts and an editor's copies.
            if name.starts_with('.') || name.ends_with('~') {
                continue;
            }
            let Some(device) = devices::find(&name, known) else {
                let holds_something = entry.metadata().is_ok_and(|metadata| metadata.len() > 0);
                answer
                    .strange_devices
                    .extend(holds_something.then(|| format!("the file {} in {folder}", quoted(&name))));
                continue;
            };
            match read_file(&entry.path()) {
                Ok(Some((text, written_at))) => {
                    let file = format!("{folder}/{}", inert(&name));
                    self.take_lines(&file, &text, written_at, &device, &mut origins, answer);
                }
                Ok(None) => {}
                Err(why) => {
                    answer.troubles.push(inert(&why));
                    answer.unknown_gpus.push(device.gpu);
                }
            }
        }
        if origins != self.origins {
            self.context.outlet.remember(MEMO, &(&self.context.boot_id, &origins));
            self.origins = origins;
        }
        Ok(())
    }

    fn take_lines(
        &self,
        file: &str,
        text: &str,
        written_at: Timestamp,
        device: &Device,
        origins: &mut BTreeMap<String, Origin>,
        answer: &mut Answer,
    ) {
        let is_of_this_boot = self.booted_at.is_none_or(|booted_at| written_at >= booted_at - BOOT_SLACK_MS);
        let mut lines =
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let grants_before = answer.grants.len();
        let mut has_a_nameless_line = false;
        for (number, line) in lines.by_ref().take(MAX_LINES) {
            let (grant, fault) = parse_line(line, device);
            answer.troubles.extend(fault.map(|fault| format!("{file} line {number}: {fault}; {FORM}")));
            has_a_nameless_line |= grant.is_none();
            let Some(grant) = grant else { continue };
            let key = format!("{} {}", device.gpu, grant.job.name);
            let origin = self.origins.get(&key).copied().unwrap_or(Origin { at: written_at, is_of_this_boot });
            origins.insert(key, origin);
            match self.staleness(&grant.job.name, origin) {
                Some(why) => answer
                    .troubles
                    .push(format!("{file} line {number}: job {} is passed over, since {why}", grant.job.name)),
                None => answer.grants.push(grant),
            }
        }
        // It may be meant for a job, so the GPU must not look free.
        if has_a_nameless_line && answer.grants.len() == grants_before {
            answer.unknown_gpus.push(device.gpu.clone());
        }
        if let Some((number, _)) = lines.next() {
            answer.troubles.push(format!("{file} line {number}: only {MAX_LINES} jobs are read of one file"));
        }
    }

    fn staleness(&self, job: &str, origin: Origin) -> Option<String> {
        let why = if !origin.is_of_this_boot {
            "it was written before this boot".into()
        } else if self.context.clock.now() - origin.at > self.max_age_ms {
            format!("it is older than --allocation-max-age ({})", format_duration_ms(self.max_age_ms))
        } else {
            return None;
        };
        let holders = self.context.holders.computing();
        let mut ids = holders.iter().flat_map(|holder| [&holder.process.slurm_job, &holder.process.slurm_array_task]);
        (!ids.any(|id| id.as_deref() == Some(job))).then_some(why)
    }
}

/// Its text and when it was written. `None` if it has just been removed.
fn read_file(path: &Path) -> Result<Option<(String, Timestamp)>, String> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found.map_err(|error| format!("cannot read {}: {error}", path.display()))?,
    };
    if !metadata.is_file() {
        return Err(format!("{} is no plain file", path.display()));
    }
    match read_small_file(path) {
        Err(_) if !path.exists() => Ok(None),
        text => Ok(Some((text?, Timestamp(metadata.mtime().clamp(0, u32::MAX.into()) * SECOND_MS)))),
    }
}

/// `4711`, an array's `2_7`, PBS's `4711.head`, or a SLUID.
fn is_a_job_id(word: &str) -> bool {
    let begins_well = word.starts_with(|c: char| c.is_ascii_digit()) || crate::owner::is_a_sluid(word);
    begins_well && word.len() <= MAX_ID_BYTES && word.chars().all(|c| c.is_ascii_alphanumeric() || "_+.-[]".contains(c))
}

/// The grant, if the line names a job, and what is wrong with the line. `-` stands for a field that is not known.
fn parse_line(line: &str, device: &Device) -> (Option<Grant>, Option<String>) {
    let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
    let id = words.next().unwrap_or_default();
    if !is_a_job_id(id) {
        return (None, Some(format!("{} is no job id", quoted(id))));
    }
    let mut grant = Grant::new(JobKey::new(JobKind::Slurm, id, ""), device.clone());
    let [uid, account, array_task, more] = [(); 4].map(|()| words.next().filter(|word| *word != "-"));
    grant.account = account.map(bounded);
    grant.uid = uid.and_then(|uid| uid.parse().ok());
    if let Some(uid) = uid.filter(|_| grant.uid.is_none()) {
        return (Some(grant), Some(format!("{} is no UID", quoted(uid))));
    }
    grant.array_task = array_task.filter(|task| task.contains('_') && is_a_job_id(task)).map(Into::into);
    let extra = array_task.filter(|_| grant.array_task.is_none()).or(more);
    (Some(grant), extra.map(|word| format!("{} is one word too many", quoted(word))))
}
