//! The arena: the dynamic shared area that all hash tables live in.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU64, AtomicUsize};

use pgrx::pg_sys;
use rate_limit_core::time::SECOND;

use super::padded::Padded;
use crate::pg::{process, session, settings, transaction};

pub(super) const MEGABYTE: usize = 1 << 20;
/// What growth leaves free for the rest of the server, where the system has little to give.
const HEADROOM: usize = 16 * MEGABYTE;
/// About what the area keeps for itself, and in blocks of size classes that are partly used.
const OVERHEAD: usize = MEGABYTE / 2;
/// Each step costs a probe of more than [`HEADROOM`], so small ones are a last resort.
const USUAL_LEAST_STEP: usize = 8 * MEGABYTE;

/// A place in the arena, good in every process. Zero is none.
pub(super) type Pointer = pg_sys::dsa_pointer;

#[repr(C)]
pub(super) struct ArenaState {
    /// How many entries have ever been made.
    pub made: Padded<AtomicU64>,
    used: Padded<AtomicUsize>,
    /// The size that the area may reach before [`grow`] is asked.
    pub reserved: AtomicUsize,
    /// When the system last had no memory to give.
    refused_at: AtomicI64,
    /// When the probe that is running began, or zero.
    probing_since: AtomicI64,
}

static AREA: AtomicPtr<pg_sys::dsa_area> = AtomicPtr::new(ptr::null_mut());
static STATE: AtomicPtr<ArenaState> = AtomicPtr::new(ptr::null_mut());

/// # Safety
/// `area` must stay mapped for the life of the process, and `state` must be in it.
pub(super) unsafe fn set_up(area: *mut pg_sys::dsa_area, state: &'static ArenaState) {
    AREA.store(area, Relaxed);
    STATE.store(ptr::from_ref(state).cast_mut(), Relaxed);
}

pub(super) fn state() -> &'static ArenaState {
    // SAFETY: the mapping lasts as long as the process, and all fields are atomic.
    unsafe { STATE.load(Relaxed).as_ref() }.expect("shared memory is attached")
}

/// Null for no pointer. Raises an error if a segment cannot be mapped.
pub(super) fn address<T>(pointer: Pointer) -> *mut T {
    if pointer == 0 { ptr::null_mut() } else { map(pointer).cast() }
}

fn map(pointer: Pointer) -> *mut c_void {
    // SAFETY: pointers come from `allocate`, so the area is attached.
    unsafe { pg_sys::dsa_get_address(AREA.load(Relaxed), pointer) }
}

/// What an object takes of the area: its size class in dsa.c, or whole pages. Between 1,280 bytes
/// and 8 kB some classes are odd multiples of 8, but no power of two is, so all are aligned to 16.
pub(super) fn footprint(size: usize) -> usize {
    const PAGE: usize = 4096;
    match size {
        ..=1280 => size.next_multiple_of((size.next_power_of_two() / 8).max(16)),
        1281..=8192 => size.next_power_of_two(),
        _ => size.next_multiple_of(PAGE),
    }
}

/// How much the arena can hold before it has to grow.
pub(super) fn capacity() -> usize {
    state().reserved.load(Relaxed).min(settings::max_memory())
}

/// How much of that can be counted on to be free.
pub(super) fn free_bytes() -> usize {
    let overhead = OVERHEAD.min(capacity() / 4);
    capacity().saturating_sub(overhead + state().used.load(Relaxed))
}

/// Zeroed memory that is aligned to 16 bytes, or `None` if the arena has to grow first.
pub(super) fn allocate(size: usize) -> Option<Pointer> {
    let (size, used) = (footprint(size), &state().used);
    if used.load(Relaxed) + size > settings::max_memory() {
        return None;
    }
    let flags =
        (pg_sys::DSA_ALLOC_NO_OOM | pg_sys::DSA_ALLOC_ZERO | pg_sys::DSA_ALLOC_HUGE) as c_int;
    // SAFETY: the area is attached, or `state` would have failed.
    let pointer = unsafe { pg_sys::dsa_allocate_extended(AREA.load(Relaxed), size, flags) };
    (pointer != 0).then(|| {
        used.fetch_add(size, Relaxed);
        pointer
    })
}

/// # Safety
/// `pointer` must come from `allocate(size)`, and nothing may refer to it any more.
pub(super) unsafe fn free(pointer: Pointer, size: usize) {
    state().used.fetch_sub(footprint(size), Relaxed);
    // SAFETY: as the caller promises.
    unsafe { pg_sys::dsa_free(AREA.load(Relaxed), pointer) }
}

/// Lets the arena grow by a quarter or [`USUAL_LEAST_STEP`], if `rate_limit.max_memory` and the
/// system allow. Returns whether an allocation is worth another try.
pub fn grow() -> bool {
    let (used, reserved) = usage();
    let most = settings::max_memory().saturating_sub(reserved);
    let refused = !session::has_passed(10 * SECOND, state().refused_at.load(Relaxed));
    // Before version 17, a parallel query cannot start the subtransaction that the probe needs.
    if most == 0 || refused || session::in_parallel_query() {
        return false;
    }
    // Busy backends run out together. If each probed, they would take the very memory that they
    // are asking about. The claim of one that has died or stalled lapses.
    let (claim, now) = (&state().probing_since, session::clock());
    let has_lapsed = |since| session::has_passed(SECOND, since);
    if let Err(since) = claim.fetch_update(Relaxed, Relaxed, |it| has_lapsed(it).then_some(now)) {
        while claim.load(Relaxed) == since && !has_lapsed(since) {
            process::sleep(SECOND / 1000);
        }
        return true;
    }
    let quarter = (reserved / 4).next_multiple_of(MEGABYTE);
    let step = ([quarter.max(USUAL_LEAST_STEP), quarter].into_iter().map(|step| step.min(most)))
        .find(|step| system_has(reserved.saturating_sub(used) + step + HEADROOM));
    if let Some(step) = step {
        state().reserved.fetch_max(reserved + step, Relaxed);
        // SAFETY: the area is attached.
        unsafe { pg_sys::dsa_set_size_limit(AREA.load(Relaxed), state().reserved.load(Relaxed)) };
    } else {
        state().refused_at.store(session::clock(), Relaxed);
    }
    _ = claim.compare_exchange(now, 0, Relaxed, Relaxed);
    step.is_some()
}

/// Whether the system has `size` bytes of shared memory to give, found out by trying. The area
/// itself would raise an error where `/dev/shm` is full.
fn system_has(size: usize) -> bool {
    // SAFETY: the segment is new, and nothing is kept of it.
    let probe = || unsafe { pg_sys::dsm_detach(pg_sys::dsm_create(size, 0)) };
    transaction::nested(|| {
        probe();
        Ok(())
    })
    .is_ok()
}

/// The bytes in use, and the bytes reserved.
pub fn usage() -> (usize, usize) {
    (state().used.load(Relaxed), state().reserved.load(Relaxed))
}
