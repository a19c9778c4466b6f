//! Transactions and subtransactions: their ids, and running them for background work, whose errors
//! are returned, not raised.

use std::ffi::c_int;
use std::ptr;

use pgrx::pg_sys;
use rate_limit_core::Result;

use super::error::{CANCELED, catch};
use super::session::{self, with_snapshot};

/// Runs `body` in a transaction of its own, in a process that has none open and no client waiting.
pub fn own<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the transaction has no snapshot yet when its mode is set, and any error aborts it.
    unsafe {
        assert!(!pg_sys::IsTransactionOrTransactionBlock());
        let result = catch(|| {
            pg_sys::SetCurrentStatementStartTimestamp();
            pg_sys::StartTransactionCommand();
            pg_sys::XactIsoLevel = pg_sys::XACT_READ_COMMITTED as c_int;
            pg_sys::XactReadOnly = false;
            commit_asynchronously();
            let result = with_snapshot(|| impatiently(body))?;
            pg_sys::CommitTransactionCommand();
            Ok(result)
        });
        if result.is_err() {
            pg_sys::AbortCurrentTransaction();
        }
        result
    }
}

/// Runs `body` in a subtransaction of the current transaction.
pub fn nested<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: this is how PL/pgSQL runs a block that has an exception handler.
    unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(ptr::null());
        pg_sys::MemoryContextSwitchTo(context);
        let result = catch(|| impatiently(body));
        match result {
            Ok(_) => pg_sys::ReleaseCurrentSubTransaction(),
            Err(_) => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        pg_sys::MemoryContextSwitchTo(context);
        pg_sys::CurrentResourceOwner = owner;
        // A cancel or a time-out was meant for the caller's statement, and must still end that.
        if result.as_ref().is_err_and(|error| error.kind == CANCELED) {
            (&raw mut pg_sys::QueryCancelPending).write_volatile(1);
            (&raw mut pg_sys::InterruptPending).write_volatile(1);
        }
        result
    }
}

/// Has the current transaction's commit wait for no disk and no standby.
pub fn commit_asynchronously() {
    session::set_local(c"synchronous_commit", "off");
}

/// Background work only tries the locks that it knows of. This covers the others, such as one on
/// a row or a system catalog.
fn impatiently<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: ending the nest level, here or by the abort, restores the setting.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        session::set(c"lock_timeout", "100ms", pg_sys::GucAction::GUC_ACTION_SAVE);
        let result = body();
        pg_sys::AtEOXact_GUC(true, level);
        result
    }
}

/// A transaction or subtransaction of this backend. It tags what no rollback callback cleans up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Writer {
    transaction: u64,
    own: pg_sys::TransactionId,
}

impl Writer {
    pub fn current() -> Self {
        // SAFETY: both give the transaction an id if it has none, or raise an error.
        unsafe {
            let transaction = pg_sys::GetTopFullTransactionId().value;
            Self { transaction, own: pg_sys::GetCurrentTransactionId() }
        }
    }

    /// Whether it is part of the open transaction, rolled back or not.
    pub fn is_of_this_transaction(self) -> bool {
        // SAFETY: reads the backend's state.
        self.transaction == unsafe { pg_sys::GetTopFullTransactionIdIfAny() }.value
    }

    /// Whether it is part of the open transaction, and has not been rolled back.
    pub fn is_live(self) -> bool {
        // SAFETY: reads the backend's state.
        self.is_of_this_transaction()
            && unsafe { pg_sys::TransactionIdIsCurrentTransactionId(self.own) }
    }
}
