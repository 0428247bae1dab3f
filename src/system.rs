//! The settings of the whole process that only the C library can change.
#![allow(unsafe_code)]

pub mod process;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

/// glibc gives each thread a heap of its own, up to eight for each core, and each keeps what its largest question took.
/// With two, and with large buffers kept out of them, memory follows what runs at once.
pub fn bound_heaps() {
    // The calls only set numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    };
}

/// Gives the real standard output, and sends to standard error whatever else is printed from now on.
/// A driver library that prints a banner then cannot break a protocol.
pub fn take_stdout() -> io::Result<File> {
    let real = io::stdout().as_fd().try_clone_to_owned()?;
    // Both descriptors stay open, so nothing that uses them is left dangling.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(real.into())
}
