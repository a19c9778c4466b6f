//! State that belongs to one backend.

use std::cell::RefCell;

/// A global variable. Unlike a thread-local one it has no destructor, which would run after the
/// process has let go of shared memory.
///
/// Nothing that checks for interrupts may be called inside [`Self::with`] on a variable that an
/// abort or exit callback uses, since those callbacks would find it borrowed.
pub struct Backend<T>(RefCell<T>);

// SAFETY: a backend has one thread, and this extension starts no other.
unsafe impl<T> Sync for Backend<T> {}

impl<T> Backend<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        body(&mut self.0.borrow_mut())
    }
}
