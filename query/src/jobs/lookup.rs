//! Finding the job that a label, a Slurm id, a pod, a container, a PID, a script or `last` names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use gpulore_model::text::{inert, quoted};
use gpulore_model::{JobKey, JobKind, Label, Matching, ProcessFilter, Window};

use super::catalogue::{Catalogue, Sighting};
use super::ids::{JobIds, full_id, suffix};
use super::job::{Job, by_label, filters_for};
use super::loading::SPARE_LOADS;
use crate::error::{Error, ErrorKind};

/// Fewer digits would match containers by chance.
const SHORTEST_CONTAINER_ID: usize = 4;
const NEAREST_SHOWN: usize = 5;
/// The nearest names are looked for among this many of the latest jobs.
const NEAREST_AMONG: usize = 2000;
/// The work of comparing names grows with their length.
const COMPARED_CHARS: usize = 64;

/// What one reading of a name has found.
struct Match {
    /// The id that says which reading is meant.
    reading: String,
    sighting: Sighting,
    /// The earlier jobs that it fits too, the latest first.
    earlier: Vec<JobKey>,
}

impl Match {
    fn first_of(reading: String, sightings: Vec<Sighting>) -> Option<Self> {
        let mut sightings = sightings.into_iter();
        Some(Self { reading, sighting: sightings.next()?, earlier: sightings.map(|sighting| sighting.key).collect() })
    }
}

/// The job that `text` names.
pub(crate) fn find(all: &Catalogue, text: &str) -> Result<Job, Error> {
    let job = if text.eq_ignore_ascii_case("last") { Some(last(all)?) } else { named(all, text)? };
    let Some(mut job) = job else { return Err(unknown(all, text)?) };
    let since_then = Window::new(job.window.start, all.all_time.end);
    let namesakes =
        if job.key.instance.is_empty() { Vec::new() } else { fitting(all, job.key.kind, &job.key.name, since_then)? };
    job.id = JobIds::since(all.context, &all.gpus, job.window.start).knowing(&namesakes).of(&job.key)?;
    Ok(job)
}

fn named(all: &Catalogue, text: &str) -> Result<Option<Job>, Error> {
    let mut found: BTreeMap<JobKey, Match> = BTreeMap::new();
    for (kind, name) in readings(text) {
        // Digits alone are far likelier a Slurm id or a PID.
        let is_far_fetched = kind == JobKind::Container && name.parse::<u32>().is_ok() && !found.is_empty();
        if !is_far_fetched && let Some(latest) = latest_named(all, kind, name)? {
            found.entry(latest.sighting.key.clone()).or_insert(latest);
        }
    }
    if found.is_empty() {
        // A label may itself begin as an id does.
        let labelled = if text.contains(':') { latest_named(all, JobKind::Run, text)? } else { None };
        let latest = if labelled.is_some() { labelled } else { latest_of_a_script(all, text)? };
        found.extend(latest.map(|latest| (latest.sighting.key.clone(), latest)));
    }
    if found.len() > 1 {
        let ids: Vec<String> = found.values().map(|found| inert(&found.reading)).collect();
        return Err(Error::bad_argument(format!(
            "{} fits several jobs; give one of: {}",
            quoted(text),
            ids.join(", ")
        )));
    }
    let Some(Match { sighting, earlier, .. }) = found.into_values().next() else { return Ok(None) };
    if let Some(before) = earlier.first() {
        let count = earlier.len() + 1;
        let before = inert(&full_id(before));
        all.context
            .note(format!("{} fits {count} jobs, and this is the latest; the one before is {before}.", quoted(text)));
    }
    Ok(all.load(&[sighting])?.pop())
}

/// The jobs of `window` that `name` fits as a name of this kind, the latest first.
fn fitting(all: &Catalogue, kind: JobKind, name: &str, window: Window) -> Result<Vec<Sighting>, Error> {
    let mut found = Vec::new();
    for filter in filters_for(kind, name) {
        if found.is_empty() {
            found = all.sightings(&all.gpus, window, &filter)?;
        }
    }
    if let Some((namespace, _)) = name.split_once('/').filter(|_| kind == JobKind::Pod) {
        found.retain(|sighting| sighting.process.namespace.as_deref() == Some(namespace));
    }
    // A Slurm job or a pod that is known as such is meant rather than a run inside it.
    if matches!(kind, JobKind::Slurm | JobKind::Pod) && found.iter().any(|sighting| sighting.key.kind == kind) {
        found.retain(|sighting| sighting.key.kind == kind);
    }
    Ok(found)
}

/// `text` may end in a job id's suffix, or in a run's own id.
fn latest_named(all: &Catalogue, kind: JobKind, text: &str) -> Result<Option<Match>, Error> {
    let reading = format!("{}:{text}", <&str>::from(kind));
    if let Some((name, wanted)) = text.rsplit_once('@') {
        let is_wanted =
            |Sighting { key, .. }: &Sighting| wanted == key.instance || wanted.eq_ignore_ascii_case(&suffix(key));
        for window in Catalogue::ends_of(all.all_time) {
            if let Some(sighting) = fitting(all, kind, name, window)?.into_iter().find(is_wanted) {
                return Ok(Some(Match { reading, sighting, earlier: Vec::new() }));
            }
        }
    }
    // A label may itself hold an `@`.
    Ok(Match::first_of(reading, fitting(all, kind, text, all.all_time)?))
}

fn latest_of_a_script(all: &Catalogue, script: &str) -> Result<Option<Match>, Error> {
    let filter = by_label(Label::Script, Matching::Whole, script.into());
    Ok(Match::first_of(script.into(), all.sightings(&all.gpus, all.all_time, &filter)?))
}

fn last(all: &Catalogue) -> Result<Job, Error> {
    let user = all.context.user_name();
    let mut job = started_last(all, &ProcessFilter { user: user.clone(), ..ProcessFilter::default() })?;
    if user.is_none() {
        all.context.note("This is the last job of any user; `jobs` lists the others.");
    }
    if let Some(user) = user.filter(|_| job.is_none()) {
        job = started_last(all, &ProcessFilter::default())?;
        all.context.note(format!("No job of {} is stored, so this is the last of anyone's.", inert(&user)));
    }
    job.ok_or_else(|| Error::new(ErrorKind::UnknownJob, "no job is stored; `gpulore run -- COMMAND` records one"))
}

fn started_last(all: &Catalogue, filter: &ProcessFilter) -> Result<Option<Job>, Error> {
    for window in Catalogue::ends_of(all.all_time) {
        let job = all.load_latest(&all.latest(&all.gpus, window, filter, 1 + SPARE_LOADS)?.items, 1)?.pop();
        // One that began before the window may be older than others that have ended before it.
        if window == all.all_time || job.as_ref().is_some_and(|job| job.window.start >= window.start) {
            return Ok(job);
        }
    }
    Ok(None)
}

/// For a filter that matches nothing in a window: says when it last did.
pub(crate) fn note_last_match(all: &Catalogue, filter: &ProcessFilter) -> Result<(), Error> {
    let by_label = filter.name.as_ref().map(|name| ProcessFilter {
        name: None,
        label: Some((Label::Run, Matching::Part, name.clone())),
        ..filter.clone()
    });
    for window in Catalogue::ends_of(all.all_time) {
        let mut found = Vec::new();
        for filter in [filter].into_iter().chain(&by_label) {
            found.extend(all.sightings(&all.gpus, window, filter)?);
        }
        if let Some(Sighting { key, window, .. }) = found.iter().max_by_key(|sighting| sighting.window.end) {
            let job = inert(&key.to_string());
            let at = window.end - 1;
            all.context.note(format!("Nothing matches in this window. The last match was at {at}, in the job {job}."));
            return Ok(());
        }
    }
    if *filter != ProcessFilter::default() {
        all.context.note("Nothing matches in all that is stored.");
    }
    Ok(())
}

fn unknown(all: &Catalogue, text: &str) -> Result<Error, Error> {
    let doubt = all.querier.caveats().into_iter().find(|caveat| caveat.incomplete);
    if let Some(doubt) = doubt.filter(|_| all.context.capabilities.of_other_machines) {
        let message = format!("no job called {} was found, but not all was seen. {}", quoted(text), doubt.note);
        return Ok(Error::new(ErrorKind::Unavailable, message));
    }
    let mut known = all.latest(&all.gpus, all.all_time, &ProcessFilter::default(), NEAREST_AMONG)?.items;
    let compared = |text: &str| text.chars().take(COMPARED_CHARS).collect::<String>().to_lowercase();
    let asked = compared(text);
    let likeness = |Sighting { key, process, .. }: &Sighting| {
        let without_its_namespace = key.name.rsplit('/').next().unwrap_or_default();
        let script = process.script.as_deref().unwrap_or_default();
        let names = [&key.to_string(), &key.name, without_its_namespace, script].map(compared);
        names.map(|name| (strsim::normalized_levenshtein(&name, &asked) * 100.0) as u32).into_iter().max()
    };
    known.truncate(NEAREST_AMONG);
    known.sort_by_cached_key(|sighting| Reverse(likeness(sighting)));
    let mut shown = HashSet::new();
    let names = known.iter().map(|sighting| inert(&sighting.key.to_string()));
    let nearest: Vec<String> = names.filter(|name| shown.insert(name.clone())).take(NEAREST_SHOWN).collect();
    let there_are =
        if nearest.is_empty() { "none is stored".into() } else { format!("the nearest are: {}", nearest.join(", ")) };
    Ok(Error::new(ErrorKind::UnknownJob, format!("no job is called {}; {there_are}", quoted(text))))
}

/// The kinds of name that `text` can be.
fn readings(text: &str) -> Vec<(JobKind, &str)> {
    if let Some((kind, name)) = text.split_once(':')
        && let Ok(kind) = kind.trim().to_lowercase().parse()
    {
        return vec![(kind, name.trim())];
    }
    let is_hex = text.len() >= SHORTEST_CONTAINER_ID && text.chars().all(|c| c.is_ascii_hexdigit());
    let kinds = [JobKind::Run, JobKind::Slurm, JobKind::Pod, JobKind::Launcher, JobKind::Pid];
    kinds.into_iter().chain(is_hex.then_some(JobKind::Container)).map(|kind| (kind, text)).collect()
}
