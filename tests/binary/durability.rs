//! What a kill, a full disk or a damaged file costs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use gpulore_model::Timestamp;
use gpulore_model::time::parse_stamp;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::rig::{Node, Running, column, eventually, eventually_eq};

const STORE: &str = "data/gpulore.redb";

fn utilization(answer: &Value) -> &Value {
    &answer["gpus"][0]["metrics"]["gpu_utilization_percent"]
}

fn newest(status: &Value) -> Timestamp {
    parse_stamp(status["newest_sample_at"].as_str().unwrap()).unwrap()
}

/// Three hours of one GPU on the host `lab`, noisy enough to fill several pages.
fn import_log(node: &Node) {
    let mut random = fastrand::Rng::with_seed(1);
    let row = |second: i64| {
        let at = Timestamp(1_772_323_200_000 + second * 1000);
        format!("{at}, 0, {} %, {}.{:02} W\n", second % 90, random.u32(100..700), random.u8(..100))
    };
    let rows: String = (0..3 * 3600).map(row).collect();
    node.cli(&[
        "import",
        &node.write("lab.csv", format!("timestamp, index, utilization.gpu [%], power.draw [W]\n{rows}")),
    ]);
}

/// What a kill would leave of a node's store, on a node of its own.
fn copy_of(node: &Node) -> Node {
    let copy = Node::new("");
    for file in ["data/gpulore.journal", STORE] {
        fs::read(node.path(file)).into_iter().for_each(|bytes| drop(copy.write(file, bytes)));
    }
    copy
}

#[test]
fn a_kill_loses_nothing_that_was_flushed() {
    let mut node = Node::new("");
    for percent in 51..55 {
        node.drive(&format!("gpu0.util={percent}"));
        node.serve(&["--flush-interval", "200ms"]);
        eventually_eq(|| utilization(&node.ask("stats"))["max"].clone(), json!(percent));
        let seen = newest(&node.ask("status"));
        eventually("a flush", || {
            let status: Value = serde_json::from_str(&copy_of(&node).run(&["status", "--json"]).stdout).ok()?;
            (status["newest_sample_at"].is_string() && newest(&status) >= seen).then_some(())
        });
        node.crash();
        assert!(newest(&node.cli(&["status"])) >= seen);
        let found = node.cli(&["stats", "--window", "all"]);
        assert_eq!([&utilization(&found)["min"], &utilization(&found)["max"]], [&json!(51), &json!(percent)]);
    }
    assert_eq!(node.cli(&["check"])["damaged"], json!([]));
}

#[test]
fn a_stop_loses_nothing_and_leaves_one_file() {
    let mut node = Node::new("gpu0.util=64");
    node.serve(&["--flush-interval", "1h"]);
    node.await_ticks(3);
    let seen = newest(&node.ask("status"));
    node.stop();
    assert!(!node.path("data/gpulore.journal").exists() && newest(&node.cli(&["status"])) >= seen);
}

#[test]
fn on_a_full_disk_answers_go_on_and_recording_resumes_by_itself() {
    let mut node = Node::new("gpu0.util=10");
    import_log(&node);
    node.serve(&["--flush-interval", "100ms"]);
    let server = Pid::from_child(&node.server.as_ref().unwrap().0);
    let roomy = getrlimit(Resource::Fsize);
    prlimit(Some(server), Resource::Fsize, Rlimit { current: Some(0), ..roomy }).unwrap();

    let why = eventually("/readyz to fail", || Some(node.get("/readyz")).filter(|reply| reply.0 == 503)).1;
    assert!(why.contains("the disk is full"), "{why}");
    node.drive("gpu0.util=88");
    eventually_eq(|| node.ask("gpus")["devices"][0]["gpu_utilization_percent"].clone(), json!(88));
    assert_eq!(utilization(&node.ask("stats?host=lab&window=all"))["samples"], 10_800);
    node.await_ticks(2);
    node.drive("gpu0.util=20");
    eventually_eq(|| node.ask("gpus")["devices"][0]["gpu_utilization_percent"].clone(), json!(20));

    prlimit(Some(server), Resource::Fsize, roomy).unwrap();
    eventually_eq(|| node.get("/readyz").0, 200);
    node.crash();
    assert_eq!(utilization(&node.cli(&["stats"]))["max"], 88);
    assert_eq!(node.cli(&["check"])["damaged"], json!([]));
}

#[test]
fn a_backup_made_while_collecting_restores_as_a_sound_store() {
    let node = Node::serving("gpu0.util=64");
    import_log(&node);
    node.await_ticks(3);
    let (seen, restored) = (newest(&node.ask("status")), Node::new(""));
    fs::create_dir(restored.path("data")).unwrap();
    let outcome = node.run(&["backup", restored.path(STORE).to_str().unwrap()]);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");

    assert!(newest(&restored.cli(&["status"])) >= seen);
    assert_eq!(utilization(&restored.cli(&["stats"]))["max"], 64);
    let imported = ["stats", "--host", "lab", "--window", "all"];
    assert_eq!(restored.cli(&imported)["gpus"], node.cli(&imported)["gpus"]);
    for checked in [&node, &restored] {
        assert_eq!(checked.cli(&["check"])["damaged"], json!([]));
    }
}

#[test]
fn check_names_a_flipped_byte_and_no_answer_is_wrong() {
    let node = Node::new("");
    import_log(&node);
    let question = ["stats", "--start", "2026-03-01T00:10:00Z", "--window", "2h", "--json"];
    let (sound, expected) = (fs::read(node.path(STORE)).unwrap(), node.run(&question).stdout);
    let (mut named, mut noted) = (0, 0);
    for at in (0..sound.len()).step_by(1999).filter(|&at| sound[at] != 0) {
        let mut bytes = sound.clone();
        bytes[at] ^= 0x10;
        node.write(STORE, bytes);
        let (check, answer) = (node.run(&["check"]), node.run(&question));
        assert!(!check.stderr.contains("panicked") && !answer.stderr.contains("panicked"), "byte {at}");
        named += usize::from(check.stdout.contains("power_draw_watts samples of GPU 0 on lab for the hour from"));
        if answer.stdout != expected {
            assert!(answer.code == Some(1) || answer.stdout.contains("is damaged on disk"), "byte {at}: {answer:?}");
            assert_eq!(check.code, Some(1), "byte {at}");
            noted += 1;
        }
    }
    assert!(named > 0 && noted > 0, "{named} named, {noted} noted");
}

#[test]
fn a_file_that_is_no_store_is_left_alone_by_every_command_and_set_aside_by_serve() {
    let mut node = Node::new("");
    let content: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 16).collect();
    node.write(STORE, &content);
    for command in [&["peak"][..], &["check"], &["backup", "copy"]] {
        let outcome = node.run(command);
        assert!(
            outcome.code == Some(1) && outcome.stderr.contains("gpulore.redb is not a gpulore store"),
            "{outcome:?}"
        );
    }
    assert!(node.run(&["repair"]).stderr.contains("nothing of a store was found"));
    assert!(fs::read(node.path(STORE)).unwrap() == content && !node.path("copy").exists());

    node.serve(&[]);
    assert!(fs::read(node.path("data/gpulore.redb.damaged")).unwrap() == content);
    assert!(node.source("store")["detail"].as_str().unwrap().contains("gpulore.redb.damaged"));
    node.stop();
    assert_eq!(gap_reasons(&node), json!(["damage"]));
}

#[test]
fn a_saved_retention_expires_samples_in_the_background_and_summaries_still_answer() {
    let mut node = Node::new("");
    import_log(&node);
    node.serve(&["--retention", "1s"]);
    let cut = "stats?host=lab&start=2026-03-01T00:10:00Z&end=2026-03-01T01:10:00Z";
    eventually_eq(|| node.ask(cut)["resolution_seconds"].clone(), json!(3600));
    let answer = node.ask(cut);
    assert_eq!([&answer["start"], &answer["end"]], [&json!("2026-03-01T00:00:00Z"), &json!("2026-03-01T02:00:00Z")]);
    assert_eq!([&utilization(&answer)["samples"], &utilization(&answer)["mean"]], [&json!(7200), &json!(44.5)]);
    node.stop();
    assert!(node.cli(&["status"])["sources"].to_string().contains("keeps samples for 1s"));
}

fn gap_reasons(node: &Node) -> Value {
    column(&node.cli(&["events", "--kinds", "gap", "--min-severity", "warning"])["events"], "reason")
}

fn imported_rows(node: &Node) -> usize {
    node.run(&["export", "--host", "lab", "--window", "all"]).stdout.lines().count().saturating_sub(1)
}

/// Zeroes a page that holds samples of the imported log, and returns the file as it then is.
fn zero_some_samples(node: &Node) -> Vec<u8> {
    let mut bytes = fs::read(node.path(STORE)).unwrap();
    // A leaf with one slab of raw samples, and not the first of those.
    let is_slab = |page: &&mut [u8]| page[..8] == [1, 0, 1, 0, 21, 0, 0, 0] && page[12] == 0 && page[20] == 2;
    bytes.chunks_mut(4096).find(is_slab).unwrap().fill(0);
    fs::write(node.path(STORE), &bytes).unwrap();
    bytes
}

#[test]
fn backup_and_repair_save_what_is_readable_and_name_the_host_and_hours_that_are_not() {
    let node = Node::new("");
    import_log(&node);
    assert_eq!(node.cli(&["repair"]), json!({"kept_as": null, "lost": []}));
    let damaged = zero_some_samples(&node);
    let backup = node.run(&["backup", "copy"]);
    assert!(backup.code == Some(0) && backup.stderr.contains("of GPU 0 on lab from 2026-03-01T0"), "{backup:?}");

    let report = node.cli(&["repair"]);
    assert!(fs::read(report["kept_as"].as_str().unwrap()).unwrap() == damaged);
    assert!(report["lost"][0]["host"] == "lab" && report["lost"][0]["start"].is_string(), "{report}");
    assert_eq!((node.run(&["check"]).code, imported_rows(&node)), (Some(0), 10_800));
    assert!(node.run(&["export", "--host", "lab", "--window", "all"]).stderr.contains("was lost to damage"));
}

#[test]
fn a_running_recorder_repairs_its_store_and_goes_on() {
    let node = Node::serving("");
    import_log(&node);
    zero_some_samples(&node);
    assert!(node.cli(&["repair"])["kept_as"].is_string());
    node.await_ticks(3);
    assert_eq!((node.run(&["check"]).code, imported_rows(&node), node.get("/readyz").0), (Some(0), 10_800, 200));
}

#[test]
fn a_question_changes_nothing_and_works_in_a_directory_that_cannot_be_written() {
    let mut node = Node::new("");
    import_log(&node);
    node.serve(&["--flush-interval", "100ms"]);
    eventually("a journal", || node.path("data/gpulore.journal").exists().then_some(()));
    node.crash();
    let files = || [STORE, "data/gpulore.journal"].map(|name| fs::read(node.path(name)).unwrap());
    let before = files();
    assert!(node.run(&["peak", "--retention", "1s"]).stderr.contains("retention and size stay as they are"));

    let allow = |path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    // Root may write anywhere, so it asks as nobody, with a copy of the binary that nobody can reach.
    let usual = node.command(&[]);
    fs::hard_link(usual.get_program(), node.path("gpulore"))
        .or_else(|_| fs::copy(usual.get_program(), node.path("gpulore")).map(drop))
        .unwrap();
    fs::read_dir(node.path("data")).unwrap().for_each(|file| allow(file.unwrap().path(), 0o444));
    allow(node.path("data"), 0o555);
    allow(node.path(""), 0o755);
    for arguments in [&["peak"][..], &["check"], &["backup", "-"], &["export", "--host", "lab", "--window", "all"]] {
        let mut command = std::process::Command::new(node.path("gpulore"));
        command.args(arguments).env_clear().env("GPULORE_DATA_DIR", node.path("data"));
        if rustix::process::geteuid().is_root() {
            command.uid(65_534).gid(65_534);
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
    allow(node.path("data"), 0o755);
    assert!(files() == before);
}

#[test]
fn a_deleted_directory_is_taken_anew_with_the_open_hour() {
    let mut node = Node::new("gpu0.util=61");
    node.serve(&["--retention", "365d"]);
    node.stop();
    node.serve(&[]);
    node.await_ticks(2);
    node.drive("gpu0.util=5");
    fs::remove_dir_all(node.path("data")).unwrap();
    // At first there is a store that cannot be opened.
    fs::create_dir_all(node.path(STORE)).unwrap();
    eventually("an attempt", || node.log().contains("cannot read or write").then_some(()));
    fs::remove_dir(node.path(STORE)).unwrap();
    eventually("a new store", || node.run(&["status", "--json"]).stdout.contains("Recording goes on").then_some(()));
    node.stop();
    assert!(node.cli(&["status"])["sources"].to_string().contains("keeps samples for 365d"));
    assert_eq!(
        (&utilization(&node.cli(&["stats"]))["max"], gap_reasons(&node)),
        (&json!(61), json!(["store_replaced"]))
    );
}

#[test]
fn a_recorder_whose_directory_is_replaced_leaves_the_next_owners_files_alone() {
    let mut node = Node::new("");
    node.serve(&["--flush-interval", "100ms"]);
    let mut first = node.server.take().unwrap();
    first.signal(Signal::STOP);
    fs::rename(node.path("data"), node.path("moved")).unwrap();
    let first_port = node.port;
    node.serve(&["--flush-interval", "100ms"]);
    first.signal(Signal::CONT);
    let second_port = std::mem::replace(&mut node.port, first_port);
    eventually("/readyz to say why", || node.get("/readyz").1.contains("deleted, moved or replaced").then_some(()));
    node.port = second_port;
    eventually("a journal", || node.path("data/gpulore.journal").exists().then_some(()));
    first.signal(Signal::TERM);
    assert!(
        first.exit().success() && node.path("data/gpulore.journal").exists() && node.path("data/gpulore.sock").exists()
    );
}

#[test]
fn an_interrupted_backup_leaves_nothing_behind() {
    let node = Node::new("");
    import_log(&node);
    fs::create_dir(node.path("backups")).unwrap();
    // It waits for the store with its file already open.
    let lock = fs::File::open(node.path("data/owner.lock")).unwrap();
    lock.lock().unwrap();
    let mut backup = Running(node.command(&["backup", "backups/copy"]).spawn().unwrap());
    eventually("its file", || {
        let files = fs::read_dir(format!("/proc/{}/fd", backup.0.id())).ok()?;
        files
            .filter_map(|file| fs::read_link(file.ok()?.path()).ok())
            .find(|path| path.starts_with(node.path("backups")))
    });
    backup.signal(Signal::INT);
    assert!(!backup.exit().success() && fs::read_dir(node.path("backups")).unwrap().next().is_none());
}
