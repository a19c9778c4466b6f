//! When a key with an account will have more, if it makes no call until then.

use std::iter;

use super::pair::{Opened, Quota};
use crate::amount::Amount;
use crate::counter::Reading;
use crate::counters::Counters;
use crate::terms::Standing;
use crate::time::{Instant, NEVER};

impl Quota<'_> {
    /// The first instant at which the balance under `limit` is `needed` or more, given that
    /// `standing` has less. The balance grows only as periods end.
    pub(crate) fn balance_reaches(
        &self,
        counters: &mut impl Counters,
        standing: Standing,
        limit: Amount,
        needed: Amount,
        now: Instant,
    ) -> Instant {
        let current = self.account.period(self.policy);
        // Most denials are spared a replay: they wait for the next period, or for a top-up.
        if needed <= limit && [standing.grows_at, standing.until] == [current.end; 2] {
            return current.end;
        }
        if needed.0 > limit.0 + standing.credit && !standing.rolls_over {
            return NEVER;
        }
        let Some(Opened { handle, situation, at }) = self.open(counters, now) else { return NEVER };
        let mut books = counters.with(handle, |counter| counter.books(&situation, at));
        for &period in iter::once(&current).chain(&self.account.later) {
            books.add_idle(period, !situation.has_override);
        }
        let ends: Vec<_> = books.running().map(|book| book.running.period.end).collect();
        let has_enough = |&end: &Instant| {
            books.advance(end);
            books.standing(current.cycle).balance(limit.0) >= needed.0
        };
        ends.into_iter().find(has_enough).unwrap_or(NEVER)
    }

    /// When the next whole unit comes free, or else all of the usage has expired.
    pub(crate) fn refill_at(
        &self,
        counters: &mut impl Counters,
        standing: Standing,
        now: Instant,
    ) -> Instant {
        let reset_at = Reading::of_account(standing, self.policy, now).reset_at;
        let Some(limit) = self.policy.limit.filter(|_| standing.grows_at < standing.until) else {
            return reset_at;
        };
        let remaining = Amount(standing.balance(limit.0).max(0));
        let needed = Amount(remaining.whole_units().0 + Amount::ONE.0);
        self.balance_reaches(counters, standing, limit, needed, now).min(reset_at)
    }
}
