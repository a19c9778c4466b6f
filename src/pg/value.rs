//! Rust values as the columns of a tuple.

use std::mem::ManuallyDrop;

use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{IntoDatum, PgTupleDesc};
use rate_limit_core::time::{Instant, NEVER, Span};
use rate_limit_core::{Amount, Id};
use smallvec::SmallVec;

use super::jsonb::Jsonb;
use super::text::to_server;
use super::timestamp::to_timestamp;
use super::{numeric, role, varlena};

/// A column's value, on its way into a table or a result.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int4(i32),
    Int8(i64),
    Numeric(Amount),
    Text(&'a str),
    Texts(&'a [String]),
    Bytes(&'a [u8]),
    Uuid(Id),
    /// Never is `infinity`.
    Time(Instant),
    Interval(Span),
    Role(Oid),
    Jsonb(Jsonb<'a>),
}

impl Value<'_> {
    pub fn maybe<T>(value: Option<T>, variant: impl FnOnce(T) -> Self) -> Self {
        value.map_or(Self::Null, variant)
    }

    /// The datum and its type. The datum lasts as long as `self` and the current memory context.
    pub(super) fn datum(&self) -> Option<(Datum, Oid)> {
        Some(match self {
            Self::Null => return None,
            Self::Bool(value) => ((*value).into(), pg_sys::BOOLOID),
            Self::Int4(value) => ((*value).into(), pg_sys::INT4OID),
            Self::Int8(value) => ((*value).into(), pg_sys::INT8OID),
            Self::Numeric(amount) => (numeric::make(*amount), pg_sys::NUMERICOID),
            Self::Text(text) => (varlena::palloc(&to_server(text)), pg_sys::TEXTOID),
            Self::Texts(texts) => (text_array(texts), pg_sys::TEXTARRAYOID),
            Self::Bytes(bytes) => (varlena::palloc(bytes), pg_sys::BYTEAOID),
            Self::Uuid(id) => (id.0.as_ptr().into(), pg_sys::UUIDOID),
            Self::Time(NEVER..) => (i64::MAX.into(), pg_sys::TIMESTAMPTZOID),
            Self::Time(instant) => (to_timestamp(*instant).into(), pg_sys::TIMESTAMPTZOID),
            Self::Interval(span) => (interval(*span)?, pg_sys::INTERVALOID),
            Self::Role(oid) => ((*oid).into(), role::type_oid()),
            Self::Jsonb(jsonb) => (jsonb.datum(), pg_sys::JSONBOID),
        })
    }

    /// The datum for a column (from 0), having checked that the column is of this type.
    ///
    /// # Safety
    /// `columns` must be a tuple descriptor.
    pub(super) unsafe fn for_column(
        &self,
        columns: pg_sys::TupleDesc,
        column: usize,
    ) -> Option<Datum> {
        let (datum, kind) = self.datum()?;
        // SAFETY: as the caller promises.
        unsafe { check_column(columns, column, kind) };
        Some(datum)
    }
}

fn text_array(texts: &[String]) -> Datum {
    let mut datums: Vec<_> = texts.iter().map(|text| varlena::palloc(&to_server(text))).collect();
    let (count, align) = (datums.len() as i32, pg_sys::TYPALIGN_INT as _);
    // SAFETY: these are `count` values of type text, and that type's properties.
    unsafe {
        pg_sys::construct_array(datums.as_mut_ptr(), count, pg_sys::TEXTOID, -1, false, align)
    }
    .into()
}

fn interval(span: Span) -> Option<Datum> {
    pgrx::datum::Interval::from_micros(span).into_datum()
}

/// # Safety
/// `columns` must be a tuple descriptor that outlives `'a`.
pub(super) unsafe fn borrow_columns<'a>(
    columns: pg_sys::TupleDesc,
) -> ManuallyDrop<PgTupleDesc<'a>> {
    // SAFETY: as the caller promises.
    ManuallyDrop::new(unsafe { PgTupleDesc::from_pg_unchecked(columns) })
}

/// # Safety
/// `columns` must be a tuple descriptor.
pub(super) unsafe fn check_column(columns: pg_sys::TupleDesc, column: usize, kind: Oid) {
    // SAFETY: the descriptor outlives this function.
    let columns = unsafe { borrow_columns(columns) };
    if columns.get(column).is_none_or(|column| column.atttypid != kind) {
        altered();
    }
}

pub(super) fn altered() -> ! {
    pgrx::ereport!(
        ERROR,
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "a table, index or function of extension \"rate_limit\" does not match its library",
        "Run ALTER EXTENSION rate_limit UPDATE, or undo what has been altered."
    );
}

/// A tuple in the current memory context.
///
/// # Safety
/// `columns` must be a tuple descriptor.
pub(super) unsafe fn form_tuple(
    columns: pg_sys::TupleDesc,
    values: &[Value<'_>],
) -> pg_sys::HeapTuple {
    // SAFETY: there is a datum of the right type, or a null, for every column.
    unsafe {
        if (*columns).natts as usize != values.len() {
            altered();
        }
        let datums = values.iter().enumerate().map(|(at, value)| value.for_column(columns, at));
        let (mut datums, mut nulls): (SmallVec<[_; 12]>, SmallVec<[_; 12]>) =
            datums.map(|datum| (datum.unwrap_or(Datum::null()), datum.is_none())).unzip();
        pg_sys::heap_form_tuple(columns, datums.as_mut_ptr(), nulls.as_mut_ptr())
    }
}
