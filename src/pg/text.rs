//! Text between the database's encoding and UTF-8.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int};

use pgrx::{PgSqlErrorCode, pg_sys};
use rate_limit_core::rule::limits;

use super::unguarded::GetDatabaseEncoding;

const UTF8: c_int = pg_sys::pg_enc::PG_UTF8 as c_int;

type Convert = unsafe fn(*const c_char, c_int, c_int) -> *mut c_char;

fn convert(bytes: &[u8], direction: Convert) -> Cow<'_, [u8]> {
    // SAFETY: both directions read `len` bytes, and return them or a new C string.
    unsafe {
        let converted = direction(bytes.as_ptr().cast(), bytes.len() as c_int, UTF8);
        if converted.cast_const() == bytes.as_ptr().cast() {
            return bytes.into();
        }
        let copy = CStr::from_ptr(converted).to_bytes().to_vec();
        pg_sys::pfree(converted.cast());
        copy.into()
    }
}

pub(super) fn server_is_utf8() -> bool {
    GetDatabaseEncoding() == UTF8
}

/// All text comes into Rust through here, where it is copied into keys, messages and reports.
pub(super) fn from_server(bytes: &[u8]) -> Cow<'_, str> {
    if let Err(error) = limits::check_text(bytes.len()) {
        pgrx::ereport!(ERROR, PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED, error.to_string());
    }
    if bytes.is_ascii() {
        // SAFETY: ASCII is UTF-8.
        unsafe { str::from_utf8_unchecked(bytes) }.into()
    } else if server_is_utf8() {
        String::from_utf8_lossy(bytes)
    } else {
        String::from_utf8_lossy(&convert(bytes, pg_sys::pg_server_to_any)).into_owned().into()
    }
}

pub(super) fn to_server(text: &str) -> Cow<'_, [u8]> {
    if server_is_utf8() || text.is_ascii() {
        text.as_bytes().into()
    } else {
        convert(text.as_bytes(), pg_sys::pg_any_to_server)
    }
}

/// Raises now the error that storing `text` would raise later.
pub fn check_encodable(text: &str) {
    to_server(text);
}

/// A C string in the database's encoding and the current memory context.
pub(super) fn to_cstring(text: &str) -> *mut c_char {
    let bytes = to_server(text);
    // SAFETY: copies no more than `len` bytes.
    unsafe { pg_sys::pnstrdup(bytes.as_ptr().cast(), bytes.len()) }
}

/// # Safety
/// `text` must be a C string.
pub(super) unsafe fn from_cstring(text: *const c_char) -> String {
    // SAFETY: as the caller promises.
    from_server(unsafe { CStr::from_ptr(text) }.to_bytes()).into_owned()
}
