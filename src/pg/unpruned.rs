//! Following an index to its rows without pruning their pages.
//!
//! An ordinary scan prunes each full page that has a newly dead row. Whoever deletes a page's rows a
//! few at a time would so have it rewritten again and again, though only vacuum can hand out its space.

use std::{ptr, thread};

use pgrx::itemptr::item_pointer_get_block_number_no_check;
use pgrx::pg_sys::{self, ScanDirection};

use super::guarded;

/// The latest row of a scan, whose page it keeps pinned.
#[derive(Default)]
pub(super) struct Unpruned {
    buffer: pg_sys::Buffer,
    tuple: pg_sys::HeapTupleData,
}

impl Unpruned {
    /// In place of `systable_getnext_ordered`. The tuple is good until the next call.
    ///
    /// # Safety
    /// `scan` must be an open ordered scan of a heap, on a primary.
    pub unsafe fn next(&mut self, scan: pg_sys::SysScanDesc) -> pg_sys::HeapTuple {
        // SAFETY: these are the steps of `heapam_index_fetch_tuple`, but for the pruning.
        unsafe {
            let (table, scan) = ((*scan).heap_rel, (*scan).iscan);
            while let Some(&mut mut place) =
                guarded::index_getnext_tid(scan, ScanDirection::ForwardScanDirection).as_mut()
            {
                let block = item_pointer_get_block_number_no_check(place);
                self.buffer = guarded::ReleaseAndReadBuffer(self.buffer, table, block);
                guarded::LockBuffer(self.buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                let is_visible = guarded::heap_hot_search_buffer(
                    &mut place,
                    table,
                    self.buffer,
                    (*scan).xs_snapshot,
                    &mut self.tuple,
                    &raw mut (*scan).kill_prior_tuple,
                    true,
                );
                guarded::LockBuffer(self.buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                if is_visible {
                    return &mut self.tuple;
                }
            }
            ptr::null_mut()
        }
    }
}

impl Drop for Unpruned {
    fn drop(&mut self) {
        // After an error, the resource owner lets the page go.
        if self.buffer != pg_sys::InvalidBuffer as pg_sys::Buffer && !thread::panicking() {
            // SAFETY: `next` has pinned it.
            unsafe { guarded::ReleaseBuffer(self.buffer) }
        }
    }
}
