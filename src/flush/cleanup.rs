//! One round of cleanup: dead rows, journal records that no entry knows of, and leftovers in memory.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::Sequence;
use rate_limit_core::{ErrorKind, Result, encoding};

use super::schedule::Outcome;
use super::{eviction, leftovers};
use crate::ledger::{Database, Entries, Placement, Target};
use crate::pg::relation::{Access, Relation};
use crate::pg::{error, session};
use crate::shmem::Locking;
use crate::store::generations::Generations;
use crate::store::journal::{self, Journaled};
use crate::store::{FIRST_ID, TableName, cleanup, counters, overrides, stripe};

/// Looks at `length` rows of each table. The pass goes on while a sixteenth of a stretch is dead,
/// so dead rows stay a small share.
pub fn round(database: &Database, length: usize) -> Result<Outcome> {
    if database.schema.is_being_copied() {
        return Ok(Outcome::Blocked);
    }
    let Some(generations) = Generations::try_load(&database.schema)? else {
        return Ok(Outcome::Blocked);
    };
    if database.has_leftovers.load(SeqCst) {
        leftovers::drop_unowned(database)?;
    }
    let mut more = adopt_orphans(database, &generations, length / 4)?;
    for (position, table) in cleanup::TABLES.into_iter().enumerate() {
        let after = database.with_progress(|progress| progress.cleanup[position]);
        let stretch = cleanup::clean(&database.schema, table, &generations, after, length)?;
        database.with_progress(|progress| progress.cleanup[position] = stretch.next);
        more |= stretch.deleted >= length / 16;
    }
    more |= overrides::clean(&database.schema, length)? == length;
    Ok(if more { Outcome::Unfinished(0) } else { Outcome::Finished })
}

/// Goes on through the journal, having each counter there folded. Returns whether there is more.
fn adopt_orphans(database: &Database, generations: &Generations, counters: usize) -> Result<bool> {
    // A subscriber's orphaned records are the publisher's to fold.
    if database.schema.is_subscribed(TableName::Journal) {
        return Ok(false);
    }
    let start = database.with_progress(|progress| {
        if progress.orphans.is_none() && database.has_orphans.swap(false, SeqCst) {
            progress.orphans = Some(FIRST_ID);
        }
        progress.orphans
    });
    let Some(mut after) = start else { return Ok(false) };
    let Some(table) = database.schema.try_open(TableName::Journal, Access::Write) else {
        return Ok(false);
    };
    for _ in 0..counters {
        session::check_for_interrupts();
        let Some(next) = journal::next_after(&table, after)? else {
            database.with_progress(|progress| progress.orphans = None);
            return Ok(false);
        };
        after = next.id;
        match adopt(database, &table, generations, next) {
            Ok(true) => database.with_progress(|progress| progress.orphans = Some(after)),
            Ok(false) => return Ok(false),
            Err(error) if error.kind == ErrorKind::Full => {
                database.hurry();
                return Ok(eviction::evict_some(Some(database)));
            }
            // Calls on that key fail with the same error. The other keys are not held up.
            Err(error) => {
                error::log(&format!("could not fold the journal of a counter: {}", error.message));
                database.with_progress(|progress| progress.orphans = Some(after));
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
    if generations.is_obsolete(&orphan.rule_set, orphan.generation, &orphan.rule) {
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
    let (pin, is_loaded) = target.pin(database)?;
    if !is_loaded {
        target.load(database, &pin)?;
    }
    let mut locked = Entries::lock_one(pin.partition());
    let mut entry = locked.get(&pin);
    if !entry.is_in(database) {
        return Ok(false);
    }
    entry.value.pending.first_record = 0;
    entry.note_record(database);
    Ok(true)
}
