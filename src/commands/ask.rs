//! `gpulore <question>`.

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

/// Gives the exit status.
pub fn run(settings: &Settings, asked: Asked) -> anyhow::Result<i32> {
    let Asked { question, arguments, format, exit_code } = asked;
    let call = Call::new(arguments, Transport::Cli);
    let ask = || -> anyhow::Result<Result<String, Error>> {
        Ok(match connect(settings, Role::OneCommand)? {
            Connection::Remote(remote) => Audit::new(settings, Role::OneCommand)?
                .question(question, &call, || gpulore_query::Answerer::ask(&remote, question, &call)),
            own => own.backend().ask(question, &call),
        })
    };
    let json = match ask()? {
        // The owner left in the middle of the call.
        Err(error) if error.kind == ErrorKind::Unreachable && settings.source.url.is_none() => ask()??,
        answer => answer?,
    };
    match format {
        Format::Text => print(&question.text(&json)?)?,
        Format::Json => print(&(as_inert_json(&json) + "\n"))?,
        Format::Csv => {
            print(&question.csv(&json)?)?;
            for note in serde_json::from_str::<Envelope<()>>(&json)?.notes {
                logging::write_line(&format!("note: {}", inert(&note)));
            }
        }
    }
    Ok(if exit_code { question.exit_status(&json)? } else { 0 })
}
