//! Answers as CSV and as text over HTTP, and the list of routes.

use serde_json::Value;

use crate::rig::{Node, column, http_client};

#[test]
fn a_list_is_the_same_csv_over_http_as_on_the_command_line() {
    let node = Node::serving("gpus=3; gpu*.util=70");
    let reply = http_client().get(node.url("/api/v1/peak?format=CSV&window=1h")).send().unwrap();
    let header = |name| reply.headers()[name].to_str().unwrap();
    assert_eq!([header("content-type"), header("gpulore-complete")], ["text/csv; charset=utf-8", "false"]);
    assert!(header("gpulore-note").contains("not observed"), "{reply:?}");
    let csv = reply.text().unwrap();
    assert_eq!(csv.lines().count(), 4);
    assert_eq!(csv.lines().next(), node.run(&["peak", "--csv"]).stdout.lines().next());
}

#[test]
fn every_question_has_a_text_and_a_format_that_it_lacks_is_refused() {
    let node = Node::serving("gpu0.util=70");
    let posted = http_client().post(node.url("/api/v1/summary")).body(r#"{"format": "text"}"#).send().unwrap();
    assert_eq!(posted.headers()["content-type"], "text/plain; charset=utf-8");
    assert!(posted.text().unwrap().contains("70%"));
    assert_eq!(node.ask("gpus?format=")["count"], 1);
    for route in ["summary?format=csv", "summary?format=xml", "summary?format=text&format=json"] {
        let (status, problem) = node.get(&format!("/api/v1/{route}"));
        assert!(status == 400 && problem.contains("one of: json, text"), "{route}: {problem}");
    }
}

#[test]
fn the_list_of_routes_has_only_those_that_are_offered() {
    let mut node = Node::new("");
    node.serve(&["--tools", "peak"]);
    let list: Value = serde_json::from_str(&node.get("/api/v1").1).unwrap();
    let paths = column(&list["routes"], "path");
    assert!(paths[0] == "/api/v1/peak" && !paths.to_string().contains("gpus"), "{paths}");
    for path in paths.as_array().unwrap() {
        assert_ne!(node.get(path.as_str().unwrap()).0, 404, "{path}");
    }
}
