//! `rl_track` and `rl_untrack`, and the triggers that they put on a table.

use rate_limit_core::{ErrorKind, Result};

use super::guard::{self, Arguments};
use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::Limiter;
use crate::engine::allocations::changes::Write;
use crate::engine::allocations::tracking;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_track, rl_untrack, rl_follow_row, rl_follow_truncate);

fn rl_track(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_track")?;
    let table = args.regclass("tracked")?;
    let context = args.nullable(|args| args.regproc("context"))?;
    tracking::track(&rule_set.name, table, context).map(Output::Int8)
}

fn rl_untrack(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_untrack")?;
    tracking::untrack(&rule_set.name, args.regclass("tracked")?).map(|()| Output::Void)
}

fn rl_follow_row(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let arguments = Arguments::of(&trigger, "rate_limit.follow_row")?;
    if trigger.row().is_none() || !trigger.is_after() {
        let message = "rate_limit.follow_row is for the trigger that rl_track makes";
        return Err(ErrorKind::BadTrigger.error(message));
    }
    // Whoever owns the table can give back rows that took nothing, which is a refund.
    let rule_set = Limiter::get(&arguments.rule_set, trigger.table_owner(), Right::Manage)?;
    let read = |row| rule_set.row_alone(row, || trigger.table_name());
    let write = Write {
        old: trigger.old_row().map(read).transpose()?,
        new: trigger.new_row().map(read).transpose()?,
        is_old_own: trigger.is_old_row_own(),
        is_move: trigger.moves_row(),
    };
    if let Some(demand) = write.follow(&rule_set)? {
        let context = guard::context(&trigger, &rule_set, &arguments)?;
        let (evaluation, decision) = demand.decide(&context)?;
        report::enforce(&evaluation, &decision)?;
    }
    Ok(trigger.proceed(&[]))
}

fn rl_follow_truncate(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let rule_set = Arguments::of(&trigger, "rate_limit.follow_truncate")?.rule_set;
    if trigger.operation() != "TRUNCATE" {
        let message = "rate_limit.follow_truncate is for the triggers that rl_track makes";
        return Err(ErrorKind::BadTrigger.error(message));
    }
    if trigger.is_after() {
        tracking::after_truncate(&rule_set)?;
    } else {
        tracking::before_truncate(&rule_set, trigger.table());
    }
    Ok(trigger.proceed(&[]))
}
