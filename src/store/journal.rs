//! The journal: what commits have changed in logged counters since their rows were written.

use std::ops::ControlFlow;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Recovery, Sequence, StoredCounter, is_subscribers};
use rate_limit_core::{Id, Identity, Result, encoding};

use super::columns::{self, GENERATION, RULE, RULE_SET, STATE, sees};
use super::counters;
use super::schema::{Schema, TableName};
use crate::pg::relation::{Access, Range, Relation, Sees};
use crate::pg::{Row, Value, session};

const SEQUENCE: usize = 1;

pub fn sequence(row: Row<'_>) -> Sequence {
    row.int8(SEQUENCE).unwrap_or(0)
}

pub fn record(row: Row<'_>) -> Result<JournalRecord> {
    encoding::open(row.bytes(STATE).unwrap_or_default())
}

pub fn append(
    journal: &Relation,
    id: Id,
    sequence: Sequence,
    identity: &Identity<'_>,
    record: &JournalRecord,
) {
    journal.insert(&columns::values(id, Value::Int8(sequence), identity, &encoding::seal(record)));
}

/// Applies a counter's records, in order, and returns their numbers.
pub fn replay(schema: &Schema, id: Id, recovery: &mut Recovery) -> Result<Vec<Sequence>> {
    let journal = schema.open(TableName::Journal, Access::Read)?;
    journal.collect(Range::Since(id, recovery.first_record()), sees(), |found| {
        recovery.apply(sequence(found.row), record(found.row)?)?;
        Ok(sequence(found.row))
    })
}

/// A logged counter's row, with those of its records that are `chosen`.
pub fn recover(
    schema: &Schema,
    id: Id,
    mut chosen: impl FnMut(Sequence, &JournalRecord) -> bool,
) -> Result<Option<StoredCounter>> {
    let mut recovery = Recovery::new(counters::read(schema, id, Storage::Logged, true)?);
    let journal = schema.open(TableName::Journal, Access::Read)?;
    journal.scan(Range::Since(id, recovery.first_record()), sees(), |found| {
        let (sequence, record) = (sequence(found.row), record(found.row)?);
        if chosen(sequence, &record) {
            recovery.apply(sequence, record)?;
        }
        Ok(ControlFlow::Continue(()))
    })?;
    recovery.finish()
}

/// Whether another open transaction is writing a row or a record of a counter.
pub fn is_being_written(schema: &Schema, id: Id) -> Result<bool> {
    for name in [TableName::LoggedCounters, TableName::Journal] {
        let table = schema.open(name, Access::Read)?;
        let writers =
            table.collect(Range::Equal(Value::Uuid(id)), Sees::Dirty, |found| Ok(found.writer))?;
        if writers.iter().any(Option::is_some) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether another open transaction is adding a record with a subscriber's number.
pub fn is_being_added_by_subscriber(schema: &Schema, id: Id) -> Result<bool> {
    let journal = schema.open(TableName::Journal, Access::Read)?;
    let matches = journal.collect(Range::Equal(Value::Uuid(id)), Sees::Dirty, |found| {
        Ok(found.is_uncommitted && is_subscribers(sequence(found.row)))
    })?;
    Ok(matches.contains(&true))
}

/// The number of a counter's first record.
pub fn first(journal: &Relation, id: Id) -> Result<Option<Sequence>> {
    journal.fetch(Value::Uuid(id), Sees::Newest, |found| Ok(sequence(found.row)))
}

/// Has a counter's records from `first` on add to whatever comes before them. They may have been
/// made here, by commits that knew nothing of what a publisher is now sending.
pub fn lift_bounds(schema: &Schema, id: Id, first: Sequence) -> Result<()> {
    let journal = schema.open(TableName::Journal, Access::Write)?;
    let mut bounded = Vec::new();
    journal.scan(Range::Since(id, first), Sees::Newest, |found| {
        if !found.is_own()
            && !found.is_locked()
            && let Ok(old) = record(found.row)
        {
            let (mut new, rest) = (old.clone(), (old.shape, old.first_storage));
            new.delta.lift_upper_bound();
            if new != old {
                let label =
                    columns::with_identity(found.row, rest, |of| encoding::encode(&of, Vec::new()));
                bounded.push((found.place, sequence(found.row), label, encoding::seal(&new)));
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    for (place, sequence, label, change) in bounded {
        let identity = encoding::decode(&label)?;
        place.replace(&columns::values(id, Value::Int8(sequence), &identity, &change));
    }
    Ok(())
}

/// Deletes the records that `chosen` picks of a counter's, from `first` on. The caller has their
/// stripe. Returns false, having deleted none, if another transaction has locked one.
pub fn try_delete(
    journal: &Relation,
    id: Id,
    first: Sequence,
    chosen: impl Fn(Sequence) -> bool,
) -> Result<bool> {
    let (mut places, mut is_free) = (Vec::new(), true);
    journal.scan(Range::Since(id, first), Sees::Newest, |found| {
        if chosen(sequence(found.row)) {
            is_free &= !found.is_locked();
            places.push(found.place);
        }
        Ok(ControlFlow::Continue(()))
    })?;
    if !is_free {
        return Ok(false);
    }
    for place in places {
        session::check_for_interrupts();
        place.delete();
    }
    Ok(true)
}

/// A counter that has records.
pub struct Journaled {
    pub id: Id,
    pub records: u32,
    pub rule_set: String,
    pub generation: i64,
    pub rule: String,
    /// Its encoded identity, unless its first record is corrupt.
    pub label: Result<Vec<u8>>,
}

/// The first counter after `id` that has records.
pub fn next_after(journal: &Relation, id: Id) -> Result<Option<Journaled>> {
    let mut next = None;
    journal.scan(Range::After(id), Sees::Newest, |found| {
        let row = found.row;
        let label = record(row).map(|JournalRecord { shape, first_storage, .. }| {
            columns::with_identity(row, (shape, first_storage), |of| {
                encoding::encode(&of, Vec::new())
            })
        });
        let rule_set = row.text(RULE_SET).unwrap_or_default().into_owned();
        let generation = row.int8(GENERATION).unwrap_or(0);
        let rule = row.text(RULE).unwrap_or_default().into_owned();
        next =
            Some(Journaled { id: columns::id(row), records: 0, rule_set, generation, rule, label });
        Ok(ControlFlow::Break(()))
    })?;
    if let Some(next) = &mut next {
        next.records = journal.count(Range::Since(next.id, Sequence::MIN), Sees::Newest)? as u32;
    }
    Ok(next)
}

/// Visits every record, in no order. Returns how many could not be read.
pub fn for_each(
    schema: &Schema,
    mut visit: impl FnMut(Identity<'_>, Sequence, &JournalRecord),
) -> Result<usize> {
    let mut corrupt = 0;
    schema.open(TableName::Journal, Access::Read)?.scan(Range::All, sees(), |found| {
        let (row, Ok(record)) = (found.row, record(found.row)) else {
            corrupt += 1;
            return Ok(ControlFlow::Continue(()));
        };
        let rest = (record.shape, record.first_storage);
        columns::with_identity(row, rest, |identity| visit(identity, sequence(row), &record));
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(corrupt)
}

pub fn count(schema: &Schema) -> Result<usize> {
    schema.open(TableName::Journal, Access::Read)?.count(Range::All, sees())
}
