//! References that keep an entry in its table.

use std::sync::atomic::{AtomicU32, Ordering};

use rate_limit_core::Id;

use super::arena::Pointer;
use super::declare::Table;
use super::header::Record;
use super::partition::partition_of;
use crate::pg::Backend;

/// This process's pins. A FATAL error drops nothing, so those that are left are released at exit.
struct Registry {
    slots: Vec<Slot>,
    first_free: Option<u32>,
}

enum Slot {
    Taken(&'static AtomicU32),
    Free(Option<u32>),
}

static REGISTRY: Backend<Registry> = Backend::new(Registry { slots: Vec::new(), first_free: None });

/// Runs after every other exit callback of ours, so no pin is used afterwards.
pub(super) fn release_all() {
    for slot in REGISTRY.with(|registry| std::mem::take(&mut registry.slots)) {
        if let Slot::Taken(pins) = slot {
            pins.fetch_sub(1, Ordering::Release);
        }
    }
}

pub struct Pin<T: Table> {
    pub(super) pointer: Pointer,
    pub(super) record: *const Record<T>,
    pub(super) partition: u32,
    slot: u32,
}

impl<T: Table> Pin<T> {
    /// # Safety
    /// `record` must be the address of `pointer`, and be pinned or have its partition locked.
    pub(super) unsafe fn new(pointer: Pointer, record: *const Record<T>) -> Self {
        // SAFETY: the record is live, and stays so until the slot is freed.
        let (pins, id) = unsafe { (&(*record).header.pins, (*record).header.id) };
        let slot = REGISTRY.with(|registry| {
            let slot = registry.first_free.unwrap_or_else(|| {
                registry.slots.push(Slot::Free(None));
                registry.slots.len() as u32 - 1
            });
            if let Slot::Free(next) =
                std::mem::replace(&mut registry.slots[slot as usize], Slot::Taken(pins))
            {
                registry.first_free = next;
            }
            slot
        });
        pins.fetch_add(1, Ordering::Relaxed);
        Self { pointer, record, partition: partition_of(id), slot }
    }

    fn record(&self) -> &Record<T> {
        // SAFETY: the pin keeps the record alive.
        unsafe { &*self.record }
    }

    pub fn id(&self) -> Id {
        self.record().header.id
    }

    pub fn fixed(&self) -> &T::Fixed {
        &self.record().fixed
    }

    pub fn label(&self) -> &[u8] {
        // SAFETY: the pin keeps the record alive.
        unsafe { Record::label(self.record) }
    }

    pub fn partition(&self) -> u32 {
        self.partition
    }

    /// Tells this entry from every other that is pinned.
    pub fn key(&self) -> u64 {
        self.pointer
    }
}

impl<T: Table> Clone for Pin<T> {
    fn clone(&self) -> Self {
        // SAFETY: this pin keeps the record alive.
        unsafe { Self::new(self.pointer, self.record) }
    }
}

impl<T: Table> Drop for Pin<T> {
    fn drop(&mut self) {
        REGISTRY.with(|registry| {
            if let Some(slot) = registry.slots.get_mut(self.slot as usize)
                && let Slot::Taken(pins) = std::mem::replace(slot, Slot::Free(registry.first_free))
            {
                registry.first_free = Some(self.slot);
                pins.fetch_sub(1, Ordering::Release);
            }
        });
    }
}
