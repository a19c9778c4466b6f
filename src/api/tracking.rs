//! `rl_track` and `rl_untrack`, and the triggers that they put on a table.

use rate_limit_core::{ErrorKind, Result};

use super::guard::{self, Arguments};
use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::Limiter;
use crate::engine::allocations::changes::Write;
use crate::engine::allocations::{self, tracking, truncation};
use crate::pg::acl;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_track, rl_untrack, rl_follow_row, rl_follow_truncate, rl_follow_drop);

fn rl_track(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_track")?;
    let table = args.regclass("tracked")?;
    let context = args.nullable(|args| args.regproc("context"))?;
    tracking::track(&rule_set.name, table, context).map(Output::Int8)
}

fn rl_untrack(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = args.text("rule_set")?;
    match Limiter::get(&rule_set, acl::current_user(), Right::Manage) {
        // Only an administrator is told that it does not exist.
        Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    arguments::require_writable("rl_untrack")?;
    tracking::untrack(&rule_set, args.regclass("tracked")?).map(|()| Output::Void)
}

fn rl_follow_row(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let arguments = Arguments::of(&trigger, "rate_limit.follow_row")?;
    if trigger.row().is_none() || !trigger.is_after() {
        let message = "rate_limit.follow_row is for the trigger that rl_track makes";
        return Err(ErrorKind::BadTrigger.error(message));
    }
    // Whoever owns the table can give back rows that took nothing, which is a refund.
    let rule_set = Limiter::get(&arguments.rule_set, trigger.table_owner(), Right::Manage)
        .map_err(|error| match error.kind {
            ErrorKind::NotFound => error.hint("Define it again, or call rl_untrack for the table."),
            ErrorKind::NotPermitted => error.hint(
                "The owner of a tracked table needs a grant with manage. An administrator can give \
                 that with rl_grant, or call rl_untrack.",
            ),
            _ => error,
        })?;
    truncation::note_write(trigger.table());
    let read = |row| rule_set.row_alone(row, || trigger.table_name());
    let write = Write {
        old: trigger.old_row().map(read).transpose()?,
        new: trigger.new_row().map(read).transpose()?,
        is_old_own: trigger.is_old_row_own(),
        move_depth: allocations::move_depth(&trigger),
    };
    if let Some(demand) = write.follow(&rule_set)? {
        if !trigger.user_table().is_permanent() {
            let message = format!("tracked table \"{}\" is not logged", trigger.table_name());
            return Err(ErrorKind::Unsupported
                .error(message)
                .hint("Its rows could vanish without being given back. Use SET LOGGED."));
        }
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
        truncation::after(&rule_set)?;
    } else {
        truncation::before(&rule_set, trigger.user_table())?;
    }
    Ok(trigger.proceed(&[]))
}

fn rl_follow_drop(args: &mut Args<'_>) -> Result<Output> {
    arguments::require_writable("rate_limit.follow_drop")?;
    tracking::follow_drop(&args.text("trigger_name")?).map(|()| Output::Void)
}
