//! When a key with an account will have more, if it makes no call until then.

use std::iter;

use super::pair::{Opened, Periods, Quota};
use crate::amount::Amount;
use crate::counters::Counters;
use crate::terms::{BillingPeriod, Standing};
use crate::time::{Instant, NEVER};

impl Quota<'_> {
    /// The first instant at which the balance under `limit` is `needed` or more, given that
    /// `standing` has less. It grows only as periods end.
    pub(crate) fn balance_reaches(
        &self,
        counters: &mut impl Counters,
        standing: Standing,
        limit: Amount,
        needed: Amount,
        now: Instant,
    ) -> Instant {
        let current = self.account.period(self.policy);
        // Most denials wait for the next period's allowance, and are spared a replay.
        if needed <= limit && [standing.first_until, standing.until] == [current.end; 2] {
            return current.end;
        }
        let Some(Opened { handle, situation, at }) = self.open(counters, now) else { return NEVER };
        let mut books = counters.with(handle, |counter| counter.books(&situation, at));
        let later = self.account.periods.iter().flat_map(|periods| periods.later());
        for period in iter::once(current).chain(later) {
            books.add_idle(period, !situation.has_override);
        }
        let ends: Vec<_> =
            books.running_in(current.cycle).map(|book| book.running.period.end).collect();
        let has_enough = |&end: &Instant| {
            books.advance(end);
            books.standing(current.cycle).balance(limit.0) >= needed.0
        };
        ends.into_iter().find(has_enough).unwrap_or(NEVER)
    }

    /// When the next whole unit comes free, if that is before all of the usage has expired.
    pub(crate) fn early_refill(
        &self,
        counters: &mut impl Counters,
        standing: Standing,
        now: Instant,
    ) -> Option<Instant> {
        let limit = self.policy.limit.filter(|_| standing.first_until < standing.until)?;
        let remaining = Amount(standing.balance(limit.0).max(0));
        let needed = Amount(remaining.whole_units().0 + Amount::ONE.0);
        Some(self.balance_reaches(counters, standing, limit, needed, now))
    }
}

impl Periods {
    /// The periods that the current one rolls over into. Each ends as an earlier one's credit expires.
    /// Their own credit outlasts them all, so its expiry is left out.
    fn later(&self) -> impl Iterator<Item = BillingPeriod> {
        let current = self.current;
        let expiries = self.earlier.iter().chain([&self.current]).map(|it| it.rolls_until);
        expiries.filter(move |&end| end > current.end).scan(current.end, move |start, end| {
            let start = std::mem::replace(start, end);
            Some(BillingPeriod {
                rolls_until: NEVER,
                ..BillingPeriod::new(current.cycle, start, end)
            })
        })
    }
}
