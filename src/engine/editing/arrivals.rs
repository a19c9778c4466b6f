//! Rows that logical replication brings. The publisher wins, and nothing here refuses a row, since
//! that would stop the application's own rows too.

use std::collections::BTreeSet;

use rate_limit_core::Result;

use crate::catalog::{edit, plain_sql};
use crate::engine::limiter::LIMITERS;
use crate::flush;
use crate::pg::relation::{Access, Range};
use crate::pg::trigger::Trigger;
use crate::pg::{Backend, Row};
use crate::store::{Schema, TableName};

/// During the first copy of the rules, the rule sets that it has brought so far.
static COPIED: Backend<Option<BTreeSet<String>>> = Backend::new(None);

/// Only the first copy and TRUNCATE fire statement triggers.
pub fn follow_statement(schema: &Schema, table: TableName, trigger: &Trigger<'_>) -> Result<()> {
    match table {
        _ if trigger.operation() != "INSERT" => {}
        TableName::Rules => {
            COPIED.with(|copied| *copied = (!trigger.is_after()).then(BTreeSet::new))
        }
        // A missing row has a meaning too, generation 0, so the first copy replaces the whole
        // table.
        TableName::Generations => {
            edit::begin()?;
            schema.open(table, Access::Write)?.delete(Range::All, |_| true)?;
        }
        _ => {}
    }
    Ok(())
}

/// Makes room for a row, and has what is cached follow it.
pub fn follow_row(table: TableName, trigger: &Trigger<'_>, row: Row<'_>) -> Result<()> {
    use TableName::{Generations, Grants, Journal, LoggedCounters, Rules};
    let operation = trigger.operation();
    match table {
        LoggedCounters | Journal => flush::note_arrival(table, row, operation == "DELETE")?,
        Grants => _ = edit::begin()?,
        Rules | Generations => {
            edit::begin()?;
            LIMITERS.clear();
            flush::note_rules_edit()?;
        }
        _ => {}
    }
    match (operation, table) {
        ("INSERT", Rules) => {
            plain_sql::make_room(row, |rule_set| {
                COPIED
                    .with(|copied| copied.as_mut().is_some_and(|sets| sets.insert(rule_set.into())))
            })?;
        }
        ("INSERT", _) => trigger.delete_row_with_same_key(),
        _ => {}
    }
    Ok(())
}
