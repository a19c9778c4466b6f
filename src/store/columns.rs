//! What the tables of counters, the journal and the table of reservations have in common.

use rate_limit_core::rule::Storage;
use rate_limit_core::{Id, Identity, Shape};

use crate::pg::lock::Lock;
use crate::pg::relation::Sees;
use crate::pg::{Row, Value, session};
use crate::shmem::partition_of;

pub(super) const ID: usize = 0;
/// The journal has its sequence number here.
pub(super) const EXPIRES_AT: usize = 1;
pub(super) const GENERATION: usize = 2;
pub(super) const RULE_SET: usize = 3;
pub(super) const RULE: usize = 4;
const KEY: usize = 5;
pub const STATE: usize = 6;

/// Before every id.
pub const FIRST_ID: Id = Id([0; 16]);

/// A stripe is the rows of one partition of shared memory, so a batch from one partition needs one
/// lock.
pub fn stripe(id: Id) -> Lock {
    Lock::Stripe(partition_of(id))
}

/// A snapshot would take predicate locks under SERIALIZABLE. A standby has none of those, and there
/// a row can change with no entry to show for it.
pub(super) fn sees() -> Sees {
    if session::in_recovery() { Sees::Snapshot } else { Sees::Newest }
}

pub fn id(row: Row<'_>) -> Id {
    row.uuid(ID).unwrap_or(FIRST_ID)
}

/// A row of counters, or a record of the journal.
pub(super) fn values<'a>(
    id: Id,
    second: Value<'a>,
    identity: &Identity<'a>,
    state: &'a [u8],
) -> [Value<'a>; 7] {
    [
        Value::Uuid(id),
        second,
        Value::Int8(identity.generation),
        Value::Text(identity.rule_set),
        Value::Text(identity.rule),
        Value::Text(identity.key),
        Value::Bytes(state),
    ]
}

/// Reads back the identity in such a row, given the parts of it that are in its state.
pub fn with_identity<T>(
    row: Row<'_>,
    (shape, first_storage): (Shape, Storage),
    body: impl FnOnce(Identity<'_>) -> T,
) -> T {
    let text = |column| row.text(column).unwrap_or_default();
    let (rule_set, rule, key) = (&text(RULE_SET), &text(RULE), &text(KEY));
    let generation = row.int8(GENERATION).unwrap_or(0);
    body(Identity { rule_set, generation, rule, key, shape, first_storage })
}
