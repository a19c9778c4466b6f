//! Queues of a table's entries, linked through the entries themselves.

use std::cell::Cell;
use std::marker::PhantomData;

use super::arena::{Pointer, address};
use super::declare::{Shareable, Table};
use super::entry::Entry;
use super::header::EntryData;
use super::partition::{AtomicPartitions, PARTITIONS, Partitions, partition_of};
use super::table::Locked;

/// One partition's part of a queue: two stacks, since a push must follow no pointer. A round
/// empties the second while new entries go on the first, so none is passed over for ever.
#[derive(Default)]
#[repr(C)]
struct Lane {
    incoming: Cell<Pointer>,
    round: Cell<Pointer>,
}

/// An entry stays in its table while it is in a queue.
#[repr(C)]
pub struct Queue<T> {
    lanes: [Lane; PARTITIONS as usize],
    occupied: AtomicPartitions,
    link: usize,
    table: PhantomData<T>,
}

// SAFETY: its pointers are the arena's, which are good in every process.
unsafe impl<T: 'static> Shareable for Queue<T> {}
// SAFETY: a lane is used only with its partition locked.
unsafe impl<T> Sync for Queue<T> {}

impl<T: Table> Queue<T> {
    /// `link` is 0 or 1. An entry can be in only one of the queues that share a link.
    pub fn new(link: usize) -> Self {
        let (lanes, occupied) = (std::array::from_fn(|_| Lane::default()), Default::default());
        Self { lanes, occupied, link, table: PhantomData }
    }

    /// The partitions that have entries here.
    pub fn occupied(&self) -> Partitions {
        self.occupied.load()
    }

    /// Adds an entry, unless its link is in use. Neither allocates nor fails.
    pub fn push(&self, entry: &mut Entry<'_, T>) {
        let header = entry.header();
        if header.queued[self.link].replace(true) {
            return;
        }
        let partition = partition_of(header.id);
        let next = self.lanes[partition as usize].incoming.replace(entry.pointer);
        header.next_queued[self.link].set(next);
        if next == 0 {
            self.occupied.insert(partition);
        }
    }

    /// Whether an entry is in this queue, or in another with the same link.
    pub fn is_linked(&self, entry: &Entry<'_, T>) -> bool {
        entry.header().queued[self.link].get()
    }

    /// Starts a round of the entries that are here now, unless one is unfinished.
    pub fn start_round(&self, locked: &Locked<T>, partition: u32) {
        let lane = self.lane(locked, partition);
        if lane.round.get() == 0 {
            lane.round.swap(&lane.incoming);
        }
    }

    /// Takes out the round's next entry.
    pub fn pop<'a>(&self, locked: &'a mut Locked<T>, partition: u32) -> Option<Entry<'a, T>> {
        let lane = self.lane(locked, partition);
        // SAFETY: the partition is locked, and the result borrows that lock.
        let entry = unsafe { entry_at(lane.round.get()) }?;
        self.unlink(&lane.round, &entry, partition);
        Some(entry)
    }

    /// Takes out the entries that `keep` rejects.
    pub fn retain(
        &self,
        locked: &mut Locked<T>,
        partition: u32,
        mut keep: impl FnMut(&Entry<'_, T>) -> bool,
    ) {
        let lane = self.lane(locked, partition);
        for mut link in [&lane.incoming, &lane.round] {
            // SAFETY: the partition is locked, and each entry is dropped before the next is made.
            while let Some(entry) = unsafe { entry_at(link.get()) } {
                if keep(&entry) {
                    link = &entry.header().next_queued[self.link];
                } else {
                    self.unlink(link, &entry, partition);
                }
            }
        }
    }

    fn lane(&self, locked: &Locked<T>, partition: u32) -> &Lane {
        locked.check(partition);
        &self.lanes[partition as usize]
    }

    fn unlink(&self, link: &Cell<Pointer>, entry: &Entry<'_, T>, partition: u32) {
        entry.header().queued[self.link].set(false);
        link.set(entry.header().next_queued[self.link].get());
        let lane = &self.lanes[partition as usize];
        if lane.incoming.get() == 0 && lane.round.get() == 0 {
            self.occupied.remove(partition);
        }
    }
}

/// # Safety
/// `pointer` must be none, or meet the demands of [`Entry::new`].
unsafe fn entry_at<'a, T: Table>(pointer: Pointer) -> Option<Entry<'a, T>> {
    // SAFETY: as the caller promises.
    (pointer != 0).then(|| unsafe { Entry::new(pointer, address::<EntryData<T>>(pointer)) })
}
