//! Planner support, to spare a call the building of a context that is only taken apart again.

use std::ffi::CStr;

use pgrx::PgList;
use pgrx::pg_sys::{self, Datum, FuncExpr, Node, NodeTag, Oid, SysCacheIdentifier};
use rate_limit_core::Result;

use super::datum::try_call;
use super::function::{Args, Output};
use super::relation::SCHEMA;
use super::scalar;

/// Marks the calls that are made here. The parser gives this form to built-in functions alone, so
/// SQL cannot use a twin to get round the privileges on the function that it stands for.
pub(super) const UNFOLDED: pg_sys::CoercionForm::Type = pg_sys::CoercionForm::COERCE_SQL_SYNTAX;

/// An expression for the planner, or null for no change.
pub struct Simplified(pub(super) *mut FuncExpr);

impl Args<'_> {
    /// The body of a support function. Turns `f(rule_set, jsonb_build_object(pairs), cost)` into
    /// `twin(rule_set, cost, pairs)`, where that leaves the answers and the plan as they are.
    pub fn unfold_context(&mut self, twin: &CStr) -> Result<Output> {
        let request: *mut Node = self.next("request")?.cast_mut_ptr();
        // SAFETY: only the planner can pass an `internal` argument, and it passes a node.
        let call = unsafe {
            let request = pgrx::is_a(request, NodeTag::T_SupportRequestSimplify).then_some(request);
            request.and_then(|request| unfold(&*request.cast(), twin))
        };
        Ok(Output::Expression(Simplified(call.unwrap_or_default())))
    }
}

/// # Safety
/// `request` must come from the planner, which has put in defaults and ordered named arguments.
unsafe fn unfold(request: &pg_sys::SupportRequestSimplify, twin: &CStr) -> Option<*mut FuncExpr> {
    // SAFETY: each node is cast to the type that its tag names. The new call shares the old one's
    // arguments, as a support function's result may.
    unsafe {
        // With no planner to note dependencies, the result could outlast a REVOKE.
        let (root, call) = (request.root.as_mut()?, &*request.fcall);
        // A context that is grouped by has to stay in one piece.
        root.parse.as_ref().filter(|query| query.groupClause.is_null())?;
        let &[rule_set, context, cost] = &nodes(call.args)[..] else { return None };
        let build: &FuncExpr =
            &*pgrx::is_a(context, NodeTag::T_FuncExpr).then_some(context)?.cast();
        let pairs = nodes(build.args);
        let unfolds = build.funcid == pg_sys::F_JSONB_BUILD_OBJECT_ANY.into()
            && !build.funcvariadic
            && pairs.len() + 2 <= pg_sys::FUNC_MAX_ARGS as usize
            && !pg_sys::contain_volatile_functions(context)
            && !pg_sys::contain_volatile_functions(cost)
            && pairs.chunks(2).all(|pair| is_simple(pair));
        let twin = unfolds.then(|| find(twin))??;
        let marks = |function| (pg_sys::func_volatile(function), pg_sys::func_parallel(function));
        // The cost orders a query's conditions, and so says which rows are charged for.
        if plain_cost(call.funcid)? + plain_cost(build.funcid)? != plain_cost(twin)?
            || marks(call.funcid) != marks(twin)
            // Any other function may be run early, through a new call that is not UNFOLDED.
            || pg_sys::func_volatile(twin) as u8 != pg_sys::PROVOLATILE_VOLATILE
        {
            return None;
        }
        pg_sys::record_plan_function_dependency(root, call.funcid);
        let mut args = PgList::new();
        [rule_set, cost].into_iter().chain(pairs).for_each(|node| args.push(node));
        let none = Oid::INVALID;
        Some(pg_sys::makeFuncExpr(twin, call.funcresulttype, args.into_pg(), none, none, UNFOLDED))
    }
}

/// # Safety
/// `list` must be a list of nodes.
unsafe fn nodes(list: *mut pg_sys::List) -> Vec<*mut Node> {
    // SAFETY: as the caller promises.
    unsafe { PgList::from_pg(list) }.iter_ptr().collect()
}

/// Whether this is a literal name and a value whose conversion to JSON can neither fail nor have
/// an effect, so that it may as well be left undone.
///
/// # Safety
/// The nodes must be expressions.
unsafe fn is_simple(pair: &[*mut Node]) -> bool {
    let &[name, value] = pair else { return false };
    // SAFETY: as the caller promises, and the cast follows the tag.
    unsafe {
        let is_literal = |node| pgrx::is_a(node, NodeTag::T_Const);
        is_literal(name)
            && !(*name.cast::<pg_sys::Const>()).constisnull
            && matches!(pg_sys::exprType(name), pg_sys::UNKNOWNOID | pg_sys::TEXTOID)
            && scalar::TYPES.contains(&pg_sys::exprType(value))
            && (pg_sys::exprType(value) != pg_sys::UNKNOWNOID || is_literal(value))
    }
}

/// The function `name(text, numeric, VARIADIC "any")` in the extension's schema.
fn find(name: &CStr) -> Option<Oid> {
    let types = [pg_sys::TEXTOID, pg_sys::NUMERICOID, pg_sys::ANYOID];
    // SAFETY: these are the cache's keys. A missing schema or function gives no OID.
    let oid = unsafe {
        pg_sys::GetSysCacheOid(
            SysCacheIdentifier::PROCNAMEARGSNSP as i32,
            pg_sys::Anum_pg_proc_oid as i16,
            name.as_ptr().into(),
            pg_sys::buildoidvector(types.as_ptr(), types.len() as i32).into(),
            pg_sys::get_namespace_oid(SCHEMA.as_ptr(), true).into(),
            Datum::null(),
        )
    };
    (oid != Oid::INVALID).then_some(oid)
}

/// A function's `COST`, if a call only runs its code: every role may make one, and `ALTER FUNCTION`
/// has added no `STRICT`, `SECURITY DEFINER` or `SET`.
fn plain_cost(function: Oid) -> Option<f32> {
    let cache = SysCacheIdentifier::PROCOID as i32;
    // SAFETY: the tuple is a row of pg_proc until it is released, and the last call has a name,
    // an OID and a text, as `has_function_privilege` takes them.
    unsafe {
        let tuple = pg_sys::SearchSysCache1(cache, function.into());
        if tuple.is_null() {
            return None;
        }
        let column = |number: u32| {
            let mut null = false;
            let datum = pg_sys::SysCacheGetAttr(cache, tuple, number as i16, &mut null);
            if null { Datum::null() } else { datum }
        };
        let options = [
            pg_sys::Anum_pg_proc_proisstrict,
            pg_sys::Anum_pg_proc_prosecdef,
            pg_sys::Anum_pg_proc_proconfig,
        ];
        let unaltered = options.into_iter().map(column).all(Datum::is_null);
        let cost = f32::from_bits(column(pg_sys::Anum_pg_proc_procost).value() as u32);
        pg_sys::ReleaseSysCache(tuple);
        let privilege = pg_sys::cstring_to_text(c"execute".as_ptr());
        let question = [c"public".as_ptr().into(), function.into(), privilege.into()];
        let granted = try_call(pg_sys::has_function_privilege_name_id, question)?.value() != 0;
        (unaltered && granted).then_some(cost)
    }
}
