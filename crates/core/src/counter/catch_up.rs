//! Taking in usage from elsewhere, for a counter that is in use and so cannot be restored.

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
    /// latest of it, so the result errs toward denial. If `stored` is known to have all that is final
    /// here, what it lacks has been given back, and so is given back here too.
    pub fn catch_up(&mut self, shape: Shape, stored: Option<&State>, has_all: bool) -> Result<()> {
        let policy = Policy::new(shape, None, None);
        self.advance(&policy, stored.map_or(0, State::time));
        if shape.is_tally() {
            let Some(State { level: KeptLevel::Tally(lines), .. }) = stored else { return Ok(()) };
            return self.catch_up_lines(lines);
        }
        let now = self.counter.at;
        let read = |state: Option<&State>| {
            let mut copy = LocalCounter::restore(shape, state)?;
            Ok(copy.with(|copy| copy.read(&policy, now)))
        };
        let (theirs, ours) = (read(stored)?, read(Some(&self.state()))?);
        let debts = [self.has_debt(), stored.is_some_and(State::has_debt)];
        if theirs.used > ours.used {
            let missing = Amount(theirs.used.0 - ours.used.0);
            let cell = self.prepare(&policy, missing, theirs.reset_at)?;
            self.charge(missing, cell, None);
        } else if has_all {
            self.refund(Amount(ours.used.0 - theirs.used.0));
            // Now, or the commit would count the refund as a loss of the estimates set below.
            self.commit();
        }
        if let Some(theirs) = stored.and_then(|stored| stored.cover) {
            let total = self.read(&policy, now).used;
            let joined = self.cover().joined(theirs, debts, total.0);
            self.set_cover(if has_all { theirs } else { joined });
        }
        let estimates = stored.and_then(|stored| stored.estimates).unwrap_or_default();
        if has_all {
            self.counter.estimates = estimates;
        } else if shape.is_window() {
            self.counter.estimates = self.counter.estimates.joined(estimates, now);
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
