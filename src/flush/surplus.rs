//! Keeping what a logical subscriber has used of a counter, when its publisher replaces the row.
//!
//! A row that is saved here says which part of it is [surplus]. Before the publisher's row takes its
//! place, that part goes into a journal record, and so adds to the new row.

use rate_limit_core::counter::{Delta, State, StateChange, surplus};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Sequence, StoredCounter};
use rate_limit_core::{ErrorKind, Id, Identity, Result, encoding};

use crate::ledger::{Database, Entries};
use crate::pg::Row;
use crate::pg::relation::Access;
use crate::shmem::Locking;
use crate::store::{self, TableName, counters, journal};

/// The surplus of a row that is about to replace the old one and the records that are `folded`.
pub fn of_new_row(
    database: &Database,
    id: Id,
    new: &StoredCounter,
    folded: impl Fn(Sequence) -> bool,
) -> Result<Option<State>> {
    let is_known = |sequence, record: &JournalRecord| folded(sequence) && !record.is_new_here();
    let known = unless_corrupt(journal::recover(&database.schema, id, is_known))?;
    let known = known.filter(|known| known.shape == new.shape);
    let (earlier, before) = known.map(|known| (known.surplus, known.state)).unzip();
    Ok(surplus::grow(new.shape, earlier.flatten().as_ref(), before.as_ref(), &new.state))
}

/// Comes before a publisher's change to `arriving` deletes or replaces the counter's row.
pub fn carry_over(database: &Database, arriving: Row<'_>) -> Result<()> {
    let old = counters::read(&database.schema, store::id(arriving), Storage::Logged, false);
    let Some(StoredCounter { shape, first_storage, limit, surplus: Some(surplus), .. }) =
        unless_corrupt(old)?
    else {
        return Ok(());
    };
    store::with_identity(arriving, (shape, first_storage), |identity| {
        let record = JournalRecord::new(&identity, limit, Delta::of_surplus(surplus));
        append(database, store::id(arriving), &identity, &record)
    })
}

/// Comes before a publisher's change supersedes the counter's entry, which then cannot be saved.
/// The caller shares the stripe.
pub fn save_entry(database: &Database, id: Id) -> Result<()> {
    let mut locked = Entries::lock_for(id);
    let Some(mut entry) = locked.find(id, |entry| entry.is_current(database)) else {
        return Ok(());
    };
    if !entry.value.pending.is_unsaved() || entry.value.storage != Storage::Logged {
        return Ok(());
    }
    let pin = entry.pin();
    let identity: Identity<'_> = encoding::decode(pin.label())?;
    let (ours, finished) =
        (entry.final_state(&identity), database.sequencer.finished_in(pin.partition()));
    (entry.value.pending.unsaved, entry.value.superseded) = (StateChange::Unchanged, true);
    drop(locked);

    let saved = journal::recover(&database.schema, id, |sequence, _| finished.contains(sequence));
    let saved = unless_corrupt(saved)?.filter(|saved| saved.shape == ours.shape);
    let saved = saved.map(|saved| saved.state);
    let Some(unsaved) = surplus::grow(ours.shape, None, saved.as_ref(), &ours.state) else {
        return Ok(());
    };
    let record = JournalRecord::new(&identity, ours.limit, Delta::of_surplus(unsaved));
    append(database, id, &identity, &record)
}

fn append(
    database: &Database,
    id: Id,
    identity: &Identity<'_>,
    record: &JournalRecord,
) -> Result<()> {
    let table = database.schema.open(TableName::Journal, Access::Write)?;
    journal::append(&table, id, database.sequencer.take_number(), identity, record);
    Ok(())
}

/// A corrupt row must stop neither replication nor the saving of other keys.
fn unless_corrupt(read: Result<Option<StoredCounter>>) -> Result<Option<StoredCounter>> {
    match read {
        Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
        other => other,
    }
}
