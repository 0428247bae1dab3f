//! Allocations: the stretches in which a GPU's series carried the labels of a pod or a Slurm job.

use std::collections::HashSet;

use gpulore_model::{Allocation, AllocationWatch, Allocations, JobQuery, ReadError, Window};

use super::context::Context;
use super::inventory::instance_uuid;
use super::stretches::{Search, Stretch};

/// One for each GPU and stretch, cut at the ends of the window. It is not known of any one exporter whether it names
/// jobs, so all count as watched once some do.
pub fn read(context: &Context, JobQuery { gpus, window, filter, .. }: &JobQuery) -> Result<Allocations, ReadError> {
    let Context { api, dialect, inventory, .. } = context;
    if filter.user.is_some() {
        api.incomplete("dcgm-exporter shows no users, so it is not known which jobs are that user's.");
    }
    let interval_ms = context.interval_ms();
    // The scrape before a moment stands for it, and the next may be a little late.
    let window = Window::new(window.start - interval_ms * 11 / 10, window.end).intersect(context.memory);
    let Some((witness, window)) = dialect.witness().zip(window).filter(|_| dialect.names_jobs()) else {
        return Ok(Allocations::default());
    };
    let selectors: Vec<_> = dialect.allocated(filter).iter().map(|matchers| witness.and(matchers)).collect();
    let scopes: Vec<_> = inventory.raw_batches(gpus).into_iter().map(|batch| batch.matchers).collect();
    let is_one_job = filter.label.is_some() || filter.pod.is_some() || filter.slurm_job.is_some();
    let search = Search {
        selectors: &selectors,
        scopes: &scopes,
        gpus: if is_one_job { gpus.len().min(1000) } else { gpus.len() },
        by: &dialect.by_allocation(),
        interval_ms,
    };
    let asked: HashSet<_> = gpus.iter().collect();
    let allocation = |Stretch { labels, first, last }| {
        let card = inventory.device(inventory.card(&labels).filter(|card| asked.contains(card))?)?;
        let job = dialect.job(&labels).filter(|job| filter.matches(job))?;
        // It began and ended somewhere between two scrapes.
        let mut allocation =
            Allocation::new(job.job(), Vec::from_iter(card.gpu.info.uuid.clone()), first - interval_ms / 2);
        allocation.until = (last + interval_ms / 2).min(api.now);
        allocation.mig_uuids.extend(instance_uuid(&labels));
        // Its GPU has been scraped since, without it. In a past window, that scrape lies within the last interval.
        let scraped_at = if card.last_seen <= window.end { card.last_seen } else { window.end - interval_ms / 2 };
        allocation.has_ended = scraped_at - last > interval_ms * 3 / 4;
        Some(allocation)
    };
    let items = search.within(api, window)?.into_iter().filter_map(allocation).collect();
    let uuids = gpus.iter().filter_map(|&gpu| inventory.device(gpu)?.gpu.info.uuid.clone()).collect();
    Ok(Allocations { items, watches: vec![AllocationWatch::new(uuids, window.start, window.end)] })
}
