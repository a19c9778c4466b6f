//! A quota's two counters, changed together: its usage and its [account](crate::account).
//!
//! The counter of usage has all that the running period was charged. That is all there is to a
//! key with no credit, history, overage, rollover or ids. Once a key has an account, that gives the answers. It
//! starts with what the counter of usage had by then.

use std::rc::Rc;

use crate::account::FormerUsage;
use crate::amount::Amount;
use crate::counter::{Amendment, Booking, PlainUsage, Reading, Situation};
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::line::Posting;
use crate::policy::{Policy, Shape};
use crate::terms::{BillingPeriod, CreditSource, CreditTerms, Standing, Terms};
use crate::time::{Instant, NEVER};

/// A calendar quota's period, and those before it whose allowance may have rolled over into it or
/// into the one before, oldest first.
#[derive(Debug)]
pub struct Periods {
    pub current: BillingPeriod,
    pub earlier: Vec<BillingPeriod>,
}

/// How an override has changed a limit.
#[derive(Debug, Clone, Copy)]
pub struct Scaling {
    /// The limit without it.
    pub plan_limit: Option<Amount>,
    pub until: Instant,
    /// The key alone leads to the override.
    pub follows_from_key: bool,
}

/// A period that is over, and that a late event or a settlement charges.
#[derive(Debug, Clone, Copy)]
pub struct PastPeriod {
    pub period: BillingPeriod,
    pub former: Option<FormerUsage>,
}

/// What a call knows of a key's account.
#[derive(Debug, Clone, Default)]
pub struct Account {
    /// Set if any key of the rule may have one.
    pub handle: Option<Handle>,
    /// The key needs one even if it has no credit.
    pub is_required: bool,
    /// When the rule was cleared, oldest first. The counter of usage came after the last.
    pub clearings: Option<Rc<[Instant]>>,
    pub periods: Option<Rc<Periods>>,
    pub scaling: Option<Scaling>,
    /// Set if the call charges the period before.
    pub late: Option<Box<PastPeriod>>,
    /// Filled in for a charge that may be taken back.
    pub booking: Option<Box<Booking>>,
}

impl Account {
    pub fn period(&self, policy: &Policy) -> BillingPeriod {
        if let Some(periods) = &self.periods {
            return periods.current;
        }
        let (start, end) = policy.period.unwrap_or((0, NEVER));
        let cycle = if let Shape::Quota { period } = policy.shape { period } else { None };
        BillingPeriod::new(cycle, start, end)
    }

    fn terms(&self, policy: &Policy, period: BillingPeriod) -> Terms {
        let terms = Terms::new(period, policy.limit);
        let Some(Scaling { plan_limit, until, .. }) = self.scaling else { return terms };
        let plan_limit = Terms::new(period, plan_limit).limit;
        Terms { plan_limit, override_until: until.min(NEVER), ..terms }
    }

    pub fn situation(&self, policy: &Policy, usage: PlainUsage) -> Situation<'_> {
        Situation {
            period: self.period(policy),
            earlier: self.periods.as_ref().map_or(&[], |periods| &periods.earlier),
            has_override: self.scaling.is_some(),
            clearings: self.clearings.as_deref().unwrap_or_default(),
            usage,
        }
    }
}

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

/// A charge of an account that can no longer fail.
pub(crate) struct AccountCharge {
    pub account: Handle,
    pub posting: Posting,
    pub booking: Booking,
    /// The standing afterwards, unless it has to be read anew.
    pub standing: Option<Standing>,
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

/// One key under one policy.
#[derive(Clone, Copy)]
pub struct Quota<'a> {
    pub policy: &'a Policy,
    pub usage: Option<Handle>,
    pub account: &'a Account,
}

/// An account that is in use, as of the later of its time and that of the counter of usage.
struct Opened<'a> {
    handle: Handle,
    situation: Situation<'a>,
    at: Instant,
}

impl<'a> Quota<'a> {
    /// The time at which a call made at `now` is judged.
    pub fn time(&self, counters: &mut impl Counters, now: Instant) -> Instant {
        let handles = self.usage.into_iter().chain(self.account.handle);
        handles.fold(now, |at, handle| counters.with(handle, |counter| counter.time(at)))
    }

    fn open(&self, counters: &mut impl Counters, now: Instant) -> Option<Opened<'a>> {
        let (handle, at) = (self.account.handle?, self.time(counters, now));
        if !self.account.is_required && !counters.with(handle, |counter| counter.is_open(at)) {
            return None;
        }
        let usage = self.usage.map(|usage| counters.with(usage, |it| it.usage(self.policy, at)));
        let situation = self.account.situation(self.policy, usage.unwrap_or_default());
        Some(Opened { handle, situation, at })
    }

    /// For a change that is no charge. What idle periods have left depends on the key's overrides,
    /// and only a whole call can tell those. So storing such periods is left to the next one.
    fn open_to_adjust(&self, counters: &mut impl Counters, now: Instant) -> Option<Opened<'a>> {
        let opened = self.open(counters, now)?;
        Some(Opened { situation: Situation { earlier: &[], ..opened.situation }, ..opened })
    }

    pub(crate) fn standing(&self, counters: &mut impl Counters, now: Instant) -> Option<Standing> {
        let Opened { handle, situation, at } = self.open(counters, now)?;
        Some(counters.with(handle, |counter| counter.standing(&situation, at)))
    }

    /// `None` if the key has no account.
    pub fn read(&self, counters: &mut impl Counters, now: Instant) -> Option<Reading> {
        Some(Reading::of_account(self.standing(counters, now)?, self.policy, now))
    }

    /// `open_until` is until when the charge may be taken back.
    pub(crate) fn prepare_charge(
        &self,
        counters: &mut impl Counters,
        cost: Amount,
        open_until: Instant,
        now: Instant,
    ) -> Result<Option<AccountCharge>> {
        let Some(Opened { handle, situation, at }) = self.open(counters, now) else {
            return Ok(None);
        };
        let late = self.account.late.as_deref();
        let mut terms =
            self.account.terms(self.policy, late.map_or(situation.period, |it| it.period));
        counters.with(handle, |counter| {
            let survey = counter.bring_up_to_date(&situation, at)?;
            if let Some(late) = late {
                counter.carry_ended(terms, late.former)?;
                // The call has today's plan and overrides, which must not change a closed bill.
                terms = counter.latest_terms(late.period).unwrap_or(terms);
            }
            if cost == Amount::ZERO {
                let (posting, booking) = counter.prepare_empty_charge(terms, open_until)?;
                return Ok(Some(AccountCharge {
                    account: handle,
                    posting,
                    booking,
                    standing: None,
                }));
            }
            let (posting, booking) =
                counter.prepare_charge(survey.open_segment, terms, cost, open_until)?;
            let standing =
                late.is_none().then(|| survey.standing.after_charge(cost.0, &terms, true));
            Ok(Some(AccountCharge { account: handle, posting, booking, standing }))
        })
    }

    /// Comes before the counter of usage is amended. An overrun is a new charge, under the
    /// period's latest limit. What comes back is taken off the charge where it stands.
    pub fn prepare_correction(
        &self,
        counters: &mut impl Counters,
        correction: &Correction<'_>,
        now: Instant,
    ) -> Result<Transfer> {
        let &Correction { amendment, cost, booking, period: past } = correction;
        if amendment.by == Amount::ZERO {
            return Ok(Transfer::default());
        }
        let Some(Opened { handle, situation, at }) = self.open_to_adjust(counters, now) else {
            return Ok(Transfer::default());
        };
        let terms = booking.map_or(Terms::new(past.period, self.policy.limit), |it| it.terms);
        let has_ended = terms.period.end <= at;
        let mut back = Amount(-amendment.by.0);
        // A reset or refund may have wiped an estimate before it was carried over.
        if let (None, Some(usage), Some(receipt)) = (booking, self.usage, &amendment.receipt)
            && !has_ended
            && !counters.with(handle, |counter| counter.was_reset_in(terms.period))
        {
            back = back.min(counters.with(usage, |counter| Amount(counter.left_of(receipt))));
        }
        let posting = counters.with(handle, |counter| {
            let survey = counter.bring_up_to_date(&situation, at)?;
            if has_ended && booking.is_none() {
                counter.carry_ended(terms, past.former)?;
            }
            if amendment.by > Amount::ZERO {
                let terms = counter.latest_terms(terms.period).unwrap_or(terms);
                let charge = counter.prepare_charge(survey.open_segment, terms, amendment.by, 0)?;
                return Ok(Some(charge.0));
            }
            match booking {
                Some(booking) => counter.prepare_return(booking, cost, back),
                None => counter.prepare_carried_return(terms.period, back),
            }
        })?;
        Ok(Transfer::new(handle, posting))
    }

    /// Comes before the counter of usage is refunded.
    pub fn prepare_refund(
        &self,
        counters: &mut impl Counters,
        amount: Amount,
        now: Instant,
    ) -> Result<Transfer> {
        let Some(Opened { handle, situation, at }) = self.open_to_adjust(counters, now) else {
            return Ok(Transfer::default());
        };
        counters.with(handle, |counter| {
            counter.bring_up_to_date(&situation, at)?;
            Ok(Transfer::new(handle, counter.prepare_refund(situation.period, amount)?))
        })
    }
}

/// Does all that can fail of resetting an account.
pub fn prepare_reset(
    counters: &mut impl Counters,
    account: Handle,
    now: Instant,
) -> Result<Transfer> {
    counters.with(account, |counter| {
        let posting = counter.is_open(now).then(|| counter.prepare_reset(now)).transpose()?;
        Ok(Transfer::new(account, posting))
    })
}

/// Changes a key's credit. `quotas` has the key under each length of period that it can have.
pub struct KeyQuotas<'a> {
    pub account: Handle,
    pub quotas: &'a [Quota<'a>],
}

impl KeyQuotas<'_> {
    pub fn top_up(
        &self,
        counters: &mut impl Counters,
        grant: CreditTerms,
        amount: Amount,
        now: Instant,
    ) -> Result<()> {
        let at = self.learn_usage(counters, now)?;
        counters.with(self.account, |counter| counter.top_up(grant, amount, at))
    }

    /// Makes the credit expire now, and returns what was left of it. `None` if it is not live.
    pub fn revoke(
        &self,
        counters: &mut impl Counters,
        source: CreditSource,
        expires_at: Instant,
        now: Instant,
    ) -> Result<Option<Amount>> {
        let at = self.learn_usage(counters, now)?;
        counters.with(self.account, |counter| counter.revoke(source, expires_at, at))
    }

    /// Credit pays off the running period's overage, so the account has to know of that first.
    fn learn_usage(&self, counters: &mut impl Counters, now: Instant) -> Result<Instant> {
        let mut latest = now;
        for quota in self.quotas {
            let Some(Opened { handle, situation, at }) = quota.open_to_adjust(counters, now) else {
                continue;
            };
            counters.with(handle, |counter| counter.learn_usage(&situation, at))?;
            latest = latest.max(at);
        }
        Ok(latest)
    }
}
