//! Reading and changing the lines of a tally, as one transaction sees them.

use std::collections::BTreeMap;

use super::access::{CounterMut, too_much_debt};
use super::cells::{Cell, Cells};
use super::change::Change;
use super::tally::{Heading, Label, Line, Row, find, row, rows, set_heading};
use crate::amount::Amount;
use crate::error::Result;
use crate::time::Instant;

impl<C: Cells> CounterMut<'_, C> {
    /// The lines that have something at `now`.
    pub(crate) fn lines(&self, now: Instant) -> Vec<Line> {
        let (now, mut own) = (self.time(now), BTreeMap::<C::Ref, (i128, i128)>::new());
        for (at, change) in self.hold.cell_steps() {
            let (add, gross) = own.entry(at).or_default();
            (*add, *gross) = (*add + change.add, *gross + change.gross);
        }
        let lines = rows(self.cells).map(|Row { at, heading, amount }| {
            let (add, gross) = own.get(&at).copied().unwrap_or_default();
            let sure = (amount.kept + add).max(0);
            Line { heading, sure, most: sure + amount.held - gross, own: add }
        });
        lines.filter(|line| line.most > 0 && line.heading.expires_at > now).collect()
    }

    /// Does all that can fail of [`Self::post`] for each of these amounts.
    pub(crate) fn make_room(&mut self, postings: &[(Heading, i128)]) -> Result<()> {
        let mut needed = 0;
        for (heading, amount) in postings.iter().filter(|(_, amount)| *amount > 0) {
            let total = find(self.cells, heading.label).map(|row| row.amount.total());
            if total.unwrap_or(0) + amount > Amount::MAX_USAGE {
                return Err(too_much_debt());
            }
            needed += usize::from(total.is_none());
        }
        if needed > 0 && self.counter.holders == 0 {
            let now = self.counter.at.min(self.keep_after);
            let expired = rows(self.cells).filter(|row| row.heading.expires_at <= now);
            for at in expired.map(|row| row.at).collect::<Vec<_>>() {
                self.cells.set(at, Cell::default());
            }
        }
        let free = rows(self.cells).take_while(|_| needed > 0);
        let free = free.filter(|row| row.amount.total() == 0).take(needed).count();
        for _ in free..needed {
            if self.cells.count().is_multiple_of(2) {
                self.cells.push(Cell::default())?;
            }
            self.cells.push(Cell::default())?;
        }
        Ok(())
    }

    /// Adds to a line, or takes from it. Others see an addition at once, as something that may
    /// come, and a subtraction once it has committed.
    pub(crate) fn post(&mut self, heading: Heading, add: i128) {
        let free = || rows(self.cells).find(|row| row.amount.total() == 0).filter(|_| add > 0);
        let row = find(self.cells, heading.label).or_else(free).filter(|_| add != 0);
        let Some(Row { at, amount, .. }) = row else { return };
        let own = || self.hold.cell_steps().filter(|step| step.0 == at).map(|step| step.1.add);
        let add = if add < 0 { add.max(-amount.kept - own().sum::<i128>()).min(0) } else { add };
        if add > 0 {
            set_heading(self.cells, at, heading);
            self.cells.set(at, Cell { held: amount.held + add, ..amount });
        }
        let change = Change { add, gross: add.max(0), refunds: add < 0, ..Change::NONE };
        // A transaction that takes turns among lines still has one step for each.
        let (owner, steps) = (self.owner, self.hold.steps.iter_mut().rev());
        let mut own = steps.take_while(|step| step.owner == owner);
        match own.find(|step| step.cell == Some(at)) {
            Some(step) => {
                step.change = step.change.then(change);
                self.hold.refunds |= change.refunds;
            }
            None => self.record(Some(at), change),
        }
    }

    /// Takes all that this transaction can from the lines that `chosen` picks.
    pub(crate) fn clear_lines(&mut self, chosen: impl Fn(Label) -> bool) {
        for line in self.lines(0).into_iter().filter(|line| chosen(line.heading.label)) {
            self.post(line.heading, -line.sure);
        }
    }

    /// Moves lines to the labels that `merged` gives, if nobody holds the counter. This is not
    /// stored as a change, so the tally must mean the same either way.
    pub(crate) fn merge_lines(&mut self, merged: impl Fn(Label) -> Label) {
        let is_due = |row: &Row<C::Ref>| merged(row.heading.label) != row.heading.label;
        let due = rows(self.cells).filter(|row| row.amount.total() > 0 && is_due(row));
        let due: Vec<_> = due.filter(|_| self.counter.holders == 0).collect();
        for Row { at, heading, amount } in due {
            let label = merged(heading.label);
            match find(self.cells, label) {
                Some(into) if into.amount.kept + amount.kept > Amount::MAX_USAGE => {}
                Some(into) => {
                    self.cells
                        .set(into.at, Cell { kept: into.amount.kept + amount.kept, ..amount });
                    self.cells.set(at, Cell::default());
                }
                None => set_heading(self.cells, at, Heading { label, ..heading }),
            }
        }
    }

    /// What committing the hold adds to each line.
    pub(super) fn postings(&self) -> Vec<(Heading, i128)> {
        let steps = self.hold.cell_steps();
        steps.filter_map(|(at, change)| Some((row(self.cells, at)?.heading, change.add))).collect()
    }
}
