//! Freeing shared memory, without ever dropping live state.
//!
//! Whoever lacks memory climbs one ladder, and tries again after each step that has helped:
//!
//! 1. Sweep a sample of the partitions for idle entries, if that finds many.
//! 2. Grow the area.
//! 3. Drop entries that equal their row, from a few partitions.
//! 4. Drop what no rule owns, then search all partitions, waiting for the workers to save some.
//! 5. Drop the events of this database and of large ones, or all if the area itself is full.
//!
//! A `memory` rule that is over its share gains only from entries that have expired.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::time::{Instant, SECOND, Span};
use rate_limit_core::{Error, ErrorKind, Result};

use super::{leftovers, worker_slots};
use crate::ledger::{Backlog, Database, Databases, Entries, TRANSACTION, Target, events};
use crate::pg::{Backend, process, session};
use crate::shmem::{self, Entry, Locking, PARTITIONS, Pin};

/// How many entries it takes to judge the whole area by. In a small area, a single partition can
/// have none to drop by chance.
const SAMPLE: usize = 64;
/// A sweep has made ample room if it has dropped an entry for each so many that it has kept.
const KEPT_PER_DROPPED: usize = 8;
/// How many more partitions step 3 looks at, after the one that was sampled last.
const FEW_PARTITIONS: u32 = 7;
/// Keys may keep expiring without ever leaving enough, so every search has an end. This many tries
/// sweep each partition twice.
const MOST_TRIES: u32 = 2 * PARTITIONS;
/// How long a call waits for workers to save what they can, and how often it looks.
const PATIENCE: Span = 5 * SECOND;
const POLL: Span = SECOND / 200;
/// When all is live, each new key must not cost a search of every entry. So the next search comes
/// only after this long, or once many entries have been released.
const REST: Span = SECOND / 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shortage {
    Memory,
    Share,
}

/// A search of all partitions that found nothing.
#[derive(Clone, Copy)]
struct Failure {
    shortage: Shortage,
    at: Instant,
    /// [`shmem::releases`] before it.
    releases: u32,
}

static LAST_FAILURE: Backend<Option<Failure>> = Backend::new(None);

/// Which entries a sweep drops.
#[derive(Clone, Copy)]
enum Victims {
    Idle,
    Expired,
    /// Those that have expired or equal their row.
    Evictable,
}

/// Pins a counter's entry, having made and loaded it if need be.
pub fn pin(database: &Database, target: Target<'_>) -> Result<Pin<Entries>> {
    let named = |error: Error| match error.kind {
        ErrorKind::OverShare => error.in_rule(target.identity.rule),
        _ => error,
    };
    let is_large = TRANSACTION.with(|open| open.is_large());
    let pinned = retrying(Some(database), || {
        if is_large && !shmem::has_room_for_large_transaction() {
            return Err(Error::full());
        }
        target.pin(database)
    });
    let (pin, is_ready) = pinned.map_err(named)?;
    // The entry stays pinned meanwhile. Otherwise it would be what is dropped to make room for its
    // own cells, again and again.
    if !is_ready {
        retrying(Some(database), || target.load(database, &pin)).map_err(named)?;
    }
    Ok(pin)
}

/// Runs `attempt`, which holds no lock when it returns, until it no longer fails for lack of memory
/// or no more can be found.
pub fn retrying<T>(
    database: Option<&Database>,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    for _ in 1..MOST_TRIES {
        let error = match attempt() {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let shortage = match error.kind {
            ErrorKind::Full => Shortage::Memory,
            ErrorKind::OverShare => Shortage::Share,
            _ => return Err(error),
        };
        if !(climb_cheaply(database, shortage) || search_everywhere(database, shortage)?) {
            return Err(error);
        }
        session::check_for_interrupts();
    }
    attempt()
}

/// Steps 1 to 3, for what is not worth a wait. Returns whether an allocation is worth another try.
pub fn make_some_room(database: &Database) -> bool {
    climb_cheaply(Some(database), Shortage::Memory)
}

/// Sweeps one partition. Returns whether enough was idle there to go on with the next.
pub fn drop_idle(database: &Database) -> bool {
    sweep(Some(database), shmem::next_to_sweep(), Victims::Idle).is_ample()
}

fn climb_cheaply(database: Option<&Database>, shortage: Shortage) -> bool {
    let victims = if shortage == Shortage::Memory { Victims::Idle } else { Victims::Expired };
    let (mut sample, mut last) = (Swept::default(), 0);
    for _ in 0..PARTITIONS {
        last = shmem::next_to_sweep();
        let swept = sweep(database, last, victims);
        sample = Swept { dropped: sample.dropped + swept.dropped, kept: sample.kept + swept.kept };
        if sample.is_ample() || sample.kept >= SAMPLE {
            break;
        }
    }
    if sample.is_ample() || shmem::grow() {
        return true;
    }
    // Eviction starts with the partition just sampled. Otherwise sampling and evicting would
    // alternate, and half of the partitions would never be evicted from.
    let few = [last].into_iter().chain((0..FEW_PARTITIONS).map(|_| shmem::next_to_sweep()));
    let has_evicted = shortage == Shortage::Memory && drop_any(database, few, Victims::Evictable);
    has_evicted || sample.dropped > 0
}

/// Steps 4 and 5.
fn search_everywhere(database: Option<&Database>, shortage: Shortage) -> Result<bool> {
    let releases = shmem::releases();
    if let Some(last) = LAST_FAILURE.with(|last| *last)
        && last.shortage == shortage
        && last.releases == releases
        && !session::has_passed(REST, last.at)
    {
        return Ok(false);
    }
    let mut unowned = leftovers::drop_dead_databases();
    if let Some(database) = database.filter(|database| database.has_leftovers.load(Relaxed)) {
        unowned += leftovers::drop_unowned(database)?;
    }
    let has_freed = unowned > 0
        || match shortage {
            Shortage::Memory => evict_once_saved(database) || drop_events(database),
            Shortage::Share => drop_any(database, every_partition(), Victims::Expired),
        };
    if !has_freed {
        LAST_FAILURE
            .with(|last| *last = Some(Failure { shortage, at: session::clock(), releases }));
    }
    Ok(has_freed)
}

/// A database or a transaction that has only reached its share takes nothing from small others.
fn drop_events(database: Option<&Database>) -> bool {
    let (own, is_full) = (database.map(|database| database.key), shmem::is_nearly_full());
    // They are chosen first, since the arena gains nothing from blocks that are left partly used.
    let mut chosen: Vec<_> = Databases::all().iter().map(|it| it.fixed().key).collect();
    chosen.retain(|&key| is_full || own == Some(key) || key.share().is_of_large_database());
    events::drop_all(|key| chosen.contains(key)) > 0
}

/// Hurries the workers, and waits until something can be evicted or they have nothing to save.
fn evict_once_saved(database: Option<&Database>) -> bool {
    let started = session::clock();
    loop {
        // Asked before the sweep, so that the last one sees all that was saved in time.
        let is_worth_waiting = !session::has_passed(PATIENCE, started) && hurry_workers();
        if drop_any(database, every_partition(), Victims::Evictable) {
            return true;
        }
        if !is_worth_waiting {
            return false;
        }
        process::sleep(POLL);
    }
}

/// Returns whether any worker is saving, or will be soon.
fn hurry_workers() -> bool {
    if session::in_recovery() {
        return false;
    }
    let databases = Databases::all();
    for database in &databases {
        database.fixed().hurry();
    }
    worker_slots::start_workers();
    worker_slots::wake_workers();
    // What a worker is writing has left its backlog, but is pinned until the commit.
    let mut databases = databases.iter().map(Pin::fixed);
    databases.any(|database| database.is_being_saved() || database.activity.is_saving.load(Relaxed))
}

/// Each once: first in their turn, and then those whose turns other processes have taken.
fn every_partition() -> impl Iterator<Item = u32> {
    let mut seen = [false; PARTITIONS as usize];
    let in_turn = (0..PARTITIONS).map(|_| shmem::next_to_sweep());
    in_turn.chain(0..PARTITIONS).filter(move |&it| !mem::replace(&mut seen[it as usize], true))
}

/// Sweeps until something has been dropped, and returns whether anything was.
fn drop_any(
    database: Option<&Database>,
    mut partitions: impl Iterator<Item = u32>,
    victims: Victims,
) -> bool {
    partitions.any(|partition| sweep(database, partition, victims).dropped > 0)
}

#[derive(Default)]
struct Swept {
    dropped: usize,
    kept: usize,
}

impl Swept {
    fn is_ample(&self) -> bool {
        self.dropped * KEPT_PER_DROPPED > self.kept
    }
}

fn sweep(database: Option<&Database>, partition: u32, victims: Victims) -> Swept {
    let now = session::clock();
    let can_go = |entry: &Entry<'_, Entries>| match victims {
        Victims::Idle => entry.is_idle(now),
        Victims::Expired => entry.has_expired(now),
        Victims::Evictable => entry.can_be_reloaded() || entry.has_expired(now),
    };
    // One that is pinned may be about to change.
    let stays = |entry: &Entry<'_, Entries>| entry.is_pinned() || !can_go(entry);
    let mut locked = Entries::lock_one(partition);
    // A backlog keeps an entry from being removed. Other databases' backlogs are left to their
    // workers.
    if let Some(database) = database {
        for backlog in Backlog::ALL {
            database.queue(backlog).retain(&mut locked, partition, stays);
        }
    }
    Swept { dropped: locked.retain(|entry| stays(entry)), kept: locked.count() }
}
