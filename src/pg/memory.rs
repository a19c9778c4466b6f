//! Memory contexts, and values copied out of them.

use std::{ptr, slice};

use pgrx::pg_sys;

/// Runs `body` in a memory context that is deleted afterwards.
///
/// # Safety
/// Nothing that `body` allocates with `palloc` may be used once it has returned.
pub(super) unsafe fn scoped<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: the context is new, and the caller keeps nothing of it. After an error it goes with
    // its parent.
    unsafe {
        let context = pg_sys::AllocSetContextCreateInternal(
            pg_sys::CurrentMemoryContext,
            c"rate_limit".as_ptr(),
            pg_sys::ALLOCSET_DEFAULT_MINSIZE as usize,
            pg_sys::ALLOCSET_DEFAULT_INITSIZE as usize,
            pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize,
        );
        let outer = pg_sys::MemoryContextSwitchTo(context);
        let result = body();
        pg_sys::MemoryContextSwitchTo(outer);
        pg_sys::MemoryContextDelete(context);
        result
    }
}

/// A varlena with a four-byte header, in Rust's heap.
#[derive(Clone)]
pub(super) struct Varlena(Box<[u32]>);

impl Varlena {
    /// # Safety
    /// `datum` must be a varlena.
    pub unsafe fn copy_of(datum: pg_sys::Datum) -> Self {
        // SAFETY: a detoasted varlena has a four-byte header that gives its size.
        unsafe {
            let source = pg_sys::pg_detoast_datum(datum.cast_mut_ptr());
            let size = pgrx::varsize_4b(source);
            let mut words = vec![0u32; size.div_ceil(4)].into_boxed_slice();
            ptr::copy_nonoverlapping(source.cast::<u8>(), words.as_mut_ptr().cast(), size);
            Self(words)
        }
    }

    /// Good for as long as `self` is.
    pub fn datum(&self) -> pg_sys::Datum {
        self.0.as_ptr().into()
    }
}

/// The contents of a varlena.
///
/// # Safety
/// `datum` must be a varlena, and it and the current memory context must outlive `'a`.
pub(super) unsafe fn payload<'a>(datum: pg_sys::Datum) -> &'a [u8] {
    // SAFETY: once detoasted, the header gives the position and length of the contents.
    unsafe {
        let varlena = pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr());
        slice::from_raw_parts(pgrx::vardata_any(varlena).cast(), pgrx::varsize_any_exhdr(varlena))
    }
}
