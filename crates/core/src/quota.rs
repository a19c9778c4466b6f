//! A quota's two counters: its usage and its [account](crate::account).
//!
//! A key with no credit, history, overage, rollover or ids needs only the counter of usage, which has
//! the running period's sum. Once a key has an account, that takes over the sum, and all changes.

use std::rc::Rc;

use crate::account::FormerUsage;
use crate::amount::Amount;
use crate::applying::Claim;
use crate::counter::{Amendment, Booking, PlainUsage, Reading, Situation, Survey};
use crate::counters::{Counters, Handle};
use crate::decide::Act;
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
    /// No key has one, and the rule may get them if a sum will not do.
    pub may_start: bool,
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
        let usage = self.usage.map(|usage| counters.with(usage, |it| it.usage(at)));
        let situation = self.account.situation(self.policy, usage.unwrap_or_default());
        Some(Opened { handle, situation, at })
    }

    /// For a change that is no charge. What idle periods have left depends on the key's overrides,
    /// and only a whole call can tell those. So storing such periods is left to the next one.
    fn open_to_adjust(&self, counters: &mut impl Counters, now: Instant) -> Option<Opened<'a>> {
        let mut opened = self.open(counters, now)?;
        opened.situation.earlier = &[];
        // Nothing has told the running period's calls to use the account, so it must not take that over.
        if opened.situation.period.end <= opened.at {
            opened.situation.usage = opened.situation.usage.without_running_period();
        }
        Some(opened)
    }

    pub(crate) fn standing(&self, counters: &mut impl Counters, now: Instant) -> Option<Standing> {
        let Opened { handle, situation, at } = self.open(counters, now)?;
        Some(counters.with(handle, |counter| counter.standing(&situation, at)))
    }

    /// `None` if the key has no account.
    pub fn read(&self, counters: &mut impl Counters, now: Instant) -> Option<Reading> {
        Some(Reading::of_account(self.standing(counters, now)?, self.policy, now))
    }

    /// Whether a key with no account needs one for a charge: see [`crate::counter::CounterMut::outgrows_sum`].
    pub fn needs_account_for(
        &self,
        counters: &mut impl Counters,
        claim: &Claim,
        act: Act,
        now: Instant,
    ) -> bool {
        let may_start = self.account.may_start && self.account.late.is_none();
        let Some(usage) = self.usage.filter(|_| may_start) else { return false };
        counters.with(usage, |counter| {
            counter.outgrows_sum(self.policy, claim.cost, now)
                && match act {
                    Act::Peek => false,
                    Act::Consume if !claim.counts_all => counter.fits(self.policy, claim.cost, now),
                    Act::Consume | Act::Charge => true,
                }
        })
    }

    /// The same for an overrun.
    pub fn needs_account_to_amend(
        &self,
        counters: &mut impl Counters,
        amendment: &Amendment,
        now: Instant,
    ) -> bool {
        let may_start = self.account.may_start && amendment.by > Amount::ZERO;
        let Some(usage) = self.usage.filter(|_| may_start) else { return false };
        counters.with(usage, |counter| {
            let policy = counter.latest_policy(self.policy, now);
            amendment.until > counter.time(now) && counter.outgrows_sum(&policy, amendment.by, now)
        })
    }

    fn survey(&self, counters: &mut impl Counters, opened: &Opened<'_>) -> Survey {
        counters.with(opened.handle, |counter| {
            counter.advance(&Policy::ACCOUNT, opened.at);
            counter.survey(&opened.situation, opened.at)
        })
    }

    /// Has the account know what the call does. Every change comes after this.
    fn bring_up_to_date(
        &self,
        counters: &mut impl Counters,
        opened: &Opened<'_>,
    ) -> Result<Survey> {
        let mut survey = self.survey(counters, opened);
        if survey.lacking.is_empty() {
            return Ok(survey);
        }
        if let Some(usage) = self.usage.filter(|_| survey.reads_usage) {
            counters.with(usage, |counter| counter.keep_listed(0, true, opened.at));
        }
        counters.with(opened.handle, |counter| counter.add_lacking(&mut survey))?;
        Ok(survey)
    }

    /// Reports find a key, and its latest limit, by its counter of usage. So a transaction saves that
    /// too, until one has committed a charge in the same segment.
    fn keep_listed(
        &self,
        counters: &mut impl Counters,
        opened: &Opened<'_>,
        survey: &Survey,
        (posting, booking): &(Posting, Booking),
    ) {
        let (plain, period) = (opened.situation.usage, booking.terms.period);
        let Some(usage) = self.usage.filter(|_| period.end > opened.at) else { return };
        let (is_new, is_retained) = counters.with(opened.handle, |counter| {
            let was_retained = plain.is_retained() || survey.reads_usage;
            (
                !counter.is_committed(posting.label),
                was_retained && counter.reads_usage(period.cycle),
            )
        });
        if is_new || plain.listed_until() < period.end || (plain.is_retained() && !is_retained) {
            counters.with(usage, |counter| counter.keep_listed(period.end, is_retained, opened.at));
        }
    }

    /// `open_until` is until when the charge may be taken back. `None` if the key has no account.
    pub(crate) fn prepare_charge(
        &self,
        counters: &mut impl Counters,
        cost: Amount,
        open_until: Instant,
        now: Instant,
    ) -> Result<Option<AccountCharge>> {
        let Some(opened) = self.open(counters, now) else { return Ok(None) };
        let survey = self.bring_up_to_date(counters, &opened)?;
        let late = self.account.late.as_deref();
        let period = late.map_or(opened.situation.period, |late| late.period);
        let mut terms = self.account.terms(self.policy, period);
        let charge = counters.with(opened.handle, |counter| {
            if let Some(late) = late {
                counter.carry_ended(terms, late.former)?;
                // The call has today's plan and overrides, which must not change a closed bill.
                terms = counter.latest_terms(late.period, &opened.situation.usage).unwrap_or(terms);
            }
            if cost == Amount::ZERO {
                return counter.prepare_empty_charge(terms, open_until);
            }
            counter.prepare_charge(survey.open_segment, terms, cost, open_until)
        })?;
        self.keep_listed(counters, &opened, &survey, &charge);
        let standing = (late.is_none() && cost > Amount::ZERO)
            .then(|| survey.standing.after_charge(cost.0, &terms, true));
        let (posting, booking) = charge;
        Ok(Some(AccountCharge { account: opened.handle, posting, booking, standing }))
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
        let Opened { handle, at, .. } = opened;
        if amendment.by == Amount::ZERO {
            return Ok(Some(Transfer::default()));
        }
        let terms = booking.map_or(Terms::new(past.period, self.policy.limit), |it| it.terms);
        let has_ended = terms.period.end <= at;
        let survey = self.bring_up_to_date(counters, &opened)?;
        if has_ended && booking.is_none() {
            counters.with(handle, |counter| counter.carry_ended(terms, past.former))?;
        }
        if amendment.by > Amount::ZERO {
            let charge = counters.with(handle, |counter| {
                let terms =
                    counter.latest_terms(terms.period, &opened.situation.usage).unwrap_or(terms);
                counter.prepare_charge(survey.open_segment, terms, amendment.by, 0)
            })?;
            self.keep_listed(counters, &opened, &survey, &charge);
            return Ok(Some(Transfer::new(handle, [charge.0])));
        }
        let mut back = Amount(-amendment.by.0);
        // A reset or refund may have wiped an estimate before it was carried over. The counter of
        // usage can tell, unless a clearing has since replaced it.
        if let (None, Some(usage), Some(receipt)) = (booking, self.usage, &amendment.receipt)
            && !has_ended
            && (opened.situation.usage.is_running(at)
                || !counters.with(handle, |counter| counter.was_reset_in(terms.period)))
        {
            back = back.min(counters.with(usage, |counter| Amount(counter.left_of(receipt))));
        }
        let posting = counters.with(handle, |counter| match booking {
            Some(booking) => counter.prepare_return(booking, cost, back),
            None => counter.prepare_carried_return(terms.period, back, &opened.situation.usage),
        })?;
        Ok(Some(Transfer::new(handle, posting)))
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
        opened.situation.usage = opened.situation.usage.without_running_period();
        let Some(outcome) = self.bring_up_to_date(counters, &opened)?.assumed else {
            return Ok(());
        };
        // Others still hold the counter. Unless one of them is writing the outcome, keep what is final.
        if !counters.with(opened.handle, |counter| counter.may_commit(outcome.label)) {
            opened.situation.usage = opened.situation.usage.without_other_holds();
            self.bring_up_to_date(counters, &opened)?;
        }
        Ok(())
    }

    /// Comes before a reset, and returns what that frees in the account. `None` if the period's usage
    /// is not there, so that the counter of usage is to be reset.
    pub fn prepare_reset(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Result<Option<Amount>> {
        let Some(opened) = self.open_to_adjust(counters, now) else { return Ok(None) };
        if self.survey(counters, &opened).is_carrying {
            return Ok(None);
        }
        let Standing { allowance, debt, .. } = self.bring_up_to_date(counters, &opened)?.standing;
        Ok(Some(Amount(allowance + debt)))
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
        let (at, _) = self.learn_usage(counters, now)?;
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
        let (at, assumed) = self.learn_usage(counters, now)?;
        counters.with(self.account, |counter| counter.revoke(source, expires_at, &assumed, at))
    }

    /// Credit pays off the running period's overage, so the account has to know of that first. It is
    /// not replayed for this alone, so that any number of top-ups take time in line with that number.
    /// Returns the time of the change, and the lines that the account has to assume.
    fn learn_usage(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Result<(Instant, Vec<Posting>)> {
        let (mut latest, mut assumed) = (now, Vec::new());
        for quota in self.quotas {
            let Some(opened) = quota.open_to_adjust(counters, now) else { continue };
            if !counters.with(opened.handle, |it| it.knows(&opened.situation, opened.at)) {
                assumed.extend(quota.bring_up_to_date(counters, &opened)?.assumed);
            }
            latest = latest.max(opened.at);
        }
        Ok((latest, assumed))
    }
}
