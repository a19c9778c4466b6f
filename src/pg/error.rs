//! Errors between Rust and Postgres, in both directions.
//!
//! pgrx can raise only the SQLSTATEs that it knows, and neither `PT429` nor `PGRST` is among them.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use pgrx::pg_sys;
use pgrx::pg_sys::panic::{CaughtError, pgrx_extern_c_guard};
use pgrx::{PgSqlErrorCode, PgTryBuilder};
use rate_limit_core::{Error, ErrorKind, Result};

use super::builtin::encodable;
use super::text::to_cstring;

unsafe extern "C-unwind" {
    fn errstart(level: c_int, domain: *const c_char) -> bool;
    fn errcode(code: c_int) -> c_int;
    fn errmsg_internal(format: *const c_char, ...) -> c_int;
    fn errdetail_internal(format: *const c_char, ...) -> c_int;
    fn errhint(format: *const c_char, ...) -> c_int;
    fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
    fn geterrcode() -> c_int;
}

pub(super) const CANCELED: ErrorKind = ErrorKind::Raised(*b"57014");

/// Turns whatever `body` raises into an `Err`.
///
/// # Safety
/// After an `Err` the caller must abort the transaction or subtransaction that `body` ran in.
pub(super) unsafe fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let failed = |caught| {
        let (CaughtError::PostgresError(report)
        | CaughtError::ErrorReport(report)
        | CaughtError::RustPanic { ereport: report, .. }) = caught;
        let is_cancel = report.sql_error_code() == PgSqlErrorCode::ERRCODE_QUERY_CANCELED;
        Err(if is_cancel { CANCELED } else { ErrorKind::Internal }.error(report.message()))
    };
    PgTryBuilder::new(AssertUnwindSafe(body))
        .catch_others(failed)
        .catch_rust_panic(failed)
        .execute()
}

/// Runs a user's code, whose error may have an SQLSTATE that pgrx would turn into XX000.
///
/// # Safety
/// After an `Err` the caller must abort the transaction or subtransaction that `body` ran in.
pub(super) unsafe fn keeping_sqlstate<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    unsafe extern "C-unwind" fn note(code: *mut c_void) {
        // SAFETY: Postgres calls this while it reports, with the argument that is given below.
        let (code, reported) = unsafe { (&*code.cast::<Cell<c_int>>(), geterrcode()) };
        // Classes 00 and 01 are notices and warnings, which may come between an error and its rethrow.
        if ![0, 1 << 6].contains(&(reported & 0xfff)) {
            code.set(reported);
        }
    }
    let unknown = PgSqlErrorCode::ERRCODE_INTERNAL_ERROR;
    let code = Cell::new(unknown as c_int);
    let recover = |caught: CaughtError| match &caught {
        CaughtError::PostgresError(report) if report.sql_error_code() == unknown => {
            let code = [0, 6, 12, 18, 24].map(|shift| (code.get() >> shift & 0x3f) as u8 + b'0');
            let mut error = ErrorKind::Raised(code).error(report.message());
            if let Some(detail) = report.detail() {
                error = error.detail(detail.to_owned());
            }
            if let Some(hint) = report.hint() {
                error = error.hint(hint.to_owned());
            }
            Err(error)
        }
        _ => caught.rethrow(),
    };
    // SAFETY: the callback is off the stack again before it and `code` go, however `body` ends.
    unsafe {
        let (previous, arg) = (pg_sys::error_context_stack, ptr::from_ref(&code).cast_mut().cast());
        let mut callback = pg_sys::ErrorContextCallback { previous, callback: Some(note), arg };
        pg_sys::error_context_stack = &raw mut callback;
        let caught = panic::catch_unwind(AssertUnwindSafe(body));
        pg_sys::error_context_stack = previous;
        caught.unwrap_or_else(|panic| match panic.downcast::<CaughtError>() {
            Ok(caught) => recover(*caught),
            Err(other) => panic::resume_unwind(other),
        })
    }
}

/// For a callback that Postgres cannot take an error from. A panic that reached it would take the
/// server down, so `recover` runs instead.
pub(super) fn without_unwinding(body: impl FnOnce(), recover: fn()) {
    if panic::catch_unwind(AssertUnwindSafe(body)).is_err() {
        _ = panic::catch_unwind(|| {
            recover();
            log("could not end a transaction's charges, which now count until they expire");
        });
    }
}

pub fn warn(message: &str) {
    // pgrx passes the message on as it is, in UTF-8, whatever the database's encoding.
    let message = to_cstring(&encodable(message));
    // SAFETY: this is what `ereport(WARNING, ...)` expands to, and the closure owns nothing.
    unsafe {
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            if errstart(pg_sys::WARNING as c_int, ptr::null()) {
                errmsg_internal(c"%s".as_ptr(), message);
                errfinish(c"error.rs".as_ptr(), line!() as c_int, c"rate_limit".as_ptr());
            }
        });
    }
}

/// Writes to the server's log, and not to the client.
pub fn log(message: &str) {
    pgrx::log!("rate_limit: {message}");
}

/// Runs Rust code for Postgres, and raises its error with that error's own SQLSTATE.
///
/// # Safety
/// No Rust frame above may own anything, since an error jumps over them.
pub(crate) unsafe fn guard<T: Copy>(body: impl FnOnce() -> Result<T>) -> T {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(result)) => result,
        // SAFETY: as the caller promises, and `body` has returned.
        Ok(Err(error)) => unsafe { raise(Ok(error)) },
        // SAFETY: likewise.
        Err(panic) => unsafe { raise(Err(panic)) },
    }
}

/// Raises an error, or has pgrx raise a panic.
///
/// # Safety
/// No Rust frame above may own anything.
unsafe fn raise(failure: std::result::Result<Error, Box<dyn Any + Send>>) -> ! {
    let report = || Report::new(failure.unwrap_or_else(|panic| panic::resume_unwind(panic)));
    // SAFETY: the closure has been consumed by the time of either jump, and a `Report` owns nothing.
    unsafe { pgrx_extern_c_guard(report).raise() }
}

/// An error whose text is in Postgres's memory.
#[derive(Clone, Copy)]
struct Report {
    code: c_int,
    message: *const c_char,
    detail: Option<*mut c_char>,
    hint: Option<*mut c_char>,
}

impl Report {
    fn new(error: Error) -> Self {
        let characters = error.kind.sqlstate().iter().rev();
        let text = |text: &str| to_cstring(&encodable(text));
        Self {
            code: characters.fold(0, |code, character| code << 6 | c_int::from(character - b'0')),
            message: text(&error.message),
            detail: error.detail.as_deref().map(text),
            hint: error.hint.as_deref().map(text),
        }
    }

    /// # Safety
    /// No Rust frame above may own anything.
    unsafe fn raise(self) -> ! {
        let as_is = c"%s".as_ptr();
        // SAFETY: this is what `ereport(ERROR, ...)` expands to.
        unsafe {
            errstart(pg_sys::PGERROR as c_int, ptr::null());
            errcode(self.code);
            errmsg_internal(as_is, self.message);
            if let Some(detail) = self.detail {
                errdetail_internal(as_is, detail);
            }
            if let Some(hint) = self.hint {
                errhint(as_is, hint);
            }
            errfinish(c"error.rs".as_ptr(), line!() as c_int, c"rate_limit".as_ptr());
        }
        unreachable!("an error does not return")
    }
}
