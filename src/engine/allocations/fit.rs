//! Checking that a rule set's allocations fit the tables that feed it.
//!
//! A row must give back what it took, so nothing but the row may have a say in that. And a `when`
//! that reads what no row has would silently never hold.

use std::borrow::Cow;
use std::collections::BTreeSet;

use rate_limit_core::host::{Found, Step};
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

    /// The column that `path` starts with, if the table does not have that.
    fn lacks<'p>(&self, path: &'p MemberPath) -> Option<&'p str> {
        first_name(path).filter(|name| *name != RL && !self.has_column(name))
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
    let (mut picked, mut tested) = (Vec::new(), BTreeSet::new());
    for table in tables {
        session::check_for_interrupts();
        let name =
            |path: &MemberPath| (*path == table_name).then(|| Found::Text(table.name().into()));
        let Some(own) = rule.tested_given(&name) else { continue };
        // A column that the table lacks is NULL. That may let its rows count, as `$.removed_at ==
        // null` does, but must not keep them out.
        let known = |path: &MemberPath| table.lacks(path).map(|_| Found::Nothing).or(name(path));
        let in_doubt = rule.tested_given(&known).unwrap_or_else(|| own.clone());
        if let Some(column) = in_doubt.into_iter().find_map(|path| table.lacks(path)) {
            return Err(refusal_for(table, column));
        }
        picked.push(table);
        tested.extend(own);
    }
    // A rule that reads `rl.table` may also be for a table that is not tracked yet. A key or cost that
    // a row lacks is an error anyway, so it is enough to check what it tests of today's tables.
    if paths.contains(&table_name) {
        check_columns(tested, &picked)
    } else {
        check_columns(&paths, &picked)
    }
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

fn refusal_for(table: &Layout<'_>, column: &str) -> Error {
    let name = table.name();
    Error::invalid(format!("its \"when\" needs \"{column}\", which is not a column of \"{name}\""))
        .hint("It reads only the row. To keep the rule to other tables, have it test $.rl.table.")
}

fn refusal(what: &str) -> Error {
    Error::invalid(format!("its key, cost or \"when\" reads \"{what}\", which is not a column"))
        .hint("They read only the row and rl.table. The policy may read the whole context.")
}
