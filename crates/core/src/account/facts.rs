//! Putting an account's lines together into facts.

use std::iter::Peekable;

use crate::line::{Carried, Item, Part, Position, Seen, SurplusTerms};
use crate::terms::PeriodKey;

/// The lines at one position.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fact {
    pub position: Position,
    /// There is none if something comes back of a segment that is in the opening by now.
    pub main: Option<Seen>,
    /// The period of which something has come back.
    pub period: Option<PeriodKey>,
    /// How much has come back for sure, and how much may.
    pub sure_back: i128,
    pub most_back: i128,
    /// The part of `most_back` that refunds take of the newest charges.
    pub refunded: i128,
}

impl Fact {
    /// Whether no other transaction's rollback can take it away.
    pub fn is_sure(&self) -> bool {
        self.main.is_some_and(|main| main.sure > 0)
    }

    pub fn carried(&self) -> Option<Carried> {
        match self.main?.item {
            Item::Carried(carried) => Some(carried),
            _ => None,
        }
    }

    pub fn surplus(&self) -> Option<SurplusTerms> {
        match self.main?.item {
            Item::Surplus(terms) => Some(terms),
            _ => None,
        }
    }

    /// Whether a surplus line has given way to the sum. A refund of one is on another part.
    pub fn is_withdrawn(&self) -> bool {
        self.sure_back > self.refunded
    }

    /// The most that a segment's charges can come to.
    pub fn net(&self) -> i128 {
        (self.main.map_or(0, |main| main.most) - self.sure_back).max(0)
    }

    /// What can be taken back of a segment, whether or not other transactions commit.
    pub fn returnable(&self) -> i128 {
        let left = |main: Seen| (main.sure - self.sure_back).min(main.most - self.most_back);
        self.main.map_or(0, left).max(0)
    }
}

/// The facts of lines that come in order, forward or backward.
pub(crate) struct Facts<I: Iterator>(Peekable<I>);

impl<I: Iterator<Item = Seen>> Facts<I> {
    pub fn new(lines: I) -> Self {
        Self(lines.peekable())
    }
}

impl<I: Iterator<Item = Seen>> Iterator for Facts<I> {
    type Item = Fact;

    fn next(&mut self) -> Option<Fact> {
        let position = self.0.peek()?.label.position;
        let mut fact =
            Fact { position, main: None, period: None, sure_back: 0, most_back: 0, refunded: 0 };
        while let Some(line) = self.0.next_if(|line| line.label.position == position) {
            let Item::Return(period) = line.item else {
                // An outcome may include its own transaction's charges, so no other goes by it.
                if line.label.part != Part::Outcome {
                    fact.main.get_or_insert(line);
                } else if line.sure > 0 {
                    fact.main = Some(line);
                }
                continue;
            };
            fact.period = Some(period);
            fact.sure_back += line.sure;
            fact.most_back += line.most;
            if line.label.part == Part::Refunded {
                fact.refunded = line.most;
            }
        }
        Some(fact)
    }
}
