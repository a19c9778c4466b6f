//! A rule as the ledger knows it: whose its counters are, where they are kept, and its blocks.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::time::{Instant, NEVER, Span};
use rate_limit_core::{Identity, Policy, Result, Shape};

use super::clock::Clock;
use super::entries::Target;
use super::session::{Intent, copies, operate};
use super::space::Space;
use super::stats::Stats;
use crate::pg::session;
use crate::pg::shared::Pin;

/// No call has this key. Its block lasts as long as any that `rl_block` has put on the rule.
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

    /// Whether `rl_block` may have blocked any key. Most rules never see a block, and this spares
    /// each of their calls a second counter.
    pub(super) fn may_be_blocked(&self, clock: Clock) -> Result<bool> {
        let target = || [Some(self.target(ANY_KEY, Shape::Block, Counts::Attempts))];
        if self.block_storage != Storage::Memory && session::in_recovery() {
            return Ok(copies(&target())?.iter().flatten().any(|copy| copy.expires_at() > 0));
        }
        let version = Space::current()?.block_version.load(SeqCst);
        let until = match self.blocks.get() {
            Some((seen, until)) if seen == version => until,
            _ => {
                let read = operate(&target(), Intent::Read, |session| {
                    Ok(session.counter(0, |tally| tally.blocked_until(0)))
                });
                let until = read?.flatten().unwrap_or(0);
                self.blocks.set(Some((version, until)));
                until
            }
        };
        Ok(until > 0 && until > clock.now())
    }

    pub fn block(&self, key: &str, span: Span, clock: Clock) -> Result<()> {
        let targets =
            [ANY_KEY, key].map(|key| Some(self.target(key, Shape::Block, Counts::Attempts)));
        let space = Space::current()?;
        operate(&targets, Intent::Change, |session| {
            let now = clock.now();
            let until =
                session.counter(1, |tally| NEVER.min(tally.time(now) + span)).unwrap_or(now);
            space.block_version.fetch_add(1, SeqCst);
            for position in 0..targets.len() {
                let blocked = session.counter(position, |tally| {
                    tally.advance(&Policy::BLOCK, now);
                    tally.block(until)
                });
                blocked.transpose()?;
            }
            Ok(())
        })
    }
}
