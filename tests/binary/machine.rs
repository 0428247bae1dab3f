//! What the collector's tests add to the rig: older drivers, a machine whose clocks move, and short questions.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gpulore_model::{Clock, SystemClock, Timestamp};
use serde_json::Value;

use crate::rig::{Node, column, compile};

/// A `delay_ms` that outlasts any test.
pub const FOREVER: u64 = 86_400_000;

static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shim/machine.so");
    compile("driver/shim", &library, &[]);
    library
});

pub fn time(value: &Value) -> Timestamp {
    serde_json::from_value(value.clone()).unwrap_or_else(|_| panic!("{value} is no time"))
}

/// Some fields of each object in a JSON array, as a list of lists.
pub fn table(rows: &Value, fields: &[&str]) -> Value {
    let row = |row: &Value| fields.iter().map(|field| row[field].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(row).collect()
}

#[track_caller]
pub fn assert_says(text: &Value, part: &str) {
    assert!(text.to_string().contains(part), "{part:?} is not in {text}");
}

impl Node {
    /// Replaces the driver by one without the symbols that match these patterns.
    pub fn use_driver_without(&mut self, symbols: &[&str]) {
        let map = self.write("old/map", format!("{{ local: {}; }};", symbols.join("; ")));
        compile("driver", &self.path("old/libnvidia-ml.so.1"), &[format!("-Wl,--version-script={map}")]);
        self.set_env("LD_LIBRARY_PATH", self.path("old"));
    }

    /// Preloads the shim into the commands that follow.
    pub fn use_shim(&mut self) {
        self.set_env("LD_PRELOAD", &*SHIM);
        self.set_env("SHIM_CLOCKS", self.write("clocks", [0; 16]));
    }

    /// The real `/proc` in place of the staged one.
    pub fn use_real_processes(&mut self) {
        self.use_shim();
        self.set_env("SHIM_HOST_PIDS", "1");
        self.set_env("GPULORE_PROC_ROOT", "/proc");
    }

    /// Sets how far the wall clock has stepped, and how long the machine has slept, in all.
    pub fn shift_clocks(&self, stepped_ms: i64, suspended_ms: i64) {
        let file = OpenOptions::new().write(true).open(self.path("clocks")).unwrap();
        file.write_all_at(&[stepped_ms.to_ne_bytes(), suspended_ms.to_ne_bytes()].concat(), 0).unwrap();
    }

    /// Has the driver write down its calls.
    pub fn use_trace(&mut self) {
        self.set_env("STANDIN_TRACE", self.path("trace"));
    }

    /// Each call so far, with its GPU or -1.
    pub fn calls(&self) -> Vec<(String, i32)> {
        let trace = fs::read_to_string(self.path("trace")).unwrap_or_default();
        let call = |line: &str| line.split_once(' ').and_then(|(symbol, gpu)| Some((symbol.into(), gpu.parse().ok()?)));
        trace.lines().filter_map(call).collect()
    }

    pub fn count_calls(&self, symbol: &str) -> usize {
        self.calls().iter().filter(|call| call.0 == symbol).count()
    }

    /// Adds a line to the kernel log, as of `age_ms` ago.
    pub fn log_line(&self, sequence: u32, age_ms: u64, text: &str) {
        let awake_us = (SystemClock.awake().as_micros() as u64).saturating_sub(age_ms * 1000);
        let line = format!("4,{sequence},{awake_us},-;{text}\n");
        OpenOptions::new().append(true).open(self.path("kmsg")).unwrap().write_all(line.as_bytes()).unwrap();
    }

    pub fn log_xid(&self, sequence: u32, age_ms: u64, board: u32, rest: &str) {
        self.log_line(sequence, age_ms, &format!("NVRM: Xid (PCI:0000:{:02x}:00): {rest}", 0xa0 + board));
    }

    /// One field of every GPU, or null while there is no answer.
    pub fn gpus(&self, field: &str) -> Value {
        match self.get("/api/v1/gpus") {
            (200, body) => column(&serde_json::from_str::<Value>(&body).unwrap()["devices"], field),
            _ => Value::Null,
        }
    }

    /// The events of some kinds in the last day, oldest first.
    pub fn events(&self, kinds: &str) -> Value {
        let mut events = self.ask(format!("events?kinds={kinds}&limit=200&window=1d"))["events"].take();
        events.as_array_mut().unwrap().reverse();
        events
    }

    pub fn gaps(&self, reason: &str) -> Vec<Value> {
        self.events("gap").as_array().unwrap().iter().filter(|gap| gap["reason"] == reason).cloned().collect()
    }

    pub fn source(&self, name: &str) -> Value {
        let status = self.ask("status");
        status["sources"].as_array().unwrap().iter().find(|source| source["name"] == name).unwrap().clone()
    }

    pub fn threads_named(&self, prefix: &str) -> usize {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.server.as_ref().unwrap().0.id())).unwrap();
        let names = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        names.filter(|name| name.starts_with(prefix)).count()
    }
}
