//! A *surplus* is what a logical subscriber has charged to a counter, beyond what its publisher has.
//!
//! It has only what can be added to the publisher's counter: plain sums, top-ups and revocations.
//! That leaves out buckets, whose records say what the whole level is.
//!
//! Settling a publisher's estimate can make it negative. A refund or a reset takes it to 0 at most,
//! from either side, since the publisher may make the same one.

use std::collections::BTreeMap;
use std::ops::Range;

use super::delta::{Delta, LevelChange, Replay};
use super::state::{State, Surplus};
use crate::line::{Item, Posting};
use crate::policy::Shape;
use crate::terms::CreditSource;
use crate::time::Instant;

/// What a subscriber's commits have given back by settling, for each cell of a window.
#[derive(Default)]
pub struct Settled {
    by_cell: BTreeMap<Instant, i128>,
    /// One of them has given something back in another way.
    is_refunded: bool,
}

impl Settled {
    pub fn note(&mut self, delta: &Delta) {
        let LevelChange::Window(steps) = &delta.change else { return };
        for &(expires_at, add, _) in steps.iter().filter(|&&(_, add, _)| add < 0) {
            self.is_refunded |= !delta.settles;
            let sum = self.by_cell.entry(expires_at).or_default();
            *sum = sum.saturating_sub(add);
        }
    }
}

impl Surplus {
    /// What becomes of the `earlier` surplus if the subscriber takes the counter from `before` to
    /// `after`. `None` if nothing is left of it.
    pub fn grown(
        shape: Shape,
        subscription: u32,
        earlier: Option<Self>,
        (before, after): (Option<&State>, &State),
        Settled { by_cell: mut settled, is_refunded }: Settled,
    ) -> Option<Self> {
        if shape.is_bucket() {
            return None;
        }
        let (mut plus, mut minus) = sides(shape, subscription, earlier);
        if is_refunded {
            minus.cells.clear();
            settled.clear();
        }
        for (&expires_at, &amount) in &minus.cells {
            let sum = settled.entry(expires_at).or_default();
            *sum = sum.saturating_add(amount);
        }
        let estimates = after.estimates;
        let (mut before, mut after) = (Replay::new(shape, before), Replay::new(shape, Some(after)));
        // A fact that has gone into the account's opening here is still news to the publisher.
        before
            .lines
            .retain(|label, line| line.item == Item::Slots || after.lines.contains_key(label));
        after.lines.retain(|_, line| adds_up(line));
        plus.add(after, 1);
        minus.add(before, 1);
        cancel(&mut plus, &mut minus);
        minus.cells.retain(|expires_at, amount| settled.get(expires_at) >= Some(amount));
        let state = State { estimates, ..plus.finish()? };
        Self::unless_empty(shape, subscription, state, minus.finish()?)
    }

    /// The sum of this and an `earlier` one.
    pub(crate) fn after(&self, shape: Shape, earlier: Option<Self>) -> Option<Self> {
        let (mut plus, mut minus) = sides(shape, self.subscription, earlier);
        plus.add(Replay::new(shape, Some(&self.state)), 1);
        minus.add(Replay::new(shape, self.returned.as_ref()), 1);
        cancel(&mut plus, &mut minus);
        Self::unless_empty(shape, self.subscription, plus.finish()?, minus.finish()?)
    }

    fn unless_empty(
        shape: Shape,
        subscription: u32,
        state: State,
        returned: State,
    ) -> Option<Self> {
        let returned = returned.expires_at(shape).map(|_| returned);
        let surplus = Self { subscription, state, returned };
        (surplus.expires_at(shape).is_some() || surplus.state.estimates.is_some())
            .then_some(surplus)
    }

    /// See [`State::expires_at`].
    pub fn expires_at(&self, shape: Shape) -> Option<Instant> {
        self.state.expires_at(shape).max(self.returned.as_ref().and_then(|it| it.expires_at(shape)))
    }
}

/// What a surplus adds and what it takes away, if it is of this subscription.
fn sides(shape: Shape, subscription: u32, surplus: Option<Surplus>) -> (Replay, Replay) {
    let surplus = surplus.filter(|surplus| surplus.subscription == subscription);
    let (state, returned) = surplus.map(|surplus| (surplus.state, surplus.returned)).unzip();
    (Replay::new(shape, state.as_ref()), Replay::new(shape, returned.flatten().as_ref()))
}

/// Takes from each side what the other has too. No line is ever negative.
fn cancel(plus: &mut Replay, minus: &mut Replay) {
    let added = plus.clone();
    plus.add(minus.clone(), -1);
    minus.add(added, -1);
    minus.lines.clear();
}

/// Other lines sum up what came before them, or wipe it.
fn adds_up(line: &Posting) -> bool {
    use Item::{Charges, InUse, Return, Revocation, Slots, TopUp};
    matches!(line.item, Slots | Charges { .. } | Return(_) | TopUp(_) | Revocation(_) | InUse)
}

/// The id of a line's top-up, and when that is granted and expires.
fn payment(line: &Posting) -> Option<([u8; 16], Range<Instant>)> {
    let (grant, granted) = match line.item {
        Item::TopUp(grant) => (grant, line.label.position),
        Item::Credit { grant, granted, .. } => (grant, granted),
        _ => return None,
    };
    let CreditSource::TopUp(id) = grant.source else { return None };
    Some((id, granted.at..grant.expires_at))
}

impl Replay {
    /// Leaves out the top-ups that `other` has too. An id can be used again once it has expired.
    pub(super) fn leave_out_payments_of(&mut self, other: &Self) {
        let known: BTreeMap<_, _> = other.lines.values().filter_map(payment).collect();
        let is_known = |(id, ours): ([u8; 16], Range<Instant>)| {
            known.get(&id).is_some_and(|theirs| ours.start < theirs.end && theirs.start < ours.end)
        };
        self.lines.retain(|_, line| !payment(line).is_some_and(is_known));
    }
}

impl Delta {
    /// The change that adds a row's surplus to whatever it finds.
    pub fn of_surplus(surplus: Surplus, row: &State) -> Self {
        Self {
            at: surplus.state.at,
            estimates: surplus.state.estimates,
            change: LevelChange::Surplus(Box::new(surplus)),
            wiped: 0,
            settles: false,
            cover: row.cover,
            has_debt: row.has_debt(),
            attempts: Vec::new(),
        }
    }

    pub(crate) fn surplus(&self) -> Option<&Surplus> {
        match &self.change {
            LevelChange::Surplus(surplus) => Some(surplus),
            _ => None,
        }
    }
}
