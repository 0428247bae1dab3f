//! What earlier releases offered, over what has taken its place.

use gpulore_model::time::{DAY_MS, MINUTE_MS};
use gpulore_model::{Access, Finding, ReadError, Timestamp, Trouble, Window};

use crate::period::reaches;
use crate::{Engine, Recording};

impl Engine {
    /// What `diagnose` finds on this machine's GPUs in the day up to `until`.
    #[deprecated(note = "a recorder's `Evaluator` stores findings, and a reader gives them as episodes")]
    pub fn findings(&self, until: Timestamp) -> Result<Vec<Finding>, ReadError> {
        let machine = self.machine(&Access::default());
        let window = Window::new(until - DAY_MS, until);
        let is_present = self.recording != Recording::Off && reaches(window, self.clock.now(), MINUTE_MS);
        let (report, _) = machine.examine(is_present.then(|| machine.present()).as_ref(), window)?;
        Ok(Trouble::all_of(report.episodes).into_iter().filter_map(|trouble| Finding::of(trouble.latest)).collect())
    }
}
