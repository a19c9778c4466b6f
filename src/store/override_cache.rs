//! A copy in shared memory of the parts of `rate_limit.overrides` that calls have looked at.
//!
//! An entry has all the rows that overlap one [`Region`], as of some point in its database's log of
//! changes. It is good for as long as no later change overlaps the region. That needs no callback
//! at commit, and so holds for prepared transactions too:
//!
//! - A writer changes its row, then logs that, and only then commits.
//! - A loader notes the end of the log, and then scans. It keeps nothing if it meets a row that
//!   an open transaction is writing.
//!
//! So the loader either sees how the writer has ended, or keeps nothing, or has a copy that is
//! older than the writer's place in the log. A standby has no log, and so no cache.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};

use rate_limit_core::time::{SECOND, Span};
use rate_limit_core::{Id, Result};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::database_key::DatabaseKey;
use super::override_ids::Region;
use super::schema::Schema;
use crate::pg::{Backend, session, settings};
use crate::shmem::{self, Account, Entry, Locking, Pin, Purpose};
use crate::{shareable, shared_table};

/// An entry that is more changes behind than this is loaded again.
const LOG_LENGTH: usize = 512;
/// A database's entries take at most one part in so many of `rate_limit.max_memory`.
const SHARE: usize = 4;
/// About what an entry takes beside its rows.
const OVERHEAD: usize = 200;
/// About how much of it a call reads.
const USUAL_SIZE: usize = 768;
/// How long a full cache stays as it is, before it is emptied for what is in use by then.
const REST: Span = 60 * SECOND;

/// Has an entry for each database, with the latest changes. `None` stands for every region.
struct Logs;

shared_table!(Logs, number: 6, fixed: Log, value: [Option<Region>; LOG_LENGTH]);

shareable! {
    struct Log {
        owner: DatabaseKey,
        /// How many changes there have been. It rises only under the lock.
        end: AtomicU64,
        bytes: AtomicUsize,
        /// When there was no room for an entry, or zero.
        full_at: AtomicI64,
    }
}

/// An entry's label has its rows.
struct Regions;

shared_table!(Regions, number: 7, fixed: Key, value: State);

shareable! {
    #[derive(Clone, Copy, PartialEq, Eq)]
    struct Key {
        region: Region,
        owner: DatabaseKey,
    }
}

shareable! {
    #[derive(Clone, Copy)]
    struct State {
        as_of: u64,
        /// See [`Contents::Crowded`].
        narrower: Option<u8>,
    }
}

pub enum Contents<T> {
    Rows(T),
    /// There are too many rows, so regions of this length are to be used. That is never wrong, and
    /// so no change outdates it.
    Crowded(u8),
}

static AT_HAND: Backend<Option<Rc<OverrideCache>>> = Backend::new(None);
/// The last of this backend's transactions to have written the table.
static WRITER: Backend<Option<u64>> = Backend::new(None);

impl Key {
    fn id(&self) -> Id {
        let rest = FxBuildHasher.hash_one((self.region, self.owner));
        Id((self.region.bits ^ u128::from(rest)).to_ne_bytes())
    }
}

/// Comes after this transaction has changed the rows on a region. `None` stands for every region.
pub fn note_change(schema: &Schema, region: Option<Region>) -> Result<()> {
    shmem::attach()?;
    let (transaction, owner) = (session::transaction_id(), DatabaseKey::of(schema));
    WRITER.with(|writer| *writer = transaction);
    let mut locked = Logs::lock_for(owner.id(0));
    // Where there is no log, nothing has been loaded.
    if let Some(log) = locked.find(owner.id(0), |log| log.fixed.owner == owner) {
        log.value[log.fixed.end.fetch_add(1, SeqCst) as usize % LOG_LENGTH] = region;
    }
    Ok(())
}

/// Drops the entries of the installations that `chosen` picks. Returns how many there were.
pub fn drop_entries(chosen: impl Fn(DatabaseKey) -> bool) -> usize {
    Logs::for_each(|log| {
        if chosen(log.fixed.owner) {
            log.fixed.bytes.store(0, Relaxed);
        }
    });
    Regions::retain(|entry| !chosen(entry.fixed.owner))
}

/// For a backend whose installation has been dropped.
pub fn close() {
    AT_HAND.with(Option::take);
}

/// [`drop_entries`], for installations that are gone for good.
pub fn drop_dead(is_dead: impl Fn(DatabaseKey) -> bool) -> usize {
    drop_entries(&is_dead) + Logs::retain(|log| !is_dead(log.fixed.owner))
}

/// This database's part of the cache.
pub struct OverrideCache {
    log: Pin<Logs>,
    /// This backend's copy of the log, and its end. All calls would otherwise share the log's lock.
    copy: RefCell<(Box<[Option<Region>; LOG_LENGTH]>, u64)>,
}

impl OverrideCache {
    /// `None` if this transaction has to read the table itself.
    pub fn open(schema: &Schema) -> Result<Option<Rc<Self>>> {
        let has_written =
            WRITER.with(|writer| *writer).is_some_and(|it| session::transaction_id() == Some(it));
        if has_written || session::in_recovery() || session::in_parallel_query() {
            return Ok(None);
        }
        let owner = DatabaseKey::of(schema);
        let cache = AT_HAND.with(|cache| cache.clone()).filter(|it| it.log.fixed().owner == owner);
        if cache.is_some() { Ok(cache) } else { Self::attach(owner) }
    }

    #[cold]
    #[inline(never)]
    fn attach(owner: DatabaseKey) -> Result<Option<Rc<Self>>> {
        shmem::attach()?;
        let pin = with_room(|| {
            let mut locked = Logs::lock_for(owner.id(0));
            if let Some(log) = locked.find(owner.id(0), |log| log.fixed.owner == owner) {
                return Ok(log.pin());
            }
            let log = Log { owner, end: 0.into(), bytes: 0.into(), full_at: 0.into() };
            Ok(locked.insert(owner.id(0), log, [None; _], &[], Account::NONE)?.pin())
        });
        let cache = pin.map(|log| Rc::new(Self { log, copy: (Box::new([None; _]), 0).into() }));
        AT_HAND.with(|own| own.clone_from(&cache));
        Ok(cache)
    }

    /// For regions that are about to be read.
    pub fn prefetch(&self, regions: impl Iterator<Item = Region>) {
        let id = |region| Key { region, owner: self.log.fixed().owner }.id();
        let ids: SmallVec<[_; 4]> = regions.map(id).collect();
        Regions::prefetch(&ids, USUAL_SIZE, Purpose::Read);
    }

    /// What is known of a region, if that is up to date. `read` runs under a lock.
    pub fn get<T>(&self, region: Region, read: impl FnOnce(&[u8]) -> T) -> Option<Contents<T>> {
        let (changes, end) = &mut *self.copy.borrow_mut();
        if *end != self.log.fixed().end.load(SeqCst) {
            let mut locked = Logs::lock_one(self.log.partition());
            let log = locked.get(&self.log);
            let known = std::mem::replace(end, log.fixed.end.load(SeqCst));
            for at in (known..*end).rev().take(LOG_LENGTH).map(|at| at as usize % LOG_LENGTH) {
                changes[at] = log.value[at];
            }
        }
        let key = Key { region, owner: self.log.fixed().owner };
        let mut locked = Regions::lock_for(key.id());
        let entry = locked.find(key.id(), |entry| *entry.fixed == key)?;
        let State { as_of, narrower } = *entry.value;
        if let Some(length) = narrower {
            return Some(Contents::Crowded(length));
        }
        let behind = end.saturating_sub(as_of);
        let is_elsewhere = |change: Region| !change.contains(&region) && !region.contains(&change);
        if behind > LOG_LENGTH as u64
            || !(as_of..*end).all(|at| changes[at as usize % LOG_LENGTH].is_some_and(is_elsewhere))
        {
            return None;
        }
        // A write takes the entry from the other processors' caches, so it is put off a little.
        if behind >= 8 {
            entry.value.as_of = *end;
        }
        Some(Contents::Rows(read(entry.label())))
    }

    /// Keeps what `scan` finds in a region, and returns whether it did. `scan` gives `None` if it
    /// has met a writer.
    #[cold]
    #[inline(never)]
    pub fn load(
        &self,
        region: Region,
        scan: impl FnOnce() -> Result<Option<Contents<Vec<u8>>>>,
    ) -> Result<bool> {
        let Log { owner, end, bytes, full_at } = self.log.fixed();
        if let at @ 1.. = full_at.load(Relaxed) {
            if !session::has_passed(REST, at) || full_at.swap(0, Relaxed) == 0 {
                return Ok(false);
            }
            drop_entries(|other| other == *owner);
        }
        let as_of = end.load(SeqCst);
        let (narrower, rows) = match scan()? {
            Some(Contents::Rows(rows)) => (None, rows),
            Some(Contents::Crowded(length)) => (Some(length), Vec::new()),
            None => return Ok(false),
        };
        let (key, state) = (Key { region, owner: *owner }, State { as_of, narrower });
        let is_own = |entry: &Entry<'_, Regions>| *entry.fixed == key;
        let replace = || {
            let mut locked = Regions::lock_for(key.id());
            if let Some(old) = locked.find(key.id(), is_own) {
                let freed = |total: usize| Some(total.saturating_sub(OVERHEAD + old.label().len()));
                _ = bytes.fetch_update(Relaxed, Relaxed, freed);
                locked.remove(key.id(), is_own);
            }
            locked.insert(key.id(), key, state, &rows, Account::NONE)?;
            Ok(bytes.fetch_add(OVERHEAD + rows.len(), Relaxed))
        };
        let is_kept =
            bytes.load(Relaxed) < settings::max_memory() / SHARE && with_room(replace).is_some();
        if !is_kept {
            full_at.store(session::clock(), Relaxed);
        }
        Ok(is_kept)
    }
}

/// The cache evicts nothing to make room for itself.
fn with_room<T>(mut attempt: impl FnMut() -> Result<T>) -> Option<T> {
    loop {
        match attempt() {
            Err(_) if shmem::grow() => session::check_for_interrupts(),
            result => return result.ok(),
        }
    }
}
