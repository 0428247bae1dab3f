//! `gpulore top` in a real pseudo-terminal.

use rustix::process::Signal;

use crate::pty::Pty;
use crate::rig::{Node, eventually_eq};

fn with_a_job(script: &str) -> Node {
    let node = Node::new("gpus=2; gpu0.util=70; gpu0.compute=4001:900");
    node.stage_process(4001, &["/usr/bin/python", script], "/", 1);
    node
}

fn top(node: &Node, flags: &[&str]) -> Pty {
    Pty::spawn(node.command(&[&["top", "--refresh", "100ms"], flags].concat()), 80, 24)
}

#[test]
fn it_follows_the_present_and_goes_back_to_any_moment() {
    let mut node = with_a_job("earlier.py");
    node.stage_process(4002, &["/usr/bin/python", "later.py"], "/", 2);
    node.serve(&[]);
    let mut live = top(&node, &[]);
    live.shows(&["LIVE", "70%", "earlier.py", "No active finding"]);
    let then = node.ask("processes")["sampled_at"].as_str().unwrap().to_owned();
    node.await_ticks(4);
    node.drive("gpu0.compute=4002:900; gpu1.fail=15");
    live.shows(&["later.py", "LOST", "CRITICAL"]);
    node.await_ticks(6);

    live.send(" ");
    live.shows(&["PAST", "LOST", "CRITICAL"]);

    let over_http = top(&node, &["--at", &then, "--url", &node.url("")]);
    assert!(!over_http.shows(&["PAST", "earlier.py"]).contains("later.py"));
    live.send(&format!("t{then}\r"));
    live.shows(&["PAST", "earlier.py"]);
    live.send("\r");
    live.shows(&["pid:4001: ", "Bottleneck"]);
    live.send("?");
    live.shows(&["back to now"]);
    live.send("?n\x1b[B");
    live.shows(&["LIVE", "15s a column"]);
    live.resize(200, 50);
    live.shows(&["Stand-in SXM 80GB  ", "Memory, highest of"]);

    node.stop();
    live.shows(&["NO READINGS"]);
    node.serve(&[]);
    live.shows(&["LIVE", "later.py"]);
}

#[test]
fn without_an_owner_it_records_while_it_is_open() {
    let node = with_a_job("train.py");
    let mut pty = top(&node, &[]);
    pty.shows(&["train.py"]);
    assert_eq!(node.cli(&["status"])["collecting"], true);
    pty.send("q");
    assert!(pty.process.exit().success());
    assert!(!pty.output().contains("\"transport\""), "the calls are not logged to the screen");
    assert_eq!(node.cli(&["process-history"])["processes"][0]["script"], "train.py");
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    let mut node = with_a_job("train.py");
    node.serve(&[]);
    let keys = ["q", "\x03", "/typing\x03"].map(Ok);
    for ending in keys.into_iter().chain([Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT].map(Err)) {
        let mut pty = top(&node, &[]);
        pty.shows(&["train.py"]);
        assert!(!pty.is_restored());
        match ending {
            Ok(keys) => pty.send(keys),
            Err(signal) => pty.process.signal(signal),
        }
        assert!(pty.process.exit().success(), "{ending:?}");
        eventually_eq(|| pty.is_restored(), true);
    }
}

#[test]
fn ctrl_z_gives_the_terminal_back_until_it_goes_on() {
    let node = with_a_job("train.py");
    let mut pty = top(&node, &[]);
    pty.shows(&["train.py"]);
    pty.send("\x1a");
    let stat = format!("/proc/{}/stat", pty.process.0.id());
    eventually_eq(|| (pty.is_restored(), std::fs::read_to_string(&stat).unwrap().contains(") T ")), (true, true));
    pty.process.signal(Signal::CONT);
    pty.shows(&["LIVE", "train.py"]);
    assert!(!pty.is_restored());
}

#[test]
fn a_name_cannot_reach_the_terminal_as_a_command() {
    let mut node = with_a_job("\x1b]0;owned\x07\u{202e}.py");
    node.set_env("NO_COLOR", "1");
    let mut pty = Pty::spawn(node.command(&["top"]), 160, 24);
    pty.shows(&["python \\u{1b}]0;owned"]);
    pty.send("\r");
    pty.shows(&["Bottleneck"]);
    pty.send("q");
    let output = pty.output();
    assert!(["\x1b]", "\x07", "\u{202e}", "\x1b[38;"].iter().all(|sequence| !output.contains(sequence)), "{output:?}");
}

#[test]
fn a_driver_that_hangs_or_prints_holds_up_no_key_and_spoils_no_screen() {
    let node = Node::new("delay_ms=600000");
    let mut hung = top(&node, &[]);
    hung.send("?");
    hung.shows(&["back to now"]);
    hung.send("q");
    assert!(hung.process.exit().success());

    let node = Node::new("stub=1");
    let pty = top(&node, &[]);
    let screen = pty.shows(&["NO READINGS", "stub"]);
    assert!(screen.starts_with(" NO READINGS") && !screen.contains("!!!"), "{screen}");
}

#[test]
fn an_imported_log_opens_whole_at_its_last_second() {
    let node = Node::new("fail=9");
    let rows: String = (0..60).map(|minute| format!("2026/03/01 14:{minute:02}:00, 0, {minute} %\n")).collect();
    node.cli(&["import", &node.write("lab.csv", format!("timestamp, index, utilization.gpu [%]\n{rows}"))]);
    let screen = node.run(&["top", "--host", "lab"]).stdout;
    assert!(["PAST", "2026-03-01 14:59:59", "59%", "1m a column"].iter().all(|text| screen.contains(text)), "{screen}");

    let mut without_a_driver = top(&node, &[]);
    without_a_driver.shows(&["NO READINGS", "Press a for what is recorded: 2026-03-01 14:00:00"]);
    without_a_driver.send("a");
    without_a_driver.shows(&["PAST", "59%"]);
}

#[test]
fn a_pipe_gets_one_plain_screen_and_a_mistake_a_message() {
    let node = with_a_job("train.py");
    let printed = node.run(&["top", "-i", "0"]);
    assert!(
        printed.code == Some(0) && printed.stdout.contains("train.py") && !printed.stdout.contains('\x1b'),
        "{printed:?}"
    );
    for (flags, code, message) in [(["--at", "soon"], 2, "is not a time"), (["-i", "5"], 1, "no GPU has")] {
        let refused = node.run(&[&["top"], &flags[..]].concat());
        assert!(refused.code == Some(code) && refused.stderr.contains(message), "{refused:?}");
    }
}
