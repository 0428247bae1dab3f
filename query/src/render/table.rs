//! A table, built column by column from an answer's rows.

use super::Paragraph;
use super::bars::Bars;
use super::cell::{Cell, UNKNOWN};
use super::columns::{Column, Columns, Content, Kind};

pub(crate) struct Table<'a, R> {
    rows: &'a [R],
    columns: Vec<Column>,
    spare: Vec<&'static str>,
    lone_host: Option<(usize, Column)>,
}

impl<'a, R> Table<'a, R> {
    pub fn of(rows: &'a [R]) -> Self {
        Self { rows, columns: Vec::new(), spare: Vec::new(), lone_host: None }
    }

    /// A column of hosts, if the rows have several or are a fleet's.
    pub fn hosts(self, host: impl Fn(&'a R) -> Option<&'a str>) -> Self {
        let mut hosts = self.rows.iter().filter_map(&host);
        let Some(first) = hosts.next() else { return self };
        let has_several = hosts.any(|other| other != first);
        let place = self.columns.len();
        let mut table = self.left("HOST", &host);
        if !has_several {
            table.lone_host = table.columns.pop().map(|column| (place, column));
        }
        table
    }

    /// Names, which a narrow terminal may cut short.
    pub fn left<C: Cell>(self, heading: &'static str, cell: impl Fn(&'a R) -> C) -> Self {
        self.add(heading, Kind::Name, |row| Content::of(&cell(row)))
    }

    /// What is typed into another command, and so is cut only as a last resort.
    pub fn ids<C: Cell>(self, heading: &'static str, cell: impl Fn(&'a R) -> C) -> Self {
        self.add(heading, Kind::Id, |row| Content::of(&cell(row)))
    }

    pub fn right<C: Cell>(self, heading: &'static str, cell: impl Fn(&'a R) -> C) -> Self {
        self.add(heading, Kind::Figure, |row| Content::of(&cell(row)))
    }

    /// Sentences, or items of a list. A narrow terminal gives them several lines, and cuts nothing.
    pub fn prose<I: IntoIterator<Item: Cell>>(self, heading: &'static str, items: impl Fn(&'a R) -> I) -> Self {
        self.add(heading, Kind::Prose, |row| {
            let items: Vec<String> = items(row).into_iter().map(|item| item.cell()).collect();
            if items.is_empty() { Content::of(UNKNOWN) } else { Content::Items(items) }
        })
    }

    pub fn bars(self, heading: &'static str, bars: impl Fn(&'a R) -> Bars) -> Self {
        self.add(heading, Kind::Bars, |row| Content::Bars(bars(row)))
    }

    /// Drops the last column if nothing in it is known.
    pub fn if_known(mut self) -> Self {
        let is_unknown = |cell: &Content| matches!(cell, Content::Text { whole, .. } if whole == UNKNOWN);
        self.columns.pop_if(|column| column.cells.iter().all(is_unknown));
        self
    }

    /// The columns that a narrow terminal can do without, the least useful first.
    pub fn spare(self, headings: &[&'static str]) -> Self {
        Self { spare: headings.into(), ..self }
    }

    /// Keeps the column by which the rows are ranked, though it is spare.
    pub fn sorted_by(mut self, heading: Option<&str>) -> Self {
        self.spare.retain(|spare| Some(*spare) != heading);
        self
    }

    fn add(mut self, heading: &'static str, kind: Kind, cell: impl Fn(&'a R) -> Content) -> Self {
        self.columns.push(Column { heading, kind, cells: self.rows.iter().map(cell).collect() });
        self
    }

    /// The table, or `when_empty` if it has no rows.
    pub fn or(self, when_empty: &str) -> Paragraph {
        if self.rows.is_empty() {
            return when_empty.to_owned().into();
        }
        Paragraph::Table(Columns { columns: self.columns, spare: self.spare, lone_host: self.lone_host })
    }
}

/// A name and a value a line.
pub(crate) fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> Paragraph {
    let pairs: Vec<_> = pairs.into_iter().collect();
    Table::of(&pairs).ids("", |(name, _)| *name).prose("", |(_, value)| [value]).or("")
}
