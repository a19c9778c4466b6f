//! Finding a counter's entry, and loading a new one.

use std::hash::BuildHasher;

use rate_limit_core::counter::{Counter, Hold};
use rate_limit_core::local::LocalCounter;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{Recovery, StoredCounter};
use rate_limit_core::time::MAX_SPAN;
use rate_limit_core::{Id, Identity, Result, encoding};
use rustc_hash::FxBuildHasher;

use super::database::Database;
use super::holds::TRANSACTION;
use super::state::{Entries, EntryState, NO_LIMIT, Pending};
use crate::pg;
use crate::shmem::{Account, Entry, Locked, Locking, Pin};
use crate::store::{counters, journal};

/// Where a counter is to be kept.
#[derive(Clone, Copy)]
pub struct Placement {
    pub storage: Storage,
    /// It may be found in another storage, and is then moved.
    pub may_be_elsewhere: bool,
    /// It is logged for as long as it has a debt that a crash must not forgive.
    pub logs_debt: bool,
}

impl Placement {
    /// For a counter of which nothing is known but where it belongs.
    pub fn wherever_found(storage: Storage) -> Self {
        Self { storage, may_be_elsewhere: true, logs_debt: false }
    }
}

#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub identity: Identity<'a>,
    pub placement: Placement,
}

impl Target<'_> {
    /// A copy of the counter, from its entry or else from disk. Takes no shared memory, and so
    /// works when that is full, and on a standby, where rows change without our knowing.
    pub fn copy(&self, database: &Database) -> Result<LocalCounter> {
        let id = self.identity.id();
        let mut locked = Entries::lock_for(id);
        let entry = locked.find(id, |entry| entry.is_current(database));
        let mut counter = entry.map(|mut entry| entry.live_state(&self.identity));
        drop(locked);
        if counter.is_none() {
            counter = self.read(database, id)?;
        }
        LocalCounter::restore(self.identity.shape, counter.as_ref().map(|counter| &counter.state))
    }

    /// The row, with its journal records applied.
    pub fn read(&self, database: &Database, id: Id) -> Result<Option<StoredCounter>> {
        let is_own = |counter: &StoredCounter| counter.shape == self.identity.shape;
        let Placement { storage, may_be_elsewhere, .. } = self.placement;
        // A standby's `memory` counters are its own.
        let anywhere =
            may_be_elsewhere && !(storage == Storage::Memory && pg::session::in_recovery());
        let read = || {
            let row = counters::read(&database.schema, id, storage, anywhere)?;
            let mut recovery = Recovery::new(row.filter(is_own));
            if storage == Storage::Logged || anywhere {
                journal::replay(&database.schema, id, &mut recovery)?;
            }
            Ok(recovery.finish()?.filter(is_own))
        };
        // A standby may replay a fold between the two reads.
        if pg::session::in_recovery() { pg::session::with_latest_snapshot(read) } else { read() }
    }

    pub fn load(&self, database: &Database, pin: &Pin<Entries>) -> Result<()> {
        // A key that cannot be stored must fail its call, rather than whoever saves it.
        pg::check_encodable(self.identity.key);
        let revision = database.revision();
        let stored = self.read(database, pin.id())?;
        if let Some(stored) = &stored {
            // Every later commit gets a higher number, so one that is near the end would spoil all.
            if stored.horizon > pg::session::clock() + MAX_SPAN {
                return Err(encoding::corrupt());
            }
            database.sequencer.skip_to(stored.horizon);
        }
        let mut locked = Entries::lock_one(pin.partition());
        let mut entry = locked.get(pin);
        // After a truncation another entry may have taken its place, and this one must stay out.
        if !entry.value.loaded && entry.is_in(database) {
            let state = stored.as_ref().map(|stored| &stored.state);
            entry.counter(&mut Hold::default(), 0).restore(self.identity.shape, state)?;
            entry.value.set_limit(stored.as_ref().and_then(|stored| stored.limit));
            (entry.value.loaded, entry.value.revision) = (true, revision);
            entry.value.pending = Pending::NONE;
            let found_in = stored.map_or(self.placement.storage, |stored| stored.storage);
            entry.set_storage(database, found_in);
            // It is not in use: nobody can hold an entry before it is loaded.
            self.place(database, &mut entry, false);
        }
        Ok(())
    }

    /// Pins the counter's entry, having made it if need be, and says whether it is loaded.
    pub fn pin(&self, database: &Database) -> Result<(Pin<Entries>, bool)> {
        let id = self.identity.id();
        let (storage, mut locked) = (self.placement.storage, Entries::lock_for(id));
        if let Some(mut entry) = locked.find(id, |entry| entry.is_in(database)) {
            if entry.is_outdated(database) {
                (entry.value.loaded, entry.value.superseded) = (false, false);
            }
            if entry.value.storage != storage && entry.value.loaded {
                let is_in_use = entry.is_pinned();
                self.place(database, &mut entry, is_in_use);
            }
            return Ok((entry.pin(), entry.value.loaded));
        }
        self.insert(database, &mut locked, id)
    }

    fn insert(
        &self,
        database: &Database,
        locked: &mut Locked<Entries>,
        id: Id,
    ) -> Result<(Pin<Entries>, bool)> {
        let (Identity { rule_set, generation, .. }, storage) =
            (self.identity, self.placement.storage);
        let label = encoding::encode_short(&self.identity);
        let state = EntryState {
            counter: Counter::new(self.identity.shape),
            limit: NO_LIMIT,
            pending: Pending::NONE,
            last_denied_at: 0,
            denied: 0,
            truncations: database.truncations(storage),
            revision: 0,
            superseded: false,
            storage,
            loaded: storage == Storage::Memory && !self.placement.may_be_elsewhere,
        };
        let (group, account) = (database.key.group(rule_set, generation), self.account(database));
        let entry = locked.insert_into(Some(group), id, (database.key, state, &label), account)?;
        Ok((entry.pin(), state.loaded))
    }

    /// Moves a loaded entry to where it belongs. A move to a less durable storage is put off while
    /// it is in use, since its holders may be about to write journal records.
    fn place(&self, database: &Database, entry: &mut Entry<'_, Entries>, is_in_use: bool) {
        let (from, Placement { storage: to, logs_debt, .. }) =
            (entry.value.storage, self.placement);
        // An edit that may yet be rolled back moves nothing that could then not be found again.
        let is_editing = TRANSACTION.with(|open| open.edited_rules);
        let moves = match to.outlasts(from) {
            true => !(is_editing && from == Storage::Memory),
            false => {
                let stays_logged = from == Storage::Logged && logs_debt && entry.has_lasting_debt();
                to != from && !is_editing && !is_in_use && !stays_logged
            }
        };
        if moves {
            entry.move_to(database, to);
        }
    }

    /// A `memory` rule's entries cannot be evicted, so each such rule has an account.
    fn account(&self, database: &Database) -> Account {
        let Identity { rule_set, generation, rule, .. } = self.identity;
        match self.placement.storage {
            Storage::Memory => Account::of(FxBuildHasher.hash_one((
                database.key.to_bits(),
                rule_set,
                generation,
                rule,
            ))),
            _ => Account::NONE,
        }
    }
}
