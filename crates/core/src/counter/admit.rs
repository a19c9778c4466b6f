//! A yes or no from one counter, without the instants that a decision reports.

use super::access::{CounterMut, Effect, too_much_debt};
use super::cells::Cells;
use super::level::Level;
use crate::amount::Amount;
use crate::error::Result;
use crate::policy::Policy;
use crate::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Allowed,
    Denied { remaining: Option<Amount> },
}

impl<C: Cells> CounterMut<'_, C> {
    /// Charges `cost` if it fits now, as [`crate::decide`] would for a lone claim with no block
    /// and no queue. An error charges nothing.
    #[inline(always)]
    pub fn admit(&mut self, policy: &Policy, cost: Amount, now: Instant) -> Result<Admission> {
        self.advance(policy, now);
        let Level::Bucket(bucket) = &mut self.counter.level else {
            return self.admit_to_window(policy, cost, now);
        };
        debug_assert!(!bucket.shaper);
        let own = self.hold.change();
        let level = bucket.level(&own);
        if policy.limit.is_some_and(|limit| level > bucket.size(Amount(limit.0 - cost.0))) {
            return Ok(Admission::Denied { remaining: policy.remaining(bucket.amount(level)) });
        }
        if cost > Amount::ZERO {
            if let (Some(rate), Some(capacity)) = (policy.rate, policy.limit)
                && bucket.slow_down(rate, capacity)
            {
                self.effect = Effect::Shrank;
            }
            bucket.has_room(cost, self.counter.at).then_some(()).ok_or_else(too_much_debt)?;
            let change = bucket.charge(&own, cost, 0);
            self.record(None, change);
        }
        Ok(Admission::Allowed)
    }

    #[inline(never)]
    fn admit_to_window(
        &mut self,
        policy: &Policy,
        cost: Amount,
        now: Instant,
    ) -> Result<Admission> {
        let (reading, fit) = self.judge(policy, now, Some(cost));
        if fit.wait_until.is_some() || policy.limit.is_some_and(|limit| limit < cost) {
            return Ok(Admission::Denied { remaining: policy.remaining(reading.used) });
        }
        if cost > Amount::ZERO {
            let cell = self.prepare(policy, cost, self.expiry(policy, now, &reading))?;
            self.charge(cost, cell, None);
        }
        Ok(Admission::Allowed)
    }
}
