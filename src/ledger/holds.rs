//! What the current transaction holds, and what its end does to that.
//!
//! The methods for commit and abort neither allocate nor fail.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::{CounterMut, Effect, Hold, Owner};
use rate_limit_core::rule::{Counts, Storage};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::database::Database;
use super::new_rules::NewRules;
use super::rewinds::Rewinds;
use super::state::{Entries, Pending};
use super::table_edits::{Arrivals, TableEdits};
use crate::pg::Backend;
use crate::shmem::{CellList, CellRef, Entry, Locking, Pin, commits};

const TOP_LEVEL: Owner = 1;
/// How many holds' worth of memory is kept from one transaction for the next.
const KEPT_CAPACITY: usize = 1024;

pub struct Held {
    pub pin: Pin<Entries>,
    pub hold: Hold<CellRef>,
    /// The entry's storage as of this transaction's last call. Only `Logged` gets a journal record.
    pub storage: Storage,
}

/// An entry whose row this transaction is writing, and what the row lacked.
pub struct Saving {
    pub pin: Pin<Entries>,
    pub pending: Pending,
}

pub struct Transaction {
    /// Set once the transaction has something that its commit or abort must see to.
    pub database: Option<Rc<Database>>,
    pub held: Vec<Held>,
    /// Where in `held` each entry is, but for the first: most transactions have no other.
    positions: FxHashMap<u64, usize>,
    /// Which holds each open subtransaction has steps in, innermost last.
    undo: Vec<(Owner, usize)>,
    /// The partition and position of each hold that has a journal record, in order.
    pub journaled: Vec<(u32, usize)>,
    pub saving: Vec<Saving>,
    pub edits: TableEdits,
    pub arrivals: Arrivals,
    /// How many changes to logged or unlogged counters were final at once, and whether any was to a
    /// logged one.
    pub attempts: (usize, bool),
    pub edited_rules: bool,
    pub new_rules: NewRules,
    pub rewinds: Rewinds,
}

/// Borrowed only where no interrupt is served: see [`Backend`].
pub static TRANSACTION: Backend<Transaction> = Backend::new(Transaction::new());

impl Transaction {
    pub const fn new() -> Self {
        Self {
            database: None,
            held: Vec::new(),
            positions: FxHashMap::with_hasher(FxBuildHasher),
            undo: Vec::new(),
            journaled: Vec::new(),
            saving: Vec::new(),
            edits: TableEdits::NONE,
            arrivals: Arrivals::NONE,
            attempts: (0, false),
            edited_rules: false,
            new_rules: NewRules::new(),
            rewinds: Rewinds::new(),
        }
    }

    pub fn join(&mut self, database: &Rc<Database>) {
        if !self.database.as_ref().is_some_and(|own| Rc::ptr_eq(own, database)) {
            self.database = Some(database.clone());
        }
    }

    fn position_of(&self, key: u64) -> Option<usize> {
        match self.held.first()?.pin.key() == key {
            true => Some(0),
            false => self.positions.get(&key).copied(),
        }
    }

    /// Runs an operation on an entry. What it changes is held by `owner` or final at once, as
    /// `counts` says.
    pub fn operate<T>(
        &mut self,
        database: &Rc<Database>,
        entry: &mut Entry<'_, Entries>,
        counts: Counts,
        owner: Owner,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> T {
        let position = self.position_of(entry.key()).filter(|_| counts == Counts::Commits);
        let mut new = Hold::default();
        let hold = position.map_or(&mut new, |position| &mut self.held[position].hold);
        let before = hold.owner();
        if !self.new_rules.is_empty() {
            self.new_rules.note_use(entry);
        }
        let since = (self.rewinds.is_frozen && counts == Counts::Commits)
            .then(|| self.rewinds.since(entry));
        let mut counter = entry.counter(hold, owner);
        let bookmark =
            since.and_then(|since| counter.bookmark().inspect(|_| counter.keep_after = since));
        let result = operation(&mut counter);
        if counts == Counts::Attempts {
            counter.commit();
        }
        let (effect, storage) = (counter.effect, entry.value.storage);
        entry.note_unsaved(database, effect);
        if let Some(bookmark) = bookmark {
            self.rewinds.note(entry, bookmark, owner, !hold.is_empty());
            self.database.get_or_insert_with(|| database.clone());
        }
        if hold.owner() != before && owner != TOP_LEVEL {
            self.undo.push((owner, position.unwrap_or(self.held.len())));
        }
        match position {
            Some(position) => self.held[position].storage = storage,
            None if new.is_empty() => {}
            None => {
                if !self.held.is_empty() {
                    self.positions.insert(entry.key(), self.held.len());
                }
                self.held.push(Held { pin: entry.pin(), hold: new, storage });
                self.join(database);
            }
        }
        if effect != Effect::Unchanged && storage != Storage::Memory {
            self.attempts = (self.attempts.0 + 1, self.attempts.1 || storage == Storage::Logged);
            self.join(database);
        }
        result
    }

    /// Has the commit write no journal record for an entry, unless that is used again. The worker
    /// then saves what was held.
    pub fn leave_unjournaled(&mut self, entry: &Entry<'_, Entries>) {
        if let Some(position) = self.position_of(entry.key()) {
            self.held[position].storage = Storage::Memory;
        }
    }

    pub fn commit_subtransaction(&mut self, child: Owner, parent: Owner) {
        let start =
            self.undo.iter().rposition(|&(owner, _)| owner < child).map_or(0, |last| last + 1);
        let mut kept = start;
        for index in start..self.undo.len() {
            let (_, position) = self.undo[index];
            let first =
                self.held.get_mut(position).is_some_and(|held| held.hold.adopt(child, parent));
            if first && parent != TOP_LEVEL {
                self.undo[kept] = (parent, position);
                kept += 1;
            }
        }
        self.undo.truncate(kept);
    }

    pub fn abort_subtransaction(&mut self, child: Owner) {
        while let Some((_, position)) = self.undo.pop_if(|(owner, _)| *owner >= child) {
            if let Some(held) = self.held.get_mut(position) {
                held.roll_back(child);
            }
        }
        while let Some(held) = self.held.pop_if(|held| held.hold.is_empty()) {
            self.positions.remove(&held.pin.key());
        }
        self.edits.roll_back(child);
        self.undo_traces(child);
    }

    fn undo_traces(&mut self, owner: Owner) {
        if let Some(database) = &self.database {
            self.rewinds.roll_back(database, owner);
            self.new_rules.roll_back(database, owner);
        }
    }

    pub fn commit(&mut self) {
        let Some(database) = self.database.take() else { return };
        for holds in self.journaled.chunk_by(|a, b| a.0 == b.0) {
            let partition = holds[0].0;
            let mut locked = Entries::lock_one(partition);
            for &(_, position) in holds {
                // A hold that is gone from the list was empty.
                let Some(Held { pin, hold, .. }) = self.held.get_mut(position) else { continue };
                let mut entry = locked.get(pin);
                entry.counter(hold, 0).commit();
                if entry.is_in(&database) {
                    entry.note_record(&database);
                }
            }
            commits::finish_in(partition);
        }
        for Held { pin, hold, .. } in self.held.iter_mut().filter(|held| !held.hold.is_empty()) {
            let mut locked = Entries::lock_one(pin.partition());
            let mut entry = locked.get(pin);
            let mut counter = entry.counter(hold, 0);
            counter.commit();
            let effect = counter.effect;
            if entry.is_in(&database) {
                entry.note_unsaved(&database, effect);
            }
        }
        self.edits.commit(&database);
        self.arrivals.commit(&database);
        if self.edited_rules {
            database.has_leftovers.store(true, SeqCst);
        }
        self.clear();
    }

    pub fn abort(&mut self) {
        self.give_up_saving(0);
        if self.database.is_some() {
            self.held.iter_mut().for_each(|held| held.roll_back(0));
            self.undo_traces(0);
            self.database = None;
            self.clear();
        }
    }

    /// Puts back in their backlogs all but the first `keep` of the entries that were being saved.
    pub fn give_up_saving(&mut self, keep: usize) {
        let Some(database) = &self.database else { return };
        for Saving { pin, pending } in self.saving.drain(keep..) {
            Entries::lock_one(pin.partition()).get(&pin).restore_pending(database, pending);
        }
    }

    fn clear(&mut self) {
        if !self.journaled.is_empty() {
            commits::end();
        }
        let capacity = self.held.capacity().max(self.saving.capacity()).max(self.undo.capacity());
        if capacity > KEPT_CAPACITY || self.rewinds.is_frozen || !self.new_rules.is_empty() {
            return self.start_afresh();
        }
        self.held.clear();
        self.positions.clear();
        self.undo.clear();
        self.journaled.clear();
        self.saving.clear();
        self.arrivals = Arrivals::NONE;
        (self.edits, self.attempts, self.edited_rules) = (TableEdits::NONE, (0, false), false);
    }

    fn start_afresh(&mut self) {
        *self = Self::new();
    }
}

impl Held {
    fn roll_back(&mut self, owner: Owner) {
        Entries::lock_one(self.pin.partition())
            .get(&self.pin)
            .counter(&mut self.hold, 0)
            .roll_back(owner);
    }
}
