//! The dynamic shared area that all databases' tables live in.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU64, AtomicUsize};

use pgrx::pg_sys::{self, Datum, LWLockMode, dsm_op};
use rate_limit_core::time::SECOND;
use rate_limit_core::{ErrorKind, Result};

use super::apart::Apart;
use super::partition::Partition;
use super::{PARTITIONS, TABLES, pin};
use crate::pg::{session, settings};

const NAME: &CStr = c"rate_limit";
/// Raise this when anything in shared memory changes its layout.
const LAYOUT: u32 = 4;
const MEGABYTE: usize = 1 << 20;
/// What growth leaves free for the rest of the server, where the system has little to give.
const HEADROOM: usize = 16 * MEGABYTE;
/// The position of `AddinShmemInitLock` in the main array, the same in all supported versions.
const ADDIN_SHMEM_INIT_LOCK: usize = 21;

/// A place in the arena, good in every process. Zero is none.
pub(super) type Pointer = pg_sys::dsa_pointer;

/// The few bytes in the main segment that lead to the rest. Guarded by `AddinShmemInitLock`.
#[repr(C)]
#[derive(Default)]
struct Anchor {
    layout: u32,
    tranche: c_int,
    handle: pg_sys::dsa_handle,
    control: Pointer,
}

#[repr(C)]
pub(super) struct Control {
    pub partitions: [[Partition; PARTITIONS as usize]; TABLES],
    /// Keeps the public from choosing keys that share a bucket. Never changes.
    pub seed: [u64; 2],
    /// How many entries have ever been made.
    pub made: Apart<AtomicU64>,
    used: Apart<AtomicUsize>,
    /// The size that the area may reach before [`grow`] is asked.
    reserved: AtomicUsize,
    /// When the system last had no memory to give.
    refused_at: AtomicI64,
}

static AREA: AtomicPtr<pg_sys::dsa_area> = AtomicPtr::new(ptr::null_mut());
static CONTROL: AtomicPtr<Control> = AtomicPtr::new(ptr::null_mut());

/// Creates or maps the arena. Returns whether this is the process's first call.
pub fn attach() -> Result<bool> {
    extern "C-unwind" fn exit(_: c_int, _: Datum) {
        // SAFETY: called at exit. An earlier exit callback may have failed in a transaction, whose
        // abort still needs its pins.
        unsafe { pg_sys::AbortOutOfAnyTransaction() };
        pin::release_all();
    }
    if !CONTROL.load(Relaxed).is_null() {
        return Ok(false);
    }
    // SAFETY: the anchor is used under its lock, which an error releases, and is filled in only
    // once the area is complete. The mapping is pinned and lives in the top memory context.
    unsafe {
        let lock = &raw mut (*pg_sys::MainLWLockArray.add(ADDIN_SHMEM_INIT_LOCK)).lock;
        pg_sys::LWLockAcquire(lock, LWLockMode::LW_EXCLUSIVE);
        let mut found = false;
        let anchor: *mut Anchor =
            pg_sys::ShmemInitStruct(NAME.as_ptr(), size_of::<Anchor>(), &mut found).cast();
        if !found {
            anchor.write(Anchor {
                layout: LAYOUT,
                tranche: pg_sys::LWLockNewTrancheId(),
                ..Anchor::default()
            });
        }
        if (*anchor).layout != LAYOUT {
            pg_sys::LWLockRelease(lock);
            let message = "another version of rate_limit is in use on this server";
            return Err(ErrorKind::InUse.error(message).hint("Restart the server."));
        }
        pg_sys::LWLockRegisterTranche((*anchor).tranche, NAME.as_ptr());
        let area =
            pgrx::PgMemoryContexts::TopMemoryContext.switch_to(|_| match (*anchor).control {
                0 => create(&mut *anchor),
                _ => pg_sys::dsa_attach((*anchor).handle),
            });
        pg_sys::dsa_pin_mapping(area);
        pg_sys::LWLockRelease(lock);
        pg_sys::before_shmem_exit(Some(exit), Datum::null());
        AREA.store(area, Relaxed);
        CONTROL.store(address((*anchor).control), Relaxed);
    }
    Ok(true)
}

/// # Safety
/// The caller must hold `AddinShmemInitLock`.
unsafe fn create(anchor: &mut Anchor) -> *mut pg_sys::dsa_area {
    let seed = [(); 2].map(|()| u64::from_ne_bytes(session::random()));
    // SAFETY: all zeros is a valid `Control` but for the locks, and nobody else can see it yet.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let area = pg_sys::dsa_create(anchor.tranche);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        let area = pg_sys::dsa_create_ext(anchor.tranche, MEGABYTE, 1 << 40);
        pg_sys::dsa_set_size_limit(area, MEGABYTE);
        let pointer = pg_sys::dsa_allocate_extended(
            area,
            size_of::<Control>(),
            pg_sys::DSA_ALLOC_ZERO as c_int,
        );
        let control = &mut *pg_sys::dsa_get_address(area, pointer).cast::<Control>();
        for partition in control.partitions.as_flattened() {
            pg_sys::LWLockInitialize(partition.lock.get(), anchor.tranche);
        }
        control.seed = seed;
        control.reserved = MEGABYTE.into();
        pg_sys::dsa_pin(area);
        (anchor.handle, anchor.control) = (pg_sys::dsa_get_handle(area), pointer);
        area
    }
}

pub(super) fn control() -> &'static Control {
    // SAFETY: the mapping lasts as long as the process, and all that changes is atomic or in a cell.
    unsafe { CONTROL.load(Relaxed).as_ref() }.expect("shared memory is attached")
}

/// Null for no pointer. Raises an error if a segment cannot be mapped.
pub(super) fn address<T>(pointer: Pointer) -> *mut T {
    if pointer == 0 { ptr::null_mut() } else { map(pointer).cast() }
}

fn map(pointer: Pointer) -> *mut c_void {
    // SAFETY: pointers come from `allocate`, so the area is attached.
    unsafe { pg_sys::dsa_get_address(AREA.load(Relaxed), pointer) }
}

/// A size whose objects are aligned to 16 bytes. Between 1,280 bytes and 8 kB, some of the area's
/// size classes are odd multiples of 8, but every power of two leads to one that is not.
fn aligned(size: usize) -> usize {
    match size {
        1281..=8192 => size.next_power_of_two(),
        _ => size.next_multiple_of(16),
    }
}

/// Zeroed memory that is aligned to 16 bytes, or `None` if the arena has to grow first.
pub(super) fn allocate(size: usize) -> Option<Pointer> {
    let (size, used) = (aligned(size), &control().used);
    if used.load(Relaxed) + size > settings::max_memory() {
        return None;
    }
    let flags =
        (pg_sys::DSA_ALLOC_NO_OOM | pg_sys::DSA_ALLOC_ZERO | pg_sys::DSA_ALLOC_HUGE) as c_int;
    // SAFETY: the area is attached, or `control` would have failed.
    let pointer = unsafe { pg_sys::dsa_allocate_extended(AREA.load(Relaxed), size, flags) };
    (pointer != 0).then(|| {
        used.fetch_add(size, Relaxed);
        pointer
    })
}

/// # Safety
/// `pointer` must come from `allocate(size)`, and nothing may refer to it any more.
pub(super) unsafe fn free(pointer: Pointer, size: usize) {
    control().used.fetch_sub(aligned(size), Relaxed);
    // SAFETY: as the caller promises.
    unsafe { pg_sys::dsa_free(AREA.load(Relaxed), pointer) }
}

/// Lets the arena grow by a quarter, if `rate_limit.max_memory` and the system allow.
pub fn grow() -> bool {
    let control = control();
    let reserved = control.reserved.load(Relaxed);
    let step = (reserved / 4)
        .next_multiple_of(MEGABYTE)
        .min(settings::max_memory().saturating_sub(reserved));
    if step == 0 || !session::has_passed(10 * SECOND, control.refused_at.load(Relaxed)) {
        return false;
    }
    if !system_has(step + HEADROOM) {
        control.refused_at.store(session::clock(), Relaxed);
        return false;
    }
    control.reserved.fetch_max(reserved + step, Relaxed);
    // SAFETY: the area is attached.
    unsafe { pg_sys::dsa_set_size_limit(AREA.load(Relaxed), control.reserved.load(Relaxed)) };
    true
}

/// Finds out by trying. The area itself would raise an error where `/dev/shm` is full.
fn system_has(size: usize) -> bool {
    // Odd handles are for the main segment, and zero is none.
    let handle = u32::from_ne_bytes(session::random()) << 2 | 2;
    let (mut private, mut address, mut mapped) = (ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: below ERROR, failure is only reported. A handle in use fails to be created, so only
    // a segment made here is destroyed.
    let mut run = |operation, size| unsafe {
        pg_sys::dsm_impl_op(
            operation,
            handle,
            size,
            &mut private,
            &mut address,
            &mut mapped,
            pg_sys::DEBUG1 as c_int,
        )
    };
    run(dsm_op::DSM_OP_CREATE, size) && run(dsm_op::DSM_OP_DESTROY, 0)
}

/// The bytes in use, and the bytes reserved.
pub fn usage() -> (usize, usize) {
    (control().used.load(Relaxed), control().reserved.load(Relaxed))
}
