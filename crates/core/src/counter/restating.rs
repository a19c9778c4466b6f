//! Having a commit's record repeat [attempts](super::attempts).

use super::access::CounterMut;
use super::attempts::{Attempt, Charged};
use super::cells::Cells;
use super::change::Change;
use super::estimates::Receipt;
use super::level::Level;
use crate::sequence::Sequence;
use crate::time::Instant;

impl<C: Cells> CounterMut<'_, C> {
    /// Changes nothing, but has this transaction's [`Self::delta`] repeat an estimate that has just
    /// been made final, and that counts until `until`.
    pub fn restate(&mut self, number: Sequence, receipt: &Receipt, until: Instant) {
        self.restate_charge(number, Charged::Usage { amount: receipt.amount, until });
    }

    pub(super) fn restate_charge(&mut self, number: Sequence, charge: Charged) {
        // Only a hold with a step is committed or rolled back.
        self.record(None, Change::none(self.counter.scale()));
        self.hold.attempts.push(Attempt { number, charge });
    }

    /// The hold's attempts, as they are now. A cell's expiry may have moved. A reset may have
    /// emptied the cell, and then there may be no row to say that it came after the attempt.
    pub(super) fn attempts(&self) -> Vec<Attempt> {
        let as_of_now = |&Attempt { number, charge }: &Attempt| {
            let (Level::Window(_), Charged::Usage { amount, until }) =
                (&self.counter.level, charge)
            else {
                return Some(Attempt { number, charge });
            };
            let cell = self.cells.get(self.cells.first_from(until)?)?;
            let charge = Charged::Usage { amount: amount.min(cell.kept), until: cell.expires_at };
            (until > self.counter.at).then_some(Attempt { number, charge })
        };
        self.hold.attempts.iter().filter_map(as_of_now).collect()
    }
}
