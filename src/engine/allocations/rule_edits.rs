//! Counting again when an edit of the rules changes what rows hold.

use std::collections::HashSet;

use rate_limit_core::Result;

use super::counting::{Occasion, count};
use super::tracking;
use crate::catalog::plain_sql;
use crate::engine::limiter::{Limiter, LimiterRef};
use crate::engine::member::Member;
use crate::pg::transaction::Writer;
use crate::pg::trigger::Trigger;
use crate::pg::{Backend, replication};
use crate::store::{Schema, TableName};

/// Each tracked rule set as it is before an edit, if it exists.
pub struct Before(Vec<(String, Option<LimiterRef>)>);

impl Before {
    /// The caller holds the catalog's lock.
    pub fn edit() -> Result<Self> {
        let with_rules = |name: String| (name.clone(), Limiter::find(&name).ok());
        Ok(Self(tracking::rule_sets()?.into_iter().map(with_rules).collect()))
    }

    /// Comes after the edit.
    pub fn count_changed(self) -> Result<()> {
        for (rule_set, before) in self.0 {
            let Ok(after) = Limiter::find(&rule_set) else { continue };
            let was_counted = |new: &Member| {
                before.iter().flat_map(|before| before.allocations()).any(|old| {
                    old.stored_name() == new.stored_name() && old.rule.holds_alike(&new.rule)
                })
            };
            if after.allocations().all(was_counted) {
                continue;
            }
            let tables = tracking::tables(&rule_set)?;
            if !tables.is_empty() {
                count(&rule_set, &tables, Occasion::SetUp, &HashSet::new())?;
            }
        }
        Ok(())
    }
}

/// For the plain SQL statement that is running.
static STATEMENT: Backend<Option<(Writer, Before)>> = Backend::new(None);

/// Comes after each trigger on the extension's own tables. A publisher and a dump bring the
/// counters that go with their rules.
pub fn follow(trigger: &Trigger<'_>) -> Result<()> {
    let is_on_rules = trigger.table() == Schema::current()?.oid(TableName::Rules);
    if !is_on_rules || replication::is_applying() || trigger.operation() == "TRUNCATE" {
        return Ok(());
    }
    let begun = STATEMENT.with(Option::take).filter(|(writer, _)| writer.is_live());
    let still_open = match trigger.row() {
        Some(row) if trigger.operation() == "INSERT" && plain_sql::is_from_dump(row) => None,
        Some(_) => begun,
        None if trigger.is_after() => return begun.map_or(Ok(()), |(_, it)| it.count_changed()),
        None if begun.is_some() => begun,
        None => Some((Writer::current(), Before::edit()?)),
    };
    STATEMENT.with(|statement| *statement = still_open);
    Ok(())
}
