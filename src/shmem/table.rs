//! Finding, adding and removing entries, with their partitions locked.

use std::marker::PhantomData;
use std::{iter, ptr};

use pgrx::pg_sys::{self, LWLockMode};
use rate_limit_core::counter::Cells;
use rate_limit_core::{Id, Result};

use super::account::Account;
use super::arena::{Pointer, address, prefetch};
use super::cells::CellList;
use super::control::control;
use super::declare::Table;
use super::entry::Entry;
use super::group;
use super::header::{Header, Record};
use super::index::{Index, Partition};
use super::partition::{PARTITIONS, Partitions, partition_of};
use super::pin::Pin;
use crate::pg::unguarded::{LWLockAcquire, LWLockConditionalAcquire, LWLockRelease};

impl<T: Table> Locking for T {}

/// The ways into a table.
pub trait Locking: Table {
    #[inline(always)]
    fn lock(partitions: Partitions) -> Locked<Self> {
        for number in partitions.iter() {
            acquire(partition::<Self>(number));
        }
        Locked { partitions, table: PhantomData }
    }

    #[inline(always)]
    fn lock_one(partition: u32) -> Locked<Self> {
        Self::lock(iter::once(partition).collect())
    }

    #[inline(always)]
    fn lock_for(id: Id) -> Locked<Self> {
        Self::lock_one(partition_of(id))
    }

    /// Has the CPU fetch the entries with these ids, which are of about `size` bytes.
    ///
    /// Among many entries, each step that leads to one is a cache miss: the partition, the bucket,
    /// the entry, its cells. Here each step is taken for all at once, so that their misses overlap.
    fn prefetch(ids: &[Id], size: usize) {
        ids.iter().for_each(|&id| prefetch(partition::<Self>(partition_of(id)), 1));
        step::<Self, 1>(ids, 1, |locked, id| {
            locked.bucket(id).map(|it| [ptr::from_mut(it).cast()])
        });
        step::<Self, 1>(ids, size, |locked, id| locked.bucket(id).map(|&mut it| [address(it)]));
    }

    /// The last step of [`Self::prefetch`], for entries that have cells.
    fn prefetch_cells(ids: &[Id]) {
        step::<Self, 2>(ids, CellList::NODE, |locked, id| locked.find(id, |_| true)?.cells.ends());
    }

    /// [`Locked::retain`] on each partition in turn.
    fn retain(mut keep: impl FnMut(&mut Entry<'_, Self>) -> bool) -> usize {
        (0..PARTITIONS).map(|partition| Self::lock_one(partition).retain(&mut keep)).sum()
    }

    fn for_each(mut visit: impl FnMut(&mut Entry<'_, Self>)) {
        Self::retain(|entry| {
            visit(entry);
            true
        });
    }
}

/// Prefetches what `find` gives for each id. Taking a lock would wait for the fetches before it.
fn step<T: Table, const N: usize>(
    ids: &[Id],
    size: usize,
    find: impl Fn(&mut Locked<T>, Id) -> Option<[*mut u8; N]>,
) {
    for ids in ids.chunks(16) {
        let mut found = [[ptr::null_mut(); N]; 16];
        for (addresses, &id) in found.iter_mut().zip(ids) {
            *addresses = find(&mut T::lock_for(id), id).unwrap_or(*addresses);
        }
        let addresses = || found[..ids.len()].as_flattened().iter().filter(|it| !it.is_null());
        // The first byte of each brings its page's translation, which takes longest.
        addresses().for_each(|&address| prefetch(address, 1));
        addresses().for_each(|&address| prefetch(address, size));
    }
}

/// A partition is held for a microsecond or two, and to sleep and be woken takes several. So this
/// tries for a moment before it joins the lock's queue.
#[inline(always)]
fn acquire(partition: &Partition) {
    const TRIES: u32 = 40;
    let (lock, mode) = (partition.lock.get(), LWLockMode::LW_EXCLUSIVE);
    for _ in 0..TRIES {
        // SAFETY: the lock was initialised with the arena.
        if unsafe { LWLockConditionalAcquire(lock, mode) } {
            return;
        }
        (0..4).for_each(|_| std::hint::spin_loop());
    }
    // SAFETY: as above.
    unsafe { LWLockAcquire(lock, mode) };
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
    #[inline(always)]
    pub(super) fn check(&self, number: u32) {
        assert!(self.partitions.contains(number), "the partition is locked");
    }

    #[inline(always)]
    fn index(&self, number: u32) -> *mut Index {
        self.check(number);
        partition::<T>(number).index.get()
    }

    pub fn get(&mut self, pin: &Pin<T>) -> Entry<'_, T> {
        self.check(pin.partition);
        // SAFETY: the entry is pinned and its partition locked, and the result borrows `self`.
        unsafe { Entry::new(pin.pointer, pin.record) }
    }

    fn bucket(&mut self, id: Id) -> Option<&mut Pointer> {
        // SAFETY: the partition is locked, and the result borrows `self`.
        unsafe { (*self.index(partition_of(id))).bucket(id) }
    }

    fn groups(&self, number: u32) -> *mut Index {
        self.check(number);
        partition::<T>(number).groups.get()
    }

    #[inline(always)]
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

    /// Fails if the arena or the account is full.
    pub fn insert(
        &mut self,
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
        account: Account,
    ) -> Result<Entry<'_, T>> {
        self.insert_into(None, id, (fixed, value, label), account)
    }

    /// The same, for an entry that [`Self::for_each_in`] is to find under a group's id.
    pub fn insert_into(
        &mut self,
        group: Option<Id>,
        id: Id,
        (fixed, value, label): (T::Fixed, T::Value, &[u8]),
        account: Account,
    ) -> Result<Entry<'_, T>> {
        let (index, groups) = (self.index(partition_of(id)), self.groups(partition_of(id)));
        let create = || Record::<T>::create(id, fixed, value, label, account);
        // SAFETY: the partition is locked, the record is new, and the result borrows `self`.
        unsafe {
            let pointer = (*index).insert(id, || match group {
                Some(group) => group::join(&mut *groups, group, create),
                None => create(),
            })?;
            Ok(Entry::new(pointer, address(pointer)))
        }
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

    /// Removes the first entry with this id that is `wanted`, unless it is pinned or in a queue.
    pub fn remove(&mut self, id: Id, wanted: impl Fn(&Entry<'_, T>) -> bool) {
        let number = partition_of(id);
        // SAFETY: the partition is locked, and its chains hold live entries.
        unsafe {
            let found = (*self.index(number))
                .link_to(id, |pointer, it| wanted(&Entry::new(pointer, it.cast())));
            found.inspect(|&(link, _)| _ = self.cut(number, link));
        }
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
            Record::<T>::destroy(pointer);
            if let Some(head) = head {
                head.free();
            }
        }
        true
    }
}

impl<T: Table> Drop for Locked<T> {
    #[inline(always)]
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
