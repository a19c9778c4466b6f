//! Saving a backlog's entries, within the current transaction.
//!
//! Under the partition's lock, [`Saver::take`] copies what an entry has to save. Under none,
//! [`Saver::write`] puts that into the tables. If the transaction aborts, the entry goes back.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::mem;
use std::rc::Rc;

use rate_limit_core::counter::{Delta, Hold, NO_OWNER, StateChange};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Sequence, StoredCounter};
use rate_limit_core::time::Instant;
use rate_limit_core::{Id, Identity, Result, encoding};

use super::surplus_lines::FutureAccount;
use super::{replication, surplus};
use crate::ledger::{Backlog, Database, Entries, Pending, Saving, TRANSACTION};
use crate::pg::lock::Lock;
use crate::pg::relation::{Access, Relation};
use crate::pg::session;
use crate::shmem::commits::Finished;
use crate::shmem::{Entry, Locking, Pin};
use crate::store::counters::{self, CounterRow};
use crate::store::{TableName, journal};

/// How many urgent entries of one partition a rule set has saved in one pass. The rest of them join
/// [`Backlog::Flood`], and so hold up no other set.
const URGENT_PER_RULE_SET: usize = 8;
/// So many cells, or so many records, take about as long to save as one more row.
const CELLS_PER_ROW: usize = 64;
const RECORDS_PER_ROW: usize = 4;
/// While its calls go on, a counter is due for a fold once it has a record for each so many cells.
const CELLS_PER_RECORD_DUE: usize = 32;

/// What is to be written for an entry.
enum Write {
    /// The row of a counter that has no journal records.
    Row(StoredCounter),
    /// The row, in place of the records that it includes.
    Fold { counter: StoredCounter, included: Finished },
    /// A record with the cells of a long log that have changed.
    Tail { sequence: Sequence, record: JournalRecord },
    /// The entry lacks something of a publisher's, so its own state must not be written. The
    /// records are folded from the tables, with this one for its unsaved charges.
    Superseded(Option<JournalRecord>),
}

/// An entry on its way to disk.
struct Taken {
    pin: Pin<Entries>,
    pending: Pending,
    storage: Storage,
    write: Write,
    /// What a subscriber's unsaved charges of a quota add to the key's account.
    surplus: Option<Delta>,
}

/// Saves one backlog's entries, for as long as one transaction lasts.
pub struct Saver<'a> {
    database: &'a Rc<Database>,
    backlog: Backlog,
    /// Even a long log with few records is to be folded.
    folds_all: bool,
    /// Set if a publisher's rows may replace those that are written here.
    subscription: Option<u32>,
    /// Each is opened when it is first needed, and is not tried again if it was locked.
    tables: [(TableName, OnceCell<Option<Relation>>); 3],
    /// How many urgent entries each rule set has had saved in the current partition.
    turns: HashMap<String, usize>,
    /// How many more stripes may be taken for surplus lines.
    extra_stripes: usize,
    /// How much work has been done, in rows.
    pub done: usize,
}

impl<'a> Saver<'a> {
    /// `None` if a table that all of the backlog needs is locked. For logged counters, also during
    /// a subscription's first copy.
    pub fn new(
        database: &'a Rc<Database>,
        backlog: Backlog,
        folds_all: bool,
        extra_stripes: usize,
    ) -> Option<Self> {
        use TableName::{Journal, LoggedCounters, UnloggedCounters};
        let tables =
            [UnloggedCounters, LoggedCounters, Journal].map(|name| (name, OnceCell::new()));
        let subscription = database.schema.subscription();
        let turns = HashMap::new();
        let saver = Self {
            database,
            backlog,
            folds_all,
            subscription,
            tables,
            turns,
            extra_stripes,
            done: 0,
        };
        let can_start = if backlog == Backlog::Unlogged {
            saver.table(UnloggedCounters).is_some()
        } else {
            saver.table(LoggedCounters).is_some()
                && saver.table(Journal).is_some()
                && !database.schema.is_being_copied()
        };
        can_start.then_some(saver)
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
        let (queue, now) = (self.database.queue(self.backlog), session::clock());
        queue.start_round(&Entries::lock_one(partition), partition);
        self.turns.clear();
        while self.done < budget {
            session::check_for_interrupts();
            let mut locked = Entries::lock_one(partition);
            let Some(mut entry) = queue.pop(&mut locked, partition) else { return Ok(true) };
            let taken = self.take(&mut entry, partition, now)?;
            drop(locked);
            let Some(taken) = taken else { continue };
            if self.write(&taken)? {
                self.write_surplus(taken)?;
            } else {
                TRANSACTION.with(|open| open.give_up_saving_one(&taken.pin));
            }
        }
        Ok(false)
    }

    /// Copies what an entry has to save, if that is due. From here on the transaction answers for it.
    fn take(
        &mut self,
        entry: &mut Entry<'_, Entries>,
        partition: u32,
        now: Instant,
    ) -> Result<Option<Taken>> {
        if entry.value.pending.is_empty() || !entry.is_in(self.database) {
            return Ok(None);
        }
        if entry.has_expired(now) {
            // Whatever row it has expires no later, and is left to cleanup.
            entry.value.pending.unsaved = StateChange::Unchanged;
            entry.value.pending.charged = 0;
            return Ok(None);
        }
        // A superseded entry with unsaved charges is being loaded again, or that has failed.
        if !entry.value.loaded {
            if entry.is_pinned() {
                self.database.queue(self.backlog).push(entry);
                return Ok(None);
            }
            (entry.value.loaded, entry.value.superseded) = (true, true);
        }
        let identity = encoding::decode(entry.label())?;
        if let Some(later) = self.take_turn(entry, &identity) {
            self.database.queue(later).push(entry);
            return Ok(None);
        }

        let revision = self.database.revision();
        if mem::replace(&mut entry.value.revision, revision) != revision {
            // Plain SQL may have changed the row, or added records with any numbers.
            entry.value.pending.first_record = 0;
            entry.value.pending.must_rewrite();
        }
        // What the entry gets back if this transaction aborts.
        let mut taken_on = entry.value.pending;
        let surplus = self.future_account(&identity, entry.value.storage).and_then(|account| {
            let charged = taken_on.charged.into();
            entry.counter(&mut Hold::default(), NO_OWNER).newest_surplus(account.sum, charged)
        });
        let write = self.choose_write(entry, &identity, partition);
        match &write {
            // The records stay with the entry for a later fold, and there is one more.
            Write::Tail { .. } => {
                entry.value.pending.unsaved = StateChange::Unchanged;
                entry.value.pending.charged = 0;
                entry.note_record(self.database);
                taken_on.records = 0;
            }
            Write::Row(counter) | Write::Fold { counter, .. } => {
                entry.value.pending =
                    Pending { first_record: counter.first_record, ..Pending::NONE };
                self.done += entry.cells.weight() / CELLS_PER_ROW;
            }
            Write::Superseded(_) => {
                entry.value.has_lost_changes |= taken_on.is_unsaved();
                entry.value.pending = Pending::NONE;
            }
        }
        self.done += 1 + taken_on.records as usize / RECORDS_PER_ROW;
        TRANSACTION
            .with(|open| open.saving.push(Saving::new(self.database, entry.pin(), taken_on)));
        let (pin, storage) = (entry.pin(), entry.value.storage);
        Ok(Some(Taken { pin, pending: taken_on, storage, write, surplus }))
    }

    /// Also has the counter forget which of its cells have changed.
    fn choose_write(
        &self,
        entry: &mut Entry<'_, Entries>,
        identity: &Identity<'_>,
        partition: u32,
    ) -> Write {
        let Pending { unsaved, moved, .. } = entry.value.pending;
        if entry.value.superseded {
            return Write::Superseded(entry.unsaved_charges(identity, 0));
        }
        if entry.value.storage != Storage::Logged && !moved {
            return Write::Row(entry.final_state(identity));
        }
        let tail = entry.counter(&mut Hold::default(), NO_OWNER).take_tail();
        // A tail would replace a publisher's cells too, if its row came to lie under that record.
        let can_append = unsaved == StateChange::Grew
            && !moved
            && !entry.has_many_records()
            && self.subscription.is_none();
        if can_append && let Some(delta) = tail {
            let record = JournalRecord::new(identity, entry.value.limit(), delta);
            return Write::Tail { sequence: self.database.sequencer.take_number(false), record };
        }
        let included = self.database.sequencer.finished_in(partition);
        let (horizon, first_record) = (included.horizon, included.first_missing());
        Write::Fold {
            counter: StoredCounter { horizon, first_record, ..entry.final_state(identity) },
            included,
        }
    }

    /// Returns the backlog that an entry is to wait in, if it is not to be saved in this pass.
    fn take_turn(
        &mut self,
        entry: &mut Entry<'_, Entries>,
        identity: &Identity<'_>,
    ) -> Option<Backlog> {
        match self.backlog {
            Backlog::Urgent => {
                let turns = self.turns.entry(identity.rule_set.to_owned()).or_default();
                *turns += 1;
                (*turns > URGENT_PER_RULE_SET).then_some(Backlog::Flood)
            }
            Backlog::Journaled if !self.folds_all => {
                let is_busy = mem::take(&mut entry.value.pending.has_new_record);
                let records = entry.value.pending.records as usize;
                let has_few = records < entry.cells.weight() / CELLS_PER_RECORD_DUE;
                (is_busy && has_few).then_some(Backlog::Journaled)
            }
            _ => None,
        }
    }

    /// Returns false, having changed nothing, if a table, a row or a record is locked, or if a
    /// publisher is to go first.
    fn write(&self, taken: &Taken) -> Result<bool> {
        let (id, identity) = (taken.pin.id(), encoding::decode(taken.pin.label())?);
        match &taken.write {
            Write::Row(counter) => {
                let Some(row) = self.find_row(TableName::UnloggedCounters, id)? else {
                    return Ok(false);
                };
                row.write(&identity, counter);
                Ok(true)
            }
            Write::Fold { counter, included } => self.fold(taken, &identity, counter, included),
            Write::Tail { sequence, record } => {
                let Some(journal) = self.table(TableName::Journal) else { return Ok(false) };
                journal::append(journal, id, *sequence, &identity, record);
                Ok(true)
            }
            Write::Superseded(unsaved) => {
                let Some(journal) = self.journal_to_fold(taken)? else { return Ok(false) };
                let Some(row) = self.find_row(TableName::LoggedCounters, id)? else {
                    return Ok(false);
                };
                replication::fold_from_tables(
                    self.database,
                    journal,
                    row,
                    &identity,
                    unsaved.clone(),
                )
            }
        }
    }

    /// `None` unless the counter is a subscriber's logged quota.
    fn future_account<'i>(&self, of: &Identity<'i>, storage: Storage) -> Option<FutureAccount<'i>> {
        let has_surplus = self.subscription.is_some() && storage == Storage::Logged;
        has_surplus.then(|| FutureAccount::of(of)).flatten()
    }

    /// Follows the write of a counter. A subscriber folds a quota's surplus lines along with its sum.
    fn write_surplus(&mut self, Taken { pin, storage, surplus, .. }: Taken) -> Result<()> {
        let identity = encoding::decode(pin.label())?;
        let Some(account) = self.future_account(&identity, storage) else { return Ok(()) };
        let has_stripe = self.extra_stripes > 0 && Lock::Stripe(account.partition()).try_acquire();
        self.extra_stripes -= usize::from(has_stripe);
        // `new` has opened both.
        let tables = self.table(TableName::Journal).zip(self.table(TableName::LoggedCounters));
        let Some((journal, rows)) = tables else { return Ok(()) };
        if let Some(surplus) = surplus {
            account.append(self.database, journal, surplus)?;
        }
        if !(has_stripe && account.fold(self.database, journal, rows)?) {
            // That brings the sum back in a later pass, with nothing unsaved.
            Entries::lock_one(pin.partition()).get(&pin).note_record(self.database);
        }
        Ok(())
    }

    /// Finds the counter's rows, deletes the records that it includes, and writes the rows.
    fn fold(
        &self,
        taken: &Taken,
        identity: &Identity<'_>,
        counter: &StoredCounter,
        included: &Finished,
    ) -> Result<bool> {
        let (id, Pending { first_record, moved, .. }) = (taken.pin.id(), taken.pending);
        let Some(journal) = self.journal_to_fold(taken)? else { return Ok(false) };
        // A counter that has moved may have left a row in either table.
        let own = counters::tables(identity.first_storage, counter.storage);
        let mut rows = Vec::new();
        for &name in if moved { &counters::TABLES } else { own } {
            let Some(row) = self.find_row(name, id)? else { return Ok(false) };
            rows.push((name, row));
        }
        let is_folded = |sequence| included.contains(sequence);
        let mut counter = Cow::Borrowed(counter);
        if let Some(subscription) = self.subscription {
            counter.to_mut().surplus =
                surplus::of_new_row(self.database, subscription, id, &counter, is_folded)?;
        }
        if !journal::try_delete(journal, id, first_record, is_folded)? {
            return Ok(false);
        }
        for (name, row) in rows {
            if own.contains(&name) {
                row.write(identity, &counter);
            } else {
                row.delete();
            }
        }
        Ok(true)
    }

    /// `None` if it is locked, or if the counter's records are better left to a publisher.
    fn journal_to_fold(&self, taken: &Taken) -> Result<Option<&Relation>> {
        let Some(journal) = self.table(TableName::Journal) else { return Ok(None) };
        let waits = !taken.pending.is_unsaved()
            && replication::awaits_publisher(self.database, journal, taken.pin.id())?;
        Ok((!waits).then_some(journal))
    }

    /// `None` if the table or the row is locked.
    fn find_row(&self, name: TableName, id: Id) -> Result<Option<CounterRow<'_>>> {
        self.table(name).map_or(Ok(None), |table| CounterRow::find(table, id))
    }
}
