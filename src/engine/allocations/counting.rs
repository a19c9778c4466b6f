//! Counting the rows of the tables that feed a rule set.

use std::collections::HashSet;

use rate_limit_core::host::Context;
use rate_limit_core::rule::Mode;
use rate_limit_core::{Error, Result};

use super::fit::{self, Layout};
use super::holding::Holding;
use super::totals::{self, Totals};
use crate::engine::limiter::Limiter;
use crate::engine::row_context::RL;
use crate::pg::user_table::UserTable;
use crate::pg::{Jsonb, Oid, Postgres, cursor, error};
use crate::store::Schema;

/// Why rows are counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// `rl_track`, or an edit of the rules. What does not fit the tables is an error.
    SetUp,
    /// `TRUNCATE`, `DROP TABLE` or `rl_untrack`, which only give back whatever the rules are.
    Removal,
}

/// Replaces the usage of a rule set's allocations with what the rows of `tables` hold. Returns
/// each table with its number of rows. The caller holds the catalog's lock. `emptied` are the
/// tables that a running TRUNCATE has open.
pub(super) fn count(
    rule_set: &str,
    tables: &[UserTable],
    occasion: Occasion,
    emptied: &HashSet<Oid>,
) -> Result<Vec<(Oid, i64)>> {
    let locked: Vec<_> = tables.iter().map(UserTable::lock_with_partitions).collect();
    if occasion == Occasion::SetUp {
        let layouts = Vec::from_iter(tables.iter().copied().map(Layout::Own));
        fit::check(&*Limiter::find(rule_set)?, &layouts)?;
    }
    // A row whose trigger has yet to fire would be counted twice.
    for part in locked.iter().flatten().filter(|part| !emptied.contains(&part.oid())) {
        part.check_not_in_use(c"count the rows of");
    }
    if let Some(counts) = leave_to_publisher(rule_set, tables, &locked, emptied)? {
        return Ok(counts);
    }
    let mut counts = Vec::new();
    totals::replace(rule_set, |limiter, totals| {
        for (table, parts) in tables.iter().zip(&locked) {
            let name = table.name();
            let mut rows = 0;
            for part in parts.iter().filter(|part| part.is_plain()) {
                rows += count_part(limiter, totals, part, &name, occasion)
                    .map_err(|error| error.within(format_args!("table \"{name}\"")))?;
            }
            counts.push((table.oid(), rows));
        }
        Ok(())
    })?;
    Ok(counts)
}

/// The same for the tables of another database. `query` returns each of their rows as a context,
/// and `columns` has an object of columns for each table's name.
pub fn count_relayed(
    rule_set: &str,
    query: &str,
    columns: Jsonb<'_>,
    occasion: Occasion,
) -> Result<()> {
    if occasion == Occasion::SetUp {
        let layouts = columns.members().map(|(name, columns)| Layout::Relayed { name, columns });
        fit::check(&*Limiter::find(rule_set)?, &Vec::from_iter(layouts))?;
    }
    totals::replace(rule_set, |_, totals| {
        cursor::each_value(query, |row| {
            let row = row.filter(|row| row.is_object());
            let row = row.ok_or_else(|| Error::invalid("query: must return JSON objects"))?;
            add_row(totals, &row, occasion).map_err(|error| {
                match row.member(RL).and_then(|rl| rl.member("table")) {
                    Some(name) => error.within(format_args!("table {}", name.to_text())),
                    None => error,
                }
            })
        })
    })
}

/// On a subscriber, rows arrive with no trigger firing, and their usage arrives in the publisher's
/// series. A count there would start a series that nothing feeds, and have the publisher's cleaned
/// up. Returns each table with its number of rows, unless the rows are this database's own.
fn leave_to_publisher(
    rule_set: &str,
    tables: &[UserTable],
    parts: &[Vec<UserTable>],
    emptied: &HashSet<Oid>,
) -> Result<Option<Vec<(Oid, i64)>>> {
    if !Schema::current()?.is_subscriber() {
        return Ok(None);
    }
    let mut counts = Vec::new();
    for (table, parts) in tables.iter().zip(parts) {
        let mut rows = 0;
        for part in parts.iter().filter(|part| part.is_plain()) {
            part.each_row(|_| {
                rows += 1;
                Ok(())
            })?;
        }
        counts.push((table.oid(), rows));
    }
    // A table that a migration has just made is subscribed to only by the next refresh.
    if emptied.is_empty() && counts.iter().all(|&(_, rows)| rows == 0) {
        return Ok(Some(counts));
    }
    if !parts.iter().flatten().any(UserTable::is_subscribed) {
        return Ok(None);
    }
    error::warn(&format!(
        "rule set \"{rule_set}\" has its publisher's usage, and is not counted here until the \
         subscription is dropped"
    ));
    Ok(Some(counts))
}

/// `name` is that of the tracked table, which `part` is or is a partition of.
fn count_part(
    limiter: &Limiter,
    totals: &mut Totals<'_>,
    part: &UserTable,
    name: &str,
    occasion: Occasion,
) -> Result<i64> {
    let mut rows = 0;
    part.each_row(|row| {
        rows += 1;
        add_row(totals, &limiter.row_alone(row, || name.to_owned())?, occasion)
    })?;
    Ok(rows)
}

fn add_row(
    totals: &mut Totals<'_>,
    row: &impl Context<Postgres>,
    occasion: Occasion,
) -> Result<()> {
    for (position, member) in totals.allocations.iter().enumerate() {
        match Holding::of(member, row) {
            Ok(Some(Holding { key, amount, .. })) => totals.add(position, key, amount),
            Err(error) if occasion == Occasion::SetUp && member.rule.mode == Mode::Enforce => {
                return Err(error);
            }
            Ok(None) | Err(_) => {}
        }
    }
    Ok(())
}
