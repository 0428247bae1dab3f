//! The shell in which one page's commands run: a folder of its own, and a wall clock that stands still.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use super::{files_in, root};
use crate::machine::time;
use crate::rig::{DRIVER, Node, Running, eventually, free_port};

/// How the line begins that follows the output of a command which failed.
pub const FAILED: &str = "[exit status";
const NOW: &str = "2026-10-15T09:30:00Z";
/// The pages show the default address, and the test uses a free port in its place.
const SHOWN_ADDRESS: &str = "127.0.0.1:4780";
const DATA_DIR: &str = ".local/share/gpulore/MACHINE-ID";

/// The address of a server that takes whatever is sent to it.
static RECEIVER: LazyLock<String> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(accept_request(&stream))));
    url
});

fn accept_request(mut stream: &TcpStream) -> std::io::Result<()> {
    let mut request = BufReader::new(stream);
    let head = request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length =
        head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse::<u64>().ok()).sum();
    request.take(length).read_to_end(&mut Vec::new())?;
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok")
}

/// The demo's store at [`NOW`], which is made once for all pages.
pub fn demo_store() -> Vec<u8> {
    let mut shell = Shell::new(&[]);
    shell.set_up("gpulore status --demo");
    fs::read(shell.node.path(&format!("{DATA_DIR}/demo/gpulore.redb"))).unwrap()
}

/// A command, which is killed with its children when this is dropped.
struct Job {
    process: Running,
    log: PathBuf,
}

impl Job {
    fn printed(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if matches!(self.process.0.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&self.process.0), Signal::KILL);
        }
    }
}

pub struct Shell {
    background: Vec<Job>,
    address: String,
    node: Node,
}

impl Shell {
    /// `demo_store` may be empty.
    pub fn new(demo_store: &[u8]) -> Self {
        let examples = root().join("docs/guide/examples");
        let address = format!("127.0.0.1:{}", free_port());
        let mut node = Node::new("");
        for example in files_in(&examples) {
            fs::copy(&example, node.path(example.file_name().unwrap().to_str().unwrap())).unwrap();
        }
        if !demo_store.is_empty() {
            node.write(&format!("{DATA_DIR}/demo/gpulore.redb"), demo_store);
        }
        node.use_shim();
        let shim = node.env.remove("LD_PRELOAD").unwrap();
        node.env.remove("LD_LIBRARY_PATH");
        node.env.remove("GPULORE_INTERVAL");
        let inherited = std::env::var("PATH").unwrap();
        node.set_env(
            "PATH",
            format!("{}/tests/binary/manual/bin:{}:{inherited}", root().display(), examples.display()),
        );
        node.set_env("BINARY", env!("CARGO_BIN_EXE_gpulore"));
        node.set_env("SHIM", shim);
        node.set_env("SHIM_NOW", time(&json!(NOW)).0.to_string());
        node.set_env("GPULORE_DATA_DIR", node.path(DATA_DIR));
        node.set_env("GPULORE_HOST_NAME", "node7");
        node.set_env("GPULORE_LISTEN", &address);
        node.set_env("STANDIN", &*DRIVER);
        node.set_env("RECEIVER", &*RECEIVER);
        node.set_env("PORT", free_port().to_string());
        // Each command has a shell of its own, and this file hands the variables from one to the next.
        let variables = Command::new("sh").args(["-c", "export -p"]).env_clear().envs(&node.env).output().unwrap();
        node.write(".variables", variables.stdout);
        Self { background: Vec::new(), address, node }
    }

    fn start(&self, command: &str) -> Job {
        let log = self.node.path(&format!(".output-{}", self.background.len()));
        let output = File::create(&log).unwrap();
        let script = format!(". ./.variables\n{}", command.replace(SHOWN_ADDRESS, &self.address));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script]).env_clear().current_dir(self.node.path("")).process_group(0);
        shell.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        Job { process: Running(shell.spawn().unwrap()), log }
    }

    /// The exit status, and what was printed.
    fn finish(&self, command: &str) -> (i32, String) {
        let mut job = self.start(&format!("trap 'export -p >~/.variables' EXIT\n{command}"));
        let status = eventually(&format!("`{command}` to end"), || job.process.0.try_wait().unwrap());
        (status.code().unwrap(), job.printed())
    }

    /// Runs a command that the page does not show.
    pub fn set_up(&mut self, command: &str) {
        if let Some(command) = command.strip_suffix(" &") {
            self.background.push(self.start(command));
            return;
        }
        let (status, printed) = self.finish(command);
        assert_eq!(status, 0, "{command}\n{printed}");
    }

    /// Runs a command, and gives what a page shows below it.
    pub fn show(&mut self, command: &str) -> String {
        let (status, printed) = match command.strip_suffix(" &") {
            Some(server) => (0, self.serve(server)),
            None => self.finish(command),
        };
        let home = self.node.path("");
        let printed = printed.replace(home.to_str().unwrap(), "~/").replace(&self.address, SHOWN_ADDRESS);
        let lines: String = printed.lines().map(|line| format!("{}\n", line.trim_end())).collect();
        if status == 0 { lines } else { format!("{lines}{FAILED} {status}]\n") }
    }

    /// Leaves a server running, and gives what it printed until it listened.
    fn serve(&mut self, command: &str) -> String {
        let mut job = self.start(command);
        let printed = eventually(&format!("`{command}` to listen"), || {
            assert_eq!(job.process.0.try_wait().unwrap(), None, "{command}\n{}", job.printed());
            let printed = job.printed();
            let last_line = printed.find("serving on")?;
            Some(printed[..=last_line + printed[last_line..].find('\n')?].to_owned())
        });
        self.background.push(job);
        printed
    }
}
