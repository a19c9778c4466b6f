//! The answer to a call.

use crate::amount::Amount;
use crate::counter::Reading;
use crate::decide::Claim;
use crate::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Limit,
    Blocked,
    /// The cost can never fit.
    Cost,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Blocked => "blocked",
            Self::Cost => "cost",
        }
    }
}

/// One rule's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    /// Why the rule denies, if it does.
    pub reason: Option<Reason>,
    pub reading: Reading,
    pub available_at: Instant,
    pub blocked_until: Option<Instant>,
    /// Until when this call's charge counts.
    pub charged_until: Instant,
}

impl Verdict {
    pub(crate) fn block(&mut self, until: Instant) {
        self.blocked_until = Some(until);
        self.available_at = self.available_at.max(until);
        self.reading.block(until);
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    pub now: Instant,
    /// The first claim that denies, if any does.
    pub failed: Option<usize>,
    pub available_at: Instant,
    /// One for each claim, in order.
    pub verdicts: Vec<Verdict>,
}

impl Decision {
    pub fn allowed(&self) -> bool {
        self.failed.is_none()
    }

    /// The claim that speaks for the decision: the failed one, else the enforced one with the
    /// smallest share of its limit left.
    pub fn leading(&self, claims: &[Claim]) -> Option<usize> {
        self.failed.or_else(|| {
            let shares = claims.iter().zip(&self.verdicts).enumerate().filter_map(
                |(index, (claim, verdict))| {
                    let share = Share::new(verdict.reading.remaining?, claim.policy.limit?);
                    (!claim.shadow).then_some((index, share))
                },
            );
            shares.reduce(|a, b| if b.1.is_below(a.1) { b } else { a }).map(|(index, _)| index)
        })
    }
}

/// A fraction whose terms are too large to multiply out.
#[derive(Clone, Copy)]
pub(crate) struct Share(i128, i128);

impl Share {
    pub(crate) fn new(part: Amount, whole: Amount) -> Self {
        Self(part.0, whole.0.max(1))
    }

    pub(crate) fn is_below(self, other: Self) -> bool {
        let product = |a: i128, b: i128| {
            let (low, high) = a.unsigned_abs().carrying_mul(b.unsigned_abs(), 0);
            (high, low)
        };
        product(self.0, other.1) < product(other.0, self.1)
    }
}
