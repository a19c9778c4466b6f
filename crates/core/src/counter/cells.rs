//! The queue of cells in which a window or quota keeps its charges.

use std::iter;

use crate::error::Result;
use crate::time::Instant;

/// The charges that stop counting at one instant, in millionths. Packed, as there are many.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, packed(8))]
pub struct Cell {
    pub(crate) expires_at: Instant,
    /// What is final.
    pub(crate) kept: i128,
    /// What open transactions hold.
    pub(crate) held: i128,
}

impl Cell {
    pub(crate) fn total(&self) -> i128 {
        self.kept + self.held
    }
}

/// A queue of cells, in order of expiry. A reference `R` stays good until its cell is popped,
/// and finds nothing afterwards, so a commit can reach its cells without a search.
pub trait Cells<R> {
    fn count(&self) -> usize;
    fn front(&self) -> Option<R>;
    fn back(&self) -> Option<R>;
    fn after(&self, cell: R) -> Option<R>;
    fn get(&self, cell: R) -> Option<Cell>;
    fn set(&mut self, cell: R, value: Cell);
    /// Fails, with nothing changed, when memory is full.
    fn push(&mut self, value: Cell) -> Result<R>;
    fn pop(&mut self);
}

impl<R: Copy> dyn Cells<R> + '_ {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (R, Cell)> {
        iter::successors(self.front(), |&cell| self.after(cell))
            .map_while(|cell| Some((cell, self.get(cell)?)))
    }

    pub(crate) fn last(&self) -> Option<(R, Cell)> {
        let back = self.back()?;
        Some((back, self.get(back)?))
    }
}
