//! Counting the rows of the tables that feed a rule set.

use std::collections::BTreeSet;

use rate_limit_core::host::{Context, Step};
use rate_limit_core::rule::Mode;
use rate_limit_core::{Error, ErrorKind, Result};

use super::holding::Holding;
use super::totals::{self, Totals};
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::row_context::RL;
use crate::pg::user_table::UserTable;
use crate::pg::{Oid, Postgres, cursor};

/// Why rows are counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    /// `rl_track`, or an edit of the rules. What does not fit the tables is an error.
    SetUp,
    /// `TRUNCATE` or `rl_untrack`, which only give back and so are never refused.
    Removal,
}

/// Replaces the usage of a rule set's allocations with what the rows of `tables` hold. Returns
/// each table with its number of rows. The caller holds the catalog's lock.
pub(super) fn count(
    rule_set: &str,
    tables: &[UserTable],
    occasion: Occasion,
) -> Result<Vec<(Oid, i64)>> {
    let locked: Vec<_> = tables.iter().map(UserTable::lock_with_partitions).collect();
    if occasion == Occasion::SetUp {
        let is_column = |name: &str| tables.iter().any(|table| table.has_column(name));
        check_rules(&*Limiter::find(rule_set)?, is_column)?;
        // A row whose trigger has yet to fire would be counted twice.
        locked.iter().flatten().for_each(|part| part.check_not_in_use(c"count the rows of"));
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
/// and `is_column` knows their columns.
pub fn count_relayed(
    rule_set: &str,
    query: &str,
    is_column: impl Fn(&str) -> bool,
    occasion: Occasion,
) -> Result<()> {
    if occasion == Occasion::SetUp {
        check_rules(&*Limiter::find(rule_set)?, is_column)?;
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

fn check_rules(limiter: &Limiter, is_column: impl Fn(&str) -> bool) -> Result<()> {
    for member in limiter.allocations() {
        // Other sets could feed the same counters, and a count would not know of their tables.
        if member.rule_set != limiter.name {
            let message = format!("tracked rule set \"{}\" includes an allocation", limiter.name);
            return Err(ErrorKind::Unsupported
                .error(message)
                .in_rule(&member.rule.name)
                .hint(format!("Track \"{}\" itself.", member.rule_set)));
        }
        check_reads(member, &is_column).map_err(|error| error.in_rule(&member.rule.name))?;
    }
    Ok(())
}

/// A row must give back what it took, so nothing else may have a say in that. And a `when` that
/// reads what no row has would silently never hold.
fn check_reads(member: &Member, is_column: impl Fn(&str) -> bool) -> Result<()> {
    let refusal = |what: &str| {
        Error::invalid(format!("its key, cost or \"when\" reads \"{what}\", which is not a column"))
            .hint("They read only the row and rl.table. The policy may read the whole context.")
    };
    let (mut columns, mut picks_tables) = (BTreeSet::new(), false);
    for path in member.rule.holding_paths() {
        match &path.0[..] {
            [Step::Name(rl), Step::Name(table)] if rl == RL && table == "table" => {
                picks_tables = true
            }
            [Step::Name(rl), ..] if rl == RL => return Err(refusal(&path.to_string())),
            [Step::Name(column), ..] => _ = columns.insert(column.clone()),
            _ => {}
        }
    }
    match columns.iter().find(|name| !is_column(name)) {
        // Such a rule may be for a table that is not tracked yet.
        Some(column) if !picks_tables => Err(refusal(column)),
        _ => Ok(()),
    }
}
