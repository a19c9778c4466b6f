//! The calling convention of SQL functions: arguments, results and errors.
//!
//! Entry points are made here rather than by `#[pg_extern]`, because pgrx can raise only the
//! SQLSTATEs that it knows, and neither `PT429` nor `PGRST` is among them.

use std::borrow::Cow;
use std::ffi::{c_char, c_int};
use std::marker::PhantomData;
use std::ptr;

use pgrx::pg_sys::panic::pgrx_extern_c_guard;
use pgrx::pg_sys::{self, Datum, FunctionCallInfo};
use rate_limit_core::host::Found;
use rate_limit_core::time::Interval;
use rate_limit_core::{Error, ErrorKind, Result};

use super::datum::{Value, form_tuple};
use super::jsonb::{Jsonb, JsonbBuf};
use super::memory::{payload, scoped};
use super::text::{from_server, to_cstring};
use super::{host, numeric, planner, trigger};

/// Exports functions of type `fn(&mut Args) -> Result<Output>` under their own names, for
/// `LANGUAGE c` declarations in `sql/`. Each must read the arguments that it is declared with.
#[macro_export]
macro_rules! sql_functions {
    ($($name:ident),+ $(,)?) => {$(
        #[allow(unsafe_code)]
        const _: () = {
            use pgrx::pg_sys::{Datum, FunctionCallInfo, Pg_finfo_record};

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C-unwind" fn entry(fcinfo: FunctionCallInfo) -> Datum {
                // SAFETY: only the function manager calls this, and this frame owns nothing.
                unsafe { $crate::pg::function::enter(fcinfo, $name) }
            }

            #[unsafe(export_name = concat!("pg_finfo_", stringify!($name)))]
            extern "C" fn version() -> &'static Pg_finfo_record {
                &Pg_finfo_record { api_version: 1 }
            }
        };
    )+};
}

pub enum Output {
    Void,
    Bool(bool),
    Jsonb(JsonbBuf),
    /// What a trigger returns.
    Tuple(trigger::Returned),
    /// What a planner support function returns.
    Expression(planner::Simplified),
}

/// A call's arguments, which are taken in order. A name is only for the error about a NULL.
pub struct Args<'a> {
    pub(super) fcinfo: FunctionCallInfo,
    pub(super) taken: usize,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> Args<'a> {
    pub(super) fn all(&self) -> &'a [pg_sys::NullableDatum] {
        // SAFETY: the function manager passes `nargs` arguments, which last for the call.
        unsafe { (*self.fcinfo).args.as_slice((*self.fcinfo).nargs as usize) }
    }

    fn peek(&self) -> Option<Datum> {
        self.all().get(self.taken).filter(|arg| !arg.isnull).map(|arg| arg.value)
    }

    #[inline(always)]
    pub(super) fn next(&mut self, name: &str) -> Result<Datum> {
        let datum = self.peek();
        self.taken += 1;
        datum.ok_or_else(|| ErrorKind::Null.error(format!("{name} must not be null")))
    }

    /// Takes an argument that may be NULL.
    pub fn nullable<T>(&mut self, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self.peek().is_some() {
            return take(self).map(Some);
        }
        self.taken += 1;
        Ok(None)
    }

    pub fn bool(&mut self, name: &str) -> Result<bool> {
        Ok(self.next(name)?.value() != 0)
    }

    #[inline(always)]
    pub fn text(&mut self, name: &str) -> Result<Cow<'a, str>> {
        // SAFETY: declared as text; arguments last for the call.
        self.next(name).map(|datum| from_server(unsafe { payload(datum) }))
    }

    pub fn jsonb(&mut self, name: &str) -> Result<Jsonb<'a>> {
        // SAFETY: declared as jsonb; arguments last for the call.
        self.next(name).map(|datum| unsafe { Jsonb::from_datum(datum) })
    }

    #[inline(always)]
    pub fn numeric(&mut self, name: &str) -> Result<Found<'static>> {
        // SAFETY: declared as numeric.
        self.next(name).map(|datum| unsafe { numeric::read(datum) })
    }

    pub fn interval(&mut self, name: &str) -> Result<Interval> {
        // SAFETY: declared as an interval.
        self.next(name).map(|datum| unsafe { host::interval(datum) })
    }

    /// Starts the result of a set-returning function, which then returns [`Output::Void`].
    pub fn rows(&mut self) -> Rows<'a> {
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
#[inline(always)]
pub unsafe fn enter(fcinfo: FunctionCallInfo, body: fn(&mut Args<'_>) -> Result<Output>) -> Datum {
    let args = &mut Args { fcinfo, taken: 0, lifetime: PhantomData };
    // SAFETY: as the caller promises.
    unsafe {
        guard(|| {
            Ok(match body(args)? {
                Output::Void => Datum::null(),
                Output::Bool(value) => value.into(),
                Output::Jsonb(jsonb) => jsonb.get().palloc(),
                Output::Tuple(tuple) => tuple.0.into(),
                Output::Expression(expression) => expression.0.into(),
            })
        })
    }
}

/// Runs Rust code for Postgres, and raises its error with that error's own SQLSTATE.
///
/// # Safety
/// No Rust frame above may own anything, since an error jumps over them.
#[inline(always)]
pub(super) unsafe fn guard<T: Copy>(body: impl FnOnce() -> Result<T>) -> T {
    // SAFETY: a `Report` owns nothing, and `body` has returned by the time that it is raised.
    unsafe {
        pgrx_extern_c_guard(|| body().map_err(Report::new)).unwrap_or_else(|report| report.raise())
    }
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
        Self {
            code: characters.fold(0, |code, character| code << 6 | c_int::from(character - b'0')),
            message: to_cstring(&error.message),
            detail: error.detail.as_deref().map(to_cstring),
            hint: error.hint.map(to_cstring),
        }
    }

    /// # Safety
    /// No Rust frame above may own anything.
    unsafe fn raise(self) -> ! {
        unsafe extern "C-unwind" {
            fn errstart(level: c_int, domain: *const c_char) -> bool;
            fn errcode(code: c_int) -> c_int;
            fn errmsg_internal(format: *const c_char, ...) -> c_int;
            fn errdetail_internal(format: *const c_char, ...) -> c_int;
            fn errhint(format: *const c_char, ...) -> c_int;
            fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
        }
        let as_is = c"%s".as_ptr();
        // SAFETY: this is what `ereport(ERROR, ...)` expands to.
        unsafe {
            errstart(pg_sys::PGERROR as c_int, ptr::null());
            errcode(self.code);
            errmsg_internal(as_is, self.message);
            self.detail.map(|detail| errdetail_internal(as_is, detail));
            self.hint.map(|hint| errhint(as_is, hint));
            errfinish(c"function.rs".as_ptr(), line!() as c_int, c"rate_limit".as_ptr());
        }
        unreachable!("an error does not return")
    }
}
