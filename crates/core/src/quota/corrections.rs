//! Changing what a key's account has been charged: settlements, refunds and resets.

use super::pair::{Opened, PastPeriod, Quota};
use crate::amount::Amount;
use crate::counter::{Amendment, Booking};
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::line::Posting;
use crate::terms::Terms;
use crate::time::Instant;

/// A change of an account that can no longer fail.
#[derive(Default)]
pub struct Transfer(Vec<(Handle, Posting)>);

impl Transfer {
    fn new(account: Handle, postings: impl IntoIterator<Item = Posting>) -> Self {
        Self(postings.into_iter().map(|posting| (account, posting)).collect())
    }

    pub fn apply(self, counters: &mut impl Counters) {
        for (account, posting) in self.0 {
            counters.with(account, |counter| counter.post(&posting));
        }
    }
}

/// A change, up or down, of an earlier charge.
pub struct Correction<'a> {
    pub amendment: &'a Amendment,
    /// What the charge has been until now.
    pub cost: Amount,
    /// It has none if it was made before the key had an account.
    pub booking: Option<&'a Booking>,
    pub period: PastPeriod,
}

impl Quota<'_> {
    /// Whether a key with no account needs one for an overrun, since a sum will not do.
    pub fn needs_account_to_amend(
        &self,
        counters: &mut impl Counters,
        amendment: &Amendment,
        now: Instant,
    ) -> bool {
        let usage = self.lone_sum(counters, now).filter(|_| amendment.by > Amount::ZERO);
        let Some(usage) = usage else { return false };
        counters.with(usage, |counter| {
            let policy = counter.latest_policy(self.policy, now);
            let &Amendment { until, by, .. } = amendment;
            until > counter.time(now) && counter.outgrows_sum(&policy, by, until, now)
        })
    }

    /// An overrun is a new charge, under the period's latest limit. What comes back is taken off the
    /// charge where it stands. `None` if the key has no account.
    pub fn prepare_correction(
        &self,
        counters: &mut impl Counters,
        correction: &Correction<'_>,
        now: Instant,
    ) -> Result<Option<Transfer>> {
        let &Correction { amendment, cost, booking, period: past } = correction;
        let Some(opened) = self.open_to_adjust(counters, now) else { return Ok(None) };
        let (handle, back) = (opened.handle, Amount(-amendment.by.0));
        if back == Amount::ZERO {
            return Ok(Some(Transfer::default()));
        }
        let terms = booking.map_or(Terms::new(past.period, self.policy.limit), |it| it.terms);
        // Only a booking keeps its period open for as long as it lasts.
        if booking.is_none() {
            counters.with(handle, |counter| counter.check_not_closed(terms.period))?;
        }
        let survey = self.bring_up_to_date(counters, &opened)?;
        if back > Amount::ZERO {
            let postings = match booking {
                Some(booking) => Vec::from_iter(
                    counters.with(handle, |it| it.prepare_return(booking, cost, back))?,
                ),
                None => self.prepare_unbooked_return(counters, &opened, correction, terms)?,
            };
            return Ok(Some(Transfer::new(handle, postings)));
        }
        let charge = counters.with(handle, |counter| {
            if booking.is_none() && terms.period.end <= opened.at {
                counter.carry_ended(terms, past.former)?;
            }
            let terms =
                counter.latest_terms(terms.period, &opened.situation.usage).unwrap_or(terms);
            counter.prepare_charge(survey.open_segment, terms, amendment.by, 0)
        })?;
        self.keep_listed(counters, &opened, &survey, &charge);
        Ok(Some(Transfer::new(handle, [charge.0])))
    }

    /// For a charge from before the account, which is somewhere in what was carried over.
    fn prepare_unbooked_return(
        &self,
        counters: &mut impl Counters,
        Opened { handle, situation, at }: &Opened<'_>,
        &Correction { amendment, period: past, .. }: &Correction<'_>,
        terms: Terms,
    ) -> Result<Vec<Posting>> {
        let (own, due) = (past.period, -amendment.by.0);
        let (period, is_carried) = counters.with(*handle, |counter| {
            let period = counter.carried_into(own, amendment.until);
            if period == own && own.end <= *at {
                counter.carry_ended(terms, past.former)?;
            } else if period == own {
                counter.carry_spent(terms)?;
            }
            Ok((period, counter.carried_in(period).is_some()))
        })?;
        // A reset or refund may have wiped the estimate before it was carried over. The counter of
        // usage can tell, unless it is gone: it was cleared, or 0.2.0 had credit pay for everything.
        let mut back = due;
        if let (Some(usage), Some(receipt)) = (self.usage, &amendment.receipt)
            && period.end > *at
            && (situation.usage.is_running(*at) || !is_carried)
        {
            back = back.min(counters.with(usage, |counter| counter.left_of(receipt)));
        }
        counters.with(*handle, |counter| {
            let posting = counter.prepare_carried_return(period, Amount(back), &situation.usage)?;
            let (mut postings, returned) =
                (Vec::from_iter(posting), posting.map_or(0, |it| it.amount));
            if past.former.is_none() {
                return Ok(postings);
            }
            // What a refund has taken of it is off the history already.
            let refunded =
                counter.carried_in(period).map_or(0, |it| it.refunded).min(back - returned);
            postings.extend(counter.prepare_former_return(own, due - returned - refunded)?);
            if period != own {
                postings.extend(counter.prepare_shared_return(own, period, returned)?);
            }
            Ok(postings)
        })
    }

    /// `None` if the key has no account.
    pub fn prepare_refund(
        &self,
        counters: &mut impl Counters,
        amount: Amount,
        now: Instant,
    ) -> Result<Option<Transfer>> {
        let Some(opened) = self.open_to_adjust(counters, now) else { return Ok(None) };
        self.bring_up_to_date(counters, &opened)?;
        let Opened { handle, situation, .. } = opened;
        let postings = counters.with(handle, |it| it.prepare_refund(&situation, amount))?;
        Ok(Some(Transfer::new(handle, postings)))
    }

    /// Has the account write down what it reads from a counter of usage that is about to go.
    pub fn write_outcome(&self, counters: &mut impl Counters, now: Instant) -> Result<()> {
        let Some(mut opened) = self.open_to_adjust(counters, now) else { return Ok(()) };
        opened.situation.usage.carry_nothing();
        let assumed = self.bring_up_to_date(counters, &opened)?.assumed;
        let Some(outcome) = assumed.first() else { return Ok(()) };
        // Others still hold the counter. One that is writing the outcome may yet be rolled back.
        if counters.with(opened.handle, |counter| counter.may_commit(outcome.label)) {
            return counters.with(opened.handle, |counter| {
                let usage = &opened.situation.usage;
                assumed.iter().try_for_each(|it| counter.carry_final(it, usage))
            });
        }
        opened.situation.usage.drop_other_holds();
        self.bring_up_to_date(counters, &opened).map(drop)
    }

    /// Comes before a reset, and returns what that frees in the account. `None` if the key has none.
    pub fn prepare_reset(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Result<Option<Amount>> {
        let Some(opened) = self.open_to_adjust(counters, now) else { return Ok(None) };
        Ok(Some(Amount(self.bring_up_to_date(counters, &opened)?.standing.used())))
    }
}

/// Does all that can fail of resetting an account, after [`Quota::prepare_reset`] for each cycle.
pub fn prepare_reset(
    counters: &mut impl Counters,
    account: Handle,
    now: Instant,
) -> Result<Transfer> {
    Ok(Transfer::new(account, counters.with(account, |counter| counter.prepare_reset(now))?))
}
