//! A rule as the ledger knows it: whose its counters are, where they are kept, and its blocks.

use std::cell::{Cell, OnceCell};
use std::hint::cold_path;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::time::{Instant, Span};
use rate_limit_core::{Identity, Policy, Result, Shape};

use super::clock::Clock;
use super::entries::Target;
use super::holds::TRANSACTION;
use super::session::{Intent, operate};
use super::space::Space;
use super::stats::Stats;
use super::table_edits::TableEdits;
use crate::pg::session;
use crate::pg::shared::Pin;

/// No call has this key. Its block lasts at least as long as any other of the rule's.
pub(super) const ANY_KEY: &str = "";

pub struct Source {
    pub rule_set: String,
    pub generation: i64,
    pub rule: String,
    /// The storage that the rule started out with, and the one that it has now.
    pub home: Storage,
    pub storage: Storage,
    block_storage: Storage,
    /// The space's `block_version`, and until when [`ANY_KEY`] was blocked as of that.
    blocks: Cell<Option<(u32, Instant)>>,
    pub(super) stats: OnceCell<Pin<Stats>>,
}

impl Source {
    pub fn new(
        rule_set: String,
        generation: i64,
        rule: String,
        [home, storage, block_storage]: [Storage; 3],
    ) -> Self {
        Self {
            rule_set,
            generation,
            rule,
            home,
            storage,
            block_storage,
            blocks: Cell::new(None),
            stats: OnceCell::new(),
        }
    }

    pub fn target<'a>(&'a self, key: &'a str, shape: Shape, counts: Counts) -> Target<'a> {
        let (home, storage) = match shape {
            Shape::Block => (self.block_storage, self.block_storage),
            _ => (self.home, self.storage),
        };
        let Self { rule_set, generation, rule, .. } = self;
        Target {
            identity: Identity { rule_set, generation: *generation, rule, key, shape, home },
            storage,
            counts,
        }
    }

    /// Whether any of the rule's keys may be blocked. Most rules never see a block, and knowing
    /// that spares each of their calls a second counter.
    #[inline(always)]
    pub(super) fn may_block(&self, space: &Space, clock: Clock) -> Result<bool> {
        Ok(matches!(self.blocks_until(space)?, until @ 1.. if until > clock.now()))
    }

    #[inline(always)]
    fn blocks_until(&self, space: &Space) -> Result<Instant> {
        let version = space.block_version.load(SeqCst);
        if let Some((_, until)) = self.blocks.get().filter(|(seen, _)| *seen == version) {
            return Ok(until);
        }
        cold_path();
        let until = self.target(ANY_KEY, Shape::Block, Counts::Attempts).copy(space)?.expires_at();
        // What a standby or an open edit by hand shows can change with no new version.
        let edited = TRANSACTION.with(|open| open.edits != TableEdits::NONE);
        if self.block_storage == Storage::Memory || !(edited || session::in_recovery()) {
            self.blocks.set(Some((version, until)));
        }
        Ok(until)
    }

    /// Has [`Self::blocks_until`] cover a block, and with time to spare, so that it seldom changes.
    pub(super) fn announce_block(&self, now: Instant, until: Instant) -> Result<()> {
        if self.blocks_until(&*Space::current()?)? < until {
            self.put_block(ANY_KEY, now, until + (until - now))?;
        }
        Ok(())
    }

    pub fn block(&self, key: &str, now: Instant, span: Span) -> Result<()> {
        self.announce_block(now, now + span)?;
        self.put_block(key, now, now + span)
    }

    fn put_block(&self, key: &str, now: Instant, until: Instant) -> Result<()> {
        let (space, target) = (Space::current()?, self.target(key, Shape::Block, Counts::Attempts));
        operate(&[Some(target)], Intent::Change, |session| {
            // Under the lock, so that whoever finds the announcement knows that all others will.
            space.block_version.fetch_add((key == ANY_KEY).into(), SeqCst);
            let blocked = session.counter(0, |tally| {
                tally.advance(&Policy::BLOCK, now);
                tally.block(until)
            });
            blocked.unwrap_or(Ok(()))
        })
    }
}
