//! What the current transaction holds, and what its end does to that.
//!
//! The methods for commit and abort neither allocate nor fail.

use std::hint::cold_path;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;
use rate_limit_core::counter::{Effect, Hold, Owner, Tally};
use rate_limit_core::rule::{Counts, Storage};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::entries::Entries;
use super::space::Space;
use super::table_edits::TableEdits;
use crate::pg::shared::{CellRef, Entry, Pin, Table};
use crate::pg::{Backend, session};

const TOP_LEVEL: Owner = 1;
/// How many holds' worth of memory is kept from one transaction for the next.
const KEPT_CAPACITY: usize = 1024;

pub struct Held {
    pub pin: Pin<Entries>,
    pub hold: Hold<CellRef>,
    /// As of the last call.
    pub storage: Storage,
    /// This transaction has written the row.
    pub written: bool,
}

pub struct Transaction {
    /// Set once the transaction has changed anything there.
    pub space: Option<Rc<Space>>,
    pub held: Vec<Held>,
    /// Where in `held` each entry is, but for the first: most transactions have no other.
    positions: FxHashMap<u64, usize>,
    /// Which holds each open subtransaction has steps in, innermost last.
    journal: Vec<(Owner, usize)>,
    /// Dirty entries whose rows this transaction has written, each with the version that it wrote.
    pub saved: Vec<(Pin<Entries>, u32)>,
    pub edits: TableEdits,
    /// The commit has been prepared for, and leaves only unlogged counters to a running worker.
    pub can_defer: bool,
    /// How many changes have been final at once, and so are not this transaction's to write.
    pub dirtied: usize,
    dropped_rule_set: bool,
}

/// Borrowed only where no interrupt is served: see [`Backend`].
pub static TRANSACTION: Backend<Transaction> = Backend::new(Transaction::new());

/// Says that this transaction writes a table of counters by hand, or truncates it.
pub fn note_table_edit(storage: Storage, truncates: bool) -> Result<()> {
    let (space, owner) = (Space::current()?, session::subtransaction());
    TRANSACTION.with(|transaction| {
        transaction.edits.note(storage, truncates, owner);
        transaction.join(&space);
    });
    Ok(())
}

/// Has the worker look for orphaned counters once this transaction has committed.
pub fn note_drop() -> Result<()> {
    let space = Space::current()?;
    TRANSACTION.with(|transaction| {
        transaction.dropped_rule_set = true;
        transaction.join(&space);
    });
    Ok(())
}

impl Transaction {
    const fn new() -> Self {
        Self {
            space: None,
            held: Vec::new(),
            positions: FxHashMap::with_hasher(FxBuildHasher),
            journal: Vec::new(),
            saved: Vec::new(),
            edits: TableEdits::NONE,
            can_defer: false,
            dirtied: 0,
            dropped_rule_set: false,
        }
    }

    pub fn join(&mut self, space: &Rc<Space>) {
        if !self.space.as_ref().is_some_and(|own| Rc::ptr_eq(own, space)) {
            self.space = Some(space.clone());
        }
    }

    pub fn position(&self, pin: &Pin<Entries>) -> Option<usize> {
        self.position_of(pin.key())
    }

    fn position_of(&self, key: u64) -> Option<usize> {
        match self.held.first()?.pin.key() == key {
            true => Some(0),
            false => self.positions.get(&key).copied(),
        }
    }

    /// Runs an operation on an entry. What it changes is held by `owner` or final at once, as
    /// `counts` says.
    #[inline(always)]
    pub fn operate<T>(
        &mut self,
        space: &Rc<Space>,
        entry: &mut Entry<'_, Entries>,
        counts: Counts,
        owner: Owner,
        operation: impl FnOnce(&mut Tally<'_, CellRef>) -> T,
    ) -> T {
        let position = self.position_of(entry.key()).filter(|_| counts == Counts::Commits);
        let mut new = Hold::default();
        let hold = position.map_or(&mut new, |position| &mut self.held[position].hold);
        let before = hold.owner();
        let mut tally = entry.tally(hold, owner);
        let result = operation(&mut tally);
        if counts == Counts::Attempts {
            tally.commit();
        }
        let (effect, storage) = (tally.effect, entry.value.storage);
        entry.changed(space, effect, true);
        if hold.owner() != before && owner != TOP_LEVEL {
            self.journal.push((owner, position.unwrap_or(self.held.len())));
        }
        match position {
            Some(position) => self.held[position].storage = storage,
            None if new.is_empty() => {}
            None => {
                if !self.held.is_empty() {
                    self.positions.insert(entry.key(), self.held.len());
                }
                self.held.push(Held { pin: entry.pin(), hold: new, storage, written: false });
            }
        }
        let saves = effect != Effect::Unchanged && storage != Storage::Memory;
        self.dirtied += usize::from(saves);
        if saves || !self.held.is_empty() {
            self.join(space);
        }
        result
    }

    pub fn commit_subtransaction(&mut self, child: Owner, parent: Owner) {
        let start =
            self.journal.iter().rposition(|&(owner, _)| owner < child).map_or(0, |last| last + 1);
        let mut kept = start;
        for index in start..self.journal.len() {
            let (_, position) = self.journal[index];
            let first =
                self.held.get_mut(position).is_some_and(|held| held.hold.adopt(child, parent));
            if first && parent != TOP_LEVEL {
                self.journal[kept] = (parent, position);
                kept += 1;
            }
        }
        self.journal.truncate(kept);
    }

    pub fn abort_subtransaction(&mut self, child: Owner) {
        while let Some((_, position)) = self.journal.pop_if(|(owner, _)| *owner >= child) {
            if let Some(held) = self.held.get_mut(position) {
                held.roll_back(child);
            }
        }
        while let Some(held) = self.held.pop_if(|held| held.hold.is_empty()) {
            self.positions.remove(&held.pin.key());
        }
        self.edits.roll_back(child);
    }

    pub fn commit(&mut self) {
        let Some(space) = self.space.take() else { return };
        for (pin, version) in &self.saved {
            let mut locked = Entries::lock_one(pin.partition());
            let status = locked.get(pin).value;
            if status.version == *version {
                status.unsaved = Effect::Unchanged;
            }
        }
        for Held { pin, hold, written, .. } in &mut self.held {
            let mut locked = Entries::lock_one(pin.partition());
            let mut entry = locked.get(pin);
            let mut tally = entry.tally(hold, 0);
            tally.commit();
            let effect = tally.effect;
            if !*written {
                let deferred = self.can_defer && entry.value.storage == Storage::Unlogged;
                entry.changed(&space, effect, !deferred);
            }
        }
        self.edits.commit(&space);
        if self.dropped_rule_set {
            space.dropped.store(true, SeqCst);
        }
        self.clear();
    }

    pub fn abort(&mut self) {
        let Some(space) = self.space.take() else { return };
        if !self.saved.is_empty() {
            space.note_unsaved();
        }
        self.held.iter_mut().for_each(|held| held.roll_back(0));
        self.clear();
    }

    #[inline(always)]
    fn clear(&mut self) {
        if self.held.capacity().max(self.saved.capacity()) > KEPT_CAPACITY {
            cold_path();
            *self = Self::new();
        }
        self.held.clear();
        self.positions.clear();
        self.journal.clear();
        self.saved.clear();
        self.dirtied = 0;
        (self.edits, self.can_defer, self.dropped_rule_set) = (TableEdits::NONE, false, false);
    }
}

impl Held {
    fn roll_back(&mut self, owner: Owner) {
        Entries::lock_one(self.pin.partition())
            .get(&self.pin)
            .tally(&mut self.hold, 0)
            .roll_back(owner);
    }
}
