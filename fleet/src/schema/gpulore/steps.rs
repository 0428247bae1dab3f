//! Stepped series of GPUs, hosts and processes. The backend folds the points of each step, in one range query.

use std::collections::BTreeMap;

use gpulore_model::exported;
use gpulore_model::{FlagTimes, Metric, ProcessRecord, ReadError, SeriesRef, Step, Steps, Window};

use super::aggregates::note_unexported_maxima;
use super::context::Context;
use super::names::{BY_SUBJECT, in_unit, maxima_of, selector, values_of};
use super::processes::{BY_PROCESS, identify, identity, select_processes};
use crate::aggregate::{self, STEP_FOLDS, subjects_by_metric};
use crate::cache::Naming;
use crate::stepped::{self, FLAG_BITS, read};
use crate::transport::{Fold, Selector};

/// VictoriaMetrics allows a subquery 100,000 points of each series.
const MAX_SUBQUERY_POINTS: i64 = 50_000;

fn folds(values: &Selector, maxima: &Selector, length_ms: i64, by: &[&str]) -> [String; 4] {
    STEP_FOLDS.map(|fold| if fold == Fold::Max { maxima } else { values }.folded(fold, length_ms, by))
}

fn step(metric: Metric, export_step_ms: i64, folded: [Option<f64>; 4]) -> Option<Step> {
    aggregate::step(metric, export_step_ms, folded, |value| in_unit(metric, value))
}

pub fn of_series(context: &Context, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
    let inventory = context.inventory()?;
    let by_metric = subjects_by_metric(series);
    let sources = by_metric.iter().map(|(&metric, subjects)| {
        let matchers = inventory.matchers(subjects, steps.window);
        [values_of(metric).and(&matchers), maxima_of(metric).and(&matchers)]
    });
    let terms = |[values, maxima]: &[Selector; 2], length_ms| folds(values, maxima, length_ms, BY_SUBJECT);
    let found = read(&context.api, &sources.collect::<Vec<_>>(), steps, terms, |labels| inventory.subject(labels))?;
    note_unexported_maxima(context, by_metric.keys().copied());
    let fill = |&SeriesRef { ref subject, metric }| {
        let own = found.get(&(by_metric.range(..metric).count(), subject.clone()));
        let step_ms = inventory.step_ms(&inventory.witnesses([subject]));
        (0..steps.count()).map(|index| step(metric, step_ms, *own?.get(&index)?)).collect()
    };
    Ok(series.iter().map(fill).collect())
}

/// Nodes export each step's last mask, so each point that has a bit set counts for its whole export step.
pub fn of_flags(context: &Context, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
    let mut all = vec![vec![FlagTimes::default(); steps.count()]; series.len()];
    let inventory = context.inventory()?;
    let export_step_ms = |series: &SeriesRef| inventory.step_ms(&inventory.witnesses([&series.subject]));
    let Some(shortest_ms) = series.iter().map(export_step_ms).min() else { return Ok(all) };
    let recorded = series.iter().filter_map(|series| inventory.witness(&series.subject)?.gpu.recorded);
    let first_at = recorded.map(|recorded| recorded.start.floor(shortest_ms)).min().unwrap_or(context.api.now);
    let Some(window) = steps.window.intersect(Window::new(first_at, context.api.now)) else { return Ok(all) };
    context.api.note("Seconds under each flag go by the last sample of each export step.");

    let by_metric = subjects_by_metric(series);
    let source = |(&metric, subjects): (_, &Vec<_>)| values_of(metric).and(&inventory.matchers(subjects, window));
    let sources: Vec<_> = by_metric.iter().map(source).collect();
    // The last term counts all points.
    let terms = |masks: &Selector, length_ms| -> [String; FLAG_BITS + 1] {
        std::array::from_fn(|bit| {
            masks.points_with((bit < FLAG_BITS).then_some(1 << bit), shortest_ms, length_ms, BY_SUBJECT)
        })
    };
    let parts = Steps { window, step_ms: MAX_SUBQUERY_POINTS * shortest_ms };
    for part in (0..parts.count()).map(|index| Steps { window: parts.span(index), ..steps }) {
        let found = read(&context.api, &sources, part, terms, |labels| inventory.subject(labels))?;
        for (series, times) in series.iter().zip(&mut all) {
            let own = found.get(&(by_metric.range(..series.metric).count(), series.subject.clone()));
            for (&index, points) in own.into_iter().flatten() {
                times[steps.index_of(part.span(index).start)] += &stepped::flag_times(points, export_step_ms(series));
            }
        }
    }
    Ok(all)
}

pub fn of_processes(
    context: &Context,
    wanted: &[(&ProcessRecord, Steps)],
) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
    let inventory = context.inventory()?;
    // Lengths of steps are round, so there are few, however many processes there are.
    let mut by_length: BTreeMap<i64, Vec<(usize, &ProcessRecord, Steps)>> = BTreeMap::new();
    for (place, &(record, steps)) in wanted.iter().enumerate() {
        by_length.entry(steps.step_ms).or_default().push((place, record, steps));
    }
    let mut all = vec![Vec::new(); wanted.len()];
    for (step_ms, group) in by_length {
        let Some(window) = group.iter().map(|(_, _, steps)| steps.window).reduce(Window::union) else { continue };
        let shared = Steps { window, step_ms };
        let matchers =
            select_processes(inventory, group.iter().map(|(_, record, _)| identity(record)).collect(), window);
        let [values, maxima] =
            [exported::PROCESS_MEMORY, exported::PROCESS_MEMORY_MAX].map(|of| selector(of).and(&matchers));
        let terms = |_: &(), length_ms| folds(&values, &maxima, length_ms, BY_PROCESS);
        let found = read(&context.api, &[()], shared, terms, |labels| identify(inventory, labels))?;
        for (place, record, steps) in group {
            let own = found.get(&(0, identity(record)));
            let life = Window::new(record.first_seen, record.last_seen + 1);
            let fill = |index| {
                let shared_index = shared.index_of(steps.span(index).start);
                // A shared step must not bring in a part of the process's life that its own leaves out.
                let is_own = shared.span(shared_index).intersect(life) == steps.span(index).intersect(life);
                step(Metric::MemoryUsed, inventory.step_ms(&[record.gpu]), *own?.get(&shared_index).filter(|_| is_own)?)
            };
            all[place] = (0..steps.count()).map(fill).collect();
        }
    }
    Ok(all)
}
