//! Deleting rows that have expired, or whose rule set has been dropped.
//!
//! An index on the expiry would stop HOT updates. Instead the primary key is walked round and
//! round. Ids are digests, so each stretch is a fair sample of how much of the table is dead.

use std::ops::ControlFlow;

use rate_limit_core::time::Instant;
use rate_limit_core::{Id, Result};

use super::counters::{EXPIRES_AT, GENERATION, ID, RULE_SET, stripe};
use super::generations::Generations;
use super::{Schema, TableName, reservations};
use crate::pg::relation::{Access, Range, Sees};
use crate::pg::shared::partition_of;
use crate::pg::{Row, Value, session};

pub const TABLES: [TableName; 3] =
    [TableName::UnloggedCounters, TableName::LoggedCounters, TableName::Reservations];

/// Before every id.
pub const START: Id = Id([0; 16]);

/// What one stretch of a table holds.
pub struct Stretch {
    /// In the order of their stripes.
    pub dead: Vec<Id>,
    /// Where the next stretch starts.
    pub next: Id,
}

pub struct Cleanup<'a> {
    schema: &'a Schema,
    generations: Generations,
    now: Instant,
}

impl<'a> Cleanup<'a> {
    pub fn new(schema: &'a Schema) -> Result<Self> {
        Ok(Self { schema, generations: Generations::load(schema)?, now: session::clock() })
    }

    fn is_dead(&self, row: Row<'_>) -> bool {
        let rule_set = row.text(RULE_SET).unwrap_or_default();
        row.time(EXPIRES_AT).is_some_and(|at| at <= self.now)
            || self.generations.is_dropped(&rule_set, row.int8(GENERATION).unwrap_or(0))
    }

    /// Looks at up to `length` rows, under no lock.
    pub fn survey(&self, table: TableName, after: Id, length: usize) -> Result<Stretch> {
        let (mut stretch, mut seen) = (Stretch { dead: Vec::new(), next: START }, 0);
        self.schema.open(table, Access::Read)?.scan(
            Range::After(Value::Uuid(after)),
            Sees::Newest,
            |found| {
                let id = found.row.uuid(ID).unwrap_or(START);
                stretch.dead.extend(self.is_dead(found.row).then_some(id));
                seen += 1;
                if seen < length {
                    return Ok(ControlFlow::Continue(()));
                }
                stretch.next = id;
                Ok(ControlFlow::Break(()))
            },
        )?;
        stretch.dead.sort_by_cached_key(|&id| partition_of(id));
        Ok(stretch)
    }

    /// Deletes those of the rows that are still dead, and that nobody else is writing.
    pub fn delete(&self, name: TableName, ids: &[Id]) -> Result<()> {
        let table = self.schema.open(name, Access::Write)?;
        let is_reservation = name == TableName::Reservations;
        for &id in ids {
            let lock = if is_reservation { reservations::lock_for(id) } else { stripe(id) };
            if !lock.try_acquire() {
                continue;
            }
            let dead = table.fetch(Value::Uuid(id), Sees::Dirty, |found| {
                Ok((found.writer.is_none() && self.is_dead(found.row)).then_some(found.place))
            })?;
            dead.flatten().inspect(|&place| table.delete(place));
            if is_reservation {
                lock.release();
            }
        }
        Ok(())
    }
}
