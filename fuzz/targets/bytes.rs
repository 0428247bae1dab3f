//! Compression, encodings and line ends, and the telling of one shape from another.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(gpulore_fuzz::import(bytes)));
