//! Taking in usage from elsewhere, for a counter that is held and so cannot be restored.

use super::access::CounterMut;
use super::cells::Cells;
use super::lines::Lines;
use super::state::{KeptLevel, State};
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Item, Label, Posting};
use crate::local::LocalCounter;
use crate::policy::{Policy, Shape};

impl<C: Cells> CounterMut<'_, C> {
    /// Charges what `stored` has used beyond what is final here. It all counts for as long as the
    /// latest of it, and nothing is given back, so the result errs toward denial.
    pub fn catch_up(&mut self, shape: Shape, stored: &State) -> Result<()> {
        let policy = Policy::new(shape, None, None);
        self.advance(&policy, stored.at);
        if let KeptLevel::Tally(lines) = &stored.level {
            return self.catch_up_lines(lines);
        }
        let now = self.counter.at;
        let read = |state: &State| {
            let mut copy = LocalCounter::restore(shape, Some(state))?;
            Ok(copy.with(|copy| copy.read(&policy, now)))
        };
        let (theirs, ours) = (read(stored)?, read(&self.state())?);
        if theirs.used > ours.used {
            let missing = Amount(theirs.used.0 - ours.used.0);
            let cell = self.prepare(&policy, missing, theirs.reset_at)?;
            self.charge(missing, cell, None);
        }
        Ok(())
    }

    /// Raises slots and facts. Another opening would count a second time what is here as facts.
    fn catch_up_lines(&mut self, stored: &[Posting]) -> Result<()> {
        let horizon = self.horizon();
        for line in stored {
            let is_fact = line.label >= Label::FIRST_FACT && Some(line.label.position) > horizon;
            let is_slots = line.item == Item::Slots && !line.label.has_expired(self.counter.at);
            let kept = self.cells.lines().line(line.label).map_or(0, |line| line.kept);
            if (is_fact || is_slots) && line.amount > kept {
                self.post_now(&Posting { amount: line.amount - kept, ..*line })?;
            }
        }
        Ok(())
    }
}
