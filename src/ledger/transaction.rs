//! What the current transaction holds, and what its end does to that.
//!
//! The methods for commit and abort neither allocate nor fail.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::Id;
use rate_limit_core::counter::{CounterMut, Hold, NO_OWNER, Owner, StateChange};
use rate_limit_core::rule::{Counts, Storage};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::database::Database;
use super::state::{Entries, Pending};
use super::table_edits::TableEdits;
use super::undo_log::UndoLog;
use crate::pg::{Backend, session};
use crate::shmem::{self, CellList, CellRef, Entry, LinePin, Locking, Pin, commits};

const TOP_LEVEL: Owner = 1;
/// A transaction is large if its entries take more bytes than this: see [`shmem::Share`]. The
/// largest is left out, since one call on a long log should not make it so.
const SMALL_TRANSACTION: usize = 64 * 1024;

/// How a hold gets to disk once it has committed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SavedBy {
    /// A record that its own transaction writes.
    Journal,
    Worker,
    Nobody,
}

impl From<Storage> for SavedBy {
    fn from(storage: Storage) -> Self {
        match storage {
            Storage::Logged => Self::Journal,
            Storage::Unlogged => Self::Worker,
            Storage::Memory => Self::Nobody,
        }
    }
}

/// What becomes of an operation's changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// The current subtransaction holds them.
    Held,
    /// They are final at once.
    Final,
    /// They go only with this subtransaction: see [`CounterMut::clearer`].
    WithClearer(Owner),
}

impl From<Counts> for Fate {
    fn from(counts: Counts) -> Self {
        match counts {
            Counts::Commits => Self::Held,
            Counts::Attempts => Self::Final,
        }
    }
}

/// An entry that the transaction holds.
pub struct Held {
    pub pin: Pin<Entries>,
    pub hold: Hold<CellRef, LinePin>,
    pub saved_by: SavedBy,
    /// The entry's size as of this transaction's last call.
    bytes: usize,
}

/// An entry whose row this transaction is writing, and what the row lacked.
pub struct Saving {
    database: Rc<Database>,
    pin: Pin<Entries>,
    pending: Pending,
}

impl Saving {
    pub fn new(database: &Rc<Database>, pin: Pin<Entries>, pending: Pending) -> Self {
        database.folding.fetch_add(pending.records.into(), Relaxed);
        database.saving.fetch_add(pending.is_unsaved().into(), Relaxed);
        Self { database: database.clone(), pin, pending }
    }

    /// Puts the entry back into its backlog.
    fn give_up(self) {
        let mut locked = Entries::lock_one(self.pin.partition());
        locked.get(&self.pin).restore_pending(&self.database, self.pending);
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        self.database.folding.fetch_sub(self.pending.records.into(), Relaxed);
        self.database.saving.fetch_sub(self.pending.is_unsaved().into(), Relaxed);
    }
}

pub struct Transaction {
    /// Set once the transaction has something that its commit or abort must see to.
    pub database: Option<Rc<Database>>,
    pub held: Vec<Held>,
    /// Where in `held` each entry is.
    positions: FxHashMap<u64, usize>,
    /// The sum of their `bytes`, and the most that any has had.
    held_bytes: usize,
    largest_held: usize,
    /// The positions of the holds that each open subtransaction has steps in, innermost last.
    steps: Vec<(Owner, usize)>,
    /// The positions of the holds that have a journal record, in the order of their partitions.
    pub journaled: Vec<usize>,
    /// How many changes to counters in a table were final at once, and whether any was a logged one.
    pub final_changes: usize,
    pub has_final_logged_change: bool,
    pub undo_log: UndoLog,
    pub saving: Vec<Saving>,
    pub edits: TableEdits,
    pub edited_rules: bool,
    pub cleared_rules: bool,
    /// The counters whose rows or records the transaction has from a publisher.
    pub arrivals: Vec<Id>,
    /// It may have charged a quota while the database was a logical subscriber.
    pub has_surplus: bool,
}

/// Borrowed only where no interrupt is served: see [`Backend`].
pub static TRANSACTION: Backend<Transaction> = Backend::new(Transaction::new());

impl Transaction {
    pub const fn new() -> Self {
        Self {
            database: None,
            held: Vec::new(),
            positions: FxHashMap::with_hasher(FxBuildHasher),
            held_bytes: 0,
            largest_held: 0,
            steps: Vec::new(),
            journaled: Vec::new(),
            final_changes: 0,
            has_final_logged_change: false,
            undo_log: UndoLog::new(),
            saving: Vec::new(),
            edits: TableEdits::NONE,
            edited_rules: false,
            cleared_rules: false,
            arrivals: Vec::new(),
            has_surplus: false,
        }
    }

    pub fn join(&mut self, database: &Rc<Database>) {
        self.database = Some(database.clone());
    }

    pub fn is_large(&self) -> bool {
        self.held_bytes > self.largest_held + SMALL_TRANSACTION
    }

    /// Runs an operation on an entry.
    pub fn operate<T>(
        &mut self,
        database: &Rc<Database>,
        entry: &mut Entry<'_, Entries>,
        fate: Fate,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> T {
        let owner = session::subtransaction();
        self.join(database);
        self.undo_log.note_use(entry, owner);
        let (result, effect) = match fate {
            Fate::Held => self.operate_held(entry, owner, None, operation),
            Fate::WithClearer(clearer) => self.operate_held(entry, owner, Some(clearer), operation),
            Fate::Final => {
                let mut hold = Hold::default();
                let mut counter = entry.counter(&mut hold, owner);
                let result = operation(&mut counter);
                counter.commit();
                let (effect, growth) = (counter.effect, counter.growth);
                entry.note_growth(growth);
                (result, effect)
            }
        };
        entry.note_unsaved(database, effect);
        if effect != StateChange::Unchanged && entry.value.storage != Storage::Memory {
            self.final_changes += 1;
            self.has_final_logged_change |= entry.value.storage == Storage::Logged;
        }
        result
    }

    fn operate_held<T>(
        &mut self,
        entry: &mut Entry<'_, Entries>,
        owner: Owner,
        clearer: Option<Owner>,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> (T, StateChange) {
        let known = self.positions.get(&entry.key()).copied();
        let mut new_hold = Hold::default();
        let hold = match known {
            Some(position) => &mut self.held[position].hold,
            None => &mut new_hold,
        };
        let last_owner = hold.owner();

        let earliest_time = self.undo_log.is_frozen.then(|| self.undo_log.earliest_time(entry));
        let mut counter = entry.counter(hold, owner);
        counter.clearer = clearer;
        let mut bookmark = None;
        if let Some(earliest_time) = earliest_time
            && let Some(before) = counter.bookmark()
        {
            (bookmark, counter.keep_after) = (Some(before), earliest_time);
        }
        let result = operation(&mut counter);
        let (effect, growth) = (counter.effect, counter.growth);
        entry.note_growth(growth);
        if let Some(bookmark) = bookmark {
            self.undo_log.note_time(entry, bookmark, owner, !hold.is_empty());
        }
        if let Some(clearer) = clearer.filter(|&clearer| hold.has_attempts_of(clearer)) {
            self.undo_log.leave_time_to(entry, clearer);
        }

        let is_owners_first = hold.owner() != last_owner;
        let position = known.unwrap_or(self.held.len());
        if is_owners_first && owner != TOP_LEVEL {
            self.steps.push((owner, position));
        }
        let saved_by = SavedBy::from(entry.value.storage);
        if !new_hold.is_empty() {
            self.positions.insert(entry.key(), position);
            self.held.push(Held { pin: entry.pin(), hold: new_hold, saved_by, bytes: 0 });
        }
        if let Some(held) = self.held.get_mut(position) {
            self.held_bytes = self.held_bytes - held.bytes + entry.size();
            self.largest_held = self.largest_held.max(entry.size());
            (held.saved_by, held.bytes) = (saved_by, entry.size());
        }
        (result, effect)
    }

    /// Has the commit write no journal record for an entry, unless that is used again.
    pub fn leave_to_worker(&mut self, entry: &Entry<'_, Entries>) {
        if let Some(&position) = self.positions.get(&entry.key()) {
            self.held[position].saved_by = SavedBy::Worker;
        }
    }

    pub fn commit_subtransaction(&mut self, child: Owner, parent: Owner) {
        let start =
            self.steps.iter().rposition(|&(owner, _)| owner < child).map_or(0, |last| last + 1);
        let mut kept = start;
        for index in start..self.steps.len() {
            let (_, position) = self.steps[index];
            let is_parents_first =
                self.held.get_mut(position).is_some_and(|held| held.hold.adopt(child, parent));
            if is_parents_first && parent != TOP_LEVEL {
                self.steps[kept] = (parent, position);
                kept += 1;
            }
        }
        self.steps.truncate(kept);
    }

    pub fn abort_subtransaction(&mut self, child: Owner) {
        let was_large = self.is_large();
        while let Some((_, position)) = self.steps.pop_if(|(owner, _)| *owner >= child) {
            if let Some(held) = self.held.get_mut(position) {
                held.roll_back(child);
            }
        }
        if self.cleared_rules && self.undo_log.may_have_edits_of(child) {
            for held in self.held.iter_mut().filter(|held| held.hold.has_attempts_of(child)) {
                held.roll_back(child);
            }
        }
        while let Some(held) = self.held.pop_if(|held| held.hold.is_empty()) {
            self.positions.remove(&held.pin.key());
            self.held_bytes -= held.bytes;
        }
        self.edits.roll_back(child);
        if let Some(database) = &self.database {
            self.undo_log.roll_back(database, child);
        }
        if was_large {
            shmem::note_release();
        }
    }

    pub fn commit(&mut self) {
        if let Some(database) = self.database.take() {
            self.finish_journaled(&database);
            self.finish_others(&database);
            self.edits.commit(&database);
            if !self.arrivals.is_empty() {
                database.announcements.fetch_add(1, SeqCst);
            }
            // A subscriber folds only some of those records. The rest wait for the cutover.
            if !self.arrivals.is_empty() || self.has_surplus {
                database.has_orphans.store(true, SeqCst);
            }
            if self.edited_rules {
                database.has_leftovers.store(true, SeqCst);
            }
        }
        self.end();
    }

    /// Makes the holds final that have a record. A fold must see a partition's holds become final
    /// and the commit finish there as one step, so both happen under that partition's lock.
    fn finish_journaled(&mut self, database: &Database) {
        let mut positions = self.journaled.iter().peekable();
        while let Some(&&first) = positions.peek() {
            let partition = self.held[first].pin.partition();
            let mut locked = Entries::lock_one(partition);
            while let Some(&position) =
                positions.next_if(|&&it| self.held[it].pin.partition() == partition)
            {
                let Held { pin, hold, .. } = &mut self.held[position];
                let mut entry = locked.get(pin);
                entry.counter(hold, NO_OWNER).commit();
                if entry.is_in(database) {
                    entry.note_record(database);
                }
            }
            commits::finish_in(partition);
        }
    }

    /// Makes the remaining holds final, and leaves them for the worker to save.
    fn finish_others(&mut self, database: &Database) {
        for Held { pin, hold, .. } in self.held.iter_mut().filter(|held| !held.hold.is_empty()) {
            let mut locked = Entries::lock_one(pin.partition());
            let mut entry = locked.get(pin);
            let mut counter = entry.counter(hold, NO_OWNER);
            counter.commit();
            let (effect, growth) = (counter.effect, counter.growth);
            if entry.is_in(database) {
                entry.note_growth(growth);
                entry.note_unsaved(database, effect);
            }
        }
    }

    pub fn abort(&mut self) {
        self.give_up_saving(0);
        for held in &mut self.held {
            held.roll_back(NO_OWNER);
        }
        if let Some(database) = &self.database {
            self.undo_log.roll_back(database, NO_OWNER);
        }
        self.end();
    }

    /// Gives up all but the first `keep` of the entries that were being saved.
    pub fn give_up_saving(&mut self, keep: usize) {
        self.saving.drain(keep..).for_each(Saving::give_up);
    }

    /// Gives up one of those.
    pub fn give_up_saving_one(&mut self, pin: &Pin<Entries>) {
        if let Some(position) = self.saving.iter().rposition(|it| it.pin.key() == pin.key()) {
            self.saving.swap_remove(position).give_up();
        }
    }

    fn end(&mut self) {
        if !self.journaled.is_empty() {
            commits::end();
        }
        let releases_many = self.is_large() || !self.saving.is_empty();
        *self = Self::new();
        if releases_many {
            shmem::note_release();
        }
    }
}

impl Held {
    fn roll_back(&mut self, owner: Owner) {
        let mut locked = Entries::lock_one(self.pin.partition());
        locked.get(&self.pin).counter(&mut self.hold, NO_OWNER).roll_back(owner);
    }
}
