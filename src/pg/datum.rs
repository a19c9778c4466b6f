//! Rust values as datums, and calls to Postgres's own functions.

use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Oid};
use pgrx::{IntoDatum, PgTryBuilder};
use rate_limit_core::time::{DAY, Instant, NEVER};
use rate_limit_core::{Amount, Id};

use super::jsonb::Jsonb;
use super::numeric;
use super::text::{to_cstring, to_server};

/// Postgres counts from 2000, and we from 1970.
const EPOCH: Instant = 10_957 * DAY;

pub(super) fn to_timestamp(instant: Instant) -> pg_sys::TimestampTz {
    instant - EPOCH
}

pub(super) fn from_timestamp(timestamp: pg_sys::TimestampTz) -> Instant {
    timestamp.saturating_add(EPOCH)
}

/// A column's value, on its way into a table or a result.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int4(i32),
    Int8(i64),
    Numeric(Amount),
    Text(&'a str),
    Bytes(&'a [u8]),
    Uuid(Id),
    /// Never is `infinity`.
    Time(Instant),
    Role(Oid),
    Jsonb(Jsonb<'a>),
}

impl Value<'_> {
    pub fn maybe<T>(value: Option<T>, variant: impl FnOnce(T) -> Self) -> Self {
        value.map_or(Self::Null, variant)
    }

    /// The datum and its type. The datum lasts as long as `self` and the current memory context.
    fn datum(&self) -> Option<(Datum, Oid)> {
        Some(match self {
            Self::Null => return None,
            Self::Bool(value) => ((*value).into(), pg_sys::BOOLOID),
            Self::Int4(value) => ((*value).into(), pg_sys::INT4OID),
            Self::Int8(value) => ((*value).into(), pg_sys::INT8OID),
            Self::Numeric(amount) => (numeric::make(*amount), pg_sys::NUMERICOID),
            Self::Text(text) => (to_server(text).as_ref().into_datum()?, pg_sys::TEXTOID),
            Self::Bytes(bytes) => (bytes.into_datum()?, pg_sys::BYTEAOID),
            Self::Uuid(id) => (id.0.as_ptr().into(), pg_sys::UUIDOID),
            Self::Time(NEVER..) => (i64::MAX.into(), pg_sys::TIMESTAMPTZOID),
            Self::Time(instant) => (to_timestamp(*instant).into(), pg_sys::TIMESTAMPTZOID),
            Self::Role(role) => ((*role).into(), pg_sys::REGROLEOID),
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

/// # Safety
/// `columns` must be a tuple descriptor.
pub(super) unsafe fn check_column(columns: pg_sys::TupleDesc, column: usize, kind: Oid) {
    // SAFETY: returns no type for a column that is not there.
    if unsafe { pg_sys::SPI_gettypeid(columns, column as i32 + 1) } != kind {
        altered();
    }
}

pub(super) fn altered() -> ! {
    pgrx::ereport!(
        ERROR,
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "a table, index or function of extension \"rate_limit\" has been altered"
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
        let (mut datums, mut nulls): (Vec<_>, Vec<_>) =
            datums.map(|datum| (datum.unwrap_or(Datum::null()), datum.is_none())).unzip();
        pg_sys::heap_form_tuple(columns, datums.as_mut_ptr(), nulls.as_mut_ptr())
    }
}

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

/// Data exceptions, syntax errors and unsupported features.
fn is_about_input(code: i32) -> bool {
    let class = [0, 6].map(|shift| (code >> shift & 0x3f) as u8 + b'0');
    matches!(&class, b"22" | b"42" | b"0A")
}
