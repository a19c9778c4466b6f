//! The rows of `rate_limit.rules`.

use std::collections::BTreeSet;

use rate_limit_core::rule::{Definition, Outline, limits};
use rate_limit_core::{Error, ErrorKind, Result};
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
    /// Earlier versions stored rows of any size. Of one that is past a limit, `fields` has only the
    /// names. That is enough to drop or replace it, and anything else gets this error.
    too_large: Option<Error>,
}

fn is_jsonb(field: &str) -> bool {
    matches!(field, "policy" | "cost")
}

/// A row as a line of a rule document. `bytes` is the size of its rule set's lines so far.
pub(super) fn fields(row: Row<'_>, bytes: &mut usize) -> Result<Map<String, Json>> {
    let mut fields = Map::new();
    for (field, column) in FIELDS {
        let text = if is_jsonb(field) { None } else { row.text_length(column) };
        limits::check_rule_set(*bytes + text.unwrap_or(0))?;
        let value = match field {
            _ if is_jsonb(field) => row.jsonb(column).map(|jsonb| jsonb.to_value()).transpose()?,
            "block_for" => {
                row.text(column).map(|text| text.parse::<Number>().map_or(text.into(), Json::from))
            }
            _ => row.text(column).map(Json::from),
        };
        if let Some(value) = value {
            *bytes += limits::size(&value);
            fields.insert(field.to_owned(), value);
        }
    }
    limits::check_rule_set(*bytes)?;
    Ok(fields)
}

pub(super) fn storages(row: Row<'_>) -> Option<Storages> {
    let [named, default, first] = [STORAGE, DEFAULT_STORAGE, FIRST_STORAGE].map(|it| row.text(it));
    let columns =
        StorageColumns { default_storage: default.as_deref(), first_storage: first.as_deref() };
    Storages::from_columns(named.as_deref(), columns)
}

impl LineRow {
    pub fn new(position: i32, fields: Map<String, Json>, storages: Option<Storages>) -> Self {
        Self { position, fields, storages, too_large: None }
    }

    /// `bytes` is the size of its rule set's lines so far.
    fn read(row: Row<'_>, bytes: &mut usize) -> Result<Self> {
        let mut line = Self::new(row.int4(POSITION).unwrap_or(0), Map::new(), storages(row));
        match fields(row, bytes) {
            Ok(fields) => line.fields = fields,
            Err(error) if error.kind == ErrorKind::PastLimit => {
                line.too_large = Some(error);
                for (field, column) in [("name", NAME), ("include", INCLUDE)] {
                    line.fields.extend(row.text(column).map(|it| (field.to_owned(), it.into())));
                }
            }
            Err(error) => return Err(error),
        }
        Ok(line)
    }

    fn whole_fields(&self) -> Result<&Map<String, Json>> {
        match &self.too_large {
            Some(error) => Err(error.clone()),
            None => Ok(&self.fields),
        }
    }

    /// The bytes that it counts for in its rule set.
    pub fn size(&self) -> usize {
        match self.whole_fields() {
            Ok(fields) => fields.values().map(limits::size).sum(),
            Err(_) => limits::MAX_RULE_SET_BYTES + 1,
        }
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field)?.as_str()
    }

    pub fn compile(&self) -> Result<Definition<Postgres>> {
        Definition::parse(&self.whole_fields()?.clone().into(), self.position)
    }

    /// Runs `body` on the values of all its columns.
    pub fn with_values<T>(
        &self,
        rule_set: &str,
        body: impl FnOnce(&[Value<'_>]) -> T,
    ) -> Result<T> {
        let mut owned = Vec::new();
        for (field, column) in FIELDS {
            let Some(value) = self.whole_fields()?.get(field) else { continue };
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
    let mut bytes = 0;
    let mut lines =
        rules.collect(range, Sees::Newest, |found| LineRow::read(found.row, &mut bytes))?;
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
    let mut bytes = 0;
    let lines = rules.collect(range, Sees::Newest, |found| {
        Ok((LineRow::read(found.row, &mut bytes)?, found.place))
    })?;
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

pub(super) fn no_such_rule_set(name: &str) -> Error {
    ErrorKind::NotFound.error(format!("rule set \"{name}\" does not exist"))
}

/// The document that defines a rule set.
pub fn export(rule_set: &str) -> Result<Json> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Read)?;
    let lines = consistently(|| read(&rules, rule_set))?;
    if lines.is_empty() {
        return Err(no_such_rule_set(rule_set));
    }
    lines.iter().map(|line| Ok(Json::from(line.whole_fields()?.clone()))).collect()
}

/// The rule set and name of every rule, in order.
pub fn all_rules() -> Result<Vec<(String, String)>> {
    rules::names(&Schema::current()?.open(TableName::Rules, Access::Read)?)
}

/// The name of every rule set, in order.
pub fn all_rule_sets() -> Result<BTreeSet<String>> {
    rules::rule_sets(&Schema::current()?.open(TableName::Rules, Access::Read)?)
}
