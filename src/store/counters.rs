//! The rows of the unlogged and the logged table of counters.

use std::ops::ControlFlow;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{self, StoredCounter};
use rate_limit_core::{Id, Identity, Result};

use super::{Schema, TableName};
use crate::pg::lock::Lock;
use crate::pg::relation::{self, Access, Range, Relation, Sees};
use crate::pg::shared::partition_of;
use crate::pg::{Row, Value, session};

// The first four columns are the same in the table of reservations.
pub(super) const ID: usize = 0;
pub(super) const EXPIRES_AT: usize = 1;
pub(super) const GENERATION: usize = 2;
pub(super) const RULE_SET: usize = 3;
const RULE: usize = 4;
const KEY: usize = 5;
const STATE: usize = 6;

/// A stripe is a partition of shared memory, so a batch from one partition needs one lock.
pub fn stripe(id: Id) -> Lock {
    Lock::Stripe(partition_of(id))
}

/// The tables that have a counter's row. One that an edit has moved from the unlogged table to
/// the logged is kept in both, since that edit may yet be rolled back.
fn tables(home: Storage, storage: Storage) -> &'static [TableName] {
    match (home, storage) {
        (_, Storage::Memory) => &[],
        (_, Storage::Unlogged) => &[TableName::UnloggedCounters],
        (Storage::Unlogged, Storage::Logged) => {
            &[TableName::UnloggedCounters, TableName::LoggedCounters]
        }
        (_, Storage::Logged) => &[TableName::LoggedCounters],
    }
}

fn readable(table: &&TableName) -> bool {
    **table != TableName::UnloggedCounters || !session::in_recovery()
}

fn state(row: Row<'_>) -> Result<StoredCounter> {
    StoredCounter::open(row.bytes(STATE).unwrap_or_default())
}

/// A snapshot would take predicate locks under SERIALIZABLE. A standby has none of those, and there
/// a row can change with no entry to show for it.
fn sees() -> Sees {
    if session::in_recovery() { Sees::Snapshot } else { Sees::Newest }
}

/// Whether this is only the unlogged copy of a logged row.
fn is_copy(table: TableName, counter: &StoredCounter) -> bool {
    table == TableName::UnloggedCounters && counter.storage == Storage::Logged
}

pub fn read(
    schema: &Schema,
    id: Id,
    home: Storage,
    storage: Storage,
) -> Result<Option<StoredCounter>> {
    for &table in tables(home, storage).iter().filter(readable) {
        let row = schema
            .open(table, Access::Read)?
            .fetch(Value::Uuid(id), sees(), |found| state(found.row))?;
        if let Some(row) = row.filter(|row| storage == Storage::Unlogged || !is_copy(table, row)) {
            return Ok(Some(row));
        }
    }
    Ok(None)
}

/// Visits every row but copies, in the order in which [`read`] would take them.
pub fn for_each(
    schema: &Schema,
    mut visit: impl FnMut(Id, Identity<'_>, StoredCounter) -> Result<()>,
) -> Result<()> {
    for &table in [TableName::UnloggedCounters, TableName::LoggedCounters].iter().filter(readable) {
        schema.open(table, Access::Read)?.scan(Range::All, sees(), |found| {
            let (row, counter) = (found.row, state(found.row)?);
            if is_copy(table, &counter) {
                return Ok(ControlFlow::Continue(()));
            }
            let text = |column| row.text(column).unwrap_or_default();
            let identity = Identity {
                rule_set: &text(RULE_SET),
                generation: row.int8(GENERATION).unwrap_or(0),
                rule: &text(RULE),
                key: &text(KEY),
                shape: counter.shape,
                home: counter.home,
            };
            visit(row.uuid(ID).unwrap_or(Id([0; 16])), identity, counter).map(ControlFlow::Continue)
        })?;
    }
    Ok(())
}

/// The tables, open for writing. The caller locks each row's stripe.
pub struct Writer<'a> {
    schema: &'a Schema,
    open: Vec<(TableName, Relation)>,
}

impl<'a> Writer<'a> {
    /// Locks the tables for counters of these first and present storages.
    pub fn new(schema: &'a Schema, counters: impl Iterator<Item = (Storage, Storage)>) -> Self {
        let mut oids = Vec::new();
        for oid in
            counters.flat_map(|(home, storage)| tables(home, storage)).map(|&name| schema.oid(name))
        {
            oids.extend((!oids.contains(&oid)).then_some(oid));
        }
        relation::lock_for_writing(&oids);
        Self { schema, open: Vec::new() }
    }

    /// `None` if the extension has been dropped.
    fn table(&mut self, name: TableName) -> Option<&Relation> {
        if !self.open.iter().any(|(open, _)| *open == name) {
            self.open.push((name, self.schema.open(name, Access::Write).ok()?));
        }
        self.open.iter().find(|(open, _)| *open == name).map(|(_, table)| table)
    }

    /// Makes a counter's row this, or deletes it if the counter is empty.
    pub fn write(
        &mut self,
        id: Id,
        identity: &Identity<'_>,
        counter: &StoredCounter,
    ) -> Result<()> {
        for &name in tables(identity.home, counter.storage) {
            let Some(table) = self.table(name) else { continue };
            let old = table.fetch(Value::Uuid(id), Sees::Newest, |found| Ok(found.place))?;
            match (counter.state.expires_at(counter.shape), old) {
                (None, None) => {}
                (None, Some(old)) => table.delete(old),
                (Some(expires_at), _) => table.put(
                    old,
                    &[
                        Value::Uuid(id),
                        Value::Time(expires_at),
                        Value::Int8(identity.generation),
                        Value::Text(identity.rule_set),
                        Value::Text(identity.rule),
                        Value::Text(identity.key),
                        Value::Bytes(&stored::seal(counter)),
                    ],
                ),
            }
        }
        Ok(())
    }
}
