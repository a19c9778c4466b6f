//! Keeping what processes often write away from what they often read.

use std::ops::Deref;

/// A value that shares no cache line with its neighbours. It is padded, since the arena cannot
/// align to a line.
#[derive(Default)]
#[repr(C)]
pub struct Apart<T> {
    _before: [u64; 7],
    value: T,
    _after: [u64; 7],
}

impl<T> Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
