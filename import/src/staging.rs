//! What the files of one import have given so far. Each file adds to it, and nothing leaves before the last is read.

use crate::columns::Layout;
use crate::gpus::Gpus;
use crate::report::LogReport;
use crate::spool::Spool;

pub struct Staging {
    /// From `--columns`.
    pub named_columns: Option<Layout>,
    /// From `--gpu-count`.
    pub gpu_count: Option<usize>,
    pub file_names: Vec<String>,
    pub gpus: Gpus,
    pub spool: Spool,
    pub report: LogReport,
}
