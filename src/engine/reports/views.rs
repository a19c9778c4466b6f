//! What the views of statistics, events, memory and health show.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;
use rate_limit_core::rule::Storage;
use rate_limit_core::time::Span;

use crate::engine::limiter::Limiter;
pub use crate::ledger::events::Slot as LoggedEvent;
use crate::ledger::stats::{Offers, Outcome, Subject};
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
        let stored = generations.stored(&rule_set, &rule);
        let pin = stats::find(database.key, &Subject::Rule(stored));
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
        let (stored, generation, _) = generations.stored(&rule_set, "");
        if let Some(pin) = stats::find(database.key, &Subject::RuleSet(stored, generation)) {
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
    let (mut unsaved, mut oldest) = (0, None);
    for (backlog, storage) in
        [(Backlog::Urgent, Storage::Logged), (Backlog::Unlogged, Storage::Unlogged)]
    {
        for partition in database.queue(backlog).occupied().iter() {
            database.queue(backlog).retain(&mut Entries::lock_one(partition), partition, |entry| {
                let pending = entry.value.pending;
                if pending.is_unsaved() && entry.value.storage == storage && entry.is_in(&database)
                {
                    unsaved += 1;
                    oldest = Some(pending.since.min(oldest.unwrap_or(pending.since)));
                }
                true
            });
        }
    }
    let last_error = database.with_progress(|progress| progress.last_error);
    Ok(Health {
        unsaved,
        oldest_unsaved: oldest.map(|since| (session::clock() - since).max(0)),
        journal_rows: journal::count(&database.schema)?,
        worker_pid: Some(database.activity.worker.load(SeqCst)).filter(|&pid| pid != 0),
        last_error: last_error.map(|error| error.message().to_owned()),
    })
}
