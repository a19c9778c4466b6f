//! A commit's journal records.

use rate_limit_core::counter::NO_OWNER;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Sequence};
use rate_limit_core::{ErrorKind, Identity, Result, encoding};

use super::surplus_lines::{self, FutureAccount};
use crate::ledger::{Database, Entries, Held, SavedBy, TRANSACTION, Transaction};
use crate::pg::relation::{Access, Relation};
use crate::pg::session;
use crate::shmem::Locking;
use crate::store::{TableName, journal};

/// Adds a record for each of this transaction's logged holds.
pub fn append(database: &Database) -> Result<()> {
    let positions = TRANSACTION.with(|open| due(open));
    if positions.is_empty() {
        return Ok(());
    }
    let table = match database.schema.open(TableName::Journal, Access::Write) {
        Ok(table) => table,
        // The extension is being dropped. If that is rolled back, the worker saves these holds.
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Mismatch) => {
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    let is_subscriber = surplus_lines::commits_as_subscriber(database)?;
    let partitions = TRANSACTION.with(|open| {
        open.journaled.clone_from(&positions);
        positions.iter().map(|&position| open.held[position].pin.partition()).collect()
    });
    let sequence = database.sequencer.begin(partitions, is_subscriber);
    session::with_snapshot(|| {
        for position in positions {
            session::check_for_interrupts();
            append_one(database, &table, position, sequence, is_subscriber)?;
        }
        Ok(())
    })
}

/// The positions of the holds that need a record, in the order of their partitions.
fn due(open: &Transaction) -> Vec<usize> {
    // The truncation ends these counters, and a record would bring a part of them back.
    if open.edits.truncated(Storage::Logged) {
        return Vec::new();
    }
    let is_due = |held: &Held| held.saved_by == SavedBy::Journal && !held.hold.is_empty();
    let mut positions: Vec<_> = (0..open.held.len()).filter(|&it| is_due(&open.held[it])).collect();
    positions.sort_by_key(|&position| open.held[position].pin.partition());
    positions
}

fn append_one(
    database: &Database,
    table: &Relation,
    position: usize,
    sequence: Sequence,
    is_subscriber: bool,
) -> Result<()> {
    let pin = TRANSACTION.with(|open| open.held[position].pin.clone());
    let identity: Identity<'_> = encoding::decode(pin.label())?;
    let account = if is_subscriber { FutureAccount::of(&identity) } else { None };
    let changes = TRANSACTION.with(|open| {
        let mut locked = Entries::lock_one(pin.partition());
        let mut entry = locked.get(&pin);
        if !entry.is_in(database) {
            return None;
        }
        let counter = entry.counter(&mut open.held[position].hold, NO_OWNER);
        let surplus = account.as_ref().and_then(|account| counter.held_surplus(account.sum));
        let mut delta = counter.delta();
        if entry.value.superseded {
            delta.lift_upper_bound();
        }
        Some((JournalRecord::new(&identity, entry.value.limit(), delta), surplus))
    });
    let Some((record, surplus)) = changes else { return Ok(()) };
    journal::append(table, pin.id(), sequence, &identity, &record);
    if let Some((account, surplus)) = account.zip(surplus) {
        account.append(database, table, surplus)?;
    }
    Ok(())
}
