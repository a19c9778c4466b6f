//! A short way to a yes or no, for a call with one plain rule whose entry is loaded.
//!
//! It locks one partition once, and makes no [`Decision`](rate_limit_core::Decision). Whatever is
//! out of the ordinary it leaves, with nothing charged or counted, to [`Batch`](super::Batch).

use rate_limit_core::counter::Admission;
use rate_limit_core::rule::{Plain, Storage};
use rate_limit_core::{Amount, Ids, Result};

use super::clock::Clock;
use super::entries::Entries;
use super::events::{self, Event};
use super::holds::TRANSACTION;
use super::source::{ANY_KEY, Source};
use super::space::Space;
use super::stats::Outcome;
use crate::pg::session;
use crate::pg::settings::{self, LogEvents};
use crate::pg::shared::Table;

/// Which answers the caller can use with no decision to go with them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    Yes,
    YesOrNo,
}

pub struct Shortcut {
    plain: Plain,
    ids: Ids,
}

impl Shortcut {
    pub fn new(source: &Source, plain: Plain) -> Self {
        let target = source.target(ANY_KEY, plain.policy.shape, plain.counts);
        Self { plain, ids: target.identity.for_any_key() }
    }

    /// Whether a call on `rule_set` is allowed, or `None` if it has yet to be decided. `source`
    /// must be the one that this was made for.
    #[inline(always)]
    pub fn decide(
        &self,
        (rule_set, source): (&str, &Source),
        key: &str,
        cost: Amount,
        answers: Answers,
    ) -> Result<Option<bool>> {
        let Plain { policy, counts } = &self.plain;
        let (clock, log_events) = (Clock::current()?, settings::log_events());
        if log_events == LogEvents::All || !is_usable(source) {
            return give_way();
        }
        let space = &Space::current()?;
        if source.may_block(space, clock)? {
            return give_way();
        }
        if source.storage != Storage::Memory {
            space.summon_worker();
        }
        let (id, owner) = (self.ids.of(key), session::subtransaction());

        let mut locked = Entries::lock_for(id);
        let entry = locked.find(id, |entry| entry.is_current(space));
        let Some(mut entry) = entry.filter(|entry| entry.value.storage == source.storage) else {
            return give_way();
        };
        let now = clock.now();
        entry.value.set_limit(policy.limit);
        let verdict = TRANSACTION.with(|open| {
            open.operate(space, &mut entry, *counts, owner, |tally| tally.admit(policy, cost, now))
        });
        drop(locked);

        Ok(match verdict {
            Ok(Admission::Allowed) => {
                source.count(Outcome::Allowed);
                Some(true)
            }
            Ok(Admission::Denied { remaining }) if answers == Answers::YesOrNo => {
                source.count(Outcome::Denied);
                if log_events == LogEvents::Denied {
                    let event = Event { at: now, allowed: false, shadow: false, remaining };
                    events::put(space, [rule_set, &source.rule, key], event);
                }
                Some(false)
            }
            _ => None,
        })
    }
}

/// Leaves the call to be decided in full.
#[cold]
fn give_way() -> Result<Option<bool>> {
    Ok(None)
}

/// Whether the rule's statistics are there, and nothing bars this process from its counters.
#[inline(always)]
fn is_usable(source: &Source) -> bool {
    source.stats.get().is_some()
        && !session::in_parallel_query()
        && (source.storage == Storage::Memory || !session::in_recovery())
        && !TRANSACTION.with(|open| open.edits.written(source.storage))
}
