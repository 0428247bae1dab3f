//! GPU time and energy: sums of the amounts that nodes export for each step.

use std::collections::HashMap;

use gpulore_model::exported::{self, Instrument, key};
use gpulore_model::{GpuId, Grouping, Label, ReadError, Subject, Usage, UsageGroup, UsageKey, Window};

use super::context::Context;
use super::names::{BY_SUBJECT, selector};
use super::processes::{BY_PROCESS, describe};
use crate::cache::Figure;
use crate::transport::{Fold, Selector};

/// Each point is rounded, so the holders' shares may miss the total by this part of it.
const ROUNDING: f64 = 1e-4;

/// In the order that [`usage`] takes.
fn amounts(time: Instrument, energy: Instrument) -> [Selector; 4] {
    let in_state = |state| selector(time).equal(key::STATE, state);
    [in_state(exported::HELD), in_state(exported::BUSY), in_state(exported::IDLE), selector(energy)]
}

fn usage([held, busy, idle, energy_joules]: [Option<f64>; 4]) -> Usage {
    let [held_ms, busy_ms, idle_ms] = [held, busy, idle].map(|seconds| seconds.map(|seconds| seconds * 1000.0));
    Usage { held_ms, busy_ms, idle_ms, energy_joules, ..Usage::default() }
}

/// The attributes from which [`Grouping::key`] makes a holder's key.
fn attributes(grouping: Grouping) -> Vec<&'static str> {
    match grouping.label() {
        Some(label) => {
            [label.scope(), Some(label), label.stand_in()].into_iter().flatten().map(Label::attribute).collect()
        }
        None => [BY_PROCESS, &[Label::Name, Label::Script].map(Label::attribute)].concat(),
    }
}

pub fn read(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
    grouping: Grouping,
) -> Result<Vec<UsageGroup>, ReadError> {
    let inventory = context.inventory()?;
    let stamps = context.api.stamps(window, inventory.step_ms(gpus));
    let length_ms = stamps.length_ms();
    if gpus.is_empty() || length_ms == 0 {
        return Ok(Vec::new());
    }
    let figures = amounts(exported::STEP_GPU_TIME, exported::STEP_GPU_ENERGY);
    let subjects: Vec<_> = gpus.iter().copied().map(Subject::Gpu).collect();
    let wanted = figures.map(|selector| (Figure { selector, fold: Fold::Sum, length_ms }, &subjects[..]));
    let columns = context.columns(&wanted, stamps)?;
    let by_gpu =
        gpus.iter().map(|&gpu| (gpu, usage([0, 1, 2, 3].map(|amount| columns[amount].value(&Subject::Gpu(gpu))))));
    if !grouping.needs_processes() {
        return Ok(by_gpu.map(|(gpu, usage)| UsageGroup { key: UsageKey::Gpu(gpu), usage }).collect());
    }

    let selection = inventory.select(gpus, window);
    let by_gpu_too = !selection.is_exact && grouping != Grouping::Process;
    let by = [&attributes(grouping)[..], if by_gpu_too { BY_SUBJECT } else { &[] }].concat();
    let terms = amounts(exported::STEP_PROCESS_TIME, exported::STEP_PROCESS_ENERGY)
        .map(|selector| selector.and(&selection.matchers).folded(Fold::Sum, length_ms, &by));
    let (mut groups, mut held, mut total) = (HashMap::<UsageKey, Usage>::new(), Usage::default(), Usage::default());
    for (amount, rows) in context.api.each(terms, stamps.end)?.into_iter().enumerate() {
        for row in rows {
            let gpu = if row.labels.get(key::GPU).is_some() { inventory.find(&row.labels) } else { Some(gpus[0]) };
            let Some(gpu) = gpu.filter(|&gpu| selection.has(gpu)) else { continue };
            let is_summed = grouping == Grouping::Process && row.labels.get(key::PID).is_none();
            let key = if is_summed { UsageKey::Unknown } else { grouping.key(gpu, Some(&describe(&row.labels))) };
            let share = usage([0, 1, 2, 3].map(|other| row.value().filter(|_| other == amount)));
            *groups.entry(key).or_default() += share;
            held += share;
        }
    }
    by_gpu.for_each(|(_, usage)| total += usage);
    let rest = |amount: fn(&Usage) -> Option<f64>| {
        let rest = amount(&total)? - amount(&held).unwrap_or_default();
        Some(if rest > ROUNDING * amount(&total)? { rest } else { 0.0 })
    };
    let nobody = Usage {
        held_ms: total.held_ms.map(|_| 0.0),
        busy_ms: rest(|usage| usage.busy_ms),
        idle_ms: total.idle_ms.map(|_| 0.0),
        energy_joules: rest(|usage| usage.energy_joules),
        ..Usage::default()
    };
    if nobody.busy_ms > Some(0.0) || nobody.energy_joules > Some(0.0) {
        groups.insert(UsageKey::Nobody, nobody);
    }
    Ok(groups.into_iter().map(|(key, usage)| UsageGroup { key, usage }).collect())
}
