//! What nodes know of jobs besides their processes: allocations, and accounts of how they ran and ended.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::exported::{self, key};
use gpulore_model::{
    Allocation, AllocationWatch, Allocations, GpuId, JobAccount, JobKey, JobKind, JobQuery, Label, ProcessFilter,
    ReadError, Timestamp, Window,
};

use super::context::Context;
use super::names::{BY_SUBJECT, selector};
use super::processes::{alternatives, describe, described, identify, on_host};
use crate::transport::{Fold, Matchers, pieces, time_of};

/// The stamps of the points that tell of `window`. The step after it shows what outlived it.
fn stamps(context: &Context, gpus: &[GpuId], window: Window) -> Result<Window, ReadError> {
    let step_ms = context.inventory()?.step_ms(gpus);
    let end = (window.end + 2 * step_ms).min(context.api.now);
    Ok(Window::new(window.start.min(end - step_ms), end))
}

/// The watches are left out where the query has a filter.
pub fn allocations(context: &Context, query: &JobQuery) -> Result<Allocations, ReadError> {
    let JobQuery { gpus, window, filter, .. } = query;
    if gpus.is_empty() || *filter != ProcessFilter::default() {
        return Ok(Allocations { items: matching(context, gpus, *window, filter)?, watches: Vec::new() });
    }
    let watches = watches(context, gpus, *window)?;
    let items = if watches.is_empty() { Vec::new() } else { matching(context, gpus, *window, filter)? };
    Ok(Allocations { items, watches })
}

fn watches(context: &Context, gpus: &[GpuId], window: Window) -> Result<Vec<AllocationWatch>, ReadError> {
    let inventory = context.inventory()?;
    let known = selector(exported::ALLOCATIONS_KNOWN).and(&inventory.select(gpus, window).matchers);
    let mut watches = Vec::new();
    for piece in pieces(stamps(context, gpus, window)?) {
        let mut by_end: BTreeMap<Timestamp, Vec<String>> = BTreeMap::new();
        for row in context.api.query(&known.folded(Fold::Max, piece.length_ms(), BY_SUBJECT), piece.end)? {
            if let Some((until, uuid)) = row.time().zip(row.labels.text(key::GPU)) {
                by_end.entry(until).or_default().push(uuid);
            }
        }
        let touching = by_end.into_iter().filter(|(until, _)| *until >= window.start);
        watches.extend(touching.map(|(until, uuids)| AllocationWatch::new(uuids, piece.start.min(until), until)));
    }
    Ok(watches)
}

/// One for each GPU and stretch.
fn matching(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
    filter: &ProcessFilter,
) -> Result<Vec<Allocation>, ReadError> {
    let inventory = context.inventory()?;
    let selection = inventory.select(gpus, window);
    let by = [&described()[..], &[key::EDGE]].concat();
    let mut found: HashMap<(GpuId, JobKey, Timestamp), Allocation> = HashMap::new();
    for piece in pieces(stamps(context, gpus, window)?).filter(|_| !gpus.is_empty()) {
        let term =
            |one: &Matchers| selector(exported::ALLOCATION_SEEN).and(one).folded(Fold::Max, piece.length_ms(), &by);
        let terms: Vec<_> = alternatives(filter, selection.matchers.clone()).iter().map(term).collect();
        for row in context.api.instant(&terms, piece.end)?.into_iter().flatten() {
            let Some(((gpu, _, since), until)) = identify(inventory, &row.labels).zip(row.time()) else { continue };
            if !selection.has(gpu) || since >= window.end || until < window.start {
                continue;
            }
            let process = describe(&row.labels);
            let new = Allocation::new(process.job(), Vec::from_iter(row.labels.text(key::GPU)), since);
            let allocation = found.entry((gpu, process.job(), since)).or_insert(new);
            allocation.until = allocation.until.max(until);
            allocation.has_ended |= row.labels.get(key::EDGE) == Some(exported::ENDED);
            allocation.user = allocation.user.take().or(process.user.clone());
            allocation.account = allocation.account.take().or(process.account.clone());
            let instance = process.mig_uuid.clone().filter(|uuid| !allocation.mig_uuids.contains(uuid));
            allocation.mig_uuids.extend(instance);
        }
    }
    Ok(found.into_values().collect())
}

pub fn accounts(
    context: &Context,
    window: Window,
    kind: JobKind,
    name: Option<&str>,
) -> Result<Vec<JobAccount>, ReadError> {
    let inventory = context.inventory()?;
    let matchers = inventory.scope().equal(key::JOB_KIND, <&str>::from(kind)).equal_if(key::JOB_NAME, name);
    let user = Label::User.attribute();
    let program = Label::Name.attribute();
    let by = [key::HOST, key::JOB_NAME, key::JOB_INSTANCE, key::FIRST_SEEN, key::JOB_GPUS, key::FIGURE, user, program];
    let gpus: Vec<GpuId> = inventory.devices.iter().map(|device| device.gpu.id).collect();
    let mut found: HashMap<(String, JobKey, Timestamp), JobAccount> = HashMap::new();
    for piece in pieces(stamps(context, &gpus, window)?) {
        let figures = selector(exported::JOB_FIGURE).and(&matchers).folded(Fold::Last, piece.length_ms(), &by);
        for row in context.api.query(&figures, piece.end)? {
            let labels = &row.labels;
            let (Some(host), Some(name), Some(since), Some(figure), Some(value)) = (
                labels.get(key::HOST),
                labels.text(key::JOB_NAME),
                labels.parsed(key::FIRST_SEEN).map(time_of),
                labels.get(key::FIGURE),
                row.value(),
            ) else {
                continue;
            };
            let job = on_host(JobKey::new(kind, name, labels.text(key::JOB_INSTANCE).unwrap_or_default()), host);
            let account = found.entry((host.into(), job.clone(), since)).or_insert(JobAccount::new(job, since));
            account.user = account.user.take().or(labels.text(user));
            account.program = account.program.take().or(labels.text(program));
            if let Some(uuids) = labels.get(key::JOB_GPUS) {
                account.given_gpus = uuids.split(',').map(Into::into).collect();
            }
            exported::set_job_figure(account, figure, value);
        }
    }
    Ok(found.into_values().filter(|account| account.since < window.end && account.until >= window.start).collect())
}
