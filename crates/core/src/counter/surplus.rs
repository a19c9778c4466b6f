//! A *surplus* is what a logical subscriber has used of a counter, beyond what its publisher has.

use super::delta::{Delta, LevelChange, Replay};
use super::state::State;
use crate::line::{Item, Label, Posting};
use crate::policy::Shape;

/// What becomes of a surplus if the subscriber takes the counter from `before` to `after`. `None`
/// if nothing is left of it.
pub fn grow(
    shape: Shape,
    surplus: Option<&State>,
    before: Option<&State>,
    after: &State,
) -> Option<State> {
    let (mut sum, mut after) = (Replay::new(shape, surplus), Replay::new(shape, Some(after)));
    let mut before = Replay::new(shape, before);
    // A fact that has gone into the account's opening here is still news to the publisher.
    before.lines.retain(|label, line| line.item == Item::Slots || after.lines.contains_key(label));
    after.lines.retain(|_, line| is_additive(line));
    sum.add(after, 1);
    sum.add(before, -1);
    sum.finish().filter(|sum| sum.expires_at(shape).is_some())
}

/// The other lines sum up what came before them, and so would repeat the publisher's usage.
fn is_additive(line: &Posting) -> bool {
    let is_fact = line.label >= Label::FIRST_FACT && !matches!(line.item, Item::Carried(_));
    is_fact || line.item == Item::Slots
}

impl Delta {
    /// The change that adds a surplus to whatever it finds.
    pub fn of_surplus(surplus: State) -> Self {
        let change = LevelChange::Surplus(surplus.level);
        Self { at: surplus.at, change, estimates: None, wiped: 0, cover: None }
    }

    pub(crate) fn surplus(&self) -> Option<State> {
        let LevelChange::Surplus(level) = &self.change else { return None };
        Some(State { at: self.at, level: level.clone(), estimates: None, cover: None })
    }
}
