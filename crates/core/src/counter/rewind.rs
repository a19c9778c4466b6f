//! Taking a counter back to an earlier time, after a rollback under a clock that was set by hand.

use super::access::CounterMut;
use super::cells::{Cell, Cells};
use super::level::{Counter, Level};
use super::lines::Lines;
use super::tally::Tally;
use crate::line::{Label, Line};
use crate::time::Instant;

/// A counter as it was at some point. It has no copy of the cells, so those that are final must
/// not be pruned meanwhile: see [`CounterMut::keep_after`].
#[derive(Debug, Clone, Copy)]
pub struct Bookmark {
    counter: Counter,
    last_expiry: Instant,
}

impl Bookmark {
    pub fn time(&self) -> Instant {
        self.counter.at
    }

    /// Whether nothing has become final in the counter since.
    pub fn is_current(&self, counter: &Counter) -> bool {
        self.counter.commits == counter.commits
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// `None` while another transaction has a hold.
    pub fn bookmark(&self) -> Option<Bookmark> {
        let last_expiry = self.cells.last().map_or(0, |(_, cell)| cell.expires_at);
        (self.counter.holders == u32::from(!self.hold.is_empty()))
            .then_some(Bookmark { counter: *self.counter, last_expiry })
    }

    /// Goes back to a bookmark, once all that this transaction has done since is rolled back.
    /// Returns false if another has a part in what came after. Neither allocates nor fails.
    pub fn rewind(&mut self, to: &Bookmark) -> bool {
        if !to.is_current(self.counter) || self.counter.holders != to.counter.holders {
            return false;
        }
        // The other levels are sums of cells or lines, which stay as they are.
        let level = match self.counter.level {
            Level::Bucket(_) => to.counter.level,
            level => level,
        };
        *self.counter = Counter { level, ..to.counter };
        // A later charge would share the expiry of an empty cell at the back.
        let mut next = self.cells.last();
        while let Some((at, cell)) = next
            && cell.total() == 0
            && cell.expires_at > to.last_expiry
        {
            self.cells.set(at, Cell { expires_at: to.last_expiry, ..cell });
            next = self.cells.before(at).and_then(|at| Some((at, self.cells.get(at)?)));
        }
        true
    }

    /// Goes back to a bookmark at which the counter was empty, whatever has become final since.
    /// Returns false if it has a holder. Neither allocates nor fails.
    pub fn erase(&mut self, to: &Bookmark) -> bool {
        if self.counter.holders > 0 {
            return false;
        }
        let version = self.tally().version;
        *self.counter = to.counter;
        let mut next = self.cells.front();
        while let Some(at) = next {
            self.cells.set(at, Cell::default());
            next = self.cells.after(at);
        }
        let mut next = self.cells.lines().lines_from(Label::FIRST).next();
        while let Some(line) = next {
            _ = self.cells.lines_mut().put_line(Line { kept: 0, ..line });
            next = self.cells.lines().lines_from(line.label).nth(1);
        }
        if let Level::Tally(tally) = &mut self.counter.level {
            *tally = Tally::after_version(version);
        }
        true
    }
}
