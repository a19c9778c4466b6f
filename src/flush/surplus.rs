//! Keeping what a logical subscriber has charged to a counter, when its publisher replaces the row.
//!
//! A row that is saved here says which part of it is [`Surplus`]. Before the publisher's row takes its
//! place, that part goes into a journal record, and so adds to the new row.

use rate_limit_core::counter::{Delta, Surplus};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Sequence, StoredCounter};
use rate_limit_core::{ErrorKind, Id, Result};

use crate::ledger::Database;
use crate::pg::Row;
use crate::pg::relation::Access;
use crate::store::{self, TableName, counters, journal};

/// The surplus of a row that is about to replace the old one and the records that are `folded`.
pub fn of_new_row(
    database: &Database,
    subscription: u32,
    id: Id,
    new: &StoredCounter,
    folded: impl Fn(Sequence) -> bool,
) -> Result<Option<Surplus>> {
    let is_known = |sequence, record: &JournalRecord| folded(sequence) && !record.is_new_here();
    let known = unless_corrupt(journal::recover(&database.schema, id, is_known))?;
    let known = known.filter(|known| known.shape == new.shape);
    let (earlier, before) = known.map(|known| (known.surplus, known.state)).unzip();
    Ok(Surplus::grown(new.shape, subscription, earlier.flatten(), (before.as_ref(), &new.state)))
}

/// Comes before a publisher's change to `arriving` deletes or replaces the counter's row.
pub fn carry_over(database: &Database, arriving: Row<'_>) -> Result<()> {
    let (schema, id) = (&database.schema, store::id(arriving));
    let old = unless_corrupt(counters::read(schema, id, Storage::Logged, false))?;
    let Some(StoredCounter { shape, first_storage, limit, state, surplus: Some(surplus), .. }) =
        old
    else {
        return Ok(());
    };
    if schema.subscription() != Some(surplus.subscription) {
        return Ok(());
    }
    let table = schema.open(TableName::Journal, Access::Write)?;
    store::with_identity(arriving, (shape, first_storage), |identity| {
        let record = JournalRecord::new(&identity, limit, Delta::of_surplus(surplus, &state));
        journal::append(&table, id, database.sequencer.take_number(true), &identity, &record);
    });
    Ok(())
}

/// A corrupt row must stop neither replication nor the saving of other keys.
pub fn unless_corrupt(read: Result<Option<StoredCounter>>) -> Result<Option<StoredCounter>> {
    match read {
        Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
        other => other,
    }
}
