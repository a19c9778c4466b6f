//! The functions that edit rules and grants.
//!
//! They write rows directly, so no role's trigger ever runs with borrowed rights.

use std::collections::BTreeSet;

use rate_limit_core::rule::{self, Definition, limits};
use rate_limit_core::{Error, Result};
use serde_json::Value as Json;

use super::access::{Grant, Grants, Right};
use super::check::{Sizes, check, includers};
use super::overrides::moves;
use super::rows::{self, LineRow, no_such_rule_set};
use crate::pg::lock::Lock;
use crate::pg::relation::{Access, Relation};
use crate::pg::{Oid, Postgres, hooks};
use crate::store::storages::Storages;
use crate::store::{Schema, Series, TableName, generations};

/// Waits for other editors, and has every backend forget its rule sets when this commits.
pub fn begin() -> Result<Schema> {
    let schema = Schema::current()?;
    Lock::Catalog.acquire();
    hooks::invalidate(schema.oid(TableName::Rules));
    Ok(schema)
}

pub(super) fn edit(body: impl FnOnce(&Schema, &Relation) -> Result<()>) -> Result<()> {
    // The table's lock comes first, as it does for plain SQL.
    let rules = Schema::current()?.open(TableName::Rules, Access::Write)?;
    body(&begin()?, &rules)?;
    hooks::next_command();
    Ok(())
}

pub(super) fn check_set_name(rule_set: &str) -> Result<()> {
    if rule_set.trim().is_empty() {
        return Err(Error::invalid("rule_set: a rule set's name cannot be empty"));
    }
    limits::check_name(rule_set).map_err(|error| error.within("rule_set"))
}

pub(super) fn check_rule_name(rule: &str) -> Result<()> {
    limits::check_name(rule).map_err(|error| error.within("name"))?;
    // A rule with such a name would share its counters with a rule that has been cleared.
    if Series::parse(rule).cleared_at.is_some() {
        let error =
            Error::invalid("name: an ending of \"#cleared:\" and a time is kept for rl_clear");
        return Err(error.in_rule(rule));
    }
    Ok(())
}

pub fn define(rule_set: &str, document: &Json) -> Result<()> {
    check_set_name(rule_set)?;
    let lines = rule::lines::<Postgres>(document)?;
    edit(|schema, rules| {
        let (old, identity) = (rows::take(rules, rule_set)?, generations::of(schema, rule_set)?);
        let find_old = |name: &str| old.iter().find(|old| old.text("name") == Some(name));
        let (mut renames, mut claimed, mut kept) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for ((line, fields), position) in lines.into_iter().zip(1..) {
            let mut row = LineRow::new(position, fields, None);
            if let Definition::Rule(rule) = &line {
                check_rule_name(&rule.name)?;
                let renamed_from = row.text("renamed_from");
                if renamed_from.is_some_and(|name| !claimed.insert(name.to_owned())) {
                    return Err(
                        line.locate(Error::invalid("renamed_from: another rule has it too"))
                    );
                }
                // Once the new name is there the rename is done, so a migration can be repeated.
                let before = find_old(&rule.name).or_else(|| find_old(renamed_from?));
                if let Some(old_name) = before.and_then(|before| before.text("name")) {
                    kept.insert(old_name);
                    if old_name != rule.name {
                        renames.push((old_name.to_owned(), rule.name.clone()));
                    }
                }
                let before = before.map_or(identity.removed(&rule.name), |before| before.storages);
                row.storages = Some(Storages::of(rule, before));
            }
            row.insert(rules, rule_set)?;
        }
        let removed = old.iter().filter_map(|old| {
            let name = old.text("name").filter(|name| !kept.contains(name))?;
            Some((name.to_owned(), old.storages?))
        });
        generations::remove_rules(schema, rule_set, removed)?;
        rename_rules(schema, rule_set, &renames)?;
        check(schema, [rule_set.to_owned()].into(), Sizes::Checked)
    })
}

/// Has counters and overrides follow rules from their old names to their new ones.
pub(super) fn rename_rules(
    schema: &Schema,
    rule_set: &str,
    renames: &[(String, String)],
) -> Result<()> {
    generations::rename_rules(schema, rule_set, renames)?;
    moves::rename_rules(schema, rule_set, renames)
}

/// Renames a rule set, with its counters, its grants and the includes of it.
pub fn rename(old: &str, new: &str) -> Result<()> {
    check_set_name(new)?;
    edit(|schema, rules| {
        if rows::read(rules, old)?.is_empty() {
            return Err(no_such_rule_set(old));
        }
        if !rows::read(rules, new)?.is_empty() {
            return Err(Error::invalid(format!("new_name: rule set \"{new}\" already exists")));
        }
        for line in rows::take(rules, old)? {
            line.insert(rules, new)?;
        }
        for includer in BTreeSet::from_iter(includers(schema, old)?) {
            rows::update(rules, &includer, |line| {
                let includes_it = line.text("include") == Some(old);
                if includes_it {
                    line.fields.insert("include".to_owned(), new.into());
                }
                includes_it
            })?;
        }
        // A set whose rows were deleted has left its grants, which were never meant for this one.
        Grants::delete(schema, new, None)?;
        for grant in Grants::read(schema, old)? {
            Grants::insert(schema, new, &grant)?;
        }
        Grants::delete(schema, old, None)?;
        moves::rename_rule_set(schema, old, new)?;
        generations::rename_rule_set(schema, old, new)
    })
}

pub fn drop(rule_set: &str) -> Result<()> {
    edit(|schema, rules| {
        let had_overrides = moves::drop_rule_set(schema, rule_set)?;
        let had_lines = !rows::take(rules, rule_set)?.is_empty();
        let had_grants = Grants::delete(schema, rule_set, None)? > 0;
        if !(had_lines || had_grants || had_overrides) {
            return Err(no_such_rule_set(rule_set));
        }
        check(schema, [rule_set.to_owned()].into(), Sizes::Ignored)?;
        generations::advance(schema, rule_set)
    })
}

/// Makes a role's grant this, or takes it away.
pub fn set_grant(rule_set: &str, role: Oid, manage: Option<bool>) -> Result<()> {
    edit(|schema, rules| {
        let had_grant = Grants::delete(schema, rule_set, Some(role))? > 0;
        // A grant outlives its set's rows, and can then still be revoked.
        let revokes = had_grant && manage.is_none();
        if !revokes && rows::read(rules, rule_set)?.is_empty() {
            return Err(no_such_rule_set(rule_set));
        }
        let Some(manage) = manage else { return Ok(()) };
        let right = if manage { Right::Manage } else { Right::Use };
        Grants::insert(schema, rule_set, &Grant { role, right })
    })
}
