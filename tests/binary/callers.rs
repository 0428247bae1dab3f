//! No caller, however slow, stuck or greedy, holds up the others or makes memory grow without bound.

use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit, setrlimit};
use serde_json::{Value, json};

use crate::rig::{Node, Running, eventually, eventually_eq, http_client};

fn begin(node: &Node, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", node.port)).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(40))).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn call(id: usize, tool: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": tool}})
}

fn hello() -> Value {
    let params =
        json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}});
    json!({"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": params})
}

/// Accepts a request, never answers it, and returns once its client has hung up on being told to by `leave`.
fn await_hang_up(listener: &TcpListener, leave: impl FnOnce()) {
    let (mut request, _) = listener.accept().unwrap();
    request.set_read_timeout(Some(Duration::from_secs(40))).unwrap();
    let mut head = [0; 14];
    request.read_exact(&mut head).unwrap();
    assert!(head.starts_with(b"POST /api/v1/"));
    leave();
    request.read_to_end(&mut Vec::new()).expect("the request is dropped");
}

#[test]
fn stalled_bodies_and_idle_connections_shut_out_no_probe_scrape_or_question() {
    let most_files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files }).unwrap();
    let node = Node::serving("");
    let stalled = |route| format!("POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{");
    let idle: Vec<_> = (0..900).map(|_| begin(&node, "")).collect();
    let _stalled: Vec<_> =
        ["/api/v1/peak", "/mcp"].iter().cycle().take(600).map(|route| begin(&node, &stalled(route))).collect();
    for route in ["/healthz", "/readyz", "/metrics", "/api/v1/gpus", "/api/v1/peak"] {
        assert_eq!(http_client().get(node.url(route)).send().unwrap().status(), 200, "{route}");
    }
    // Without waiting: the oldest made room, long before its time was up.
    idle[0].set_nonblocking(true).unwrap();
    assert_eq!(idle[0].peek(&mut [0]).unwrap(), 0);
    node.await_ticks(2);
}

#[test]
fn exports_that_nobody_reads_block_no_command_and_never_pass_for_whole() {
    let mut node = Node::new("");
    let mut log = String::from("timestamp, index, name, utilization.gpu\n");
    for second in 0..15_000 {
        let (hour, minute) = (second / 3600, second / 60 % 60);
        writeln!(log, "2026/03/01 {hour:02}:{minute:02}:{:02}.000, 0, {}, 5", second % 60, "GPU ".repeat(30)).unwrap();
    }
    node.cli(&["import", &node.write("lab.csv", log)]);
    node.serve(&[]);
    let export = ["export", "--host", "lab", "--window", "all"];
    let mut unread = [(); 4].map(|()| {
        let mut export = Running(node.command(&export).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        export.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        export
    });
    for command in [&["pause"][..], &["resume"], &["backup", "copy"], &["check"], &["peak"]] {
        assert_eq!(node.run(command).code, Some(0), "{command:?}");
    }
    assert!(!node.log().contains("stalled"));
    assert_eq!(node.run(&export).stdout.lines().count(), 15_001);
    let mut outcomes = unread.each_mut().map(|export| {
        let lines = BufReader::new(export.0.stdout.take().unwrap()).lines().count();
        let complaint = std::io::read_to_string(export.0.stderr.take().unwrap()).unwrap();
        assert_eq!(complaint.contains("another export was waiting"), lines < 15_001, "{complaint}");
        (export.exit().success(), lines == 15_001)
    });
    outcomes.sort();
    assert_eq!(outcomes, [(false, false), (true, true), (true, true), (true, true)]);
}

#[test]
fn an_agent_that_reads_no_answers_is_slowed_down_and_later_gets_every_one() {
    const CALLS: usize = 3000;
    let node = Node::new("");
    let mut server = Running(
        node.command(&["mcp"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(),
    );
    let mut stdin = server.0.stdin.take().unwrap();
    let stdout = server.0.stdout.take().unwrap();
    let sent = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            writeln!(stdin, "{}", hello()).unwrap();
            for id in 0..CALLS {
                stdin.write_all(format!("{}\n", call(id, "gpu_summary")).as_bytes()).unwrap();
                sent.fetch_add(1, Ordering::Relaxed);
            }
        });
        // The server goes on ticking and answering its socket, while the agent gets no further.
        let stuck_at = eventually("the agent to be held back", || {
            let ticks = || node.cli(&["status"])["ticks"].as_u64();
            let before = (sent.load(Ordering::Relaxed), ticks()?);
            eventually("more ticks", || ticks().filter(|&now| now > before.1 + 3));
            Some(before.0).filter(|&count| count == sent.load(Ordering::Relaxed))
        });
        let answers = BufReader::new(stdout).lines().filter(|line| line.as_ref().unwrap().contains("device_count"));
        assert_eq!(answers.count(), CALLS);
        assert!(stuck_at < CALLS / 2, "{stuck_at}");
    });
}

#[test]
fn a_call_that_is_too_long_deep_or_wide_gets_an_error_with_its_id() {
    let node = Node::serving("");
    let mut agent = node.agent(&[]);
    let deep = (0..200).fold(json!(0), |inner, _| json!([inner]));
    for (value, limit) in [(json!("x".repeat(2 << 20)), "1 MiB"), (deep, "deep"), (json!(vec![0; 20_000]), "values")] {
        let params = json!({"name": "list_gpus", "arguments": {"host": value}});
        let message = json!({"jsonrpc": "2.0", "method": "tools/call", "params": params, "id": 7});
        let over_http = http_client().post(node.url("/mcp")).body(message.to_string()).send().unwrap();
        assert!(over_http.status().is_client_error() && over_http.text().unwrap().contains(limit), "{limit}");
        let reply = agent.request("tools/call", params);
        assert!(reply["error"]["message"].as_str().unwrap().contains(limit), "{reply}");
    }
    assert_eq!(agent.tool("list_gpus", json!({}))["count"], 1);
}

/// Each surface leads to a fleet's backend that never answers, and that sees its request dropped.
#[test]
fn a_question_stops_when_its_caller_has_gone() {
    let backend = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = Node::new("");
    let backend_url = format!("http://{}", backend.local_addr().unwrap());
    node.serve_until("/healthz", &["--fleet-url", &backend_url, "--fleet-timeout", "90s", "--audit-log", "audit"]);
    let message = call(1, "get_gpu_events").to_string();
    let head = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
    for request in [
        format!("GET /api/v1/events {head}\r\n\r\n"),
        format!("POST /mcp {head}\r\nContent-Length: {}\r\n\r\n{message}", message.len()),
    ] {
        let caller = begin(&node, &request);
        await_hang_up(&backend, || drop(caller));
    }
    let mut agent = node.agent(&["--url", &node.url("")]);
    agent.send(call(8, "get_gpu_events"));
    let cancel = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 8}});
    await_hang_up(&backend, || agent.send(cancel));
    agent.send(call(9, "get_gpu_events"));
    await_hang_up(&backend, || drop(agent.stdin.take()));
    eventually_eq(|| std::fs::read_to_string(node.path("audit")).unwrap().matches(r#""cancelled""#).count(), 4);
}

#[test]
fn a_suspended_owner_is_named_with_the_remedy_and_everyone_goes_on_afterwards() {
    let node = Node::new("");
    let mut owner = node.agent(&[]);
    owner.tool("list_gpus", json!({}));
    let mut other = node.agent(&[]);
    let remedy = format!("kill -CONT {}", owner.process.0.id());
    owner.process.signal(Signal::STOP);
    eventually("the signal to arrive", || gpulore_api::suspended(owner.process.0.id()));
    for command in [&["gpus"][..], &["backup", "copy"], &["serve", "--listen", "127.0.0.1:0"]] {
        let refused = node.run(command);
        assert!(refused.code == Some(1) && refused.stderr.contains(&remedy), "{refused:?}");
    }
    let refused = other.request("tools/call", json!({"name": "list_gpus"}));
    assert!(refused.to_string().contains(&remedy), "{refused}");

    owner.process.signal(Signal::CONT);
    assert_eq!(other.tool("list_gpus", json!({}))["count"], 1);
    drop(owner);
    assert_eq!(other.tool("get_collector_status", json!({}))["collecting"], true);
}

#[test]
fn a_full_disk_under_the_audit_log_leaves_whole_lines_and_a_count_of_the_rest() {
    const FULL_AT: u64 = 64 << 20;
    let mut node = Node::new("");
    // As a power cut leaves it, and so long that a limit on file sizes hits it alone.
    let log = std::fs::File::create(node.path("audit")).unwrap();
    log.set_len(FULL_AT - 100).unwrap();
    node.serve(&["--audit-log", "audit"]);
    let server = rustix::process::Pid::from_child(&node.server.as_ref().unwrap().0);
    let limit_files = |bytes| prlimit(Some(server), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    limit_files(Some(FULL_AT));
    node.ask("summary");
    node.ask("gpus");
    eventually("both to be logged instead", || node.log().contains("list_gpus").then_some(()));
    limit_files(None);
    let status = node.ask("status");
    let source = status["sources"].as_array().unwrap().iter().find(|source| source["name"] == "audit_log").unwrap();
    assert!(status["dropped_audit_lines"] == 2 && source["ok"] == false, "{status}");

    let entry: Value = eventually("one whole line", || {
        let text = std::fs::read(node.path("audit")).unwrap();
        serde_json::from_slice(text[FULL_AT as usize - 100..].strip_prefix(b"\n")?).ok()
    });
    assert_eq!(json!([entry["tool"], entry["lines_lost_before"]]), json!(["get_collector_status", 2]));
}

#[test]
fn an_audit_log_that_hangs_stops_no_call() {
    let mut node = Node::new("");
    rustix::fs::mkfifoat(rustix::fs::CWD, node.path("audit"), rustix::fs::Mode::RWXU).unwrap();
    let _never_read = std::fs::OpenOptions::new().read(true).write(true).open(node.path("audit")).unwrap();
    node.serve(&["--audit-log", "audit"]);
    // Its answer is larger than the pipe.
    node.ask("history?metrics=gpu_utilization_percent,power_draw_watts,memory_used_mib&window=2000s&step=1s");
    assert_eq!(node.run(&["pause"]).code, Some(0));
}

#[test]
fn wrong_tokens_are_logged_but_not_each_one() {
    let mut node = Node::new("");
    node.serve(&["--token-file", &node.write("tokens", "the-right-one")]);
    let client = http_client();
    for _ in 0..50 {
        assert_eq!(client.get(node.url("/metrics")).bearer_auth("the-wrong-one").send().unwrap().status(), 401);
    }
    node.stop();
    let lines = node.log().matches("from 127.0.0.1 with a wrong token").count();
    assert!((1..10).contains(&lines) && !node.log().contains("the-wrong-one"), "{lines}");
}

#[test]
fn a_bad_export_variable_is_wrong_usage() {
    for (name, value) in [("OTEL_METRIC_EXPORT_INTERVAL", "soon"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke")] {
        let mut node = Node::new("");
        node.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1");
        node.set_env(name, value);
        for command in [&["serve", "--listen", "127.0.0.1:0"][..], &["mcp"]] {
            let refused = node.run(command);
            assert!(refused.code == Some(2) && refused.stderr.contains(name), "{refused:?}");
        }
    }
}
