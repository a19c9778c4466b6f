//! Taking in usage from elsewhere, for a counter that is held and so cannot be restored.

use super::access::CounterMut;
use super::cells::Cells;
use super::state::{KeptLevel, State};
use super::tally;
use crate::amount::Amount;
use crate::error::Result;
use crate::local::LocalCounter;
use crate::policy::{Policy, Shape};

impl<C: Cells> CounterMut<'_, C> {
    /// Charges what `stored` has used beyond what is final here. It all counts for as long as the
    /// latest of it, and nothing is given back, so the result errs toward denial.
    pub fn catch_up(&mut self, shape: Shape, stored: &State) -> Result<()> {
        let policy = Policy::new(shape, None, None);
        self.advance(&policy, stored.at);
        if let KeptLevel::Tally(lines) = &stored.level {
            for &(heading, amount) in lines {
                let kept = tally::find(self.cells, heading.label).map_or(0, |row| row.amount.kept);
                if amount.0 > kept && heading.expires_at > self.counter.at {
                    self.make_room(&[(heading, amount.0 - kept)])?;
                    self.post(heading, amount.0 - kept);
                }
            }
            return Ok(());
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
}
