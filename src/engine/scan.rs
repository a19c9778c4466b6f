//! Searching all of a database's counters by their identities.

use std::collections::BTreeMap;

use rate_limit_core::rule::Storage;
use rate_limit_core::{Identity, Result, Shape, encoding};

use super::member::Member;
use crate::ledger::{Database, Entries, each_entry};
use crate::shmem::Locking;
use crate::store::{counters, journal};

/// The encoded identity and the storage of each counter that `wanted` picks, expired ones too,
/// and how many rows could not be read.
pub fn find(
    database: &Database,
    wanted: impl Fn(&Identity<'_>) -> bool,
) -> Result<(BTreeMap<Vec<u8>, Storage>, usize)> {
    let mut found = BTreeMap::new();
    let mut note = |identity: Identity<'_>, storage| {
        if wanted(&identity) {
            found.entry(encoding::encode(&identity, Vec::new())).or_insert(storage);
        }
    };
    // In the order in which a counter moves, so that none slips through.
    each_entry(
        None,
        |entry| entry.is_in(database),
        |pin| {
            let storage = Entries::lock_one(pin.partition()).get(&pin).value.storage;
            note(encoding::decode(pin.label())?, storage);
            Ok(())
        },
    )?;
    let corrupt =
        journal::for_each(&database.schema, |identity, _, _| note(identity, Storage::Logged))?
            + counters::for_each(&database.schema, None, |identity, row| {
                note(identity, row.storage)
            })?;
    Ok((found, corrupt))
}

/// The keys and shapes of a rule's counters of usage whose sums an account may have yet to learn.
/// That includes those from before an edit of its period or algorithm.
pub fn retained(database: &Database, member: &Member) -> Result<Vec<(String, Shape)>> {
    let (set, mut found) = (member.identity.set(), Vec::new());
    let mut note = |counter: Identity<'_>, is_retained: bool| {
        if is_retained && member.identity.counter(counter.key, counter.shape) == counter {
            found.push((counter.key.to_owned(), counter.shape));
        }
    };
    each_entry(
        Some(database.key.group(set)),
        |entry| entry.is_in(database) && entry.value.counter.is_retained(),
        |pin| encoding::decode(pin.label()).map(|counter| note(counter, true)),
    )?;
    journal::for_each(&database.schema, |it, _, record| note(it, record.delta.is_retained()))?;
    counters::for_each(&database.schema, Some(set.name), |it, row| {
        note(it, row.state.is_retained())
    })?;
    Ok(found)
}

/// The shapes of a key's counters of usage.
pub fn shapes(database: &Database, member: &Member, key: &str) -> Result<Vec<Shape>> {
    let (found, _) = find(database, |counter| {
        let is_usage = counter.shape != Shape::Block && !counter.shape.is_account();
        counter.key == key && is_usage && member.owns(counter)
    })?;
    let shape = |label: &Vec<u8>| encoding::decode(label).map(|of: Identity<'_>| of.shape);
    found.keys().map(shape).collect()
}
