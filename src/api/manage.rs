//! Managing rule sets and grants, which is for administrators.

use rate_limit_core::{ErrorKind, Result};

use super::arguments::require_writable;
use crate::catalog::{self, edit, require_administrator};
use crate::engine::Limiter;
use crate::engine::allocations::unconfirmed::Unconfirmed;
use crate::engine::allocations::{rule_edits, tracking};
use crate::engine::editing::{edits, top_ups};
use crate::pg::function::{Args, Output};
use crate::pg::{JsonbBuf, Oid, acl};

crate::sql_functions!(
    rl_define,
    rl_export,
    rl_drop,
    rl_rename,
    rl_grant,
    rl_revoke,
    rl_upgrade_rules
);

fn administer(function: &str, body: impl FnOnce() -> Result<()>) -> Result<Output> {
    require_administrator()?;
    require_writable(function)?;
    body().map(|()| Output::Void)
}

fn rl_define(args: &mut Args<'_>) -> Result<Output> {
    administer("rl_define", || {
        let (rule_set, rules) = (args.text("rule_set")?, args.jsonb("rules")?);
        let discard = args.bool("discard")?;
        edits::prepare(&rule_set)?;
        let (before, old) = (rule_edits::Before::edit()?, Limiter::find(&rule_set));
        edit::define(&rule_set, &rules.to_value()?)?;
        edits::note_rules_edit()?;
        if !discard && let Ok(old) = old {
            top_ups::check_still_in_reach(&old)?;
        }
        before.count_changed()
    })
}

fn rl_export(args: &mut Args<'_>) -> Result<Output> {
    require_administrator()?;
    JsonbBuf::from_value(&catalog::export(&args.text("rule_set")?)?).map(Output::from)
}

fn rl_drop(args: &mut Args<'_>) -> Result<Output> {
    administer("rl_drop", || {
        let rule_set = args.text("rule_set")?;
        tracking::refuse_tracked(&rule_set)?;
        edit::drop(&rule_set)?;
        Unconfirmed::discard(&rule_set)?;
        edits::note_rules_edit()
    })
}

fn rl_rename(args: &mut Args<'_>) -> Result<Output> {
    administer("rl_rename", || {
        let rule_set = args.text("rule_set")?;
        tracking::refuse_tracked(&rule_set)?;
        // Tables may still have the triggers of a deleted rule set of the new name.
        let before = rule_edits::Before::edit()?;
        edit::rename(&rule_set, &args.text("new_name")?)?;
        Unconfirmed::discard(&rule_set)?;
        edits::note_rules_edit()?;
        before.count_changed()
    })
}

/// Only the script that updates version 0.1.0 declares this.
fn rl_upgrade_rules(_: &mut Args<'_>) -> Result<Output> {
    administer("rl_upgrade_rules", catalog::upgrade_rules)
}

fn role(args: &mut Args<'_>) -> Result<Oid> {
    let name = args.text("role")?;
    acl::find_role(&name)
        .ok_or_else(|| ErrorKind::NotFound.error(format!("role \"{name}\" does not exist")))
}

fn rl_grant(args: &mut Args<'_>) -> Result<Output> {
    administer("rl_grant", || {
        edit::set_grant(&args.text("rule_set")?, role(args)?, Some(args.bool("manage")?))
    })
}

fn rl_revoke(args: &mut Args<'_>) -> Result<Output> {
    administer("rl_revoke", || edit::set_grant(&args.text("rule_set")?, role(args)?, None))
}
