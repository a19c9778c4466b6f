//! A short way to a yes or no, for a call with one plain rule.
//!
//! If the entry is loaded it locks one partition once. It makes no
//! [`Decision`](rate_limit_core::Decision). Whatever is out of the ordinary it leaves, with nothing
//! charged or counted, to the general path.

use std::cell::Cell;
use std::hint::cold_path;

use rate_limit_core::counter::Admission;
use rate_limit_core::host::Context;
use rate_limit_core::overrides::Overrides;
use rate_limit_core::rule::{Plain, Storage};
use rate_limit_core::{Amount, Reason, Result};

use super::clock::Clock;
use super::member::Member;
use super::{counters, events};
use crate::flush;
use crate::ledger::events::Event;
use crate::ledger::stats::Outcome;
use crate::ledger::{Entries, TRANSACTION};
use crate::pg::settings::{self, LogEvents};
use crate::pg::{Postgres, session};
use crate::shmem::Locking;

/// Which answers the caller can use with no decision to go with them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    Yes,
    YesOrNo,
}

pub struct Shortcut {
    plain: Plain,
    /// Kept for its memory, from one call to the next.
    key: Cell<String>,
}

impl Shortcut {
    pub fn new(member: &Member) -> Option<Self> {
        Some(Self { plain: member.rule.plain()?, key: Cell::default() })
    }

    /// Whether a call on a rule set is allowed, or `None` if it has yet to be decided. The member
    /// must be the one that this was made for.
    #[inline(always)]
    pub fn decide(
        &self,
        rule: (&str, &Member),
        (context, overrides): (&impl Context<Postgres>, &Overrides),
        cost: Amount,
        answers: Answers,
    ) -> Result<Option<bool>> {
        let scaled;
        let plain = match overrides.is_empty() {
            true => &self.plain,
            false if overrides.0.iter().all(|it| it.effect.scales()) => {
                let scaling = overrides.scaling(&rule.1.rule, self.plain.policy);
                scaled = scaling.map(|(_, policy)| Plain { policy, ..self.plain });
                scaled.as_ref().unwrap_or(&self.plain)
            }
            false => return give_way(),
        };
        let mut key = self.key.take();
        if rule.1.rule.write_key(context, &mut key).is_err() {
            return give_way();
        }
        let answer = self.decide_key(rule, plain, &key, cost, answers);
        self.key.set(key);
        answer
    }

    #[inline(always)]
    fn decide_key(
        &self,
        (rule_set, member): (&str, &Member),
        plain: &Plain,
        key: &str,
        cost: Amount,
        answers: Answers,
    ) -> Result<Option<bool>> {
        let (Plain { policy, counts }, storage) = (plain, member.storages.current.usage);
        let (clock, log_events) = (Clock::current()?, settings::log_events());
        if log_events == LogEvents::All || !is_usable(member) {
            return give_way();
        }
        let database = &flush::database()?;
        if member.may_block(database, clock)?
            || (policy.shape.is_quota() && member.may_have_credit(database)?)
        {
            return give_way();
        }
        if storage != Storage::Memory {
            flush::request_worker(database);
        }
        let target = member.target(key, policy.shape);
        let (id, owner) = (target.identity.id(), session::subtransaction());

        let pin;
        let mut locked = Entries::lock_for(id);
        let mut entry = locked.find(id, |entry| entry.is_current(database));
        if entry.is_none() {
            cold_path();
            drop(locked);
            pin = counters::pin(database, target, id)?;
            locked = Entries::lock_for(id);
            entry = Some(locked.get(&pin)).filter(|entry| entry.is_in(database));
        }
        let Some(mut entry) = entry.filter(|entry| entry.value.storage == storage) else {
            return give_way();
        };
        let now = clock.now();
        let Some(policy) = &member.rule.in_known_period(*policy, entry.value.counter.time(now))
        else {
            return give_way();
        };
        entry.value.set_limit(policy.limit);
        let verdict = TRANSACTION.with(|open| {
            open.operate(database, &mut entry, *counts, owner, |counter| {
                counter.admit(policy, cost, now)
            })
        });
        if answers == Answers::YesOrNo && matches!(verdict, Ok(Admission::Denied { .. })) {
            entry.value.note_denial(now);
        }
        drop(locked);

        Ok(match verdict {
            Ok(Admission::Allowed) => {
                member.count(Outcome::Allowed);
                Some(true)
            }
            Ok(Admission::Denied { remaining }) if answers == Answers::YesOrNo => {
                member.count(Outcome::Denied);
                if log_events == LogEvents::Denied {
                    let can_fit = policy.limit.is_none_or(|limit| cost <= limit);
                    let reason = Some(if can_fit { Reason::Limit } else { Reason::Cost });
                    let event =
                        Event { at: now, reason, shadow: false, remaining, cost: Some(cost) };
                    events::log([rule_set, &member.rule.name, key], event)?;
                }
                Some(false)
            }
            _ => None,
        })
    }
}

/// Leaves the call to be decided in full.
#[cold]
#[inline(never)]
fn give_way() -> Result<Option<bool>> {
    Ok(None)
}

/// Whether nothing bars this process from the rule's counters.
#[inline(always)]
fn is_usable(member: &Member) -> bool {
    let storage = member.storages.current.usage;
    !session::in_parallel_query()
        && (storage == Storage::Memory || !session::in_recovery())
        && !TRANSACTION.with(|open| open.edits.written(storage))
}
