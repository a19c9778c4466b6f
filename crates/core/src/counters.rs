//! How an operation reaches its counters.

use crate::counter::{Cells, CounterMut};

/// Names one of a call's counters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Handle(pub usize);

/// The counters of a call's rules, all held still for the length of the call.
pub trait Counters {
    type Ref: Copy + Ord;
    type Cells<'c>: Cells<Ref = Self::Ref>;

    /// Runs an operation on a counter. Whether a rollback undoes it is up to the rule.
    fn with<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, Self::Cells<'_>>) -> T,
    ) -> T;

    /// The same, for a change that no rollback undoes.
    fn with_final<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, Self::Cells<'_>>) -> T,
    ) -> T;
}
