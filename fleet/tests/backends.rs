//! Credentials, limits and failures, against a scripted backend on loopback. Real backends judge the queries.
#![cfg(test)]

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use gpulore_fleet::{Fleet, FleetSettings};
use gpulore_model::{
    Caller, Deadline, Detail, Health, Hints, History, Interrupted, Live, ManualClock, Metric, PresentQuery, Querier,
    ReadError, SeriesRef, Steps, Timestamp, Window,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

const NOW: Timestamp = Timestamp(1_772_323_200_000);
const HOUR: Window = Window { start: Timestamp(NOW.0 - 3_600_000), end: NOW };

#[derive(Clone)]
struct Request {
    path: String,
    headers: HashMap<String, String>,
    form: HashMap<String, String>,
}

impl Request {
    fn query(&self) -> &str {
        self.form.get("query").map_or("", String::as_str)
    }
}

/// A status and a body, or `None` never to answer.
type Reply = Option<(u16, String)>;

struct Backend {
    url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    folder: tempfile::TempDir,
}

impl Backend {
    fn new(script: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        Self::with_tls(None, script)
    }

    fn with_tls(tls: Option<Arc<rustls::ServerConfig>>, script: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        provider();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let requests: Arc<Mutex<Vec<Request>>> = Arc::default();
        let log = requests.clone();
        std::thread::spawn(move || {
            let script = |request: Request| (log.lock().push(request.clone()), script(&request)).1;
            for stream in listener.incoming().flatten() {
                let _ = match tls.clone().map(|tls| rustls::ServerConnection::new(tls).unwrap()) {
                    Some(tls) => serve(rustls::StreamOwned::new(tls, stream), script),
                    None => serve(stream, script),
                };
            }
        });
        Self { url, requests, folder: tempfile::tempdir().unwrap() }
    }

    fn settings(&self) -> FleetSettings {
        FleetSettings {
            url: self.url.clone(),
            token_file: None,
            basic_auth_file: None,
            tenant: None,
            ca_file: None,
            timeout_ms: 30_000,
            stale_after_ms: 120_000,
            step_ms: 15_000,
        }
    }

    fn file(&self, content: impl AsRef<[u8]>) -> Option<PathBuf> {
        let path = self.folder.path().join("file");
        std::fs::write(&path, content).unwrap();
        Some(path)
    }

    fn last_request(&self) -> Request {
        self.requests.lock().last().unwrap().clone()
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[expect(deprecated, reason = "the provider that the binary uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    rustls::crypto::CryptoProvider::get_default().unwrap().clone()
}

fn serve(stream: impl Read + Write, script: impl Fn(Request) -> Reply) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let head: Vec<String> = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let headers = head.iter().filter_map(|line| line.split_once(": "));
    let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body)?;
    let form = form_urlencoded::parse(&body).into_owned().collect();
    match script(Request { path: path.into(), headers, form }) {
        Some((status, body)) => {
            let reply =
                format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            stream.get_mut().write_all(reply.as_bytes()).and_then(|()| stream.get_mut().flush())
        }
        None => stream.read_to_end(&mut body).map(drop),
    }
}

fn fleet(settings: FleetSettings) -> Arc<Fleet> {
    Fleet::new(settings, Arc::new(ManualClock::new(NOW))).unwrap()
}

/// The answer of a backend that knows `gpus` current GPUs, and has no other points.
fn inventory(request: &Request, gpus: usize) -> Value {
    let row = |gpu| {
        let labels = json!({"host_name": format!("node-{}", gpu / 8), "hw_id": format!("GPU-{gpu:036}"), "q": "0"});
        json!({"metric": labels, "value": [0, NOW.0.to_string()]})
    };
    let rows: Vec<_> = (0..gpus).filter(|_| request.query().contains("gpulore_gpu_seen")).map(row).collect();
    json!({"status": "success", "data": if request.path.contains("/series") { json!([]) } else { json!({"result": rows}) }})
}

fn healthy(request: &Request) -> Reply {
    Some((200, inventory(request, 1).to_string()))
}

fn utilization(fleet: &Fleet) -> (Box<dyn Querier + '_>, Vec<SeriesRef>) {
    let reader = fleet.querier(&Hints::default(), &Deadline::NEVER).unwrap();
    let gpus = reader.gpus().unwrap();
    (reader, gpus.iter().map(|gpu| SeriesRef::of_gpu(gpu.id, Metric::GpuUtilization)).collect())
}

#[test]
fn a_path_prefix_and_a_tenant_reach_the_backend() {
    let backend = Backend::new(healthy);
    for typed in ["/select/0/prometheus", "/select/0/prometheus/", "/select/0/prometheus/api/v1/query"] {
        let url = format!("{}{typed}?extra_label=a", backend.url);
        fleet(FleetSettings { url, tenant: Some("team-a".into()), ..backend.settings() }).snapshot().unwrap();
        let request = backend.last_request();
        assert_eq!(request.path, "/select/0/prometheus/api/v1/query?extra_label=a");
        assert_eq!([&request.headers["x-scope-orgid"], &request.headers["thanos-tenant"]], ["team-a"; 2]);
    }
}

#[test]
fn credentials_come_from_files_as_editors_save_them_and_may_be_rotated() {
    let backend = Backend::new(healthy);
    let authorization =
        |fleet: &Fleet| (fleet.snapshot().unwrap(), backend.last_request().headers["authorization"].clone()).1;
    let bearer =
        fleet(FleetSettings { token_file: backend.file("\u{feff}first \r\nsecond\r\n"), ..backend.settings() });
    assert_eq!(authorization(&bearer), "Bearer first");
    backend.file(b"\xff\xfen\0e\0w\0\r\0\n\0");
    assert_eq!(authorization(&bearer), "Bearer new");
    let basic = fleet(FleetSettings { basic_auth_file: backend.file("ada:p:w\n"), ..backend.settings() });
    assert_eq!(authorization(&basic), "Basic YWRhOnA6dw==");
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_its_cause() {
    let backend = Backend::new(healthy);
    let refusal = |settings| Fleet::new(settings, Arc::new(ManualClock::new(NOW))).err().unwrap().to_string();
    assert!(refusal(FleetSettings { url: "victoria:8428".into(), ..backend.settings() }).contains("http://"));
    assert!(refusal(FleetSettings { token_file: backend.file("\n"), ..backend.settings() }).contains("is empty"));
    assert!(
        refusal(FleetSettings { basic_auth_file: backend.file("ada"), ..backend.settings() }).contains("user:password")
    );
    assert!(
        refusal(FleetSettings { ca_file: backend.file("text"), ..backend.settings() }).contains("no PEM certificate")
    );
    assert!(refusal(FleetSettings { tenant: Some("a\r\nb: c".into()), ..backend.settings() }).contains("tenant"));
    assert!(backend.requests.lock().is_empty());
}

#[test]
fn only_the_given_authority_is_trusted() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let tls = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key);
    let backend = Backend::with_tls(Some(tls.unwrap().into()), healthy);
    let trusting = |pem: String| fleet(FleetSettings { ca_file: backend.file(pem), ..backend.settings() }).snapshot();
    assert_eq!(trusting(own.cert.pem()).unwrap().gpus.len(), 1);
    assert!(trusting(other.cert.pem()).unwrap_err().to_string().contains("certificate"));
}

#[test]
fn a_failing_backend_is_an_error_that_names_the_cause_and_no_secret() {
    let failures = [
        (None, "did not answer within"),
        (Some((401, "")), "refuses the credentials"),
        (Some((404, "not found")), "before /api/v1/query"),
        (Some((200, "<html>")), "before /api/v1/query"),
        (Some((302, "")), "HTTP 302"),
        (Some((503, "down\x1b[2J")), "is unavailable (HTTP 503 Service Unavailable: down\\u{1b}[2J)"),
    ];
    for (reply, cause) in failures {
        let backend = Backend::new(move |_| reply.map(|(status, body)| (status, body.into())));
        let (url, timeout_ms) =
            (backend.url.replace("//", "//ada:secret@"), if reply.is_some() { 30_000 } else { 200 });
        let fleet = fleet(FleetSettings { url, timeout_ms, ..backend.settings() });
        let Err(ReadError::Unavailable(why)) = fleet.snapshot() else { panic!("{cause}") };
        assert!(why.contains(cause) && why.contains(&backend.url) && !why.contains("secret"), "{why}");
        assert!(!fleet.sources()[0].ok);
    }
}

#[test]
fn a_warning_or_a_partial_response_makes_the_answer_incomplete() {
    let extras =
        [("warnings", json!(["store 3 is down"]), 1), ("isPartial", json!(true), 1), ("isPartial", json!(false), 0)];
    for (field, value, caveats) in extras {
        let backend = Backend::new(move |request| {
            let mut answer = inventory(request, 1);
            answer[field] = value.clone();
            Some((200, answer.to_string()))
        });
        let fleet = fleet(backend.settings());
        assert_eq!(utilization(&fleet).0.caveats().iter().filter(|caveat| caveat.incomplete).count(), caveats);
    }
}

#[test]
fn a_limit_on_series_is_a_refusal_that_says_how_to_ask_for_less() {
    let error = json!({"status": "error", "error": "the number of matching timeseries exceeds 100"}).to_string();
    let backend = Backend::new(move |_| Some((422, error.clone())));
    let Err(ReadError::Refused(why)) = fleet(backend.settings()).snapshot() else { panic!() };
    assert!(why.contains("exceeds 100") && why.contains("one host"), "{why}");
}

#[test]
fn a_limit_on_how_far_back_to_look_costs_only_the_silent_nodes() {
    let error = json!({"error": "the query time range exceeds the limit"}).to_string();
    let backend =
        Backend::new(
            move |request| if request.path.ends_with("series") { Some((400, error.clone())) } else { healthy(request) },
        );
    let fleet = fleet(backend.settings());
    let (reader, series) = utilization(&fleet);
    assert!(
        series.len() == 1 && reader.caveats()[0].incomplete && reader.caveats()[0].note.starts_with("Silent nodes")
    );
}

#[test]
fn a_range_is_split_to_suit_a_limit_on_points() {
    let backend = Backend::new(|request| {
        let number = |name| request.form.get(name).and_then(|text| text.parse::<f64>().ok());
        let (Some(start), Some(end), Some(step)) = (number("start"), number("end"), number("step")) else {
            return healthy(request);
        };
        let times: Vec<_> = (start as i64..=end as i64).step_by(step as usize).map(|at| json!([at, "1"])).collect();
        let row = |term: u8| json!({"metric": {"host_name": "node-0", "hw_id": format!("GPU-{:036}", 0), "q": term.to_string()}, "values": times});
        Some(match times.len() {
            ..=50 => (200, json!({"data": {"result": [row(0), row(1), row(2), row(3)]}}).to_string()),
            _ => (422, json!({"error": "too many points for the given step"}).to_string()),
        })
    });
    let fleet = fleet(backend.settings());
    let (reader, series) = utilization(&fleet);
    let steps = reader.steps(&series, Steps { window: HOUR, step_ms: 15_000 }).unwrap().remove(0);
    assert_eq!(steps.iter().flatten().filter(|step| step.max == 100.0).count(), 240);
}

#[test]
fn requests_do_not_grow_with_the_fleet_and_stay_within_a_backends_length() {
    let requests = [8, 4000].map(|gpus| {
        let backend = Backend::new(move |request| Some((200, inventory(request, gpus).to_string())));
        let fleet = fleet(backend.settings());
        let (reader, series) = utilization(&fleet);
        assert_eq!(reader.aggregates(&series, HOUR, Detail::Percentiles).unwrap().len(), gpus);
        reader.aggregates(&series[1..], Window::new(HOUR.start, NOW - 60_000), Detail::Mean).unwrap();
        assert_eq!(reader.present(&PresentQuery::ALL).unwrap().unwrap().gpus.len(), gpus);
        let requests = backend.requests.lock();
        assert!(requests.iter().map(|request| request.query().len()).max().is_some_and(|longest| longest < 16_384));
        requests.len()
    });
    assert_eq!(requests[0], requests[1]);
}

#[test]
fn a_host_is_left_to_the_backend_to_select() {
    let backend = Backend::new(healthy);
    let fleet = fleet(backend.settings());
    let reader = fleet.querier(&Hints::new(Some("b\"}or{a=\"".into()), None), &Deadline::NEVER).unwrap();
    reader.present(&PresentQuery::ALL).unwrap();
    let selects_it = |request: &Request| request.form.values().any(|text| text.contains(r#"host_name="b\"}or{a=\"""#));
    let requests = backend.requests.lock();
    assert!(requests.iter().any(|request| request.query().contains("hw_power_watts")), "no values were asked for");
    assert!(requests.iter().all(selects_it));
}

#[test]
fn a_request_is_dropped_when_its_caller_has_gone_and_the_backend_is_not_blamed() {
    let caller = Mutex::new(Some(Caller::default()));
    let deadline = caller.lock().as_ref().unwrap().deadline();
    let backend = Backend::new(move |request| if caller.lock().take().is_some() { None } else { healthy(request) });
    let fleet = fleet(backend.settings());
    let gpus = fleet.querier(&Hints::default(), &deadline).unwrap().gpus();
    assert_eq!(gpus, Err(ReadError::Interrupted(Interrupted::Cancelled)));
    assert!(fleet.sources()[0].ok);
    // The backend serves one connection at a time, so it answers again only once the first has been closed.
    assert_eq!(fleet.snapshot().unwrap().gpus.len(), 1);
}
