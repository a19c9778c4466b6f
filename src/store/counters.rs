//! The rows of the unlogged and the logged table of counters.

use std::ops::ControlFlow;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{Sequence, StoredCounter};
use rate_limit_core::{Id, Identity, Result, encoding};

use super::columns::{self, RULE_SET, STATE, sees};
use super::schema::{Schema, TableName};
use crate::pg::relation::{Access, Place, Range, Relation, ScanIndex, Sees};
use crate::pg::{Row, Value, session};

/// In the order in which they are read.
pub const TABLES: [TableName; 2] = [TableName::UnloggedCounters, TableName::LoggedCounters];

/// The tables that have a counter's row. One that has moved from the unlogged table to the logged
/// is kept in both, since the edit that moved it may yet be rolled back.
pub fn tables(first_storage: Storage, storage: Storage) -> &'static [TableName] {
    match (first_storage, storage) {
        (_, Storage::Memory) => &[],
        (_, Storage::Unlogged) => &[TableName::UnloggedCounters],
        (Storage::Unlogged, Storage::Logged) => &TABLES,
        (_, Storage::Logged) => &[TableName::LoggedCounters],
    }
}

fn readable(table: &&TableName) -> bool {
    **table != TableName::UnloggedCounters || !session::in_recovery()
}

pub fn state(row: Row<'_>) -> Result<StoredCounter> {
    encoding::open(row.bytes(STATE).unwrap_or_default())
}

/// Whether this is only the unlogged copy of a logged row.
fn is_copy(table: TableName, counter: &StoredCounter) -> bool {
    table == TableName::UnloggedCounters && counter.storage == Storage::Logged
}

/// A counter's row in its storage's table, or `anywhere`.
pub fn read(
    schema: &Schema,
    id: Id,
    storage: Storage,
    anywhere: bool,
) -> Result<Option<StoredCounter>> {
    for &table in if anywhere { &TABLES } else { tables(storage, storage) }.iter().filter(readable)
    {
        let row = schema
            .open(table, Access::Read)?
            .fetch(Value::Uuid(id), sees(), |found| state(found.row))?;
        if let Some(row) = row.filter(|row| !anywhere || !is_copy(table, row)) {
            return Ok(Some(row));
        }
    }
    Ok(None)
}

/// Visits the rows of one rule set or of all, but not copies, in the order in which [`read`] would
/// take them. Returns how many could not be read.
pub fn for_each(
    schema: &Schema,
    rule_set: Option<&str>,
    mut visit: impl FnMut(Identity<'_>, &StoredCounter),
) -> Result<usize> {
    let mut corrupt = 0;
    let range = rule_set.map_or(Range::All, |name| Range::Equal(Value::Text(name)));
    for &table in TABLES.iter().filter(readable) {
        let name = match table {
            TableName::UnloggedCounters => c"unlogged_counters_rule_set_idx",
            _ => c"logged_counters_rule_set_idx",
        };
        schema.open_by(table, ScanIndex { name, column: RULE_SET }, Access::Read)?.scan(
            range,
            sees(),
            |found| {
                let Ok(counter) = state(found.row) else {
                    corrupt += 1;
                    return Ok(ControlFlow::Continue(()));
                };
                if !is_copy(table, &counter) {
                    let rest = (counter.shape, counter.first_storage);
                    columns::with_identity(found.row, rest, |identity| visit(identity, &counter));
                }
                Ok(ControlFlow::Continue(()))
            },
        )?;
    }
    Ok(corrupt)
}

/// Where a counter's row is or would be in one table, for whoever has the counter's stripe.
pub struct CounterRow<'t> {
    table: &'t Relation,
    id: Id,
    old: Option<Place<'t>>,
}

impl<'t> CounterRow<'t> {
    /// `None` if another transaction has locked the row.
    pub fn find(table: &'t Relation, id: Id) -> Result<Option<Self>> {
        let found =
            table.fetch(Value::Uuid(id), sees(), |found| Ok((found.is_locked(), found.place)))?;
        Ok(match found {
            Some((true, _)) => None,
            Some((false, place)) => Some(Self { table, id, old: Some(place) }),
            None => Some(Self { table, id, old: None }),
        })
    }

    /// For a counter that only this transaction can know of, and that has no row. It needs no stripe.
    pub fn absent(table: &'t Relation, id: Id) -> Self {
        Self { table, id, old: None }
    }

    /// Returns whether there was a row.
    pub fn delete(self) -> bool {
        self.old.map(Place::delete).is_some()
    }

    /// Makes the row this, or deletes it if the counter is empty.
    pub fn write(self, identity: &Identity<'_>, counter: &StoredCounter) {
        let Some(expires_at) = counter.expires_at() else {
            self.delete();
            return;
        };
        let state = encoding::seal(counter);
        self.table
            .put(self.old, &columns::values(self.id, Value::Time(expires_at), identity, &state));
    }
}

/// Sees to it that loads of a counter do not pass over a record that comes from outside. A row that
/// another transaction is replacing is left to that, and one that is only locked is waited for.
pub fn admit_record(schema: &Schema, record: Row<'_>, sequence: Sequence) -> Result<()> {
    let id = columns::id(record);
    let claims_too_much = |row: Row<'_>| state(row).ok().filter(|it| it.first_record > sequence);
    // Most rows need no change, and a parallel restore should not queue for this table.
    let table = schema.open(TableName::LoggedCounters, Access::Read)?;
    let seen = table.fetch(Value::Uuid(id), sees(), |found| Ok(claims_too_much(found.row)))?;
    if seen.flatten().is_none() {
        return Ok(());
    }
    // This waits for whoever writes the table by hand, so the row is read again.
    let table = schema.open(TableName::LoggedCounters, Access::Write)?;
    let found = table.fetch(Value::Uuid(id), Sees::Dirty, |found| {
        Ok((found.writer, found.place, claims_too_much(found.row)))
    })?;
    if let Some((None, place, Some(counter))) = found {
        let row = CounterRow { table: &table, id, old: Some(place) };
        let counter = StoredCounter { first_record: 0, ..counter };
        let rest = (counter.shape, counter.first_storage);
        columns::with_identity(record, rest, |identity| row.write(&identity, &counter));
    }
    Ok(())
}
