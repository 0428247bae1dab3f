//! Both protocols with gzip, headers and TLS, and the spans that share them.

use gpulore_model::Health;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use tracing_subscriber::layer::SubscriberExt;

use crate::node::{Node, eventually, stamps, variables};
use crate::receiver::{Receiver, status, texts};

#[test]
fn headers_and_gzip_reach_the_backend_over_both_protocols() {
    let paths = [(false, "/v1/metrics"), (true, "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export")];
    for ((grpc, path), compression) in paths.into_iter().flat_map(|path| [(path, "gzip"), (path, "none")]) {
        let (node, receiver) = (Node::with_backlog(15), Receiver::start(grpc, None));
        let vars = [
            ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20abc"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", compression),
        ];
        node.await_export(&node.export_to(&receiver, &vars));
        let request = receiver.requests().remove(0);
        assert_eq!((&*request.path, request.was_compressed), (path, compression == "gzip"));
        assert_eq!(request.headers["authorization"], "Bearer abc");
        assert_eq!(stamps(&receiver, "hw.power"), [15]);
    }
}

#[test]
fn mutual_tls_works_and_an_unknown_server_gets_nothing() {
    for grpc in [false, true] {
        let node = Node::with_backlog(15);
        let [server, client, stranger] =
            [(); 3].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
        let mut clients = rustls::RootCertStore::empty();
        clients.add(client.cert.der().clone()).unwrap();
        let provider = rustls::crypto::CryptoProvider::get_default().unwrap();
        let mut tls = rustls::ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone()).build().unwrap(),
            )
            .with_single_cert(
                vec![server.cert.der().clone()],
                PrivateKeyDer::Pkcs8(server.signing_key.serialize_der().into()),
            )
            .unwrap();
        tls.alpn_protocols = if grpc { vec![b"h2".into()] } else { Vec::new() };
        let receiver = Receiver::start(grpc, Some(tls));
        let (certificate, key) =
            (node.file("client", client.cert.pem()), node.file("key", client.signing_key.serialize_pem()));
        let trusting = |pem: String| {
            let authority = node.file("authority", format!("\u{feff}{}", pem.replace('\n', "\r\n")));
            let vars = [
                ("OTEL_EXPORTER_OTLP_CERTIFICATE", &*authority),
                ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", &certificate),
                ("OTEL_EXPORTER_OTLP_CLIENT_KEY", &key),
            ];
            node.export_to(&receiver, &vars)
        };

        let exporter = trusting(stranger.cert.pem());
        eventually(|| exporter.sources()[0].detail.contains("certificate"));
        exporter.stop();
        assert_eq!(receiver.request_count(), 0);
        node.await_export(&trusting(server.cert.pem()));
        assert_eq!(stamps(&receiver, "hw.power"), [15]);
    }
}

#[test]
fn each_question_is_a_span_and_nothing_else_is() {
    for grpc in [false, true] {
        let receiver = Receiver::start(grpc, None);
        let (layer, guard) = gpulore_otlp::traces_from_vars(&variables(&receiver, &[])).unwrap().unwrap();
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            let _question =
                tracing::info_span!(target: "gpulore::question", "question", otel.name = "list_gpus").entered();
            tracing::info_span!("other").in_scope(|| tracing::warn!("not a span"));
        });
        drop(guard);
        eventually(|| receiver.request_count() > 0);
        let mut sent =
            ExportTraceServiceRequest::decode(&*receiver.requests()[0].body).unwrap().resource_spans.remove(0);
        let spans: Vec<_> =
            sent.scope_spans.remove(0).spans.into_iter().map(|span| (span.name, span.events.len())).collect();
        assert_eq!(spans, [("list_gpus".to_owned(), 0)]);
        assert_eq!(texts(sent.resource.unwrap().attributes)["service.name"], "gpulore");
    }
}

#[test]
fn a_metrics_endpoint_alone_switches_no_traces_on() {
    let lookup = |name: &str| (name == "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT").then(|| "http://127.0.0.1:1".to_owned());
    assert!(gpulore_otlp::traces_from_vars::<tracing_subscriber::Registry>(&lookup).unwrap().is_none());
}

#[test]
fn spans_that_the_backend_does_not_take_are_counted() {
    let receiver = Receiver::http();
    receiver.answer(|_| status(401));
    let (layer, guard) = gpulore_otlp::traces_from_vars(&variables(&receiver, &[])).unwrap().unwrap();
    tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
        for _ in 0..5000 {
            drop(tracing::info_span!(target: "gpulore::question", "question").entered());
        }
    });
    let health = guard.health();
    drop(guard);
    eventually(|| health.figures() == [("dropped_spans", 5000.0)]);
}
