//! Callbacks from Postgres: the ends of transactions and of the process, and cache invalidation.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use pgrx::pg_sys::{self, Datum, Oid, SubXactEvent, SysCacheIdentifier, XactEvent};
use rate_limit_core::Result;

use super::error::{guard, without_unwinding};

/// Only the methods that return a `Result` may allocate or fail.
pub trait Transactions {
    fn before_commit() -> Result<()>;
    fn before_prepare() -> Result<()>;
    /// Runs once others can see the commit, and before the transaction's locks are released.
    fn commit();
    fn abort();
    fn commit_subtransaction(child: u32, parent: u32);
    fn abort_subtransaction(child: u32);
    /// One of the four methods above has panicked.
    fn after_panic();
}

/// Call once for each process, after attaching to shared memory.
pub fn register<T: Transactions>() {
    unsafe extern "C-unwind" fn transaction<T: Transactions>(
        event: XactEvent::Type,
        _: *mut c_void,
    ) {
        match event {
            // SAFETY: called from C, and this frame owns nothing.
            XactEvent::XACT_EVENT_PRE_COMMIT => unsafe { guard(T::before_commit) },
            // SAFETY: as above.
            XactEvent::XACT_EVENT_PRE_PREPARE => unsafe { guard(T::before_prepare) },
            XactEvent::XACT_EVENT_COMMIT => without_unwinding(T::commit, T::after_panic),
            XactEvent::XACT_EVENT_ABORT | XactEvent::XACT_EVENT_PREPARE => {
                without_unwinding(T::abort, T::after_panic)
            }
            _ => {}
        }
    }

    unsafe extern "C-unwind" fn subtransaction<T: Transactions>(
        event: SubXactEvent::Type,
        child: u32,
        parent: u32,
        _: *mut c_void,
    ) {
        match event {
            SubXactEvent::SUBXACT_EVENT_COMMIT_SUB => {
                without_unwinding(|| T::commit_subtransaction(child, parent), T::after_panic)
            }
            SubXactEvent::SUBXACT_EVENT_ABORT_SUB => {
                without_unwinding(|| T::abort_subtransaction(child), T::after_panic)
            }
            _ => {}
        }
    }

    // SAFETY: the callbacks have the right signatures, and the library is never unloaded.
    unsafe {
        pg_sys::RegisterXactCallback(Some(transaction::<T>), ptr::null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction::<T>), ptr::null_mut());
    }
}

/// Has `callback` run when the process exits, before those that were registered earlier. No
/// transaction is open then, and shared memory is still there.
pub fn at_exit(callback: fn()) {
    unsafe extern "C-unwind" fn exit(_: c_int, callback: Datum) {
        // SAFETY: called from C, with the function that was registered. Postgres's own callback
        // for temporary tables starts the same way.
        unsafe {
            let callback = std::mem::transmute::<*mut (), fn()>(callback.cast_mut_ptr());
            guard(|| {
                // An apply worker may be ending in the middle of a commit. An abort or a commit
                // under its origin would mark the publisher's transaction as applied.
                pg_sys::replorigin_session_origin = pg_sys::InvalidRepOriginId as _;
                pg_sys::AbortOutOfAnyTransaction();
                callback();
                Ok(())
            });
        }
    }
    // SAFETY: the callback has the right signature, and the library is never unloaded.
    unsafe { pg_sys::before_shmem_exit(Some(exit), (callback as *mut ()).into()) }
}

static WATCHED: AtomicU32 = AtomicU32::new(0);
static CHANGES: AtomicU64 = AtomicU64::new(0);
static OVERRIDES: AtomicU32 = AtomicU32::new(0);
static OVERRIDE_CHANGES: AtomicU64 = AtomicU64::new(0);

/// Call once, when the library is loaded.
pub fn count_changes() {
    extern "C-unwind" fn relation(_: Datum, table: Oid) {
        if table == Oid::INVALID || table.to_u32() == WATCHED.load(Relaxed) {
            CHANGES.fetch_add(1, Relaxed);
        }
        if table == Oid::INVALID || table.to_u32() == OVERRIDES.load(Relaxed) {
            OVERRIDE_CHANGES.fetch_add(1, Relaxed);
        }
    }

    extern "C-unwind" fn catalog(_: Datum, _: c_int, _: u32) {
        CHANGES.fetch_add(1, Relaxed);
    }

    // A database's row says who is in pg_database_owner.
    let caches = [
        SysCacheIdentifier::AUTHOID,
        SysCacheIdentifier::AUTHMEMROLEMEM,
        SysCacheIdentifier::DATABASEOID,
        SysCacheIdentifier::SUBSCRIPTIONRELMAP,
    ];
    // SAFETY: the callbacks have the right signatures, and the library is never unloaded.
    unsafe {
        pg_sys::CacheRegisterRelcacheCallback(Some(relation), Datum::null());
        for cache in caches {
            pg_sys::CacheRegisterSyscacheCallback(cache as c_int, Some(catalog), Datum::null());
        }
    }
}

/// Makes [`changes`] follow this table.
pub fn watch(table: Oid) {
    WATCHED.store(table.to_u32(), Relaxed);
}

/// A number that rises when the watched table is invalidated, or a role, membership, database or
/// subscribed table changes.
pub fn changes() -> u64 {
    CHANGES.load(Relaxed)
}

/// Invalidates a table: for this transaction from its next command, and for others when it commits.
pub fn invalidate(table: Oid) {
    // SAFETY: raises an error if there is no such table.
    unsafe { pg_sys::CacheInvalidateRelcacheByRelid(table) }
}

/// Makes [`override_changes`] follow this table.
pub fn watch_overrides(table: Oid) {
    OVERRIDES.store(table.to_u32(), Relaxed);
}

/// A number that rises when the table of overrides has changed.
pub fn override_changes() -> u64 {
    OVERRIDE_CHANGES.load(Relaxed)
}

/// Says that this transaction has written that table. Others are sent one message for each
/// subtransaction: one for each row would overflow their queues, and reset all their caches.
pub fn invalidate_overrides(table: Oid) {
    static LAST_WRITER: AtomicU64 = AtomicU64::new(0);
    // SAFETY: a (sub)transaction that has written has an id.
    let writer = unsafe { pg_sys::GetCurrentFullTransactionId() }.value;
    if LAST_WRITER.swap(writer, Relaxed) != writer {
        invalidate(table);
        // A rollback repeats only the invalidations of finished commands.
        next_command();
    }
    OVERRIDE_CHANGES.fetch_add(1, Relaxed);
}

/// Takes in what others have committed, which Postgres does only when a transaction starts or
/// takes a new lock. With nothing new, it reads one flag.
pub fn catch_up() {
    // SAFETY: can be called wherever a lock could be taken.
    unsafe { pg_sys::AcceptInvalidationMessages() }
}

/// Starts the next command, so that this transaction sees its own invalidations.
pub fn next_command() {
    // SAFETY: the first call marks the command as one that has changed something.
    unsafe {
        pg_sys::GetCurrentCommandId(true);
        pg_sys::CommandCounterIncrement();
    }
}
