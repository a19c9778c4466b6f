//! The tables that feed a rule set.
//!
//! A table is tracked if it has the trigger for that, and nothing else records it. So tracking is
//! dumped, restored, rolled back and dropped with the table.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rate_limit_core::{Error, ErrorKind, Id, Result};

use super::counting::{Occasion, count};
use crate::catalog::{self, Managers, Right};
use crate::engine::editing::edits;
use crate::engine::limiter::Limiter;
use crate::pg::context_function::{self, ContextFunction};
use crate::pg::user_table::{self, UserTable, execute, quote_literal};
use crate::pg::{Oid, acl, error};

/// Each table that has the row trigger, with the rule set that it names. Anyone can put the trigger
/// on a table of their own, so what a role has made that manages nothing is not even read.
fn all() -> Result<Vec<(UserTable, String)>> {
    let Some(function) = context_function::own_trigger_function(c"follow_row") else {
        return Ok(Vec::new());
    };
    let managers = Managers::read()?;
    let is_trusted = |table: &UserTable| !table.is_temporary() && managers.include(table.owner());
    Ok(user_table::triggers_of(function, is_trusted))
}

pub(super) fn rule_sets() -> Result<BTreeSet<String>> {
    Ok(all()?.into_iter().map(|(_, rule_set)| rule_set).collect())
}

/// In the order in which they are locked. The trigger means something only if the table's owner may
/// manage the rule set.
pub(super) fn tables(rule_set: &str) -> Result<Vec<UserTable>> {
    let feeding = all()?.into_iter().filter(|(table, name)| {
        name == rule_set && Limiter::get(rule_set, table.owner(), Right::Manage).is_ok()
    });
    let by_oid: BTreeMap<_, _> = feeding.map(|(table, _)| (table.oid().to_u32(), table)).collect();
    Ok(by_oid.into_values().collect())
}

/// The table if it is tracked, or else the tracked one that it is a partition of.
pub(super) fn tracked_ancestor(rule_set: &str, table: UserTable) -> Result<Option<UserTable>> {
    let tracked = tables(rule_set)?;
    let is_tracked = |table: &UserTable| tracked.iter().any(|it| it.oid() == table.oid());
    Ok(table.with_ancestors().into_iter().find(is_tracked))
}

/// For `rl_drop` and `rl_rename`, after which the triggers would name no rule set.
pub fn refuse_tracked(rule_set: &str) -> Result<()> {
    edits::lock()?;
    let Some(table) = tables(rule_set)?.pop() else { return Ok(()) };
    let message = format!("rule set \"{rule_set}\" tracks table {}", table.sql_name());
    Err(ErrorKind::StillIncluded.error(message).hint("Call rl_untrack first."))
}

/// The name of one of a rule set's triggers. Triggers fire in the order of their names, and
/// the capitals put these before most of the application's.
fn trigger_name(rule_set: &str, event: &str) -> String {
    let Id([a, b, c, d, ..]) = Id::of(rule_set.as_bytes());
    format!("RL_track_{:08x}_{event}", u32::from_be_bytes([a, b, c, d]))
}

/// Partitions do not inherit these, so each gets its own.
const TRUNCATE_TRIGGERS: [(&str, &str); 2] =
    [("before_truncate", "BEFORE TRUNCATE"), ("after_truncate", "AFTER TRUNCATE")];
const ROW_TRIGGER: &str = "row";

fn owned_table(table: Oid) -> Result<UserTable> {
    let table = UserTable::find(table)
        .ok_or_else(|| ErrorKind::NotFound.error("tracked: the table does not exist"))?;
    if !acl::has_privileges_of(acl::current_user(), table.owner()) {
        let message = format!("must be owner of table {}", table.sql_name());
        return Err(ErrorKind::NotPermitted.error(message));
    }
    Ok(table)
}

/// Returns how many rows the table has.
pub fn track(rule_set: &str, table: Oid, context: Option<Oid>) -> Result<i64> {
    let table = owned_table(table)?;
    edits::prepare(rule_set)?;
    if Limiter::find(rule_set)?.allocations().next().is_none() {
        return Err(Error::invalid(format!("rule_set: \"{rule_set}\" has no allocation"))
            .hint("To limit the rate of writes, use rl_guard."));
    }
    if table.is_partition() {
        return Err(Error::invalid(format!("tracked: {} is a partition", table.sql_name()))
            .hint("Track the partitioned table."));
    }
    let mut arguments = quote_literal(rule_set);
    let parts = table.lock_with_partitions();
    // It may have got another name or owner during the wait.
    let table = owned_table(table.oid())?;
    for part in &parts {
        check_trackable(rule_set, part)?;
        for (event, timing) in TRUNCATE_TRIGGERS {
            execute(&format!(
                "CREATE OR REPLACE TRIGGER \"{}\" {timing} ON {} \
                 EXECUTE FUNCTION rate_limit.follow_truncate({arguments})",
                trigger_name(rule_set, event),
                part.sql_name()
            ));
        }
    }
    if let Some(function) = context {
        arguments += &format!(", {}", quote_literal(&context_name(function, table)?));
    }
    execute(&format!(
        "CREATE OR REPLACE TRIGGER \"{}\" AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW \
         EXECUTE FUNCTION rate_limit.follow_row({arguments})",
        trigger_name(rule_set, ROW_TRIGGER),
        table.sql_name()
    ));
    let counts = count(rule_set, &tables(rule_set)?, Occasion::SetUp, &HashSet::new())?;
    Ok(counts.iter().find(|(oid, _)| *oid == table.oid()).map_or(0, |&(_, rows)| rows))
}

fn check_trackable(rule_set: &str, table: &UserTable) -> Result<()> {
    let name = table.sql_name();
    if !(table.is_plain() || table.is_partitioned()) {
        return Err(Error::invalid(format!("tracked: {name} is not a table of this database")));
    }
    if !table.is_permanent() {
        return Err(Error::invalid(format!("tracked: {name} is temporary or unlogged"))
            .hint("Its rows could vanish without being given back."));
    }
    if Limiter::get(rule_set, table.owner(), Right::Manage).is_err() {
        let message = format!("the owner of table {name} may not manage rule set \"{rule_set}\"");
        return Err(ErrorKind::NotPermitted
            .error(message)
            .hint("An administrator can allow this with rl_grant and manage => true."));
    }
    Ok(())
}

/// The name by which the trigger will find this very function.
fn context_name(function: Oid, table: UserTable) -> Result<String> {
    let name = context_function::sql_name(function)
        .ok_or_else(|| ErrorKind::NotFound.error("context: the function does not exist"))?;
    if ContextFunction::find(&name, table)?.oid != function {
        let message = format!("context: that function {name} takes no row of {}", table.sql_name());
        return Err(Error::invalid(message));
    }
    Ok(name)
}

/// Also once the rule set has been deleted, or the table has an owner who may not manage it.
pub fn untrack(rule_set: &str, table: Oid) -> Result<()> {
    let table = owned_table(table)?;
    edits::prepare(rule_set)?;
    if table.is_partition() || !table.has_trigger(&trigger_name(rule_set, ROW_TRIGGER)) {
        let message = format!("rule set \"{rule_set}\" does not track table {}", table.sql_name());
        return Err(ErrorKind::NotFound.error(message));
    }
    let drop_trigger = |event, table: &UserTable| {
        let name = trigger_name(rule_set, event);
        execute(&format!("DROP TRIGGER IF EXISTS \"{name}\" ON {}", table.sql_name()));
    };
    drop_trigger(ROW_TRIGGER, &table);
    for part in table.lock_with_partitions() {
        TRUNCATE_TRIGGERS.iter().for_each(|(event, _)| drop_trigger(event, &part));
    }
    if catalog::all_rule_sets()?.contains(rule_set) {
        count(rule_set, &tables(rule_set)?, Occasion::Removal, &HashSet::new())?;
    }
    Ok(())
}

/// Comes after a table has been dropped with a row trigger of this name. If that was a rule set's
/// last table, no `rl_track` or `rl_untrack` is left to call that would count it again.
pub fn follow_drop(trigger: &str) -> Result<()> {
    for rule_set in catalog::all_rule_sets()? {
        if trigger_name(&rule_set, ROW_TRIGGER) != trigger
            || Limiter::get(&rule_set, acl::current_user(), Right::Manage).is_err()
        {
            continue;
        }
        if tables(&rule_set)?.is_empty() {
            edits::prepare(&rule_set)?;
            count(&rule_set, &tables(&rule_set)?, Occasion::Removal, &HashSet::new())?;
        } else {
            // To count the other tables would keep readers out of all that the command has locked.
            error::warn(&format!(
                "rule set \"{rule_set}\" keeps what the dropped rows held until rl_track is repeated"
            ));
        }
    }
    Ok(())
}
