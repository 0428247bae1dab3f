//! A table that takes as many of its columns as fit, and scrolls to its selected row.

use std::ops::Range;

use gpulore_model::text::inert;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use unicode_width::UnicodeWidthStr;

use super::parts::put;

const GAP: u16 = 2;

/// It is given a row's place, and the column's width.
type Cell<'a> = Box<dyn Fn(usize, u16) -> Line<'static> + 'a>;

pub(super) struct Column<'a> {
    heading: String,
    is_right: bool,
    least: u16,
    most: u16,
    /// The lowest come first to a narrow terminal.
    rank: u8,
    cell: Cell<'a>,
}

impl<'a> Column<'a> {
    pub fn new(heading: impl Into<String>, least: u16, cell: impl Fn(usize, u16) -> Line<'static> + 'a) -> Self {
        Self { heading: heading.into(), is_right: false, least, most: least, rank: 0, cell: Box::new(cell) }
    }

    /// As wide as its cells where there is room, and at least `least` where they need that.
    pub fn of_text(heading: impl Into<String>, least: u16, cells: Vec<String>) -> Self {
        const WIDEST: usize = 60;
        let heading: String = heading.into();
        // Measured as they will be shown.
        let cells: Vec<String> = cells.iter().map(|cell| inert(cell)).collect();
        let widest = cells.iter().chain([&heading]).map(|cell| cell.width()).max().unwrap_or(0).min(WIDEST) as u16;
        Self::new(heading, least.min(widest), move |row, _| cells[row].clone().into()).up_to(widest)
    }

    pub fn up_to(self, most: u16) -> Self {
        Self { most, ..self }
    }

    pub fn right(self) -> Self {
        Self { is_right: true, ..self }
    }

    pub fn rank(self, rank: u8) -> Self {
        Self { rank, ..self }
    }
}

pub(super) struct Table<'a> {
    pub columns: Vec<Column<'a>>,
    pub rows: usize,
    pub selected: Option<usize>,
}

impl<'a> Table<'a> {
    /// The heading and the rows. The last line says how many rows are left out, if any are.
    pub fn draw(&self, area: Rect, buffer: &mut Buffer, style_of: impl Fn(usize) -> Style) {
        let mut lines = area.rows();
        let Some(top) = lines.next() else { return };
        let cells = self.fit(area.width.saturating_sub(1));
        let mut write = |line: Rect, style: Style, mark: &'static str, cell: &dyn Fn(&Column, u16) -> Line<'static>| {
            buffer.set_style(line, style);
            put(mark.into(), line, buffer);
            let mut x = line.x + 1;
            for &(column, width) in &cells {
                let text = cell(column, width);
                let text = if column.is_right { text.right_aligned() } else { text };
                put(text, Rect { x, width, ..line }.intersection(line), buffer);
                x += width + GAP;
            }
        };
        write(top, Style::new().reversed(), " ", &|column, _| column.heading.clone().into());
        let shown = self.shown(usize::from(area.height - 1));
        for (row, line) in shown.clone().zip(&mut lines) {
            let mark = if self.selected == Some(row) { ">" } else { " " };
            write(line, style_of(row), mark, &|column, width| (column.cell)(row, width));
        }
        let sides = [(shown.start, "above"), (self.rows - shown.end, "below")];
        let hidden: Vec<_> =
            sides.iter().filter(|side| side.0 > 0).map(|(count, side)| format!("{count} {side}")).collect();
        if let Some(line) = lines.next().filter(|_| !hidden.is_empty()) {
            put(Line::from(format!(" … {}", hidden.join(", "))).dim(), line, buffer);
        }
    }

    fn shown(&self, lines: usize) -> Range<usize> {
        let count = if self.rows <= lines || lines < 2 { lines.min(self.rows) } else { lines - 1 };
        let first = self.selected.unwrap_or(0).saturating_sub(count / 2).min(self.rows - count);
        first..first + count
    }

    /// The columns that fit, each with its width.
    fn fit(&self, width: u16) -> Vec<(&Column<'a>, u16)> {
        let mut left = width + GAP;
        let mut widths = vec![0_u16; self.columns.len()];
        let mut by_rank: Vec<usize> = (0..widths.len()).collect();
        by_rank.sort_by_key(|&place| self.columns[place].rank);
        for place in by_rank {
            let least = self.columns[place].least;
            let Some(rest) = left.checked_sub(least + GAP) else { break };
            widths[place] = least;
            left = rest;
        }
        // What is left goes round the columns that can use it.
        while left > 0 {
            let before = left;
            for (width, column) in widths.iter_mut().zip(&self.columns) {
                if left > 0 && (1..column.most).contains(width) {
                    *width += 1;
                    left -= 1;
                }
            }
            if left == before {
                break;
            }
        }
        self.columns.iter().zip(widths).filter(|(_, width)| *width > 0).collect()
    }
}
