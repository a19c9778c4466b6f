//! Memory contexts.

use pgrx::pg_sys;

/// A memory context that is deleted when this is dropped. After an error it goes with its parent.
pub(super) struct MemoryContext(pg_sys::MemoryContext);

impl MemoryContext {
    /// # Safety
    /// `parent` must be a memory context that outlives the result.
    pub unsafe fn new(parent: pg_sys::MemoryContext) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(
                parent,
                c"rate_limit".as_ptr(),
                pg_sys::ALLOCSET_DEFAULT_MINSIZE as usize,
                pg_sys::ALLOCSET_DEFAULT_INITSIZE as usize,
                pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize,
            )
        })
    }

    /// # Safety
    /// Nothing that `body` allocates with `palloc` may be used once this is reset or dropped.
    pub unsafe fn run<T>(&self, body: impl FnOnce() -> T) -> T {
        // SAFETY: the context exists, and so does the one that is put back.
        unsafe {
            let outer = pg_sys::MemoryContextSwitchTo(self.0);
            let result = body();
            pg_sys::MemoryContextSwitchTo(outer);
            result
        }
    }

    pub fn reset(&mut self) {
        // SAFETY: those who called `run` keep nothing past this.
        unsafe { pg_sys::MemoryContextReset(self.0) }
    }
}

impl Drop for MemoryContext {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the context is not the current one, and nothing in it is used any more.
            unsafe { pg_sys::MemoryContextDelete(self.0) }
        }
    }
}

/// Runs `body` in a memory context that is deleted afterwards.
///
/// # Safety
/// Nothing that `body` allocates with `palloc` may be used once it has returned.
pub(super) unsafe fn scoped<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: as the caller promises, and the current context outlasts this call.
    unsafe { MemoryContext::new(pg_sys::CurrentMemoryContext).run(body) }
}
