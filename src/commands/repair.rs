//! `gpulore repair`. A running recorder does it itself, and goes on recording. Otherwise this process opens the store.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use gpulore_api::{Controller, Operation};
use gpulore_model::text::inert;
use gpulore_query::{Arguments, Call, Transport};
use gpulore_store::{Progress, RepairReport, Store};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::common::print;
use crate::audit::as_inert_json;
use crate::owner::{PATIENCE, RETRY, Remote, silent_owner};
use crate::place::Place;
use crate::recorder::{Role, store_options};
use crate::settings::Settings;

pub fn run(settings: &Settings, as_json: bool) -> anyhow::Result<()> {
    // Drawn only on a terminal.
    let bar = ProgressBar::no_length().with_message("repairing").with_finish(ProgressFinish::AndClear);
    let report = repair(settings, &bar)?;
    drop(bar);
    if as_json {
        return print(&(as_inert_json(&serde_json::to_string(&report)?) + "\n"));
    }
    let lost = super::maintain::loss_lines(&report.lost);
    let outcome = match &report.kept_as {
        None if lost.is_empty() => "The store is sound, and was left as it is.".into(),
        None => "All that was readable in the journal is now in the store.".into(),
        Some(path) => format!(
            "The store is sound again{}. The original is kept as {}; remove it once you have no more use for it.",
            if lost.is_empty() { ", and nothing was lost" } else { "" },
            inert(&path.to_string_lossy())
        ),
    };
    print(&lost.into_iter().chain([outcome]).map(|line| line + "\n").collect::<String>())
}

fn repair(settings: &Settings, bar: &ProgressBar) -> anyhow::Result<RepairReport> {
    let place = Place::of(&settings.source)?;
    let deadline = Instant::now() + PATIENCE;
    let _lock = loop {
        if let Some(owner) = Remote::find(settings, PATIENCE)? {
            bar.set_style(ProgressStyle::with_template("{msg} {spinner} {elapsed}")?);
            bar.enable_steady_tick(Duration::from_millis(100));
            let mut json = Vec::new();
            let call = Call::new(Arguments::new(), Transport::Cli);
            owner.perform(Operation::Repair, &call, Box::new(io::empty()), &mut json)?;
            return Ok(serde_json::from_slice(&json)?);
        }
        ensure!(place.has_a_store(), place.no_store());
        match place.try_own()? {
            Some(lock) => break lock,
            None if Instant::now() > deadline => bail!(silent_owner(&place)),
            None => std::thread::sleep(RETRY),
        }
    };
    bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")?);
    let show = |progress: Progress| {
        if bar.length() != Some(progress.total) || progress.done < bar.position() {
            bar.reset();
            bar.set_length(progress.total);
            bar.set_message(progress.step);
        }
        bar.set_position(progress.done);
    };
    let store = Store::open_to_repair(&place.dir, store_options(settings, Role::Change), &show)?;
    let report = store.repair(&show)?;
    store.close()?;
    Ok(report)
}
