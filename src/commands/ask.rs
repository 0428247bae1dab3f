//! `gpulore <question>`.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use gpulore_model::text::inert;
use gpulore_query::answer::Envelope;
use gpulore_query::{Call, Error, ErrorKind, Transport};

use super::common::{connect, print};
use crate::audit::{Audit, as_inert_json};
use crate::cli::{Asked, Format};
use crate::logging;
use crate::owner::Connection;
use crate::recorder::Role;
use crate::settings::Settings;
use crate::terminal;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// Gives the exit status.
pub fn run(settings: &Settings, asked: Asked) -> anyhow::Result<i32> {
    let Asked { question, arguments, format, exit_code, wait_ms } = asked;
    let call = Call::new(arguments, Transport::Cli);
    let ask = || -> anyhow::Result<Result<String, Error>> {
        // Without a recorder, a GPU is offered only after the look that `health` takes, if the store allows that.
        let checking =
            (question.has_ids() && !settings.source.demo).then(|| Connection::open_as(settings, Role::HealthCheck));
        Ok(match checking.and_then(Result::ok).map_or_else(|| connect(settings, Role::OneCommand), Ok)? {
            Connection::Remote(remote) => Audit::new(settings, Role::OneCommand)?
                .question(question, &call, || gpulore_query::Answerer::ask(&remote, question, &call)),
            own => own.backend().ask(question, &call),
        })
    };
    let answer = || -> anyhow::Result<String> {
        Ok(match ask()? {
            // The owner left in the middle of the call.
            Err(error) if error.kind == ErrorKind::Unreachable && settings.source.url.is_none() => ask()??,
            answer => answer?,
        })
    };
    let began = Instant::now();
    let mut json = answer()?;
    while let Some(wait) = wait_ms.map(|ms| Duration::from_millis(ms as u64))
        && began.elapsed() < wait
        && question.ids(&json)?.is_none()
    {
        std::thread::sleep(ASK_AGAIN_AFTER.min(wait.saturating_sub(began.elapsed())));
        json = answer()?;
    }
    match format {
        Format::Text => print(&question.text_in(&json, terminal::layout(std::io::stdout()))?)?,
        Format::Json => print(&(as_inert_json(&json) + "\n"))?,
        Format::Ids => {
            let ids = question.ids(&json)?.context("too few GPUs are free; `gpulore free` without --ids says why")?;
            print(&(inert(&ids.join(",")) + "\n"))?;
        }
        Format::Csv => {
            print(&question.csv(&json)?)?;
            for note in serde_json::from_str::<Envelope<()>>(&json)?.notes {
                logging::write_line(&format!("note: {}", inert(&note)));
            }
        }
    }
    ensure!(wait_ms.is_none() || question.ids(&json)?.is_some(), "too few GPUs became free in that time");
    Ok(if exit_code { question.exit_status(&json)? } else { 0 })
}
