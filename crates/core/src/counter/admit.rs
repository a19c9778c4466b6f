//! A yes or no from one counter, without the instants that a decision reports.

use super::Level;
use super::tally::Tally;
use crate::amount::Amount;
use crate::error::Result;
use crate::policy::Policy;
use crate::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Allowed,
    Denied { remaining: Option<Amount> },
}

impl<R: Copy + PartialEq> Tally<'_, R> {
    /// Charges `cost` if it fits now, as [`crate::decide`] would for a lone claim with no block
    /// and no queue. An error charges nothing.
    pub fn admit(&mut self, policy: &Policy, cost: Amount, now: Instant) -> Result<Admission> {
        self.advance(policy, now);
        let room = policy.limit.map(|limit| Amount(limit.0 - cost.0));
        let denied = |used| Ok(Admission::Denied { remaining: policy.remaining(used) });
        let cell = match &self.counter.level {
            Level::Bucket(bucket) => {
                let level = bucket.level(&self.hold.change());
                if room.is_some_and(|room| level > bucket.size(room)) {
                    return denied(bucket.amount(level));
                }
                (cost > Amount::ZERO).then(|| self.check_room(cost).map(|()| None))
            }
            Level::Window(_) => {
                let (reading, fit) = self.judge(policy, now, Some(cost));
                if fit.wait_until.is_some() || room.is_some_and(|room| room < Amount::ZERO) {
                    return denied(reading.used);
                }
                (cost > Amount::ZERO)
                    .then(|| self.prepare(policy, cost, policy.expiry(self.time(now))))
            }
        };
        if let Some(cell) = cell.transpose()? {
            self.charge(cost, cell, None);
        }
        Ok(Admission::Allowed)
    }
}
