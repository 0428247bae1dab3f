//! A table's columns, aligned, and fitted to a terminal.
//!
//! A table that is too wide first takes its cells' brief forms. Then it drops spare columns until the others have
//! enough room to be read, and only then cuts names. Whatever width is left goes back to the columns that gave way.

use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use super::bars::Bars;
use super::cell::Cell;
use super::layout::{Layout, Tone, wrap};

const GAP: usize = 2;
/// No column is cut to less.
const NARROWEST: usize = 8;

pub(crate) struct Columns {
    pub(super) columns: Vec<Column>,
    /// Headings, the least useful first.
    pub(super) spare: Vec<&'static str>,
    /// The column of hosts and its place, if it was left out because all rows have the same.
    pub(super) lone_host: Option<(usize, Column)>,
}

pub(super) struct Column {
    pub heading: &'static str,
    pub kind: Kind,
    pub cells: Vec<Content>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Figure,
    Id,
    Name,
    Prose,
    Bars,
}

impl Kind {
    /// The width at which it can still be read.
    fn enough(self) -> usize {
        match self {
            Self::Figure => usize::MAX,
            Self::Id => 44,
            Self::Prose => 32,
            Self::Name => 16,
            Self::Bars => 12,
        }
    }
}

pub(super) enum Content {
    Text { whole: String, brief: String, tone: Tone },
    Items(Vec<String>),
    Bars(Bars),
}

impl Content {
    pub fn of(cell: &(impl Cell + ?Sized)) -> Self {
        Self::Text { whole: cell.cell(), brief: cell.brief(), tone: cell.tone() }
    }

    fn width(&self, is_brief: bool) -> usize {
        match self {
            Self::Text { whole, brief, .. } => if is_brief { brief } else { whole }.width(),
            Self::Items(items) if is_brief => items.iter().map(|item| item.width()).max().unwrap_or(0),
            Self::Items(items) => items.join(", ").width(),
            Self::Bars(bars) => bars.len(),
        }
    }

    fn lines(&self, width: usize, is_brief: bool) -> (Vec<String>, Tone) {
        match self {
            Self::Text { whole, brief, tone } => (vec![cut(if is_brief { brief } else { whole }, width)], *tone),
            Self::Items(items) if !is_brief => (vec![items.join(", ")], Tone::Plain),
            Self::Items(items) => (items.iter().flat_map(|item| wrap(item, width, "")).collect(), Tone::Plain),
            Self::Bars(bars) => (vec![bars.draw(width)], Tone::Plain),
        }
    }
}

fn cut(text: &str, width: usize) -> String {
    if text.width() <= width { text.into() } else { format!("{}…", text.unicode_truncate(width.saturating_sub(1)).0) }
}

/// A column with the width that it gets.
struct Fitted<'a> {
    column: &'a Column,
    needed: usize,
    width: usize,
}

impl<'a> Fitted<'a> {
    fn whole(column: &'a Column, is_brief: bool) -> Self {
        let needed = column.cells.iter().map(|cell| cell.width(is_brief)).fold(column.heading.width(), usize::max);
        Self { column, needed, width: needed }
    }
}

fn total(fitted: &[Fitted]) -> usize {
    fitted.iter().map(|fitted| fitted.width + GAP).sum::<usize>().saturating_sub(GAP)
}

impl Columns {
    /// The lines, and the headings of the columns that were left out.
    pub(super) fn render(&self, layout: Layout) -> (String, Vec<&'static str>) {
        let whole: Vec<_> = self.columns.iter().map(|column| Fitted::whole(column, false)).collect();
        let too_little = layout.columns.filter(|&room| total(&whole) > room);
        let fitted = too_little.map_or(whole, |room| self.fit(room));
        let is_kept = |column: &Column| fitted.iter().any(|fitted| std::ptr::eq(fitted.column, column));
        let left_out = self.columns.iter().filter(|column| !is_kept(column)).map(|column| column.heading);

        let mut text = String::new();
        if self.columns.iter().any(|column| !column.heading.is_empty()) {
            text += &row(&fitted, layout, |own| (vec![cut(own.column.heading, own.width)], Tone::Heading));
        }
        for place in 0..self.columns.first().map_or(0, |column| column.cells.len()) {
            text += &row(&fitted, layout, |own| own.column.cells[place].lines(own.width, too_little.is_some()));
        }
        (text, left_out.collect())
    }

    fn fit(&self, room: usize) -> Vec<Fitted<'_>> {
        let mut fitted: Vec<_> = self.columns.iter().map(|column| Fitted::whole(column, true)).collect();
        fitted.iter_mut().for_each(|own| own.width = own.needed.min(own.column.kind.enough()));
        for spare in &self.spare {
            if total(&fitted) > room {
                fitted.retain(|own| own.column.heading != *spare);
            }
        }
        while total(&fitted) > room {
            let can_give = fitted.iter_mut().filter(|own| own.column.kind != Kind::Figure && own.width > NARROWEST);
            if let Some(widest) = can_give.max_by_key(|own| own.width * 100 / own.column.kind.enough()) {
                widest.width -= 1;
            } else if let [only] = &mut fitted[..] {
                only.width = room;
            } else {
                fitted.pop();
            }
        }
        for _ in total(&fitted)..room {
            if let Some(narrowest) = fitted.iter_mut().filter(|own| own.width < own.needed).min_by_key(|own| own.width)
            {
                narrowest.width += 1;
            }
        }
        fitted
    }
}

/// One row, on as many lines as its highest cell has.
fn row(fitted: &[Fitted], layout: Layout, cell: impl Fn(&Fitted) -> (Vec<String>, Tone)) -> String {
    let cells: Vec<_> = fitted.iter().map(cell).collect();
    let line = |place: usize| {
        let part = |(own, (lines, tone)): (&Fitted, &(Vec<String>, Tone))| {
            let text = lines.get(place).map_or("", String::as_str);
            let padding = " ".repeat(own.width.saturating_sub(text.width()));
            let text = layout.paint(*tone, text);
            if own.column.kind == Kind::Figure { padding + &text } else { text + &padding }
        };
        format!("{}\n", fitted.iter().zip(&cells).map(part).collect::<Vec<_>>().join(&" ".repeat(GAP)).trim_end())
    };
    (0..cells.iter().map(|(lines, _)| lines.len()).max().unwrap_or(0)).map(line).collect()
}

#[cfg(test)]
mod tests {
    use gpulore_model::Severity;

    use super::super::{Paragraph, Table};
    use super::*;

    fn shown(layout: Layout) -> (String, Vec<&'static str>) {
        let rows = [("训练模型-with-a-long-name.py", 40_960_u32, ["ada", "grace hopper"])];
        let table = Table::of(&rows)
            .left("PROGRAM", |row| row.0)
            .ids("UUID", |_| "GPU-57a9d000-0000-4000-8000-000000000000")
            .right("MiB", |row| row.1)
            .left("SEVERITY", |_| Severity::Critical)
            .prose("USERS", |row| row.2)
            .spare(&["UUID", "SEVERITY"]);
        let Paragraph::Table(columns) = table.or("") else { panic!("it has rows") };
        columns.render(layout)
    }

    #[test]
    fn a_pipe_gets_every_cell_whole_on_one_line() {
        let (text, left_out) = shown(Layout::default());
        let row = "训练模型-with-a-long-name.py  GPU-57a9d000-0000-4000-8000-000000000000  40960  critical  ada, grace hopper";
        assert_eq!((text.lines().nth(1), left_out.len()), (Some(row), 0));
    }

    #[test]
    fn the_least_useful_column_goes_first_and_a_list_takes_more_lines() {
        let (text, left_out) = shown(Layout::terminal(50, false));
        let expected = "\
PROGRAM                MiB  SEVERITY  USERS
训练模型-with-a-lo…  40960  critical  ada
                                      grace hopper
";
        assert_eq!((text.as_str(), left_out), (expected, vec!["UUID"]));
    }

    #[test]
    fn no_line_is_wider_than_any_terminal() {
        for room in 1..130 {
            let (text, _) = shown(Layout::terminal(room, false));
            assert!(text.lines().all(|line| line.width() <= room), "{room}:\n{text}");
        }
    }

    #[test]
    fn colour_moves_nothing() {
        let coloured = shown(Layout::terminal(50, true)).0;
        assert!(coloured.contains("\x1b[1;31mcritical\x1b[0m"));
        let stripped = ["\x1b[1;31m", "\x1b[1m", "\x1b[0m"].iter().fold(coloured, |text, code| text.replace(code, ""));
        assert_eq!(stripped, shown(Layout::terminal(50, false)).0);
    }
}
