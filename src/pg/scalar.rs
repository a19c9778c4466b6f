//! Values of the types that are common in keys, read as JSON without being converted to it.

use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::host::Found;

use super::text::from_server;
use super::varlena::payload;

/// What `to_jsonb` would make of a value, if its type is one of those.
///
/// # Safety
/// `datum` must be of type `kind`, and it and the current memory context must outlive `'a`.
pub(super) unsafe fn read<'a>(datum: Datum, kind: Oid) -> Option<Found<'a>> {
    Some(match kind {
        pg_sys::BOOLOID => Found::Bool(datum.value() != 0),
        pg_sys::INT2OID => Found::Integer((datum.value() as i16).into()),
        pg_sys::INT4OID => Found::Integer((datum.value() as i32).into()),
        pg_sys::INT8OID => Found::Integer(datum.value() as i64),
        // SAFETY: a uuid is 16 bytes, passed by reference.
        pg_sys::UUIDOID => Found::Text(uuid_text(unsafe { *datum.cast_mut_ptr() }).into()),
        // SAFETY: both are varlenas, which last as the caller promises.
        pg_sys::TEXTOID | pg_sys::VARCHAROID => Found::Text(from_server(unsafe { payload(datum) })),
        _ => return None,
    })
}

fn uuid_text(bytes: [u8; 16]) -> String {
    pgrx::Uuid::from_bytes(bytes).to_string()
}
