//! One partition of a table: its lock and its chained buckets.

use std::cell::UnsafeCell;
use std::slice;

use pgrx::pg_sys;
use rate_limit_core::{Error, Id, Result};

use super::arena::{self, Pointer, address};
use super::header::Header;
use super::partition::bucket_of;

pub(super) const FEWEST_BUCKETS: usize = 16;

/// A cache line of its own, so that neighbouring locks do not contend.
#[repr(C, align(64))]
pub(super) struct Partition {
    pub lock: UnsafeCell<pg_sys::LWLock>,
    pub index: UnsafeCell<Index>,
    /// Has the heads of groups.
    pub groups: UnsafeCell<Index>,
}

/// Guarded by the partition's lock.
pub(super) struct Index {
    buckets: Pointer,
    /// Zero or a power of two.
    bucket_count: usize,
    pub entries: usize,
}

impl Index {
    pub fn buckets(&mut self) -> &mut [Pointer] {
        match self.bucket_count {
            0 => &mut [],
            // SAFETY: `add_buckets` allocated that many, and the lock is held.
            count => unsafe { slice::from_raw_parts_mut(address(self.buckets), count) },
        }
    }

    /// The head of the chain for `id`, unless there are no buckets yet.
    fn bucket(&mut self, id: Id) -> Option<&mut Pointer> {
        let at = bucket_of(id, self.bucket_count);
        self.buckets().get_mut(at)
    }

    /// The link that leads to the first header with this id that is `wanted`.
    pub fn link_to(
        &mut self,
        id: Id,
        mut wanted: impl FnMut(Pointer, *const Header) -> bool,
    ) -> Option<(*mut Pointer, *const Header)> {
        let mut link: *mut Pointer = self.bucket(id)?;
        // SAFETY: chains hold live headers, and the lock is held.
        unsafe {
            while *link != 0 {
                let header: *const Header = address(*link);
                if (*header).id == id && wanted(*link, header) {
                    return Some((link, header));
                }
                link = (*header).next.as_ptr();
            }
        }
        None
    }

    /// Adds the header that `create` makes, which must have this id.
    pub fn insert(&mut self, id: Id, create: impl FnOnce() -> Result<Pointer>) -> Result<Pointer> {
        self.add_buckets();
        let bucket = self.bucket(id).ok_or_else(Error::full)?;
        let pointer = create()?;
        // SAFETY: the header is new, so nobody else can reach it.
        unsafe { (*address::<Header>(pointer)).next.set(std::mem::replace(bucket, pointer)) };
        self.entries += 1;
        Ok(pointer)
    }

    /// Takes a header out of its chain.
    ///
    /// # Safety
    /// `link` must be in this index, and lead to `header`.
    pub unsafe fn unlink(&mut self, link: *mut Pointer, header: &Header) -> Pointer {
        self.entries -= 1;
        // SAFETY: as the caller promises.
        unsafe { link.replace(header.next.get()) }
    }

    /// Adds buckets if they are crowded and there is memory. Otherwise chains get longer.
    fn add_buckets(&mut self) {
        // Each further entry in a chain is a cache miss, and a bucket is cheap beside an entry.
        if self.entries * 2 < self.bucket_count {
            return;
        }
        let count =
            (self.bucket_count * if self.bucket_count < 1024 { 4 } else { 2 }).max(FEWEST_BUCKETS);
        let Some(pointer) = arena::allocate(count * size_of::<Pointer>()) else { return };
        // SAFETY: chains hold live entries, and the lock is held. All of them are mapped by the
        // first loop, so the second, which relinks them, cannot fail.
        unsafe {
            let mut entries = Vec::with_capacity(self.entries);
            for &mut mut next in self.buckets() {
                while let Some(header) = address::<Header>(next).as_ref() {
                    entries.push(next);
                    next = header.next.get();
                }
            }
            let buckets: &mut [Pointer] = slice::from_raw_parts_mut(address(pointer), count);
            for entry in entries {
                let header = &*address::<Header>(entry);
                header
                    .next
                    .set(std::mem::replace(&mut buckets[bucket_of(header.id, count)], entry));
            }
            let (old, old_count) = (self.buckets, self.bucket_count);
            (self.buckets, self.bucket_count) = (pointer, count);
            if old != 0 {
                arena::free(old, old_count * size_of::<Pointer>());
            }
        }
    }
}
