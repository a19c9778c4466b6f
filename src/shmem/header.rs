//! How an entry is laid out in the arena.

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, slice};

use rate_limit_core::{Id, Result};

use super::account::Account;
use super::arena::{self, Pointer, address};
use super::declare::Table;

/// How many queues an entry can be in at once.
pub(super) const LINKS: usize = 2;

/// What is in a `Cell` is guarded by the partition's lock.
#[repr(C)]
pub(super) struct Header {
    pub id: Id,
    pub next: Cell<Pointer>,
    /// See [`super::group`]. Zero unless the entry is in a group.
    pub previous_in_group: Cell<Pointer>,
    pub next_in_group: Cell<Pointer>,
    pub next_queued: [Cell<Pointer>; LINKS],
    pub front: Cell<Pointer>,
    pub back: Cell<Pointer>,
    /// The number of the front cell. Each entry numbers its cells from another start.
    pub first_number: Cell<u64>,
    pub cell_count: Cell<u32>,
    label_length: u32,
    pub pins: AtomicU32,
    pub queued: [Cell<bool>; LINKS],
    pub account: Account,
}

/// Followed in memory by the label.
#[repr(C)]
pub(super) struct Record<T: Table> {
    pub header: Header,
    pub fixed: T::Fixed,
    pub value: UnsafeCell<T::Value>,
}

impl<T: Table> Record<T> {
    fn size(label_length: usize) -> usize {
        const { assert!(align_of::<Self>() <= 16) };
        size_of::<Self>() + label_length
    }

    /// A record that is in no chain yet.
    pub fn create(
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
        account: Account,
    ) -> Result<Pointer> {
        let pointer = account.allocate(Self::size(label.len()))?;
        let record: *mut Self = address(pointer);
        assert!(record.is_aligned());
        // SAFETY: the memory is new, large enough and aligned, and zeros are a valid header.
        unsafe {
            let header = &mut (*record).header;
            (header.id, header.label_length, header.account) = (id, label.len() as u32, account);
            header.first_number.set(arena::state().made.fetch_add(1, Ordering::Relaxed) << 32);
            (&raw mut (*record).fixed).write(fixed);
            (&raw mut (*record).value).write(UnsafeCell::new(value));
            ptr::copy_nonoverlapping(label.as_ptr(), record.add(1).cast(), label.len());
        }
        Ok(pointer)
    }

    /// # Safety
    /// The record must have no cells, be in no chain or queue, and not be pinned.
    pub unsafe fn destroy(pointer: Pointer) {
        // SAFETY: as the caller promises, nobody else can reach the record.
        unsafe {
            let header = &*address::<Header>(pointer);
            header.account.free(pointer, Self::size(header.label_length as usize));
        }
    }

    /// # Safety
    /// The record must not be destroyed during `'a`.
    pub unsafe fn label<'a>(record: *const Self) -> &'a [u8] {
        // SAFETY: `create` put the label there, and it never changes.
        unsafe {
            slice::from_raw_parts(record.add(1).cast(), (*record).header.label_length as usize)
        }
    }
}
