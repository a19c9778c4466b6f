//! Searching all of a database's counters by their identities.

use std::collections::BTreeMap;

use rate_limit_core::rule::Storage;
use rate_limit_core::{Identity, Result, encoding};

use crate::ledger::{Database, Entries};
use crate::pg::session;
use crate::shmem::{Locking, PARTITIONS};
use crate::store::{counters, journal};

/// The encoded identity and the storage of each counter that `wanted` picks, expired ones too,
/// and how many rows could not be read. `wanted` may run under a lock.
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
    for partition in 0..PARTITIONS {
        session::check_for_interrupts();
        Entries::lock_one(partition).retain(|entry| {
            if let (true, Ok(identity)) = (entry.is_in(database), encoding::decode(entry.label())) {
                note(identity, entry.value.storage);
            }
            true
        });
    }
    let corrupt =
        journal::for_each(&database.schema, |identity, _, _| note(identity, Storage::Logged))?
            + counters::for_each(&database.schema, None, |identity, row| {
                note(identity, row.storage)
            })?;
    Ok((found, corrupt))
}
