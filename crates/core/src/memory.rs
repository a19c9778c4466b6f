//! Counters in a process's own memory, for simulations and for working copies.

use std::collections::VecDeque;

use crate::counter::{Cell, Cells, Counter, Hold, State, Tally};
use crate::decide::{Counters, Part};
use crate::error::Result;
use crate::policy::Shape;
use crate::time::Instant;

/// A reference is the number of cells that were pushed before.
#[derive(Debug, Default)]
pub struct CellQueue {
    cells: VecDeque<Cell>,
    popped: usize,
}

impl CellQueue {
    pub(crate) fn position(&self, expires_at: Instant) -> Option<usize> {
        let index = self.cells.binary_search_by_key(&expires_at, |cell| cell.expires_at).ok()?;
        Some(self.popped + index)
    }

    pub(crate) fn into_cells(self) -> impl DoubleEndedIterator<Item = Cell> + ExactSizeIterator {
        self.cells.into_iter()
    }
}

impl FromIterator<Cell> for CellQueue {
    fn from_iter<I: IntoIterator<Item = Cell>>(cells: I) -> Self {
        Self { cells: cells.into_iter().collect(), popped: 0 }
    }
}

impl Cells<usize> for CellQueue {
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

/// A counter with its cells.
#[derive(Debug)]
pub struct LocalCounter {
    pub counter: Counter,
    pub cells: CellQueue,
}

impl LocalCounter {
    pub fn new(shape: Shape) -> Self {
        Self { counter: Counter::new(shape), cells: CellQueue::default() }
    }

    pub fn restore(shape: Shape, state: Option<&State>) -> Result<Self> {
        let mut counter = Self::new(shape);
        counter.with(|tally| tally.restore(shape, state))?;
        Ok(counter)
    }

    /// Runs an operation whose changes are final at once.
    pub fn with<T>(&mut self, operation: impl FnOnce(&mut Tally<'_, usize>) -> T) -> T {
        let mut hold = Hold::default();
        let mut tally = Tally::new(&mut self.counter, &mut self.cells, &mut hold, 0);
        let result = operation(&mut tally);
        tally.commit();
        result
    }

    pub fn expires_at(&self) -> Instant {
        self.counter.expires_at(&self.cells)
    }
}

/// The counters of a call's claims, each at its [`Part::position`].
impl Counters for Vec<Option<LocalCounter>> {
    type Ref = usize;

    fn with<T>(
        &mut self,
        claim: usize,
        part: Part,
        operation: impl FnOnce(&mut Tally<'_, usize>) -> T,
    ) -> Option<T> {
        self.get_mut(part.position(claim))?.as_mut().map(|counter| counter.with(operation))
    }
}
