//! Writing entries to their rows and folding the journal, within the current transaction.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::{Cells, Effect};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{Sequence, StoredCounter};
use rate_limit_core::time::{SECOND, Span};
use rate_limit_core::{ErrorKind, Id, Identity, Result, encoding};

use super::schedule::DEFERRAL;
use crate::ledger::{Backlog, Database, Entries, Pending, Saving, TRANSACTION};
use crate::pg::lock::Lock;
use crate::pg::relation::{Access, Relation};
use crate::pg::session;
use crate::shmem::commits::Finished;
use crate::shmem::{Entry, Locking, Pin};
use crate::store::{TableName, counters, journal};

/// The most work that is taken on under one hold of a partition's lock, in rows.
const HANDFUL: usize = 32;

/// How long a publisher takes at most to fold a record.
const PUBLISHERS_FOLD: Span = DEFERRAL + 5 * SECOND;

/// An entry's final state, on its way to disk.
struct Snapshot {
    pin: Pin<Entries>,
    pending: Pending,
    counter: StoredCounter,
    /// The entry lacks something of a publisher's, so its state must not be written.
    superseded: bool,
}

/// Saves one backlog's entries, for as long as one transaction lasts.
pub struct Saver<'a> {
    database: &'a Rc<Database>,
    backlog: Backlog,
    /// Each is opened when it is first needed, and is not tried again if it was locked.
    tables: [(TableName, OnceCell<Option<Relation>>); 3],
    /// How much work has been done, in rows.
    pub done: usize,
}

impl<'a> Saver<'a> {
    /// `None` if a table that all of the backlog needs is locked. For logged counters, also during
    /// a subscription's first copy.
    pub fn new(database: &'a Rc<Database>, backlog: Backlog) -> Option<Self> {
        use TableName::{Journal, LoggedCounters, UnloggedCounters};
        let tables =
            [UnloggedCounters, LoggedCounters, Journal].map(|name| (name, OnceCell::new()));
        let saver = Self { database, backlog, tables, done: 0 };
        let needed: &[_] = if backlog == Backlog::Unlogged {
            &[UnloggedCounters]
        } else {
            &[LoggedCounters, Journal]
        };
        let is_free = needed.iter().all(|&name| saver.table(name).is_some());
        (is_free && (backlog == Backlog::Unlogged || !database.schema.is_being_copied()))
            .then_some(saver)
    }

    fn table(&self, name: TableName) -> Option<&Relation> {
        let (_, table) = self.tables.iter().find(|(known, _)| *known == name)?;
        table.get_or_init(|| self.database.schema.try_open(name, Access::Write)).as_ref()
    }

    /// Saves a round of a partition's entries, or as many as bring the work done to `budget`.
    /// Returns whether the round is over, as it also is if another process has the stripe.
    pub fn save_partition(&mut self, partition: u32, budget: usize) -> Result<bool> {
        if !Lock::Stripe(partition).try_acquire() {
            return Ok(true);
        }
        self.database.queue(self.backlog).start_round(&Entries::lock_one(partition), partition);
        while self.done < budget {
            session::check_for_interrupts();
            let (snapshots, finished, is_last) = self.take(partition)?;
            for snapshot in snapshots {
                self.write(&snapshot, finished.get())?;
            }
            if is_last {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes a handful of entries from the backlog. From here on the transaction answers for them.
    fn take(&mut self, partition: u32) -> Result<(Vec<Snapshot>, OnceCell<Finished>, bool)> {
        let (mut snapshots, finished, now) = (Vec::new(), OnceCell::new(), session::clock());
        let (database, enough) = (self.database, self.done + HANDFUL);
        let mut locked = Entries::lock_one(partition);
        while self.done < enough {
            let Some(mut entry) = database.queue(self.backlog).pop(&mut locked, partition) else {
                return Ok((snapshots, finished, true));
            };
            let pending = entry.value.pending;
            self.done += 1;
            if pending.is_empty() || !entry.is_in(database) {
                continue;
            }
            if entry.has_expired(now) {
                entry.value.pending.unsaved = Effect::Unchanged;
                continue;
            }
            self.done += entry.cells.count() / 64 + pending.records as usize / 4;
            let finished = (entry.value.storage == Storage::Logged || pending.moved)
                .then(|| finished.get_or_init(|| database.sequencer.finished_in(partition)));
            snapshots.push(self.snapshot(&mut entry, finished)?);
        }
        Ok((snapshots, finished, false))
    }

    fn snapshot(
        &self,
        entry: &mut Entry<'_, Entries>,
        finished: Option<&Finished>,
    ) -> Result<Snapshot> {
        let (mut pending, revision) = (entry.value.pending, self.database.revision());
        // Plain SQL may have added records with any numbers.
        if std::mem::replace(&mut entry.value.revision, revision) != revision {
            pending.first_record = 0;
        }
        TRANSACTION.with(|open| {
            open.join(self.database);
            open.saving.push(Saving { pin: entry.pin(), pending });
        });
        let first_record = finished.map_or(0, Finished::first_missing);
        entry.value.pending = Pending { first_record, ..Pending::NONE };
        let identity = encoding::decode(entry.label())?;
        let counter = entry.final_state(&identity, finished.map_or(0, |finished| finished.horizon));
        Ok(Snapshot { pin: entry.pin(), pending, counter, superseded: entry.value.superseded })
    }

    /// Puts the entry back into its backlog if one of its tables, rows or records is locked, or if
    /// a publisher is to go first.
    fn write(&self, snapshot: &Snapshot, finished: Option<&Finished>) -> Result<()> {
        if !self.try_write(snapshot, finished)? {
            let Snapshot { pin, pending, .. } = snapshot;
            TRANSACTION.with(|open| {
                let own = open.saving.iter().rposition(|saving| saving.pin.key() == pin.key());
                own.map(|own| open.saving.swap_remove(own));
            });
            Entries::lock_one(pin.partition()).get(pin).restore_pending(self.database, *pending);
        }
        Ok(())
    }

    fn try_write(&self, snapshot: &Snapshot, finished: Option<&Finished>) -> Result<bool> {
        let Snapshot { pin, pending, counter, superseded } = snapshot;
        let identity: Identity<'_> = encoding::decode(pin.label())?;
        if !pending.is_unsaved() && self.awaits_publisher(pin.id())? {
            return Ok(false);
        }
        if *superseded {
            return self.try_fold_from_tables(pin.id(), &identity);
        }
        let mut rows = Vec::new();
        let own = counters::tables(identity.first_storage, counter.storage);
        for name in if pending.moved { &counters::TABLES } else { own }.iter().copied() {
            let Some(table) = self.table(name) else { return Ok(false) };
            let Some(row) = counters::find(table, pin.id())? else { return Ok(false) };
            rows.push((table, row, own.contains(&name)));
        }
        if let Some(finished) =
            finished.filter(|_| counter.storage == Storage::Logged || pending.moved)
        {
            let Some(table) = self.table(TableName::Journal) else { return Ok(false) };
            let is_included = |sequence| finished.contains(sequence);
            if !journal::try_delete(table, pin.id(), pending.first_record, is_included)? {
                return Ok(false);
            }
        }
        for (table, row, is_own) in rows {
            match is_own {
                true => counters::write(table, row, pin.id(), &identity, counter),
                false => counters::delete(table, row),
            }
        }
        Ok(true)
    }

    /// Whether a publisher may be about to send the counter's row. That would replace what is folded
    /// here, whereas records are kept and added to it.
    fn awaits_publisher(&self, id: Id) -> Result<bool> {
        if session::has_passed(PUBLISHERS_FOLD, self.database.arrived_at.load(SeqCst)) {
            return Ok(false);
        }
        let first = self.table(TableName::Journal).map(|table| journal::first(table, id));
        // Sequence numbers follow the clock.
        Ok(first.transpose()?.flatten().is_some_and(|at| !session::has_passed(PUBLISHERS_FOLD, at)))
    }

    /// Folds the records that have committed into the row, and leaves the entry out of it.
    fn try_fold_from_tables(&self, id: Id, identity: &Identity<'_>) -> Result<bool> {
        let tables = self.table(TableName::LoggedCounters).zip(self.table(TableName::Journal));
        let Some((rows, records)) = tables else { return Ok(false) };
        let Some(row) = counters::find(rows, id)? else { return Ok(false) };
        let (counter, folded) = match journal::recover(&self.database.schema, id) {
            Ok((Some(counter), folded)) if !folded.is_empty() => (counter, folded),
            // Calls on that key fail with the same error. The other keys are not held up.
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => return Ok(true),
        };
        let is_folded = |sequence| folded.binary_search(&sequence).is_ok();
        let is_free = journal::try_delete(records, id, Sequence::MIN, is_folded)?;
        if is_free {
            counters::write(rows, row, id, identity, &counter);
        }
        Ok(is_free)
    }
}
