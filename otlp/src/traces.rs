//! A span for each question, through the OpenTelemetry SDK and the transport that metrics use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gpulore_model::{Health, SourceHealth};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SdkTracerProvider, Span, SpanData, SpanExporter, SpanProcessor,
};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use crate::config::{ConfigError, Signal, Vars, from_process};
use crate::transport::{Outcome, Transport};
use crate::wire::Payload;

const QUESTION_TARGET: &str = "gpulore::question";
const MAX_WAITING_SPANS: usize = 2048;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Traces<S> = (Box<dyn Layer<S> + Send + Sync>, TraceGuard);

/// Sends the spans that are still waiting when it is dropped, for a second at most.
pub struct TraceGuard {
    provider: SdkTracerProvider,
    counts: Arc<SpanCounts>,
}

impl TraceGuard {
    /// Says how many spans were dropped.
    pub fn health(&self) -> Arc<dyn Health> {
        self.counts.clone()
    }
}

impl Drop for TraceGuard {
    fn drop(&mut self) {
        // Spans that a dead backend did not take are not worth a message at exit.
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

/// A layer that exports the spans of the target `gpulore::question`, if the standard variables ask for traces.
pub fn traces_from_env<S>() -> Result<Option<Traces<S>>, ConfigError>
where
    S: Subscriber + for<'span> LookupSpan<'span> + Send + Sync,
{
    traces_from_vars(&from_process)
}

/// As [`traces_from_env`], with the variables that `lookup` gives.
pub fn traces_from_vars<S>(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Traces<S>>, ConfigError>
where
    S: Subscriber + for<'span> LookupSpan<'span> + Send + Sync,
{
    let vars = Vars(lookup);
    let Some(target) = vars.target(Signal::Traces)? else { return Ok(None) };
    let attributes = vars.resource(&[("service.version", env!("CARGO_PKG_VERSION"))])?;
    let resource =
        Resource::builder().with_attributes(attributes.into_iter().map(|(k, v)| KeyValue::new(k, v))).build();
    let counts = Arc::new(SpanCounts::default());
    let sender = OtlpSpanExporter {
        counts: counts.clone(),
        transport: Mutex::new(Transport::new(target)?),
        runtime: crate::transport::runtime()?,
        resource: (&resource).into(),
    };
    let queue_size = BatchConfigBuilder::default().with_max_queue_size(MAX_WAITING_SPANS).build();
    let batches = BatchSpanProcessor::builder(sender).with_batch_config(queue_size).build();
    let queue = CountedQueue { batches, counts: counts.clone() };
    let provider = SdkTracerProvider::builder().with_resource(resource).with_span_processor(queue).build();
    let layer = (tracing_opentelemetry::layer().with_tracer(provider.tracer("gpulore")))
        .with_location(false)
        .with_threads(false)
        .with_filter(filter_fn(|metadata| metadata.is_span() && metadata.target() == QUESTION_TARGET));
    Ok(Some((layer.boxed(), TraceGuard { provider, counts })))
}

#[derive(Debug, Default)]
struct SpanCounts {
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

impl Health for SpanCounts {
    fn sources(&self) -> Vec<SourceHealth> {
        Vec::new()
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        vec![("dropped_spans", self.dropped.load(Ordering::Relaxed) as f64)]
    }
}

/// The SDK's queue does not tell how many spans it drops when it is full, so this drops them first.
#[derive(Debug)]
struct CountedQueue {
    batches: BatchSpanProcessor,
    counts: Arc<SpanCounts>,
}

impl SpanProcessor for CountedQueue {
    fn on_start(&self, span: &mut Span, context: &opentelemetry::Context) {
        self.batches.on_start(span, context);
    }

    fn on_end(&self, span: SpanData) {
        if self.counts.waiting.fetch_add(1, Ordering::Relaxed) < MAX_WAITING_SPANS {
            self.batches.on_end(span);
        } else {
            self.counts.waiting.fetch_sub(1, Ordering::Relaxed);
            self.counts.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.batches.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.batches.set_resource(resource);
    }
}

/// Called on the SDK's own thread, which has no runtime.
struct OtlpSpanExporter {
    counts: Arc<SpanCounts>,
    transport: Mutex<Transport>,
    runtime: Runtime,
    resource: ResourceAttributesWithSchema,
}

impl std::fmt::Debug for OtlpSpanExporter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("OTLP")
    }
}

impl SpanExporter for OtlpSpanExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len();
        self.counts.waiting.fetch_sub(spans, Ordering::Relaxed);
        let resource_spans = group_spans_by_resource_and_scope(batch, &self.resource);
        let payload = Payload::Traces(ExportTraceServiceRequest { resource_spans });
        let send = || self.runtime.block_on(self.transport.lock().send(payload.clone()));
        // The runtime rests between batches, so only a request finds out that its connection was closed meanwhile.
        let outcome = match send() {
            Outcome::Retry { after: None, .. } => send(),
            outcome => outcome,
        };
        let dropped = match outcome {
            Outcome::Accepted { rejected, .. } => spans.min(rejected as usize),
            _ => spans,
        };
        self.counts.dropped.fetch_add(dropped, Ordering::Relaxed);
        if dropped == 0 { Ok(()) } else { Err(OTelSdkError::InternalFailure(format!("{outcome:?}"))) }
    }
}
