//! Rows that logical replication brings. The publisher wins, and nothing here refuses a row, since
//! that would stop the application's own rows too.

use std::collections::BTreeSet;

use rate_limit_core::Result;

use crate::catalog::{edit, plain_sql};
use crate::engine::limiter::LIMITERS;
use crate::flush;
use crate::pg::trigger::Trigger;
use crate::pg::{Backend, Row};
use crate::store::{Schema, TableName, generations, rules};

/// During the first copy of the rules, the rule sets that it has brought so far.
static COPIED: Backend<Option<BTreeSet<String>>> = Backend::new(None);

/// Only the first copy and TRUNCATE fire statement triggers.
pub fn follow_statement(table: TableName, trigger: &Trigger<'_>) {
    if table == TableName::Rules && trigger.operation() == "INSERT" {
        COPIED.with(|copied| *copied = (!trigger.is_after()).then(BTreeSet::new));
    }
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
            let rule_set = row.text(rules::RULE_SET).unwrap_or_default();
            let is_first_of_copy = COPIED
                .with(|sets| sets.as_mut().is_some_and(|sets| sets.insert(rule_set.to_string())));
            plain_sql::make_room(row, is_first_of_copy)?;
            if is_first_of_copy {
                generations::forget_own(&Schema::current()?, &rule_set)?;
            }
        }
        ("INSERT", _) => trigger.delete_row_with_same_key(),
        _ => {}
    }
    Ok(())
}
