//! Creating and finding the arena, and what is at fixed places in it.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use pgrx::pg_sys;
use rate_limit_core::{ErrorKind, Result};

use super::arena::{self, ArenaState, MEGABYTE, Pointer};
use super::commits::{self, CommitSlot};
use super::declare::TABLES;
use super::index::Partition;
use super::padded::Padded;
use super::partition::{self, PARTITIONS};
use super::pin;
use super::share::{self, Shares};
use crate::pg::lock::SessionLock;
use crate::pg::{hooks, process, session};

const NAME: &CStr = c"rate_limit";

/// A digest of the sources and the compiler. Version 0.1.0 keeps a small number in its place.
const BUILD: u64 = match u64::from_str_radix(env!("RATE_LIMIT_BUILD"), 16) {
    Ok(digest) => digest | 0x8000_0000_8000_0000,
    Err(_) => panic!("build.rs gives a hexadecimal number"),
};

/// The few bytes in the main segment that lead to the rest. Every version has the same name and
/// size here, so that two of them notice each other and never keep one counter twice.
#[repr(C)]
struct Anchor {
    build: u64,
    tranche: c_int,
    handle: pg_sys::dsa_handle,
    control: Pointer,
}

/// Followed in memory by a [`CommitSlot`] for each process.
#[repr(C)]
pub(super) struct Control {
    pub partitions: [[Partition; PARTITIONS as usize]; TABLES],
    /// Keeps the public from choosing keys that share a bucket. Never changes.
    seed: [u64; 2],
    /// See [`next_to_sweep`].
    clock_hand: Padded<AtomicU32>,
    /// See [`releases`].
    releases: AtomicU32,
    arena: ArenaState,
    shares: Shares,
    commit_lock: std::cell::UnsafeCell<pg_sys::LWLock>,
}

static CONTROL: AtomicPtr<Control> = AtomicPtr::new(ptr::null_mut());

/// Creates or maps the arena, unless this process has done so.
pub fn attach() -> Result<()> {
    if !CONTROL.load(Relaxed).is_null() {
        return Ok(());
    }
    let _lock = SessionLock::set_up();
    // SAFETY: the anchor is used under that lock, and is filled in only once the area is complete.
    // The mapping is pinned and lives in the top memory context.
    unsafe {
        let mut found = false;
        let anchor: *mut Anchor =
            pg_sys::ShmemInitStruct(NAME.as_ptr(), size_of::<Anchor>(), &mut found).cast();
        if !found {
            let tranche = pg_sys::LWLockNewTrancheId();
            anchor.write(Anchor { build: BUILD, tranche, handle: 0, control: 0 });
        }
        if (*anchor).build != BUILD {
            let message = "another build of rate_limit is in use on this server";
            return Err(ErrorKind::InUse.error(message).hint("Restart the server."));
        }
        pg_sys::LWLockRegisterTranche((*anchor).tranche, NAME.as_ptr());
        let area =
            pgrx::PgMemoryContexts::TopMemoryContext.switch_to(|_| match (*anchor).control {
                0 => create(&mut *anchor),
                _ => pg_sys::dsa_attach((*anchor).handle),
            });
        pg_sys::dsa_pin_mapping(area);
        let control: *mut Control = pg_sys::dsa_get_address(area, (*anchor).control).cast();
        hooks::at_exit(pin::release_all);
        arena::set_up(area, &(*control).arena);
        share::set_up(&(*control).shares);
        partition::set_seed((*control).seed);
        commits::set_up((*control).commit_lock.get(), control.add(1).cast());
        CONTROL.store(control, Relaxed);
    }
    Ok(())
}

/// # Safety
/// The caller must hold [`SessionLock::set_up`].
unsafe fn create(anchor: &mut Anchor) -> *mut pg_sys::dsa_area {
    let seed = [(); 2].map(|()| u64::from_ne_bytes(session::random()));
    let size = size_of::<Control>() + process::number_and_count().1 * size_of::<CommitSlot>();
    // The first segment takes a megabyte whatever the limit, and more may be needed for the slots.
    let reserved = MEGABYTE + 2 * (size / (MEGABYTE / 2)) * MEGABYTE;
    // SAFETY: all zeros is a valid `Control` but for the locks, and nobody else can see it yet.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        let area = pg_sys::dsa_create(anchor.tranche);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        let area = pg_sys::dsa_create_ext(anchor.tranche, MEGABYTE, 1 << 40);
        pg_sys::dsa_set_size_limit(area, reserved);
        let pointer = pg_sys::dsa_allocate_extended(area, size, pg_sys::DSA_ALLOC_ZERO as c_int);
        let control = &mut *pg_sys::dsa_get_address(area, pointer).cast::<Control>();
        let partitions = control.partitions.as_flattened().iter().map(|partition| &partition.lock);
        for lock in partitions.chain([&control.commit_lock]) {
            pg_sys::LWLockInitialize(lock.get(), anchor.tranche);
        }
        control.seed = seed;
        control.arena.reserved = reserved.into();
        pg_sys::dsa_pin(area);
        (anchor.handle, anchor.control) = (pg_sys::dsa_get_handle(area), pointer);
        area
    }
}

pub(super) fn control() -> &'static Control {
    // SAFETY: the mapping lasts as long as the process, and all that changes is atomic or in a cell.
    unsafe { CONTROL.load(Relaxed).as_ref() }.expect("shared memory is attached")
}

/// Advances the clock hand that all processes share, and returns the partition whose turn it is. With
/// a hand each, they would meet partitions that had just been swept, and take the area to be full
/// of live entries.
pub fn next_to_sweep() -> u32 {
    control().clock_hand.fetch_add(1, Relaxed) % PARTITIONS
}

/// A number that changes when many entries may have become evictable at once.
pub fn releases() -> u32 {
    control().releases.load(Relaxed)
}

pub fn note_release() {
    control().releases.fetch_add(1, Relaxed);
}
