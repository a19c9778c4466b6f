//! The rows of the unlogged and the logged table of counters.

use std::ops::ControlFlow;

use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{self, StoredCounter};
use rate_limit_core::{Id, Identity, Result};

use super::{Schema, TableName};
use crate::pg::lock::Lock;
use crate::pg::relation::{Access, Range, Relation, Sees};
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

pub fn read(
    schema: &Schema,
    id: Id,
    home: Storage,
    storage: Storage,
    sees: Sees,
) -> Result<Option<StoredCounter>> {
    let mut rows = Vec::new();
    for &table in tables(home, storage).iter().filter(readable) {
        rows.extend(
            schema
                .open(table, Access::Read)?
                .fetch(Value::Uuid(id), sees, |found| state(found.row))?,
        );
    }
    Ok(rows.into_iter().max_by_key(|counter| counter.state.time()))
}

/// Visits every row, the logged ones first.
pub fn for_each(
    schema: &Schema,
    mut visit: impl FnMut(Id, Identity<'_>, StoredCounter) -> Result<()>,
) -> Result<()> {
    for &table in [TableName::LoggedCounters, TableName::UnloggedCounters].iter().filter(readable) {
        schema.open(table, Access::Read)?.scan(Range::All, Sees::Snapshot, |found| {
            let (row, counter) = (found.row, state(found.row)?);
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

/// Both tables, open for writing. The caller locks each row's stripe.
pub struct Writer {
    unlogged: Relation,
    logged: Relation,
}

impl Writer {
    /// `None` if the extension has been dropped.
    pub fn open(schema: &Schema) -> Option<Self> {
        Some(Self {
            unlogged: schema.open(TableName::UnloggedCounters, Access::Write).ok()?,
            logged: schema.open(TableName::LoggedCounters, Access::Write).ok()?,
        })
    }

    /// Makes a counter's row this, or deletes it if the counter is empty.
    pub fn write(
        &self,
        id: Id,
        identity: &Identity<'_>,
        storage: Storage,
        counter: &StoredCounter,
    ) -> Result<()> {
        for &name in tables(identity.home, storage) {
            let table =
                if name == TableName::LoggedCounters { &self.logged } else { &self.unlogged };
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
