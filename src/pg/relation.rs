//! The extension's own tables, read and written the way that system catalogs are: with no SQL, no
//! triggers and no privilege checks, and whatever the transaction's isolation level.

use std::cell::Cell;
use std::ffi::CStr;
use std::ops::ControlFlow;
use std::{ptr, slice, thread};

use pgrx::pg_sys::{self, Oid, SnapshotType};
use rate_limit_core::Result;

use super::datum::{Value, altered, form_tuple};
use super::memory::scoped;
use super::row::Row;

pub(super) const SCHEMA: &CStr = c"rate_limit";
const WRITING: i32 = pg_sys::RowExclusiveLock as i32;

/// A table or index in the extension's schema.
pub fn find(name: &CStr) -> Option<Oid> {
    // SAFETY: both are catalog lookups that return no OID for a missing name.
    let oid = unsafe {
        pg_sys::get_relname_relid(name.as_ptr(), pg_sys::get_namespace_oid(SCHEMA.as_ptr(), true))
    };
    (oid != Oid::INVALID).then_some(oid)
}

/// Locks tables for [`Access::Write`], never waiting for one while holding another. So whoever
/// locks them for maintenance may do so in any order.
pub fn lock_for_writing(tables: &[Oid]) {
    let mut order = tables.to_vec();
    while let Some((&first, rest)) = order.split_first() {
        // SAFETY: a lock needs no open relation.
        unsafe { pg_sys::LockRelationOid(first, WRITING) };
        let Some(taken) = rest.iter().position(|&table| !try_lock_for_writing(table)) else {
            return;
        };
        for &table in &order[..=taken] {
            // SAFETY: this lock has just been taken.
            unsafe { pg_sys::UnlockRelationOid(table, WRITING) };
        }
        order.swap(0, taken + 1);
    }
}

pub fn try_lock_for_writing(table: Oid) -> bool {
    // SAFETY: a lock needs no open relation.
    unsafe { pg_sys::ConditionalLockRelationOid(table, WRITING) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The lock goes when the table is closed, so an open transaction holds up no maintenance.
    Read,
    Write,
    /// Keeps all other writers out.
    WriteAlone,
}

/// Which versions of rows a scan sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sees {
    /// All that has committed, and this transaction's own changes. Takes no predicate locks, but
    /// can miss a row whose update commits during the scan.
    Newest,
    /// The same, and what other open transactions are changing: see [`Found::writer`].
    Dirty,
    /// What had committed when the scan began.
    Snapshot,
}

/// Which rows a scan returns, by the column that the index starts with.
#[derive(Clone, Copy)]
pub enum Range<'a> {
    All,
    Equal(Value<'a>),
    /// In order.
    After(Value<'a>),
}

/// Where a version of a row is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place([u16; 3]);

impl Place {
    fn pointer(self) -> pg_sys::ItemPointerData {
        let [bi_hi, bi_lo, ip_posid] = self.0;
        pg_sys::ItemPointerData { ip_blkid: pg_sys::BlockIdData { bi_hi, bi_lo }, ip_posid }
    }
}

pub struct Found<'a> {
    pub row: Row<'a>,
    pub place: Place,
    /// Another open transaction that has inserted, changed or deleted this version.
    pub writer: Option<pg_sys::TransactionId>,
}

pub struct Relation {
    relation: pg_sys::Relation,
    index: Oid,
    key_column: usize,
    access: Access,
    /// Opened by the first write.
    indexes: Cell<pg_sys::CatalogIndexState>,
}

impl Relation {
    /// `None` if the table has been dropped. Scans use `index`, which starts with `key_column`.
    pub fn open(table: Oid, (index, key_column): (&CStr, usize), access: Access) -> Option<Self> {
        let mode = match access {
            Access::Read => pg_sys::AccessShareLock,
            Access::Write => pg_sys::RowExclusiveLock,
            Access::WriteAlone => pg_sys::ShareRowExclusiveLock,
        };
        // SAFETY: returns null or an open relation. The index is found under the table's lock,
        // since REINDEX CONCURRENTLY gives it another OID.
        unsafe {
            let relation = pg_sys::try_relation_open(table, mode as i32).as_mut()?;
            let index = pg_sys::get_relname_relid(index.as_ptr(), (*relation.rd_rel).relnamespace);
            if (*relation.rd_rel).relam != pg_sys::HEAP_TABLE_AM_OID
                || pg_sys::IndexGetRelation(index, true) != table
            {
                altered();
            }
            Some(Self { relation, index, key_column, access, indexes: Cell::new(ptr::null_mut()) })
        }
    }

    /// Calls `visit` for each row, until it breaks or fails.
    pub fn scan(
        &self,
        range: Range<'_>,
        sees: Sees,
        mut visit: impl FnMut(Found<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let snapshot_type = match sees {
            Sees::Dirty => SnapshotType::SNAPSHOT_DIRTY,
            _ => SnapshotType::SNAPSHOT_SELF,
        };
        let mut own = pg_sys::SnapshotData { snapshot_type, ..Default::default() };
        // SAFETY: the key has its column's type. Each tuple is used before the
        // next is fetched, and nothing allocated for it outlives `visit`. After an error, the
        // resource owner ends the scan.
        unsafe {
            let columns = (*self.relation).rd_att;
            let mut key = self.key(&range);
            let keys = key.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
            // Reading a toasted value needs an active snapshot, whichever the scan uses.
            let pushed = sees == Sees::Snapshot || !pg_sys::ActiveSnapshotSet();
            if pushed {
                pg_sys::PushCopiedSnapshot(pg_sys::GetLatestSnapshot());
            }
            let snapshot =
                if sees == Sees::Snapshot { pg_sys::GetActiveSnapshot() } else { &raw mut own };
            let count = i32::from(!keys.is_null());
            let scan = pg_sys::systable_beginscan(
                self.relation,
                self.index,
                count > 0,
                snapshot,
                count,
                keys,
            );
            let mut flow = Ok(ControlFlow::Continue(()));
            while flow == Ok(ControlFlow::Continue(()))
                && let Some(tuple) = pg_sys::systable_getnext(scan).as_mut()
            {
                let (block, offset) = (tuple.t_self.ip_blkid, tuple.t_self.ip_posid);
                let place = Place([block.bi_hi, block.bi_lo, offset]);
                let writers = [(*snapshot).xmin, (*snapshot).xmax].into_iter();
                let writer = writers
                    .filter(|_| sees == Sees::Dirty)
                    .find(|&xid| xid != pg_sys::InvalidTransactionId);
                flow = scoped(|| visit(Found { row: Row::new(tuple, columns), place, writer }));
            }
            pg_sys::systable_endscan(scan);
            if pushed {
                pg_sys::PopActiveSnapshot();
            }
            flow.map(|_| ())
        }
    }

    fn key(&self, range: &Range<'_>) -> Option<pg_sys::ScanKeyData> {
        let (value, strategy, function) = match range {
            Range::All => return None,
            Range::Equal(value @ Value::Uuid(_)) => {
                (value, pg_sys::BTEqualStrategyNumber, pg_sys::F_UUID_EQ)
            }
            Range::After(value @ Value::Uuid(_)) => {
                (value, pg_sys::BTGreaterStrategyNumber, pg_sys::F_UUID_GT)
            }
            Range::Equal(value @ Value::Text(_)) => {
                (value, pg_sys::BTEqualStrategyNumber, pg_sys::F_TEXTEQ)
            }
            _ => unreachable!("no table is searched that way"),
        };
        let mut key = pg_sys::ScanKeyData::default();
        // SAFETY: the function compares values of the column's type.
        unsafe {
            let datum = value.for_column((*self.relation).rd_att, self.key_column)?;
            pg_sys::ScanKeyInit(
                &mut key,
                self.key_column as i16 + 1,
                strategy as u16,
                function.into(),
                datum,
            );
        }
        Some(key)
    }

    /// Reads each row in a range.
    pub fn collect<T>(
        &self,
        range: Range<'_>,
        sees: Sees,
        mut read: impl FnMut(Found<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.scan(range, sees, |found| {
            rows.push(read(found)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(rows)
    }

    /// Reads the first row with the given key.
    pub fn fetch<T>(
        &self,
        key: Value<'_>,
        sees: Sees,
        mut read: impl FnMut(Found<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut row = None;
        self.scan(Range::Equal(key), sees, |found| {
            row = Some(read(found)?);
            Ok(ControlFlow::Break(()))
        })?;
        Ok(row)
    }

    /// Inserts a row, or replaces the one at `old`. The caller keeps other writers of that row out.
    pub fn put(&self, old: Option<Place>, values: &[Value<'_>]) {
        let indexes = self.indexes();
        // SAFETY: the tuple is formed for this table, and is not needed once it is stored.
        unsafe {
            scoped(|| {
                let tuple = form_tuple((*self.relation).rd_att, values);
                match old {
                    Some(old) => pg_sys::CatalogTupleUpdateWithInfo(
                        self.relation,
                        &mut old.pointer(),
                        tuple,
                        indexes,
                    ),
                    None => pg_sys::CatalogTupleInsertWithInfo(self.relation, tuple, indexes),
                }
            });
        }
    }

    pub fn delete(&self, place: Place) {
        self.indexes();
        // SAFETY: raises an error unless there is a live tuple at that place.
        unsafe { pg_sys::CatalogTupleDelete(self.relation, &mut place.pointer()) }
    }

    /// Gets ready to write.
    fn indexes(&self) -> pg_sys::CatalogIndexState {
        assert!(self.access != Access::Read);
        if self.indexes.get().is_null() {
            // SAFETY: the result has one `IndexInfo` for each index. The catalog routines cannot
            // evaluate expressions, so an index that has any is refused.
            unsafe {
                let state = pg_sys::CatalogOpenIndexes(self.relation);
                let infos = slice::from_raw_parts(
                    (*state).ri_IndexRelationInfo,
                    (*state).ri_NumIndices as usize,
                );
                if infos.iter().any(|&info| {
                    !(*info).ii_Expressions.is_null() || !(*info).ii_Predicate.is_null()
                }) {
                    altered();
                }
                self.indexes.set(state);
            }
        }
        self.indexes.get()
    }
}

impl Drop for Relation {
    fn drop(&mut self) {
        // After an error, the resource owner closes everything.
        if thread::panicking() {
            return;
        }
        let wrote = !self.indexes.get().is_null();
        let unlock =
            if self.access == Access::Read { pg_sys::AccessShareLock } else { pg_sys::NoLock };
        // SAFETY: closes what `open` and `indexes` opened. The new command lets this transaction
        // change the same rows again.
        unsafe {
            if wrote {
                pg_sys::CatalogCloseIndexes(self.indexes.get());
                pg_sys::CommandCounterIncrement();
            }
            pg_sys::relation_close(self.relation, unlock as i32);
        }
    }
}
