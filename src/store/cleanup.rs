//! Deleting rows that have expired, or whose rule set has been dropped or rule cleared.
//!
//! An index on the expiry would stop HOT updates. Instead the primary key is walked round and
//! round. Ids are digests, so each stretch is a fair sample of how much of the table is dead.

use std::ops::ControlFlow;

use rate_limit_core::{Id, Result};

use super::columns::{self, EXPIRES_AT, FIRST_ID, GENERATION, RULE, RULE_SET, stripe};
use super::generations::Generations;
use super::reservations;
use super::rule_identity::SetName;
use super::schema::{Schema, TableName};
use crate::pg::relation::{Access, Range, Sees};
use crate::pg::{Row, Value, session};

pub const TABLES: [TableName; 3] =
    [TableName::UnloggedCounters, TableName::LoggedCounters, TableName::Reservations];

pub struct Stretch {
    pub deleted: usize,
    /// Where the next stretch starts.
    pub next: Id,
}

/// Looks at up to `length` rows after an id, and deletes the dead ones that nobody is writing.
/// Does nothing if the table is locked.
pub fn clean(
    schema: &Schema,
    name: TableName,
    generations: &Generations,
    after: Id,
    length: usize,
) -> Result<Stretch> {
    let Some(table) = schema.try_open(name, Access::Write) else {
        return Ok(Stretch { deleted: 0, next: after });
    };
    let now = session::clock();
    let is_reservation = name == TableName::Reservations;
    let is_dead = |row: Row<'_>| {
        if row.time(EXPIRES_AT).is_some_and(|at| at <= now) {
            return true;
        }
        let name = &row.text(RULE_SET).unwrap_or_default();
        let set = SetName { name, generation: row.int8(GENERATION).unwrap_or(0) };
        if is_reservation {
            return generations.name_of(set).is_none();
        }
        generations.is_obsolete(set, &row.text(RULE).unwrap_or_default())
    };
    let (mut dead, mut seen, mut stretch) = (Vec::new(), 0, Stretch { deleted: 0, next: FIRST_ID });
    table.scan(Range::After(after), Sees::Newest, |found| {
        dead.extend(is_dead(found.row).then(|| columns::id(found.row)));
        seen += 1;
        if seen < length {
            return Ok(ControlFlow::Continue(()));
        }
        stretch.next = columns::id(found.row);
        Ok(ControlFlow::Break(()))
    })?;
    for id in dead {
        let lock = if is_reservation { reservations::lock_for(id) } else { stripe(id) };
        if !lock.try_acquire() {
            continue;
        }
        let still_dead = table.fetch(Value::Uuid(id), Sees::Dirty, |found| {
            Ok((found.writer.is_none() && !found.is_locked() && is_dead(found.row))
                .then_some(found.place))
        })?;
        if let Some(place) = still_dead.flatten() {
            place.delete();
            stretch.deleted += 1;
        }
        if is_reservation {
            lock.release();
        }
    }
    Ok(stretch)
}
