//! Edits of the extension's tables, and what they mean for shared memory.

use rate_limit_core::{ErrorKind, Result};

use super::arrivals;
use crate::catalog::{edit, is_grant_to_nobody, overrides, plain_sql};
use crate::engine::limiter::LIMITERS;
use crate::flush;
use crate::ledger::TRANSACTION;
use crate::pg::function::Output;
use crate::pg::relation::{Access, Range, Sees};
use crate::pg::replication;
use crate::pg::trigger::Trigger;
use crate::pg::{Row, Value, session};
use crate::store::{STATE, Schema, TableName, generations, rules};

/// Has the counters and statistics that no rule owns any more freed, after the commit.
pub fn note_rules_edit() -> Result<()> {
    LIMITERS.clear();
    flush::note_rules_edit()
}

/// Waits for other editors, and keeps them out until the transaction ends.
pub fn lock() -> Result<()> {
    // The table's lock comes first, as it does for plain SQL.
    Schema::current()?.open(TableName::Rules, Access::Write)?;
    edit::begin()?;
    Ok(())
}

/// Comes before a function edits a rule set.
pub fn prepare(rule_set: &str) -> Result<()> {
    lock()?;
    note_rules_edit()?;
    note_old_rules(rule_set)
}

/// Tells the transaction which rules a set has before an edit, so that it knows the new ones.
fn note_old_rules(rule_set: &str) -> Result<()> {
    let (schema, owner) = (Schema::current()?, session::subtransaction());
    let identity = generations::of(&schema, rule_set)?;
    // A tool that applies rows without statement triggers makes no calls.
    if TRANSACTION.with(|open| !open.edited_rules || open.undo_log.has_edit(identity.set(), owner))
    {
        return Ok(());
    }
    let table = schema.open(TableName::Rules, Access::Read)?;
    let range = Range::Equal(Value::Text(rule_set));
    let names = table
        .collect(range, Sees::Newest, |found| Ok(found.row.text(rules::NAME).map(String::from)))?;
    let rules = names.iter().flatten().map(|name| identity.series(name));
    TRANSACTION.with(|open| open.undo_log.note_edit(identity.set(), owner, rules));
    Ok(())
}

/// The trigger on the extension's own tables, which makes plain SQL and replication safe there.
pub fn follow(trigger: &Trigger<'_>) -> Result<Output> {
    use TableName::{Generations, Grants, Journal, LoggedCounters, Rules, UnloggedCounters};
    let schema = Schema::current()?;
    let table = schema.table(trigger.table()).ok_or_else(|| {
        ErrorKind::BadTrigger.error("this trigger is for the tables of rate_limit alone")
    })?;
    let is_applying = replication::is_applying();
    if is_applying && trigger.row().is_none() {
        arrivals::follow_statement(table, trigger);
    }
    match (table, trigger.row()) {
        (Grants, Some(row)) if trigger.operation() == "INSERT" && is_grant_to_nobody(row) => {
            return Ok(trigger.skip());
        }
        (_, Some(row)) if is_applying && !trigger.is_after() => {
            arrivals::follow_row(table, trigger, row)?
        }
        (Rules, Some(row)) => {
            for row in trigger.updated_row().into_iter().chain([row]) {
                note_old_rules(&plain_sql::touch(row)?)?;
            }
            if trigger.operation() != "DELETE" {
                return plain_sql::complete(trigger, row);
            }
            plain_sql::remove(row)?;
        }
        (Rules, None) if trigger.is_after() => {
            plain_sql::finish()?;
            // The statement may have loaded a rule set before its renames were recorded.
            LIMITERS.clear();
        }
        (Rules | Generations, None) => {
            plain_sql::start()?;
            note_rules_edit()?;
            if table == Rules && trigger.operation() == "TRUNCATE" && !is_applying {
                plain_sql::remove_all()?;
            }
        }
        (TableName::Overrides, _) => return overrides::edit::follow(trigger),
        (Grants, None) => plain_sql::start()?,
        (Generations, Some(row)) if trigger.operation() == "INSERT" => {
            generations::make_room(&edit::begin()?, row)?
        }
        (Grants | Generations, Some(_)) => _ = edit::begin()?,
        (UnloggedCounters | LoggedCounters | Journal, None) => {
            flush::note_table_edit(table, trigger.operation() == "TRUNCATE")?;
        }
        _ => {}
    }
    match trigger.row() {
        Some(row) if trigger.operation() != "DELETE" => admit(trigger, table, row),
        _ => Ok(trigger.proceed(&[])),
    }
}

/// Lets a new row in, with what this server has to change in it.
fn admit(trigger: &Trigger<'_>, table: TableName, row: Row<'_>) -> Result<Output> {
    let state = match table {
        TableName::Journal => flush::admit_record(row, replication::is_applying())?,
        TableName::LoggedCounters => flush::admit_row(row, replication::is_applying())?,
        TableName::Generations if replication::is_applying() => {
            return Ok(trigger.proceed(&[(generations::IS_REPLICATED, Value::Bool(true))]));
        }
        _ => None,
    };
    if let Some(state) = state {
        return Ok(trigger.proceed(&[(STATE, Value::Bytes(&state))]));
    }
    Ok(trigger.proceed(&[]))
}
