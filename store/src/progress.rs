//! How far a repair has come.

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// One word for what is being done. Each step counts from 0.
    pub step: &'static str,
    pub done: u64,
    pub total: u64,
}
