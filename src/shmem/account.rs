//! Accounts of memory. They stop any one owner of unevictable entries from taking it all, and have
//! nothing to do with a quota's accounts.
//!
//! An account may grow until it has as much as all accounts together leave free. So one alone can
//! take half of the arena, a second half of the rest, and there is always some left for others.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use rate_limit_core::{Error, Result};

use super::arena::{self, Pointer};
use crate::pg::settings;

const ACCOUNTS: usize = 512;
/// How many places are tried for an owner, before it shares the last one's account.
const PROBES: usize = 16;

#[repr(C)]
pub(super) struct Accounts {
    total: AtomicUsize,
    /// Each account's owner and bytes. One with no bytes is free.
    accounts: [(AtomicU64, AtomicUsize); ACCOUNTS],
}

static SHARED: AtomicPtr<Accounts> = AtomicPtr::new(ptr::null_mut());

pub(super) fn set_up(accounts: &'static Accounts) {
    SHARED.store(ptr::from_ref(accounts).cast_mut(), Relaxed);
}

fn shared() -> &'static Accounts {
    // SAFETY: null or a static reference, and all fields are atomic.
    unsafe { SHARED.load(Relaxed).as_ref() }.expect("shared memory is attached")
}

/// Who an entry and its cells are counted against. Numbered from 1.
#[derive(Clone, Copy)]
pub struct Account(u16);

impl Account {
    /// For entries that can be evicted.
    pub const NONE: Self = Self(0);

    /// Takes no lock. A race can make two owners share an account, which harms only fairness.
    pub fn of(owner: u64) -> Self {
        let accounts = &shared().accounts;
        let places = || (0..PROBES).map(|step| (owner as usize % ACCOUNTS + step) % ACCOUNTS);
        let own = places().find(|&place| accounts[place].0.load(Relaxed) == owner);
        let place = own.or_else(|| {
            let free = places().find(|&place| accounts[place].1.load(Relaxed) == 0);
            free.inspect(|&free| accounts[free].0.store(owner, Relaxed)).or(places().next_back())
        });
        Self(place.map_or(0, |place| place as u16 + 1))
    }

    fn bytes(self) -> Option<&'static AtomicUsize> {
        let place = usize::from(self.0).checked_sub(1)?;
        Some(&shared().accounts[place].1)
    }

    /// Zeroed memory that is aligned to 16 bytes.
    pub(super) fn allocate(self, size: usize) -> Result<Pointer> {
        let Some(bytes) = self.bytes() else {
            return arena::allocate(size).ok_or_else(Error::full);
        };
        let capacity = arena::usage().1.min(settings::max_memory());
        if bytes.load(Relaxed) + size + shared().total.load(Relaxed) > capacity {
            return Err(Error::over_share());
        }
        let pointer = arena::allocate(size).ok_or_else(Error::full)?;
        bytes.fetch_add(size, Relaxed);
        shared().total.fetch_add(size, Relaxed);
        Ok(pointer)
    }

    /// # Safety
    /// `pointer` must come from `self.allocate(size)`, and nothing may refer to it any more.
    pub(super) unsafe fn free(self, pointer: Pointer, size: usize) {
        if let Some(bytes) = self.bytes() {
            bytes.fetch_sub(size, Relaxed);
            shared().total.fetch_sub(size, Relaxed);
        }
        // SAFETY: as the caller promises.
        unsafe { arena::free(pointer, size) }
    }
}
