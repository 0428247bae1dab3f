//! Which of a CSV's columns says whose a row is. `gpu` may hold an index, a name or a utilization, and `index` or `id`
//! may only count the rows.

use gpulore_model::Metric;

use super::cells;
use super::layout::{Column, Layout};
use super::names::{self, EVERYDAY_RANK, Role, Word};
use super::survey::{Rows, Seen};

/// A machine's GPUs have indices up to this.
const HIGHEST_INDEX: f64 = 15.0;

/// Call it once the times are settled.
pub fn settle(layout: &mut Layout, rows: &Rows) {
    let is_open = |column: &Column| matches!(column.role, Role::Index | Role::AnyGpu) || column.is_unknown();
    let mut open: Vec<usize> = (0..layout.columns.len()).filter(|at| is_open(&layout.columns[*at])).collect();
    open.sort_by_key(|at| {
        let column = &layout.columns[*at];
        (!column.words.says_gpu(), !column.words.has(Word::Rank), !column.is_exact)
    });
    let roles: Vec<Role> = open.iter().map(|at| role(layout, *at, rows)).collect();
    open.iter().for_each(|at| layout.columns[*at].role = Role::Ignored);
    for (position, role) in open.into_iter().zip(roles) {
        // Each task of a Slurm job sees its own GPU as 0.
        let is_outdone = role == Role::Index && rows.has_an_index_of_two_gpus;
        if !layout.has(role) && !is_outdone {
            layout.columns[position].role = role;
        }
    }
}

fn role(layout: &Layout, position: usize, rows: &Rows) -> Role {
    let column = &layout.columns[position];
    let seen = &rows.columns[position];
    let is_bare = !column.words.has(Word::Id) && !column.words.has(Word::Rank) && !column.is_exact;
    let is_whole = cells::whole_number(&seen.first).is_ok() && !seen.has_fraction;
    let has_utilization = layout.columns.iter().any(|other| other.role.metric() == Some(Metric::GpuUtilization));
    let has_host_readings =
        layout.columns.iter().any(|other| other.words.has(Word::Host) && other.role == Role::Ignored);
    let may_be_high = !is_bare && column.words.says_gpu() || column.words.has(Word::Rank);
    match (column.role, names::role_of_id(&seen.first)) {
        (Role::AnyGpu | Role::Ignored, Some(role)) => role,
        (Role::Ignored, _) => Role::Ignored,
        _ if !column.words.says_gpu() && !column.is_named && counts_rows(layout, seen, rows) => Role::Ignored,
        (Role::Index, _) => Role::Index,
        _ if is_bare
            && !has_utilization
            && seen.mostly(seen.numbers)
            && (has_host_readings || !is_whole || seen.highest > HIGHEST_INDEX) =>
        {
            Role::Metric { metric: Metric::GpuUtilization, rank: EVERYDAY_RANK }
        }
        _ if is_whole && (seen.highest <= HIGHEST_INDEX || may_be_high) => Role::Index,
        _ if seen.numbers == 0 && column.words.says_gpu() => Role::GpuName,
        _ => Role::Ignored,
    }
}

/// Whether it is the number of the row or of the round, which may begin again with each run.
fn counts_rows(layout: &Layout, seen: &Seen, rows: &Rows) -> bool {
    let time =
        layout.columns.iter().position(|column| matches!(column.role, Role::Stamp | Role::TimeOfDay | Role::Elapsed));
    let has_rounds = time.map_or(rows.count as f64 > HIGHEST_INDEX + 1.0, |at| rows.columns[at].spans_seconds);
    let never_comes_round =
        seen.falls == 0 && seen.rises > 1 && (seen.repeats == 0 || seen.rises as f64 > HIGHEST_INDEX);
    has_rounds && (never_comes_round || seen.highest > 4.0 * HIGHEST_INDEX + 3.0)
}
