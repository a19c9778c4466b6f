//! The triggers on the extension's own tables, which make plain SQL on them safe.

use rate_limit_core::rule::Storage;
use rate_limit_core::{ErrorKind, Result};

use crate::catalog::edit;
use crate::ledger;
use crate::pg::function::{Args, Output};
use crate::pg::relation::Access;
use crate::store::{Schema, TableName};

crate::sql_functions!(rl_follow_edit);

fn rl_follow_edit(args: &mut Args<'_>) -> Result<Output> {
    let (trigger, schema) = (args.trigger()?, Schema::current()?);
    let counters = |table, storage| {
        // Commits wait for this transaction before they take a stripe, rather than on a row.
        schema.open(table, Access::WriteAlone)?;
        ledger::note_table_edit(storage, trigger.operation() == "TRUNCATE")
    };
    match (schema.table(trigger.table()), trigger.row()) {
        (Some(TableName::Rules), Some(row)) => {
            trigger.updated_row().map(edit::touch).transpose()?;
            if trigger.operation() != "DELETE" {
                return Ok(trigger.proceed(&edit::complete(row, trigger.updated_row())?));
            }
            edit::begin()?;
            edit::touch(row)?;
        }
        (Some(TableName::Rules), None) if trigger.is_after() => edit::finish()?,
        (Some(TableName::Rules | TableName::Grants | TableName::Generations), None) => {
            edit::start()?;
        }
        (Some(TableName::Grants | TableName::Generations), Some(_)) => _ = edit::begin()?,
        (Some(table @ TableName::UnloggedCounters), _) => counters(table, Storage::Unlogged)?,
        (Some(table @ TableName::LoggedCounters), _) => counters(table, Storage::Logged)?,
        _ => {
            return Err(
                ErrorKind::BadTrigger.error("this trigger is for the tables of rate_limit alone")
            );
        }
    }
    Ok(trigger.proceed(&[]))
}
