//! The rows that keep an event's id.
//!
//! They are closed reservations. So a second delivery waits for the first, as on any unique key, and
//! goes ahead if that rolls back.
//!
//! Each rule that says whose the event is has a row of its own, for its key. So no edit of another
//! rule, and no other way to the same rule, makes the event new for it. The charges of all other
//! rules are kept in one of those rows.

use std::collections::BTreeMap;
use std::ptr;

use rate_limit_core::reservation::Charge;
use rate_limit_core::{Id, Result, encoding};

use crate::engine::clock::Clock;
use crate::engine::member::Member;
use crate::pg::Jsonb;
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow, RowSlot};

/// A rule and key under which an event may have a row.
pub(super) struct Place<'a> {
    pub member: &'a Member,
    pub key: String,
}

impl<'a> Place<'a> {
    /// Those of the rules whose key the context gives, by the ids of their rows.
    pub fn all(
        members: impl Iterator<Item = &'a Member>,
        context: &Jsonb<'_>,
        event: &str,
    ) -> BTreeMap<Id, Self> {
        let place = |member: &'a Member| {
            let key = member.rule.key(context).ok()?;
            let name = ("event", member.identity.set(), &member.identity.rule, &key, event);
            Some((Id::of(&encoding::encode(&name, Vec::new())), Self { member, key }))
        };
        members.filter_map(place).collect()
    }
}

pub(super) struct Found<'a, 'table> {
    pub place: Place<'a>,
    /// One whose time is over is left out.
    pub row: Option<ReservationRow>,
    pub slot: RowSlot<'table>,
}

impl Found<'_, '_> {
    /// Whether this has a row that is the rule's own, or that has its charge.
    pub fn knows(&self, member: &Member, key: &str) -> bool {
        let is_its =
            |charge: &Charge| charge.key == key && member.identity.is_rule_of(&charge.identity());
        self.row.as_ref().is_some_and(|row| {
            ptr::eq(self.place.member, member) || row.reservation.charges.iter().any(is_its)
        })
    }
}

/// Runs `body` as the only one at work on the event in these places.
pub(super) fn with_places<'a, T>(
    places: BTreeMap<Id, Place<'a>>,
    clock: Clock,
    body: impl FnOnce(Vec<Found<'a, '_>>) -> Result<T>,
) -> Result<T> {
    let ids = places.keys().copied().collect();
    reservations::with_all(&Schema::current()?, &ids, |rows| {
        let found = places.into_values().zip(rows).map(|(place, (row, slot))| {
            let row = row.filter(|row| clock.now() < row.reservation.expires_at);
            Found { place, row, slot }
        });
        body(found.collect())
    })
}
