//! Whole screens. After a change to them, look at what `INSTA_UPDATE=always cargo test -p gpulore-top` writes.

mod node;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{GpuKey, Metric, Process, Record};
use insta::assert_snapshot;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;

use self::node::{LENGTH_S, Node, State, python, time};
use crate::screen::text_of;

/// When an XID kills the job on GPU 7.
const CRASH_S: i64 = 1000;

/// Four ranks of a Slurm job, a pod, a GPU that two share, a free one, and one whose job has crashed.
fn eight_gpus() -> Node {
    let mut node = Node::default();
    for index in 0..4 {
        let rank = Process { slurm_job: Some("63680".into()), ..python(4100 + index, "ada", "pretrain.py") };
        let percent = |second: i64| if second % 150 < 20 { 10.0 } else { 97.0 };
        node.gpu(index, |second| State::busy(percent(second), 71_000.0).held_by(rank.clone(), 71_000));
    }
    let pod =
        Process { pod: Some("embedder-0".into()), namespace: Some("search".into()), ..python(5200, "svc", "serve.py") };
    node.gpu(4, |second| State::busy((20 + second % 45) as f64, 30_000.0).held_by(pod.clone(), 30_000));
    let shared = State::busy(55.0, 21_000.0).held_by(python(6001, "grace", "eval.py"), 12_000);
    node.gpu(5, |_| shared.clone().held_by(python(6002, "linus", "sweep.py"), 9000));
    node.gpu(6, |_| State::busy(0.0, 0.0));
    let doomed = State::busy(90.0, 64_000.0).held_by(python(7007, "grace", "finetune.py"), 64_000);
    node.gpu(7, |second| if second < CRASH_S { doomed.clone() } else { State::busy(0.0, 0.0) });
    node.record(Record::Event(Some(GpuKey::local("GPU-7")), gpulore_model::xid::event(time(CRASH_S), 48, None)));
    node
}

fn heading(screen: &str) -> &str {
    screen.lines().next().unwrap()
}

/// The PIDs in the table of processes, from the top.
fn pids(screen: &str) -> Vec<u32> {
    let rows = screen.lines().skip_while(|line| !line.contains("PID")).filter(|line| line.contains("python"));
    rows.map(|row| row[1..].split_whitespace().nth(1).unwrap().parse().unwrap()).collect()
}

#[test]
fn eight_gpus_at_80_by_24() {
    assert_snapshot!(eight_gpus().watch(80, 24).screen());
}

#[test]
fn eight_gpus_at_200_columns() {
    assert_snapshot!(eight_gpus().watch(200, 45).screen());
}

#[test]
fn an_event_shows_the_second_before_it_with_the_job_that_it_killed() {
    let mut watcher = eight_gpus().watch(80, 24);
    assert_snapshot!(watcher.type_in("e").screen());
    let report = watcher.type_in("\n").screen();
    assert!(report.contains("pid:7007: xid") && heading(&report).contains("PAST"), "{report}");
    assert!(watcher.press(KeyCode::Esc).type_in("e").screen().contains("No earlier event"));
    assert!(heading(&watcher.type_in("n").screen()).starts_with(" LIVE  2026-03-01 12:20:00"));
    assert!(watcher.type_in("t12:05\nE").screen().contains("Event at 12:16:40 on GPU 7"));
    assert!(watcher.type_in("np").screen().contains("finetune.py"));
}

#[test]
fn events_of_one_instant_are_all_visited_the_worst_first() {
    let mut node = Node::default();
    for (index, xid) in [(0, 48), (1, 31)] {
        node.gpu(index, |_| State::busy(50.0, 0.0));
        let gpu = GpuKey::local(&format!("GPU-{index}"));
        node.record(Record::Event(Some(gpu), gpulore_model::xid::event(time(600), xid, None)));
    }
    let mut watcher = node.watch(80, 24);
    for (key, shown) in
        [("e", "0: XID 48"), ("e", "1: XID 31"), ("e", "No earlier"), ("E", "0: XID 48"), ("E", "No later")]
    {
        let screen = watcher.type_in(key).screen();
        assert!(screen.contains(shown), "{shown}: {screen}");
    }
}

#[test]
fn mig_instances_and_a_lost_gpu() {
    let mut node = Node::default();
    let inside = Process { mig_uuid: Some("MIG-3g.40gb".into()), ..python(4001, "ada", "train.py") };
    let mut parent = State::busy(40.0, 31_000.0).held_by(inside, 30_000);
    parent.values.retain(|(metric, _)| *metric != Metric::GpuUtilization);
    node.gpu(0, |_| parent.clone());
    for (profile, active, used, total) in [("3g.40gb", 75.0, 30_000.0, 40_960.0), ("1g.10gb", 5.0, 1000.0, 10_240.0)] {
        let values = vec![(Metric::SmActive, active), (Metric::MemoryUsed, used), (Metric::MemoryTotal, total)];
        node.instance(0, profile, |_| State { values: values.clone(), ..State::default() });
    }
    node.gpu(1, |second| if second < 1100 { State::busy(80.0, 500.0) } else { State::default() });
    assert_snapshot!(node.watch(80, 24).screen());
}

#[test]
fn the_keys_fit_80_by_24() {
    assert_snapshot!(eight_gpus().watch(80, 24).type_in("?").screen());
}

#[test]
fn arrows_move_through_time_and_zoom() {
    let mut watcher = eight_gpus().watch(80, 24);
    let screen = watcher.press(KeyCode::Left).press(KeyCode::Left).type_in(",").screen();
    assert!(heading(&screen).starts_with(" PAST, 6s ago  2026-03-01 12:19:54") && screen.contains('▲'), "{screen}");
    assert!(watcher.press(KeyCode::Down).screen().contains("15s a column"));
    assert!(watcher.press(KeyCode::Up).press(KeyCode::Up).screen().contains("2s a column"));
    assert!(heading(&watcher.press(KeyCode::PageDown).screen()).contains("LIVE"));
    assert!(heading(&watcher.press(KeyCode::Home).screen()).contains("2026-03-01 12:00:00"));
    assert!(watcher.type_in("tsoon\n").screen().contains("\"soon\" is not a time"));
    let before_recording = watcher.type_in("t11:00\n").screen();
    assert!(before_recording.contains("Nothing was observed") && !before_recording.contains("No active finding"));
}

#[test]
fn the_heading_names_the_moment_of_the_readings_while_others_are_awaited() {
    let mut watcher = eight_gpus().watch(80, 24);
    watcher.type_in("t12:05\n");
    let waiting = text_of(&watcher.drawn());
    assert!(heading(&waiting).starts_with(" LIVE  2026-03-01 12:20:00") && waiting.contains("→ 12:05:00"), "{waiting}");

    watcher.type_in("n").screen();
    watcher.app.view.timeline.now = time(LENGTH_S + 2);
    assert!(!watcher.app.due().is_empty());
    watcher.app.view.timeline.now = time(LENGTH_S + 2) + 12 * SECOND_MS;
    assert!(text_of(&watcher.drawn()).starts_with(" NO ANSWER for 12s  2026-03-01 12:20:00"));
}

#[test]
fn processes_are_sorted_filtered_and_selected() {
    let mut watcher = eight_gpus().watch(120, 50);
    assert_eq!(pids(&watcher.screen()), [4100, 4101, 4102, 4103, 5200, 6001, 6002]);
    assert_eq!(pids(&watcher.type_in("sr").screen())[..3], [6002, 6001, 5200]);
    assert_eq!(pids(&watcher.type_in("/SEARCH/emb\n").screen()), [5200]);
    assert!(watcher.screen().contains("1 of 7 processes, matching"));
    assert_eq!(pids(&watcher.press(KeyCode::Esc).type_in("u").screen()), [6001]);
    assert_eq!(pids(&watcher.type_in("u5").screen()), [6002, 6001]);
    assert!(watcher.type_in("j\n").screen().contains("pid:6001: running"));
}

#[test]
fn other_peoples_names_stay_text() {
    let mut node = Node::default();
    let hostile = python(1, "\u{1b}]0;x\u{7}", "\u{202e}a\r\n\u{1b}[2J训练.py");
    node.gpu(0, |_| State::busy(50.0, 100.0).held_by(hostile.clone(), 100));
    let mut watcher = node.watch(200, 30);
    for screen in [watcher.screen(), watcher.type_in("\n").screen(), watcher.type_in("J").screen()] {
        assert!(screen.contains("\\u{1b}]0;x"), "{screen}");
        assert!(screen.lines().all(|line| line.chars().all(gpulore_model::text::is_inert)), "{screen:?}");
    }
}

#[test]
fn without_colour_or_unicode_it_says_the_same() {
    let mut watcher = eight_gpus().watch(80, 24);
    let coloured = watcher.type_in("e").screen();
    assert!(watcher.drawn().content.iter().any(|cell| cell.fg == Color::Red));
    watcher.app.options.colour = false;
    assert!(watcher.drawn().content.iter().all(|cell| (cell.fg, cell.bg) == (Color::Reset, Color::Reset)));
    assert_eq!(watcher.screen(), coloured);
    watcher.app.options.ascii = true;
    let ascii = watcher.screen();
    assert!(ascii.is_ascii() && ascii.matches('?').count() == 1, "{ascii}");
}

#[test]
fn a_part_that_is_switched_off_says_so() {
    let mut watcher = eight_gpus().watch(100, 20);
    watcher.engine.policy.tools = "gpus".parse().unwrap();
    let screen = watcher.screen();
    assert!(screen.contains("Findings are not known") && screen.matches("is switched off").count() == 3, "{screen}");
}

#[test]
fn no_size_is_too_small_or_too_large() {
    let mut watcher = eight_gpus().watch(80, 24);
    watcher.type_in("e7").screen();
    for keys in ["", "?"] {
        watcher.type_in(keys).screen();
        for (columns, rows) in
            [0, 1, 2, 9, 10, 25, 47, 1200].into_iter().flat_map(|x| [0, 1, 3, 7, 15, 70].map(|y| (x, y)))
        {
            watcher.app.resize(columns);
            watcher.rows = rows;
            let is_headed = text_of(&watcher.drawn()).starts_with(" PAST");
            assert!(is_headed || columns < 9 || rows == 0, "{columns} by {rows}");
        }
    }
}

#[test]
fn the_past_is_not_asked_for_again_each_second() {
    let mut watcher = eight_gpus().watch(80, 24);
    let due_a_second_later = |watcher: &mut node::Watcher| {
        watcher.screen();
        watcher.app.view.timeline.now = watcher.app.view.timeline.now + SECOND_MS;
        let due = watcher.app.due();
        due.iter().for_each(|task| watcher.app.take(task, task.perform(&watcher.engine)));
        due.len()
    };
    assert_eq!(due_a_second_later(&mut watcher), 1);
    assert_eq!(due_a_second_later(watcher.type_in("t12:05\n")), 0);
}
