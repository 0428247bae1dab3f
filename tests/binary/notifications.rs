//! Notifications from the real binary, to receivers on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::rig::{Node, eventually, eventually_eq, uuid};

/// Its refusals repeat the request's path, as many servers' do.
struct Receiver {
    url: String,
    status: Arc<AtomicU16>,
    taken: Arc<Mutex<Vec<Value>>>,
}

impl Receiver {
    fn start(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://user:hush@{}/hush?key=hush", listener.local_addr().unwrap());
        let receiver = Self { url, status: Arc::new(status.into()), taken: Arc::default() };
        let status = receiver.status.clone();
        let taken = receiver.taken.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming() {
                let mut request = BufReader::new(connection.unwrap());
                let head: Vec<String> =
                    (&mut request).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let Ok(body) = serde_json::from_reader((&mut request).take(length.unwrap_or(0))) else { continue };
                let status = status.load(Ordering::Relaxed);
                taken.lock().extend((status == 200).then_some(body));
                _ = write!(request.get_mut(), "HTTP/1.1 {status} hush\r\nconnection: close\r\n\r\n{}", head[0]);
            }
        });
        receiver
    }

    fn gpus_told_of(&self) -> Vec<Value> {
        let bodies = self.taken.lock();
        let alerts = bodies.iter().flat_map(|body| body["alerts"].as_array().unwrap());
        alerts.map(|alert| alert["labels"]["uuid"].clone()).collect()
    }
}

fn source(node: &Node, name: &str) -> Option<Value> {
    node.ask("status")["sources"].as_array().unwrap().iter().find(|source| source["name"] == name).cloned()
}

#[test]
fn a_fault_outlasts_an_outage_and_a_crash_and_a_silent_target_holds_up_nobody() {
    let receiver = Receiver::start(404);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = Node::new("gpus=3");
    let targets = node
        .write("targets", format!("slack http://{}/hush\nwebhook {}\n", silent.local_addr().unwrap(), receiver.url));
    let flags = ["--notify-file", &targets];
    node.serve(&flags);
    node.await_ticks(6);
    node.drive("gpu1.fail=15");
    let failing = eventually("a failure", || source(&node, "notify_webhook_2").filter(|source| source["ok"] == false));
    assert!(failing["detail"].as_str().unwrap().contains("404"), "{failing}");
    let shown = [node.log(), node.get("/api/v1/status").1, node.get("/metrics").1].concat();
    assert!(!shown.contains("hush"));

    node.crash();
    receiver.status.store(200, Ordering::Relaxed);
    node.serve_until("/healthz", &flags);
    eventually("a delivery", || source(&node, "notify_webhook_2").filter(|it| it.to_string().contains("delivered")));
    node.crash();
    node.drive("gpu2.fail=15");
    node.serve_until("/healthz", &flags);
    eventually_eq(|| receiver.gpus_told_of(), vec![json!(uuid(1)), json!(uuid(2))]);
}

#[test]
fn a_bad_line_refuses_the_start_but_stops_nothing_later() {
    let receiver = Receiver::start(200);
    let mut node = Node::new("gpus=2");
    let bad = format!("pager {0}\nwebhook {0}\n", receiver.url);
    let targets = node.write("targets", &bad);
    for file in [&targets, &receiver.url] {
        let refused = node.run(&["serve", "--listen", "127.0.0.1:0", "--notify-file", file]);
        assert!(refused.code == Some(2) && !refused.stderr.contains("hush"), "{refused:?}");
        assert_eq!(refused.stderr.contains("line 1: "), *file == targets);
    }

    node.write("targets", format!("\u{feff}ntfy {}\r\n", Receiver::start(200).url));
    node.serve(&["--notify-file", &targets]);
    node.write("targets", &bad);
    assert_eq!(eventually("the bad line", || source(&node, "notify_file"))["ok"], false);
    assert!(source(&node, "notify_ntfy_1").is_some());
    node.drive("gpu1.fail=15");
    eventually_eq(|| receiver.gpus_told_of(), vec![json!(uuid(1))]);
    node.write("targets", format!("webhook {}", receiver.url));
    eventually_eq(|| [source(&node, "notify_file"), source(&node, "notify_ntfy_1")], [None, None]);
}

#[test]
fn a_test_is_labelled_and_fails_if_one_target_does() {
    let sound = Receiver::start(200);
    let refusing = Receiver::start(403);
    let node = Node::new("gpus=1");
    let test = |lines: String| node.run(&["notify-test", "--notify-file", &node.write("targets", lines)]);
    assert_eq!(test(format!("webhook {}", sound.url)).code, Some(0));
    let outcome = test(format!("ntfy {}\nslack {}", refusing.url, sound.url));
    assert_eq!(outcome.code, Some(1));
    let expected =
        "ntfy on line 1: FAILED, it answered 403 Forbidden; check the credentials in the URL\nslack on line 2: sent\n";
    assert_eq!(outcome.stdout, expected);
    let taken = sound.taken.lock();
    assert_eq!(taken[0]["alerts"][0]["labels"]["kind"], "test");
    assert!(taken[1]["text"].as_str().unwrap().starts_with("[test] "));
    assert!(!json!(*taken).to_string().to_lowercase().contains("lost"));
}
