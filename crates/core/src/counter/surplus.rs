//! A *surplus* is what a logical subscriber has charged to a counter, beyond what its publisher has.
//!
//! It has only what can be added to the publisher's counter: a window's sums, and lines. That leaves
//! out buckets, whose records say what the whole level is. It is never negative.

use super::delta::{Delta, LevelChange, Replay};
use super::state::{State, Surplus};
use crate::policy::Shape;

impl Surplus {
    /// What becomes of the `earlier` surplus if the subscriber takes the counter from `before` to
    /// `after`. `None` for a shape that has none.
    pub fn grown(
        shape: Shape,
        subscription: u32,
        earlier: Option<Self>,
        (before, after): (Option<&State>, &State),
    ) -> Option<Self> {
        if shape.is_bucket() {
            return None;
        }
        let mut sum = replay_of(shape, subscription, earlier);
        sum.add(Replay::new(shape, Some(after)), 1);
        sum.add(Replay::new(shape, before), -1);
        let state = State { estimates: after.estimates, ..sum.finish()? };
        Some(Self { subscription, state })
    }

    /// The sum of this and an `earlier` one.
    pub(crate) fn after(&self, shape: Shape, earlier: Option<Self>) -> Option<Self> {
        let mut sum = replay_of(shape, self.subscription, earlier);
        sum.add(Replay::new(shape, Some(&self.state)), 1);
        Some(Self { state: sum.finish()?, ..*self })
    }
}

/// It is empty unless the surplus is of this subscription.
fn replay_of(shape: Shape, subscription: u32, surplus: Option<Surplus>) -> Replay {
    let surplus = surplus.filter(|surplus| surplus.subscription == subscription);
    Replay::new(shape, surplus.as_ref().map(|surplus| &surplus.state))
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
