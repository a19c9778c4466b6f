//! Following plain SQL and logical replication on `rate_limit.rules`, from its triggers.

use std::collections::{BTreeMap, BTreeSet};

use rate_limit_core::rule::{self, Definition};
use rate_limit_core::{Error, ErrorKind, Result};

use super::check::{Sizes, check};
use super::edit::{begin, check_rule_name, check_set_name, rename_rules};
use super::rows::{self, DEFAULT_STORAGE, INCLUDE, LineRow};
use crate::pg::function::Output;
use crate::pg::relation::{Access, Range, Sees};
use crate::pg::trigger::Trigger;
use crate::pg::{Backend, Postgres, Row, Value, error, hooks, session};
use crate::store::rules::{NAME, POSITION, RULE_SET};
use crate::store::storages::Storages;
use crate::store::{Schema, TableName, generations};

/// The rule sets whose rows the current statement has changed. What a failed statement leaves
/// here is only checked once more.
static EDITED: Backend<BTreeSet<String>> = Backend::new(BTreeSet::new());

/// The rules that the current statement has renamed: by rule set, their old and new names.
static RENAMED: Backend<BTreeMap<String, Vec<(String, String)>>> = Backend::new(BTreeMap::new());

/// `Checked` once the current statement has saved a row that is not a restored one.
static SIZES: Backend<Sizes> = Backend::new(Sizes::Ignored);

/// Comes before a statement. A rollback repeats only the invalidations of finished commands, and
/// the statement itself may read its half-done edit into the cache.
pub fn start() -> Result<()> {
    begin()?;
    RENAMED.with(BTreeMap::clear);
    SIZES.with(|sizes| *sizes = Sizes::Ignored);
    hooks::next_command();
    Ok(())
}

/// Notes that the statement is changing or deleting this row, and returns its rule set.
pub fn touch(row: Row<'_>) -> Result<String> {
    let name =
        row.text(RULE_SET).ok_or_else(|| ErrorKind::Null.error("rule_set must not be null"))?;
    EDITED.with(|edited| edited.insert(name.to_string()));
    Ok(name.into_owned())
}

/// Comes before a row leaves its rule set.
pub fn remove(row: Row<'_>) -> Result<()> {
    let (schema, rule_set) = (begin()?, row.text(RULE_SET).unwrap_or_default());
    let rule = row.text(NAME).map(String::from).zip(rows::storages(row));
    generations::remove_rules(&schema, &rule_set, rule)
}

/// Comes before the table is truncated.
pub fn remove_all() -> Result<()> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Read)?;
    rules.collect(Range::All, Sees::Newest, |found| remove(found.row))?;
    Ok(())
}

/// Checks a row that is being saved, and fills in what the extension maintains.
pub fn complete(trigger: &Trigger<'_>, row: Row<'_>) -> Result<Output> {
    let (schema, rule_set, old) = (begin()?, touch(row)?, trigger.updated_row());
    let is_restored = old.is_none() && is_restored(row);
    if !is_restored {
        check_set_name(&rule_set)?;
        SIZES.with(|sizes| *sizes = Sizes::Checked);
    }
    let position = match row.int4(POSITION) {
        Some(position) => position,
        None => next_position(&schema, &rule_set)?,
    };
    let compiled = rows::fields(row, &mut 0).and_then(|fields| {
        Ok((Definition::<Postgres>::parse(&fields.clone().into(), position)?, fields))
    });
    let (line, mut fields) = match compiled {
        Err(error) if is_restored && error.kind == ErrorKind::PastLimit => {
            warn_of_limit(&rule_set, &error);
            return Ok(trigger.proceed(&[]));
        }
        compiled => compiled?,
    };
    let mut pitfalls = line.repair(&mut fields);
    if !pitfalls.is_empty() && !is_restored {
        return Err(pitfalls.swap_remove(0));
    }
    warn_of_repairs(&rule_set, pitfalls);

    // The row as it was, if it stays a rule of its set.
    let is_same_rule = |old: &Row<'_>| {
        old.text(RULE_SET) == row.text(RULE_SET)
            && old.text(NAME).is_some()
            && row.text(NAME).is_some()
    };
    let before = old.filter(is_same_rule);
    if let (Some(old), None) = (old, before) {
        remove(old)?;
    }
    let mut storages = None;
    if let Definition::Rule(rule) = &line {
        if !is_restored {
            check_rule_name(&rule.name)?;
        }
        let earlier = match before {
            Some(before) => {
                note_rename(&rule_set, &before.text(NAME).unwrap_or_default(), &rule.name);
                rows::storages(before)
            }
            None if is_restored => rows::storages(row),
            None => {
                generations::of(&schema, &rule_set)?.removed(&rule.name).or(rows::storages(row))
            }
        };
        storages = Some(Storages::of(rule, earlier));
    }
    LineRow::new(position, fields, storages).with_values(&rule_set, |values| {
        trigger.proceed(&values.iter().copied().enumerate().collect::<Vec<_>>())
    })
}

fn next_position(schema: &Schema, rule_set: &str) -> Result<i32> {
    let rules = schema.open(TableName::Rules, Access::Read)?;
    let range = Range::Equal(Value::Text(rule_set));
    let positions = rules.collect(range, Sees::Newest, |found| Ok(found.row.int4(POSITION)))?;
    rule::check_count(positions.len())?;
    Ok(positions.into_iter().flatten().max().unwrap_or(0).saturating_add(1))
}

fn note_rename(rule_set: &str, old: &str, new: &str) {
    if old != new {
        let rename = (old.to_owned(), new.to_owned());
        RENAMED.with(|renamed| renamed.entry(rule_set.to_owned()).or_default().push(rename));
    }
}

/// Whether an inserted row was saved before, perhaps by a version that refused less. A dump turns
/// `check_function_bodies` off, which is how Postgres is told not to be choosy about old definitions.
fn is_restored(row: Row<'_>) -> bool {
    let is = |setting, value| session::setting(setting).as_deref() == Some(value);
    row.int4(POSITION).is_some()
        && (row.text(DEFAULT_STORAGE).is_some()
            || is(c"check_function_bodies", "off")
            || is(c"session_replication_role", "replica"))
}

/// Whether an inserted row is of a dump, which also has the rule's counters. A migration may turn
/// `check_function_bodies` off too, but does not fill in the columns that the extension maintains.
pub fn is_from_dump(row: Row<'_>) -> bool {
    row.text(DEFAULT_STORAGE).is_some()
        && session::setting(c"check_function_bodies").as_deref() == Some("off")
}

pub(super) fn warn_of_repairs(rule_set: &str, pitfalls: Vec<Error>) {
    for pitfall in pitfalls {
        let repair = "the rule has been rewritten to say what it did";
        error::warn(&format!("rule set \"{rule_set}\": {pitfall}; {repair}"));
    }
}

pub(super) fn warn_of_limit(rule_set: &str, excess: &Error) {
    error::warn(&format!(
        "rule set \"{rule_set}\": {excess}; its calls fail until it is corrected"
    ));
}

/// Checks what the statement has done.
pub fn finish() -> Result<()> {
    let schema = begin()?;
    for (rule_set, renames) in RENAMED.with(std::mem::take) {
        rename_rules(&schema, &rule_set, &renames)?;
    }
    check(&schema, EDITED.with(std::mem::take), SIZES.with(|sizes| *sizes))
}

/// Deletes the lines that one from a publisher replaces: all of its rule set's if `is_whole`,
/// and otherwise the one of the same name.
pub fn make_room(row: Row<'_>, is_whole: bool) -> Result<()> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Write)?;
    let rule_set = row.text(RULE_SET).unwrap_or_default();
    rules.delete(Range::Equal(Value::Text(&rule_set)), |own| {
        is_whole || [NAME, INCLUDE].into_iter().all(|column| own.text(column) == row.text(column))
    })?;
    Ok(())
}
