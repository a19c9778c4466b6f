//! Counters on a logical subscriber, where a publisher writes their rows and records too.
//!
//! An entry whose counter has changed in that way is *superseded*. Its state is never saved, and each
//! call reads the tables, until it can be loaded again because nobody holds it.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Recovery, Sequence, StoredCounter};
use rate_limit_core::time::{SECOND, Span};
use rate_limit_core::{ErrorKind, Id, Identity, Result};

use super::schedule::DEFERRAL;
use super::surplus;
use crate::ledger::{Database, Entries, TRANSACTION};
use crate::pg::relation::{Access, Relation};
use crate::pg::{Row, session};
use crate::shmem::Locking;
use crate::store::counters::{self, CounterRow};
use crate::store::{self, TableName, journal};

/// How long a publisher usually takes at most to fold a record.
const PUBLISHERS_FOLD: Span = DEFERRAL + 5 * SECOND;

/// Comes before a publisher's change to a counter's row or record is applied.
pub fn note_arrival(
    database: &Rc<Database>,
    table: TableName,
    row: Row<'_>,
    deletes: bool,
) -> Result<()> {
    let id = store::id(row);
    database.arrived_at.store(session::clock(), SeqCst);
    TRANSACTION.with(|transaction| {
        if transaction.arrivals.last() != Some(&id) {
            transaction.arrivals.push(id);
        }
        transaction.join(database);
    });
    // A row that is being deleted is locked already, and whoever has the stripe may be waiting for it.
    if deletes {
        store::stripe(id).try_share();
    } else {
        store::stripe(id).share();
    }
    if table == TableName::LoggedCounters {
        surplus::carry_over(database, row)?;
    }
    if deletes {
        return Ok(());
    }
    let first = if table == TableName::Journal {
        journal::sequence(row)
    } else {
        // An unlogged row of this counter would be read in place of the publisher's.
        let unlogged = database.schema.open(TableName::UnloggedCounters, Access::Write)?;
        if let Some(own) = CounterRow::find(&unlogged, id)? {
            own.delete();
        }
        counters::state(row).map_or(Sequence::MAX, |counter| counter.horizon)
    };
    let is_used_here = Entries::lock_for(id).find(id, |entry| entry.is_in(database)).is_some();
    if is_used_here { journal::lift_bounds(&database.schema, id, first) } else { Ok(()) }
}

/// Marks the entries of what has arrived. Finding one can fail, so this comes just before the
/// commit. An entry that is loaded from now on finds the change under way, and marks itself.
pub fn supersede_entries(database: &Database) {
    for position in 0..TRANSACTION.with(|open| open.arrivals.len()) {
        supersede(database, TRANSACTION.with(|open| open.arrivals[position]));
    }
}

/// Comes after this transaction has written a row or a record that the counter's entry lacks.
pub fn supersede(database: &Database, id: Id) {
    if let Some(entry) = Entries::lock_for(id).find(id, |entry| entry.is_in(database)) {
        entry.value.superseded |= entry.value.storage != Storage::Memory;
    }
}

/// Whether a publisher may be about to send the counter's row. That would replace any of its records
/// that are folded here, even one that committed too late to be in it.
pub fn awaits_publisher(database: &Database, journal: &Relation, id: Id) -> Result<bool> {
    if session::has_passed(PUBLISHERS_FOLD, database.arrived_at.load(SeqCst)) {
        return Ok(false);
    }
    // Sequence numbers follow the clock.
    Ok(journal::first(journal, id)?.is_some_and(|at| !session::has_passed(PUBLISHERS_FOLD, at)))
}

/// Folds a superseded counter: the records that have committed go into the row, and of the entry only
/// its `unsaved` charges. Returns false if a record is locked.
pub fn fold_from_tables(
    database: &Database,
    journal: &Relation,
    row: CounterRow<'_>,
    identity: &Identity<'_>,
    unsaved: Option<JournalRecord>,
) -> Result<bool> {
    let (schema, id) = (&database.schema, identity.id());
    let recover = || -> Result<_> {
        let mut recovery = Recovery::new(counters::read(schema, id, Storage::Logged, true)?);
        let folded = journal::replay(schema, id, &mut recovery)?;
        let counter = match unsaved {
            Some(record) => StoredCounter::with_record(recovery.finish()?, record)?,
            None if folded.is_empty() => None,
            None => recovery.finish()?,
        };
        Ok((counter, folded))
    };
    let (mut counter, folded) = match recover() {
        Ok((Some(counter), folded)) => (counter, folded),
        // Calls on that key fail with the same error. The other keys are not held up.
        Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
        _ => return Ok(true),
    };
    let is_folded = |sequence| folded.binary_search(&sequence).is_ok();
    if let Some(subscription) = schema.subscription() {
        counter.surplus = surplus::of_new_row(database, subscription, id, &counter, is_folded)?;
    }
    if let Some(surplus) = &mut counter.surplus {
        surplus.merge_lines(&mut counter.state);
    }
    if !journal::try_delete(journal, id, counter.first_record, is_folded)? {
        return Ok(false);
    }
    row.write(identity, &counter);
    Ok(true)
}
