//! The flags for notifications, and their start beside a recorder.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use gpulore_model::{Memos, Severity};
use gpulore_notify::{Notifier, Sources, TargetFile, Url, parse_public_url};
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
    PossibleValuesParser::new(["info", "warning", "critical"])
        .try_map(|word| serde_json::from_value(word.to_lowercase().into()))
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

    pub fn start(
        &self,
        host_name: String,
        engine: &Engine,
        store: Arc<Store>,
    ) -> std::io::Result<Option<Arc<Notifier>>> {
        let Some(mut settings) = self.for_host(host_name) else { return Ok(None) };
        settings.simulated = engine.simulated;
        settings.hides_processes = engine.policy.access.hide_processes;
        let memos = Arc::new(DurableMemos(store));
        Notifier::start(&settings, Sources { history: engine.visible_history(), memos, clock: engine.clock.clone() })
            .map(Some)
    }

    /// `None` without `--notify-file`.
    pub fn for_host(&self, host_name: String) -> Option<gpulore_notify::Settings> {
        let mut settings = gpulore_notify::Settings::new(self.notify_file.clone()?, host_name);
        settings.least_severity = self.notify_severity.unwrap_or(settings.least_severity);
        settings.public_url = self.public_url.clone();
        Some(settings)
    }
}

pub fn bad_file(why: impl std::fmt::Display) -> Error {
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
