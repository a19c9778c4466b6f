//! Values of variable length: reading them, and copying them into Rust's heap.

use std::{ptr, slice};

use pgrx::pg_sys;

/// A varlena with a four-byte header, in Rust's heap.
#[derive(Clone)]
pub(super) struct Varlena(Box<[u32]>);

impl Varlena {
    pub fn new(contents: &[u8]) -> Self {
        let size = pg_sys::VARHDRSZ + contents.len();
        let mut words = vec![0u32; size.div_ceil(4)].into_boxed_slice();
        // SAFETY: there is room for the header, which is one word, and the contents.
        unsafe {
            pgrx::set_varsize_4b(words.as_mut_ptr().cast(), size as i32);
            ptr::copy_nonoverlapping(
                contents.as_ptr(),
                words.as_mut_ptr().add(1).cast(),
                contents.len(),
            );
        }
        Self(words)
    }

    /// # Safety
    /// `datum` must be a varlena.
    pub unsafe fn copy_of(datum: pg_sys::Datum) -> Self {
        // SAFETY: as the caller promises.
        Self::new(unsafe { payload(datum) })
    }

    /// Good for as long as `self` is.
    pub fn datum(&self) -> pg_sys::Datum {
        self.0.as_ptr().into()
    }
}

/// The four-byte header of a varlena that is this long, header included.
pub(super) fn header(length: usize) -> [u8; 4] {
    let mut header = 0u32;
    // SAFETY: writes the one word of a header.
    unsafe { pgrx::set_varsize_4b((&raw mut header).cast(), length as i32) };
    header.to_ne_bytes()
}

/// A varlena in the current memory context.
pub(super) fn palloc(contents: &[u8]) -> pg_sys::Datum {
    let size = pg_sys::VARHDRSZ + contents.len();
    // SAFETY: there is room for the header and the contents, or `palloc` has raised an error.
    unsafe {
        let varlena = pg_sys::palloc(size).cast::<u8>();
        pgrx::set_varsize_4b(varlena.cast(), size as i32);
        ptr::copy_nonoverlapping(contents.as_ptr(), varlena.add(pg_sys::VARHDRSZ), contents.len());
        varlena.into()
    }
}

/// A varlena with a four-byte header, not compressed.
///
/// # Safety
/// `datum` must be a varlena.
pub(super) unsafe fn detoast(datum: pg_sys::Datum) -> *mut pg_sys::varlena {
    let varlena = datum.cast_mut_ptr();
    // SAFETY: as the caller promises.
    unsafe {
        if pgrx::varatt_is_4b_u(varlena) { varlena } else { pg_sys::pg_detoast_datum(varlena) }
    }
}

/// The contents of a varlena.
///
/// # Safety
/// `datum` must be a varlena, and it and the current memory context must outlive `'a`.
pub(super) unsafe fn payload<'a>(datum: pg_sys::Datum) -> &'a [u8] {
    // SAFETY: once detoasted, the header gives the position and length of the contents.
    unsafe {
        let mut varlena = datum.cast_mut_ptr();
        if pgrx::varatt_is_1b_e(varlena) || pgrx::varatt_is_4b_c(varlena) {
            varlena = pg_sys::pg_detoast_datum(varlena);
        }
        slice::from_raw_parts(pgrx::vardata_any(varlena).cast(), pgrx::varsize_any_exhdr(varlena))
    }
}
