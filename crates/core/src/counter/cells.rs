//! The queue of cells in which a window or quota keeps its charges.

use std::collections::VecDeque;
use std::iter;

use super::lines::{LineMap, Lines};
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
    pub fn expires_at(&self) -> Instant {
        self.expires_at
    }

    pub(crate) fn total(&self) -> i128 {
        self.kept + self.held
    }
}

/// A queue of cells, in order of expiry. A reference stays good until its cell is popped,
/// and finds nothing afterwards, so a commit can reach its cells without a search. References
/// sort in the order of their cells.
///
/// A tally has lines instead, which are reached from here too.
pub trait Cells {
    type Ref: Copy + Ord;
    type Lines: Lines;

    fn lines(&self) -> &Self::Lines;
    fn lines_mut(&mut self) -> &mut Self::Lines;

    fn count(&self) -> usize;
    fn front(&self) -> Option<Self::Ref>;
    fn back(&self) -> Option<Self::Ref>;
    fn after(&self, cell: Self::Ref) -> Option<Self::Ref>;
    fn before(&self, cell: Self::Ref) -> Option<Self::Ref>;
    /// The first cell that expires at this instant or later, found without walking the queue.
    fn first_from(&self, expires_at: Instant) -> Option<Self::Ref>;
    fn get(&self, cell: Self::Ref) -> Option<Cell>;
    fn set(&mut self, cell: Self::Ref, value: Cell);
    /// Fails, with nothing changed, when memory is full.
    fn push(&mut self, value: Cell) -> Result<Self::Ref>;
    fn pop(&mut self);

    fn iter(&self) -> impl Iterator<Item = (Self::Ref, Cell)> {
        // Unlike `successors`, this does not look for a cell until it is wanted.
        let mut last = None;
        iter::from_fn(move || {
            let cell = *last.insert(last.map_or_else(|| self.front(), |last| self.after(last))?);
            Some((cell, self.get(cell)?))
        })
    }

    /// From `start` toward the front.
    fn iter_back(&self, start: Option<Self::Ref>) -> impl Iterator<Item = (Self::Ref, Cell)> {
        iter::successors(start, |&cell| self.before(cell))
            .map_while(|cell| Some((cell, self.get(cell)?)))
    }

    fn last(&self) -> Option<(Self::Ref, Cell)> {
        let back = self.back()?;
        Some((back, self.get(back)?))
    }
}

/// Cells in a process's own memory. A reference is the number of cells that were pushed before.
#[derive(Debug, Default)]
pub struct CellQueue {
    cells: VecDeque<Cell>,
    popped: usize,
    lines: LineMap,
}

impl Cells for CellQueue {
    type Ref = usize;
    type Lines = LineMap;

    fn lines(&self) -> &LineMap {
        &self.lines
    }

    fn lines_mut(&mut self) -> &mut LineMap {
        &mut self.lines
    }

    fn count(&self) -> usize {
        self.cells.len()
    }

    fn front(&self) -> Option<usize> {
        self.cells.front().map(|_| self.popped)
    }

    fn back(&self) -> Option<usize> {
        self.cells.back().map(|_| self.popped + self.cells.len() - 1)
    }

    fn after(&self, cell: usize) -> Option<usize> {
        self.get(cell + 1).map(|_| cell + 1)
    }

    fn before(&self, cell: usize) -> Option<usize> {
        cell.checked_sub(1).filter(|&before| self.get(before).is_some())
    }

    fn first_from(&self, expires_at: Instant) -> Option<usize> {
        let index = self.cells.partition_point(|cell| cell.expires_at < expires_at);
        (index < self.cells.len()).then_some(self.popped + index)
    }

    fn get(&self, cell: usize) -> Option<Cell> {
        self.cells.get(cell.checked_sub(self.popped)?).copied()
    }

    fn set(&mut self, cell: usize, value: Cell) {
        if let Some(cell) = cell.checked_sub(self.popped).and_then(|at| self.cells.get_mut(at)) {
            *cell = value;
        }
    }

    fn push(&mut self, value: Cell) -> Result<usize> {
        self.cells.push_back(value);
        Ok(self.popped + self.cells.len() - 1)
    }

    fn pop(&mut self) {
        self.popped += usize::from(self.cells.pop_front().is_some());
    }
}
