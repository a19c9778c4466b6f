//! Reading the columns of a tuple.

use std::borrow::Cow;
use std::marker::PhantomData;

use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::Id;
use rate_limit_core::host::Found;
use rate_limit_core::time::Instant;

use super::jsonb::Jsonb;
use super::text::from_server;
use super::timestamp::from_timestamp;
use super::value::check_column;
use super::varlena::payload;
use super::{numeric, role};

/// Columns count from 0. Each accessor checks the column's type, and gives `None` for NULL.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub(super) tuple: pg_sys::HeapTuple,
    pub(super) columns: pg_sys::TupleDesc,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Row<'a> {
    /// # Safety
    /// `columns` must describe `tuple`, and both and the current memory context must outlive `'a`.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple, columns: pg_sys::TupleDesc) -> Self {
        Self { tuple, columns, lifetime: PhantomData }
    }

    pub(super) fn datum(self, column: usize, kind: Oid) -> Option<Datum> {
        let mut null = false;
        // SAFETY: the column exists, as it has the expected type.
        let datum = unsafe {
            check_column(self.columns, column, kind);
            pg_sys::heap_getattr(self.tuple, column as i32 + 1, self.columns, &mut null)
        };
        (!null).then_some(datum)
    }

    pub fn bool(self, column: usize) -> Option<bool> {
        self.datum(column, pg_sys::BOOLOID).map(|datum| datum.value() != 0)
    }

    pub fn int4(self, column: usize) -> Option<i32> {
        self.datum(column, pg_sys::INT4OID).map(|datum| datum.value() as i32)
    }

    pub fn int8(self, column: usize) -> Option<i64> {
        self.datum(column, pg_sys::INT8OID).map(|datum| datum.value() as i64)
    }

    pub fn numeric(self, column: usize) -> Option<Found<'static>> {
        // SAFETY: the type is checked.
        self.datum(column, pg_sys::NUMERICOID).map(|datum| unsafe { numeric::read(datum) })
    }

    pub fn time(self, column: usize) -> Option<Instant> {
        self.datum(column, pg_sys::TIMESTAMPTZOID).map(|datum| from_timestamp(datum.value() as i64))
    }

    pub fn role(self, column: usize) -> Option<Oid> {
        self.datum(column, role::type_oid()).map(|datum| Oid::from(datum.value() as u32))
    }

    pub fn uuid(self, column: usize) -> Option<Id> {
        // SAFETY: a uuid is 16 bytes, passed by reference.
        self.datum(column, pg_sys::UUIDOID).map(|datum| Id(unsafe { *datum.cast_mut_ptr() }))
    }

    pub fn bytes(self, column: usize) -> Option<&'a [u8]> {
        // SAFETY: a bytea is a varlena, and `new` vouches for the lifetime.
        self.datum(column, pg_sys::BYTEAOID).map(|datum| unsafe { payload(datum) })
    }

    pub fn text(self, column: usize) -> Option<Cow<'a, str>> {
        // SAFETY: text is a varlena, and `new` vouches for the lifetime.
        self.datum(column, pg_sys::TEXTOID).map(|datum| from_server(unsafe { payload(datum) }))
    }

    /// The bytes of a text, which may be too many to read.
    pub fn text_length(self, column: usize) -> Option<usize> {
        // SAFETY: text is a varlena.
        self.datum(column, pg_sys::TEXTOID).map(|datum| unsafe { payload(datum) }.len())
    }

    pub fn jsonb(self, column: usize) -> Option<Jsonb<'a>> {
        // SAFETY: the type is checked, and `new` vouches for the lifetime.
        self.datum(column, pg_sys::JSONBOID).map(|datum| unsafe { Jsonb::from_datum(datum) })
    }
}
