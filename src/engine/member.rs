//! A rule of a rule set in use: its counters, its blocks and its statistics.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::{Counts, Rule, Storage};
use rate_limit_core::time::{Instant, Span};
use rate_limit_core::{Counters, HeldBy, Identity, Policy, Result, Shape};

use super::clock::Clock;
use super::counters::{Intent, PinnedCounters};
use crate::catalog::{DefinedRule, Storages};
use crate::flush;
use crate::ledger::stats::{Outcome, RuleName, Stats};
use crate::ledger::{Database, Placement, TRANSACTION, Target};
use crate::pg::{Postgres, session};
use crate::shmem::Pin;
use crate::store::generations::{StoredNames, counted_for, never_cleared};

/// No call has this key. Its block lasts at least as long as any other of the rule's.
pub(super) const ANY_KEY: &str = "";

pub struct Member {
    pub rule: Rule<Postgres>,
    /// The rule set that defines the rule.
    pub rule_set: String,
    pub stored: StoredNames,
    /// The name that the rule's statistics are stored under, and its counters until it is cleared.
    pub stored_rule: String,
    /// The name that its counters are stored under.
    pub counted_as: String,
    /// The same for its credit and history, which outlive a clearing.
    accounts_as: String,
    pub storages: Storages,
    /// The database's `block_version`, and until when [`ANY_KEY`] was blocked as of that.
    blocks: Cell<Option<(u32, Instant)>>,
    /// Likewise, whether [`ANY_KEY`] had credit.
    pub(super) has_credit: Cell<Option<(u32, bool)>>,
    pub(super) stats: OnceCell<Pin<Stats>>,
}

impl From<DefinedRule> for Member {
    fn from(DefinedRule { rule, rule_set, stored, storages }: DefinedRule) -> Self {
        Self {
            stored_rule: stored.rule(&rule.name).to_owned(),
            counted_as: stored.counted_as(&rule.name),
            accounts_as: never_cleared(stored.rule(&rule.name)),
            rule,
            rule_set,
            stored,
            storages,
            blocks: Cell::new(None),
            has_credit: Cell::new(None),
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
        (&self.stored.rule_set, self.stored.generation, &self.stored_rule)
    }

    pub(super) fn target<'a>(&'a self, key: &'a str, shape: Shape) -> Target<'a> {
        let Storages { first, current, has_moved, is_default } = self.storages;
        let fixed = match shape {
            Shape::Credit | Shape::History => Some(Storage::Logged),
            Shape::Concurrency { held_by: HeldBy::Transaction } => Some(Storage::Memory),
            _ => None,
        };
        let [first_storage, storage] = [first, current].map(|pair| {
            fixed.unwrap_or(if shape == Shape::Block { pair.blocks } else { pair.usage })
        });
        let has_moved = has_moved && fixed.is_none();
        let logs_debt = is_default && storage == Storage::Unlogged && shape.is_bucket();
        let (rule_set, generation, _) = self.stored_name();
        let rule = if shape.is_account() { &self.accounts_as } else { &self.counted_as };
        Target {
            identity: Identity { rule_set, generation, rule, key, shape, first_storage },
            placement: Placement { storage, may_be_elsewhere: has_moved || logs_debt, logs_debt },
        }
    }

    /// Where the rule keeps its counters of this shape.
    pub fn storage(&self, shape: Shape) -> Storage {
        self.target(ANY_KEY, shape).placement.storage
    }

    /// Whether the rule, as it is now, could use this counter.
    pub(super) fn owns(&self, counter: &Identity<'_>) -> bool {
        self.target(counter.key, counter.shape).identity == *counter
            && self.rule.can_have(counter.shape)
    }

    /// Whether this was one of the rule's counters until the rule was cleared.
    pub(super) fn has_cleared(&self, counter: &Identity<'_>) -> bool {
        counted_for(counter.rule) == self.stored_rule
            && self.stored.has_cleared(counter.rule_set, counter.generation, counter.rule)
    }

    /// Whether any of the rule's keys may be blocked. Most rules never see a block, and knowing
    /// that spares each of their calls a second counter.
    pub(super) fn may_block(&self, database: &Database, clock: Clock) -> Result<bool> {
        Ok(matches!(self.blocks_until(database)?, until @ 1.. if until > clock.now()))
    }

    fn blocks_until(&self, database: &Database) -> Result<Instant> {
        let version = database.block_version.load(SeqCst);
        if let Some((_, until)) = self.blocks.get().filter(|(seen, _)| *seen == version) {
            return Ok(until);
        }
        self.look_for_blocks(database, version)
    }

    fn look_for_blocks(&self, database: &Database, version: u32) -> Result<Instant> {
        let until = self.target(ANY_KEY, Shape::Block).copy(database)?.expires_at();
        // What a standby or an open edit by hand shows can change with no new version.
        let edited = TRANSACTION.with(|open| !open.edits.is_empty());
        if self.storages.current.blocks == Storage::Memory || !(edited || session::in_recovery()) {
            self.blocks.set(Some((version, until)));
        }
        Ok(until)
    }

    /// Extends the block on [`ANY_KEY`] to cover one that lasts until `until`. It adds time to
    /// spare, so that it seldom has to be extended.
    pub(super) fn announce_block(&self, now: Instant, until: Instant) -> Result<()> {
        if self.blocks_until(&*flush::database()?)? < until {
            self.put_block(ANY_KEY, now, until + (until - now))?;
        }
        Ok(())
    }

    pub fn block(&self, key: &str, now: Instant, span: Span) -> Result<()> {
        self.announce_block(now, now + span)?;
        self.put_block(key, now, now + span)
    }

    fn put_block(&self, key: &str, now: Instant, until: Instant) -> Result<()> {
        let mut counters = PinnedCounters::new(Intent::Change)?;
        let block = counters.add(self.target(key, Shape::Block), Counts::Attempts)?;
        let database = counters.database.clone();
        counters.operate(|locked| {
            // Under the lock, so that whoever finds the announcement knows that all others will.
            database.block_version.fetch_add((key == ANY_KEY).into(), SeqCst);
            locked.with(block, |counter| {
                counter.advance(&Policy::BLOCK, now);
                counter.block(until)
            })
        })
    }

    pub(super) fn count(&self, outcome: Outcome) {
        self.stats.get().inspect(|stats| stats.fixed().count(outcome));
    }
}
