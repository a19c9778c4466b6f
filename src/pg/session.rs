//! The state of this backend and its transaction.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};
use rate_limit_core::time::{Instant, Span};

use super::text::{from_cstring, to_cstring};
use super::timestamp::from_timestamp;
use super::unguarded;

pub fn database() -> Oid {
    // SAFETY: set once, when the backend connects.
    unsafe { pg_sys::MyDatabaseId }
}

/// The real clock.
pub fn clock() -> Instant {
    from_timestamp(unguarded::GetCurrentTimestamp())
}

/// Whether `span` has gone by on the real clock, or that has been set back by as much.
pub fn has_passed(span: Span, since: Instant) -> bool {
    clock().abs_diff(since) >= span.unsigned_abs()
}

pub fn in_recovery() -> bool {
    unguarded::RecoveryInProgress()
}

pub fn is_read_only() -> bool {
    // SAFETY: reads the backend's state.
    unsafe { pg_sys::XactReadOnly }
}

pub fn in_parallel_query() -> bool {
    unguarded::IsInParallelMode()
}

/// Whether this transaction has changed anything.
pub fn has_written() -> bool {
    // SAFETY: reads the backend's state.
    unsafe { pg_sys::GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId }
}

/// Whether this transaction's commit will wait for a synchronous standby.
pub fn commit_waits_for_standby() -> bool {
    let local = pg_sys::SyncCommitLevel::SYNCHRONOUS_COMMIT_LOCAL_FLUSH as i32;
    // SAFETY: reads a setting.
    let level = unsafe { pg_sys::synchronous_commit };
    level > local && setting(c"synchronous_standby_names").is_some()
}

pub fn subtransaction() -> u32 {
    unguarded::GetCurrentSubTransactionId()
}

fn exists(cache: SysCacheIdentifier::Type, oid: Oid) -> bool {
    let none = pg_sys::Datum::null();
    // SAFETY: both caches that this is used for have one key, an OID.
    unsafe { pg_sys::SearchSysCacheExists(cache as i32, oid.into(), none, none, none) }
}

pub fn database_exists(oid: Oid) -> bool {
    exists(SysCacheIdentifier::DATABASEOID, oid)
}

pub fn table_exists(oid: Oid) -> bool {
    exists(SysCacheIdentifier::RELOID, oid)
}

/// A setting's value, unless it is unknown or empty.
pub fn setting(name: &CStr) -> Option<String> {
    // SAFETY: returns null or a C string.
    unsafe {
        let value = pg_sys::GetConfigOption(name.as_ptr(), true, false);
        (!value.is_null() && *value != 0).then(|| from_cstring(value))
    }
}

/// `maintenance_work_mem`, in bytes.
pub fn maintenance_memory() -> usize {
    // SAFETY: reads a setting.
    unsafe { pg_sys::maintenance_work_mem as usize * 1024 }
}

/// `SET LOCAL`, with an ordinary user's rights.
pub fn set_local(name: &CStr, value: &str) {
    set(name, value, pg_sys::GucAction::GUC_ACTION_LOCAL);
}

pub(super) fn set(name: &CStr, value: &str, action: pg_sys::GucAction::Type) {
    let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
    // SAFETY: takes C strings, and raises an error for a bad value.
    unsafe {
        pg_sys::set_config_option(
            name.as_ptr(),
            to_cstring(value),
            context,
            source,
            action,
            true,
            0,
            false,
        )
    };
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: writes `N` bytes.
    if !unsafe { pg_sys::pg_strong_random(bytes.as_mut_ptr().cast(), N) } {
        pgrx::error!("could not generate random bytes");
    }
    bytes
}

pub fn check_for_interrupts() {
    // SAFETY: this is what `CHECK_FOR_INTERRUPTS` expands to. A signal handler sets the flag.
    unsafe {
        if (&raw const pg_sys::InterruptPending).read_volatile() != 0 {
            pg_sys::ProcessInterrupts();
        }
    }
}

/// Runs `body` with a snapshot active, which storing a large value needs and which a transaction
/// that is committing no longer has.
pub fn with_snapshot<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: every push is popped, here or by the abort.
    unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = body();
        pg_sys::PopActiveSnapshot();
        result
    }
}

/// Runs `body` with a snapshot active that has all that has committed so far.
pub fn with_latest_snapshot<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: every push is popped, here or by the abort.
    unsafe {
        pg_sys::PushCopiedSnapshot(pg_sys::GetLatestSnapshot());
        let result = body();
        pg_sys::PopActiveSnapshot();
        result
    }
}
