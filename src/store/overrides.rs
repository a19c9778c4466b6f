//! The rows of `rate_limit.overrides`.
//!
//! They are written as reservations are: under a lock that is let go straight afterwards, and
//! whoever finds a row changed by an open transaction waits for that to end. A row is replaced by
//! a delete and an insert, which a subscriber can apply even if it has cleaned the old one up.

use std::ops::ControlFlow;

use rate_limit_core::overrides::Effect;
use rate_limit_core::rule::read_limit;
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{Error, Result};

use super::override_ids::{OverrideId, Shared};
use super::schema::{Schema, TableName};
use crate::pg::lock::{self, Lock};
use crate::pg::relation::{Access, Range, Relation, ScanIndex, Sees};
use crate::pg::{Jsonb, JsonbBuf, Row, Value, hooks, session};

const ID: usize = 0;
const CLASS: usize = 1;
const UNTIL: usize = 2;
const RULE_SET: usize = 3;
const KIND: usize = 4;
const RULE: usize = 5;
const FACTOR: usize = 6;
const TO_LIMIT: usize = 7;
const MATCH: usize = 8;
const NOTE: usize = 9;

/// All of a row that a decision needs.
#[derive(Clone)]
pub struct Terms {
    pub id: OverrideId,
    pub rule: Option<String>,
    pub effect: Effect,
    pub until: Instant,
}

pub fn id(row: Row<'_>) -> Result<OverrideId> {
    OverrideId::from_bytes(row.bytes(ID))
}

impl Terms {
    pub fn read(row: Row<'_>) -> Result<Self> {
        let amount = |column| row.numeric(column).map(read_limit).transpose();
        let effect = match row.text(KIND).as_deref() {
            Some("ban") => Some(Effect::Ban),
            Some("exempt") => Some(Effect::Exempt),
            Some("pause") => Some(Effect::Pause),
            _ => amount(FACTOR)?.map(Effect::Factor).or(amount(TO_LIMIT)?.map(Effect::ToLimit)),
        };
        let bad = || Error::invalid("a row of rate_limit.overrides has no factor or to_limit");
        Ok(Self {
            id: id(row)?,
            rule: row.text(RULE).map(String::from),
            effect: effect.ok_or_else(bad)?,
            until: row.time(UNTIL).map_or(NEVER, |until| until.min(NEVER)),
        })
    }
}

pub struct OverrideRow {
    pub terms: Terms,
    pub rule_set: String,
    /// A pause has none.
    pub matches: Option<JsonbBuf>,
    pub note: Option<String>,
}

impl OverrideRow {
    pub fn read(row: Row<'_>) -> Result<Self> {
        Ok(Self {
            terms: Terms::read(row)?,
            rule_set: row.text(RULE_SET).unwrap_or_default().into_owned(),
            matches: row.jsonb(MATCH).map(Jsonb::to_owned),
            note: row.text(NOTE).map(String::from),
        })
    }

    fn insert(&self, table: &Relation) {
        let Terms { id, rule, effect, until } = &self.terms;
        let (factor, to_limit) = match *effect {
            Effect::Factor(factor) => (Value::Numeric(factor), Value::Null),
            Effect::ToLimit(limit) => (Value::Null, Value::Numeric(limit)),
            _ => (Value::Null, Value::Null),
        };
        let values = [
            Value::Bytes(id.bytes()),
            Value::Bytes(&id.class()),
            Value::maybe(Some(*until).filter(|&until| until < NEVER), Value::Time),
            Value::Text(&self.rule_set),
            Value::Text(effect.kind()),
            Value::maybe(rule.as_deref(), Value::Text),
            factor,
            to_limit,
            Value::maybe(self.matches.as_ref().map(JsonbBuf::get), Value::Jsonb),
            Value::maybe(self.note.as_deref(), Value::Text),
        ];
        table.insert(&values);
    }
}

/// Checks a row that plain SQL is saving: a call would never find one whose id is another's.
pub fn check(row: Row<'_>, old: Option<Row<'_>>) -> Result<()> {
    let OverrideRow { terms: Terms { id, rule, effect, .. }, rule_set, .. } =
        OverrideRow::read(row)?;
    let shown = |row: Row<'_>| row.jsonb(MATCH).map(Jsonb::to_value).transpose();
    let matches = shown(row)?;
    let is_sound = id == id.in_rule_set(&rule_set).of_kind(effect).for_rule(rule.as_deref())
        && row.bytes(CLASS) == Some(&id.class())
        && old.is_none_or(|old| old.bytes(ID) != row.bytes(ID) || shown(old) == Ok(matches));
    is_sound.then_some(()).ok_or_else(|| {
        Error::invalid("the id of an override must agree with its rule_set, kind, rule and match")
            .hint("Use rl_override, rl_exempt, rl_ban and rl_pause.")
    })
}

/// For scans by id.
pub fn open(schema: &Schema, access: Access) -> Result<Relation> {
    schema.open(TableName::Overrides, access)
}

pub fn open_by_class(schema: &Schema) -> Result<Relation> {
    schema.open_by(
        TableName::Overrides,
        ScanIndex { name: c"overrides_class_idx", column: CLASS },
        Access::Read,
    )
}

/// Comes after a change to the rows. Each backend then looks again at which paths have overrides.
/// Rule sets stay compiled.
pub fn announce(schema: &Schema) {
    hooks::invalidate_overrides(schema.oid(TableName::Overrides));
}

pub fn fetch(schema: &Schema, id: &[u8]) -> Result<Option<OverrideRow>> {
    let table = open(schema, Access::Read)?;
    Ok(table.collect(Range::Between(id, id), Sees::Newest, |it| OverrideRow::read(it.row))?.pop())
}

/// Deletes the chosen rows among those that share its value or spelling with `id`, and then inserts
/// `new`, which is one of those. Returns the old rows.
pub fn replace(
    schema: &Schema,
    (id, shared): (OverrideId, Shared),
    is_chosen: impl Fn(&Terms) -> bool,
    new: Option<&OverrideRow>,
) -> Result<Vec<OverrideRow>> {
    let (table, end) = (open(schema, Access::Write)?, id.end(shared));
    let (range, lock) =
        (Range::Between(id.start(shared), end.bytes()), Lock::Override(id.lock_number()));
    let chosen = loop {
        lock.acquire();
        let found = table.collect(range, Sees::Dirty, |found| {
            let row = OverrideRow::read(found.row)?;
            Ok(is_chosen(&row.terms).then_some((found.writer, found.place, row)))
        })?;
        let chosen: Vec<_> = found.into_iter().flatten().collect();
        let Some(writer) = chosen.iter().find_map(|&(writer, ..)| writer) else { break chosen };
        lock.release();
        lock::wait_for_transaction(writer);
    };
    let mut deleted = Vec::new();
    for (_, place, row) in chosen {
        place.delete();
        deleted.push(row);
    }
    if let Some(new) = new {
        new.insert(&table);
    }
    lock.release();
    if new.is_some() || !deleted.is_empty() {
        announce(schema);
    }
    Ok(deleted)
}

/// Deletes one row, if it is still there.
pub fn take(schema: &Schema, id: OverrideId) -> Result<Option<OverrideRow>> {
    Ok(replace(schema, (id, Shared::Spelling), |old| old.id == id, None)?.pop())
}

/// Inserts a row, in place of any with its id.
pub fn put(schema: &Schema, row: &OverrideRow) -> Result<()> {
    let id = row.terms.id;
    replace(schema, (id, Shared::Spelling), |old| old.id == id, Some(row)).map(drop)
}

/// The ids of a rule set's chosen rows.
pub fn ids(
    schema: &Schema,
    rule_set: &str,
    is_chosen: impl Fn(Option<&str>) -> bool,
) -> Result<Vec<OverrideId>> {
    let (first, table) = (OverrideId::first(rule_set), open(schema, Access::Read)?);
    let end = first.end(Shared::RuleSet);
    let ids = table.collect(Range::Between(first.bytes(), end.bytes()), Sees::Newest, |found| {
        is_chosen(found.row.text(RULE).as_deref()).then(|| id(found.row)).transpose()
    })?;
    Ok(ids.into_iter().flatten().collect())
}

/// Deletes up to `most` rows that have ended and that nobody is writing, and returns how many.
/// Does nothing if the table is locked.
pub fn clean(schema: &Schema, most: usize) -> Result<usize> {
    let Some(table) = schema.try_open(TableName::Overrides, Access::Write) else { return Ok(0) };
    let by_until = schema.open_by(
        TableName::Overrides,
        ScanIndex { name: c"overrides_until_idx", column: UNTIL },
        Access::Read,
    )?;
    let (now, mut ended, mut deleted) = (session::clock(), Vec::new(), 0);
    by_until.scan(Range::Until(now), Sees::Newest, |found| {
        ended.extend(id(found.row).ok());
        Ok(if ended.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    for id in ended {
        let lock = Lock::Override(id.lock_number());
        if !lock.try_acquire() {
            continue;
        }
        let dead = table.collect(Range::Between(id.bytes(), id.bytes()), Sees::Dirty, |found| {
            let has_ended = found.row.time(UNTIL).is_some_and(|until| until <= now);
            Ok((has_ended && found.writer.is_none() && !found.is_locked()).then_some(found.place))
        })?;
        for place in dead.into_iter().flatten() {
            place.delete();
            announce(schema);
            deleted += 1;
        }
        lock.release();
    }
    Ok(deleted)
}
