//! What the views of statistics, events, memory and health show.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;
use rate_limit_core::time::{Instant, Span};

use crate::engine::limiter::Limiter;
pub use crate::ledger::events::LoggedEvent;
use crate::ledger::stats::{Offers, Outcome, StatsKey};
use crate::ledger::{Backlog, Entries, events, stats};
use crate::pg::session;
use crate::shmem::{self, Locking, PARTITIONS};
use crate::store::generations::Generations;
use crate::store::journal;
use crate::{catalog, flush};

pub struct RuleStats {
    /// The calls that it has allowed, denied, shadow-denied, skipped and failed on.
    pub calls: [u64; 5],
    /// The paths in its conditions that no call has supplied.
    pub unseen: Vec<String>,
}

/// Visits each rule, by its rule set and name.
pub fn stats(mut visit: impl FnMut(&str, &str, RuleStats)) -> Result<()> {
    let database = flush::database()?;
    let (generations, offers) = (Generations::load(&database.schema)?, Offers::load(database.key));
    for (rule_set, rule) in catalog::all_rules()? {
        let stored = (generations.set(&rule_set), generations.rule(&rule_set, &rule));
        let pin = stats::find(database.key, &StatsKey::Rule(stored));
        let counts = pin.as_ref().map(|pin| pin.fixed());
        let calls = counts.map_or([0; _], |counts| {
            let [allowed, denied, shadow_denied, errors] =
                [Outcome::Allowed, Outcome::Denied, Outcome::ShadowDenied, Outcome::Error]
                    .map(|outcome| counts.total(outcome));
            [allowed, denied, shadow_denied, offers.skipped(stored, counts), errors]
        });
        // The rule may have been removed since the list was read.
        let limiter = Limiter::find(&rule_set).ok();
        let member = limiter.as_ref().and_then(|limiter| limiter.member(&rule).ok());
        let tested = member.into_iter().flat_map(|member| member.rule.tested_members());
        let unseen = tested.filter(|path| !counts.is_some_and(|counts| counts.was_supplied(path)));
        let unseen = unseen.map(|path| format!("$.{path}")).collect();
        visit(&rule_set, &rule, RuleStats { calls, unseen });
    }
    Ok(())
}

/// Visits each rule set that has been called, with its allowed, denied and failed calls.
pub fn calls(mut visit: impl FnMut(&str, [u64; 3])) -> Result<()> {
    let database = flush::database()?;
    let generations = Generations::load(&database.schema)?;
    for rule_set in catalog::all_rule_sets()? {
        if let Some(pin) = stats::find(database.key, &StatsKey::RuleSet(generations.set(&rule_set)))
        {
            let outcomes = [Outcome::Allowed, Outcome::Denied, Outcome::Error];
            visit(&rule_set, outcomes.map(|outcome| pin.fixed().total(outcome)));
        }
    }
    Ok(())
}

/// Oldest first.
pub fn events() -> Result<Vec<LoggedEvent>> {
    Ok(events::read(flush::database()?.key))
}

/// The server's counters in memory, the bytes in use, and the bytes reserved.
pub fn memory() -> Result<[usize; 3]> {
    flush::database()?;
    let counters = (0..PARTITIONS).map(|partition| Entries::lock_one(partition).count()).sum();
    let (used, reserved) = shmem::usage();
    Ok([counters, used, reserved])
}

pub struct Health {
    /// How many counters have changes that are in no table, and the age of the oldest change.
    pub unsaved: usize,
    pub oldest_unsaved: Option<Span>,
    pub journal_rows: usize,
    pub worker_pid: Option<i32>,
    pub last_error: Option<String>,
}

pub fn health() -> Result<Health> {
    let database = flush::database()?;
    let (mut unsaved, mut oldest, mut records) = (0, Instant::MAX, 0);
    for partition in 0..PARTITIONS {
        session::check_for_interrupts();
        // Even where the queues look empty: a saver may hold an entry that it has just taken out.
        let mut locked = Entries::lock_one(partition);
        for backlog in Backlog::ALL {
            let is_urgent = matches!(backlog, Backlog::Urgent | Backlog::Flood);
            database.queue(backlog).retain(&mut locked, partition, |entry| {
                // An urgent entry may be in another backlog too.
                let is_counted = !is_urgent && database.queue(Backlog::Urgent).is_linked(entry);
                let pending = entry.value.pending;
                if entry.is_in(&database) && !is_counted {
                    records += pending.records as usize;
                    if pending.is_unsaved() {
                        unsaved += 1;
                        oldest = oldest.min(pending.since);
                    }
                }
                true
            });
        }
    }
    // These have left their backlog, and a crash would still lose them.
    unsaved += database.saving.load(SeqCst) as usize;
    // A scan would also pass all the deleted records that vacuum has to keep.
    let journal_rows = if session::in_recovery() || database.may_have_orphans() {
        journal::count(&database.schema)?
    } else {
        records + database.folding.load(SeqCst) as usize
    };
    let last_error = database.with_housekeeping(|housekeeping| housekeeping.last_error);
    Ok(Health {
        unsaved,
        oldest_unsaved: (unsaved > 0).then(|| (session::clock() - oldest).max(0)),
        journal_rows,
        worker_pid: Some(database.activity.worker.load(SeqCst)).filter(|&pid| pid != 0),
        last_error: last_error.map(|error| error.message().to_owned()),
    })
}
