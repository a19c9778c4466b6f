//! Dropping what shared memory has of databases, rule sets, rules and tables that are gone.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::{Identity, Result, encoding};

use crate::ledger::events;
use crate::ledger::stats::{Offers, Stats, StatsKey};
use crate::ledger::{Backlog, Database, Databases, Entries, SharedDatabase, TRANSACTION};
use crate::pg::relation::Access;
use crate::pg::session;
use crate::shmem::{Entry, Locking, PARTITIONS};
use crate::store::generations::Generations;
use crate::store::{DatabaseKey, SetName, TableName, rules};

/// Drops those of a database's entries that `is_dead` chooses, whatever their state.
fn purge(database: &SharedDatabase, is_dead: impl Fn(&Entry<'_, Entries>) -> bool) -> usize {
    let stays = |entry: &Entry<'_, Entries>| *entry.fixed != database.key || !is_dead(entry);
    let purged = (0..PARTITIONS).map(|partition| {
        let mut locked = Entries::lock_one(partition);
        for backlog in Backlog::ALL {
            database.queue(backlog).retain(&mut locked, partition, stays);
        }
        locked.retain(|entry| stays(entry))
    });
    purged.sum()
}

/// Drops all that belongs to a dropped database, or to an extension that has been dropped from this one.
pub fn drop_dead_databases() -> usize {
    // What this transaction has dropped may yet come back.
    let can_tell =
        |key: DatabaseKey| key.database == session::database() && !session::has_written();
    let mut databases = Databases::all();
    databases.retain(|database| {
        let SharedDatabase { key, activity, .. } = database.fixed();
        activity.processes.load(SeqCst) == 0
            && (!session::database_exists(key.database)
                || (can_tell(*key) && !session::table_exists(key.rules)))
    });
    if databases.is_empty() {
        return 0;
    }
    let counters: usize = databases.iter().map(|database| purge(database.fixed(), |_| true)).sum();
    let keys: Vec<_> = databases.into_iter().map(|database| database.fixed().key).collect();
    counters
        + Stats::retain(|stats| !keys.contains(&stats.fixed.database))
        + events::drop_all(|database| keys.contains(database))
        + Databases::retain(|database| !keys.contains(&database.fixed.key))
}

/// Drops the statistics of all but the `live` keys, and of the groups that are in use.
fn drop_stats(database: &Database, live: &HashSet<StatsKey<'_>>) -> usize {
    let mut offers = Offers::default();
    let dropped = Stats::retain(|stats| {
        if stats.fixed.database != database.key {
            return true;
        }
        let is_owned = match encoding::decode(stats.label()) {
            Ok(StatsKey::Group(_)) if stats.is_pinned() => true,
            Ok(StatsKey::Group(rules)) => {
                offers.add(rules, stats.fixed);
                false
            }
            key => key.is_ok_and(|key| live.contains(&key)),
        };
        // Try again later: a backend unpins them when it next looks at its rule sets.
        if !is_owned && stats.is_pinned() {
            database.has_leftovers.store(true, SeqCst);
        }
        is_owned
    });
    offers.hand_over(database.key);
    dropped
}

/// Drops the counters of dropped rule sets, cleared rules and truncated tables, and the statistics of deleted rules.
pub fn drop_unowned(database: &Database) -> Result<usize> {
    // This transaction's own edits may yet be rolled back.
    if TRANSACTION.with(|open| open.edited_rules) {
        return Ok(0);
    }
    let Some(table) = database.schema.try_open(TableName::Rules, Access::Read) else {
        return Ok(0);
    };
    database.has_leftovers.store(false, SeqCst);
    let (names, generations) = (rules::names(&table)?, Generations::try_load(&database.schema)?);
    let Some(generations) = generations else {
        database.has_leftovers.store(true, SeqCst);
        return Ok(0);
    };
    let rule_sets = rules::rule_sets(&table)?;
    let of_rules = names.iter().map(|(rule_set, rule)| {
        StatsKey::Rule((generations.set(rule_set), generations.rule(rule_set, rule)))
    });
    let of_rule_sets =
        rule_sets.iter().map(|rule_set| StatsKey::RuleSet(generations.set(rule_set)));
    let stats = drop_stats(database, &of_rules.chain(of_rule_sets).collect());
    // Going through all entries is worth it only after a drop, a clearing or an edit by hand.
    let epoch = generations.fingerprint().wrapping_add(database.revision().into());
    if database.purged.swap(epoch, SeqCst) == epoch {
        return Ok(stats);
    }
    let is_dropped = |of: Identity<'_>| generations.is_obsolete(SetName::of(&of), of.rule);
    let counters = purge(database, |entry| {
        !entry.is_in(database) || encoding::decode(entry.label()).is_ok_and(is_dropped)
    });
    database.has_orphans.store(true, SeqCst);
    Ok(stats + counters)
}
