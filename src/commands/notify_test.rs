//! `gpulore notify-test`: a labelled test to all targets at once, and a line on each.

use gpulore_model::{Clock, SystemClock};
use gpulore_notify::{TargetFile, send_test};

use super::common::print;
use crate::notifications::{NotifySettings, bad_file};

/// Gives the exit status. A bad line is its error, once the good ones have been tested.
pub fn run(notify: &NotifySettings, host_name: String) -> anyhow::Result<i32> {
    let settings = &notify.for_host(host_name).ok_or_else(|| bad_file("give the file of targets to test"))?;
    let file = TargetFile::read(&settings.file).map_err(bad_file)?;
    let mut has_failed = false;
    std::thread::scope(|scope| {
        let start = |target| scope.spawn(move || send_test(target, settings, SystemClock.now()));
        let tests: Vec<_> = file.targets.iter().map(start).collect();
        file.targets.iter().zip(tests).try_for_each(|(target, test)| {
            let outcome = test.join().unwrap_or_else(|_| Err("the test did not finish".into()));
            has_failed |= outcome.is_err();
            print(&outcome.map_or_else(|why| format!("{target}: FAILED, {why}\n"), |()| format!("{target}: sent\n")))
        })
    })?;
    file.problem.map_or(Ok(has_failed.into()), |problem| Err(bad_file(problem).into()))
}
