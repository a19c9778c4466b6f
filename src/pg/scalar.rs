//! Values of the types that are common in keys, read as JSON without being converted to it.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::host::Found;

use super::memory::payload;
use super::text::from_server;

/// The types that [`read`] knows. An unknown one is a quoted literal.
pub(super) const TYPES: [Oid; 8] = [
    pg_sys::BOOLOID,
    pg_sys::INT2OID,
    pg_sys::INT4OID,
    pg_sys::INT8OID,
    pg_sys::TEXTOID,
    pg_sys::VARCHAROID,
    pg_sys::UNKNOWNOID,
    pg_sys::UUIDOID,
];

/// What `to_jsonb` would make of a value, if its type is among [`TYPES`].
///
/// # Safety
/// `datum` must be of type `kind`, and it and the current memory context must outlive `'a`.
#[inline(always)]
pub(super) unsafe fn read<'a>(datum: Datum, kind: Oid) -> Option<Found<'a>> {
    Some(match kind {
        pg_sys::BOOLOID => Found::Bool(datum.value() != 0),
        pg_sys::INT2OID => Found::Integer((datum.value() as i16).into()),
        pg_sys::INT4OID => Found::Integer((datum.value() as i32).into()),
        pg_sys::INT8OID => Found::Integer(datum.value() as i64),
        pg_sys::UUIDOID => {
            // SAFETY: a uuid is 16 bytes, passed by reference.
            let bytes = unsafe { *datum.cast_mut_ptr() };
            Found::Text(pgrx::Uuid::from_bytes(bytes).to_string().into())
        }
        // SAFETY: as the caller promises.
        _ => Found::Text(from_server(unsafe { text(datum, kind) }?)),
    })
}

/// A string's bytes, in the database's encoding.
///
/// # Safety
/// As for [`read`].
#[inline(always)]
pub(super) unsafe fn text<'a>(datum: Datum, kind: Oid) -> Option<&'a [u8]> {
    // SAFETY: two of these types are varlenas, and the third is a C string.
    unsafe {
        match kind {
            pg_sys::TEXTOID | pg_sys::VARCHAROID => Some(payload(datum)),
            pg_sys::UNKNOWNOID => Some(CStr::from_ptr(datum.cast_mut_ptr()).to_bytes()),
            _ => None,
        }
    }
}
