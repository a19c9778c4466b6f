//! The level of a counter that keeps labelled amounts: concurrency slots, credit and history.
//!
//! A tally is a list of lines in no order. Each line takes two cells, its heading and its amount.
//! Changes are plain sums, so they commute. An empty line is free for the next label.

use std::iter;

use serde::{Deserialize, Serialize};

use super::cells::{Cell, Cells};
use super::change::Change;
use crate::amount::Amount;
use crate::time::{Instant, NEVER};

/// What a line counts. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Item {
    /// The slots of the reservation `subject`, until `end`.
    Reserved,
    /// Slots held by transactions. A commit frees them, just as a rollback does.
    Held,
    /// Credit that expires at `subject`.
    Granted,
    /// Such credit, spent in the period that ends at `end`.
    Spent,
    /// What has come back of that.
    Returned,
    /// All that was charged in the period from `subject` to `end`.
    Used,
    /// The part of that which credit paid for.
    CreditUsed,
}

impl Item {
    const ALL: [Self; 7] = {
        use Item::{CreditUsed, Granted, Held, Reserved, Returned, Spent, Used};
        [Reserved, Held, Granted, Spent, Returned, Used, CreditUsed]
    };
}

/// Tells one line from another. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Label {
    pub end: Instant,
    pub subject: i64,
    pub item: Item,
}

/// A label, with what the line's latest charge said of it. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Heading {
    pub label: Label,
    pub expires_at: Instant,
    pub limit: Option<Amount>,
}

impl Heading {
    pub fn new(item: Item, subject: i64, end: Instant, expires_at: Instant) -> Self {
        Self { label: Label { end, subject, item }, expires_at, limit: None }
    }

    pub(super) fn is_sound(&self) -> bool {
        [self.label.end, self.expires_at].iter().all(|at| (0..=NEVER).contains(at))
            && (self.label.item == Item::Reserved || (-NEVER..=NEVER).contains(&self.label.subject))
            && self.limit.is_none_or(Amount::is_sound)
    }

    /// An instant leaves the lowest three of 64 bits for the item.
    pub(super) fn to_cell(self) -> Cell {
        let Label { end, subject, item } = self.label;
        Cell {
            expires_at: self.expires_at,
            kept: self.limit.map_or(-1, |limit| limit.0),
            held: i128::from(subject) << 64 | i128::from(end) << 3 | item as i128,
        }
    }

    fn from_cell(Cell { expires_at, kept, held }: Cell) -> Self {
        let item = Item::ALL[(held & 7) as usize];
        let label = Label { end: held as i64 >> 3, subject: (held >> 64) as i64, item };
        Self { label, expires_at, limit: (kept >= 0).then_some(Amount(kept)) }
    }
}

/// A line as one transaction sees it, in millionths.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Line {
    pub heading: Heading,
    /// What is final, with this transaction's own changes.
    pub sure: i128,
    /// The same, with what other transactions may yet add.
    pub most: i128,
    /// This transaction's own changes.
    pub own: i128,
}

/// A line where it is kept. `at` is the cell of its amount.
#[derive(Clone, Copy)]
pub(super) struct Row<R> {
    pub at: R,
    pub heading: Heading,
    pub amount: Cell,
}

pub(super) fn row<C: Cells>(cells: &C, at: C::Ref) -> Option<Row<C::Ref>> {
    let heading = Heading::from_cell(cells.get(cells.before(at)?)?);
    Some(Row { at, heading, amount: cells.get(at)? })
}

/// Every line, newest first. When memory ran out, the last heading may have no amount yet.
pub(super) fn rows<C: Cells>(cells: &C) -> impl Iterator<Item = Row<C::Ref>> {
    let is_whole = cells.count().is_multiple_of(2);
    let last = cells.back().and_then(|back| if is_whole { Some(back) } else { cells.before(back) });
    iter::successors(last, |&at| cells.before(cells.before(at)?)).map_while(|at| row(cells, at))
}

pub(super) fn find<C: Cells>(cells: &C, label: Label) -> Option<Row<C::Ref>> {
    rows(cells).find(|row| row.heading.label == label && row.amount.total() > 0)
}

pub(super) fn set_heading<C: Cells>(cells: &mut C, at: C::Ref, heading: Heading) {
    cells.before(at).inspect(|&before| cells.set(before, heading.to_cell()));
}

/// Drops the lines at the front that have expired or are empty.
pub(super) fn prune<C: Cells>(cells: &mut C, now: Instant) {
    while let Some(first) = cells.front().and_then(|front| row(cells, cells.after(front)?))
        && (first.heading.expires_at <= now || first.amount.total() == 0)
    {
        cells.pop();
        cells.pop();
    }
}

/// Ends a step, which is final if `commits`. Neither allocates nor fails.
pub(super) fn finish<C: Cells>(cells: &mut C, at: C::Ref, change: &Change, commits: bool) {
    if let Some(Row { heading, mut amount, .. }) = row(cells, at) {
        amount.held -= change.gross;
        if commits && heading.label.item != Item::Held {
            amount.kept = (amount.kept + change.add).max(0);
        }
        cells.set(at, amount);
    }
}
