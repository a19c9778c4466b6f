//! The arguments that most functions start with.

use std::borrow::Cow;

use rate_limit_core::rule::{limits, read_cost};
use rate_limit_core::{Amount, Error, ErrorKind, Result};

use crate::catalog::Right;
use crate::engine::{Limiter, LimiterRef};
use crate::pg::function::Args;
use crate::pg::{Jsonb, acl, session};

/// Takes `rule_set text`, on which the current user must have `right`.
pub fn rule_set(args: &mut Args<'_>, right: Right) -> Result<LimiterRef> {
    Limiter::get(&args.text("rule_set")?, acl::current_user(), right)
}

/// Takes `context jsonb`.
pub fn context<'a>(args: &mut Args<'a>) -> Result<Jsonb<'a>> {
    object(args.jsonb("context")?)
}

pub fn object(context: Jsonb<'_>) -> Result<Jsonb<'_>> {
    let Some(members) = context.member_count() else {
        return Err(Error::invalid("context: must be a JSON object")
            .hint("If it is a string of JSON, it has been encoded twice."));
    };
    limits::check_context(members)?;
    Ok(context)
}

/// Takes `cost numeric`.
pub fn cost(args: &mut Args<'_>) -> Result<Amount> {
    read_cost(args.numeric("cost")?).map_err(|error| error.within("cost"))
}

/// Takes `id text`, which may be null.
pub fn id<'a>(args: &mut Args<'a>) -> Result<Option<Cow<'a, str>>> {
    match args.nullable(|args| args.text("id"))? {
        Some(id) if id.trim().is_empty() => {
            Err(Error::invalid("id: must not be empty").hint("Pass NULL for no id."))
        }
        id => Ok(id),
    }
}

/// For the functions that write rows within the caller's transaction.
pub fn require_writable(function: &str) -> Result<()> {
    if session::is_read_only() {
        let message = format!("cannot execute {function} in a read-only transaction");
        return Err(ErrorKind::ReadOnly.error(message));
    }
    Ok(())
}
