//! The binary in a real pseudo-terminal, with an emulator at the other end.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::rig::{Running, eventually, eventually_eq};

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

pub struct Pty {
    pub process: Running,
    master: File,
    /// The emulator, and all that it was sent.
    seen: Arc<Mutex<(vt100::Parser, Vec<u8>)>>,
    reader: std::thread::JoinHandle<()>,
}

impl Pty {
    pub fn spawn(mut command: Command, columns: u16, rows: u16) -> Self {
        let master = File::from(openpt(FLAGS).unwrap());
        unlockpt(&master).unwrap();
        tcsetwinsize(&master, size(columns, rows)).unwrap();
        let end = || ioctl_tiocgptpeer(&master, FLAGS).unwrap();
        command.stdin(end()).stdout(end()).stderr(end()).env("TERM", "xterm-256color");
        // Two system calls, which are safe between fork and exec.
        #[allow(unsafe_code)]
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::setsid().and(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?)
            })
        };
        let process = Running(command.spawn().unwrap());
        let seen = Arc::new(Mutex::new((vt100::Parser::new(rows, columns, 0), Vec::new())));
        let mut output = master.try_clone().unwrap();
        let sink = seen.clone();
        let reader = std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                let (emulator, all) = &mut *sink.lock().unwrap();
                emulator.process(&bytes[..count]);
                all.extend(&bytes[..count]);
            }
        });
        Self { process, master, seen, reader }
    }

    pub fn send(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.seen.lock().unwrap().0.screen_mut().set_size(rows, columns);
        tcsetwinsize(&self.master, size(columns, rows)).unwrap();
    }

    /// The screen, once it has all of `texts`.
    #[track_caller]
    pub fn shows(&self, texts: &[&str]) -> String {
        let mut screen = String::new();
        let lacking = || {
            screen = self.seen.lock().unwrap().0.screen().contents();
            (!texts.iter().all(|text| screen.contains(text))).then(|| format!("{texts:?} in {screen}"))
        };
        eventually_eq(lacking, None);
        screen
    }

    /// All that was written, once the process has ended.
    pub fn output(&self) -> String {
        eventually("the output to end", || self.reader.is_finished().then_some(()));
        String::from_utf8_lossy(&self.seen.lock().unwrap().1).into_owned()
    }

    /// Whether a shell could be used again.
    pub fn is_restored(&self) -> bool {
        let seen = self.seen.lock().unwrap();
        let is_cooked = tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ECHO | LocalModes::ICANON);
        is_cooked && !seen.0.screen().alternate_screen() && !seen.0.screen().hide_cursor()
    }
}

fn size(columns: u16, rows: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}
