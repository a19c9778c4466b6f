//! A yes or no from one counter, without the instants that a decision reports.

use super::Level;
use super::tally::{Tally, too_much_debt};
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
        let charges = cost > Amount::ZERO;
        if let Level::Bucket(bucket) = &mut self.counter.level {
            debug_assert!(!bucket.shaper);
            let own = self.hold.change();
            let level = bucket.level(&own);
            if room.is_some_and(|room| level > bucket.size(room)) {
                return denied(bucket.amount(level));
            }
            if charges {
                bucket.has_room(bucket.size(cost)).then_some(()).ok_or_else(too_much_debt)?;
                let change = bucket.charge(&own, cost, 0);
                self.record(None, change);
            }
            return Ok(Admission::Allowed);
        }
        let (reading, fit) = self.judge(policy, now, Some(cost));
        if fit.wait_until.is_some() || room.is_some_and(|room| room < Amount::ZERO) {
            return denied(reading.used);
        }
        if charges {
            let cell = self.prepare(policy, cost, policy.expiry(self.time(now)))?;
            self.charge(cost, cell, None);
        }
        Ok(Admission::Allowed)
    }
}
