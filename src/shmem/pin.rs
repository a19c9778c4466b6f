//! References that keep an entry in its table.

use std::sync::atomic::{AtomicU32, Ordering};

use rate_limit_core::Id;

use super::arena::Pointer;
use super::declare::Table;
use super::header::EntryData;
use super::partition::partition_of;
use crate::pg::Backend;

/// This process's pins. A FATAL error drops nothing, so those that are left are released at exit.
struct Registry {
    slots: Vec<Registration>,
    first_free: Option<u32>,
}

enum Registration {
    Taken(&'static AtomicU32),
    Free(Option<u32>),
}

static REGISTRY: Backend<Registry> = Backend::new(Registry { slots: Vec::new(), first_free: None });

/// Runs after every other exit callback of ours, so no pin is used afterwards.
pub(super) fn release_all() {
    for slot in REGISTRY.with(|registry| std::mem::take(&mut registry.slots)) {
        if let Registration::Taken(pins) = slot {
            pins.fetch_sub(1, Ordering::Release);
        }
    }
}

pub struct Pin<T: Table> {
    pub(super) pointer: Pointer,
    pub(super) data: *const EntryData<T>,
    pub(super) partition: u32,
    slot: u32,
}

impl<T: Table> Pin<T> {
    /// # Safety
    /// `data` must be the address of `pointer`, and be pinned or have its partition locked.
    pub(super) unsafe fn new(pointer: Pointer, data: *const EntryData<T>) -> Self {
        // SAFETY: the entry is live, and stays so until the slot is freed.
        let (pins, id) = unsafe { (&(*data).header.pins, (*data).header.id) };
        let slot = REGISTRY.with(|registry| {
            let slot = registry.first_free.unwrap_or_else(|| {
                registry.slots.push(Registration::Free(None));
                registry.slots.len() as u32 - 1
            });
            if let Registration::Free(next) =
                std::mem::replace(&mut registry.slots[slot as usize], Registration::Taken(pins))
            {
                registry.first_free = next;
            }
            slot
        });
        pins.fetch_add(1, Ordering::Relaxed);
        Self { pointer, data, partition: partition_of(id), slot }
    }

    fn data(&self) -> &EntryData<T> {
        // SAFETY: the pin keeps the entry alive.
        unsafe { &*self.data }
    }

    pub fn id(&self) -> Id {
        self.data().header.id
    }

    pub fn fixed(&self) -> &T::Fixed {
        &self.data().fixed
    }

    pub fn label(&self) -> &[u8] {
        // SAFETY: the pin keeps the entry alive.
        unsafe { EntryData::label(self.data) }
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
        // SAFETY: this pin keeps the entry alive.
        unsafe { Self::new(self.pointer, self.data) }
    }
}

impl<T: Table> Drop for Pin<T> {
    fn drop(&mut self) {
        REGISTRY.with(|registry| {
            if let Some(slot) = registry.slots.get_mut(self.slot as usize)
                && let Registration::Taken(pins) =
                    std::mem::replace(slot, Registration::Free(registry.first_free))
            {
                registry.first_free = Some(self.slot);
                pins.fetch_sub(1, Ordering::Release);
            }
        });
    }
}
