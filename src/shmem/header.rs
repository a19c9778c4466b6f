//! How an entry is laid out in the arena.

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, slice};

use rate_limit_core::{Id, Result};

use super::arena::{self, Pointer, address};
use super::declare::Table;
use super::share::Share;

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
    /// The root of the entry's lines.
    pub lines: Cell<Pointer>,
    pub cell_count: Cell<u32>,
    pub line_count: Cell<u32>,
    label_length: u32,
    pub pins: AtomicU32,
    pub queued: [Cell<bool>; LINKS],
    pub share: Share,
}

/// Followed in memory by the label.
#[repr(C)]
pub(super) struct EntryData<T: Table> {
    pub header: Header,
    pub fixed: T::Fixed,
    pub value: UnsafeCell<T::Value>,
}

impl<T: Table> EntryData<T> {
    fn size(label_length: usize) -> usize {
        const { assert!(align_of::<Self>() <= 16) };
        size_of::<Self>() + label_length
    }

    /// An entry that is in no chain yet.
    pub fn create(
        id: Id,
        fixed: T::Fixed,
        value: T::Value,
        label: &[u8],
        share: Share,
    ) -> Result<Pointer> {
        let pointer = share.allocate(Self::size(label.len()))?;
        let data: *mut Self = address(pointer);
        assert!(data.is_aligned());
        // SAFETY: the memory is new, large enough and aligned, and zeros are a valid header.
        unsafe {
            let header = &mut (*data).header;
            (header.id, header.label_length, header.share) = (id, label.len() as u32, share);
            header.first_number.set(arena::state().made.fetch_add(1, Ordering::Relaxed) << 32);
            (&raw mut (*data).fixed).write(fixed);
            (&raw mut (*data).value).write(UnsafeCell::new(value));
            ptr::copy_nonoverlapping(label.as_ptr(), data.add(1).cast(), label.len());
        }
        Ok(pointer)
    }

    /// # Safety
    /// The entry must have no cells or lines, be in no chain or queue, and not be pinned.
    pub unsafe fn destroy(pointer: Pointer) {
        // SAFETY: as the caller promises, nobody else can reach the entry.
        unsafe {
            let header = &*address::<Header>(pointer);
            header.share.free(pointer, Self::size(header.label_length as usize));
        }
    }

    /// # Safety
    /// The entry must not be destroyed during `'a`.
    pub unsafe fn label<'a>(data: *const Self) -> &'a [u8] {
        // SAFETY: `create` put the label there, and it never changes.
        unsafe { slice::from_raw_parts(data.add(1).cast(), (*data).header.label_length as usize) }
    }
}
