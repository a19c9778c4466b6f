//! Checking that a rule set's allocations fit the tables that feed it.
//!
//! A row must give back what it took, so nothing but the row may have a say in that. And a `when`
//! that reads what no row has would silently never hold.

use std::borrow::Cow;
use std::collections::BTreeSet;

use rate_limit_core::host::Step;
use rate_limit_core::member_path::MemberPath;
use rate_limit_core::{Error, ErrorKind, Result};

use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::row_context::RL;
use crate::pg::user_table::UserTable;
use crate::pg::{Jsonb, session};

/// A table's name and columns.
pub(super) enum Layout<'a> {
    Own(UserTable),
    /// Of another database. `columns` has a member for each.
    Relayed {
        name: Cow<'a, str>,
        columns: Jsonb<'a>,
    },
}

impl Layout<'_> {
    fn name(&self) -> String {
        match self {
            Self::Own(table) => table.name(),
            Self::Relayed { name, .. } => name.to_string(),
        }
    }

    fn has_column(&self, name: &str) -> bool {
        session::check_for_interrupts();
        match self {
            Self::Own(table) => table.has_column(name),
            Self::Relayed { columns, .. } => columns.member(name).is_some(),
        }
    }
}

pub(super) fn check(limiter: &Limiter, tables: &[Layout<'_>]) -> Result<()> {
    for member in limiter.allocations() {
        // Other sets could feed the same counters, and a count would not know of their tables.
        if member.rule_set != limiter.name {
            let message = format!("tracked rule set \"{}\" includes an allocation", limiter.name);
            return Err(ErrorKind::Unsupported
                .error(message)
                .in_rule(&member.rule.name)
                .hint(format!("Track \"{}\" itself.", member.rule_set)));
        }
        check_reads(member, tables).map_err(|error| error.in_rule(&member.rule.name))?;
    }
    Ok(())
}

fn check_reads(Member { rule, .. }: &Member, tables: &[Layout<'_>]) -> Result<()> {
    let table_name = MemberPath(vec![Step::Name(RL.into()), Step::Name("table".into())]);
    let paths = Vec::from_iter(rule.holding_paths());
    for path in &paths {
        if first_name(path) == Some(RL) && *path != table_name {
            return Err(refusal(&path.to_string()));
        }
    }
    if !paths.contains(&table_name) {
        return check_columns(&paths, &Vec::from_iter(tables));
    }
    // Such a rule may also be for a table that is not tracked yet. A key or cost that a row lacks is
    // an error anyway, so it is enough to check what its conditions test of today's tables.
    let (mut picked, mut tested) = (Vec::new(), BTreeSet::new());
    for table in tables {
        session::check_for_interrupts();
        if let Some(paths) = rule.tested_given(&table_name, &table.name()) {
            picked.push(table);
            tested.extend(paths);
        }
    }
    check_columns(tested, &picked)
}

fn check_columns<'a>(
    paths: impl IntoIterator<Item = &'a MemberPath>,
    tables: &[&Layout<'_>],
) -> Result<()> {
    let is_missing = |name: &&str| *name != RL && !tables.iter().any(|it| it.has_column(name));
    match paths.into_iter().filter_map(first_name).find(is_missing) {
        Some(column) => Err(refusal(column)),
        None => Ok(()),
    }
}

fn first_name(path: &MemberPath) -> Option<&str> {
    match path.0.first()? {
        Step::Name(name) => Some(name),
        Step::Index(_) => None,
    }
}

fn refusal(what: &str) -> Error {
    Error::invalid(format!("its key, cost or \"when\" reads \"{what}\", which is not a column"))
        .hint("They read only the row and rl.table. The policy may read the whole context.")
}
