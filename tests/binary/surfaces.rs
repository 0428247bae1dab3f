//! The main job, through MCP, HTTP and the command line.

use serde_json::{Value, json};

use crate::rig::{Node, column, eventually, eventually_eq, http_client, uuid};

/// Records a job's peak, then lets the job end and the server stop.
fn after_a_job() -> Node {
    let mut node = Node::new("gpus=2; gpu0.util=97; gpu0.mem_used_mib=9000; gpu0.compute=4001:8900; gpu1.util=20");
    node.stage_process(4001, &["/usr/bin/python3", "train.py"], "/user.slice", 100);
    node.serve(&[]);
    eventually_eq(|| node.ask("process-history")["count"].clone(), json!(1));
    node.drive("gpu0.util=0; gpu0.mem_used_mib=0; gpu0.compute=");
    eventually_eq(|| node.ask("processes")["count"].clone(), json!(0));
    node.await_ticks(6);
    node.stop();
    node
}

#[test]
fn a_peak_and_its_process_outlive_both_the_process_and_the_recorder() {
    let node = after_a_job();
    let mut agent = node.agent(&[]);
    let peak = agent.tool("get_peak_utilization", json!({}));
    let gpu = &peak["gpus"][0];
    assert_eq!(json!([gpu["uuid"], gpu["peak_percent"], gpu["peak_memory_used_mib"]]), json!([uuid(0), 97, 9000]));
    assert_eq!(
        gpu["processes_at_peak_memory"],
        json!([{"pid": 4001, "name": "python3", "user": "root", "memory_used_mib": 8900, "script": "train.py"}])
    );
    assert!(peak["complete"] == false && peak["notes"].to_string().contains("gpulore serve"), "{peak}");

    let process = &agent.tool("get_process_history", json!({"name": "TRAIN"}))["processes"][0];
    assert_eq!(
        json!([process["script"], process["peak_memory_mib"], process["running"]]),
        json!(["train.py", 8900, false])
    );
    assert_eq!(agent.tool("get_gpu_processes", json!({"at": process["peak_at"]}))["processes"][0]["pid"], 4001);
}

#[test]
fn every_surface_gives_the_same_answer() {
    let mut node = after_a_job();
    let all = node.cli(&["peak", "--window", "all"]);
    let (start, end) = (all["start"].as_str().unwrap(), all["end"].as_str().unwrap());
    node.serve(&[]);
    node.await_ticks(6);
    let (mut agent, arguments) = (node.agent(&[]), json!({"start": start, "end": end}));
    let post = |route: &str, body: Value| {
        let request =
            http_client().post(node.url(route)).header("content-type", "application/json").body(body.to_string());
        serde_json::from_str::<Value>(&request.send().unwrap().text().unwrap()).unwrap()
    };
    for (short, tool) in [("peak", "get_peak_utilization"), ("stats", "get_gpu_stats"), ("usage", "get_gpu_usage")] {
        let answer = node.ask(format!("{short}?start={start}&end={end}"));
        assert_eq!(post(&format!("/api/v1/{short}"), arguments.clone()), answer);
        assert_eq!(node.cli(&[short, "--start", start, "--end", end]), answer);
        assert_eq!(node.cli(&[short, "--start", start, "--end", end, "--url", &node.url("/mcp")]), answer);
        assert_eq!(agent.tool(tool, arguments.clone()), answer);
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}});
        assert_eq!(post("/mcp", call)["result"]["structuredContent"], answer);
    }
}

#[test]
fn every_question_prints_a_table() {
    let node = after_a_job();
    for (question, expected) in [
        ("gpus", uuid(1).as_str()),
        ("metrics --index 1", "power_draw_watts"),
        ("processes", "No processes."),
        ("summary", "140 W"),
        ("peak", "train.py (4001, root)"),
        ("process-history", "python3 train.py"),
        ("stats", "temperature_celsius"),
        ("history --window all", "█"),
        ("events --kinds process_started", "4001"),
        ("usage --group-by user", "root"),
        ("diagnose", "Verdict: "),
        ("status", "store_bytes"),
        ("jobs", "pid:4001"),
        ("job 4001", "Bottleneck: "),
        ("free", "FREE MiB"),
    ] {
        let outcome = node.run(&question.split(' ').collect::<Vec<_>>());
        assert!(
            outcome.code == Some(0) && outcome.stdout.contains(expected) && outcome.stderr.is_empty(),
            "{question}: {outcome:?}"
        );
    }
}

#[test]
fn a_hosts_metric_is_stored_asked_for_and_scraped() {
    let node = Node::serving("");
    let stats = || node.ask("stats?metrics=host_memory_used_mib");
    let used_mib =
        eventually("the host's memory", || stats()["hosts"][0]["metrics"]["host_memory_used_mib"]["max"].as_f64());
    assert!(used_mib > 0.0 && stats()["gpus"] == json!([]));
    let both = node.ask("history?metrics=host_memory_used_mib,power_draw_watts");
    assert_eq!(column(&both["series"], "metric"), json!(["power_draw_watts"]));
    assert_eq!(both["hosts"][0]["host"], both["series"][0]["host"]);
    assert!(both["hosts"][0]["max"].as_array().unwrap().iter().any(Value::is_number), "{both}");
    assert!(node.get("/metrics").1.contains("\ngpulore_host_memory_usage_bytes{host_name="));
    assert_eq!(node.run(&["export", "--metrics", "host_cpu_percent"]).code, Some(2));
}

#[test]
fn only_a_gpu_with_room_is_offered_and_a_script_can_wait_for_one() {
    let mut node = Node::new("gpus=2; gpu0.mem_used_mib=9000; gpu0.compute=4001:8900; gpu1.mem_used_mib=0");
    node.stage_process(4001, &["/usr/bin/python3", "train.py"], "/user.slice", 100);
    node.serve(&[]);
    eventually_eq(|| node.ask("processes")["count"].clone(), json!(1));
    assert_eq!(node.run(&["free", "--ids"]).stdout.trim(), uuid(1));
    assert_eq!(node.ask("free")["passed_over"][0]["reason"], "it has a compute process");
    assert_eq!(column(&node.ask("free?memory_mib=1GiB")["gpus"], "index"), json!([1, 0]));
    for flags in
        [&["--count", "2"][..], &["--memory-mib", "4TiB"], &["--idle-for", "1h"], &["--count", "2", "--wait", "100ms"]]
    {
        let refused = node.run(&[&["free", "--ids"], flags].concat());
        assert!(refused.code == Some(1) && refused.stdout.is_empty(), "{flags:?}: {refused:?}");
    }
    node.drive("gpu0.mem_used_mib=0; gpu0.compute=");
    let both = node.run(&["free", "--ids", "--count", "2", "--wait", "1m"]);
    assert_eq!(both.stdout.trim(), format!("{},{}", uuid(1), uuid(0)));
    assert_eq!(node.get("/api/v1/job?job=nothing").0, 404);
}

#[test]
fn without_a_recorder_a_broken_gpu_is_not_offered_and_a_busy_one_comes_last() {
    let node = Node::new(
        "gpus=3; gpu*.util=0; gpu*.mem_used_mib=100; gpu0.recovery_action=1; gpu1.util=100; gpu1.mem_used_mib=0",
    );
    let answer = node.cli(&["free"]);
    assert_eq!(column(&answer["gpus"], "index"), json!([2, 1]), "{answer}");
    assert_eq!(answer["passed_over"][0]["reason"], "it is unhealthy: reset_required (reset_gpu)");
}

#[test]
fn local_times_are_read_in_the_clients_zone_and_an_ambiguous_one_is_refused() {
    let mut node = Node::serving("");
    assert_eq!(node.ask("peak?end=2026-03-01+14:05")["end"], "2026-03-01T14:05:00Z");
    node.set_env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3");
    let from_the_terminal = node.cli(&["peak", "--end", "2026-03-01 14:05"]);
    assert_eq!(from_the_terminal["end"], "2026-03-01T13:05:00Z");
    assert!(from_the_terminal["notes"].to_string().contains("CET"), "{from_the_terminal}");
    let from_an_agent = node.agent(&[]).tool("get_peak_utilization", json!({"end": "2026-03-01 14:05"}));
    assert_eq!(from_an_agent["end"], from_the_terminal["end"]);
    assert!(from_an_agent["notes"].to_string().contains("CET"), "{from_an_agent}");
    for (time, cause) in [("2025-10-26 02:30", "ambiguous"), ("2025-03-30 02:30", "did not exist")] {
        let refused = node.run(&["peak", "--end", time]);
        assert!(refused.code == Some(2) && refused.stderr.contains(cause), "{refused:?}");
    }
}

#[test]
fn errors_have_their_status_and_name_the_cause() {
    let node = Node::serving("");
    for (route, status, cause) in [
        ("peak?window=soon", 400, "soon"),
        ("peak?indx=0", 400, "index"),
        ("history?points=2001", 400, "2000"),
        ("metrics", 400, "index"),
        ("metrics?index=9", 404, &uuid(0)),
        ("reset", 404, "openapi"),
    ] {
        let reply = http_client().get(node.url(&format!("/api/v1/{route}"))).send().unwrap();
        assert_eq!(
            (reply.status().as_u16(), reply.headers()["content-type"].to_str().unwrap()),
            (status, "application/problem+json")
        );
        let problem: Value = serde_json::from_str(&reply.text().unwrap()).unwrap();
        assert!(problem["detail"].as_str().unwrap().contains(cause), "{route}: {problem}");
    }
    let listen = format!("127.0.0.1:{}", node.port);
    let not_a_folder = node.write("file", "") + "/data";
    for (arguments, code, remedy) in [
        (&["peak", "--window", "soon"][..], 2, "2h30m"),
        (&["serve", "--interval", "1ms"], 2, "100ms"),
        (&["peak", "--tools", "reset"], 2, "list_gpus"),
        (&["metrics", "--index", "9"], 1, "index 0"),
        (&["serve", "--listen", &listen, "--data-dir", "other"], 1, "--listen"),
        (&["peak", "--data-dir", &not_a_folder], 1, "--data-dir"),
        (&["check", "--data-dir", "mistyped"], 1, "--data-dir"),
        (&["peak", "--url", "http://name:secret@localhost"], 2, "--token-file"),
    ] {
        let outcome = node.run(arguments);
        assert!(
            outcome.code == Some(code) && outcome.stderr.contains(remedy) && outcome.stdout.is_empty(),
            "{outcome:?}"
        );
    }
    assert_eq!(node.get("/readyz").0, 200);
}

#[test]
fn a_new_host_name_keeps_the_history_and_an_empty_variable_is_unset() {
    let mut node = after_a_job();
    node.set_env("GPULORE_HOST_NAME", "renamed");
    node.set_env("GPULORE_TOKEN_FILE", "");
    node.set_env("GPULORE_NO_PROCESSES", "0");
    let gpus = &node.cli(&["peak", "--host", "renamed"])["gpus"];
    assert_eq!(column(gpus, "peak_percent"), json!([97, 20]));
    assert_eq!(gpus[0]["processes_at_peak"][0]["pid"], 4001);
    assert_eq!(node.cli(&["peak", "--host-name", "flag"])["gpus"][0]["host"], "flag");
}

#[test]
fn a_command_line_of_gpu_mcp_server_serves_http_on_its_port() {
    let mut node = Node::new("");
    node.port = crate::rig::free_port();
    let _server = crate::rig::Running(
        node.command(&["-transport", "http", "-port", &node.port.to_string()])
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    eventually("the port", || http_client().get(node.url("/healthz")).send().ok());
    assert_eq!(node.ask("gpus")["count"], 1);
    assert!(node.run(&["-v"]).stdout.contains(env!("CARGO_PKG_VERSION")));
    assert!(node.run(&["completions", "bash"]).stdout.contains("process-history"));
}
