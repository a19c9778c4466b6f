//! A rule that applies to a call: what it asks, of which counters, and its answer.

use crate::accounts::Accounts;
use crate::amount::Amount;
use crate::counter::{Reading, Receipt};
use crate::counters::Handle;
use crate::policy::Policy;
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
    /// Only a quota has any.
    pub accounts: Accounts,
    /// Filled in by [`crate::decide`].
    pub verdict: Verdict,
}

impl<T> Applying<T> {
    pub fn new(resolved: T, claim: Claim) -> Self {
        let (accounts, verdict) = (Accounts::default(), Verdict::unlimited(0));
        Self { resolved, claim, usage: None, block: None, accounts, verdict }
    }
}

/// What one applying rule asks of its counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub policy: Policy,
    pub cost: Amount,
    pub block_for: Option<Span>,
    pub shadow: bool,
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
    /// The credit that the key has left, which the reading's `remaining` includes.
    pub credit: Amount,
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
            credit: Amount::ZERO,
            available_at: now,
            blocked_until: None,
            charged_until: now,
            refill_at: now,
            receipt: None,
        }
    }

    pub(crate) fn block(&mut self, until: Instant) {
        self.blocked_until = Some(until);
        self.available_at = self.available_at.max(until);
        self.refill_at = self.available_at;
        self.reading.block(until);
    }
}
