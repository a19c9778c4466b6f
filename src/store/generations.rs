//! The names that counters are stored under.
//!
//! A generation tells a rule set from earlier ones of the same name. A rule set has generation 0
//! until its name is dropped or renamed, and no row until then or until one of its rules is renamed
//! or cleared. So a restore can load the tables in any order without a counter ever looking
//! orphaned.
//!
//! Renaming rewrites no counter. The row of the new name says what they are stored under, and
//! whatever takes the old name later gets a new generation or, if it is a rule, a new stored name.
//!
//! Clearing a rule adds the time to the name that its counters have, and to that name alone.

use std::collections::{BTreeMap, HashMap};

use rate_limit_core::Result;
use serde_json::{Value as Json, json};

use super::rules::consistently;
use super::schema::{Schema, TableName};
use crate::pg::relation::{Access, Range, Relation, Sees};
use crate::pg::{JsonbBuf, Row, Value, session};

/// Comes between a rule's stored name and when it was cleared.
const CLEARED: &str = "#cleared:";

/// The rule's stored name in a counter's, and when that rule had last been cleared.
fn split_counted(rule: &str) -> (&str, i64) {
    let split = rule.rsplit_once(CLEARED).and_then(|(rule, at)| Some((rule, at.parse().ok()?)));
    split.unwrap_or((rule, 0))
}

/// The name of a rule's credit and history. Its time is later than any clearing, so none makes them
/// obsolete.
pub fn never_cleared(stored: &str) -> String {
    format!("{stored}{CLEARED}{}", i64::MAX)
}

/// The stored name of the rule whose counters have, or once had, this name.
pub fn counted_for(rule: &str) -> &str {
    split_counted(rule).0
}

/// What a rule set's counters, reservations and statistics are stored under.
#[derive(Clone, PartialEq)]
pub struct StoredNames {
    pub rule_set: String,
    pub generation: i64,
    /// For the rules that are not stored under their own names.
    rules: BTreeMap<String, String>,
    /// When rules were last cleared, by their stored names.
    cleared: BTreeMap<String, i64>,
}

impl StoredNames {
    fn plain(rule_set: &str, generation: i64) -> Self {
        Self {
            rule_set: rule_set.to_owned(),
            generation,
            rules: BTreeMap::new(),
            cleared: BTreeMap::new(),
        }
    }

    pub fn rule<'a>(&'a self, name: &'a str) -> &'a str {
        self.rules.get(name).map_or(name, String::as_str)
    }

    /// The name that a rule's counters have.
    pub fn counted_as(&self, name: &str) -> String {
        let stored = self.rule(name);
        self.cleared.get(stored).map_or(stored.to_owned(), |at| format!("{stored}{CLEARED}{at}"))
    }

    /// Whether this rule set's counters of that name have been cleared.
    pub fn has_cleared(&self, rule_set: &str, generation: i64, rule: &str) -> bool {
        let (rule, at) = split_counted(rule);
        (&*self.rule_set, self.generation) == (rule_set, generation)
            && self.cleared.get(rule).is_some_and(|&latest| at < latest)
    }
}

#[derive(Clone, PartialEq)]
struct Generation {
    /// The latest of this name. Earlier ones are dropped, unless they live on under another name.
    latest: i64,
    stored: StoredNames,
}

impl Generation {
    fn read(row: Row<'_>) -> Result<(String, Self)> {
        let (name, latest) = (row.text(0).unwrap_or_default(), row.int8(1).unwrap_or(0));
        let mut stored = match row.text(2).zip(row.int8(3)) {
            Some((rule_set, generation)) => StoredNames::plain(&rule_set, generation),
            None => StoredNames::plain(&name, latest),
        };
        // One row that cannot be read must not stop cleanup, nor the views.
        if let Some(Ok(Json::Object(rules))) = row.jsonb(4).map(|rules| rules.to_value()) {
            let text = |(name, stored): (_, Json)| Some((name, stored.as_str()?.to_owned()));
            stored.rules = rules.into_iter().filter_map(text).collect();
        }
        if let Some(Ok(Json::Object(rules))) = row.jsonb(5).map(|rules| rules.to_value()) {
            let time = |(name, at): (_, Json)| Some((name, at.as_i64()?));
            stored.cleared = rules.into_iter().filter_map(time).collect();
        }
        Ok((name.into_owned(), Self { latest, stored }))
    }

    fn fetch(schema: &Schema, rule_set: &str) -> Result<Self> {
        let table = schema.open(TableName::Generations, Access::Read)?;
        let row =
            table.fetch(Value::Text(rule_set), Sees::Newest, |found| Self::read(found.row))?;
        let first = || Self { latest: 0, stored: StoredNames::plain(rule_set, 0) };
        Ok(row.map_or_else(first, |(_, generation)| generation))
    }

    /// The number comes from the clock, so one that is rolled back is not used again.
    fn next(schema: &Schema, rule_set: &str) -> Result<Self> {
        let latest = session::clock().max(Self::fetch(schema, rule_set)?.latest.saturating_add(1));
        Ok(Self { latest, stored: StoredNames::plain(rule_set, latest) })
    }

    fn save(&self, schema: &Schema, rule_set: &str) -> Result<()> {
        let Self { latest, stored } = self;
        let renamed =
            Some(stored).filter(|it| (&*it.rule_set, it.generation) != (rule_set, *latest));
        let rules = Some(&stored.rules).filter(|rules| !rules.is_empty());
        let rules = rules.map(|rules| JsonbBuf::from_value(&json!(rules))).transpose()?;
        let cleared = Some(&stored.cleared).filter(|cleared| !cleared.is_empty());
        let cleared = cleared.map(|cleared| JsonbBuf::from_value(&json!(cleared))).transpose()?;
        let table = schema.open(TableName::Generations, Access::Write)?;
        let old = table.fetch(Value::Text(rule_set), Sees::Newest, |found| Ok(found.place))?;
        let values = [
            Value::Text(rule_set),
            Value::Int8(*latest),
            Value::maybe(renamed.map(|stored| stored.rule_set.as_str()), Value::Text),
            Value::maybe(renamed.map(|stored| stored.generation), Value::Int8),
            Value::maybe(rules.as_ref().map(JsonbBuf::get), Value::Jsonb),
            Value::maybe(cleared.as_ref().map(JsonbBuf::get), Value::Jsonb),
        ];
        table.put(old, &values);
        Ok(())
    }
}

pub fn of(schema: &Schema, rule_set: &str) -> Result<StoredNames> {
    Ok(Generation::fetch(schema, rule_set)?.stored)
}

/// Starts the next generation, which has none of the counters of this one.
pub fn advance(schema: &Schema, rule_set: &str) -> Result<()> {
    Generation::next(schema, rule_set)?.save(schema, rule_set)
}

pub fn rename_rule_set(schema: &Schema, old: &str, new: &str) -> Result<()> {
    Generation { stored: of(schema, old)?, ..Generation::next(schema, new)? }.save(schema, new)?;
    advance(schema, old)
}

/// Gives each new name the counters of the old one. It is all at once, so names can be swapped.
pub fn rename_rules(schema: &Schema, rule_set: &str, renames: &[(String, String)]) -> Result<()> {
    if renames.is_empty() {
        return Ok(());
    }
    let mut generation = Generation::fetch(schema, rule_set)?;
    let (before, rules) = (generation.stored.clone(), &mut generation.stored.rules);
    for (old, _) in renames {
        rules.insert(old.clone(), format!("{old}#{:016x}", u64::from_be_bytes(session::random())));
    }
    rules.extend(renames.iter().map(|(old, new)| (new.clone(), before.rule(old).to_owned())));
    rules.retain(|name, stored| name != stored);
    generation.save(schema, rule_set)
}

/// Gives rules new counters. The time tells these from those of a clearing that was rolled back.
pub fn clear_rules<'a>(
    schema: &Schema,
    rule_set: &str,
    rules: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let mut generation = Generation::fetch(schema, rule_set)?;
    for rule in rules {
        let stored = generation.stored.rule(rule).to_owned();
        let at = generation.stored.cleared.entry(stored).or_default();
        *at = session::clock().max(at.saturating_add(1));
    }
    generation.save(schema, rule_set)
}

pub struct Generations {
    by_name: HashMap<String, Generation>,
    /// Today's name for each stored name and generation that has a row.
    by_stored: HashMap<(String, i64), String>,
}

impl Generations {
    pub fn load(schema: &Schema) -> Result<Self> {
        Self::read(&schema.open(TableName::Generations, Access::Read)?)
    }

    /// `None` if the table is locked.
    pub fn try_load(schema: &Schema) -> Result<Option<Self>> {
        schema
            .try_open(TableName::Generations, Access::Read)
            .map(|table| Self::read(&table))
            .transpose()
    }

    /// Reads until two reads agree, since half of a rename would look like a drop.
    fn read(table: &Relation) -> Result<Self> {
        let rows = consistently(|| {
            table.collect(Range::All, Sees::Newest, |found| Generation::read(found.row))
        })?;
        let by_stored = rows.iter().map(|(name, Generation { stored, .. })| {
            ((stored.rule_set.clone(), stored.generation), name.clone())
        });
        Ok(Self { by_stored: by_stored.collect(), by_name: rows.into_iter().collect() })
    }

    /// The stored name and generation of a rule set, and the stored name of one of its rules.
    pub fn stored<'a>(&'a self, rule_set: &'a str, rule: &'a str) -> (&'a str, i64, &'a str) {
        match self.by_name.get(rule_set) {
            Some(Generation { stored, .. }) => {
                (&stored.rule_set, stored.generation, stored.rule(rule))
            }
            None => (rule_set, 0, rule),
        }
    }

    /// Today's name of the rule set that is stored like this. `None` if it has been dropped.
    pub fn name_of<'a>(&'a self, stored: &'a str, generation: i64) -> Option<&'a str> {
        match self.by_name.get(stored) {
            Some(row) if generation < row.latest => {
                self.by_stored.get(&(stored.to_owned(), generation)).map(String::as_str)
            }
            _ => Some(stored),
        }
    }

    /// Changes with each drop and each clearing.
    pub fn fingerprint(&self) -> i64 {
        let rows = self.by_name.values();
        let times = rows.flat_map(|row| row.stored.cleared.values().chain([&row.latest]));
        times.fold(0, |sum, &time| sum.wrapping_add(time))
    }

    /// Whether the counters of this name are of a dropped rule set, or have been cleared.
    pub fn is_obsolete(&self, stored: &str, generation: i64, rule: &str) -> bool {
        self.name_of(stored, generation).is_none_or(|name| {
            let row = self.by_name.get(name);
            row.is_some_and(|row| row.stored.has_cleared(stored, generation, rule))
        })
    }

    pub fn is_dropped(&self, stored: &str, generation: i64) -> bool {
        self.name_of(stored, generation).is_none()
    }
}
