//! Who has how much of the arena, so that no database and no `memory` rule takes all of it.
//!
//! A `memory` rule's entries cannot be evicted. Such a rule may grow until it has as much as all of
//! them together leave free: one alone can take half of the arena, and a second half of the rest.
//!
//! The last of the arena is kept for those who have little. A large database has to leave a
//! sixteenth free, and a large transaction an eighth. Both can evict to get there.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use rate_limit_core::{Error, Result};

use super::arena::{self, MEGABYTE, Pointer};

const OWNERS: usize = u8::MAX as usize;
/// How many places are tried for an owner, before it shares the last one.
const PROBES: usize = 16;
/// A database is large from one part in so many of the arena on, and from this many bytes.
const LARGE_DATABASE_PART: usize = 64;
const LARGE_DATABASE_BYTES: usize = MEGABYTE / 2;
/// One part in so many is what a large database leaves free, and what a large transaction does.
const LEFT_BY_DATABASE: usize = 16;
const LEFT_BY_TRANSACTION: usize = 8;

/// Owners and their bytes. A place with no bytes is free.
#[repr(C)]
struct Owners([(AtomicU64, AtomicUsize); OWNERS]);

impl Owners {
    /// An owner's number, from 1. Takes no lock: a race can give two owners one number, which harms
    /// only fairness.
    fn number(&self, owner: u64) -> u8 {
        let start = (owner % OWNERS as u64) as usize;
        let places = || (start..start + PROBES).map(|place| place % OWNERS);
        if let Some(own) = places().find(|&place| self.0[place].0.load(Relaxed) == owner) {
            return own as u8 + 1;
        }
        let Some(free) = places().find(|&place| self.0[place].1.load(Relaxed) == 0) else {
            return start as u8 + 1;
        };
        self.0[free].0.store(owner, Relaxed);
        free as u8 + 1
    }

    /// `None` for number 0.
    fn bytes(&self, number: u8) -> Option<&AtomicUsize> {
        Some(&self.0[usize::from(number.checked_sub(1)?)].1)
    }
}

#[repr(C)]
pub(super) struct Shares {
    databases: Owners,
    rules: Owners,
    /// The bytes of all `rules`.
    of_rules: AtomicUsize,
}

static SHARES: AtomicPtr<Shares> = AtomicPtr::new(ptr::null_mut());

pub(super) fn set_up(shares: &'static Shares) {
    SHARES.store(ptr::from_ref(shares).cast_mut(), Relaxed);
}

fn shares() -> &'static Shares {
    // SAFETY: null or a static reference, and all fields are atomic.
    unsafe { SHARES.load(Relaxed).as_ref() }.expect("shared memory is attached")
}

/// Whether a large transaction may take more.
pub fn has_room_for_large_transaction() -> bool {
    arena::free_bytes() >= arena::capacity() / LEFT_BY_TRANSACTION
}

/// Whether most of what large databases leave free has been taken too.
pub fn is_nearly_full() -> bool {
    arena::free_bytes() < arena::capacity() / LEFT_BY_DATABASE / 2
}

/// Whom an entry and its cells are counted against.
#[derive(Clone, Copy)]
pub struct Share {
    database: u8,
    rule: u8,
}

impl Share {
    /// For what the server has only a little of.
    pub const NONE: Self = Self { database: 0, rule: 0 };

    pub fn of_database(database: u64) -> Self {
        Self { database: shares().databases.number(database), rule: 0 }
    }

    /// The same database's share for one of its `memory` rules.
    pub fn for_rule(self, rule: u64) -> Self {
        Self { rule: shares().rules.number(rule), ..self }
    }

    /// The sums that this share's bytes are in.
    fn totals(self) -> impl Iterator<Item = &'static AtomicUsize> {
        let Shares { databases, rules, of_rules } = shares();
        let rule = rules.bytes(self.rule);
        [databases.bytes(self.database), rule, rule.and(Some(of_rules))].into_iter().flatten()
    }

    pub fn is_of_large_database(self) -> bool {
        let large = LARGE_DATABASE_BYTES.max(arena::capacity() / LARGE_DATABASE_PART);
        shares().databases.bytes(self.database).is_some_and(|bytes| bytes.load(Relaxed) > large)
    }

    fn check_room(self, size: usize) -> Result<()> {
        let (Shares { rules, of_rules, .. }, capacity) = (shares(), arena::capacity());
        if let Some(rule) = rules.bytes(self.rule)
            && rule.load(Relaxed) + size + of_rules.load(Relaxed) > capacity
        {
            return Err(Error::over_share());
        }
        if self.is_of_large_database() && arena::free_bytes() < size + capacity / LEFT_BY_DATABASE {
            return Err(Error::full());
        }
        Ok(())
    }

    /// Zeroed memory that is aligned to 16 bytes.
    pub(super) fn allocate(self, size: usize) -> Result<Pointer> {
        let size = arena::footprint(size);
        self.check_room(size)?;
        let pointer = arena::allocate(size).ok_or_else(Error::full)?;
        for total in self.totals() {
            total.fetch_add(size, Relaxed);
        }
        Ok(pointer)
    }

    /// # Safety
    /// `pointer` must come from `self.allocate(size)`, and nothing may refer to it any more.
    pub(super) unsafe fn free(self, pointer: Pointer, size: usize) {
        for total in self.totals() {
            total.fetch_sub(arena::footprint(size), Relaxed);
        }
        // SAFETY: as the caller promises.
        unsafe { arena::free(pointer, size) }
    }
}
