//! A *surplus* is what a logical subscriber has charged to a counter, beyond what its publisher has.
//!
//! It has only what is a plain sum, and so cannot count twice when it is added to the publisher's
//! counter. That leaves out buckets, whose records say what the whole level is.

use super::delta::{Delta, LevelChange, Replay};
use super::state::{State, Surplus};
use crate::line::{Item, Posting};
use crate::policy::Shape;

impl Surplus {
    /// What becomes of the `earlier` surplus if the subscriber takes the counter from `before` to
    /// `after`. `None` if nothing is left of it.
    pub fn grown(
        shape: Shape,
        subscription: u32,
        earlier: Option<Self>,
        before: Option<&State>,
        after: &State,
    ) -> Option<Self> {
        let earlier = earlier.filter(|earlier| earlier.subscription == subscription);
        if shape.is_bucket() {
            return None;
        }
        let mut sum = Replay::new(shape, earlier.as_ref().map(|earlier| &earlier.state));
        let now = after.at;
        let (mut before, mut after) = (Replay::new(shape, before), Replay::new(shape, Some(after)));
        // The publisher's counter would honour no receipt, so an estimate counts once it is settled.
        before.leave_out_estimates(now);
        after.leave_out_estimates(now);
        // A fact that has gone into the account's opening here is still news to the publisher.
        before
            .lines
            .retain(|label, line| line.item == Item::Slots || after.lines.contains_key(label));
        after.lines.retain(|_, line| is_usage(line));
        sum.add(after, 1);
        sum.add(before, -1);
        let state = sum.finish().filter(|sum| sum.expires_at(shape).is_some())?;
        Some(Self { subscription, state })
    }
}

/// Other lines sum up what came before them, or are of what both sides may do, such as a top-up.
fn is_usage(line: &Posting) -> bool {
    matches!(line.item, Item::Slots | Item::Charges { .. } | Item::Return(_))
}

impl Delta {
    /// The change that adds a surplus to whatever it finds.
    pub fn of_surplus(surplus: Surplus) -> Self {
        let (at, change) = (surplus.state.at, LevelChange::Surplus(Box::new(surplus)));
        Self { at, change, estimates: None, wiped: 0, cover: None, attempts: Vec::new() }
    }

    pub(crate) fn surplus(&self) -> Option<&Surplus> {
        match &self.change {
            LevelChange::Surplus(surplus) => Some(surplus),
            _ => None,
        }
    }
}
