//! Finding a counter's entry, and loading a new one.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::{Counter, Hold, NO_OWNER, StateChange};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{Recovery, Sequence, StoredCounter};
use rate_limit_core::time::MAX_SPAN;
use rate_limit_core::{ErrorKind, Id, Identity, Result, Shape, encoding};
use rustc_hash::FxBuildHasher;

use super::database::Database;
use super::state::{Entries, EntryState, NO_LIMIT, Pending};
use super::transaction::TRANSACTION;
use crate::pg::{self, session};
use crate::shmem::{Entry, Locked, Locking, Pin, Share, commits};
use crate::store::{Series, SetName, counters, journal};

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

/// What the tables have of a counter.
pub(super) struct Loaded {
    /// The row, with its journal records applied.
    pub counter: Option<StoredCounter>,
    /// The numbers of those records.
    records: Vec<Sequence>,
}

impl Target<'_> {
    pub(super) fn read_tables(&self, database: &Database, id: Id) -> Result<Loaded> {
        let is_own = |counter: &StoredCounter| counter.shape == self.identity.shape;
        let Placement { storage, may_be_elsewhere, .. } = self.placement;
        // A standby's `memory` counters are its own.
        let anywhere = may_be_elsewhere && !(storage == Storage::Memory && session::in_recovery());
        let read_row = || counters::read(&database.schema, id, storage, anywhere);
        let read = || loop {
            let row = read_row()?;
            // A subscriber's records are folded whether or not their entry is loaded.
            let may_be_replaced = database.has_publisher().then(|| row.clone());
            let mut recovery = Recovery::new(row.filter(is_own));
            let mut records = Vec::new();
            if storage == Storage::Logged || anywhere {
                records = journal::replay(&database.schema, id, &mut recovery)?;
            }
            if let Some(row) = may_be_replaced
                && row != read_row()?
            {
                session::check_for_interrupts();
                continue;
            }
            return Ok(Loaded { counter: recovery.finish()?.filter(is_own), records });
        };
        // A standby may replay a fold between the two reads.
        if session::in_recovery() { session::with_latest_snapshot(read) } else { read() }
    }

    /// Pins the counter's entry, having made it if need be. If it says that the entry is not ready,
    /// [`Self::load`] comes next.
    pub fn pin(&self, database: &Database) -> Result<(Pin<Entries>, bool)> {
        let id = self.identity.id();
        let mut locked = Entries::lock_for(id);
        let Some(mut entry) = locked.find(id, |entry| entry.is_in(database)) else {
            return self.insert(database, &mut locked, id);
        };
        if entry.is_outdated(database) {
            (entry.value.loaded, entry.value.superseded) = (false, false);
        }
        if entry.value.storage != self.placement.storage && entry.value.loaded {
            let is_in_use = entry.is_pinned();
            self.place(database, &mut entry, is_in_use);
        }
        Ok((entry.pin(), entry.value.loaded && !entry.value.superseded))
    }

    /// Brings what the tables have into the entry.
    pub fn load(&self, database: &Database, pin: &Pin<Entries>) -> Result<()> {
        // A key that cannot be stored must fail its call, rather than whoever saves it.
        pg::check_encodable(self.identity.key);
        self.check_cutover(database, pin.id())?;
        let revision = database.revision();
        let has_publisher = database.has_publisher();
        // While a change has yet to commit, the entry is kept for the calls that count in it alone.
        let mut saved_commits = None;
        if has_publisher && !is_arriving(database, pin.id())? {
            saved_commits = unload_if_superseded(pin);
        }
        // The transaction that brings a publisher's change may have marked the entries already.
        let is_arriving = has_publisher && is_arriving(database, pin.id())?;
        let Loaded { counter: mut stored, records } = self.read_tables(database, pin.id())?;
        if let Some(stored) = &stored {
            // Every later commit gets a higher number, so one that is near the end would spoil all.
            if stored.horizon > session::clock() + MAX_SPAN {
                return Err(encoding::corrupt());
            }
            database.sequencer.skip_to(stored.horizon);
        }
        if has_publisher {
            commits::await_visible(pin.partition());
        }
        let mut locked = Entries::lock_one(pin.partition());
        let mut entry = locked.get(pin);
        // After a truncation another entry may have taken its place, and this one must stay out.
        if !entry.is_in(database) {
            return Ok(());
        }
        let stored_at = stored.as_ref().map_or(0, |stored| stored.state.time());
        if (!entry.value.loaded || entry.value.superseded)
            && let Some(record) = entry.unsaved_charges(&self.identity, stored_at)
        {
            stored = StoredCounter::with_record(stored, record)?;
        }
        if !entry.value.loaded {
            self.restore(database, &mut entry, stored.as_ref())?;
            entry.value.revision = revision;
            entry.value.superseded |= is_arriving;
        } else if entry.value.superseded {
            // If this transaction is committing, its charge is both in its record and in its hold.
            let finished = database.sequencer.finished_in(pin.partition());
            if records.iter().any(|&sequence| finished.is_under_way(sequence)) {
                return Ok(());
            }
            let now = &entry.value.counter;
            let has_all = saved_commits == Some(now.commits()) && !now.is_held();
            let (mut hold, state) = (Hold::default(), stored.as_ref().map(|it| &it.state));
            let mut counter = entry.counter(&mut hold, NO_OWNER);
            let caught_up = counter.catch_up(self.identity.shape, state, has_all);
            counter.commit();
            caught_up?;
        }
        Ok(())
    }

    /// Fails while a surplus line is being committed after the cutover. The entry would lack it, and a
    /// superseded one would lose the account's unsaved charges.
    fn check_cutover(&self, database: &Database, id: Id) -> Result<()> {
        let is_overtaken = self.identity.shape == Shape::Account
            && database.has_surplus_lines.load(SeqCst)
            && !database.schema.is_subscriber()
            && journal::is_being_added_by_subscriber(&database.schema, id)?;
        if is_overtaken {
            return Err(ErrorKind::ReadOnly
                .error("a charge of this key from before the cutover is still being committed")
                .in_rule(Series::parse(self.identity.rule).rule)
                .hint("Repeat the transaction."));
        }
        Ok(())
    }

    fn restore(
        &self,
        database: &Database,
        entry: &mut Entry<'_, Entries>,
        stored: Option<&StoredCounter>,
    ) -> Result<()> {
        let state = stored.map(|stored| &stored.state);
        entry.counter(&mut Hold::default(), NO_OWNER).restore(self.identity.shape, state)?;
        entry.value.set_limit(stored.and_then(|stored| stored.limit));
        (entry.value.loaded, entry.value.has_lost_changes) = (true, false);
        let first_record = stored.map_or(0, |stored| stored.first_record);
        let charged = entry.value.pending.charged;
        entry.value.pending = Pending { first_record, charged, ..Pending::NONE };
        entry.set_storage(database, stored.map_or(self.placement.storage, |stored| stored.storage));
        if charged > 0 {
            entry.note_unsaved(database, StateChange::NeedsRewrite);
        }
        // It is not in use: nobody can hold an entry before it is loaded.
        self.place(database, entry, false);
        Ok(())
    }

    fn insert(
        &self,
        database: &Database,
        locked: &mut Locked<Entries>,
        id: Id,
    ) -> Result<(Pin<Entries>, bool)> {
        let storage = self.placement.storage;
        let label = self.identity.label();
        let state = EntryState {
            counter: Counter::new(self.identity.shape),
            limit: NO_LIMIT,
            pending: Pending::NONE,
            last_denied_at: 0,
            denied: 0,
            truncations: database.truncations(storage),
            revision: 0,
            superseded: false,
            has_lost_changes: false,
            storage,
            loaded: storage == Storage::Memory && !self.placement.may_be_elsewhere,
        };
        let (group, share) =
            (database.key.group(SetName::of(&self.identity)), self.share(database));
        let entry = locked.insert_into(Some(group), id, database.key, state, &label, share)?;
        Ok((entry.pin(), state.loaded))
    }

    /// Moves a loaded entry to where it belongs. A move to a less durable storage is put off while
    /// it is in use, since its holders may be about to write journal records.
    fn place(&self, database: &Database, entry: &mut Entry<'_, Entries>, is_in_use: bool) {
        let (from, Placement { storage: to, logs_debt, .. }) =
            (entry.value.storage, self.placement);
        // An edit that may yet be rolled back moves nothing that could then not be found again.
        let is_editing = TRANSACTION.with(|open| open.edited_rules);
        let moves = if to.outlasts(from) {
            !(is_editing && from == Storage::Memory)
        } else {
            let stays_logged = from == Storage::Logged && logs_debt && entry.has_lasting_debt();
            to != from && !is_editing && !is_in_use && !stays_logged
        };
        if moves {
            entry.move_to(database, to);
        }
    }

    fn share(&self, database: &Database) -> Share {
        let share = database.key.share();
        if self.placement.storage != Storage::Memory {
            return share;
        }
        let rule = (database.key, SetName::of(&self.identity), self.identity.rule);
        share.for_rule(FxBuildHasher.hash_one(rule))
    }
}

/// Whether an open transaction may be bringing a publisher's change to the counter, or a surplus line.
fn is_arriving(database: &Database, id: Id) -> Result<bool> {
    Ok(journal::is_being_written(&database.schema, id)? && database.schema.is_subscriber())
}

/// Has a superseded entry loaded afresh, unless somebody else is using it. If it stays loaded, this
/// returns its count of commits, provided that the tables have them all.
fn unload_if_superseded(pin: &Pin<Entries>) -> Option<u32> {
    let mut locked = Entries::lock_one(pin.partition());
    let entry = locked.get(pin);
    if entry.value.superseded && entry.pins() == 1 {
        (entry.value.loaded, entry.value.superseded) = (false, false);
    }
    let is_saved =
        entry.value.loaded && !entry.value.pending.is_unsaved() && !entry.value.has_lost_changes;
    (is_saved && entry.value.superseded).then(|| entry.value.counter.commits())
}
