//! What people expect of a command: tables that fit, colour only in a terminal, and everyday spellings.

use gpulore_query::registry;
use serde_json::json;

use crate::pty::Pty;
use crate::rig::{Node, column, eventually_eq};

const POD: &str = "embedder-7d9f8b6c5d-x2x4z";

/// A GPU that a Slurm job and a pod share.
fn shared_gpu() -> Node {
    let mut node = Node::new("gpus=3; gpu*.util=70; gpu0.mem_used_mib=70000; gpu0.compute=4001:40000 4002:30000");
    let uid = "11111111-2222-4333-8444-555555555555";
    node.stage_process(4001, &["/usr/bin/python", "train.py"], "/slurmstepd.scope/job_63680/step_0", 1);
    node.stage_process(4002, &["/usr/bin/python", "embed.py"], &format!("/kubepods/pod{uid}/{}", "ab".repeat(32)), 2);
    node.write(&format!("pods/search_{POD}_{uid}/log"), "");
    node.serve(&[]);
    eventually_eq(|| column(&node.ask("process-history")["processes"], "pod"), json!([null, POD]));
    node
}

fn in_a_terminal(node: &Node, arguments: &[&str], columns: u16) -> String {
    let mut pty = Pty::spawn(node.command(arguments), columns, 24);
    assert!(pty.process.exit().success(), "{arguments:?}: {}", pty.output());
    pty.output()
}

#[test]
fn every_example_runs_and_fits_the_terminal() {
    let mut node = shared_gpu();
    node.set_env("NO_COLOR", "1");
    for (question, (example, _)) in
        registry().iter().flat_map(|entry| entry.examples.iter().map(move |own| (entry, own)))
    {
        // These name things that this node lacks.
        let example = example.replace("bs64", "63680").replace("bs32", POD).replace("-i 3", "-i 0");
        let quoted = example.split('\'').enumerate();
        let words = quoted
            .flat_map(|(place, part)| if place % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        let arguments: Vec<&str> = [question.short].into_iter().chain(words).collect();
        let columns = if arguments.len().is_multiple_of(2) { 80 } else { 50 };
        let text = in_a_terminal(&node, &arguments, columns);
        let is_a_table = !["--csv", "--ids"].iter().any(|flag| arguments.contains(flag));
        assert!(!is_a_table || text.lines().all(|line| line.chars().count() <= usize::from(columns)), "{text}");
        assert!(!text.contains('\x1b'), "{text}");
    }
}

#[test]
fn a_terminal_gets_colour_and_both_holders_and_a_pipe_every_column() {
    let node = shared_gpu();
    let peak = in_a_terminal(&node, &["peak"], 80);
    assert!(
        peak.contains("train.py (4001, root) 40000 MiB") && peak.contains("embed.py (4002, root) 30000 MiB"),
        "{peak}"
    );
    let narrow = in_a_terminal(&node, &["gpus"], 80);
    assert!(narrow.contains("\x1b[32mok") && narrow.contains("No room for UUID"), "{narrow}");
    for (arguments, heading) in [(["jobs", "--sort", "gpu_hours"], "GPU-h"), (["usage", "--sort", "energy"], "kWh")] {
        let narrow = in_a_terminal(&node, &arguments, 50);
        assert!(narrow.contains(&format!("\x1b[1m{heading}\x1b")) && narrow.contains("No room for"), "{narrow}");
    }
    let piped = node.run(&["gpus"]).stdout;
    assert!(piped.contains("GPU-57a9d000") && !piped.contains('\x1b'), "{piped}");
}

#[test]
fn a_filter_takes_what_a_table_prints() {
    let node = shared_gpu();
    let found = |flag: &str, text: &str| column(&node.cli(&["process-history", flag, text])["processes"], "pid");
    for pod in [
        POD.into(),
        format!("search/{POD}"),
        format!("pod search/{POD}"),
        format!("pod:search/{POD}"),
        "search/emb…".into(),
    ] {
        assert_eq!(found("--pod", &pod), json!([4002]), "{pod}");
    }
    assert_eq!(node.cli(&["job", "pod:search/embedder…"])["job_id"], format!("pod:search/{POD}"));
    assert_eq!(column(&node.cli(&["jobs", "--name", "python train.py"])["jobs"], "job_id"), json!(["slurm:63680"]));
    assert_eq!(found("--pod", &format!("other/{POD}")), json!([]));
    assert_eq!(
        [found("--slurm-job", "slurm:63680"), found("--name", "python train.py")],
        [json!([4001]), json!([4001])]
    );
}

#[test]
fn everyday_spellings_are_understood_and_figures_name_their_unit() {
    let node = shared_gpu();
    let stats = node.cli(&["stats", "-i", "0,2", "--since", "2h", "--metrics", "util,power"]);
    assert_eq!(column(&stats["gpus"], "index"), json!([0, 2]));
    assert_eq!(stats["gpus"][1]["metrics"]["power_draw_watts"]["unit"], "watts");
    assert_eq!(column(&node.ask("history?index=1&since=yesterday&metrics=mem")["series"], "unit"), json!(["MiB"]));
}

#[test]
fn help_and_the_schema_give_each_questions_true_default_window() {
    let node = Node::new("");
    for (question, window) in [("peak", "1h"), ("diagnose", "24h"), ("jobs", "24h")] {
        let help = node.run(&[question, "--help"]).stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(help.contains(&format!("`all`. Default: {window}")), "{help}");
    }
}

#[test]
fn the_first_question_after_a_first_start_has_every_gpu() {
    let node = Node::new("gpus=2; delay_ms=100");
    assert_eq!(node.agent(&[]).tool("get_peak_utilization", json!({}))["count"], 2);
}
