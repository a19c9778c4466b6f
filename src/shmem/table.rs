//! Finding, adding and removing entries, with their partitions locked.

use std::marker::PhantomData;
use std::{iter, ptr};

use pgrx::pg_sys::{self, LWLockMode};
use rate_limit_core::counter::Cells;
use rate_limit_core::{Id, Result};

use super::arena::{Pointer, address};
use super::control::control;
use super::declare::Table;
use super::entry::Entry;
use super::group;
use super::header::{EntryData, Header};
use super::index::{Index, Partition};
use super::partition::{PARTITIONS, Partitions, partition_of};
use super::pin::Pin;
use super::share::Share;
use crate::pg::unguarded::{LWLockAcquire, LWLockConditionalAcquire, LWLockRelease};

impl<T: Table> Locking for T {}

/// The ways into a table.
pub trait Locking: Table {
    fn lock(partitions: Partitions) -> Locked<Self> {
        for number in partitions.iter() {
            acquire(partition::<Self>(number));
        }
        Locked { partitions, table: PhantomData }
    }

    fn lock_one(partition: u32) -> Locked<Self> {
        Self::lock(iter::once(partition).collect())
    }

    fn lock_for(id: Id) -> Locked<Self> {
        Self::lock_one(partition_of(id))
    }

    /// [`Locked::retain`] on each partition in turn.
    fn retain(mut keep: impl FnMut(&mut Entry<'_, Self>) -> bool) -> usize {
        (0..PARTITIONS).map(|partition| Self::lock_one(partition).retain(&mut keep)).sum()
    }

    fn for_each(mut visit: impl FnMut(&mut Entry<'_, Self>)) {
        for partition in 0..PARTITIONS {
            Self::lock_one(partition).for_each(&mut visit);
        }
    }
}

fn acquire(partition: &Partition) {
    if !try_acquire(partition) {
        wait_for(partition);
    }
}

/// A partition is held for a few microseconds, and to sleep and be woken takes longer. So this
/// tries for a moment before it joins the lock's queue.
fn wait_for(partition: &Partition) {
    const TRIES: u32 = 200;
    for _ in 0..TRIES {
        if try_acquire(partition) {
            return;
        }
        (0..4).for_each(|_| std::hint::spin_loop());
    }
    // SAFETY: the lock was initialised with the arena.
    unsafe { LWLockAcquire(partition.lock.get(), LWLockMode::LW_EXCLUSIVE) };
}

fn try_acquire(partition: &Partition) -> bool {
    // SAFETY: the lock was initialised with the arena.
    unsafe { LWLockConditionalAcquire(partition.lock.get(), LWLockMode::LW_EXCLUSIVE) }
}

fn partition<T: Table>(number: u32) -> &'static Partition {
    &control().partitions[T::NUMBER][number as usize]
}

/// Some partitions of a table, locked. Interrupts are held off meanwhile.
pub struct Locked<T: Table> {
    partitions: Partitions,
    table: PhantomData<T>,
}

impl<T: Table> Locked<T> {
    pub(super) fn check(&self, number: u32) {
        assert!(self.partitions.contains(number), "the partition is locked");
    }

    fn index(&self, number: u32) -> *mut Index {
        self.check(number);
        partition::<T>(number).index.get()
    }

    pub fn get(&mut self, pin: &Pin<T>) -> Entry<'_, T> {
        self.check(pin.partition);
        // SAFETY: the entry is pinned and its partition locked, and the result borrows `self`.
        unsafe { Entry::new(pin.pointer, pin.data) }
    }

    fn groups(&self, number: u32) -> *mut Index {
        self.check(number);
        partition::<T>(number).groups.get()
    }

    pub fn find(&mut self, id: Id, wanted: impl Fn(&Entry<'_, T>) -> bool) -> Option<Entry<'_, T>> {
        let index = self.index(partition_of(id));
        // SAFETY: the partition is locked, its chains hold live entries, each entry is dropped
        // before the next is made, and the result borrows `self`.
        unsafe {
            let (link, header) =
                (*index).link_to(id, |pointer, it| wanted(&Entry::new(pointer, it.cast())))?;
            Some(Entry::new(*link, header.cast()))
        }
    }

    /// Fails if the arena or the share is full.
    pub fn insert(
        &mut self,
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
        share: Share,
    ) -> Result<Entry<'_, T>> {
        self.insert_into(None, id, fixed, value, label, share)
    }

    /// The same, for an entry that [`Self::for_each_in`] is to find under a group's id.
    pub fn insert_into(
        &mut self,
        group: Option<Id>,
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
        share: Share,
    ) -> Result<Entry<'_, T>> {
        let (index, groups) = (self.index(partition_of(id)), self.groups(partition_of(id)));
        let create = || EntryData::<T>::create(id, fixed, value, label, share);
        // SAFETY: the partition is locked, the entry is new, and the result borrows `self`.
        unsafe {
            let pointer = (*index).insert(id, || match group {
                Some(group) => group::join(&mut *groups, group, create),
                None => create(),
            })?;
            Ok(Entry::new(pointer, address(pointer)))
        }
    }

    pub fn for_each(&mut self, mut visit: impl FnMut(&mut Entry<'_, T>)) {
        self.retain(|entry| {
            visit(entry);
            true
        });
    }

    pub fn for_each_in(&mut self, group: Id, mut visit: impl FnMut(&mut Entry<'_, T>)) {
        for groups in self.partitions.iter().map(|number| self.groups(number)) {
            // SAFETY: the partition is locked, and its groups hold live entries.
            unsafe {
                let mut pointer = group::first(&mut *groups, group);
                while pointer != 0 {
                    let mut entry = Entry::new(pointer, address(pointer));
                    visit(&mut entry);
                    pointer = entry.header().next_in_group.get();
                }
            }
        }
    }

    pub fn count(&self) -> usize {
        // SAFETY: the partition is locked.
        self.partitions.iter().map(|number| unsafe { (*self.index(number)).entries }).sum()
    }

    /// Removes the entries that `keep` rejects, but for those that are pinned or in a queue.
    /// Returns how many it removed.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Entry<'_, T>) -> bool) -> usize {
        let mut removed = 0;
        for number in self.partitions.iter() {
            // SAFETY: the partition is locked, and its chains hold live entries.
            unsafe {
                let buckets = ptr::from_mut((*self.index(number)).buckets());
                for bucket in 0..buckets.len() {
                    let mut link = buckets.cast::<Pointer>().add(bucket);
                    while *link != 0 {
                        let header: *const Header = address(*link);
                        if !keep(&mut Entry::new(*link, header.cast())) && self.cut(number, link) {
                            removed += 1;
                        } else {
                            link = (*header).next.as_ptr();
                        }
                    }
                }
            }
        }
        removed
    }

    /// Removes an entry, unless it is pinned or in a queue. Returns whether it did.
    ///
    /// # Safety
    /// `link` must be in a chain of that partition, and lead to an entry that is not borrowed.
    unsafe fn cut(&self, number: u32, link: *mut Pointer) -> bool {
        // SAFETY: an entry that is neither pinned nor queued can be reached only through its
        // group and that link.
        unsafe {
            let mut entry = Entry::<T>::new(*link, address(*link));
            if entry.is_pinned() || entry.header().queued.iter().any(|queued| queued.get()) {
                return false;
            }
            let head = group::leave(&mut *self.groups(number), entry.header());
            // From here on an error can only leak memory.
            let pointer = (*self.index(number)).unlink(link, entry.header());
            while entry.cells.count() > 0 {
                entry.cells.pop();
            }
            entry.cells.lines.free_all();
            EntryData::<T>::destroy(pointer);
            if let Some(head) = head {
                head.free();
            }
        }
        true
    }
}

impl<T: Table> Drop for Locked<T> {
    fn drop(&mut self) {
        // SAFETY: these locks are held, and each holds off interrupts once. An error has reset that
        // count, though, and then leaves the locks for the abort to release.
        unsafe {
            for number in self.partitions.iter().take_while(|_| pg_sys::InterruptHoldoffCount > 0) {
                LWLockRelease(partition::<T>(number).lock.get());
            }
        }
    }
}
