//! Reading a key's two counters together, and keeping each up to date with the other.

use std::rc::Rc;

use crate::account::FormerUsage;
use crate::amount::Amount;
use crate::counter::{Booking, PlainUsage, Reading, Situation, Survey};
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::line::Posting;
use crate::policy::{Policy, Shape};
use crate::terms::{BillingPeriod, Standing, Terms};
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
    /// If the key has none, it may get one when a sum will not do.
    pub may_start: bool,
    /// When the rule was cleared, oldest first. The counter of usage came after the last.
    pub clearings: Option<Rc<[Instant]>>,
    pub periods: Option<Rc<Periods>>,
    /// The periods after those, if the cost may have to wait for them to roll over.
    pub later: Vec<BillingPeriod>,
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

    pub(super) fn terms(&self, policy: &Policy, period: BillingPeriod) -> Terms {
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

/// One key under one policy.
#[derive(Clone, Copy)]
pub struct Quota<'a> {
    pub policy: &'a Policy,
    pub usage: Option<Handle>,
    pub account: &'a Account,
}

/// An account that is in use, as of the later of its time and that of the counter of usage.
pub(super) struct Opened<'a> {
    pub handle: Handle,
    pub situation: Situation<'a>,
    pub at: Instant,
}

impl<'a> Quota<'a> {
    /// The time at which a call made at `now` is judged.
    pub fn time(&self, counters: &mut impl Counters, now: Instant) -> Instant {
        let handles = self.usage.into_iter().chain(self.account.handle);
        handles.fold(now, |at, handle| counters.with(handle, |counter| counter.time(at)))
    }

    fn account_in_use(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Option<(Handle, Instant)> {
        let (handle, at) = (self.account.handle?, self.time(counters, now));
        let is_used = self.account.is_required || counters.with(handle, |it| it.is_open(at));
        is_used.then_some((handle, at))
    }

    /// The counter of usage, if the key has no account and may get one.
    pub(crate) fn lone_sum(&self, counters: &mut impl Counters, now: Instant) -> Option<Handle> {
        self.usage
            .filter(|_| self.account.may_start && self.account_in_use(counters, now).is_none())
    }

    pub(super) fn open(&self, counters: &mut impl Counters, now: Instant) -> Option<Opened<'a>> {
        let (handle, at) = self.account_in_use(counters, now)?;
        let usage = self.usage.map(|usage| counters.with(usage, |it| it.usage(at)));
        let situation = self.account.situation(self.policy, usage.unwrap_or_default());
        Some(Opened { handle, situation, at })
    }

    /// For a change that is no charge. What idle periods have left depends on the key's overrides,
    /// and only a whole call can tell those. So storing such periods is left to the next one.
    pub(super) fn open_to_adjust(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Option<Opened<'a>> {
        let mut opened = self.open(counters, now)?;
        opened.situation.earlier = &[];
        // Nothing has told the running period's calls to use the account, so it must not take that over.
        if opened.situation.period.end <= opened.at {
            opened.situation.usage.carry_nothing();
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

    /// Has the account know what the call does. Every change comes after this.
    pub(super) fn bring_up_to_date(
        &self,
        counters: &mut impl Counters,
        opened: &Opened<'_>,
    ) -> Result<Survey> {
        let mut survey = counters.with(opened.handle, |counter| {
            counter.advance(&Policy::ACCOUNT, opened.at);
            counter.survey(&opened.situation, opened.at)
        });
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
    pub(super) fn keep_listed(
        &self,
        counters: &mut impl Counters,
        opened: &Opened<'_>,
        survey: &Survey,
        (posting, booking): &(Posting, Booking),
    ) {
        let (plain, period) = (&opened.situation.usage, booking.terms.period);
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
}
