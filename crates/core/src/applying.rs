//! A rule that applies to a call: what it asks, of which counters, and its answer.

use crate::amount::Amount;
use crate::counter::{Reading, Receipt};
use crate::counters::Handle;
use crate::policy::{LatestLimit, Policy};
use crate::quota::{Account, Quota};
use crate::terms::Standing;
use crate::time::{Instant, Span};

/// A call is a list of these, in the order of its rules.
pub struct Applying<T> {
    /// What the caller knows of the rule, such as its name and key.
    pub resolved: T,
    pub claim: Claim,
    /// The counter of usage. An unlimited rule has none.
    pub usage: Option<Handle>,
    /// The counter of blocks. A rule whose keys cannot be blocked has none.
    pub block: Option<Handle>,
    /// Only a quota has one.
    pub account: Account,
    /// Filled in by [`crate::decide`].
    pub verdict: Verdict,
}

impl<T> Applying<T> {
    pub fn new(resolved: T, claim: Claim) -> Self {
        let (account, verdict) = (Account::default(), Verdict::unlimited(0));
        Self { resolved, claim, usage: None, block: None, account, verdict }
    }

    pub fn quota(&self) -> Quota<'_> {
        Quota { policy: &self.claim.policy, usage: self.usage, account: &self.account }
    }

    /// What reports need of the limit, to put it under the overrides of a later time.
    pub fn latest_limit(&self) -> Option<LatestLimit> {
        let (amount, is_scaled) = match self.account.scaling {
            Some(scaling) if scaling.follows_from_key => (scaling.plan_limit, false),
            scaling => (self.claim.policy.limit, scaling.is_some()),
        };
        amount.map(|amount| LatestLimit { amount, is_scaled })
    }

    /// Whether the rule lets its call be charged to it.
    pub fn takes_charge(&self) -> bool {
        self.verdict.reason.is_none() || self.claim.counts_all
    }

    /// Whether the rule is charged if its call is. An account has to know even of an estimate of 0.
    pub(crate) fn is_due(&self, is_estimate: bool) -> bool {
        let is_awaited = is_estimate && self.account.handle.is_some();
        self.takes_charge() && (self.claim.cost > Amount::ZERO || is_awaited)
    }
}

/// What one applying rule asks of its counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub policy: Policy,
    pub cost: Amount,
    pub block_for: Option<Span>,
    pub shadow: bool,
    /// It counts even what it would deny. A paused quota does, since people are billed by it.
    pub counts_all: bool,
}

impl Claim {
    /// That of a rule which is enforced, and blocks nobody.
    pub fn new(policy: Policy, cost: Amount) -> Self {
        Self { policy, cost, block_for: None, shadow: false, counts_all: false }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Limit,
    Blocked,
    /// The cost can never fit.
    Cost,
    /// Of a whole call, not of one rule.
    Banned,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Blocked => "blocked",
            Self::Cost => "cost",
            Self::Banned => "banned",
        }
    }
}

/// One rule's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    /// Why the rule denies, if it does.
    pub reason: Option<Reason>,
    pub reading: Reading,
    /// Set if the key has an account. The reading follows from it.
    pub(crate) standing: Option<Standing>,
    pub available_at: Instant,
    pub blocked_until: Option<Instant>,
    /// Until when this call's charge counts.
    pub charged_until: Instant,
    /// When more of the limit comes free.
    pub refill_at: Instant,
    /// Set if the charge is an estimate, of which some may come back.
    pub receipt: Option<Receipt>,
}

impl Verdict {
    /// That of a rule with no limit.
    pub(crate) fn unlimited(now: Instant) -> Self {
        let reading = Reading::unlimited(now);
        Self {
            reason: None,
            reading,
            standing: None,
            available_at: now,
            blocked_until: None,
            charged_until: now,
            refill_at: now,
            receipt: None,
        }
    }

    /// If the key has an account, the credit that is left. The reading's `remaining` includes it.
    pub fn credit(&self) -> Option<Amount> {
        self.standing.map(|standing| Amount(standing.credit))
    }

    pub(crate) fn block(&mut self, until: Instant) {
        self.blocked_until = Some(until);
        self.available_at = self.available_at.max(until);
        self.refill_at = self.available_at;
        self.reading.block(until);
    }
}
