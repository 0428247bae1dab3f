//! `gpulore top`: the GPUs, their processes and their findings in a terminal, now or at any recorded second.
//!
//! It only asks the questions that every other surface asks, so it works the same on a store, a server and a fleet.
//! `view` is what the user has chosen, and `keys` changes it. `app` works out from that which requests are due, `source`
//! answers them, and `screen` draws the replies. None of those touches the terminal or a clock: `terminal` does.

mod app;
mod charts;
mod keys;
mod processes;
mod screen;
mod source;
mod terminal;
#[cfg(test)]
mod tests;
mod timeline;
mod view;

use gpulore_model::Timestamp;
use gpulore_query::{Answerer, Error};

use crate::app::App;

pub use terminal::run;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The moment to open at, in place of the present.
    pub at: Option<Timestamp>,
    /// About how much time the charts span.
    pub window_ms: Option<i64>,
    pub host: Option<String>,
    /// As the questions take them.
    pub indices: Option<String>,
    pub filter: String,
    pub refresh_ms: i64,
    /// Whose processes count as one's own.
    pub user: Option<String>,
    /// The name of the local time zone.
    pub zone: String,
    pub colour: bool,
    pub ascii: bool,
}

/// One screen as plain text, as high as its rows need.
pub fn once(answerer: &dyn Answerer, options: Options, columns: u16, now: Timestamp) -> Result<String, Error> {
    let mut app = App::new(options, columns, now);
    app.settle(answerer);
    match app.moment.as_ref().and_then(|moment| moment.gpus.as_ref().err()) {
        Some(error) => Err(error.clone()),
        None => Ok(screen::printed(&app)),
    }
}
