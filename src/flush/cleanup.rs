//! One round of cleanup: dead rows, journal records that no entry knows of, and leftovers in memory.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::Sequence;
use rate_limit_core::{ErrorKind, Result, encoding};

use super::schedule::BatchEnd;
use super::{eviction, leftovers};
use crate::ledger::{Database, Entries, Placement, Target};
use crate::pg::relation::{Access, Relation};
use crate::pg::{error, session};
use crate::shmem::Locking;
use crate::store::generations::Generations;
use crate::store::journal::{self, Journaled};
use crate::store::{FIRST_ID, SetName, TableName, cleanup, counters, overrides, stripe};

/// The pass goes on while one row in so many is dead, so dead rows stay a small share.
const DEAD_PART: usize = 16;
/// Taking up a counter with orphaned records is as much work as looking at so many rows.
const ROWS_PER_ORPHAN: usize = 4;

/// Looks at `length` rows of each table.
pub fn round(database: &Database, length: usize) -> Result<BatchEnd> {
    if database.schema.is_being_copied() {
        return Ok(BatchEnd::Blocked);
    }
    let Some(generations) = Generations::try_load(&database.schema)? else {
        return Ok(BatchEnd::Blocked);
    };
    if database.has_leftovers.load(SeqCst) {
        leftovers::drop_unowned(database)?;
    }
    let mut more = adopt_orphans(database, &generations, length / ROWS_PER_ORPHAN)?;
    for (position, table) in cleanup::TABLES.into_iter().enumerate() {
        let after = database.with_housekeeping(|housekeeping| housekeeping.cleanup[position]);
        let stretch = cleanup::clean(&database.schema, table, &generations, after, length)?;
        database.with_housekeeping(|housekeeping| housekeeping.cleanup[position] = stretch.next);
        more |= stretch.deleted >= length / DEAD_PART;
    }
    more |= overrides::clean(&database.schema, length)? == length;
    Ok(if more { BatchEnd::Unfinished(0) } else { BatchEnd::Finished })
}

/// Goes on through the journal, having each counter there folded. Returns whether there is more.
fn adopt_orphans(database: &Database, generations: &Generations, counters: usize) -> Result<bool> {
    // A subscriber's orphaned records are the publisher's to fold.
    if database.schema.is_subscriber() {
        return Ok(false);
    }
    let start = database.with_housekeeping(|housekeeping| {
        if housekeeping.orphans.is_none() && database.has_orphans.swap(false, SeqCst) {
            housekeeping.orphans = Some(FIRST_ID);
        }
        housekeeping.orphans
    });
    let Some(mut after) = start else { return Ok(false) };
    let Some(table) = database.schema.try_open(TableName::Journal, Access::Write) else {
        return Ok(false);
    };
    for _ in 0..counters {
        session::check_for_interrupts();
        let Some(next) = journal::next_after(&table, after)? else {
            database.with_housekeeping(|housekeeping| housekeeping.orphans = None);
            return Ok(false);
        };
        after = next.id;
        match adopt(database, &table, generations, next) {
            Ok(true) => {
                database.with_housekeeping(|housekeeping| housekeeping.orphans = Some(after))
            }
            Ok(false) => return Ok(false),
            Err(error) if error.kind == ErrorKind::Full => {
                database.hurry();
                return Ok(eviction::make_some_room(database));
            }
            // Calls on that key fail with the same error. The other keys are not held up.
            Err(error) => {
                error::log(&format!("could not fold the journal of a counter: {}", error.message));
                database.with_housekeeping(|housekeeping| housekeeping.orphans = Some(after));
            }
        }
    }
    Ok(true)
}

/// Returns false if another process has a lock that this needs, or a table has just been truncated.
fn adopt(
    database: &Database,
    journal: &Relation,
    generations: &Generations,
    orphan: Journaled,
) -> Result<bool> {
    if generations.is_obsolete(
        SetName { name: &orphan.rule_set, generation: orphan.generation },
        &orphan.rule,
    ) {
        let is_free = stripe(orphan.id).try_acquire();
        return Ok(is_free && journal::try_delete(journal, orphan.id, Sequence::MIN, |_| true)?);
    }
    let label = orphan.label?;
    let target = Target {
        identity: encoding::decode(&label)?,
        placement: Placement::wherever_found(Storage::Logged),
    };
    if counters::TABLES
        .iter()
        .any(|&table| database.schema.try_open(table, Access::Write).is_none())
    {
        return Ok(false);
    }
    let (pin, is_ready) = target.pin(database)?;
    if !is_ready {
        target.load(database, &pin)?;
    }
    let mut locked = Entries::lock_one(pin.partition());
    let mut entry = locked.get(&pin);
    if !entry.is_in(database) {
        return Ok(false);
    }
    entry.value.pending.first_record = 0;
    entry.value.pending.records = entry.value.pending.records.max(orphan.records).saturating_sub(1);
    entry.note_record(database);
    Ok(true)
}
