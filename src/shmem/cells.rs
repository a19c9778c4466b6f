//! An entry's queue of cells.

use std::ptr::NonNull;

use rate_limit_core::Result;
use rate_limit_core::counter::{Cell, Cells};
use rate_limit_core::time::Instant;

use super::arena::{Pointer, address};
use super::header::Header;
use super::lines::LineTree;

/// What a cell takes of the arena.
pub(super) const CELL_SIZE: usize = size_of::<Node>();

/// A line takes about as much of a row as so many cells.
const CELLS_PER_LINE: usize = 4;

struct Node {
    cell: Cell,
    next: Pointer,
    /// This and `jump` are good only while the cell that they lead to is in the list.
    previous: Pointer,
    /// To an earlier cell: see [`jump_length`].
    jump: Pointer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CellRef {
    number: u64,
    node: NonNull<Node>,
}

/// Cells leave only at the front, so a reference is good exactly while its number is in range.
pub struct CellList<'a> {
    header: &'a Header,
    pub(super) lines: LineTree<'a>,
}

/// Cells are numbered in runs, and each jumps to the first of its run. The first jumps to the cell
/// whose number is its own without the lowest set bit, as in a Fenwick tree. So only one new cell in
/// a run has to read old ones to find its jump, which takes cache misses with the lock held.
fn jump_length(number: u64) -> Option<u32> {
    const RUN: u64 = 16;
    match number % RUN {
        0 => 1u32.checked_shl(number.trailing_zeros()),
        within => Some(within as u32),
    }
}

impl<'a> CellList<'a> {
    pub(super) fn new(header: &'a Header) -> Self {
        Self { header, lines: LineTree::new(header) }
    }

    /// How many cells would take as long to save as the entry's cells and lines do.
    pub fn weight(&self) -> usize {
        self.count() + self.header.line_count.get() as usize * CELLS_PER_LINE
    }

    fn number(&self, position: u32) -> u64 {
        self.header.first_number.get().wrapping_add(position.into())
    }

    fn at(&self, position: u32, pointer: Pointer) -> Option<CellRef> {
        Some(CellRef { number: self.number(position), node: NonNull::new(address(pointer))? })
    }

    /// The cell that a jump from this one leads to, with its pointer.
    fn jump(&self, cell: CellRef) -> Option<(CellRef, Pointer)> {
        let (position, node) = self.locate(cell)?;
        let target = position.checked_sub(jump_length(cell.number)?)?;
        // SAFETY: the cell is still in this list, whose partition is locked, and so is the target.
        let pointer = unsafe { (*node).jump };
        Some((self.at(target, pointer)?, pointer))
    }

    /// Where a new cell at the back jumps to. Jumps from the cell before it lead there.
    fn next_jump(&self) -> Option<Pointer> {
        let number = self.number(self.header.cell_count.get());
        let target = number.checked_sub(jump_length(number)?.into())?;
        let (mut cell, mut pointer) = (self.back()?, self.header.back.get());
        while cell.number != target {
            (cell, pointer) = self.jump(cell)?;
        }
        Some(pointer)
    }

    /// The position and address of a cell that is still there.
    fn locate(&self, cell: CellRef) -> Option<(u32, *mut Node)> {
        let position = cell.number.wrapping_sub(self.header.first_number.get());
        (position < self.header.cell_count.get().into())
            .then_some((position as u32, cell.node.as_ptr()))
    }
}

impl<'a> Cells for CellList<'a> {
    type Ref = CellRef;
    type Lines = LineTree<'a>;

    fn lines(&self) -> &LineTree<'a> {
        &self.lines
    }

    fn lines_mut(&mut self) -> &mut LineTree<'a> {
        &mut self.lines
    }

    fn count(&self) -> usize {
        self.header.cell_count.get() as usize
    }

    fn front(&self) -> Option<CellRef> {
        self.at(0, self.header.front.get())
    }

    fn back(&self) -> Option<CellRef> {
        self.at(self.header.cell_count.get().checked_sub(1)?, self.header.back.get())
    }

    fn after(&self, cell: CellRef) -> Option<CellRef> {
        let (position, node) = self.locate(cell)?;
        // SAFETY: the cell is still in this list, whose partition is locked.
        self.at(position + 1, unsafe { (*node).next })
    }

    fn before(&self, cell: CellRef) -> Option<CellRef> {
        let (position, node) = self.locate(cell)?;
        // SAFETY: the cell is still in this list, whose partition is locked.
        self.at(position.checked_sub(1)?, unsafe { (*node).previous })
    }

    fn first_from(&self, expires_at: Instant) -> Option<CellRef> {
        let qualifies =
            |cell: &CellRef| self.get(*cell).is_some_and(|cell| cell.expires_at() >= expires_at);
        let earlier = |&cell: &CellRef| {
            let far = self.jump(cell).map(|(cell, _)| cell).filter(qualifies);
            far.or_else(|| self.before(cell).filter(qualifies))
        };
        std::iter::successors(self.back().filter(qualifies), earlier).last()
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
        let (back, jump) = (self.back(), self.next_jump().unwrap_or(0));
        let pointer = self.header.share.allocate(CELL_SIZE)?;
        let added = self.at(self.header.cell_count.get(), pointer).expect("it is allocated");
        // SAFETY: one node is new, and the other is in this list, whose partition is locked.
        unsafe {
            added.node.write(Node { cell: value, next: 0, previous: self.header.back.get(), jump });
            match back {
                Some(back) => (*back.node.as_ptr()).next = pointer,
                None => self.header.front.set(pointer),
            }
        }
        self.header.back.set(pointer);
        self.header.cell_count.update(|count| count + 1);
        Ok(added)
    }

    fn pop(&mut self) {
        let Some(front) = self.front() else { return };
        self.header.first_number.update(|number| number.wrapping_add(1));
        self.header.cell_count.update(|count| count - 1);
        // SAFETY: once the node is unlinked and its number is out of range, nothing can reach it.
        unsafe {
            self.header
                .share
                .free(self.header.front.replace((*front.node.as_ptr()).next), CELL_SIZE)
        }
    }
}
