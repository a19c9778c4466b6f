//! The rows of reservations.
//!
//! A row is read and written under a lock that is let go straight afterwards, so a transaction can
//! settle any number of them. Whoever then finds the row changed by an open transaction waits for
//! that to end, and looks again. No snapshot is involved, so no isolation level makes this fail.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use rate_limit_core::reservation::Reservation;
use rate_limit_core::{Id, Result, encoding};

use super::columns::{self, GENERATION, RULE_SET};
use super::rule_identity::SetName;
use super::schema::{Schema, TableName};
use crate::pg::lock::{self, Lock};
use crate::pg::relation::{Access, Place, Range, Relation, Sees};
use crate::pg::{Row, Value, session};

const STATE: usize = 4;

pub struct ReservationRow {
    pub rule_set: String,
    pub generation: i64,
    pub reservation: Reservation,
}

impl ReservationRow {
    pub fn new(set: SetName<'_>, reservation: Reservation) -> Self {
        Self { rule_set: set.name.to_owned(), generation: set.generation, reservation }
    }

    pub fn set(&self) -> SetName<'_> {
        SetName { name: &self.rule_set, generation: self.generation }
    }
}

pub(super) fn lock_for(id: Id) -> Lock {
    Lock::Reservation(u32::from_be_bytes([id.0[0], id.0[1], id.0[2], id.0[3]]))
}

/// The one place for a reservation's row, which may be empty.
pub struct RowSlot<'a> {
    table: &'a Relation,
    id: Id,
    old: Option<Place<'a>>,
}

impl RowSlot<'_> {
    pub fn put(self, row: &ReservationRow) {
        write(self.table, self.old, self.id, row);
    }

    /// Adds a row under an id that nobody else can be writing.
    pub fn put_other(&self, id: Id, row: &ReservationRow) {
        write(self.table, None, id, row);
    }
}

fn write(table: &Relation, old: Option<Place<'_>>, id: Id, row: &ReservationRow) {
    table.put(
        old,
        &[
            Value::Uuid(id),
            Value::Time(row.reservation.forgotten_at()),
            Value::Int8(row.generation),
            Value::Text(&row.rule_set),
            Value::Bytes(&encoding::seal(&row.reservation)),
        ],
    );
}

/// Runs `body` as the only one at work on this reservation.
pub fn with<T>(
    schema: &Schema,
    id: Id,
    body: impl FnOnce(Option<ReservationRow>, RowSlot<'_>) -> Result<T>,
) -> Result<T> {
    with_all(schema, &BTreeSet::from([id]), |mut found| {
        let (row, slot) = found.pop().expect("each id has a slot");
        body(row, slot)
    })
}

/// The same for several, which `body` gets in order. No lock is held while a transaction is waited for.
pub fn with_all<T>(
    schema: &Schema,
    ids: &BTreeSet<Id>,
    body: impl FnOnce(Vec<(Option<ReservationRow>, RowSlot<'_>)>) -> Result<T>,
) -> Result<T> {
    let table = schema.open(TableName::Reservations, Access::Write)?;
    let release = || ids.iter().for_each(|&id| lock_for(id).release());
    loop {
        let (mut rows, mut writer) = (Vec::new(), None);
        for &id in ids {
            lock_for(id).acquire();
            let found = table.fetch(Value::Uuid(id), Sees::Dirty, |found| {
                Ok((found.writer, (read(found.row)?, found.place)))
            })?;
            writer = writer.or(found.as_ref().and_then(|(writer, _)| *writer));
            let (row, old) = found.map(|(_, found)| found).unzip();
            rows.push((row, RowSlot { table: &table, id, old }));
        }
        let Some(writer) = writer else {
            let result = body(rows)?;
            release();
            return Ok(result);
        };
        release();
        lock::wait_for_transaction(writer);
    }
}

/// A row as it has committed, or as this transaction has left it. Waits for nobody.
pub fn get(schema: &Schema, id: Id) -> Result<Option<ReservationRow>> {
    let table = schema.open(TableName::Reservations, Access::Read)?;
    table.fetch(Value::Uuid(id), Sees::Newest, |found| read(found.row))
}

fn read(row: Row<'_>) -> Result<ReservationRow> {
    Ok(ReservationRow {
        rule_set: row.text(RULE_SET).unwrap_or_default().into_owned(),
        generation: row.int8(GENERATION).unwrap_or(0),
        reservation: encoding::open(row.bytes(STATE).unwrap_or_default())?,
    })
}

/// Deletes the reservations that `chosen` picks, and returns how many. A corrupt one is passed over.
pub fn delete(schema: &Schema, chosen: impl Fn(&ReservationRow) -> bool) -> Result<usize> {
    let mut ids = BTreeSet::new();
    schema.open(TableName::Reservations, Access::Read)?.scan(Range::All, Sees::Dirty, |found| {
        session::check_for_interrupts();
        ids.extend(read(found.row).is_ok_and(|row| chosen(&row)).then(|| columns::id(found.row)));
        Ok(ControlFlow::Continue(()))
    })?;
    let mut deleted = 0;
    for id in ids {
        with(schema, id, |_, slot| {
            if let Some(old) = slot.old {
                old.delete();
                deleted += 1;
            }
            Ok(())
        })?;
    }
    Ok(deleted)
}
