//! The table `rate_limit.generations`: what is remembered of a rule set's past.
//!
//! A generation tells a rule set from earlier ones of the same name. A rule set has generation 0
//! until its name is dropped or renamed, and no row until then or until one of its rules is renamed,
//! cleared or removed. So a restore can load the tables in any order without a counter ever looking
//! orphaned.
//!
//! Renaming rewrites no counter. The row of the new name says what they are stored under, and
//! whatever takes the old name later gets a new generation or, if it is a rule, a new stored name.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use rate_limit_core::Result;
use rate_limit_core::time::Instant;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::clearings::Clearings;
use super::rule_identity::{RuleIdentity, Series, SetName};
use super::rules::consistently;
use super::schema::{Schema, TableName};
use super::storages::Storages;
use crate::pg::relation::{Access, Range, Relation, Sees};
use crate::pg::{JsonbBuf, Row, Value, session};

const RULE_SET: usize = 0;
const GENERATION: usize = 1;
const STORED_RULE_SET: usize = 2;
const STORED_GENERATION: usize = 3;
const STORED_RULES: usize = 4;
const CLEARED: usize = 5;
const REMOVED: usize = 6;
pub const IS_REPLICATED: usize = 7;

/// A rule set that has removed rules of so many names forgets one for each further name.
const MOST_REMOVED: usize = 4096;

/// What a rule set and its rules are stored under.
#[derive(Clone, PartialEq)]
pub struct SetIdentity {
    name: String,
    generation: i64,
    /// The stored names of the rules that are not stored under their own.
    rules: BTreeMap<String, String>,
    /// When rules were cleared, by their stored names.
    cleared: BTreeMap<String, Clearings>,
    /// Where each rule kept its counters when it was last removed.
    removed: BTreeMap<String, Storages>,
}

impl SetIdentity {
    fn new(name: &str, generation: i64) -> Self {
        let (rules, cleared, removed) = Default::default();
        Self { name: name.to_owned(), generation, rules, cleared, removed }
    }

    pub fn set(&self) -> SetName<'_> {
        SetName { name: &self.name, generation: self.generation }
    }

    /// The series that a rule's calls count in.
    pub fn series<'a>(&'a self, rule: &'a str) -> Series<'a> {
        let rule = self.rules.get(rule).map_or(rule, String::as_str);
        Series { rule, cleared_at: self.cleared_at(rule) }
    }

    fn cleared_at(&self, stored_rule: &str) -> Option<Instant> {
        self.cleared.get(stored_rule)?.latest()
    }

    /// When a rule was cleared, oldest first. It may have been removed since.
    pub fn clearings(&self, stored_rule: &str) -> Option<Rc<[Instant]>> {
        self.cleared.get(stored_rule).map(Clearings::times)
    }

    pub fn rule(&self, rule: &str, storages: Storages) -> RuleIdentity {
        let series = self.series(rule);
        RuleIdentity::new(self.set(), series, self.clearings(series.rule), storages)
    }

    /// The storages of a rule that has been removed.
    pub fn removed(&self, rule: &str) -> Option<Storages> {
        self.removed.get(rule).copied()
    }
}

/// The row of one name.
#[derive(Clone, PartialEq)]
struct Generation {
    /// The latest of this name. Earlier ones are dropped, unless they live on under another name.
    latest: i64,
    identity: SetIdentity,
}

/// A column that cannot be read counts as empty: one row must not stop cleanup, nor the views.
fn read_map<T: DeserializeOwned>(row: Row<'_>, column: usize) -> BTreeMap<String, T> {
    let parsed =
        row.jsonb(column).and_then(|map| serde_json::from_value(map.to_value().ok()?).ok());
    parsed.unwrap_or_default()
}

fn write_map(map: &BTreeMap<String, impl Serialize>) -> Result<Option<JsonbBuf>> {
    if map.is_empty() { Ok(None) } else { JsonbBuf::from_value(&json!(map)).map(Some) }
}

fn is_replicated(row: Row<'_>) -> bool {
    row.bool(IS_REPLICATED) == Some(true)
}

impl Generation {
    fn read(row: Row<'_>) -> (String, Self) {
        let name = row.text(RULE_SET).unwrap_or_default().into_owned();
        let latest = row.int8(GENERATION).unwrap_or(0);
        let mut identity = match (row.text(STORED_RULE_SET), row.int8(STORED_GENERATION)) {
            (Some(stored), Some(generation)) => SetIdentity::new(&stored, generation),
            _ => SetIdentity::new(&name, latest),
        };
        identity.rules = read_map(row, STORED_RULES);
        identity.cleared = read_map(row, CLEARED);
        identity.removed = read_map(row, REMOVED);
        (name, Self { latest, identity })
    }

    fn fetch(schema: &Schema, rule_set: &str) -> Result<Self> {
        let table = schema.open(TableName::Generations, Access::Read)?;
        let row = table
            .fetch(Value::Text(rule_set), Sees::Newest, |found| Ok(Self::read(found.row).1))?;
        Ok(row.unwrap_or_else(|| Self { latest: 0, identity: SetIdentity::new(rule_set, 0) }))
    }

    /// The number comes from the clock, so one that is rolled back is not used again.
    fn next(schema: &Schema, rule_set: &str) -> Result<Self> {
        let latest = session::clock().max(Self::fetch(schema, rule_set)?.latest.saturating_add(1));
        Ok(Self { latest, identity: SetIdentity::new(rule_set, latest) })
    }

    fn save(&self, schema: &Schema, rule_set: &str) -> Result<()> {
        let Self { latest, identity } = self;
        let is_renamed = identity.set() != SetName { name: rule_set, generation: *latest };
        let maps = [
            write_map(&identity.rules)?,
            write_map(&identity.cleared)?,
            write_map(&identity.removed)?,
        ];
        let [rules, cleared, removed] =
            maps.each_ref().map(|map| Value::maybe(map.as_ref().map(JsonbBuf::get), Value::Jsonb));
        let table = schema.open(TableName::Generations, Access::Write)?;
        let old = table.fetch(Value::Text(rule_set), Sees::Newest, |found| {
            Ok((found.place, is_replicated(found.row)))
        })?;
        let (old, is_replicated) = old.unzip();
        let values = [
            Value::Text(rule_set),
            Value::Int8(*latest),
            if is_renamed { Value::Text(&identity.name) } else { Value::Null },
            if is_renamed { Value::Int8(identity.generation) } else { Value::Null },
            rules,
            cleared,
            removed,
            Value::Bool(is_replicated == Some(true)),
        ];
        table.put(old, &values);
        Ok(())
    }
}

pub fn of(schema: &Schema, rule_set: &str) -> Result<SetIdentity> {
    Ok(Generation::fetch(schema, rule_set)?.identity)
}

/// Saves what `edit` makes of a rule set's identity, if that is a change.
fn change(schema: &Schema, rule_set: &str, edit: impl FnOnce(&mut SetIdentity)) -> Result<()> {
    let before = Generation::fetch(schema, rule_set)?;
    let mut after = before.clone();
    edit(&mut after.identity);
    if after == before { Ok(()) } else { after.save(schema, rule_set) }
}

/// Starts the next generation, which has none of the counters of this one.
pub fn advance(schema: &Schema, rule_set: &str) -> Result<()> {
    Generation::next(schema, rule_set)?.save(schema, rule_set)
}

pub fn rename_rule_set(schema: &Schema, old: &str, new: &str) -> Result<()> {
    Generation { identity: of(schema, old)?, ..Generation::next(schema, new)? }
        .save(schema, new)?;
    advance(schema, old)
}

/// Gives each new name the counters of the old one. It is all at once, so names can be swapped.
pub fn rename_rules(schema: &Schema, rule_set: &str, renames: &[(String, String)]) -> Result<()> {
    change(schema, rule_set, |identity| {
        let before = identity.clone();
        for (old, _) in renames {
            let unused = format!("{old}#{:016x}", u64::from_be_bytes(session::random()));
            identity.rules.insert(old.clone(), unused);
        }
        for (old, new) in renames {
            identity.rules.insert(new.clone(), before.series(old).rule.to_owned());
        }
        identity.rules.retain(|name, stored| name != stored);
    })
}

/// Gives rules new counters. The time tells these from those of a clearing that was rolled back.
pub fn clear_rules<'a>(
    schema: &Schema,
    rule_set: &str,
    rules: impl Iterator<Item = &'a str>,
) -> Result<()> {
    change(schema, rule_set, |identity| {
        for rule in rules {
            let stored = identity.series(rule).rule.to_owned();
            let clearings = identity.cleared.entry(stored).or_default();
            let latest = clearings.latest().unwrap_or(Series::FIRST_CLEARING);
            clearings.push(session::clock().max(latest.saturating_add(1)));
        }
    })
}

/// Keeps the storages of rules whose rows go, so that their counters are found if they come back.
pub fn remove_rules(
    schema: &Schema,
    rule_set: &str,
    rules: impl IntoIterator<Item = (String, Storages)>,
) -> Result<()> {
    change(schema, rule_set, |identity| {
        for (rule, storages) in rules {
            if identity.removed.len() >= MOST_REMOVED && !identity.removed.contains_key(&rule) {
                identity.removed.pop_first();
            }
            // The row must stay small enough to read, however many rules come and go.
            let stored = identity.series(&rule).rule.to_owned();
            identity.cleared.entry(stored).and_modify(|clearings| clearings.keep_latest(1));
            identity.removed.insert(rule, storages);
        }
    })
}

/// Comes before a row is inserted by hand, as when tables are emptied one by one and filled again.
/// Deleting the rules may have left a row of that name, which says only that they were removed.
pub fn make_room(schema: &Schema, row: Row<'_>) -> Result<()> {
    let table = schema.open(TableName::Generations, Access::Write)?;
    let name = row.text(RULE_SET).unwrap_or_default();
    table.delete(Range::Equal(Value::Text(&name)), |own| {
        let (_, Generation { latest, mut identity }) = Generation::read(own);
        identity.removed.clear();
        latest == 0 && identity == SetIdentity::new(&name, 0)
    })?;
    Ok(())
}

/// Forgets the past that a name has had on this server, for a publisher's rule set of that name.
/// That may have no row, which means generation 0.
pub fn forget_own(schema: &Schema, rule_set: &str) -> Result<()> {
    let table = schema.open(TableName::Generations, Access::Write)?;
    let own = Range::Equal(Value::Text(rule_set));
    // A name that has no row has never been renamed.
    if table.count(own, Sees::Newest)? == 0 {
        return Ok(());
    }
    table.delete(own, |row| !is_replicated(row))?;
    // A set that was renamed from that name must not share the publisher's counters.
    let publishers = of(schema, rule_set)?;
    let shares = |row: Row<'_>| Generation::read(row).1.identity.set() == publishers.set();
    table.delete(Range::All, |row| !is_replicated(row) && shares(row))?;
    Ok(())
}

/// The whole table.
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
        let table = schema.try_open(TableName::Generations, Access::Read);
        table.as_ref().map(Self::read).transpose()
    }

    /// Reads until two reads agree, since half of a rename would look like a drop.
    fn read(table: &Relation) -> Result<Self> {
        let rows = consistently(|| {
            table.collect(Range::All, Sees::Newest, |found| Ok(Generation::read(found.row)))
        })?;
        let by_stored = rows.iter().map(|(name, Generation { identity, .. })| {
            ((identity.name.clone(), identity.generation), name.clone())
        });
        Ok(Self { by_stored: by_stored.collect(), by_name: rows.into_iter().collect() })
    }

    /// What a rule set is stored under.
    pub fn set<'a>(&'a self, rule_set: &'a str) -> SetName<'a> {
        let row = self.by_name.get(rule_set);
        row.map_or(SetName { name: rule_set, generation: 0 }, |row| row.identity.set())
    }

    /// What one of its rules is stored under.
    pub fn rule<'a>(&'a self, rule_set: &str, rule: &'a str) -> &'a str {
        self.by_name.get(rule_set).map_or(rule, |row| row.identity.series(rule).rule)
    }

    /// Today's name of a rule set. `None` if it has been dropped.
    pub fn name_of<'a>(&'a self, stored: SetName<'a>) -> Option<&'a str> {
        match self.by_name.get(stored.name) {
            Some(row) if stored.generation < row.latest => {
                self.by_stored.get(&(stored.name.to_owned(), stored.generation)).map(String::as_str)
            }
            _ => Some(stored.name),
        }
    }

    /// Changes with each drop and each clearing.
    pub fn fingerprint(&self) -> i64 {
        let rows = self.by_name.values();
        let times = rows.flat_map(|row| {
            row.identity.cleared.values().filter_map(Clearings::latest).chain([row.latest])
        });
        times.fold(0, i64::wrapping_add)
    }

    /// Whether a series of a rule set had been started when the table was read.
    pub fn has_started(&self, rule_set: &str, series: Series<'_>) -> bool {
        let row = self.by_name.get(rule_set);
        series.cleared_at <= row.and_then(|row| row.identity.cleared_at(series.rule))
    }

    /// Whether the counters with this `rule` are of a dropped rule set, or have been cleared.
    pub fn is_obsolete(&self, set: SetName<'_>, rule: &str) -> bool {
        let Some(name) = self.name_of(set) else { return true };
        let Some(Generation { identity, .. }) = self.by_name.get(name) else { return false };
        let series = Series::parse(rule);
        identity.set() == set && series.cleared_at < identity.cleared_at(series.rule)
    }
}
