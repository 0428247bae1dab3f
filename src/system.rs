//! The settings of the whole process that only the C library can change.
#![allow(unsafe_code)]

/// glibc gives each thread a heap of its own, up to eight for each core, and each keeps what its largest question took.
/// With two, memory follows what runs at once.
pub fn share_heaps_between_threads() {
    // The call only sets a number.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}
