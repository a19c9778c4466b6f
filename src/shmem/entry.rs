//! An entry of a table, while its partition is locked.

use std::sync::atomic::Ordering;

use rate_limit_core::Id;

use super::arena::Pointer;
use super::cells::CellList;
use super::declare::Table;
use super::header::{Header, Record};
use super::pin::Pin;

/// An entry whose partition is locked.
pub struct Entry<'a, T: Table> {
    pub fixed: &'a T::Fixed,
    pub value: &'a mut T::Value,
    pub cells: CellList<'a>,
    pub(super) pointer: Pointer,
    record: *const Record<T>,
}

impl<'a, T: Table> Entry<'a, T> {
    /// # Safety
    /// `record` must be the address of `pointer`, a live entry. Its partition
    /// must stay locked during `'a`, with no other `Entry` made for the same record.
    pub(super) unsafe fn new(pointer: Pointer, record: *const Record<T>) -> Self {
        // SAFETY: as the caller promises.
        let (shared, value) = unsafe { (&*record, &mut *(*record).value.get()) };
        Self { fixed: &shared.fixed, value, cells: CellList::new(&shared.header), pointer, record }
    }

    pub(super) fn header(&self) -> &'a Header {
        // SAFETY: the entry cannot be removed while it is borrowed.
        unsafe { &(*self.record).header }
    }

    pub fn id(&self) -> Id {
        self.header().id
    }

    pub fn label(&self) -> &'a [u8] {
        // SAFETY: the entry cannot be removed while it is borrowed.
        unsafe { Record::label(self.record) }
    }

    /// See [`Pin::key`].
    pub fn key(&self) -> u64 {
        self.pointer
    }

    pub fn is_pinned(&self) -> bool {
        self.header().pins.load(Ordering::Acquire) > 0
    }

    pub fn pin(&self) -> Pin<T> {
        // SAFETY: the partition is locked, so the entry is not being removed.
        unsafe { Pin::new(self.pointer, self.record) }
    }
}
