//! Several short scans in a row of one index on a `bytea` column, at little more than the cost of one.

use std::cell::UnsafeCell;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::{ptr, thread};

use pgrx::pg_sys::{self, ScanDirection, SnapshotType};
use rate_limit_core::Result;
use rustc_hash::FxHasher;

use super::relation::Relation;
use super::row::Row;
use super::session;
use super::value::check_column;

const MAX_BOUND: usize = 60;

/// A `bytea` that needs no memory context.
#[repr(C)]
struct Bound {
    header: u32,
    bytes: [u8; MAX_BOUND],
}

impl Bound {
    fn new(bytes: &[u8]) -> Self {
        let mut bound = Self { header: 0, bytes: [0; _] };
        bound.bytes[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: the struct is laid out as a varlena, and has at least this size.
        unsafe {
            pgrx::set_varsize_4b((&raw mut bound).cast(), (pg_sys::VARHDRSZ + bytes.len()) as i32)
        };
        bound
    }
}

/// Sees all that has committed and this transaction's own changes, and takes no predicate locks.
pub struct IndexScan<'a> {
    index: pg_sys::Relation,
    scan: pg_sys::SysScanDesc,
    keys: [pg_sys::ScanKeyData; 2],
    /// The scan points to it, and leaves in it who is writing the latest row.
    snapshot: Box<UnsafeCell<pg_sys::SnapshotData>>,
    table: PhantomData<&'a Relation>,
}

impl<'a> IndexScan<'a> {
    pub fn begin(table: &'a Relation) -> Self {
        let snapshot_type = SnapshotType::SNAPSHOT_DIRTY;
        let snapshot = pg_sys::SnapshotData { snapshot_type, ..Default::default() };
        let snapshot = Box::new(UnsafeCell::new(snapshot));
        let mut keys = [pg_sys::ScanKeyData::default(); 2];
        let comparisons = [
            (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_BYTEAGE),
            (pg_sys::BTLessEqualStrategyNumber, pg_sys::F_BYTEALE),
        ];
        // SAFETY: the index is the table's, and the keys compare its column's type. Nothing is
        // fetched until `between` has given them values. After an error, the resource owner ends the scan.
        unsafe {
            check_column((*table.relation).rd_att, table.by.column, pg_sys::BYTEAOID);
            for (key, (strategy, function)) in keys.iter_mut().zip(comparisons) {
                let (column, none) = (table.by.column as i16 + 1, pg_sys::Datum::null());
                pg_sys::ScanKeyInit(key, column, strategy as u16, function.into(), none);
            }
            let index = pg_sys::index_open(table.index(), pg_sys::AccessShareLock as i32);
            let scan = pg_sys::systable_beginscan_ordered(
                table.relation,
                index,
                snapshot.get(),
                2,
                keys.as_mut_ptr(),
            );
            for key in keys.iter_mut() {
                key.sk_attno = 1;
            }
            Self { index, scan, keys, snapshot, table: PhantomData }
        }
    }

    /// Calls `visit` for the rows from `low` to `high` in order, until it breaks.
    ///
    /// A scan with no snapshot misses a row that is replaced while it runs: the old version is
    /// gone, and the index page was read before the new one was there. So a scan that has passed
    /// over a version is repeated until it meets the same versions in the same states twice. The
    /// one that was current between those two scans was then seen. `visit` may get a row again.
    pub fn between(
        &mut self,
        low: &[u8],
        high: &[u8],
        mut visit: impl FnMut(Row<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let bounds = [Bound::new(low), Bound::new(high)];
        let mut earlier = None;
        while let Some(met) = self.pass(&bounds, &mut visit)?
            && earlier.replace(met) != Some(met)
        {
            session::check_for_interrupts();
        }
        Ok(())
    }

    /// If it has passed over a version, returns a digest of all that it has met.
    fn pass(
        &mut self,
        bounds: &[Bound; 2],
        visit: &mut impl FnMut(Row<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<Option<u64>> {
        for (key, bound) in self.keys.iter_mut().zip(bounds) {
            key.sk_argument = ptr::from_ref(bound).into();
        }
        let (mut has_skipped, mut met) = (false, FxHasher::default());
        // SAFETY: the bounds outlive the fetches, and each tuple is used before the next is fetched.
        unsafe {
            let (scan, slot) = ((*self.scan).iscan, (*self.scan).slot);
            pg_sys::index_rescan(scan, self.keys.as_mut_ptr(), 2, ptr::null_mut(), 0);
            let forward = ScanDirection::ForwardScanDirection;
            while let Some(&mut place) = pg_sys::index_getnext_tid(scan, forward).as_mut() {
                let exists = pg_sys::index_fetch_heap(scan, slot);
                let is_new = exists && (*self.snapshot.get()).xmin != pg_sys::InvalidTransactionId;
                (place.ip_blkid.bi_hi, place.ip_blkid.bi_lo, place.ip_posid, exists, is_new)
                    .hash(&mut met);
                if !exists || is_new {
                    has_skipped = true;
                    continue;
                }
                let tuple = pg_sys::ExecFetchSlotHeapTuple(slot, false, ptr::null_mut());
                if visit(Row::new(tuple, (*slot).tts_tupleDescriptor))?.is_break() {
                    break;
                }
            }
        }
        Ok(has_skipped.then(|| met.finish()))
    }
}

impl Drop for IndexScan<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            // SAFETY: ends what `begin` began.
            unsafe {
                pg_sys::systable_endscan_ordered(self.scan);
                pg_sys::index_close(self.index, pg_sys::AccessShareLock as i32);
            }
        }
    }
}
