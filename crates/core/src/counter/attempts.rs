//! Attempts that a commit's journal record repeats.
//!
//! An attempt is final at once, and its row is written a moment later. But one that can be given back
//! has to be saved with its reservation, or a crash in between could leave that to give back what was
//! never counted. The row may or may not have the attempt by then, so it gets a number as a commit
//! does, and a replay adds it only to a row from before that number.

use serde::{Deserialize, Serialize};

use crate::line::Posting;
use crate::policy::Shape;
use crate::sequence::Sequence;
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
