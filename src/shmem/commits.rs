//! Which commits have written journal records that are not yet final in memory.
//!
//! A record is visible a moment before its commit callback makes it final, and a stuck commit may
//! stay there for hours. Whoever folds the journal must leave such records alone. So each commit
//! takes a number, and says in its process's slot which partitions it has yet to finish.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32, AtomicU64};
use std::{ptr, slice};

use pgrx::pg_sys::{self, LWLock, LWLockMode, TransactionId};
use rate_limit_core::stored::{Sequence, is_subscribers};

use super::declare::Shareable;
use super::partition::{AtomicPartitions, Partitions};
use crate::pg::unguarded::{LWLockAcquire, LWLockRelease};
use crate::pg::{lock, process, session};

/// Written only by its own process.
#[repr(C)]
pub(super) struct CommitSlot {
    journal: AtomicU64,
    sequence: AtomicI64,
    transaction: AtomicU32,
    unfinished: AtomicPartitions,
}

static LOCK: AtomicPtr<LWLock> = AtomicPtr::new(ptr::null_mut());
static SLOTS: AtomicPtr<CommitSlot> = AtomicPtr::new(ptr::null_mut());

/// # Safety
/// Both must stay mapped for the life of the process, with a slot for every process.
pub(super) unsafe fn set_up(lock: *mut LWLock, slots: *mut CommitSlot) {
    LOCK.store(lock, Relaxed);
    SLOTS.store(slots, Relaxed);
}

fn slots() -> &'static [CommitSlot] {
    let slots = SLOTS.load(Relaxed);
    assert!(!slots.is_null(), "shared memory is attached");
    // SAFETY: as `set_up` was promised.
    unsafe { slice::from_raw_parts(slots, process::number_and_count().1) }
}

fn own_slot() -> &'static CommitSlot {
    &slots()[process::number_and_count().0]
}

/// Makes taking a number and showing it one step. `body` does not panic.
fn locked<T>(body: impl FnOnce() -> T) -> T {
    let lock = LOCK.load(Relaxed);
    assert!(!lock.is_null(), "shared memory is attached");
    // SAFETY: the lock was initialised with the arena.
    unsafe {
        LWLockAcquire(lock, LWLockMode::LW_EXCLUSIVE);
        let result = body();
        LWLockRelease(lock);
        result
    }
}

/// Numbers the commits of one journal.
#[repr(C)]
pub struct Sequencer {
    journal: u64,
    next: AtomicI64,
}

// SAFETY: it is made of integers.
unsafe impl Shareable for Sequencer {}

impl Sequencer {
    /// `journal` tells this one from all others.
    pub fn new(journal: u64) -> Self {
        Self { journal, next: AtomicI64::new(0) }
    }

    /// Has all later numbers be at least `sequence`, for what was stored before the server started.
    pub fn skip_to(&self, sequence: Sequence) {
        self.next.fetch_max(sequence, SeqCst);
    }

    /// Starts a commit with records in these partitions. Numbers follow the clock, so that they
    /// keep rising across restarts.
    pub fn begin(&self, partitions: Partitions, is_subscriber: bool) -> Sequence {
        let slot = own_slot();
        // SAFETY: the transaction is about to write records, so it may have an id.
        slot.transaction.store(unsafe { pg_sys::GetTopTransactionId() }.into_inner(), SeqCst);
        self.skip_to(session::clock());
        locked(|| {
            let sequence = self.advance(is_subscriber);
            slot.journal.store(self.journal, SeqCst);
            slot.sequence.store(sequence, SeqCst);
            slot.unfinished.store(partitions);
            sequence
        })
    }

    /// A number for what no fold has to wait for: an attempt, under its partition's lock, a record
    /// that no commit writes, under its stripe, or one of a counter that is folded from the tables.
    pub fn take_number(&self, is_subscriber: bool) -> Sequence {
        self.skip_to(session::clock());
        locked(|| self.advance(is_subscriber))
    }

    fn advance(&self, is_subscriber: bool) -> Sequence {
        loop {
            let sequence = self.next.fetch_add(1, SeqCst);
            if is_subscribers(sequence) == is_subscriber {
                return sequence;
            }
        }
    }

    /// Which commits are final in a partition. The caller holds that partition's lock.
    pub fn finished_in(&self, partition: u32) -> Finished {
        let horizon = locked(|| self.next.load(SeqCst));
        // A slot that changes meanwhile has aborted, or has a number past the horizon.
        let unfinished = slots().iter().filter(|slot| {
            slot.unfinished.load().contains(partition) && slot.journal.load(SeqCst) == self.journal
        });
        Finished { horizon, except: unfinished.map(|slot| slot.sequence.load(SeqCst)).collect() }
    }
}

/// Lets the commits that others can already see become final in a partition. Those have only their
/// callback left to run. One that waits for a disk or a standby is not visible, and is not waited for.
pub fn await_visible(partition: u32) {
    for slot in slots().iter().filter(|slot| slot.unfinished.load().contains(partition)) {
        let transaction = TransactionId::from_inner(slot.transaction.load(SeqCst));
        // SAFETY: takes any id of a recent transaction.
        if !unsafe { pg_sys::TransactionIdIsInProgress(transaction) } {
            lock::wait_for_transaction(transaction);
        }
    }
}

/// Says that this process's commit is final in a partition, whose lock the caller holds.
pub fn finish_in(partition: u32) {
    own_slot().unfinished.remove(partition);
}

/// Says that this process's commit is over, one way or the other.
pub fn end() {
    own_slot().unfinished.store(Partitions::NONE);
}

/// A set of commits: all before `horizon`, but for a few.
pub struct Finished {
    pub horizon: Sequence,
    except: Vec<Sequence>,
}

impl Finished {
    pub fn contains(&self, sequence: Sequence) -> bool {
        sequence < self.horizon && !self.except.contains(&sequence)
    }

    /// Whether a commit has this number and has not finished.
    pub fn is_under_way(&self, sequence: Sequence) -> bool {
        self.except.contains(&sequence)
    }

    /// The lowest number that is not in the set.
    pub fn first_missing(&self) -> Sequence {
        self.except.iter().copied().fold(self.horizon, Sequence::min)
    }
}
