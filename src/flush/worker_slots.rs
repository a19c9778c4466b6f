//! Sharing `rate_limit.max_workers` workers among all databases.
//!
//! A worker can connect to only one database. When more databases have work than there are slots,
//! a worker leaves once it has had its turn, and another that stays starts the next. Whoever is the
//! last to leave while a database still needs a worker starts its own successor.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::time::{Instant, SECOND, Span};

use super::schedule::TICK;
use crate::ledger::{Databases, SharedDatabase};
use crate::pg::settings::{self, MOST_WORKERS};
use crate::pg::{process, session};
use crate::shmem::{Locking, Pin, Share};
use crate::store::DatabaseKey;
use crate::{shareable, shared_table};

/// After this long, a worker that has not connected is taken to have failed to start.
const START_TIMEOUT: Span = 10 * SECOND;

/// Has one entry.
struct WorkerSlots;

shared_table!(WorkerSlots, number: 4, fixed: (), value: [Option<WorkerSlot>; MOST_WORKERS]);

shareable! {
    #[derive(Clone, Copy)]
    struct WorkerSlot {
        database: DatabaseKey,
        requested_at: Instant,
        /// Zero until the worker has connected. The slot is free once that process has gone.
        pid: i32,
        leaving: bool,
        /// It has nothing left to do but start a successor and exit.
        finished: bool,
    }
}

type Slots = [Option<WorkerSlot>; MOST_WORKERS];

/// Runs `body` under the slots' lock. `None` if shared memory is too full for them.
fn with_slots<T>(body: impl FnOnce(&mut Slots) -> T) -> Option<T> {
    let id = DatabaseKey::from_bits(0).id(0);
    let mut locked = WorkerSlots::lock_for(id);
    match locked.find(id, |_| true) {
        Some(entry) => Some(body(entry.value)),
        None => {
            locked.insert(id, (), [None; _], &[], Share::NONE).ok().map(|entry| body(entry.value))
        }
    }
}

fn active(slots: &Slots) -> impl Iterator<Item = &WorkerSlot> {
    slots.iter().flatten().filter(|slot| !slot.leaving)
}

/// The databases that need a worker and have none, the one that has waited longest for due work first.
fn waiting() -> Vec<Pin<Databases>> {
    let slots = with_slots(|slots| *slots).unwrap_or([None; _]);
    let mut databases = Databases::all();
    databases.retain(|database| {
        let database = database.fixed();
        database.needs_worker() && active(&slots).all(|slot| slot.database != database.key)
    });
    databases.sort_by_cached_key(|database| {
        (!database.fixed().has_due_backlog(), database.fixed().activity.served_at.load(Relaxed))
    });
    databases
}

/// Says that there has been a call. Returns whether the database has a worker.
pub fn request_worker(database: &SharedDatabase) -> bool {
    let activity = &database.activity;
    if !activity.called.load(SeqCst) {
        activity.called.store(true, SeqCst);
    }
    let has_worker = activity.worker.load(SeqCst) != 0;
    if !has_worker {
        request_now_and_then(database);
    }
    has_worker
}

fn request_now_and_then(database: &SharedDatabase) {
    let activity = &database.activity;
    let last = activity.requested_at.load(Relaxed);
    if (activity.abandoned.swap(false, Relaxed) || session::has_passed(TICK, last))
        && activity.requested_at.compare_exchange(last, session::clock(), Relaxed, Relaxed).is_ok()
    {
        start_workers();
    }
}

/// Gives the free slots to waiting databases. Returns those for which none was free.
pub fn start_workers() -> Vec<Pin<Databases>> {
    let mut timed_out = Vec::new();
    with_slots(|slots| {
        for slot in slots {
            slot.take_if(|slot| slot.pid != 0 && !process::is_connected(slot.pid));
            let failed = slot.take_if(|slot| {
                slot.pid == 0 && session::has_passed(START_TIMEOUT, slot.requested_at)
            });
            timed_out.extend(failed.map(|slot| slot.database));
        }
    });
    let mut databases = waiting();
    databases.retain(|database| {
        let SharedDatabase { key, activity, .. } = database.fixed();
        if timed_out.contains(key) {
            activity.refused.store(true, Relaxed);
        }
        let claim = if settings::max_workers() == 0 {
            None
        } else {
            with_slots(|slots| claim(slots, *key))
        };
        let started = match claim {
            Some(Claim::AllTaken) => return true,
            Some(Claim::Served) => return false,
            Some(Claim::Granted) => process::start_worker(key.to_bits()),
            None => false,
        };
        if started {
            activity.served_at.store(session::clock(), Relaxed);
        } else {
            activity.refused.store(true, Relaxed);
            release_unstarted(*key);
        }
        false
    });
    databases
}

enum Claim {
    Granted,
    /// Another process has just started one.
    Served,
    AllTaken,
}

fn claim(slots: &mut Slots, database: DatabaseKey) -> Claim {
    if active(slots).any(|slot| slot.database == database) {
        return Claim::Served;
    }
    // If the last worker is on its way out, there will be nobody to start the next one later.
    let is_last_call =
        active(slots).next().is_none() && slots.iter().flatten().any(|slot| slot.finished);
    let has_room = slots.iter().flatten().count() < settings::max_workers() || is_last_call;
    if !has_room {
        return Claim::AllTaken;
    }
    let Some(free) = slots.iter_mut().find(|slot| slot.is_none()) else {
        return Claim::AllTaken;
    };
    *free = Some(WorkerSlot {
        database,
        requested_at: session::clock(),
        pid: 0,
        leaving: false,
        finished: false,
    });
    Claim::Granted
}

/// Frees the slot of a worker that could not be started or could not connect.
pub fn release_unstarted(database: DatabaseKey) {
    with_slots(|slots| {
        slots
            .iter_mut()
            .for_each(|slot| _ = slot.take_if(|slot| slot.database == database && slot.pid == 0));
    });
}

/// For a worker that has connected. Returns false if its slot has been given up meanwhile.
pub fn occupy(database: DatabaseKey) -> bool {
    let occupied = with_slots(|slots| {
        let own =
            slots.iter_mut().flatten().find(|slot| slot.database == database && slot.pid == 0);
        own.map(|slot| slot.pid = process::id())
    });
    occupied.flatten().is_some()
}

/// Marks this worker as leaving. With `others_wait`, only if that strands no database: another
/// worker stays to start the next, or there can be no other. Returns whether it did.
pub fn leave(others_wait: bool) -> bool {
    let left = with_slots(|slots| {
        let is_relieved = active(slots).any(|slot| slot.pid != process::id());
        let may_leave = !others_wait || is_relieved || settings::max_workers() <= 1;
        let own = slots.iter_mut().flatten().filter(|slot| slot.pid == process::id());
        own.for_each(|slot| slot.leaving |= may_leave);
        may_leave
    });
    left.unwrap_or(true)
}

/// For a worker that is about to exit.
pub fn finish() {
    with_slots(|slots| {
        for slot in slots.iter_mut().flatten().filter(|slot| slot.pid == process::id()) {
            (slot.leaving, slot.finished) = (true, true);
        }
    });
}

/// Whether more workers run than `rate_limit.max_workers` now allows, and this is one too many.
pub fn is_surplus() -> bool {
    let is_own = |slot: &WorkerSlot| slot.pid == process::id();
    with_slots(|slots| active(slots).skip(settings::max_workers()).any(is_own)).unwrap_or(false)
}

pub fn wake_workers() {
    let slots = with_slots(|slots| *slots).unwrap_or([None; _]);
    active(&slots)
        .filter(|slot| slot.pid != process::id())
        .for_each(|slot| process::wake(slot.pid));
}
