//! How many planted faults does `diagnose` find, and how often does it warn of a healthy machine?
//!
//!     cargo bench -p gpulore-query --bench diagnosis [-- FIRST_SEED [SCENARIOS]]
//!
//! Every scenario is synthetic. Seeds below 100,000 are for setting thresholds; the default ones are for reporting.

#[path = "../../query/tests/answers/node.rs"]
mod node;
mod scenario;
mod trial;
mod workload;

use std::collections::BTreeMap;
use std::process::ExitCode;

const REPORTING_SEEDS: (u64, u64) = (100_000, 1000);
const LEAST_FOUND: f64 = 0.98;

/// For each kind of scenario, how many there were and how many went wrong.
type Table = BTreeMap<String, (u32, u32)>;

fn main() -> ExitCode {
    let numbers: Vec<u64> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    let first = numbers.first().copied().unwrap_or(REPORTING_SEEDS.0);
    let seeds = first..first + numbers.get(1).copied().unwrap_or(REPORTING_SEEDS.1);
    let (mut sick, mut healthy, mut misplaced) = (Table::new(), Table::new(), 0);
    for seed in seeds.clone() {
        let trial = trial::run(seed);
        let (count, wrong) = if trial.is_sick { &mut sick } else { &mut healthy }.entry(trial.what).or_default();
        *count += 1;
        *wrong += u32::from(trial.mistake.is_some());
        misplaced += u32::from(trial.is_misplaced);
        if let Some(mistake) = trial.mistake {
            eprintln!("{mistake}");
        }
    }

    println!("Synthetic scenarios, seeds {seeds:?}");
    let found = 1.0 - print("Planted fault", "Missed", &sick);
    let false_alarms = print("Healthy workload", "Warned of", &healthy);
    println!("\nFound: {:.1}% (target: at least {}%)", 100.0 * found, 100.0 * LEAST_FOUND);
    println!("False alarms: {:.2}% (target: none)", 100.0 * false_alarms);
    println!("Sick scenarios with a warning on a GPU other than the sick one: {misplaced}");
    if found >= LEAST_FOUND && false_alarms == 0.0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the share that went wrong.
fn print(title: &str, wrong: &str, table: &Table) -> f64 {
    println!("\n| {title} | Scenarios | {wrong} |\n|---|---|---|");
    table.iter().for_each(|(name, (count, wrong))| println!("| {name} | {count} | {wrong} |"));
    let (count, wrong) = table.values().fold((0, 0), |sum, row| (sum.0 + row.0, sum.1 + row.1));
    println!("| all | {count} | {wrong} |");
    f64::from(wrong) / f64::from(count)
}
