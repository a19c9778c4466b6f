//! Functions that every call uses and that raise no error, declared without the `sigsetjmp` that
//! pgrx puts around each call.

use std::ffi::{c_char, c_int};

use pgrx::pg_sys::{
    JsonbContainer, JsonbValue, LWLock, LWLockMode, Oid, SubTransactionId, TimestampTz,
};

unsafe extern "C-unwind" {
    pub safe fn GetCurrentSubTransactionId() -> SubTransactionId;
    pub safe fn GetCurrentTimestamp() -> TimestampTz;
    pub safe fn GetDatabaseEncoding() -> c_int;
    pub safe fn GetUserId() -> Oid;
    pub safe fn IsInParallelMode() -> bool;
    pub safe fn RecoveryInProgress() -> bool;
    pub fn j2date(julian_day: c_int, year: *mut c_int, month: *mut c_int, day: *mut c_int);
    /// Allocates only if `result` is null.
    pub fn getKeyJsonValueFromContainer(
        object: *mut JsonbContainer,
        name: *const c_char,
        length: c_int,
        result: *mut JsonbValue,
    ) -> *mut JsonbValue;
    /// Fails only past 200 locks, and no process holds more than one table's 128 and one other.
    pub fn LWLockAcquire(lock: *mut LWLock, mode: LWLockMode::Type) -> bool;
    /// Likewise.
    pub fn LWLockConditionalAcquire(lock: *mut LWLock, mode: LWLockMode::Type) -> bool;
    /// Fails only if the lock is not held.
    pub fn LWLockRelease(lock: *mut LWLock);
}
