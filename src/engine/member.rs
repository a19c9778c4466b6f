//! A rule of a rule set in use: its counters and its statistics.

use std::cell::{Cell, OnceCell};

use rate_limit_core::rule::{Resolved, Rule, Storage};
use rate_limit_core::time::Instant;
use rate_limit_core::{Applying, Identity, Shape};

use crate::catalog::DefinedRule;
use crate::ledger::stats::{Outcome, RuleName, Stats};
use crate::ledger::{Placement, Target};
use crate::pg::Postgres;
use crate::shmem::Pin;
use crate::store::RuleIdentity;

/// No call has this key. Its counters say whether any other key may have a block, or an account.
pub(super) const ANY_KEY: &str = "";

pub type ApplyingRule<'a> = Applying<Resolved<'a, Postgres, Member>>;

pub struct Member {
    pub rule: Rule<Postgres>,
    /// The rule set that defines the rule.
    pub rule_set: String,
    pub identity: RuleIdentity,
    /// The database's `announcements`, and until when [`ANY_KEY`] was blocked as of that.
    pub(super) blocks: Cell<Option<(u32, Instant)>>,
    /// Likewise, until when it had an account.
    pub(super) accounts: Cell<Option<(u32, Instant)>>,
    /// Likewise, until when a transaction has committed that it has one.
    pub(super) confirmed_accounts: Cell<Option<(u32, Instant)>>,
    /// See [`Rule::needs_accounts`].
    pub(super) needs_accounts: bool,
    pub(super) stats: OnceCell<Pin<Stats>>,
}

impl From<DefinedRule> for Member {
    fn from(DefinedRule { rule, rule_set, identity }: DefinedRule) -> Self {
        Self {
            needs_accounts: rule.needs_accounts(),
            rule,
            rule_set,
            identity,
            blocks: Cell::new(None),
            accounts: Cell::new(None),
            confirmed_accounts: Cell::new(None),
            stats: OnceCell::new(),
        }
    }
}

impl AsRef<Rule<Postgres>> for Member {
    fn as_ref(&self) -> &Rule<Postgres> {
        &self.rule
    }
}

impl Member {
    pub(super) fn stored_name(&self) -> RuleName<'_> {
        (self.identity.set(), &self.identity.rule)
    }

    pub(super) fn target<'a>(&'a self, key: &'a str, shape: Shape) -> Target<'a> {
        let storage = self.storage(shape);
        let logs_debt =
            self.identity.storages.is_default && storage == Storage::Unlogged && shape.is_bucket();
        let may_be_elsewhere = self.identity.has_moved(shape) || logs_debt;
        Target {
            identity: self.identity.counter(key, shape),
            placement: Placement { storage, may_be_elsewhere, logs_debt },
        }
    }

    /// Where the rule keeps its counters of this shape.
    pub fn storage(&self, shape: Shape) -> Storage {
        self.identity.storage(shape)
    }

    /// Whether the rule, as it is now, could use this counter.
    pub(super) fn owns(&self, counter: &Identity<'_>) -> bool {
        self.identity.counter(counter.key, counter.shape) == *counter
            && self.rule.can_have(counter.shape)
    }

    pub(super) fn count(&self, outcome: Outcome) {
        if let Some(stats) = self.stats.get() {
            stats.fixed().count(outcome);
        }
    }
}
