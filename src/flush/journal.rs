//! A commit's journal records.

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::JournalRecord;
use rate_limit_core::{ErrorKind, Identity, Result, encoding};
use smallvec::SmallVec;

use crate::ledger::{Database, Entries, Held, TRANSACTION};
use crate::pg::relation::Access;
use crate::pg::session;
use crate::shmem::Locking;
use crate::store::{TableName, journal};

/// Adds a record for each of this transaction's logged holds.
pub fn append(database: &Database) -> Result<()> {
    let mut holds: SmallVec<[_; 8]> = TRANSACTION.with(|open| {
        let is_due = |held: &Held| held.storage == Storage::Logged && !held.hold.is_empty();
        let due = open.held.iter().enumerate().filter(|(_, held)| is_due(held));
        let is_truncated = open.edits.truncated(Storage::Logged);
        due.filter(|_| !is_truncated)
            .map(|(position, held)| (held.pin.partition(), position))
            .collect()
    });
    if holds.is_empty() {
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
    holds.sort_unstable();
    TRANSACTION.with(|open| holds[..].clone_into(&mut open.journaled));
    let sequence =
        database.sequencer.begin(holds.iter().map(|&(partition, _)| partition).collect());
    session::with_snapshot(|| {
        for (partition, position) in holds {
            session::check_for_interrupts();
            let change = TRANSACTION.with(|open| {
                let Held { pin, hold, .. } = &mut open.held[position];
                let mut locked = Entries::lock_one(partition);
                let mut entry = locked.get(pin);
                let limit = entry.value.limit();
                entry.is_in(database).then(|| {
                    let mut delta = entry.counter(hold, 0).delta();
                    if entry.value.superseded {
                        delta.lift_upper_bound();
                    }
                    (pin.clone(), limit, delta)
                })
            });
            let Some((pin, limit, delta)) = change else { continue };
            let identity: Identity<'_> = encoding::decode(pin.label())?;
            let Identity { shape, first_storage, .. } = identity;
            let record = JournalRecord { shape, first_storage, limit, delta };
            journal::append(&table, (pin.id(), sequence), &identity, &record);
        }
        Ok(())
    })
}
