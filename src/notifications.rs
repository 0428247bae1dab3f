//! The flags for notifications, their start beside a recorder, and `gpulore notify-test`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use gpulore_model::{Clock, Memos, Severity, SystemClock};
use gpulore_notify::{Notifier, Sources, TargetFile, Url, parse_public_url, send_test};
use gpulore_query::{Engine, Error};
use gpulore_store::Store;

#[derive(Clone, Default, Args)]
#[command(next_help_heading = "Notifications")]
pub struct NotifySettings {
    /// Tell the targets in this file of findings. Each line is alertmanager, slack, ntfy or webhook, and a URL
    #[arg(long, value_name = "FILE")]
    notify_file: Option<PathBuf>,
    /// The least severe findings to tell of [default: warning]
    #[arg(long, value_name = "SEVERITY", ignore_case = true, value_parser = severity())]
    notify_severity: Option<Severity>,
    /// The page's address as people reach it, for the link in each message [default: no link]
    #[arg(long, value_name = "URL", value_parser = parse_public_url)]
    public_url: Option<Url>,
}

fn severity() -> impl TypedValueParser<Value = Severity> {
    PossibleValuesParser::new(["info", "warning", "critical"]).try_map(|word| serde_json::from_value(word.to_lowercase().into()))
}

impl NotifySettings {
    /// Refuses what would leave someone waiting for messages that cannot come.
    pub fn check(&self, is_a_fleet: bool) -> Result<(), Error> {
        let Some(file) = &self.notify_file else { return Ok(()) };
        if is_a_fleet {
            return Err(bad_file("each node tells of its own findings, so give it there and not with --fleet-url"));
        }
        TargetFile::read(file).map_err(bad_file)?.problem.map_or(Ok(()), |problem| Err(bad_file(problem)))
    }

    pub fn start(&self, host_name: String, engine: &Engine, store: Arc<Store>) -> std::io::Result<Option<Arc<Notifier>>> {
        let Some(mut settings) = self.for_host(host_name) else { return Ok(None) };
        settings.simulated = engine.simulated;
        settings.hides_processes = engine.policy.access.hide_processes;
        let memos = Arc::new(DurableMemos(store));
        Notifier::start(&settings, Sources { history: engine.visible_history(), memos, clock: engine.clock.clone() }).map(Some)
    }

    /// Tests all targets at once. Gives a line for each, and whether all took the test. Bad lines are its error, once
    /// `show` has been given the good ones' results.
    pub fn test(&self, host_name: String, show: impl Fn(&str) -> anyhow::Result<()>) -> anyhow::Result<bool> {
        let settings = self.for_host(host_name).ok_or_else(|| bad_file("give the file of targets to test"))?;
        let file = TargetFile::read(&settings.file).map_err(bad_file)?;
        let settings = &settings;
        let mut all_took_it = true;
        std::thread::scope(|scope| {
            let start = |target| scope.spawn(move || send_test(target, settings, SystemClock.now()));
            let tests: Vec<_> = file.targets.iter().map(start).collect();
            file.targets.iter().zip(tests).try_for_each(|(target, test)| {
                let outcome = test.join().unwrap_or_else(|_| Err("the test did not finish".into()));
                all_took_it &= outcome.is_ok();
                show(&outcome.map_or_else(|why| format!("{target}: FAILED, {why}\n"), |()| format!("{target}: sent\n")))
            })
        })?;
        file.problem.map_or(Ok(all_took_it), |problem| Err(bad_file(problem).into()))
    }

    fn for_host(&self, host_name: String) -> Option<gpulore_notify::Settings> {
        let mut settings = gpulore_notify::Settings::new(self.notify_file.clone()?, host_name);
        settings.least_severity = self.notify_severity.unwrap_or(settings.least_severity);
        settings.public_url = self.public_url.clone();
        Some(settings)
    }
}

fn bad_file(why: impl std::fmt::Display) -> Error {
    Error::bad_argument(format!("--notify-file: {why}"))
}

/// On the disk at once, so that a crash just after a message does not repeat it.
struct DurableMemos(Arc<Store>);

impl Memos for DurableMemos {
    fn memo(&self, key: &str) -> Option<String> {
        self.0.memo(key)
    }

    fn set_memo(&self, key: &str, value: String) {
        self.0.set_memo(key, value);
        // A store that cannot write says so in its own status, and tries again by itself.
        _ = self.0.flush();
    }
}
