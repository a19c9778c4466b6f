//! Groups, which let some of a table's entries be visited without passing the others.
//!
//! In each partition a group is a doubly linked list. Its head is a bare header with the group's
//! id, which is the only one in the list with nothing before it, and which goes with the last entry.

use rate_limit_core::{Id, Result};

use super::arena::{Pointer, address};
use super::header::Header;
use super::index::{FEWEST_BUCKETS, Index};
use super::share::Share;

/// The size of the smallest array of buckets. Each other size would take a block of the arena.
const HEAD: usize = FEWEST_BUCKETS * size_of::<Pointer>();
const _: () = assert!(HEAD >= size_of::<Header>());

/// The first entry of a group, or zero.
pub(super) fn first(heads: &mut Index, group: Id) -> Pointer {
    // SAFETY: the head is live, and the lock is held.
    heads.link_to(group, |_, _| true).map_or(0, |(_, head)| unsafe { (*head).next_in_group.get() })
}

/// Puts the entry that `create` makes into a group.
///
/// # Safety
/// `create` must return a new entry of the partition that `heads` belongs to.
pub(super) unsafe fn join(
    heads: &mut Index,
    group: Id,
    create: impl FnOnce() -> Result<Pointer>,
) -> Result<Pointer> {
    // SAFETY: the lock is held, lists hold live headers, and zeros are a valid header.
    unsafe {
        let pointer = match heads.link_to(group, |_, _| true) {
            Some((link, _)) => *link,
            None => heads.insert(group, || {
                let pointer = Share::NONE.allocate(HEAD)?;
                (*address::<Header>(pointer)).id = group;
                Ok(pointer)
            })?,
        };
        let head = &*address::<Header>(pointer);
        let next = address::<Header>(head.next_in_group.get()).as_ref();
        let created = create().inspect_err(|_| {
            if let Some(empty) = next.is_none().then(|| unlink_head(heads, group)).flatten() {
                empty.free();
            }
        })?;
        let entry = &*address::<Header>(created);
        entry.previous_in_group.set(pointer);
        entry.next_in_group.set(head.next_in_group.replace(created));
        if let Some(next) = next {
            next.previous_in_group.set(created);
        }
        Ok(created)
    }
}

/// Takes an entry out of its group, if it is in one. Returns a head that has no entry left.
///
/// # Safety
/// The entry must be of the partition that `heads` belongs to.
pub(super) unsafe fn leave(heads: &mut Index, entry: &Header) -> Option<Unlinked> {
    // SAFETY: the lock is held, and lists hold live headers.
    unsafe {
        let previous = address::<Header>(entry.previous_in_group.get()).as_ref()?;
        let next = address::<Header>(entry.next_in_group.get()).as_ref();
        if next.is_none() && previous.previous_in_group.get() == 0 {
            return unlink_head(heads, previous.id);
        }
        previous.next_in_group.set(entry.next_in_group.get());
        if let Some(next) = next {
            next.previous_in_group.set(entry.previous_in_group.get());
        }
        None
    }
}

fn unlink_head(heads: &mut Index, group: Id) -> Option<Unlinked> {
    let (link, head) = heads.link_to(group, |_, _| true)?;
    // SAFETY: the link has just been found, and the lock is held.
    Some(Unlinked(unsafe { heads.unlink(link, &*head) }))
}

/// A head that is in no index.
#[must_use]
pub(super) struct Unlinked(Pointer);

impl Unlinked {
    /// # Safety
    /// No entry may be left to lead to it.
    pub unsafe fn free(self) {
        // SAFETY: as the caller promises.
        unsafe { Share::NONE.free(self.0, HEAD) }
    }
}
