//! CSV: headings, cells, units and rounds.
#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};

fuzz_target!(|bytes: &[u8]| -> Corpus { gpulore_fuzz::import_as("csv", bytes) });
