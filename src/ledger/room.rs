//! Making room in shared memory, without ever dropping live state.

use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::time::{Instant, SECOND, Span};
use rate_limit_core::{ErrorKind, Identity, Result, stored};

use super::entries::Entries;
use super::events::Events;
use super::space::{self, Space, SpaceKey, Spaces};
use super::stats::Stats;
use crate::pg::shared::{self, Entry, PARTITIONS, Table};
use crate::pg::{Backend, process, session};
use crate::store::generations::Generations;

/// How long a call waits for workers to save what they can.
const PATIENCE: Span = 5 * SECOND;

/// The partition that this process swept last, and when it last swept them all in vain.
static SWEPT: Backend<(u32, Instant)> = Backend::new((0, 0));

/// Runs `attempt`, which holds no lock when it returns, until it no longer fails for lack of memory
/// or no more can be found.
pub fn retrying<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(error) if error.kind == ErrorKind::Full && (make_some() || try_harder()?) => {}
            result => return result,
        }
        session::check_for_interrupts();
    }
}

/// A cheap try: drops what has expired from one partition, else grows, else drops what equals its row.
pub fn make_some() -> bool {
    let now = session::clock();
    let swept = sweep_next(|entry| entry.is_spent(now));
    swept.dropped * 8 > swept.kept
        || shared::grow()
        || swept.dropped > 0
        || evict_next(now).dropped > 0
}

fn try_harder() -> Result<bool> {
    let started = session::clock();
    // When all is live, each new key must not cost a sweep of everything.
    if !session::has_passed(SECOND / 10, SWEPT.with(|(_, in_vain)| *in_vain)) {
        return Ok((0..8).any(|_| evict_next(started).dropped > 0));
    }
    loop {
        // Asked before the sweep, so that the last one sees all that was saved in time.
        let late = session::has_passed(PATIENCE, started);
        let (now, mut dirty) = (session::clock(), 0);
        let workers = press_workers();
        for _ in 0..PARTITIONS {
            let swept = evict_next(now);
            if swept.dropped > 0 {
                return Ok(true);
            }
            dirty += swept.dirty;
        }
        if dirty == 0 || !workers || late {
            break;
        }
        process::sleep(SECOND / 200);
    }
    let orphans = Space::latest().map_or(Ok(0), |space| drop_orphans(&space))?;
    let made = orphans + drop_dead_spaces() + Events::retain(|_| false) > 0;
    if !made {
        SWEPT.with(|(_, in_vain)| *in_vain = session::clock());
    }
    Ok(made)
}

/// Has every worker save all that it can. Returns whether any is running or on its way.
fn press_workers() -> bool {
    let own = Space::latest().filter(|_| !session::in_recovery());
    let mut any = own.is_some_and(|space| space.summon_worker() || !space.worker.is_unavailable());
    let mut spaces = Vec::new();
    Spaces::for_each(|space| spaces.push(space.pin()));
    for space in &spaces {
        space.fixed().pressed.store(true, Relaxed);
        space.fixed().worker.wake();
        any |= space.fixed().worker.is_running();
    }
    any
}

#[derive(Default)]
struct Swept {
    dropped: usize,
    kept: usize,
    dirty: usize,
}

fn evict_next(now: Instant) -> Swept {
    sweep_next(|entry| entry.equals_row() || entry.is_spent(now))
}

fn sweep_next(can_go: impl Fn(&Entry<'_, Entries>) -> bool) -> Swept {
    let partition = SWEPT.with(|(last, _)| {
        *last += 1;
        last.wrapping_add(process::id() as u32) % PARTITIONS
    });
    let mut swept = Swept::default();
    let mut locked = Entries::lock_one(partition);
    // The queue keeps an entry from being removed. One that is pinned may be about to change.
    locked.dequeue(|entry| !entry.is_pinned() && can_go(entry));
    swept.dropped = locked.retain(|entry| {
        swept.dirty += usize::from(entry.value.is_dirty());
        entry.is_pinned() || !can_go(entry)
    });
    swept.kept = locked.count();
    swept
}

/// Drops the counters and statistics that `dead` chooses, whatever their state.
fn purge(dead: impl Fn(SpaceKey, &[u8]) -> bool) -> usize {
    let counters = (0..PARTITIONS).map(|partition| {
        let mut locked = Entries::lock_one(partition);
        locked.dequeue(|entry| dead(*entry.fixed, entry.label()));
        locked.retain(|entry| !dead(*entry.fixed, entry.label()))
    });
    counters.sum::<usize>() + Stats::retain(|entry| !dead(entry.fixed.space, entry.label()))
}

/// Drops all that belongs to a dropped database, or to an extension that has been dropped from this one.
pub fn drop_dead_spaces() -> usize {
    let mut keys = Vec::new();
    Spaces::for_each(|space| keys.extend((!space.is_pinned()).then_some(space.fixed.key)));
    // What this transaction has dropped may yet come back.
    let can_tell = |key: &SpaceKey| key.database == session::database() && !session::has_written();
    keys.retain(|key| {
        !session::database_exists(key.database)
            || (can_tell(key) && !session::table_exists(key.rules))
    });
    if keys.is_empty() {
        return 0;
    }
    purge(|space, _| keys.contains(&space))
        + Events::retain(|event| !keys.contains(event.fixed))
        + Spaces::retain(|space| !keys.contains(&space.fixed.key))
}

/// Drops what belongs to this space's dropped rule sets.
pub fn drop_orphans(space: &Space) -> Result<usize> {
    if session::has_written() {
        return Ok(0);
    }
    let generations = Generations::load(&space.schema)?;
    let is_dropped = |of: Identity<'_>| generations.is_dropped(of.rule_set, of.generation);
    Ok(purge(|key, label| key == space.key && stored::decode(label).is_ok_and(is_dropped)))
}

/// The server's counters in memory, the bytes in use, and the bytes reserved.
pub fn memory_usage() -> Result<[usize; 3]> {
    space::attach()?;
    let counters = (0..PARTITIONS).map(|partition| Entries::lock_one(partition).count()).sum();
    let (used, reserved) = shared::usage();
    Ok([counters, used, reserved])
}
