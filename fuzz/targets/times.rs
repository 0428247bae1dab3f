//! The spellings of a time, one to a line, as a CSV's cells and as the lines above its rounds.
#![no_main]

libfuzzer_sys::fuzz_target!(|times: &str| {
    let in_cells: String = times.lines().map(|time| format!("{time}\t0\t5\n")).collect();
    gpulore_fuzz::import(format!("timestamp\tindex\tutilization.gpu\n{in_cells}").as_bytes());
    let above_rounds: String = times.lines().map(|time| format!("{time}\n0, 5\n")).collect();
    gpulore_fuzz::import(format!("index, utilization.gpu\n{above_rounds}").as_bytes());
});
