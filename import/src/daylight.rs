//! Local times in the hour that the clocks repeat, told apart by the order of the rows.

use std::io;

use gpulore_model::Timestamp;

use super::spool::{Row, Spool};

/// Passes a file's rows on to the spool, each at its true time.
#[derive(Default)]
pub struct Daylight {
    /// The last row whose time is settled.
    settled: Option<Timestamp>,
    /// Whether the times have jumped back, so that the hour is running for the second time.
    second_pass: bool,
    held: Option<Held>,
}

/// Rows at the earlier of their two times, until it is known which is right.
struct Held {
    rows: Spool,
    first: Timestamp,
    last: Timestamp,
    repeated_after_ms: i64,
}

impl Daylight {
    pub fn add(&mut self, mut row: Row, repeated_after_ms: Option<i64>, spool: &mut Spool) -> io::Result<()> {
        let Some(repeated_after_ms) = repeated_after_ms else {
            self.release_by_neighbours(Some(row.at), spool)?;
            self.settled = Some(row.at);
            self.second_pass = false;
            return spool.push(row);
        };
        // Two writers of one file go back by a little; the clocks go back by most of the hour.
        if self.held.as_ref().is_some_and(|held| held.last - row.at > repeated_after_ms / 4) {
            self.release(false, spool)?;
            self.second_pass = true;
        }
        if self.second_pass {
            row.at = row.at + repeated_after_ms;
            return spool.push(row);
        }
        let held = self.held.get_or_insert_with(|| Held {
            rows: Spool::default(),
            first: row.at,
            last: row.at,
            repeated_after_ms,
        });
        held.last = row.at;
        held.rows.push(row)
    }

    /// Returns a time that nothing could settle, if the whole log lies in one pass of the hour.
    pub fn finish(&mut self, spool: &mut Spool) -> io::Result<Option<Timestamp>> {
        if let (Some(held), None) = (&self.held, self.settled) {
            return Ok(Some(held.first));
        }
        self.release_by_neighbours(None, spool).map(|()| None)
    }

    /// The log saw only one pass: the one that is nearer to the rows around it.
    fn release_by_neighbours(&mut self, next: Option<Timestamp>, spool: &mut Spool) -> io::Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        let before_ms = self.settled.map_or(i64::MAX, |settled| (held.first - settled).abs());
        let after_ms = next.map_or(i64::MAX, |next| (next - (held.last + held.repeated_after_ms)).abs());
        self.release(after_ms < before_ms, spool)
    }

    fn release(&mut self, later: bool, spool: &mut Spool) -> io::Result<()> {
        let Some(mut held) = self.held.take() else { return Ok(()) };
        let shift_ms = if later { held.repeated_after_ms } else { 0 };
        let mut rows = held.rows.sorted()?;
        while let Some(row) = rows.next()? {
            spool.push(Row { at: row.at + shift_ms, ..row })?;
        }
        Ok(())
    }
}
