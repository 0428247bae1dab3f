//! nvidia-smi dmon.
#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};

fuzz_target!(|bytes: &[u8]| -> Corpus { gpulore_fuzz::import_as("dmon", bytes) });
