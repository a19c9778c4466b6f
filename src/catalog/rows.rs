//! The rows of `rate_limit.rules`.

use std::collections::BTreeSet;

use rate_limit_core::rule::{Line, Outline};
use rate_limit_core::{ErrorKind, Result};
use serde_json::{Map, Number, Value as Json};

use crate::pg::relation::{Access, Range, Relation, Sees};
use crate::pg::{JsonbBuf, Postgres, Row, Value};
use crate::store::rules::{self, NAME, POSITION, RULE_SET, consistently};
use crate::store::storages::{StorageColumns, Storages};
use crate::store::{Schema, TableName};

const STORAGE: usize = 8;
pub(super) const INCLUDE: usize = 11;
pub(super) const DEFAULT_STORAGE: usize = 12;
const FIRST_STORAGE: usize = 14;
const WIDTH: usize = 15;

/// The fields of a line that its row has, each with its column.
const FIELDS: [(&str, usize); 11] = [
    ("name", NAME),
    ("key", 3),
    ("policy", 4),
    ("cost", 5),
    ("when", 6),
    ("counts", 7),
    ("storage", STORAGE),
    ("block_for", 9),
    ("mode", 10),
    ("include", INCLUDE),
    ("description", 13),
];

#[derive(Clone, PartialEq)]
pub(super) struct LineRow {
    pub position: i32,
    pub fields: Map<String, Json>,
    /// `None` for an include, and for a rule that has yet to be stored.
    pub storages: Option<Storages>,
}

fn is_jsonb(field: &str) -> bool {
    matches!(field, "policy" | "cost")
}

/// A row as a line of a rule document.
pub(super) fn fields(row: Row<'_>) -> Result<Map<String, Json>> {
    let mut fields = Map::new();
    for (field, column) in FIELDS {
        let value = match field {
            _ if is_jsonb(field) => row.jsonb(column).map(|jsonb| jsonb.to_value()).transpose()?,
            "block_for" => {
                row.text(column).map(|text| text.parse::<Number>().map_or(text.into(), Json::from))
            }
            _ => row.text(column).map(Json::from),
        };
        fields.extend(value.map(|value| (field.to_owned(), value)));
    }
    Ok(fields)
}

pub(super) fn storages(row: Row<'_>) -> Option<Storages> {
    let [named, default, first] = [STORAGE, DEFAULT_STORAGE, FIRST_STORAGE].map(|it| row.text(it));
    let columns =
        StorageColumns { default_storage: default.as_deref(), first_storage: first.as_deref() };
    Storages::from_columns(named.as_deref(), columns)
}

impl LineRow {
    pub fn read(row: Row<'_>) -> Result<Self> {
        let position = row.int4(POSITION).unwrap_or(0);
        Ok(Self { position, fields: fields(row)?, storages: storages(row) })
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str()
    }

    pub fn compile(&self) -> Result<Line<Postgres>> {
        Line::parse(&self.fields.clone().into(), self.position)
    }

    /// Runs `body` on the values of all its columns.
    pub fn with_values<T>(
        &self,
        rule_set: &str,
        body: impl FnOnce(&[Value<'_>]) -> T,
    ) -> Result<T> {
        let mut owned = Vec::new();
        for (field, column) in FIELDS {
            let Some(value) = self.fields.get(field) else { continue };
            let jsonb = is_jsonb(field).then(|| JsonbBuf::from_value(value)).transpose()?;
            owned.push((
                column,
                jsonb,
                value.as_str().map_or_else(|| value.to_string(), str::to_owned),
            ));
        }
        let mut values = [Value::Null; WIDTH];
        values[RULE_SET] = Value::Text(rule_set);
        values[POSITION] = Value::Int4(self.position);
        if let Some(columns) = self.storages.map(Storages::columns) {
            values[DEFAULT_STORAGE] = Value::maybe(columns.default_storage, Value::Text);
            values[FIRST_STORAGE] = Value::maybe(columns.first_storage, Value::Text);
        }
        for (column, jsonb, text) in &owned {
            values[*column] = jsonb.as_ref().map_or(Value::Text(text), |it| Value::Jsonb(it.get()));
        }
        Ok(body(&values))
    }

    pub fn insert(&self, rules: &Relation, rule_set: &str) -> Result<()> {
        self.with_values(rule_set, |values| rules.insert(values))
    }

    pub fn outline(&self) -> Outline {
        match self.text("include") {
            Some(rule_set) => Outline::Include(rule_set.to_owned()),
            None => Outline::Rule(self.text("name").unwrap_or_default().to_owned()),
        }
    }
}

/// A rule set's own lines, in order.
pub(super) fn read(rules: &Relation, rule_set: &str) -> Result<Vec<LineRow>> {
    let range = Range::Equal(Value::Text(rule_set));
    let mut lines = rules.collect(range, Sees::Newest, |found| LineRow::read(found.row))?;
    lines.sort_by(|a, b| {
        (a.position, a.text("name"), a.text("include")).cmp(&(
            b.position,
            b.text("name"),
            b.text("include"),
        ))
    });
    Ok(lines)
}

/// Deletes a rule set's lines, and returns them.
pub(super) fn take(rules: &Relation, rule_set: &str) -> Result<Vec<LineRow>> {
    let lines = read(rules, rule_set)?;
    rules.delete(Range::Equal(Value::Text(rule_set)), |_| true)?;
    Ok(lines)
}

/// Saves each line of a rule set that `edit` says it has changed.
pub(super) fn update(
    rules: &Relation,
    rule_set: &str,
    mut edit: impl FnMut(&mut LineRow) -> bool,
) -> Result<()> {
    let range = Range::Equal(Value::Text(rule_set));
    let lines =
        rules.collect(range, Sees::Newest, |found| Ok((LineRow::read(found.row)?, found.place)))?;
    for (mut line, place) in lines {
        if edit(&mut line) {
            line.with_values(rule_set, |values| place.replace(values))?;
        }
    }
    Ok(())
}

/// A rule set's own lines, as includes are followed.
pub(super) fn outlined(rules: &Relation, rule_set: &str) -> Result<Vec<(Outline, LineRow)>> {
    Ok(read(rules, rule_set)?.into_iter().map(|line| (line.outline(), line)).collect())
}

pub(super) fn no_such_rule_set(name: &str) -> rate_limit_core::Error {
    ErrorKind::NotFound.error(format!("rule set \"{name}\" does not exist"))
}

/// The document that defines a rule set.
pub fn export(rule_set: &str) -> Result<Json> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Read)?;
    let lines = consistently(|| read(&rules, rule_set))?;
    if lines.is_empty() {
        return Err(no_such_rule_set(rule_set));
    }
    Ok(lines.into_iter().map(|line| Json::from(line.fields)).collect())
}

/// The rule set and name of every rule, in order.
pub fn all_rules() -> Result<Vec<(String, String)>> {
    rules::names(&Schema::current()?.open(TableName::Rules, Access::Read)?)
}

/// The name of every rule set, in order.
pub fn all_rule_sets() -> Result<BTreeSet<String>> {
    rules::rule_sets(&Schema::current()?.open(TableName::Rules, Access::Read)?)
}
