//! Attempts that a commit's journal record repeats.
//!
//! An attempt is final at once, and its row is written a moment later. But one that can be given back
//! has to be saved with its reservation, or a crash in between could leave that to give back what was
//! never counted. The row may or may not have the attempt by then, so it gets a number as a commit
//! does, and a replay adds it only to a row from before that number.

use serde::{Deserialize, Serialize};

use super::access::CounterMut;
use super::cells::Cells;
use super::change::Change;
use super::estimates::Receipt;
use super::level::Level;
use crate::line::Posting;
use crate::policy::Shape;
use crate::stored::Sequence;
use crate::terms::{is_instant, is_sum};
use crate::time::Instant;

/// Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Attempt {
    /// Taken under the same lock as the charge was made.
    pub number: Sequence,
    pub charge: Charged,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Charged {
    /// Of a bucket, or of a window's cell that expires at `until`.
    Usage {
        amount: i128,
        until: Instant,
    },
    Line(Posting),
}

impl Attempt {
    pub fn is_sound(&self, shape: Shape) -> bool {
        match self.charge {
            Charged::Usage { amount, until } => {
                !shape.is_tally() && is_sum(amount) && is_instant(until)
            }
            Charged::Line(posting) => shape.is_tally() && posting.amount >= 0 && posting.is_sound(),
        }
    }
}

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
