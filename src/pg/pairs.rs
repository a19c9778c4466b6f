//! `VARIADIC "any"` arguments that are names and values in turn, as `jsonb_build_object` takes them.

use std::mem::offset_of;
use std::ptr;

use pgrx::pg_sys::{self, FunctionCallInfoBaseData, NodeTag, NullableDatum, Oid};
use rate_limit_core::host::Found;
use rate_limit_core::{ErrorKind, Result};

use super::function::Args;
use super::jsonb::JsonbBuf;
use super::memory::Varlena;
use super::planner::UNFOLDED;
use super::text::to_server;
use super::{scalar, unguarded};

pub struct Pairs<'a> {
    values: &'a [NullableDatum],
    /// The expression of each value, which has its type.
    expressions: &'a [pg_sys::ListCell],
    call: &'a pg_sys::FuncExpr,
}

impl<'a> Args<'a> {
    /// Takes all the remaining arguments of a call that [`Self::unfold_context`] has made.
    #[inline(always)]
    pub fn pairs(&mut self) -> Result<Pairs<'a>> {
        // SAFETY: the function's expression is null or a node, and outlives the call. A call that
        // is marked has an expression for each argument.
        unsafe {
            let node = (*self.fcinfo).flinfo.as_ref().map_or(ptr::null_mut(), |info| info.fn_expr);
            let call: *const pg_sys::FuncExpr = node.cast();
            if !pgrx::is_a(node, NodeTag::T_FuncExpr) || (*call).funcformat != UNFOLDED {
                return Err(ErrorKind::Unsupported
                    .error("only the planner may call this function")
                    .hint("Call rl_allow instead."));
            }
            let (all, first) = (self.all(), self.taken);
            let expressions = std::slice::from_raw_parts((*(*call).args).elements, all.len());
            Ok(Pairs { values: &all[first..], expressions: &expressions[first..], call: &*call })
        }
    }
}

impl<'a> Pairs<'a> {
    /// An argument and its type, unless it is NULL.
    #[inline(always)]
    fn get(&self, index: usize) -> Option<(pg_sys::Datum, Oid)> {
        let value = self.values[index];
        // SAFETY: these are a call's arguments, so they are expressions.
        let kind = unsafe { unguarded::exprType(self.expressions[index].ptr_value.cast()) };
        (!value.isnull).then_some((value.value, kind))
    }

    /// The value under a name, unless it takes [`Self::to_jsonb`] to tell. Of several, the last counts.
    #[inline(always)]
    pub fn scalar(&self, name: &str) -> Option<Found<'a>> {
        let name = to_server(name);
        for pair in (0..self.values.len() / 2).rev() {
            let (datum, kind) = self.get(2 * pair)?;
            // SAFETY: an argument has its expression's type, and lasts for the call.
            unsafe {
                if scalar::text(datum, kind)? == &*name {
                    let value = self.get(2 * pair + 1);
                    return value
                        .map_or(Some(Found::Null), |(datum, kind)| scalar::read(datum, kind));
                }
            }
        }
        Some(Found::Nothing)
    }

    /// Calls `jsonb_build_object`.
    #[inline(never)]
    pub fn to_jsonb(&self) -> JsonbBuf {
        let size = offset_of!(FunctionCallInfoBaseData, args) + size_of_val(self.values);
        // SAFETY: the function learns its arguments' types from the expression, which is ours
        // without what comes before the pairs. That has no VARIADIC, so it returns no NULL.
        unsafe {
            let before = (*self.call.args).length - self.values.len() as i32;
            let args = pg_sys::list_copy_tail(self.call.args, before);
            let mut call = pg_sys::FuncExpr { args, ..*self.call };
            let mut info =
                pg_sys::FmgrInfo { fn_expr: (&raw mut call).cast(), ..Default::default() };
            let fcinfo: pg_sys::FunctionCallInfo = pg_sys::palloc0(size).cast();
            ((*fcinfo).flinfo, (*fcinfo).nargs) = (&raw mut info, self.values.len() as i16);
            (*fcinfo).args.as_mut_slice(self.values.len()).copy_from_slice(self.values);
            JsonbBuf(Varlena::copy_of(pg_sys::jsonb_build_object(fcinfo)))
        }
    }
}
