//! One module for each exporter whose series can be read. Each has a reader that implements the model's [`Querier`] on
//! top of the transport and the cache.

mod dcgm;
mod gpulore;

use gpulore_model::exported::{GPU_SEEN, GPU_UP};
use gpulore_model::time::format_duration_ms;
use gpulore_model::{Hints, Querier, ReadError, Window};

use crate::settings::{FleetSchema, FleetSettings};
use crate::transport::{Api, NAME};

/// The reader of one question.
pub fn open<'a>(
    schema: FleetSchema,
    api: Api<'a>,
    settings: &'a FleetSettings,
    hints: &Hints,
) -> Result<Box<dyn Querier + 'a>, ReadError> {
    if schema == FleetSchema::Dcgm {
        return Ok(Box::new(dcgm::Reader::open(api, settings, hints)?));
    }
    let own = gpulore::Reader::new(api, settings, hints.clone());
    if schema == FleetSchema::Gpulore {
        return Ok(Box::new(own));
    }
    let api = own.api();
    let memory = api.memory(hints);
    if own.has_gpus()? {
        let asked =
            Window::new(hints.since.unwrap_or(memory.end).max(memory.start) - settings.stale_after_ms, memory.end);
        // This only makes a note, so a backend that has no index to ask is answered from all the same.
        if api.attempt(|| api.label_values(NAME, &[], asked)).is_ok_and(|names| dcgm::is_among(&names)) {
            api.note(
                "The backend has dcgm-exporter's series too. These are gpulore's; --fleet-schema dcgm reads those.",
            );
        }
    } else if dcgm::is_among(&api.label_values(NAME, &[], memory)?) {
        return Ok(Box::new(dcgm::Reader::open(own.into_api(), settings, hints)?));
    }
    Ok(Box::new(own))
}

/// Why a schema has found no GPU in `memory`, and what to do.
fn why_empty(api: &Api, schema: FleetSchema, memory: Window) -> String {
    let names = api.attempt(|| api.label_values(NAME, &[], memory)).unwrap_or_default();
    let has = |name: String| names.contains(&name);
    let last = format_duration_ms(memory.length_ms());
    if schema == FleetSchema::Dcgm && dcgm::is_among(&names) {
        "The backend's series of dcgm-exporter have no label UUID, by which GPUs are told apart; keep it in the scrape."
            .into()
    } else if schema == FleetSchema::Dcgm && has(GPU_SEEN.prometheus_name()) {
        format!(
            "The backend has no series of dcgm-exporter of the last {last}, but gpulore's; leave out --fleet-schema."
        )
    } else if schema == FleetSchema::Gpulore && dcgm::is_among(&names) {
        format!(
            "No node has pushed in the last {last}, but the backend has dcgm-exporter's series; --fleet-schema dcgm reads those."
        )
    } else if has(GPU_UP.prometheus_name()) && !has(GPU_SEEN.prometheus_name()) {
        "The nodes' /metrics is scraped, but none pushes, and a scrape of that lacks the series that answers are made of. \
         Set OTEL_EXPORTER_OTLP_METRICS_ENDPOINT on the nodes, or scrape their /metrics/dcgm too."
            .into()
    } else {
        format!(
            "The backend has no {} and no series of dcgm-exporter of the last {last}: check the tenant, the nodes' export, \
             and that it gives Prometheus's names (-opentelemetry.usePrometheusNaming, for VictoriaMetrics).",
            GPU_UP.prometheus_name()
        )
    }
}
