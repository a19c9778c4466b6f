//! An entry of a table, and its queue of cells.

use std::cell::{self, UnsafeCell};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, slice};

use rate_limit_core::counter::{Cell, Cells};
use rate_limit_core::{Error, Id, Result};

use super::arena::{self, Pointer, address};
use super::partition::Index;
use super::pin::Pin;
use super::table::Table;

/// What is in a `Cell` is guarded by the partition's lock.
#[repr(C)]
pub(super) struct Header {
    pub id: Id,
    pub next: cell::Cell<Pointer>,
    pub next_queued: cell::Cell<Pointer>,
    front: cell::Cell<Pointer>,
    back: cell::Cell<Pointer>,
    /// The number of the front cell. Each entry numbers its cells from another start.
    first_number: cell::Cell<u64>,
    cell_count: cell::Cell<u32>,
    label_length: u32,
    pub pins: AtomicU32,
    pub queued: cell::Cell<bool>,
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
    pub fn create(id: Id, fixed: T::Fixed, value: T::Value, label: &[u8]) -> Option<Pointer> {
        let pointer = arena::allocate(Self::size(label.len()))?;
        let record: *mut Self = address(pointer);
        assert!(record.is_aligned());
        // SAFETY: the memory is new, large enough and aligned, and zeros are a valid header.
        unsafe {
            let header = &mut (*record).header;
            (header.id, header.label_length) = (id, label.len() as u32);
            header.first_number.set(arena::control().made.fetch_add(1, Ordering::Relaxed) << 32);
            (&raw mut (*record).fixed).write(fixed);
            (&raw mut (*record).value).write(UnsafeCell::new(value));
            ptr::copy_nonoverlapping(label.as_ptr(), record.add(1).cast(), label.len());
        }
        Some(pointer)
    }

    /// # Safety
    /// The record must be in no chain or queue, and not pinned.
    pub unsafe fn destroy(pointer: Pointer) {
        // SAFETY: as the caller promises, nobody else can reach the record.
        unsafe {
            let header = &*address::<Header>(pointer);
            while header.cell_count.get() > 0 {
                CellList(header).pop();
            }
            arena::free(pointer, Self::size(header.label_length as usize));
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

/// An entry whose partition is locked.
pub struct Entry<'a, T: Table> {
    pub fixed: &'a T::Fixed,
    pub value: &'a mut T::Value,
    pub cells: CellList<'a>,
    pointer: Pointer,
    record: *const Record<T>,
    index: *mut Index,
}

impl<'a, T: Table> Entry<'a, T> {
    /// # Safety
    /// `record` must be the address of `pointer`, a live entry of the partition that has `index`.
    /// That must stay locked during `'a`, with no other `Entry` made for the same record.
    pub(super) unsafe fn new(
        pointer: Pointer,
        record: *const Record<T>,
        index: *mut Index,
    ) -> Self {
        // SAFETY: as the caller promises.
        let (shared, value) = unsafe { (&*record, &mut *(*record).value.get()) };
        Self {
            fixed: &shared.fixed,
            value,
            cells: CellList(&shared.header),
            pointer,
            record,
            index,
        }
    }

    pub fn id(&self) -> Id {
        self.cells.0.id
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
        self.cells.0.pins.load(Ordering::Acquire) > 0
    }

    #[inline(always)]
    pub fn pin(&self) -> Pin<T> {
        // SAFETY: the partition is locked, so the entry is not being removed.
        unsafe { Pin::new(self.pointer, self.record) }
    }

    /// Puts the entry in its partition's queue, unless it is there.
    pub fn enqueue(&mut self) {
        let header = self.cells.0;
        if !header.queued.replace(true) {
            // SAFETY: the partition is locked, and the index is not borrowed meanwhile.
            header.next_queued.set(unsafe { (&raw mut (*self.index).queue).replace(self.pointer) });
        }
    }
}

struct Node {
    cell: Cell,
    next: Pointer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CellRef {
    number: u64,
    node: *mut Node,
}

/// Cells leave only at the front, so a reference is good exactly while its number is in range.
pub struct CellList<'a>(&'a Header);

impl CellList<'_> {
    fn at(&self, position: u32, pointer: Pointer) -> Option<CellRef> {
        let number = self.0.first_number.get().wrapping_add(position.into());
        (pointer != 0).then(|| CellRef { number, node: address(pointer) })
    }

    /// The position and address of a cell that is still there.
    fn locate(&self, cell: CellRef) -> Option<(u32, *mut Node)> {
        let position = cell.number.wrapping_sub(self.0.first_number.get());
        (position < self.0.cell_count.get().into()).then_some((position as u32, cell.node))
    }
}

impl Cells<CellRef> for CellList<'_> {
    fn count(&self) -> usize {
        self.0.cell_count.get() as usize
    }

    fn front(&self) -> Option<CellRef> {
        self.at(0, self.0.front.get())
    }

    fn back(&self) -> Option<CellRef> {
        self.at(self.0.cell_count.get().checked_sub(1)?, self.0.back.get())
    }

    fn after(&self, cell: CellRef) -> Option<CellRef> {
        let (position, node) = self.locate(cell)?;
        // SAFETY: the cell is still in this list, whose partition is locked.
        self.at(position + 1, unsafe { (*node).next })
    }

    fn get(&self, cell: CellRef) -> Option<Cell> {
        // SAFETY: the cell is still in this list, whose partition is locked.
        self.locate(cell).map(|(_, node)| unsafe { (*node).cell })
    }

    fn set(&mut self, cell: CellRef, value: Cell) {
        if let Some((_, node)) = self.locate(cell) {
            // SAFETY: the cell is still in this list, whose partition is locked.
            unsafe { (*node).cell = value };
        }
    }

    fn push(&mut self, value: Cell) -> Result<CellRef> {
        let back = self.back();
        let pointer = arena::allocate(size_of::<Node>()).ok_or_else(Error::full)?;
        let added = self.at(self.0.cell_count.get(), pointer).ok_or_else(Error::full)?;
        // SAFETY: one node is new, and the other is in this list, whose partition is locked.
        unsafe {
            added.node.write(Node { cell: value, next: 0 });
            match back {
                Some(back) => (*back.node).next = pointer,
                None => self.0.front.set(pointer),
            }
        }
        self.0.back.set(pointer);
        self.0.cell_count.update(|count| count + 1);
        Ok(added)
    }

    fn pop(&mut self) {
        let Some(front) = self.front() else { return };
        self.0.first_number.update(|number| number.wrapping_add(1));
        self.0.cell_count.update(|count| count - 1);
        // SAFETY: once the node is unlinked and its number is out of range, nothing can reach it.
        unsafe { arena::free(self.0.front.replace((*front.node).next), size_of::<Node>()) }
    }
}
