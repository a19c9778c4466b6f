//! Counters in a process's own memory, for simulations and for working copies.

use crate::counter::{Cell, CellQueue, Cells, Counter, CounterMut, Hold, State};
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::policy::Shape;
use crate::time::Instant;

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
        counter.with(|counter| counter.restore(shape, state))?;
        Ok(counter)
    }

    /// Runs an operation whose changes are final at once.
    pub fn with<T>(&mut self, operation: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T) -> T {
        let mut hold = Hold::default();
        let mut counter = CounterMut::new(&mut self.counter, &mut self.cells, &mut hold, 0);
        let result = operation(&mut counter);
        counter.commit();
        result
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.cells.count() * size_of::<Cell>() + self.cells.lines().bytes()
    }

    pub fn expires_at(&self) -> Instant {
        self.counter.expires_at(&self.cells)
    }
}

/// The counters of one call.
#[derive(Default)]
pub struct LocalCounters(pub Vec<LocalCounter>);

impl LocalCounters {
    pub fn add(&mut self, counter: LocalCounter) -> Handle {
        self.0.push(counter);
        Handle(self.0.len() - 1)
    }
}

impl Counters for LocalCounters {
    type Ref = usize;
    type Cells<'c> = CellQueue;

    fn with<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T,
    ) -> T {
        self.0[handle.0].with(operation)
    }

    fn with_final<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T,
    ) -> T {
        self.with(handle, operation)
    }
}
