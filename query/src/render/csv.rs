//! An answer's list as CSV. The columns come from the rows' schema, so they are the same whatever the rows hold.

use std::borrow::Cow;

use gpulore_model::text::{inert, is_inert};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::error::Error;
use crate::schema;

pub(crate) struct Csv {
    /// The JSON pointer of each column within a row.
    columns: Vec<String>,
    rows: serde_json::Result<Vec<Value>>,
}

impl Csv {
    /// A field of a field is the column `outer_inner`. A list or a map is JSON in one cell.
    pub fn of<R: Serialize + JsonSchema>(rows: impl IntoIterator<Item = R>) -> Self {
        let columns = leaves(&schema::output::<R>().into(), "");
        Self { columns, rows: rows.into_iter().map(serde_json::to_value).collect() }
    }

    pub fn without(mut self, column: &str) -> Self {
        self.columns.retain(|pointer| pointer.strip_prefix('/') != Some(column));
        self
    }

    /// A file outlives the notes that came with it, so simulated rows say so themselves.
    pub fn write(self, simulated: bool) -> Result<String, Error> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        let names = self.columns.iter().map(|pointer| pointer.trim_start_matches('/').replace('/', "_"));
        csv.write_record(names.chain(simulated.then(|| "simulated".into()))).map_err(Error::failed)?;
        for row in self.rows.map_err(Error::failed)? {
            let cells = self.columns.iter().map(|pointer| match row.pointer(pointer) {
                None | Some(Value::Null) => String::new(),
                Some(Value::String(text)) => spreadsheet_text(text).into_owned(),
                Some(other) => inert(&other.to_string()),
            });
            csv.write_record(cells.chain(simulated.then(|| "true".into()))).map_err(Error::failed)?;
        }
        String::from_utf8(csv.into_inner().map_err(Error::failed)?).map_err(Error::failed)
    }
}

fn leaves(schema: &Value, pointer: &str) -> Vec<String> {
    match schema.get("properties").and_then(Value::as_object) {
        Some(fields) => fields.iter().flat_map(|(name, field)| leaves(field, &format!("{pointer}/{name}"))).collect(),
        None => vec![pointer.into()],
    }
}

/// A cell that a spreadsheet will not run as a formula, and a terminal will not obey.
pub(crate) fn spreadsheet_text(cell: &str) -> Cow<'_, str> {
    let cell = if cell.chars().all(is_inert) { Cow::from(cell) } else { inert(cell).into() };
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}").into() } else { cell }
}
