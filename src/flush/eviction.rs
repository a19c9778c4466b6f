//! Freeing shared memory, without ever dropping live state.

use std::sync::atomic::Ordering::Relaxed;
use std::{iter, mem};

use rate_limit_core::time::{Instant, SECOND, Span};
use rate_limit_core::{ErrorKind, Result};

use super::{leftovers, worker_slots};
use crate::ledger::events;
use crate::ledger::{Backlog, Database, Databases, Entries};
use crate::pg::{Backend, process, session};
use crate::shmem::{self, Entry, Locking, PARTITIONS};

/// How long a call waits for workers to save what they can.
const PATIENCE: Span = 5 * SECOND;
/// How many entries it takes to judge the whole area by. In a small area, a single partition can
/// have none to drop by chance.
const SAMPLE: usize = 64;

/// When this process last swept all partitions in vain: for memory, and for a `memory` rule's share
/// of it.
static IN_VAIN: Backend<[Instant; 2]> = Backend::new([0; 2]);

/// Runs `attempt`, which holds no lock when it returns, until it no longer fails for lack of memory
/// or no more can be found.
pub fn retrying<T>(
    database: Option<&Database>,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut tries = 0u32;
    loop {
        tries = tries.saturating_add(1);
        match attempt() {
            Err(error) if free_memory(database, error.kind, tries)? => {
                session::check_for_interrupts()
            }
            result => return result,
        }
    }
}

fn free_memory(database: Option<&Database>, shortage: ErrorKind, tries: u32) -> Result<bool> {
    let now = session::clock();
    let has_expired = |entry: &Entry<'_, Entries>| entry.has_expired(now);
    match shortage {
        ErrorKind::Full if evict_some(database) => Ok(true),
        ErrorKind::Full => {
            as_last_resort(database, 0, || evict_saved(database) || events::drop_all(|_| true) > 0)
        }
        // Evicting other rules' entries would not help. Dropping their expired ones may not help
        // either, and there may be no end of those. So this stops after as many tries as there
        // are partitions.
        ErrorKind::OverShare if tries > PARTITIONS => as_last_resort(database, 1, shmem::grow),
        ErrorKind::OverShare => {
            let swept = sweep_sample(database, has_expired);
            let drop_some =
                || swept.dropped > 0 || drop_any(database, every_partition(), has_expired);
            // The first sample may have made just enough room, even if the last resort is barred.
            let is_worth_a_try = tries == 1 && swept.dropped > 0;
            Ok(swept.is_ample()
                || shmem::grow()
                || is_worth_a_try
                || as_last_resort(database, 1, drop_some)?)
        }
        _ => Ok(false),
    }
}

/// A cheap try: drops what is idle in a sample, else grows, else drops what can be loaded again.
pub fn evict_some(database: Option<&Database>) -> bool {
    let now = session::clock();
    let swept = sweep_sample(database, |entry| entry.is_idle(now));
    // Eviction starts with the partition just sampled. Otherwise sampling and evicting would
    // alternate, and half of the partitions would never be evicted from.
    let partitions = iter::once(swept.last).chain(next_partitions(7));
    swept.is_ample() || shmem::grow() || swept.dropped > 0 || evict(database, partitions)
}

/// Sweeps one partition. Returns whether enough was idle there to go on with the next.
pub fn drop_idle(database: &Database) -> bool {
    let now = session::clock();
    sweep(Some(database), shmem::next_to_sweep(), |entry| entry.is_idle(now)).is_ample()
}

/// When all is live, each new key must not cost a sweep of every entry.
fn as_last_resort(
    database: Option<&Database>,
    which: usize,
    drop_some: impl FnOnce() -> bool,
) -> Result<bool> {
    if !session::has_passed(SECOND / 10, IN_VAIN.with(|times| times[which])) {
        return Ok(false);
    }
    let unowned = database.filter(|database| database.has_leftovers.load(Relaxed));
    let freed = unowned.map_or(Ok(0), leftovers::drop_unowned)? + leftovers::drop_dead_databases()
        > 0
        || drop_some();
    if !freed {
        IN_VAIN.with(|times| times[which] = session::clock());
    }
    Ok(freed)
}

/// Hurries the workers, and waits until something can be evicted or they have nothing to save.
fn evict_saved(database: Option<&Database>) -> bool {
    let started = session::clock();
    loop {
        // Asked before the sweep, so that the last one sees all that was saved in time.
        let is_worth_waiting = !session::has_passed(PATIENCE, started) && hurry_workers();
        if evict(database, every_partition()) {
            return true;
        }
        if !is_worth_waiting {
            return false;
        }
        process::sleep(SECOND / 200);
    }
}

/// Returns whether any worker is saving, or will be soon.
fn hurry_workers() -> bool {
    if session::in_recovery() {
        return false;
    }
    let databases = Databases::all();
    databases.iter().for_each(|database| database.fixed().hurry());
    worker_slots::start_workers();
    worker_slots::wake_workers();
    // What a worker is writing has left its backlog, but is pinned until the commit.
    databases
        .iter()
        .map(|database| database.fixed())
        .any(|database| database.is_being_saved() || database.activity.is_saving.load(Relaxed))
}

struct Swept {
    dropped: usize,
    kept: usize,
    /// The partition that was swept last.
    last: u32,
}

impl Swept {
    fn is_ample(&self) -> bool {
        self.dropped * 8 > self.kept
    }
}

fn next_partitions(count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(|_| shmem::next_to_sweep())
}

/// Each once: first in their turn, and then those whose turns other processes have taken.
fn every_partition() -> impl Iterator<Item = u32> {
    let mut seen = [false; PARTITIONS as usize];
    (next_partitions(PARTITIONS).chain(0..PARTITIONS))
        .filter(move |&partition| !mem::replace(&mut seen[partition as usize], true))
}

fn evict(database: Option<&Database>, partitions: impl Iterator<Item = u32>) -> bool {
    let now = session::clock();
    drop_any(database, partitions, |entry| entry.can_be_reloaded() || entry.has_expired(now))
}

/// Sweeps until something has been dropped, and returns whether anything was.
fn drop_any(
    database: Option<&Database>,
    mut partitions: impl Iterator<Item = u32>,
    can_go: impl Fn(&Entry<'_, Entries>) -> bool,
) -> bool {
    partitions.any(|partition| sweep(database, partition, &can_go).dropped > 0)
}

/// Sweeps until there is ample room, or enough has been seen to say that there will be none.
fn sweep_sample(
    database: Option<&Database>,
    can_go: impl Fn(&Entry<'_, Entries>) -> bool,
) -> Swept {
    let mut swept = Swept { dropped: 0, kept: 0, last: 0 };
    for partition in next_partitions(PARTITIONS) {
        let Swept { dropped, kept, last } = sweep(database, partition, &can_go);
        swept = Swept { dropped: swept.dropped + dropped, kept: swept.kept + kept, last };
        if swept.is_ample() || swept.kept >= SAMPLE {
            break;
        }
    }
    swept
}

fn sweep(
    database: Option<&Database>,
    partition: u32,
    can_go: impl Fn(&Entry<'_, Entries>) -> bool,
) -> Swept {
    // One that is pinned may be about to change.
    let stays = |entry: &Entry<'_, Entries>| entry.is_pinned() || !can_go(entry);
    let mut locked = Entries::lock_one(partition);
    // A backlog keeps an entry from being removed. Other databases' backlogs are left to their
    // workers.
    for queue in
        database.iter().flat_map(|database| Backlog::ALL.map(|backlog| database.queue(backlog)))
    {
        queue.retain(&mut locked, partition, stays);
    }
    Swept { dropped: locked.retain(|entry| stays(entry)), kept: locked.count(), last: partition }
}
