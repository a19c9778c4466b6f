//! An entry of a table, while its partition is locked.

use std::sync::atomic::Ordering;

use rate_limit_core::Id;

use super::arena::Pointer;
use super::cells::{CELL_SIZE, CellList};
use super::declare::Table;
use super::header::{EntryData, Header};
use super::lines::LINE_SIZE;
use super::pin::Pin;

/// An entry whose partition is locked.
pub struct Entry<'a, T: Table> {
    pub fixed: &'a T::Fixed,
    pub value: &'a mut T::Value,
    pub cells: CellList<'a>,
    pub(super) pointer: Pointer,
    data: *const EntryData<T>,
}

impl<'a, T: Table> Entry<'a, T> {
    /// # Safety
    /// `data` must be the address of `pointer`, a live entry. Its partition
    /// must stay locked during `'a`, with no other `Entry` made for the same entry.
    pub(super) unsafe fn new(pointer: Pointer, data: *const EntryData<T>) -> Self {
        // SAFETY: as the caller promises.
        let (shared, value) = unsafe { (&*data, &mut *(*data).value.get()) };
        Self { fixed: &shared.fixed, value, cells: CellList::new(&shared.header), pointer, data }
    }

    pub(super) fn header(&self) -> &'a Header {
        // SAFETY: the entry cannot be removed while it is borrowed.
        unsafe { &(*self.data).header }
    }

    pub fn id(&self) -> Id {
        self.header().id
    }

    pub fn label(&self) -> &'a [u8] {
        // SAFETY: the entry cannot be removed while it is borrowed.
        unsafe { EntryData::label(self.data) }
    }

    /// See [`Pin::key`].
    pub fn key(&self) -> u64 {
        self.pointer
    }

    /// About how many bytes it takes, with its cells and lines.
    pub fn size(&self) -> usize {
        size_of::<EntryData<T>>()
            + self.label().len()
            + self.header().cell_count.get() as usize * CELL_SIZE
            + self.header().line_count.get() as usize * LINE_SIZE
    }

    pub fn is_pinned(&self) -> bool {
        self.pins() > 0
    }

    pub fn pins(&self) -> u32 {
        self.header().pins.load(Ordering::Acquire)
    }

    pub fn pin(&self) -> Pin<T> {
        // SAFETY: the partition is locked, so the entry is not being removed.
        unsafe { Pin::new(self.pointer, self.data) }
    }
}
