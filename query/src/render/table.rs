//! Aligned columns.

use comfy_table::{CellAlignment, presets};

use super::cell::{Cell, UNKNOWN};

/// Built column by column from an answer's rows.
pub(crate) struct Table<'a, R> {
    rows: &'a [R],
    columns: Vec<Column>,
}

struct Column {
    heading: &'static str,
    alignment: CellAlignment,
    cells: Vec<String>,
}

impl<'a, R> Table<'a, R> {
    pub fn of(rows: &'a [R]) -> Self {
        Self { rows, columns: Vec::new() }
    }

    /// A column of hosts, if the rows have several.
    pub fn hosts(self, host: impl Fn(&'a R) -> Option<&'a str>) -> Self {
        let mut hosts = self.rows.iter().filter_map(&host);
        let has_several = hosts.next().is_some_and(|first| hosts.any(|other| other != first));
        if has_several { self.left("HOST", &host) } else { self }
    }

    pub fn left<C: Cell>(self, heading: &'static str, cell: impl Fn(&'a R) -> C) -> Self {
        self.add(heading, CellAlignment::Left, cell)
    }

    pub fn right<C: Cell>(self, heading: &'static str, cell: impl Fn(&'a R) -> C) -> Self {
        self.add(heading, CellAlignment::Right, cell)
    }

    /// Drops the last column if nothing in it is known.
    pub fn if_known(mut self) -> Self {
        self.columns.pop_if(|column| column.cells.iter().all(|cell| cell == UNKNOWN));
        self
    }

    fn add<C: Cell>(mut self, heading: &'static str, alignment: CellAlignment, cell: impl Fn(&'a R) -> C) -> Self {
        self.columns.push(Column { heading, alignment, cells: self.rows.iter().map(|row| cell(row).cell()).collect() });
        self
    }

    /// The table, or `when_empty` if it has no rows.
    pub fn or(self, when_empty: &str) -> String {
        if self.rows.is_empty() {
            return when_empty.into();
        }
        let headings = self.columns.iter().map(|column| column.heading.to_owned()).collect();
        let rows =
            (0..self.rows.len()).map(|row| self.columns.iter().map(|column| column.cells[row].clone()).collect());
        aligned(std::iter::once(headings).chain(rows), self.columns.iter().map(|column| column.alignment))
    }
}

/// A name and a value a line.
pub(crate) fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    aligned(pairs.into_iter().map(|(name, value)| vec![name.cell(), value]), [CellAlignment::Left; 2].into_iter())
}

fn aligned(rows: impl Iterator<Item = Vec<String>>, alignments: impl Iterator<Item = CellAlignment>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for (column, alignment) in table.column_iter_mut().zip(alignments) {
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    table.trim_fmt()
}
