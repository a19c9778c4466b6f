//! Who may do what. Every check is on a role's own privileges, whoever may execute the function.

use std::cell::RefCell;
use std::collections::HashSet;

use rate_limit_core::{Error, ErrorKind, Result};

use crate::pg::relation::{Access, Range, Sees};
use crate::pg::{Oid, Row, Value, acl, role};
use crate::store::{Schema, TableName};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    /// To decide, charge, reserve and settle.
    Use,
    /// To reset, refund and block as well.
    Manage,
}

#[derive(PartialEq)]
pub(super) struct Grant {
    pub role: Oid,
    pub right: Right,
}

/// A rule set's grants, and what they have been found to give each role that asked.
pub(super) struct Grants {
    grants: Vec<Grant>,
    known: RefCell<Vec<(Oid, Option<Right>)>>,
}

impl Grants {
    pub fn read(schema: &Schema, rule_set: &str) -> Result<Vec<Grant>> {
        let table = schema.open(TableName::Grants, Access::Read)?;
        table.collect(Range::Equal(Value::Text(rule_set)), Sees::Newest, |found| {
            let right = if found.row.bool(2) == Some(true) { Right::Manage } else { Right::Use };
            Ok(Grant { role: found.row.role(1).unwrap_or_default(), right })
        })
    }

    /// Deletes a rule set's grants, or that of one role. Returns how many there were.
    pub fn delete(schema: &Schema, rule_set: &str, role: Option<Oid>) -> Result<usize> {
        let table = schema.open(TableName::Grants, Access::Write)?;
        table.delete(Range::Equal(Value::Text(rule_set)), |row| {
            role.is_none() || row.role(1) == role
        })
    }

    pub fn insert(schema: &Schema, rule_set: &str, grant: &Grant) -> Result<()> {
        let values = [
            Value::Text(rule_set),
            Value::Role(grant.role),
            Value::Bool(grant.right == Right::Manage),
        ];
        schema.open(TableName::Grants, Access::Write)?.insert(&values);
        Ok(())
    }

    pub fn new(grants: Vec<Grant>) -> Self {
        Self { grants, known: RefCell::default() }
    }

    pub fn right_of(&self, role: Oid) -> Result<Option<Right>> {
        if let Some(&(_, right)) = self.known.borrow().iter().find(|(known, _)| *known == role) {
            return Ok(right);
        }
        self.work_out(role)
    }

    fn work_out(&self, role: Oid) -> Result<Option<Right>> {
        let granted = self.grants.iter().filter(|grant| acl::has_privileges_of(role, grant.role));
        let right = granted
            .map(|grant| grant.right)
            .max()
            .max(is_administrator(role)?.then_some(Right::Manage));
        self.known.borrow_mut().push((role, right));
        Ok(right)
    }
}

/// The roles that may manage some rule set.
pub struct Managers {
    rules: Oid,
    granted: HashSet<Oid>,
}

impl Managers {
    pub fn read() -> Result<Self> {
        let schema = Schema::current()?;
        let table = schema.open(TableName::Grants, Access::Read)?;
        let granted = table.collect(Range::All, Sees::Newest, |found| {
            let manages = found.row.bool(2) == Some(true);
            Ok(if manages { found.row.role(1) } else { None })
        })?;
        let granted = granted.into_iter().flatten().collect();
        Ok(Self { rules: schema.oid(TableName::Rules), granted })
    }

    pub fn include(&self, role: Oid) -> bool {
        acl::may_write(role, self.rules)
            || self.granted.iter().any(|&granted| acl::has_privileges_of(role, granted))
    }
}

/// Whether a row of `rate_limit.grants` is for a role that this server does not have.
pub fn is_grant_to_nobody(row: Row<'_>) -> bool {
    row.role(1).is_some_and(|oid| !role::exists(oid))
}

pub(super) fn is_administrator(role: Oid) -> Result<bool> {
    Ok(acl::may_write(role, Schema::current()?.oid(TableName::Rules)))
}

pub(super) fn refusal(rule_set: &str, right: Right) -> Error {
    ErrorKind::NotPermitted.error(format!("permission denied for rule set \"{rule_set}\"")).hint(
        match right {
            Right::Use => "An administrator can allow this with rl_grant.",
            Right::Manage => "An administrator can allow this with rl_grant and manage => true.",
        },
    )
}

pub fn require_administrator() -> Result<()> {
    if is_administrator(acl::current_user())? {
        return Ok(());
    }
    Err(ErrorKind::NotPermitted
        .error("permission denied to administer rate limits")
        .hint("Administrators have INSERT, UPDATE and DELETE on rate_limit.rules."))
}

pub fn require_observer() -> Result<()> {
    let role = acl::current_user();
    if acl::is_monitor(role) || is_administrator(role)? {
        return Ok(());
    }
    Err(ErrorKind::NotPermitted
        .error("permission denied to observe rate limits")
        .hint("Administrators and members of pg_monitor may."))
}
