//! Blocks. Most rules never see one, and knowing that spares each of their calls a second counter.
//! So each rule has a block on [`ANY_KEY`] that lasts at least as long as any other.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::time::{Instant, Span};
use rate_limit_core::{Counters, Policy, Result, Shape};

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::member::{ANY_KEY, Member};
use crate::flush;
use crate::ledger::{Database, TRANSACTION};
use crate::pg::session;

impl Member {
    /// Whether any of the rule's keys may be blocked.
    pub fn may_block(&self, database: &Rc<Database>, clock: Clock) -> Result<bool> {
        let until = self.blocks_until(database)?;
        Ok(until > 0 && until > clock.now())
    }

    fn blocks_until(&self, database: &Rc<Database>) -> Result<Instant> {
        let version = database.announcements.load(SeqCst);
        if let Some((seen, until)) = self.blocks.get()
            && seen == version
        {
            return Ok(until);
        }
        let until = self.target(ANY_KEY, Shape::Block).copy(database)?.expires_at();
        // What a standby or an open edit by hand shows can change with no new version.
        let is_edited = TRANSACTION.with(|open| !open.edits.is_empty());
        if self.storage(Shape::Block) == Storage::Memory || !(is_edited || session::in_recovery()) {
            self.blocks.set(Some((version, until)));
        }
        Ok(until)
    }

    /// Extends the block on [`ANY_KEY`] to cover one that lasts until `until`. It adds time to
    /// spare, so that it seldom has to be extended.
    pub(super) fn announce_block(&self, now: Instant, until: Instant) -> Result<()> {
        if self.blocks_until(&flush::database()?)? < until {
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
        counters.with_locked(|locked| {
            // Under the lock, so that whoever finds the announcement knows that all others will.
            if key == ANY_KEY {
                database.announcements.fetch_add(1, SeqCst);
            }
            locked.with(block, |counter| {
                counter.advance(&Policy::BLOCK, now);
                counter.block(until)
            })
        })
    }
}
