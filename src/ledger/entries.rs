//! A counter's entry: whether it counts, what its row lacks, and when it can go.

use rate_limit_core::counter::{CounterMut, Growth, Hold, NO_OWNER, Owner, State, StateChange};
use rate_limit_core::rule::{SHORT_MEMORY, Storage};
use rate_limit_core::stored::{JournalRecord, StoredCounter};
use rate_limit_core::time::{Instant, SECOND, Span};
use rate_limit_core::{Identity, Policy};

use super::database::{Backlog, SharedDatabase};
use super::state::{Entries, Pending};
use crate::pg::session;
use crate::shmem::{CellList, CellRef, Entry, LinePin};

/// How many journal records make a fold urgent. A counter gets one more for each few cells, so that
/// rewriting its row costs each record little.
const MANY_RECORDS: usize = 256;
const CELLS_PER_RECORD_URGENT: usize = 4;
/// A key that has been called repeatedly, and last within this time, is likely to be called again.
const RECENT: Span = 5 * SECOND;

impl<'e> Entry<'e, Entries> {
    pub fn counter<'a>(
        &'a mut self,
        hold: &'a mut Hold<CellRef, LinePin>,
        owner: Owner,
    ) -> CounterMut<'a, CellList<'e>> {
        CounterMut::new(&mut self.value.counter, &mut self.cells, hold, owner)
    }

    /// Whether the entry is this database's, and its table has not been truncated since.
    pub fn is_in(&self, database: &SharedDatabase) -> bool {
        *self.fixed == database.key
            && self.value.truncations == database.truncations(self.value.storage)
    }

    /// Whether the entry is to be loaded again, since its row may have been written by hand. One that
    /// is pinned cannot be.
    pub(super) fn is_outdated(&self, database: &SharedDatabase) -> bool {
        self.value.revision != database.revision() && self.can_be_reloaded() && !self.is_pinned()
    }

    /// Whether the entry, rather than the tables, has the counter's state.
    pub fn is_current(&self, database: &SharedDatabase) -> bool {
        self.is_in(database)
            && self.value.loaded
            && !self.value.superseded
            && !self.is_outdated(database)
    }

    pub fn can_be_reloaded(&self) -> bool {
        self.value.storage != Storage::Memory && self.value.pending.is_empty()
    }

    /// Whether there is nothing left of the counter, in memory or on disk.
    pub fn has_expired(&self, now: Instant) -> bool {
        let Pending { unsaved, records, moved, charged, .. } = self.value.pending;
        let is_empty = || self.value.counter.expires_at(&self.cells) <= now;
        if !self.value.loaded {
            return charged == 0;
        }
        unsaved != StateChange::NeedsRewrite && records == 0 && !moved && is_empty()
    }

    /// Whether the entry has expired, and its key is not about to be called again. An entry that is
    /// dropped costs that call a search of the tables.
    pub fn is_idle(&self, now: Instant) -> bool {
        let is_recent = |at| (now - RECENT..=now).contains(&at);
        self.has_expired(now) && !self.value.counter.reused_at().is_some_and(is_recent)
    }

    /// Notes a change to what is final that is in no table. Neither allocates nor fails.
    pub fn note_unsaved(&mut self, database: &SharedDatabase, effect: StateChange) {
        if effect == StateChange::Unchanged || self.value.storage == Storage::Memory {
            return;
        }
        let pending = &mut self.value.pending;
        if !pending.is_unsaved() {
            pending.since = session::clock();
        }
        pending.unsaved = pending.unsaved.max(effect);
        self.enqueue(database);
    }

    /// Updates [`Pending::charged`], which stays between 0 and about 18 trillion units.
    pub fn note_growth(&mut self, Growth { is_from_empty, added }: Growth) {
        if self.value.storage != Storage::Memory {
            let before = if is_from_empty { 0 } else { self.value.pending.charged };
            let sum = added.saturating_add(before.into());
            self.value.pending.charged = sum.clamp(0, u64::MAX.into()) as u64;
        }
    }

    /// Notes a change to what is final that is in the journal. Neither allocates nor fails.
    pub fn note_record(&mut self, database: &SharedDatabase) {
        self.value.pending.records = self.value.pending.records.saturating_add(1);
        self.value.pending.has_new_record = true;
        self.enqueue(database);
    }

    pub(super) fn set_storage(&mut self, database: &SharedDatabase, storage: Storage) {
        (self.value.storage, self.value.truncations) = (storage, database.truncations(storage));
    }

    /// Has the counter saved in another storage, and removed from this one.
    pub fn move_to(&mut self, database: &SharedDatabase, storage: Storage) {
        self.set_storage(database, storage);
        self.value.pending.moved = true;
        self.note_unsaved(database, StateChange::Grew);
        self.enqueue(database);
    }

    /// Whether the counter takes more than [`SHORT_MEMORY`] from its latest call to empty, so that
    /// a crash must not lose it.
    pub fn has_lasting_debt(&self) -> bool {
        let counter = &self.value.counter;
        counter.expires_at(&self.cells) > counter.time(0) + SHORT_MEMORY
    }

    /// Notes again what the row lacks, after a save has failed. Neither allocates nor fails.
    pub fn restore_pending(&mut self, database: &SharedDatabase, earlier: Pending) {
        let later = self.value.pending;
        self.value.pending = Pending {
            since: if earlier.is_unsaved() { earlier.since } else { later.since },
            first_record: earlier.first_record.min(later.first_record),
            charged: earlier.charged.saturating_add(later.charged),
            records: earlier.records.saturating_add(later.records),
            has_new_record: later.has_new_record,
            unsaved: earlier.unsaved.max(later.unsaved),
            moved: earlier.moved || later.moved,
        };
        // The counter has forgotten which cells had changed.
        self.value.pending.must_rewrite();
        self.enqueue(database);
    }

    pub fn has_many_records(&self) -> bool {
        self.value.pending.records as usize
            >= MANY_RECORDS + self.cells.weight() / CELLS_PER_RECORD_URGENT
    }

    fn enqueue(&mut self, database: &SharedDatabase) {
        let backlog = match self.value.storage {
            Storage::Logged if self.value.pending.is_unsaved() || self.has_many_records() => {
                Backlog::Urgent
            }
            Storage::Logged => Backlog::Journaled,
            _ => Backlog::Unlogged,
        };
        database.queue(backlog).push(self);
    }

    /// The record that [`Pending::charged`] would have, unless that has expired by `now`.
    pub fn unsaved_charges(
        &mut self,
        identity: &Identity<'_>,
        now: Instant,
    ) -> Option<JournalRecord> {
        let (charged, mut hold) = (self.value.pending.charged, Hold::default());
        if charged == 0 {
            return None;
        }
        let mut counter = self.counter(&mut hold, NO_OWNER);
        counter.advance(&Policy::new(identity.shape, None, None), now);
        let (delta, growth) = (counter.newest_charges(charged.into()), counter.growth);
        self.note_growth(growth);
        (!growth.is_from_empty).then(|| JournalRecord::new(identity, self.value.limit(), delta))
    }

    /// What is final, as a row that includes no journal record.
    pub fn final_state(&mut self, identity: &Identity<'_>) -> StoredCounter {
        let state = self.counter(&mut Hold::default(), NO_OWNER).state();
        self.stored(identity, state)
    }

    /// The same with what open transactions hold.
    pub fn live_state(&mut self, identity: &Identity<'_>) -> StoredCounter {
        let state = self.counter(&mut Hold::default(), NO_OWNER).live_state();
        self.stored(identity, state)
    }

    fn stored(&self, identity: &Identity<'_>, state: State) -> StoredCounter {
        let kind = (identity.shape, identity.first_storage);
        StoredCounter::new(kind, self.value.storage, self.value.limit(), state)
    }
}
