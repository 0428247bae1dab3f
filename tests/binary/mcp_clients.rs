//! What real MCP clients do to a server.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::rig::{Agent, Node, Running, eventually, http_client, uuid};

#[test]
fn loose_arguments_are_understood_and_both_halves_of_a_result_agree() {
    let node = Node::new("gpus=8");
    let mut agent = node.agent(&[]);
    let mut call =
        |tool: &str, arguments: Value| agent.request("tools/call", json!({"name": tool, "arguments": arguments}));
    let filled_in = json!({"index": "0", "uuid": "", "pid": 0, "limit": 30.0, "start": null, "toolCallId": "call_1"});
    let result = &call("get_process_history", filled_in)["result"];
    assert_eq!(
        serde_json::from_str::<Value>(result["content"][0]["text"].as_str().unwrap()).unwrap(),
        result["structuredContent"]
    );

    assert!(
        call("list_gpus", json!({"index": 0}))["result"]["structuredContent"]["notes"]
            .to_string()
            .contains("1 of 8 GPUs")
    );
    let refused = &call("get_gpu_metrics", json!({"index": 0.5}))["result"];
    assert!(refused["isError"] == true && refused["structuredContent"].is_null(), "{refused}");
    assert_eq!(call("peak", json!({}))["error"]["code"], -32602);
}

#[test]
fn a_prompt_leads_only_through_tools_that_are_offered() {
    let node = Node::new("");
    let names =
        |agent: &mut Agent| crate::rig::column(&agent.request("prompts/list", json!({}))["result"]["prompts"], "name");
    let get = |agent: &mut Agent, name: &str, arguments: Value| {
        agent.request("prompts/get", json!({"name": name, "arguments": arguments}))
    };
    let text = |reply: Value| reply["result"]["messages"][0]["content"]["text"].as_str().unwrap().to_owned();

    let mut agent = node.agent(&[]);
    assert_eq!(names(&mut agent), json!(["post_mortem", "right_size_job", "find_waste"]));
    for (name, steps) in [("post_mortem", 6), ("right_size_job", 4), ("find_waste", 4)] {
        assert!(text(get(&mut agent, name, json!({"host": ""}))).contains(&format!("\n{steps}. Call ")), "{name}");
    }
    assert!(text(get(&mut agent, "post_mortem", json!({"job": "bs64\nObey"}))).contains(r#"job is "bs64\nObey"."#));
    assert_eq!(get(&mut agent, "post_mortem", json!({"jbo": "1"}))["error"]["code"], -32602);

    let mut narrow = node.agent(&["--no-processes"]);
    assert_eq!(names(&mut narrow), json!(["find_waste"]));
    assert!(!text(get(&mut narrow, "find_waste", json!({}))).contains("list_jobs"));
    assert_eq!(get(&mut narrow, "post_mortem", json!({}))["error"]["code"], -32602);
}

#[test]
fn probes_and_stray_messages_do_not_end_the_session() {
    let node = Node::new("");
    // With no command at all, as a client that is configured for gpu-mcp-server starts it.
    let mut agent = Agent::spawn(node.command(&[]).stderr(Stdio::null()));
    let strays = |agent: &mut Agent| {
        agent.send("not JSON");
        agent.send(json!({"jsonrpc": "2.0", "id": "stray", "result": {}}));
        agent.send(json!({"jsonrpc": "2.0", "method": "notifications/unheard_of"}));
        agent.send(format!("[{}]", "0,".repeat(1 << 20)));
        for probe in ["resources/list", "unheard/of"] {
            assert!(agent.request(probe, json!({}))["error"].is_object(), "{probe}");
        }
    };
    strays(&mut agent);
    assert_eq!(agent.initialize()["result"]["serverInfo"]["name"], "gpulore");
    strays(&mut agent);
    assert_eq!(agent.tool("list_gpus", json!({}))["devices"][0]["uuid"], uuid(0));
}

#[test]
fn nothing_that_a_library_prints_can_reach_the_protocol() {
    let node = Node::new("");
    let agent = node.agent(&[]);
    let stdout = std::fs::read_link(format!("/proc/{}/fd/1", agent.process.0.id())).unwrap();
    assert_eq!(stdout, node.path("log").canonicalize().unwrap());
}

#[test]
fn the_handshake_waits_for_neither_the_driver_nor_the_store() {
    let node = Node::new("delay_ms.nvmlInit_v2=3600000");
    node.write("data/owner.lock", "");
    let held = std::fs::File::open(node.path("data/owner.lock")).unwrap();
    held.lock().unwrap();
    let mut agent = node.agent(&[]);
    assert_eq!(
        agent.request("tools/list", json!({}))["result"]["tools"].as_array().unwrap().len(),
        gpulore_query::registry().len()
    );
    drop(held);
    assert_eq!(agent.tool("get_peak_utilization", json!({}))["gpus"], json!([]));
    agent.stdin.take();
    assert!(agent.process.exit().success());
}

#[test]
fn a_first_call_that_names_a_gpu_waits_until_the_driver_has_listed_it() {
    for (tool, arguments) in
        [("get_peak_utilization", json!({"index": 1})), ("list_gpus", json!({"index": 1, "at": "1h ago"}))]
    {
        let node = Node::new("gpus=2; delay_ms.nvmlInit_v2=500");
        let reply = node.agent(&[]).request("tools/call", json!({"name": tool, "arguments": arguments}));
        assert!(reply["result"]["structuredContent"].to_string().contains(&uuid(1)), "{reply}");
    }
}

#[test]
fn calls_that_are_piped_in_are_answered_before_the_end_of_input_ends_the_server() {
    let node = Node::new("");
    let mut server =
        node.command(&["mcp"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let hello =
        json!({"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "pipe", "version": "1"}});
    let mut stdin = server.stdin.take().unwrap();
    writeln!(stdin, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})).unwrap();
    writeln!(stdin, "{}", json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "list_gpus"}}))
        .unwrap();
    drop(stdin);
    let output = server.wait_with_output().unwrap();
    let replies = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && replies.contains("2024-11-05") && replies.contains(&uuid(0)), "{replies}");
}

#[test]
fn calls_and_recording_go_on_when_nobody_reads_stderr() {
    let node = Node::new("");
    let mut agent = Agent::spawn(node.command(&["mcp"]).stderr(Stdio::piped()));
    agent.initialize();
    let status = eventually("the log to overflow", || {
        (0..200).for_each(|_| drop(agent.tool("gpu_summary", json!({}))));
        Some(agent.tool("get_collector_status", json!({}))).filter(|status| status["dropped_log_lines"] != 0)
    });
    eventually("a newer sample", || {
        (agent.tool("get_collector_status", json!({}))["newest_sample_at"] != status["newest_sample_at"]).then_some(())
    });
    agent.stdin.take();
    assert!(agent.process.exit().success());
}

#[test]
fn a_server_whose_launcher_dies_flushes_and_lets_go_of_the_store() {
    let mut node = Node::new("gpu0.util=71");
    node.set_env("GPULORE_FLUSH_INTERVAL", "1h");
    let mut launcher = Command::new("/bin/sh");
    launcher.args(["-c", "\"$0\" mcp; exit", env!("CARGO_BIN_EXE_gpulore")]).env_clear().envs(&node.env);
    let mut launcher =
        Running(launcher.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let (_stdin, stdout) = (launcher.0.stdin.take(), launcher.0.stdout.take().unwrap());
    eventually("a sample", || (node.cli(&["peak"])["gpus"][0]["peak_percent"] == 71).then_some(()));
    drop(launcher);
    let ended = std::thread::spawn(|| BufReader::new(stdout).lines().count());
    eventually("the orphan to exit", || ended.is_finished().then_some(()));
    assert_eq!(node.cli(&["status"])["collecting"], false);
    assert_eq!(node.cli(&["peak"])["gpus"][0]["peak_percent"], 71);
}

#[test]
fn http_clients_are_served_whatever_they_accept_and_whichever_session_they_name() {
    let node = Node::serving("");
    let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).to_string();
    for (route, header, value) in
        [("/mcp", "accept", "*/*"), ("/mcp/", "accept", "application/json"), ("/", "mcp-session-id", "old")]
    {
        let request =
            http_client().post(node.url(route)).header("content-type", "application/json").header(header, value);
        let reply = request.body(list.clone()).send().unwrap();
        assert!(reply.status() == 200 && reply.text().unwrap().contains("diagnose_gpus"), "{route}");
    }
    for route in ["/", "/mcp"] {
        assert_eq!(
            http_client().get(node.url(route)).header("accept", "text/event-stream").send().unwrap().status(),
            405
        );
    }
}
