//! The extension's own tables, read and written the way that system catalogs are: with no SQL, no
//! triggers and no privilege checks, and whatever the transaction's isolation level.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::ops::ControlFlow;
use std::{slice, thread};

use pgrx::pg_sys::ScanDirection::ForwardScanDirection;
use pgrx::pg_sys::{self, Oid, SnapshotType};
use rate_limit_core::time::Instant;
use rate_limit_core::{Id, Result};

use super::context::{MemoryContext, scoped};
use super::replication;
use super::row::Row;
use super::value::{Value, altered, check_column, form_tuple};

const SCHEMA: &CStr = c"rate_limit";

/// A table or index in the extension's schema.
pub fn find(name: &CStr) -> Option<Oid> {
    // SAFETY: both are catalog lookups that return no OID for a missing name.
    let oid = unsafe {
        pg_sys::get_relname_relid(name.as_ptr(), pg_sys::get_namespace_oid(SCHEMA.as_ptr(), true))
    };
    (oid != Oid::INVALID).then_some(oid)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// The lock goes when the table is closed, so an open transaction holds up no maintenance.
    Read,
    Write,
    /// Keeps all other writers out.
    WriteAlone,
}

impl Access {
    fn mode(self) -> i32 {
        (match self {
            Self::Read => pg_sys::AccessShareLock,
            Self::Write => pg_sys::RowExclusiveLock,
            Self::WriteAlone => pg_sys::ShareRowExclusiveLock,
        }) as i32
    }
}

/// A lock on a table, to open it with.
pub struct TableLock(Oid, Access);

impl TableLock {
    pub fn acquire(table: Oid, access: Access) -> Self {
        // SAFETY: a lock needs no open relation.
        unsafe { pg_sys::LockRelationOid(table, access.mode()) };
        Self(table, access)
    }

    pub fn try_acquire(table: Oid, access: Access) -> Option<Self> {
        // SAFETY: a lock needs no open relation.
        unsafe { pg_sys::ConditionalLockRelationOid(table, access.mode()) }
            .then_some(Self(table, access))
    }
}

/// Which versions of rows a scan sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sees {
    /// All that has committed, and this transaction's own changes. Takes no predicate locks, but
    /// can miss a row whose update commits during the scan.
    Newest,
    /// The same, and what other open transactions are changing: see [`Tuple::writer`].
    Dirty,
    /// What the active snapshot sees.
    Snapshot,
}

/// Which rows a scan returns, by the column that the index starts with.
#[derive(Clone, Copy)]
pub enum Range<'a> {
    All,
    Equal(Value<'a>),
    /// In order.
    After(Id),
    /// With this id, and at least this number in the next column. In order.
    Since(Id, i64),
    /// Of a `bytea`, with both ends.
    Between(&'a [u8], &'a [u8]),
    /// Of a time, up to and with this one.
    Until(Instant),
}

/// A version of a row, in the open table that it was found in. The caller keeps other writers of
/// that row out while it changes it.
pub struct Place<'t> {
    table: &'t Relation,
    pointer: pg_sys::ItemPointerData,
}

impl Place<'_> {
    pub fn delete(mut self) {
        self.table.indexes();
        // SAFETY: raises an error unless there is a live tuple at that place.
        unsafe { pg_sys::CatalogTupleDelete(self.table.relation, &mut self.pointer) }
    }

    /// A subscriber skips the update of a row that it has deleted, as its cleanup may have. So a
    /// published row is deleted and inserted instead.
    pub fn replace(mut self, values: &[Value<'_>]) {
        let (table, indexes) = (self.table, self.table.indexes());
        // SAFETY: the relation is open. The tuple is formed for it, and is not needed once stored.
        unsafe {
            if replication::is_published(table.relation) {
                self.delete();
                return table.insert(values);
            }
            scoped(|| {
                let tuple = form_tuple((*table.relation).rd_att, values);
                pg_sys::CatalogTupleUpdateWithInfo(
                    table.relation,
                    &mut self.pointer,
                    tuple,
                    indexes,
                )
            });
        }
    }
}

/// A row that a scan has found.
pub struct Tuple<'t, 'r> {
    pub row: Row<'r>,
    pub place: Place<'t>,
    /// Another open transaction that has inserted, changed or deleted this version.
    pub writer: Option<pg_sys::TransactionId>,
    /// That transaction has inserted it.
    pub is_uncommitted: bool,
}

impl Tuple<'_, '_> {
    /// Whether this transaction wrote this version.
    pub fn is_own(&self) -> bool {
        // SAFETY: the scan has the tuple's page pinned.
        unsafe {
            let inserter = (*(*self.row.tuple).t_data).t_choice.t_heap.t_xmin;
            pg_sys::TransactionIdIsCurrentTransactionId(inserter)
        }
    }

    /// Whether changing this version would wait for another transaction.
    pub fn is_locked(&self) -> bool {
        unsafe extern "C-unwind" {
            fn MultiXactIdIsRunning(multi: pg_sys::MultiXactId, is_lock_only: bool) -> bool;
        }
        // SAFETY: the scan has the tuple's page pinned. A torn read can only give a stale answer.
        unsafe {
            let header = &*(*self.row.tuple).t_data;
            let (flags, locker) = (u32::from(header.t_infomask), header.t_choice.t_heap.t_xmax);
            if flags & pg_sys::HEAP_XMAX_INVALID != 0 {
                false
            } else if flags & pg_sys::HEAP_XMAX_IS_MULTI != 0 {
                let is_lock_only = flags & pg_sys::HEAP_XMAX_LOCK_ONLY != 0;
                pg_sys::ffi::pg_guard_ffi_boundary(|| MultiXactIdIsRunning(locker, is_lock_only))
            } else {
                !pg_sys::TransactionIdIsCurrentTransactionId(locker)
                    && pg_sys::TransactionIdIsInProgress(locker)
            }
        }
    }
}

/// The index that a table's scans use.
#[derive(Clone, Copy)]
pub struct ScanIndex {
    pub name: &'static CStr,
    /// The column that it starts with.
    pub column: usize,
}

pub struct Relation {
    pub(super) relation: pg_sys::Relation,
    pub(super) by: ScanIndex,
    index: OnceCell<Oid>,
    access: Access,
    /// Opened by the first write. That may be within a scan, so they have a context of their own.
    indexes: OnceCell<(pg_sys::CatalogIndexState, MemoryContext)>,
}

impl Relation {
    /// `None` if the table has been dropped.
    pub fn open(TableLock(table, access): TableLock, by: ScanIndex) -> Option<Self> {
        // SAFETY: returns null or an open relation.
        unsafe {
            let relation = pg_sys::try_relation_open(table, pg_sys::NoLock as i32).as_mut()?;
            if (*relation.rd_rel).relam != pg_sys::HEAP_TABLE_AM_OID {
                altered();
            }
            let (index, indexes) = Default::default();
            Some(Self { relation, by, index, access, indexes })
        }
    }

    /// It is found under the table's lock, since REINDEX CONCURRENTLY gives it another OID.
    pub(super) fn index(&self) -> Oid {
        // SAFETY: the relation is open, and both lookups return no OID for what is missing.
        *self.index.get_or_init(|| unsafe {
            let (table, schema) = ((*self.relation).rd_id, (*(*self.relation).rd_rel).relnamespace);
            let index = pg_sys::get_relname_relid(self.by.name.as_ptr(), schema);
            if pg_sys::IndexGetRelation(index, true) != table {
                altered();
            }
            index
        })
    }

    /// Locks the indexes as the table is locked, unless one is taken, as by ALTER INDEX.
    pub fn try_lock_indexes(&self) -> bool {
        // SAFETY: the relation is open, and the result is a list of OIDs.
        let indexes =
            unsafe { pgrx::PgList::<()>::from_pg(pg_sys::RelationGetIndexList(self.relation)) };
        indexes.iter_oid().all(|index| TableLock::try_acquire(index, self.access).is_some())
    }

    /// Calls `visit` for each row, until it breaks or fails.
    pub fn scan<'t>(
        &'t self,
        range: Range<'_>,
        sees: Sees,
        mut visit: impl FnMut(Tuple<'t, '_>) -> Result<ControlFlow<()>>,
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
            let (mut keys, count) = self.keys(&range);
            // Reading a toasted value needs an active snapshot, whichever the scan uses.
            let pushed = !pg_sys::ActiveSnapshotSet();
            if pushed {
                pg_sys::PushCopiedSnapshot(pg_sys::GetLatestSnapshot());
            }
            let snapshot =
                if sees == Sees::Snapshot { pg_sys::GetActiveSnapshot() } else { &raw mut own };
            let mut scratch = MemoryContext::new(pg_sys::CurrentMemoryContext);
            // Under `ignore_system_indexes`, only the ordered kind of scan still uses its index.
            let (table, keys, shared) = (self.relation, keys.as_mut_ptr(), Access::Read.mode());
            let index = (count > 0).then(|| pg_sys::index_open(self.index(), shared));
            let scan = match index {
                Some(index) => {
                    pg_sys::systable_beginscan_ordered(table, index, snapshot, count, keys)
                }
                None => pg_sys::systable_beginscan(table, Oid::INVALID, false, snapshot, 0, keys),
            };
            let next = || match index {
                Some(_) => pg_sys::systable_getnext_ordered(scan, ForwardScanDirection),
                None => pg_sys::systable_getnext(scan),
            };
            let mut flow = Ok(ControlFlow::Continue(()));
            while flow == Ok(ControlFlow::Continue(()))
                && let Some(tuple) = next().as_mut()
            {
                let place = Place { table: self, pointer: tuple.t_self };
                let writer = [(*snapshot).xmin, (*snapshot).xmax]
                    .into_iter()
                    .find(|&xid| sees == Sees::Dirty && xid != pg_sys::InvalidTransactionId);
                let is_uncommitted = writer == Some((*snapshot).xmin);
                let row = Row::new(tuple, columns);
                flow = scratch.run(|| visit(Tuple { row, place, writer, is_uncommitted }));
                scratch.reset();
            }
            match index {
                Some(index) => {
                    pg_sys::systable_endscan_ordered(scan);
                    pg_sys::index_close(index, shared);
                }
                None => pg_sys::systable_endscan(scan),
            }
            if pushed {
                pg_sys::PopActiveSnapshot();
            }
            flow.map(|_| ())
        }
    }

    /// The scan keys for a range, and how many of them are used.
    fn keys(&self, range: &Range<'_>) -> ([pg_sys::ScanKeyData; 2], i32) {
        use pg_sys::{
            BTEqualStrategyNumber as EQUAL, BTGreaterEqualStrategyNumber, BTGreaterStrategyNumber,
            BTLessEqualStrategyNumber as AT_MOST,
        };
        let key = |offset: usize, strategy: u32, function: u32, datum: pg_sys::Datum, kind: Oid| {
            let (mut key, column) = (pg_sys::ScanKeyData::default(), self.by.column + offset);
            // SAFETY: the function compares values of the column's type, which the datum has.
            unsafe {
                check_column((*self.relation).rd_att, column, kind);
                pg_sys::ScanKeyInit(
                    &mut key,
                    column as i16 + 1,
                    strategy as u16,
                    function.into(),
                    datum,
                );
            }
            key
        };
        let by_id = |strategy, function, id: &Id| {
            key(0, strategy, function, id.0.as_ptr().into(), pg_sys::UUIDOID)
        };
        let by_value = |strategy, function, value: Value<'_>| {
            let (datum, kind) = value.datum().unwrap_or_else(|| altered());
            key(0, strategy, function, datum, kind)
        };
        let unused = pg_sys::ScanKeyData::default();
        match range {
            Range::All => ([unused; 2], 0),
            Range::Equal(Value::Uuid(id)) => ([by_id(EQUAL, pg_sys::F_UUID_EQ, id), unused], 1),
            Range::Equal(value) => {
                let (datum, kind) = value.datum().unwrap_or_else(|| altered());
                assert!(kind == pg_sys::TEXTOID, "tables are searched by id or by text");
                ([key(0, EQUAL, pg_sys::F_TEXTEQ, datum, kind), unused], 1)
            }
            Range::After(id) => {
                ([by_id(BTGreaterStrategyNumber, pg_sys::F_UUID_GT, id), unused], 1)
            }
            Range::Between(low, high) => {
                let from =
                    by_value(BTGreaterEqualStrategyNumber, pg_sys::F_BYTEAGE, Value::Bytes(low));
                ([from, by_value(AT_MOST, pg_sys::F_BYTEALE, Value::Bytes(high))], 2)
            }
            Range::Until(end) => {
                ([by_value(AT_MOST, pg_sys::F_TIMESTAMPTZ_LE, Value::Time(*end)), unused], 1)
            }
            Range::Since(id, number) => {
                let (strategy, kind) = (BTGreaterEqualStrategyNumber, pg_sys::INT8OID);
                let since = key(1, strategy, pg_sys::F_INT8GE, (*number).into(), kind);
                ([by_id(EQUAL, pg_sys::F_UUID_EQ, id), since], 2)
            }
        }
    }

    /// Reads each row in a range.
    pub fn collect<'t, T>(
        &'t self,
        range: Range<'_>,
        sees: Sees,
        mut read: impl FnMut(Tuple<'t, '_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.scan(range, sees, |found| {
            rows.push(read(found)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(rows)
    }

    pub fn count(&self, range: Range<'_>, sees: Sees) -> Result<usize> {
        Ok(self.collect(range, sees, |_| Ok(()))?.len())
    }

    /// Reads the first row with the given key.
    pub fn fetch<'t, T>(
        &'t self,
        key: Value<'_>,
        sees: Sees,
        mut read: impl FnMut(Tuple<'t, '_>) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut row = None;
        self.scan(Range::Equal(key), sees, |found| {
            row = Some(read(found)?);
            Ok(ControlFlow::Break(()))
        })?;
        Ok(row)
    }

    pub fn insert(&self, values: &[Value<'_>]) {
        let indexes = self.indexes();
        // SAFETY: the tuple is formed for this table, and is not needed once it is stored.
        unsafe {
            scoped(|| {
                let tuple = form_tuple((*self.relation).rd_att, values);
                pg_sys::CatalogTupleInsertWithInfo(self.relation, tuple, indexes)
            });
        }
    }

    /// Replaces `old`, or inserts a row if there is none.
    pub fn put(&self, old: Option<Place<'_>>, values: &[Value<'_>]) {
        match old {
            Some(old) => old.replace(values),
            None => self.insert(values),
        }
    }

    /// Deletes each row in a range that `is_chosen` picks, and returns how many.
    pub fn delete(
        &self,
        range: Range<'_>,
        mut is_chosen: impl FnMut(Row<'_>) -> bool,
    ) -> Result<usize> {
        let mut deleted = 0;
        self.scan(range, Sees::Newest, |found| {
            if is_chosen(found.row) {
                found.place.delete();
                deleted += 1;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(deleted)
    }

    /// Gets ready to write.
    fn indexes(&self) -> pg_sys::CatalogIndexState {
        assert!(self.access != Access::Read);
        // SAFETY: a relation is closed within its transaction. The state has one `IndexInfo` for
        // each index. The catalog routines cannot evaluate expressions, so such an index is refused.
        let open = || unsafe {
            let context = MemoryContext::new(pg_sys::CurTransactionContext);
            let state = context.run(|| pg_sys::CatalogOpenIndexes(self.relation));
            let infos = slice::from_raw_parts(
                (*state).ri_IndexRelationInfo,
                (*state).ri_NumIndices as usize,
            );
            if infos
                .iter()
                .any(|&info| !(*info).ii_Expressions.is_null() || !(*info).ii_Predicate.is_null())
            {
                altered();
            }
            (state, context)
        };
        self.indexes.get_or_init(open).0
    }
}

impl Drop for Relation {
    fn drop(&mut self) {
        // After an error, the resource owner closes everything.
        if thread::panicking() {
            return;
        }
        let unlock =
            if self.access == Access::Read { pg_sys::AccessShareLock } else { pg_sys::NoLock };
        // SAFETY: closes what `open` and `indexes` opened. The new command lets this transaction
        // change the same rows again.
        unsafe {
            if let Some(&(indexes, _)) = self.indexes.get() {
                pg_sys::CatalogCloseIndexes(indexes);
                pg_sys::CommandCounterIncrement();
            }
            pg_sys::relation_close(self.relation, unlock as i32);
        }
    }
}
