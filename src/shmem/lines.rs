//! An entry's lines, in a treap: a search tree by label, and a heap by a hash of each node's place.
//! Callers cannot choose that, so the depth is logarithmic whatever the labels are.

use std::cell::Cell;
use std::cmp::Ordering;
use std::iter;
use std::ptr::NonNull;

use rate_limit_core::Result;
use rate_limit_core::counter::Lines;
use rate_limit_core::line::{Label, Line};
use smallvec::SmallVec;

use super::arena::{Pointer, address};
use super::header::Header;

/// What a line takes of the arena.
pub(super) const LINE_SIZE: usize = size_of::<Node>();

/// The positions of a node's children.
const LOWER: usize = 0;
const HIGHER: usize = 1;

/// Guarded by the partition's lock.
#[repr(C)]
struct Node {
    children: [Cell<Pointer>; 2],
    label: Label,
    pins: Cell<u32>,
    line: Cell<Line>,
}

/// Keeps a line where it is, as long as its entry is pinned too.
#[derive(Debug)]
pub struct LinePin {
    node: NonNull<Node>,
    /// Tells the line's entry from all others, even from a later one at the same address.
    entry: u32,
}

pub struct LineTree<'a> {
    header: &'a Header,
}

/// Spreads the bits of a pointer, as SplitMix64 does.
fn priority(pointer: Pointer) -> u64 {
    let mixed = (pointer ^ pointer >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl<'a> LineTree<'a> {
    pub(super) fn new(header: &'a Header) -> Self {
        Self { header }
    }

    /// The node that a link of this tree leads to. The result must not outlive its removal.
    fn follow(&self, link: &Cell<Pointer>) -> Option<&'a Node> {
        // SAFETY: a link is zero or leads to a node of this entry, whose partition is locked.
        unsafe { address::<Node>(link.get()).as_ref() }
    }

    /// The link that leads to a label's node, or that would.
    fn link_to(&self, label: Label) -> &'a Cell<Pointer> {
        let mut link = &self.header.lines;
        while let Some(node) = self.follow(link) {
            match label.cmp(&node.label) {
                Ordering::Less => link = &node.children[LOWER],
                Ordering::Greater => link = &node.children[HIGHER],
                Ordering::Equal => break,
            }
        }
        link
    }

    fn find(&self, label: Label) -> Option<&'a Node> {
        self.follow(self.link_to(label))
    }

    /// The lines from `start` on, toward the children on one side.
    fn walk(&self, start: Label, forward: usize) -> impl Iterator<Item = Line> {
        let passed = if forward == HIGHER { Ordering::Less } else { Ordering::Greater };
        let (mut ahead, mut next) = (SmallVec::<[&Node; 48]>::new(), &self.header.lines);
        iter::from_fn(move || {
            while let Some(node) = self.follow(next) {
                if node.label.cmp(&start) == passed {
                    next = &node.children[forward];
                } else {
                    ahead.push(node);
                    next = &node.children[1 - forward];
                }
            }
            let node = ahead.pop()?;
            next = &node.children[forward];
            Some(node.line.get())
        })
    }

    /// Every node on the way to its label must have been mapped, so that this cannot fail.
    fn insert(&mut self, pointer: Pointer, new: &'a Node) {
        let side = |node: &Node| usize::from(new.label > node.label);
        let mut link = &self.header.lines;
        while let Some(node) = self.follow(link)
            && priority(link.get()) > priority(pointer)
        {
            link = &node.children[side(node)];
        }
        // What was here is split into the new node's two subtrees.
        let (rest, mut ends) = (Cell::new(link.replace(pointer)), new.children.each_ref());
        while let Some(node) = self.follow(&rest) {
            let toward_new = side(node);
            ends[1 - toward_new].set(rest.get());
            ends[1 - toward_new] = &node.children[toward_new];
            rest.set(node.children[toward_new].replace(0));
        }
    }

    /// Has a link lead to the two subtrees of its node, joined.
    fn unlink(&mut self, mut link: &'a Cell<Pointer>, node: &'a Node) {
        // Following a pointer can fail, so each is followed once before anything changes.
        for side in [LOWER, HIGHER] {
            let first = self.follow(&node.children[side]);
            iter::successors(first, |node| self.follow(&node.children[1 - side])).count();
        }
        let rest = node.children.clone();
        while let (Some(lower), Some(higher)) =
            (self.follow(&rest[LOWER]), self.follow(&rest[HIGHER]))
        {
            let is_lower_first = priority(rest[LOWER].get()) > priority(rest[HIGHER].get());
            let (side, top) = if is_lower_first { (LOWER, lower) } else { (HIGHER, higher) };
            link.set(rest[side].get());
            link = &top.children[1 - side];
            rest[side].set(link.get());
        }
        link.set(rest[LOWER].get().max(rest[HIGHER].get()));
    }

    fn free(&mut self, link: &'a Cell<Pointer>, node: &'a Node) {
        let pointer = link.get();
        self.unlink(link, node);
        self.header.line_count.update(|count| count - 1);
        // SAFETY: the node is unlinked, and no pin can still be used on it.
        unsafe { self.header.share.free(pointer, LINE_SIZE) }
    }

    /// # Safety
    /// The entry must be about to be destroyed, so that no [`LinePin`] is used on it again.
    pub(super) unsafe fn free_all(&mut self) {
        while let Some(root) = self.follow(&self.header.lines) {
            self.free(&self.header.lines, root);
        }
    }

    fn entry(&self) -> u32 {
        (self.header.first_number.get() >> 32) as u32
    }

    fn pinned(&self, pin: &LinePin) -> Option<&'a Node> {
        if pin.entry != self.entry() {
            return None;
        }
        // SAFETY: the pin is of this entry, which is locked, and a pinned node is never removed.
        Some(unsafe { pin.node.as_ref() })
    }
}

impl Lines for LineTree<'_> {
    type Pin = LinePin;

    fn line_count(&self) -> usize {
        self.header.line_count.get() as usize
    }

    fn line(&self, label: Label) -> Option<Line> {
        self.find(label).map(|node| node.line.get())
    }

    fn lines_from(&self, first: Label) -> impl Iterator<Item = Line> {
        self.walk(first, HIGHER)
    }

    fn lines_back_from(&self, last: Label) -> impl Iterator<Item = Line> {
        self.walk(last, LOWER)
    }

    fn put_line(&mut self, line: Line) -> Result<()> {
        if let Some(node) = self.find(line.label) {
            node.line.set(line);
            return Ok(());
        }
        let pointer = self.header.share.allocate(LINE_SIZE)?;
        let (children, pins) = Default::default();
        let node: *mut Node = address(pointer);
        // SAFETY: the memory is new, large enough and aligned, and lasts until the node is removed.
        let node = unsafe {
            node.write(Node { children, label: line.label, pins, line: Cell::new(line) });
            &*node
        };
        self.insert(pointer, node);
        self.header.line_count.update(|count| count + 1);
        Ok(())
    }

    fn remove_line(&mut self, label: Label) -> bool {
        let link = self.link_to(label);
        let Some(node) = self.follow(link).filter(|node| node.pins.get() == 0) else {
            return false;
        };
        self.free(link, node);
        true
    }

    fn is_pinned(&self, label: Label) -> bool {
        self.find(label).is_some_and(|node| node.pins.get() > 0)
    }

    fn pin_line(&mut self, label: Label) -> Option<LinePin> {
        let node = self.find(label)?;
        node.pins.update(|pins| pins + 1);
        Some(LinePin { node: node.into(), entry: self.entry() })
    }

    fn change_line(&mut self, pin: &LinePin, change: impl FnOnce(&mut Line)) {
        if let Some(node) = self.pinned(pin) {
            let mut line = node.line.get();
            change(&mut line);
            line.label = node.label;
            node.line.set(line);
        }
    }

    fn unpin_line(&mut self, pin: LinePin) {
        if let Some(node) = self.pinned(&pin) {
            node.pins.update(|pins| pins - 1);
        }
    }
}
