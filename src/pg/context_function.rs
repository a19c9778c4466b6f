//! A function from a table's row to jsonb, which a trigger names and calls.

use std::ffi::{CStr, c_int};
use std::ptr;

use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Datum, Oid, SysCacheIdentifier};
use rate_limit_core::{Error, ErrorKind, Result};

use super::builtin::call;
use super::error::keeping_sqlstate;
use super::jsonb::JsonbBuf;
use super::row::Row;
use super::session;
use super::text::{from_cstring, to_cstring};
use super::user_table::UserTable;
use super::varlena::Varlena;

/// The function with just these arguments in one schema.
fn lookup(schema: Oid, name: &CStr, arguments: &[Oid]) -> Option<Oid> {
    // SAFETY: these are the cache's three keys, and the first column is the OID.
    let function = unsafe {
        let arguments = pg_sys::buildoidvector(arguments.as_ptr(), arguments.len() as c_int);
        let cache = SysCacheIdentifier::PROCNAMEARGSNSP as c_int;
        let name = name.as_ptr().into();
        pg_sys::GetSysCacheOid(cache, 1, name, arguments.into(), schema.into(), Datum::null())
    };
    (function != Oid::INVALID).then_some(function)
}

/// A trigger function in the schema `rate_limit`.
pub fn own_trigger_function(name: &CStr) -> Option<Oid> {
    // SAFETY: returns no OID for a missing name.
    lookup(unsafe { pg_sys::get_namespace_oid(c"rate_limit".as_ptr(), true) }, name, &[])
}

/// A function's name with its schema, quoted for SQL.
pub fn sql_name(function: Oid) -> Option<String> {
    // SAFETY: the lookups return null for what is missing, and only the schema may be that.
    unsafe {
        let name = pg_sys::get_func_name(function).as_ref()?;
        let schema = pg_sys::get_namespace_name(pg_sys::get_func_namespace(function));
        Some(from_cstring(pg_sys::quote_qualified_identifier(schema, name)))
    }
}

#[derive(Clone, Copy)]
pub struct ContextFunction {
    pub oid: Oid,
    /// The table whose row it takes, which may be one that the trigger's table is a partition of.
    argument: UserTable,
}

impl ContextFunction {
    /// A name with no schema is in the table's: the writer's `search_path` must have no say. As for
    /// a trigger's own function, it is the table's owner who must be allowed to execute it.
    pub fn find(name: &str, table: UserTable) -> Result<Self> {
        let (mut schema, mut bare) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: raises an error for a bad name. Otherwise `bare` is a C string, and `schema` is
        // one or null.
        let (schema, bare) = unsafe {
            let text = pg_sys::cstring_to_text(to_cstring(name));
            let names = pg_sys::textToQualifiedNameList(text);
            pg_sys::DeconstructQualifiedName(names, &mut schema, &mut bare);
            let schema = schema.as_ref().map(|name| pg_sys::get_namespace_oid(name, true));
            (schema, CStr::from_ptr(bare))
        };
        let found = table.with_ancestors().into_iter().find_map(|argument| {
            let schema = schema.unwrap_or(argument.schema());
            Some(Self { oid: lookup(schema, bare, &[argument.row_type()])?, argument })
        });
        let Some(function) = found.filter(Self::returns_jsonb) else {
            let message = format!(
                "context: there is no function {name}({}) that returns jsonb",
                table.sql_name()
            );
            return Err(Error::invalid(message)
                .hint("It takes the table's row. Name its schema, unless that is the table's."));
        };
        if !function.may_be_executed_by(table.owner()) {
            let message = format!("permission denied for function {name}");
            return Err(ErrorKind::NotPermitted
                .error(message)
                .hint("The table's owner needs EXECUTE on it."));
        }
        Ok(function)
    }

    fn returns_jsonb(&self) -> bool {
        // SAFETY: catalog lookups.
        unsafe {
            pg_sys::get_func_rettype(self.oid) == pg_sys::JSONBOID
                && !pg_sys::get_func_retset(self.oid)
                && pg_sys::get_func_prokind(self.oid) as u8 == pg_sys::PROKIND_FUNCTION
        }
    }

    fn may_be_executed_by(&self, role: Oid) -> bool {
        let right = "EXECUTE".into_datum().unwrap_or(Datum::null());
        let arguments = [role.into(), self.oid.into(), right];
        // SAFETY: takes two OIDs and a text.
        unsafe { call(pg_sys::has_function_privilege_id_id, arguments).value() != 0 }
    }
}

/// What a statement keeps from one call of a context function to the next.
pub(super) struct Prepared {
    info: pg_sys::FmgrInfo,
    columns: pg_sys::TupleDesc,
    /// Null, unless a partition's columns are in another order than its parent's.
    conversion: *mut pg_sys::TupleConversionMap,
}

impl Prepared {
    /// # Safety
    /// The result lasts as long as `context`, which `row`'s descriptor must too.
    pub unsafe fn new(
        function: ContextFunction,
        row: Row<'_>,
        context: pg_sys::MemoryContext,
    ) -> *mut Self {
        // SAFETY: all of it is allocated in `context`, and zeroes are valid for each field.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo(context);
            let this = pg_sys::palloc0(size_of::<Self>()).cast::<Self>();
            pg_sys::fmgr_info(function.oid, &raw mut (*this).info);
            (*this).columns = pg_sys::lookup_rowtype_tupdesc_copy(function.argument.row_type(), -1);
            (*this).conversion = pg_sys::convert_tuples_by_name(row.columns, (*this).columns);
            pg_sys::MemoryContextSwitchTo(outer);
            this
        }
    }

    /// Like a trigger function's queries, it sees all that the statement has written.
    ///
    /// # Safety
    /// `row` must be of the table that this was made for, and an `Err` must be raised.
    pub unsafe fn call(&mut self, row: Row<'_>) -> Result<Option<JsonbBuf>> {
        // SAFETY: the function takes one argument, the row type that `columns` describes, and
        // returns jsonb.
        unsafe {
            let tuple = match self.conversion.as_mut() {
                Some(conversion) => pg_sys::execute_attr_map_tuple(row.tuple, conversion),
                None => row.tuple,
            };
            let value = pg_sys::heap_copy_tuple_as_datum(tuple, self.columns);
            let size =
                size_of::<pg_sys::FunctionCallInfoBaseData>() + size_of::<pg_sys::NullableDatum>();
            let call = pg_sys::palloc0(size).cast::<pg_sys::FunctionCallInfoBaseData>();
            ((*call).flinfo, (*call).nargs) = (&raw mut self.info, 1);
            (*call).args.as_mut_ptr().write(pg_sys::NullableDatum { value, isnull: false });
            let address = self.info.fn_addr.expect("fmgr_info has found the function");
            pg_sys::CommandCounterIncrement();
            keeping_sqlstate(|| {
                session::with_snapshot(|| {
                    let result = pg_sys::ffi::pg_guard_ffi_boundary(|| address(call));
                    Ok((!(*call).isnull).then(|| JsonbBuf(Varlena::copy_of(result))))
                })
            })
        }
    }
}
