//! Allocations that follow the tables of a hosted database. hosted/limiter.sql calls these.
//!
//! Whoever calls them can give back rows that took nothing, which is a refund. So they need
//! `manage`, as the owner of a tracked table does.

use rate_limit_core::{Id, Result};
use serde_json::json;

use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::allocations::changes::Write;
use crate::engine::allocations::counting::{self, Occasion};
use crate::engine::allocations::tracking;
use crate::pg::Jsonb;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_relayed_digest, rl_relayed_write, rl_relayed_count);

/// The hosted database keeps this in its triggers. If what goes into it ever changes, users must
/// repeat `rl_track`.
fn rl_relayed_digest(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let mut definitions = Vec::new();
    for member in rule_set.allocations() {
        // Rules that are stored under another name have other counters, which nothing has counted.
        let stored_as = (member.identity.set(), rule_set.identity.series(&member.rule.name).rule);
        definitions.push(json!([stored_as, member.rule.holding_definition()]).to_string());
    }
    if definitions.is_empty() {
        return Ok(Output::Int8(0));
    }
    definitions.sort();
    let Id(digest) = Id::of(definitions.concat().as_bytes());
    Ok(Output::Int8(i128::from_le_bytes(digest) as i64))
}

fn rl_relayed_write(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let write = Write {
        old: optional_object(args, "old_row")?,
        new: optional_object(args, "new_row")?,
        is_old_own: args.bool("is_old_own")?,
        is_move: false,
    };
    let context = optional_object(args, "context")?;
    if context.is_none() && write.may_demand(&rule_set) {
        return Ok(Output::Bool(false));
    }
    if let Some((demand, context)) = write.follow(&rule_set)?.zip(context.as_ref()) {
        let (evaluation, decision) = demand.decide(context)?;
        report::enforce(&evaluation, &decision)?;
    }
    Ok(Output::Bool(true))
}

fn optional_object<'a>(args: &mut Args<'a>, name: &str) -> Result<Option<Jsonb<'a>>> {
    args.nullable(|args| arguments::object(args.jsonb(name)?))
}

/// `columns` has an object of columns for each table's name.
fn rl_relayed_count(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_track")?;
    let (query, columns) = (args.text("query")?, args.jsonb("columns")?);
    let occasion = if args.bool("is_set_up")? { Occasion::SetUp } else { Occasion::Removal };
    // A count would drop what the tables of this database hold.
    tracking::refuse_tracked(&rule_set.name)?;
    counting::count_relayed(&rule_set.name, &query, columns, occasion).map(|()| Output::Void)
}
