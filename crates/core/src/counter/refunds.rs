//! What an open transaction's refunds take off a window, for that transaction alone.
//!
//! A refund counts for others only once it has committed. This index lets its own transaction see
//! it without going through all of its earlier steps on each call.

use std::collections::BTreeMap;

use super::cells::{Cell, Cells};
use super::change::Change;
use crate::time::Instant;

/// How often a window has been charged, and how many transactions have committed a refund on it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Versions {
    pub charges: u32,
    pub refunds: u32,
}

#[derive(Debug, Clone, Copy, Default)]
struct Own {
    charged: i128,
    refunded: i128,
}

#[derive(Debug)]
pub(super) struct Refunds<R> {
    cells: BTreeMap<R, Own>,
    /// The sum of what is refunded.
    pub total: i128,
    /// The window's versions when this was last right. Another transaction's refund may take what
    /// ours would have, and its charge may fill a cell that was empty for us.
    pub versions: Versions,
    /// For this transaction, all cells that expire later are empty.
    pub charged_until: Instant,
}

impl<R: Copy + Ord> Refunds<R> {
    pub fn new(
        steps: impl Iterator<Item = (R, Change)>,
        cells: &impl Cells<Ref = R>,
        versions: Versions,
    ) -> Self {
        let mut refunds =
            Self { cells: BTreeMap::new(), total: 0, versions, charged_until: Instant::MAX };
        for (at, change) in steps {
            if let Some(cell) = cells.get(at) {
                refunds.add(at, &cell, &change);
            }
        }
        refunds
    }

    pub fn add(&mut self, at: R, cell: &Cell, change: &Change) {
        let before = self.refundable(at, cell);
        let refunded = before + change.gross - change.apply(before, 1);
        let own = self.cells.entry(at).or_default();
        own.charged += change.gross;
        own.refunded += refunded;
        self.total += refunded;
    }

    pub fn forget_expired(&mut self, cells: &impl Cells<Ref = R>) {
        while let Some(first) = self.cells.first_entry()
            && cells.get(*first.key()).is_none()
        {
            self.total -= first.remove().refunded;
        }
    }

    pub fn refunded(&self, at: R) -> i128 {
        self.cells.get(&at).map_or(0, |own| own.refunded)
    }

    /// What will be final of a cell once this transaction has committed.
    pub fn refundable(&self, at: R, cell: &Cell) -> i128 {
        cell.kept + self.cells.get(&at).map_or(0, |own| own.charged - own.refunded)
    }
}
