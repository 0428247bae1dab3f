//! Raw samples as CSV, in the form that the importer reads back.

use std::io::Write;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{Caveat, Detail, Gpu, Hints, Metric, SeriesReader, Steps, SubjectKind, Timestamp, Window};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::context::Context;
use crate::number::Number;
use crate::period::{Period, Scope, series_of};
use crate::render::spreadsheet_text;
use crate::select::row_order;
use crate::{Arguments, Error, arguments, schema};

/// How much is held in memory at once.
const SLICE_MS: i64 = 10 * MINUTE_MS;
const MOST_LOSSES_NAMED: usize = 8;

#[derive(Deserialize, JsonSchema)]
struct ExportArguments {
    #[serde(flatten)]
    scope: Scope,
    /// The columns. Default: every metric that has samples.
    metrics: Option<Vec<Metric>>,
}

/// The arguments of an export, in the form of a question's.
pub fn export_schema() -> Map<String, Value> {
    schema::with_default_window(schema::input::<ExportArguments>(), "1h")
}

pub(crate) fn write(context: Context, given: &Arguments, output: &mut dyn Write) -> Result<(), Error> {
    let ExportArguments { scope, metrics } = arguments::decode(&export_schema(), given)?;
    let Period { mut gpus, inventory, window, .. } = Period::select(&context, &scope, HOUR_MS)?;
    let instances = inventory.into_iter().filter(|gpu| gpus.iter().any(|parent| gpu.is_instance_of(parent)));
    gpus.extend(instances.collect::<Vec<_>>());
    gpus.sort_by(|a, b| row_order(a).cmp(&row_order(b)));
    // A slow consumer must not keep one view of the store open, so each read gets its own.
    let history = context.history;
    let deadline = context.deadline.clone();
    let fresh_querier = || {
        deadline.check()?;
        history.querier(&Hints::new(scope.which.host.clone(), Some(window.start)), &deadline)
    };
    if let Some(metric) = metrics.iter().flatten().find(|metric| metric.subject() != SubjectKind::Gpu) {
        return Err(Error::bad_argument(format!("an export's rows are GPUs; ask history for {}", metric.name())));
    }
    let metrics = match metrics {
        Some(metrics) => metrics,
        None => {
            let importable: Vec<Metric> =
                Metric::OF_GPUS.iter().copied().filter(|&m| m != Metric::ProcessCount).collect();
            having_samples(context.querier()?, &gpus, &importable, window)?
        }
    };
    let mut losses = Vec::new();
    note_losses(&mut losses, context.querier()?.caveats());
    drop(context);

    let mut csv = csv::Writer::from_writer(output);
    let columns = ["timestamp", "host", "index", "uuid", "name"].into_iter().chain(metrics.iter().map(|m| m.name()));
    csv.write_record(columns).map_err(Error::failed)?;
    let recorded = gpus.iter().filter_map(|gpu| gpu.recorded).reduce(Window::union);
    for day in recorded.and_then(|recorded| recorded.intersect(window)).into_iter().flat_map(|all| cut(all, DAY_MS)) {
        let querier = fresh_querier()?;
        let is_empty = having_samples(querier.as_ref(), &gpus, &metrics, day)?.is_empty();
        note_losses(&mut losses, querier.caveats());
        drop(querier);
        for slice in cut(day, SLICE_MS).filter(|_| !is_empty) {
            let querier = fresh_querier()?;
            let samples = querier.samples(&series_of(&gpus, &metrics), slice)?;
            note_losses(&mut losses, querier.caveats());
            drop(querier);
            write_rows(&mut csv, &gpus, metrics.len(), &samples).map_err(Error::failed)?;
        }
    }
    csv.flush().map_err(Error::failed)?;
    if losses.is_empty() {
        return Ok(());
    }
    let more = losses.len().saturating_sub(MOST_LOSSES_NAMED);
    losses.truncate(MOST_LOSSES_NAMED);
    losses.extend((more > 0).then(|| format!("There are {more} more losses.")));
    Err(Error::failed(format!("the export lacks some samples: {}", losses.join(" "))))
}

fn note_losses(losses: &mut Vec<String>, caveats: Vec<Caveat>) {
    for Caveat { note, incomplete } in caveats {
        if incomplete && !losses.contains(&note) {
            losses.push(note);
        }
    }
}

fn cut(window: Window, step_ms: i64) -> impl Iterator<Item = Window> {
    let steps = Steps { window, step_ms };
    (0..steps.count()).map(move |index| steps.span(index))
}

fn having_samples(
    querier: &dyn SeriesReader,
    gpus: &[Gpu],
    metrics: &[Metric],
    window: Window,
) -> Result<Vec<Metric>, Error> {
    let found = querier.aggregates(&series_of(gpus, metrics), window, Detail::Mean)?;
    let has_samples = |column: usize| found.iter().skip(column).step_by(metrics.len()).any(|found| found.samples > 0);
    Ok((0..metrics.len()).filter(|&column| has_samples(column)).map(|column| metrics[column]).collect())
}

/// One row per time and GPU. `samples` goes GPU by GPU, `columns` series each.
fn write_rows(
    csv: &mut csv::Writer<&mut dyn Write>,
    gpus: &[Gpu],
    columns: usize,
    samples: &[Vec<(Timestamp, f64)>],
) -> csv::Result<()> {
    let mut cursors: Vec<_> = samples.iter().map(|series| series.iter().peekable()).collect();
    while let Some(at) = cursors.iter_mut().filter_map(|cursor| Some(cursor.peek()?.0)).min() {
        for (gpu, own) in gpus.iter().zip(cursors.chunks_mut(columns)) {
            let sampled = own.iter_mut().map(|cursor| cursor.next_if(|(own_at, _)| *own_at == at));
            let values: Vec<_> = sampled.map(|sample| sample.map(|&(_, value)| Number::sampled(value))).collect();
            if values.iter().all(Option::is_none) {
                continue;
            }
            let Gpu { host, info, .. } = gpu;
            let uuid = info.uuid.as_deref().map(spreadsheet_text);
            let name = info.name.as_deref().map(spreadsheet_text);
            for cell in [
                at.to_string().into(),
                spreadsheet_text(host),
                info.index.map(|index| index.to_string()).unwrap_or_default().into(),
            ]
            .into_iter()
            .chain([uuid, name].map(Option::unwrap_or_default))
            {
                csv.write_field(cell.as_bytes())?;
            }
            csv.write_record(
                values.into_iter().map(|value| value.map(|value| value.0.to_string()).unwrap_or_default()),
            )?;
        }
    }
    Ok(())
}
