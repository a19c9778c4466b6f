//! A counter's entry in shared memory: finding it, loading it, and knowing when it can go.

use rate_limit_core::counter::{Counter, Effect, Hold, Owner, Tally};
use rate_limit_core::memory::LocalCounter;
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::stored::{self, StoredCounter};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Error, Id, Identity, Result};

use super::room;
use super::space::{Space, SpaceKey};
use crate::pg;
use crate::pg::shared::{CellRef, Entry, Pin, Table};
use crate::store::counters;

/// An entry's label is its counter's encoded [`Identity`], and its id is the digest of that.
pub struct Entries;

impl Table for Entries {
    const NUMBER: usize = 1;
    type Fixed = SpaceKey;
    type Value = Status;
}

/// Guarded by the partition's lock.
#[derive(Clone, Copy)]
pub struct Status {
    counter: Counter,
    /// The limit at the latest call; negative for none.
    limit: Amount,
    /// Rises with each change that the row lacks.
    pub version: u32,
    /// The space's epoch and revision when the row was read.
    epoch: u32,
    revision: u32,
    pub storage: Storage,
    pub loaded: bool,
    /// How what is final differs from the row.
    pub unsaved: Effect,
}

impl Status {
    pub fn is_dirty(&self) -> bool {
        self.unsaved != Effect::Unchanged
    }

    /// Whether the entry's table has been truncated since it was loaded.
    pub fn is_void(&self, space: &Space) -> bool {
        self.epoch != space.epoch(self.storage)
    }

    /// Whether the row has a better claim than the entry, having been written by hand.
    pub fn is_outdated(&self, space: &Space) -> bool {
        self.revision != space.revision() && !self.is_dirty() && self.storage != Storage::Memory
    }

    pub fn set_limit(&mut self, limit: Option<Amount>) {
        self.limit = limit.unwrap_or(Amount(-1));
    }
}

/// A counter that a call wants.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub identity: Identity<'a>,
    pub storage: Storage,
    pub counts: Counts,
}

impl Target<'_> {
    /// A copy of the counter, from its entry or else its row. Takes no shared memory, and so works
    /// when that is full, and on a standby, where rows change without our knowing.
    pub(super) fn copy(&self, space: &Space) -> Result<LocalCounter> {
        let id = self.identity.id();
        let mut locked = Entries::lock_for(id);
        let entry = locked.find(id, |entry| entry.is_current(space));
        let mut counter =
            entry.map(|mut entry| entry.snapshot(&self.identity, &mut Hold::default(), true));
        drop(locked);
        if counter.is_none() {
            counter = self.row(space, id)?;
        }
        LocalCounter::restore(self.identity.shape, counter.as_ref().map(|counter| &counter.state))
    }

    fn row(&self, space: &Space, id: Id) -> Result<Option<StoredCounter>> {
        let row = counters::read(&space.schema, id, self.identity.home, self.storage)?;
        Ok(row.filter(|row| row.shape == self.identity.shape))
    }

    /// Pins the counter's entry, having made and loaded it if need be.
    pub(super) fn pin(&self, space: &Space) -> Result<Pin<Entries>> {
        let label = stored::encode(&self.identity, Vec::with_capacity(128));
        let id = Id::of(&label);
        let (pin, loaded) = room::retrying(|| self.find_or_insert(space, id, &label))?;
        if !loaded {
            // A key that cannot be stored must fail its call, rather than whoever saves it.
            pg::check_encodable(self.identity.key);
            let revision = space.revision();
            let row = self.row(space, id)?;
            room::retrying(|| {
                let mut locked = Entries::lock_one(pin.partition());
                let mut entry = locked.get(&pin);
                if !entry.value.loaded {
                    let state = row.as_ref().map(|row| &row.state);
                    entry.tally(&mut Hold::default(), 0).restore(self.identity.shape, state)?;
                    entry.value.set_limit(row.as_ref().and_then(|row| row.limit));
                    (entry.value.loaded, entry.value.revision) = (true, revision);
                }
                Ok(())
            })?;
        }
        Ok(pin)
    }

    fn find_or_insert(&self, space: &Space, id: Id, label: &[u8]) -> Result<(Pin<Entries>, bool)> {
        let mut locked = Entries::lock_for(id);
        if let Some(mut entry) = locked.find(id, |entry| entry.is_in(space)) {
            if entry.value.is_outdated(space) && !entry.is_pinned() {
                entry.value.loaded = false;
            }
            if (entry.value.storage, self.storage) == (Storage::Unlogged, Storage::Logged) {
                (entry.value.storage, entry.value.epoch) =
                    (self.storage, space.epoch(self.storage));
                if entry.value.loaded {
                    entry.changed(space, Effect::Grew, true);
                }
            }
            return Ok((entry.pin(), entry.value.loaded));
        }
        let status = Status {
            counter: Counter::new(self.identity.shape),
            limit: Amount(-1),
            version: 0,
            epoch: space.epoch(self.storage),
            revision: 0,
            storage: self.storage,
            loaded: self.storage == Storage::Memory,
            unsaved: Effect::Unchanged,
        };
        let entry = locked.insert(id, space.key, status, label).ok_or_else(Error::full)?;
        Ok((entry.pin(), status.loaded))
    }
}

impl Entry<'_, Entries> {
    pub(super) fn tally<'a>(
        &'a mut self,
        hold: &'a mut Hold<CellRef>,
        owner: Owner,
    ) -> Tally<'a, CellRef> {
        Tally::new(&mut self.value.counter, &mut self.cells, hold, owner)
    }

    pub(super) fn is_in(&self, space: &Space) -> bool {
        *self.fixed == space.key && !self.value.is_void(space)
    }

    /// Whether the entry, rather than its row, has the counter's state.
    pub(super) fn is_current(&self, space: &Space) -> bool {
        self.is_in(space)
            && self.value.loaded
            && (self.is_pinned() || !self.value.is_outdated(space))
    }

    /// Notes a change to what is final that the row lacks. An `urgent` one is queued for the
    /// worker's next tick. Neither allocates nor fails.
    pub(super) fn changed(&mut self, space: &Space, effect: Effect, urgent: bool) {
        if effect == Effect::Unchanged || self.value.storage == Storage::Memory {
            return;
        }
        self.value.unsaved = self.value.unsaved.max(effect);
        self.value.version = self.value.version.wrapping_add(1);
        space.note_unsaved();
        if urgent {
            self.enqueue();
        }
    }

    /// Whether there is nothing left of the counter, nor of its row.
    pub(super) fn is_spent(&self, now: Instant) -> bool {
        let expired = self.value.counter.expires_at(&self.cells) <= now;
        !self.value.loaded || (expired && self.value.unsaved != Effect::Shrank)
    }

    /// Whether the entry can be loaded again from its row.
    pub(super) fn equals_row(&self) -> bool {
        self.value.storage != Storage::Memory && !self.value.is_dirty()
    }

    /// The counter with `hold` made final. `live` adds what other transactions hold.
    pub(super) fn snapshot(
        &mut self,
        identity: &Identity<'_>,
        hold: &mut Hold<CellRef>,
        live: bool,
    ) -> StoredCounter {
        let limit = Some(self.value.limit).filter(|&limit| limit >= Amount::ZERO);
        let tally = self.tally(hold, 0);
        let state = if live { tally.live_state() } else { tally.state() };
        StoredCounter {
            shape: identity.shape,
            home: identity.home,
            storage: self.value.storage,
            limit,
            state,
        }
    }
}
