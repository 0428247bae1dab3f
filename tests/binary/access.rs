//! Who may ask, what they may see, and what is written down.

use std::io::{Read, Write};
use std::net::TcpStream;

use gpulore_query::registry;
use serde_json::{Value, json};

use crate::rig::{Agent, Node, column, eventually_eq, http_client, uuid};

const TOKEN: &str = "a-long-enough-secret";

fn status(node: &Node, route: &str, headers: &[(&str, &str)]) -> u16 {
    let request =
        headers.iter().fold(http_client().get(node.url(route)), |request, (name, value)| request.header(*name, *value));
    request.send().unwrap().status().as_u16()
}

fn tools(agent: &mut Agent) -> Value {
    column(&agent.request("tools/list", json!({}))["result"]["tools"], "name")
}

/// Every question's answer over HTTP, with all that can be asked about processes, and the other routes.
fn everything(node: &Node) -> String {
    let mut routes: Vec<String> = registry().iter().map(|question| format!("/api/v1/{}", question.short)).collect();
    routes.extend(
        ["metrics?index=0", "usage?group_by=process", "events?kinds=xid,process_started", "peak?index=9"]
            .map(|route| format!("/api/v1/{route}")),
    );
    routes.extend(["/metrics".into(), "/metrics/dcgm".into(), "/".into()]);
    routes.iter().map(|route| node.get(route).1).collect::<String>() + &node.run(&["export"]).stdout
}

#[test]
fn a_token_guards_every_route_with_data_and_reaches_no_log() {
    let mut node = Node::new("");
    // As Windows saves it.
    let tokens = node.write("tokens", format!("\u{feff}{TOKEN}\r\nanother\r\n"));
    node.serve(&["--token-file", &tokens]);
    let (right, wrong) = (format!("bearer {TOKEN}"), format!("Bearer {TOKEN}x"));
    for route in ["/api/v1/gpus", "/api/v1/openapi.json", "/api/v1/server", "/metrics", "/metrics/dcgm"] {
        let statuses = [&[][..], &[("authorization", wrong.as_str())], &[("authorization", &right)]]
            .map(|headers| status(&node, route, headers));
        assert_eq!(statuses, [401, 401, 200], "{route}");
    }
    assert_eq!(status(&node, &format!("/api/v1/gpus?access_token={TOKEN}"), &[]), 401);
    for route in ["/", "/mcp", "/mcp/"] {
        assert_eq!(http_client().post(node.url(route)).send().unwrap().status(), 401, "{route}");
    }
    assert_eq!(["/", "/healthz", "/readyz", "/nowhere"].map(|route| status(&node, route, &[])), [200, 200, 200, 404]);
    let (code, probe) = node.get("/.well-known/oauth-protected-resource");
    assert!(code == 404 && probe.contains("Bearer"), "{probe}");

    let url = node.url("");
    assert!(node.run(&["gpus", "--url", &url]).stderr.contains("--token-file"));
    assert_eq!(node.agent(&["--url", &url, "--token-file", &tokens]).tool("list_gpus", json!({}))["count"], 1);
    node.stop();
    assert!(node.log().contains("list_gpus") && !node.log().contains(TOKEN));
}

#[test]
fn it_faces_no_network_without_a_token() {
    let node = Node::new("");
    let refused = node.run(&["serve", "--listen", "0.0.0.0:0"]);
    assert!(refused.code == Some(2) && refused.stderr.contains("--token-file"), "{refused:?}");
    let refused = node.run(&["serve", "--listen", "0.0.0.0:0", "--token-file", &node.write("tokens", "\n")]);
    assert!(refused.code == Some(1) && refused.stderr.contains("no token"), "{refused:?}");
}

#[test]
fn a_foreign_site_gets_only_the_probes_and_tcp_changes_nothing() {
    let mut node = Node::new("");
    node.serve(&["--allowed-hosts", "node7"]);
    for foreign in [("host", "other.example"), ("origin", "https://other.example")] {
        let routes = ["/", "/api/v1/gpus", "/metrics", "/metrics/dcgm", "/mcp", "/healthz", "/readyz"];
        assert_eq!(routes.map(|route| status(&node, route, &[foreign])), [403, 403, 403, 403, 403, 200, 200]);
    }
    assert_eq!(status(&node, "/api/v1/gpus", &[("host", "node7:4780")]), 200);
    assert_eq!(http_client().post(node.url("/control/pause?for_ms=1000")).send().unwrap().status(), 404);
    let page = http_client().get(node.url("/")).send().unwrap();
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}

#[test]
fn no_processes_and_gpus_hide_stored_history_on_every_route() {
    let mut node = Node::new("gpus=2; gpu0.util=90; gpu0.compute=4190001:900");
    node.stage_process(4_190_001, &["/opt/tenant-job"], "/user.slice", 100);
    node.serve(&[]);
    let logged = "4,1,0,-;NVRM: Xid (PCI:0000:a0:00): 31, pid=4190001, name=tenant-job, Ch 00000008\n";
    let awake_us = gpulore_model::Clock::awake(&gpulore_model::SystemClock).as_micros();
    let mut kernel_log = std::fs::OpenOptions::new().append(true).open(node.path("kmsg")).unwrap();
    kernel_log.write_all(logged.replacen(",0,", &format!(",{awake_us},"), 1).as_bytes()).unwrap();
    eventually_eq(|| column(&node.ask("events?kinds=xid")["events"], "pid"), json!([4_190_001]));
    let secrets = ["tenant-job", "4190001", &uuid(1)];
    let shown = everything(&node);
    assert!(secrets.iter().all(|secret| shown.contains(secret)));

    let mut narrowed = node.agent(&["--no-processes", "--gpus", "0"]);
    let shown = ["get_peak_utilization", "get_gpu_events", "diagnose_gpus"]
        .map(|tool| narrowed.tool(tool, json!({})).to_string())
        .concat();
    assert!(shown.contains(&uuid(0)) && !secrets.iter().any(|secret| shown.contains(secret)), "{shown}");
    assert!(!tools(&mut narrowed).to_string().contains("process"));

    node.stop();
    node.serve(&["--no-processes", "--gpus", "0"]);
    let shown = everything(&node);
    assert!(shown.contains(&uuid(0)) && !secrets.iter().any(|secret| shown.contains(secret)), "{shown}");
    assert_eq!(node.cli(&["peak", "--gpus", "0,1"])["count"], 1);
}

#[test]
fn a_tool_that_is_not_offered_exists_nowhere_and_a_client_cannot_widen_the_offer() {
    let mut node = Node::new("");
    node.serve(&["--tools", "list_gpus,summary"]);
    assert_eq!(tools(&mut node.agent(&[])), json!(["list_gpus", "gpu_summary"]));
    let mut agent = node.agent(&["--tools", "gpus,peak"]);
    assert_eq!(tools(&mut agent), json!(["list_gpus"]));
    for tool in ["gpu_summary", "get_peak_utilization"] {
        assert!(agent.request("tools/call", json!({"name": tool}))["error"].is_object(), "{tool}");
    }
    assert_eq!(node.get("/api/v1/peak").0, 404);
    assert!(!node.get("/api/v1/openapi.json").1.contains("/api/v1/peak"));
    for command in ["peak", "export"] {
        assert!(node.run(&[command]).stderr.contains("--tools"), "{command}");
    }
}

#[test]
fn every_call_is_audited_with_its_answer_also_after_rotation() {
    let mut node = Node::new("");
    node.serve(&["--audit-log", "audit.jsonl"]);
    let entries = |name: &str| -> Value {
        std::fs::read_to_string(node.path(name))
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .collect()
    };
    let answer = node.agent(&[]).tool("get_gpu_metrics", json!({"index": 0}));
    std::fs::rename(node.path("audit.jsonl"), node.path("audit.1")).unwrap();
    node.get("/api/v1/metrics?index=9");
    node.cli(&["summary"]);

    let before = &entries("audit.1")[0];
    assert_eq!(
        json!([before["transport"], before["arguments"], before["answer"]]),
        json!(["mcp-stdio", {"index": 0}, answer])
    );
    assert!(before["time"].is_string() && before["duration_ms"].is_number());
    let after = entries("audit.jsonl");
    assert_eq!(
        [column(&after, "transport"), column(&after, "outcome")],
        [json!(["http", "cli"]), json!(["unknown_gpu", "ok"])]
    );
}

#[test]
fn a_process_name_stays_text_in_a_terminal_and_a_host_name_in_a_spreadsheet() {
    let mut node = Node::new("gpu0.compute=4001:900");
    node.stage_process(4001, &["/opt/\x1b[2J\u{9b}\u{202e}evil"], "/user.slice", 100);
    node.serve(&["--host-name", "=1+1"]);
    for arguments in [&["processes"][..], &["processes", "--json"], &["peak"], &["usage", "--group-by", "process"]] {
        let shown = crate::rig::eventually("the name", || {
            Some(node.run(arguments).stdout).filter(|shown| shown.contains("evil"))
        });
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}']), "{shown}");
    }
    assert!(node.run(&["export"]).stdout.contains(",'=1+1,"));
}

#[test]
fn large_and_slow_requests_are_refused_while_others_are_served() {
    let node = Node::serving("");
    let begin = |request: &str| {
        let mut stream = TcpStream::connect(("127.0.0.1", node.port)).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(40))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    };
    let slow_head = begin("GET /api/v1/gpus HTTP/1.1\r\n");
    let slow_body = begin("POST /api/v1/gpus HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{");
    for route in ["/api/v1/peak", "/mcp"] {
        assert_eq!(http_client().post(node.url(route)).body(" ".repeat((1 << 20) + 1)).send().unwrap().status(), 413);
    }
    assert_eq!(http_client().post(node.url("/api/v1/peak")).body("[".repeat(100_000)).send().unwrap().status(), 400);
    assert_eq!(node.ask("gpus")["count"], 1);
    let [_, refusal] = [slow_head, slow_body].map(|mut stream| {
        let mut reply = String::new();
        stream.read_to_string(&mut reply).expect("the server ends the connection");
        reply
    });
    assert!(refusal.starts_with("HTTP/1.1 408"), "{refusal}");
}
