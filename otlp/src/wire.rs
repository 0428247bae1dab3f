//! Points as OTLP messages, and the parts of `google.rpc` that an answer may hold.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::exported::{Instrument, Kind};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Gauge, Metric, NumberDataPoint, ResourceMetrics, ScopeMetrics, Sum, metric::Data,
    number_data_point,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use crate::series::{Point, Value};

#[derive(Clone)]
pub enum Payload {
    Metrics(ExportMetricsServiceRequest),
    Traces(ExportTraceServiceRequest),
}

impl Payload {
    pub fn metrics(resource: &[(String, String)], points: &[&Point]) -> Self {
        let mut by_name: BTreeMap<&str, (Instrument, Vec<NumberDataPoint>)> = BTreeMap::new();
        for point in points {
            let instrument = point.series.instrument;
            by_name.entry(instrument.name).or_insert((instrument, Vec::new())).1.push(NumberDataPoint {
                attributes: point.series.attributes.iter().map(|(key, value)| attribute(key, value)).collect(),
                time_unix_nano: (point.at.0.max(0) as u64).saturating_mul(1_000_000),
                value: Some(number_data_point::Value::AsDouble(point.value)),
                ..Default::default()
            });
        }
        let attributes = resource.iter().map(|(key, value)| attribute(key, &value.as_str().into())).collect();
        // No version: some backends make it a label, and an upgrade would then replace every series.
        let scope = InstrumentationScope { name: "gpulore".into(), ..Default::default() };
        let metrics = by_name.into_values().map(|(instrument, points)| metric(instrument, points)).collect();
        Self::Metrics(ExportMetricsServiceRequest {
            resource_metrics: vec![ResourceMetrics {
                resource: Some(Resource { attributes, ..Default::default() }),
                scope_metrics: vec![ScopeMetrics { scope: Some(scope), metrics, ..Default::default() }],
                ..Default::default()
            }],
        })
    }

    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Metrics(request) => request.encode_to_vec(),
            Self::Traces(request) => request.encode_to_vec(),
        }
    }
}

fn attribute(key: &str, value: &Value) -> KeyValue {
    let value = match value {
        Value::Text(text) => any_value::Value::StringValue(text.to_string()),
        Value::Number(number) => any_value::Value::IntValue(*number),
    };
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

fn metric(instrument: Instrument, data_points: Vec<NumberDataPoint>) -> Metric {
    let data = match instrument.kind {
        Kind::Gauge => Data::Gauge(Gauge { data_points }),
        kind => Data::Sum(Sum {
            data_points,
            aggregation_temporality: AggregationTemporality::Cumulative.into(),
            is_monotonic: kind == Kind::Counter,
        }),
    };
    Metric {
        name: instrument.name.into(),
        description: instrument.description.into(),
        unit: instrument.unit.into(),
        data: Some(data),
        ..Default::default()
    }
}

#[derive(Message)]
pub struct RpcStatus {
    #[prost(string, tag = "2")]
    pub message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
pub struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

impl RetryInfo {
    /// The wait that a gRPC status's details ask for.
    pub fn delay_in(details: &[u8]) -> Option<Duration> {
        let details = RpcStatus::decode(details).ok()?.details;
        let info = details.iter().find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
        let delay = Self::decode(&*info.value).ok()?.retry_delay.unwrap_or_default();
        Duration::try_from_secs_f64(delay.seconds as f64 + f64::from(delay.nanos) / 1e9).ok()
    }
}
