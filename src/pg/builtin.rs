//! Calls to Postgres's own SQL functions.

use std::borrow::Cow;
use std::panic::AssertUnwindSafe;

use pgrx::PgTryBuilder;
use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{Datum, FunctionCallInfo, Oid};
use rate_limit_core::Error;
use rate_limit_core::rule::limits;

use super::text::{check_encodable, from_server, server_is_utf8, to_cstring};

pub(super) type Builtin = unsafe fn(FunctionCallInfo) -> Datum;

/// Calls a function that may return NULL.
///
/// # Safety
/// The arguments must be of the types that `function` takes.
pub(super) unsafe fn try_call<const N: usize>(
    function: Builtin,
    args: [Datum; N],
) -> Option<Datum> {
    // SAFETY: as the caller promises.
    unsafe { pgrx::direct_function_call_as_datum(function, &args.map(Some)) }
}

/// # Safety
/// The arguments must be of the types that `function` takes.
pub(super) unsafe fn call<const N: usize>(function: Builtin, args: [Datum; N]) -> Datum {
    // SAFETY: as the caller promises.
    unsafe { try_call(function, args) }.expect("the function never returns NULL")
}

/// Reads `text` with a type's input function.
///
/// # Safety
/// `input` must be an input function.
pub(super) unsafe fn parse(input: Builtin, text: &str) -> Datum {
    // SAFETY: these are the arguments of every input function.
    unsafe { call(input, [to_cstring(text).into(), Oid::INVALID.into(), (-1i32).into()]) }
}

/// Turns an error that `body` raises about its input into its message, so that the caller can say
/// which rule and field it is about. `body` must only compute, taking no locks or other resources.
pub(super) fn catch_bad_input<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    PgTryBuilder::new(AssertUnwindSafe(|| Ok(body())))
        .catch_others(|caught| match &caught {
            CaughtError::PostgresError(report) if is_about_input(report.sql_error_code() as i32) => {
                Err(report.message().to_owned())
            }
            _ => caught.rethrow(),
        })
        .execute()
}

/// Whether the database's encoding has all of these characters.
pub(super) fn is_encodable(text: &str) -> bool {
    server_is_utf8() || text.is_ascii() || catch_bad_input(|| check_encodable(text)).is_ok()
}

/// The text if the database's encoding has all its characters, or else with "?" beyond ASCII.
pub fn encodable(text: &str) -> Cow<'_, str> {
    if is_encodable(text) {
        text.into()
    } else {
        text.replace(|character: char| !character.is_ascii(), "?").into()
    }
}

/// Text can be too long, or have no equivalent in UTF-8: SQL_ASCII takes any bytes, and WIN1252
/// has gaps.
pub(super) fn try_from_server(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    limits::check_text(bytes.len())?;
    if server_is_utf8() {
        return Ok(from_server(bytes));
    }
    catch_bad_input(|| from_server(bytes)).map_err(Error::invalid)
}

/// Data exceptions, syntax errors, unsupported features, and what is too large or too deep.
fn is_about_input(code: i32) -> bool {
    let class = [0, 6].map(|shift| (code >> shift & 0x3f) as u8 + b'0');
    matches!(&class, b"22" | b"42" | b"0A" | b"54")
}
