//! The command line, and the wiring between the crates.

mod audit;
mod cli;
mod commands;
mod evaluation;
mod implied_command;
mod import_report;
mod import_stream;
mod import_summary;
mod logging;
mod notifications;
mod owner;
mod place;
mod recorder;
#[cfg(test)]
mod reference;
mod session;
mod settings;
mod system;
mod terminal;

use std::io::Write;

use gpulore_query::ErrorKind;

const FAILED: i32 = 1;
const WRONG_USAGE: i32 = 2;

fn main() {
    commands::witness::serve_if_called();
    system::bound_heaps();
    let invocation = cli::parse();
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds for both targets with a C compiler alone"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let status = commands::run(invocation).unwrap_or_else(|error| {
        let is_usage =
            error.downcast_ref::<gpulore_query::Error>().is_some_and(|error| error.kind == ErrorKind::BadArgument)
                || matches!(error.downcast_ref(), Some(gpulore_import::LogError::Usage(_)));
        let _ = writeln!(std::io::stderr(), "gpulore: {}", gpulore_model::text::inert(&format!("{error:#}")));
        if is_usage { WRONG_USAGE } else { FAILED }
    });
    // Without waiting for threads: one that is stuck in the driver may never end.
    std::process::exit(status);
}
