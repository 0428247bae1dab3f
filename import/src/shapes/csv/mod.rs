//! CSV, from nvidia-smi, a script, a spreadsheet or gpulore's own export.
//!
//! `names` guesses each column's meaning from its heading, and `guess` from its cells where there is no header. What a
//! heading leaves open, `survey` and `settle` take from the values before any row is read: the units, with `times`
//! which column has the time, and with `identity` which names the GPU. Where no column does, `rhythm` and `unnamed`
//! find how the rows are dated and whose they are, and `rounds` places them. `walk` cuts the lines into cells for each
//! of these passes, and `workers` shares the last one among threads.

mod cells;
mod guess;
mod identity;
mod layout;
mod names;
mod reader;
mod rhythm;
mod rounds;
mod row;
mod settle;
mod survey;
mod times;
mod unnamed;
mod walk;
mod workers;

use super::shape::Shape;
use crate::error::LogError;
use crate::intake::Intake;
use crate::options::LogOptions;
use crate::text::Text;
use layout::Layout;
use reader::Reader;
use survey::Survey;
use walk::{Item, Walker};

pub struct Csv;

/// The layout that `--columns` gives.
pub fn named_layout(options: &LogOptions) -> Result<Option<Layout>, LogError> {
    let Some(names) = &options.columns else { return Ok(None) };
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    Layout::new(&names, true).map(Some).map_err(|why| LogError::Usage(format!("--columns {why}")))
}

impl Shape for Csv {
    fn name(&self) -> &'static str {
        "a CSV"
    }

    fn count_rows(&self, text: &Text, options: &LogOptions) -> usize {
        let mut walker = Walker::new(named_layout(options).ok().flatten());
        text.head().filter(|line| walker.walk(*line, |_, item| matches!(item, Item::Row { .. }))).count()
    }

    fn read(&self, text: &mut Text, intake: &mut Intake) -> Result<(), LogError> {
        intake.set_format("csv", self.name());
        let mut named = named_layout(intake.options)?;
        let mut survey = Survey::of_head(text, named.clone());
        if let Some((layout, flag)) = survey.guessed_layout() {
            let name = &intake.name;
            intake.note(format!(
                "{name} has no header. By its units it was read as {flag}; give that flag if they differ."
            ));
            named = Some(layout);
            survey = Survey::of_head(text, named.clone());
        }
        if let Some(why) = survey.objection(intake.options) {
            return Err(intake.refused(why));
        }
        if survey.has_open_questions() && !text.is_all_in_head() {
            survey = Survey::new(named.clone());
            text.preview(&mut |line| {
                survey.see(line);
                Ok(())
            })?;
        }
        intake.timeline.date_order = intake.timeline.date_order.or(survey.date_order.order());
        let layouts =
            settle::all(survey, intake.options).map_err(|why| intake.refused(format!("it is a CSV, and {why}")))?;
        let plan = rhythm::plan(text, &mut Walker::with_layouts(named.clone(), layouts.clone()), intake)?;
        let mut reader = Reader::new(Walker::with_layouts(named, layouts), plan);
        workers::read(text, &mut reader, intake)?;
        reader.finish(intake)
    }
}
