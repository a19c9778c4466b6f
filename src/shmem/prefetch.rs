//! Hints to the CPU about memory that is about to be used.

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy)]
pub enum Purpose {
    Read,
    /// Takes the memory out of the other cores' caches at once. Otherwise the first write would
    /// have to ask them again.
    Write,
}

/// Has the CPU fetch an object's cache lines all at once, rather than each when it is first used.
#[inline(always)]
pub(super) fn prefetch<T>(object: *const T, size: usize, _purpose: Purpose) {
    for offset in (0..size + CACHE_LINE - 1).step_by(CACHE_LINE) {
        let _line = object.cast::<i8>().wrapping_add(offset);
        // SAFETY: a prefetch is only a hint, and is harmless at any address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::{asm, x86_64};
            match _purpose {
                Purpose::Read => x86_64::_mm_prefetch(_line, x86_64::_MM_HINT_T0),
                // The intrinsic for this gives a plain prefetch, unless the build is for one CPU.
                // A processor that lacks the instruction skips it.
                Purpose::Write => {
                    asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
                }
            }
        };
    }
}
