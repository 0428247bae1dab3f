//! Which process is whose child, for the whole machine.
//!
//! The kernel's own lists of children are an option that some kernels lack. So `/proc` is listed, and a process's
//! parent is read only when that process is new or its parent has gone.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::path::Path;

use crate::proc_files::{self, Identity};

#[derive(Clone, Copy)]
struct Entry {
    /// Of its folder. A process that takes over a PID has another.
    inode: u64,
    start_ticks: u64,
    parent: u32,
}

#[derive(Default)]
pub(super) struct Family {
    processes: HashMap<u32, Entry>,
    /// Parent and child, in order.
    links: Vec<(u32, Identity)>,
}

impl Family {
    pub(super) fn len(&self) -> usize {
        self.processes.len()
    }

    pub(super) fn refresh(&mut self, proc_root: &Path) -> io::Result<()> {
        let folders = std::fs::read_dir(proc_root)?.flatten();
        let inodes: HashMap<u32, u64> =
            folders.filter_map(|folder| Some((folder.file_name().to_str()?.parse().ok()?, folder.ino()))).collect();
        self.processes.retain(|pid, known| {
            inodes.get(pid) == Some(&known.inode) && (known.parent == 0 || inodes.contains_key(&known.parent))
        });
        for (pid, inode) in inodes {
            if !self.processes.contains_key(&pid)
                && let Some(stat) = proc_files::stat(proc_root, pid)
            {
                self.processes
                    .insert(pid, Entry { inode, start_ticks: stat.starttime, parent: stat.ppid.unsigned_abs() });
            }
        }
        let link = |(&pid, entry): (&u32, &Entry)| (entry.parent, Identity { pid, start_ticks: entry.start_ticks });
        self.links = self.processes.iter().map(link).collect();
        self.links.sort_unstable_by_key(|&(parent, _)| parent);
        Ok(())
    }

    /// Those of `roots` that live, and all their descendants.
    pub(super) fn below(&self, roots: impl Iterator<Item = Identity>) -> HashSet<Identity> {
        let lives =
            |root: &Identity| self.processes.get(&root.pid).is_some_and(|it| it.start_ticks == root.start_ticks);
        let mut waiting: Vec<Identity> = roots.filter(lives).collect();
        let mut found = HashSet::new();
        while let Some(process) = waiting.pop() {
            if found.insert(process) {
                let from = &self.links[self.links.partition_point(|&(parent, _)| parent < process.pid)..];
                let children = from.iter().take_while(|&&(parent, _)| parent == process.pid).map(|&(_, child)| child);
                // An older one is the child of an earlier process with this PID.
                waiting.extend(children.filter(|child| child.start_ticks >= process.start_ticks));
            }
        }
        found
    }
}
