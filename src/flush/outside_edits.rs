//! Writes to the extension's tables that are not its own: plain SQL, restores and replication.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Sequence, StoredCounter};
use rate_limit_core::{Result, Shape, encoding};

use super::current::database;
use super::replication;
use crate::ledger::{Entries, TRANSACTION};
use crate::pg::relation::{Access, Range};
use crate::pg::{Row, session};
use crate::shmem::{Entry, Locking};
use crate::store::{self, TableName, counters, journal};

/// Says that this transaction writes a table of counters or the journal by hand, or truncates it.
pub fn note_table_edit(table: TableName, truncates: bool) -> Result<()> {
    let (database, owner) = (database()?, session::subtransaction());
    // This keeps background work off the table, so that neither waits for the other's rows.
    database.schema.open(table, Access::WriteAlone)?;
    let storage =
        if table == TableName::UnloggedCounters { Storage::Unlogged } else { Storage::Logged };
    if truncates && table == TableName::LoggedCounters {
        let journal = database.schema.open(TableName::Journal, Access::WriteAlone)?;
        journal.delete(Range::All, |_| true)?;
    }
    TRANSACTION.with(|transaction| {
        transaction.edits.note(storage, truncates && table != TableName::Journal, owner);
        transaction.join(&database);
    });
    Ok(())
}

/// Says that this transaction is about to apply a publisher's change to a counter's row or record.
pub fn note_arrival(table: TableName, row: Row<'_>, deletes: bool) -> Result<()> {
    replication::note_arrival(&database()?, table, row, deletes)
}

/// Comes before a journal record from outside is stored. For a publisher's, this returns a `change`
/// that says so.
pub fn admit_record(row: Row<'_>, is_replicated: bool) -> Result<Option<Vec<u8>>> {
    counters::admit_record(&database()?.schema, row, journal::sequence(row))?;
    Ok(match journal::record(row) {
        Ok(record) if is_replicated => {
            Some(encoding::seal(&JournalRecord { is_replicated, ..record }).to_vec())
        }
        _ => None,
    })
}

/// Comes before a logged row from outside is stored, and returns its `state` if that has to change. A
/// row says which records it includes, but knows nothing of those made here. If there may be any, it
/// must claim none. Nor is another server's surplus this one's.
pub fn admit_row(row: Row<'_>, is_replicated: bool) -> Result<Option<Vec<u8>>> {
    let Ok(mut counter) = counters::state(row) else { return Ok(None) };
    let claims_too_much = counter.first_record > 0 && may_have_records_before(row, &counter)?;
    if !is_replicated && !claims_too_much && counter.surplus.is_none() {
        return Ok(None);
    }
    if claims_too_much {
        counter.first_record = 0;
    }
    Ok(Some(encoding::seal(&StoredCounter { surplus: None, is_replicated, ..counter }).to_vec()))
}

fn may_have_records_before(row: Row<'_>, counter: &StoredCounter) -> Result<bool> {
    let (database, id) = (database()?, store::id(row));
    // In this order: a commit keeps its hold until its record can be seen. Later ones follow the clock.
    let is_held =
        |entry: &Entry<'_, Entries>| entry.is_in(&database) && entry.value.counter.is_held();
    let is_held = Entries::lock_for(id).find(id, is_held).is_some();
    let first = journal::first(&database.schema.open(TableName::Journal, Access::Read)?, id)?;
    Ok(is_held
        || first.unwrap_or(Sequence::MAX).min(session::clock()) < counter.first_record
        || (counter.shape == Shape::Account && database.has_surplus_lines.load(SeqCst)))
}

/// Has what an edit of rules leaves behind in shared memory freed after its commit.
pub fn note_rules_edit() -> Result<()> {
    let database = database()?;
    TRANSACTION.with(|transaction| {
        transaction.edited_rules = true;
        transaction.join(&database);
    });
    Ok(())
}
