//! The calling convention of SQL functions: arguments, results and errors.
//!
//! Entry points are made here rather than by `#[pg_extern]`, so that [`guard`] raises their errors.

use std::borrow::Cow;
use std::cell::Cell;
use std::marker::PhantomData;
use std::{ptr, slice};

use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Oid};
use rate_limit_core::host::Found;
use rate_limit_core::time::{Instant, Interval};
use rate_limit_core::{Error, ErrorKind, Result};

use super::context::scoped;
use super::error::guard;
use super::jsonb::{Jsonb, JsonbBuf};
use super::text::from_server;
use super::timestamp::from_timestamp;
use super::value::{Value, form_tuple};
use super::varlena::payload;
use super::{host, numeric};

/// Exports functions of type `fn(&mut Args) -> Result<Output>` under their own names, for
/// `LANGUAGE c` declarations in `sql/`. A declaration with other types than the function
/// reads and returns, such as one from an older version, raises an error.
#[macro_export]
macro_rules! sql_functions {
    ($($name:ident),+ $(,)?) => {$(
        #[allow(unsafe_code)]
        const _: () = {
            use pgrx::pg_sys::{Datum, FunctionCallInfo, Pg_finfo_record};

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C-unwind" fn entry(fcinfo: FunctionCallInfo) -> Datum {
                use $crate::pg::function::{Declaration, enter};
                static DECLARATION: Declaration = Declaration::unknown();
                // SAFETY: only the function manager calls this, and this frame owns nothing.
                unsafe { enter(fcinfo, &DECLARATION, $name) }
            }

            #[unsafe(export_name = concat!("pg_finfo_", stringify!($name)))]
            extern "C" fn version() -> &'static Pg_finfo_record {
                &Pg_finfo_record { api_version: 1 }
            }
        };
    )+};
}

/// The most that any function of the extension takes.
const MAX_ARGUMENTS: usize = 8;

#[derive(Clone, Copy)]
struct Signature {
    function: Oid,
    arguments: [Oid; MAX_ARGUMENTS],
    result: Oid,
}

/// The SQL function that an entry point was last called as. Only an upgrade changes its types.
pub struct Declaration(Cell<Signature>);

// SAFETY: a backend has one thread, and this extension starts no other.
unsafe impl Sync for Declaration {}

impl Declaration {
    pub const fn unknown() -> Self {
        let none = Oid::INVALID;
        Self(Cell::new(Signature { function: none, arguments: [none; _], result: none }))
    }

    fn signature(&self, function: Oid, arguments: usize) -> Signature {
        let known = self.0.get();
        let last = arguments.checked_sub(1).and_then(|last| known.arguments.get(last));
        if known.function != function || last == Some(&Oid::INVALID) {
            self.look_up(function);
        }
        self.0.get()
    }

    fn look_up(&self, function: Oid) {
        let (mut types, mut count, mut arguments) = (ptr::null_mut(), 0, [Oid::INVALID; _]);
        // SAFETY: raises an error for a missing function, and otherwise gives `count` types.
        let result = unsafe {
            let result = pg_sys::get_func_signature(function, &mut types, &mut count);
            let types = slice::from_raw_parts(types, count as usize);
            for (argument, &kind) in arguments.iter_mut().zip(types) {
                *argument = kind;
            }
            result
        };
        self.0.set(Signature { function, arguments, result });
    }
}

pub enum Output {
    /// Also what a function returns that has called [`Args::rows`].
    Void,
    Bool(bool),
    Int8(i64),
    Numeric(NumericResult),
    Text(TextResult),
    Jsonb(JsonbResult),
    Trigger(TriggerResult),
}

/// In the memory context that the function was called in.
pub struct NumericResult(pub(super) Datum);

/// Likewise.
pub struct TextResult(pub(super) Datum);

/// Likewise.
pub struct JsonbResult(pub(super) Datum);

impl From<JsonbBuf> for Output {
    fn from(jsonb: JsonbBuf) -> Self {
        Self::Jsonb(JsonbResult(jsonb.palloc()))
    }
}

pub struct TriggerResult(pub(super) pg_sys::HeapTuple);

/// A call's arguments, which are taken in order. A name is only for the error about a NULL.
pub struct Args<'a> {
    pub(super) fcinfo: FunctionCallInfo,
    signature: Signature,
    taken: usize,
    returns_rows: bool,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Args<'a> {
    fn peek(&self) -> Option<&'a pg_sys::NullableDatum> {
        // SAFETY: the function manager passes `nargs` arguments, which last for the call.
        unsafe { (*self.fcinfo).args.as_slice((*self.fcinfo).nargs as usize) }.get(self.taken)
    }

    /// The next argument, which is of type `kind`.
    pub(super) fn next(&mut self, name: &str, kind: Oid) -> Result<Datum> {
        if self.signature.arguments.get(self.taken) != Some(&kind) {
            return Err(Error::mismatch());
        }
        let argument = self.peek().ok_or_else(Error::mismatch)?;
        self.taken += 1;
        if argument.isnull {
            return Err(ErrorKind::Null.error(format!("{name} must not be null")));
        }
        Ok(argument.value)
    }

    /// Takes an argument that may be NULL.
    pub fn nullable<T>(&mut self, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self.peek().is_none_or(|argument| !argument.isnull) {
            return take(self).map(Some);
        }
        self.taken += 1;
        Ok(None)
    }

    pub fn bool(&mut self, name: &str) -> Result<bool> {
        Ok(self.next(name, pg_sys::BOOLOID)?.value() != 0)
    }

    pub fn int(&mut self, name: &str) -> Result<i32> {
        Ok(self.next(name, pg_sys::INT4OID)?.value() as i32)
    }

    pub fn text(&mut self, name: &str) -> Result<Cow<'a, str>> {
        // SAFETY: declared as text; arguments last for the call.
        self.next(name, pg_sys::TEXTOID).map(|datum| from_server(unsafe { payload(datum) }))
    }

    pub fn jsonb(&mut self, name: &str) -> Result<Jsonb<'a>> {
        // SAFETY: declared as jsonb; arguments last for the call.
        self.next(name, pg_sys::JSONBOID).map(|datum| unsafe { Jsonb::from_datum(datum) })
    }

    pub fn numeric(&mut self, name: &str) -> Result<Found<'static>> {
        // SAFETY: declared as numeric.
        self.next(name, pg_sys::NUMERICOID).map(|datum| unsafe { numeric::read(datum) })
    }

    pub fn regclass(&mut self, name: &str) -> Result<Oid> {
        self.next(name, pg_sys::REGCLASSOID).map(|datum| Oid::from(datum.value() as u32))
    }

    pub fn regproc(&mut self, name: &str) -> Result<Oid> {
        self.next(name, pg_sys::REGPROCOID).map(|datum| Oid::from(datum.value() as u32))
    }

    /// An infinite time is far before or after all others.
    pub fn time(&mut self, name: &str) -> Result<Instant> {
        Ok(from_timestamp(self.next(name, pg_sys::TIMESTAMPTZOID)?.value() as i64))
    }

    pub fn interval(&mut self, name: &str) -> Result<Interval> {
        // SAFETY: declared as an interval.
        self.next(name, pg_sys::INTERVALOID).map(|datum| unsafe { host::interval(datum) })
    }

    /// Starts the result of a set-returning function, which then returns [`Output::Void`].
    pub fn rows(&mut self) -> Rows<'a> {
        self.returns_rows = true;
        // SAFETY: raises an error unless the caller has passed a `ReturnSetInfo`, and fills it in.
        unsafe {
            pg_sys::InitMaterializedSRF(self.fcinfo, 0);
            Rows((*self.fcinfo).resultinfo.cast(), PhantomData)
        }
    }
}

/// A function's result rows, which spill to disk past `work_mem`.
pub struct Rows<'a>(*mut pg_sys::ReturnSetInfo, PhantomData<&'a ()>);

impl Rows<'_> {
    pub fn push(&mut self, values: &[Value<'_>]) {
        // SAFETY: `Args::rows` has set up the store, which copies the tuple.
        unsafe {
            let result = &*self.0;
            scoped(|| {
                pg_sys::tuplestore_puttuple(result.setResult, form_tuple(result.setDesc, values))
            });
        }
    }
}

/// # Safety
/// `fcinfo` must come from the function manager, and no Rust frame above may own anything.
pub unsafe fn enter(
    fcinfo: FunctionCallInfo,
    declaration: &Declaration,
    body: fn(&mut Args<'_>) -> Result<Output>,
) -> Datum {
    // SAFETY: as the caller promises.
    unsafe {
        guard(|| {
            let signature =
                declaration.signature((*(*fcinfo).flinfo).fn_oid, (*fcinfo).nargs as usize);
            let args = &mut Args {
                fcinfo,
                signature,
                taken: 0,
                returns_rows: false,
                lifetime: PhantomData,
            };
            let (datum, kind) = match body(args)? {
                Output::Void if args.returns_rows => (Datum::null(), signature.result),
                Output::Void => (Datum::null(), pg_sys::VOIDOID),
                Output::Bool(value) => (value.into(), pg_sys::BOOLOID),
                Output::Int8(value) => (value.into(), pg_sys::INT8OID),
                Output::Numeric(numeric) => (numeric.0, pg_sys::NUMERICOID),
                Output::Text(text) => (text.0, pg_sys::TEXTOID),
                Output::Jsonb(jsonb) => (jsonb.0, pg_sys::JSONBOID),
                Output::Trigger(tuple) => (tuple.0.into(), pg_sys::TRIGGEROID),
            };
            if kind != signature.result {
                declaration.look_up(signature.function);
                if kind != declaration.0.get().result {
                    return Err(Error::mismatch());
                }
            }
            Ok(datum)
        })
    }
}
