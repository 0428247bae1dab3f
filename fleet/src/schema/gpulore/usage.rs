//! GPU time and energy: sums of the amounts that nodes export for each step.

use std::collections::HashMap;

use gpulore_model::exported::{self, Amount, key};
use gpulore_model::{GpuId, Grouping, Label, ProcessFilter, ReadError, Subject, Usage, Window};

use super::context::Context;
use super::names::{BY_SUBJECT, Figure, selector};
use super::processes::{alternatives, describe, described};
use crate::shares::{Holder, Share};
use crate::transport::{Fold, Selector, pieces};

/// Each point is rounded, so the holders' shares may miss the total by this part of it.
const ROUNDING: f64 = 1e-4;

fn series(amount: &Amount, instrument: exported::Instrument) -> Selector {
    amount.state.into_iter().fold(selector(instrument), |series, state| series.equal(key::STATE, state))
}

/// The attributes from which [`Grouping::key`] makes a holder's key.
fn attributes(grouping: Grouping) -> Vec<&'static str> {
    match grouping.label() {
        Some(label) => {
            [label.scope(), Some(label), label.stand_in()].into_iter().flatten().map(Label::attribute).collect()
        }
        None => described(),
    }
}

/// All that `gpus` did. Where `groupings` do not tell GPUs apart, a holder's share of them all is given to the first.
pub fn shares(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
    groupings: &[Grouping],
) -> Result<Vec<Share>, ReadError> {
    let stamps = context.api.stamps(window, context.inventory()?.step_ms(gpus));
    let length_ms = stamps.length_ms();
    let Some(&first) = gpus.first().filter(|_| length_ms > 0) else { return Ok(Vec::new()) };
    let subjects: Vec<_> = gpus.iter().copied().map(Subject::Gpu).collect();
    let figure = |amount: &Amount| Figure { selector: series(amount, amount.of_a_gpu), fold: Fold::Sum, length_ms };
    let wanted: Vec<_> = exported::AMOUNTS.iter().map(|amount| (figure(amount), &subjects[..])).collect();
    let columns = context.columns(&wanted, stamps)?;
    let of_a_gpu = |&gpu: &GpuId| {
        let mut usage = Usage::default();
        for (amount, column) in exported::AMOUNTS.iter().zip(&columns) {
            amount.set(&mut usage, column.value(&Subject::Gpu(gpu)));
        }
        Share { gpu, holder: Holder::Nobody, usage }
    };
    let by_gpu: Vec<Share> = gpus.iter().map(of_a_gpu).collect();
    let is_of_an_earlier_release = |share: &Share| share.usage.held_ms > Some(0.0) && share.usage.billed_ms.is_none();
    if by_gpu.iter().any(is_of_an_earlier_release) && by_gpu.iter().any(|share| share.usage.billed_ms.is_some()) {
        context
            .api
            .incomplete("Unused hours, memory and cost leave out the nodes of an earlier release, which export none.");
    }
    if !groupings.iter().any(|grouping| grouping.needs_processes()) {
        return Ok(by_gpu);
    }

    let by: Vec<_> = groupings.iter().copied().flat_map(attributes).collect();
    let mut shares = of_holders(context, gpus, window, &by, &ProcessFilter::default())?;
    let sum = |shares: &[Share]| {
        let mut sum = Usage::default();
        shares.iter().for_each(|share| sum += share.usage);
        sum
    };
    let total = sum(&by_gpu);
    let held = sum(&shares);
    let mut nobody = Usage::default();
    for amount in exported::AMOUNTS {
        let rest = amount.get(total).map(|total| (total - amount.get(held).unwrap_or_default(), total));
        amount.set(&mut nobody, rest.map(|(rest, total)| if rest > ROUNDING * total { rest } else { 0.0 }));
    }
    if nobody.busy_ms > Some(0.0) || nobody.energy_joules > Some(0.0) {
        shares.push(Share { gpu: first, holder: Holder::Nobody, usage: nobody });
    }
    Ok(shares)
}

/// The shares of the processes and allocations that match, by the attributes `by`.
pub fn of_holders(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
    by: &[&str],
    filter: &ProcessFilter,
) -> Result<Vec<Share>, ReadError> {
    let inventory = context.inventory()?;
    let stamps = context.api.stamps(window, inventory.step_ms(gpus));
    let selection = inventory.select(gpus, window);
    let alternatives = match *filter == ProcessFilter::default() {
        true => vec![selection.matchers.clone()],
        false => alternatives(filter, selection.matchers.clone()),
    };
    let Some(&first) = gpus.first().filter(|_| stamps.length_ms() > 0 && !alternatives.is_empty()) else {
        return Ok(Vec::new());
    };
    let mut by = [by, if selection.is_exact { &[] } else { BY_SUBJECT }].concat();
    by.sort_unstable();
    by.dedup();
    let term = |amount: &Amount, length_ms| {
        let series = series(amount, amount.of_a_process);
        let each = alternatives.iter().map(|one| series.and(one).over(Fold::Sum, length_ms));
        Fold::Sum.across(&by, &each.collect::<Vec<_>>().join(" or "))
    };
    // An answer with a row for each process is long, so then only one is held at a time.
    let at_once = if by.contains(&key::PID) && gpus.len() > 64 { 1 } else { exported::AMOUNTS.len() };
    let mut found: HashMap<(GpuId, Holder), Usage> = HashMap::new();
    for (piece, amounts) in
        pieces(stamps).flat_map(|piece| exported::AMOUNTS.chunks(at_once).map(move |some| (piece, some)))
    {
        let terms: Vec<_> = amounts.iter().map(|amount| term(amount, piece.length_ms())).collect();
        let answers = context.api.instant(&terms, piece.end)?;
        for (amount, row) in
            amounts.iter().zip(answers).flat_map(|(amount, rows)| rows.into_iter().map(move |row| (amount, row)))
        {
            let gpu = if row.labels.get(key::GPU).is_some() { inventory.find(&row.labels) } else { Some(first) };
            let Some(gpu) = gpu.filter(|&gpu| selection.has(gpu)) else { continue };
            let is_summed = by.contains(&key::PID) && row.labels.get(key::PID).is_none();
            let holder = if is_summed { Holder::Unknown } else { Holder::Known(describe(&row.labels)) };
            let mut usage = Usage::default();
            amount.set(&mut usage, row.value());
            *found.entry((gpu, holder)).or_default() += usage;
        }
    }
    Ok(found.into_iter().map(|((gpu, holder), usage)| Share { gpu, holder, usage }).collect())
}
