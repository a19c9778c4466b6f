//! Finding, adding and removing entries, with their partitions locked.

use std::any::TypeId;
use std::iter;
use std::marker::PhantomData;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, LWLockMode};
use rate_limit_core::Id;

use super::arena::{self, Pointer, address};
use super::entry::{Entry, Header, Record};
use super::partition::{Index, Partition, partition_of};
use super::pin::Pin;
use super::{PARTITIONS, TABLES};
use crate::pg::unguarded::{LWLockAcquire, LWLockRelease};

/// Describes a table. Several entries may have one id. Neither part may hold an address.
pub trait Table: Sized + 'static {
    /// Each table has its own number, below [`TABLES`].
    const NUMBER: usize;
    /// The part of an entry that can be used through a pin alone. It is never dropped.
    type Fixed: Sync;
    /// The part that the partition's lock guards.
    type Value: Copy;

    #[inline(always)]
    fn lock(partitions: Partitions) -> Locked<Self> {
        static OWNERS: [OnceLock<TypeId>; TABLES] = [const { OnceLock::new() }; TABLES];
        assert!(*OWNERS[Self::NUMBER].get_or_init(TypeId::of::<Self>) == TypeId::of::<Self>());
        for number in partitions.iter() {
            // SAFETY: the lock was initialised with the arena.
            unsafe {
                LWLockAcquire(partition::<Self>(number).lock.get(), LWLockMode::LW_EXCLUSIVE)
            };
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

fn partition<T: Table>(number: u32) -> &'static Partition {
    &arena::control().partitions[T::NUMBER][number as usize]
}

/// A set of partitions.
#[derive(Clone, Copy)]
pub struct Partitions(u128);

impl Partitions {
    /// In ascending order.
    pub fn iter(self) -> impl Iterator<Item = u32> {
        let sets = iter::successors(Some(self.0), |set| Some(set & set.wrapping_sub(1)));
        sets.take_while(|&set| set != 0).map(u128::trailing_zeros)
    }
}

impl FromIterator<u32> for Partitions {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        Self(numbers.into_iter().fold(0, |set, number| set | 1 << (number % PARTITIONS)))
    }
}

/// Some partitions of a table, locked. Interrupts are held off meanwhile.
pub struct Locked<T: Table> {
    partitions: Partitions,
    table: PhantomData<T>,
}

impl<T: Table> Locked<T> {
    #[inline(always)]
    fn index(&self, number: u32) -> *mut Index {
        assert!(self.partitions.0 >> number & 1 == 1, "the partition is locked");
        partition::<T>(number).index.get()
    }

    pub fn get(&mut self, pin: &Pin<T>) -> Entry<'_, T> {
        // SAFETY: the entry is pinned and its partition locked, and the result borrows `self`.
        unsafe { Entry::new(pin.pointer, pin.record, self.index(pin.partition)) }
    }

    #[inline(always)]
    pub fn find(&mut self, id: Id, wanted: impl Fn(&Entry<'_, T>) -> bool) -> Option<Entry<'_, T>> {
        let index = self.index(partition_of(id));
        // SAFETY: the partition is locked, its chains hold live entries, and the result borrows `self`.
        unsafe {
            let mut pointer = *(*index).bucket(id)?;
            while pointer != 0 {
                let record: *const Record<T> = address(pointer);
                if (*record).header.id == id {
                    let entry = Entry::new(pointer, record, index);
                    if wanted(&entry) {
                        return Some(entry);
                    }
                }
                pointer = (*record).header.next.get();
            }
        }
        None
    }

    /// `None` if the arena is full.
    pub fn insert(
        &mut self,
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
    ) -> Option<Entry<'_, T>> {
        let index = self.index(partition_of(id));
        // SAFETY: the partition is locked, the record is new, and the result borrows `self`.
        unsafe {
            (*index).make_room();
            let bucket = (*index).bucket(id)?;
            let pointer = Record::<T>::create(id, fixed, value, label)?;
            let record: *const Record<T> = address(pointer);
            (*record).header.next.set(std::mem::replace(bucket, pointer));
            (*index).entries += 1;
            Some(Entry::new(pointer, record, index))
        }
    }

    pub fn count(&self) -> usize {
        // SAFETY: the partition is locked.
        self.partitions.iter().map(|number| unsafe { (*self.index(number)).entries }).sum()
    }

    /// Takes the entries that `take` chooses out of the queue. `take` must not enqueue.
    pub fn dequeue(&mut self, mut take: impl FnMut(&Entry<'_, T>) -> bool) {
        for index in self.partitions.iter().map(|number| self.index(number)) {
            // SAFETY: the partition is locked, and its queue holds live entries.
            unsafe {
                let mut link: *mut Pointer = &raw mut (*index).queue;
                while *link != 0 {
                    let record: *const Record<T> = address(*link);
                    let header: &Header = &(*record).header;
                    if take(&Entry::new(*link, record, index)) {
                        header.queued.set(false);
                        *link = header.next_queued.get();
                    } else {
                        link = header.next_queued.as_ptr();
                    }
                }
            }
        }
    }

    /// Removes the entries that `keep` rejects, but for those that are pinned or in the queue.
    /// Returns how many it removed.
    pub fn retain(&mut self, mut keep: impl FnMut(&mut Entry<'_, T>) -> bool) -> usize {
        let mut removed = 0;
        for index in self.partitions.iter().map(|number| self.index(number)) {
            // SAFETY: the partition is locked, and its chains hold live entries. One that is
            // neither pinned nor queued can be reached only through the link that is cut.
            unsafe {
                let buckets = std::ptr::from_mut((*index).buckets());
                for bucket in 0..buckets.len() {
                    let mut link = buckets.cast::<Pointer>().add(bucket);
                    while *link != 0 {
                        let record: *const Record<T> = address(*link);
                        let header: &Header = &(*record).header;
                        let mut entry = Entry::new(*link, record, index);
                        if keep(&mut entry) || entry.is_pinned() || header.queued.get() {
                            link = header.next.as_ptr();
                        } else {
                            (*index).entries -= 1;
                            removed += 1;
                            Record::<T>::destroy(link.replace(header.next.get()));
                        }
                    }
                }
            }
        }
        removed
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
