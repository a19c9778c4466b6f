//! The application's tables: what the catalogs say of them, their triggers and their rows.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use pgrx::PgList;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};
use rate_limit_core::Result;
use rate_limit_core::rule::limits;

use super::context::MemoryContext;
use super::row::Row;
use super::text::{from_cstring, from_server, to_cstring};
use super::{replication, session};

unsafe extern "C-unwind" {
    fn get_partition_ancestors(table: Oid) -> *mut pg_sys::List;
    fn find_all_inheritors(table: Oid, lock: c_int, parents: *mut c_void) -> *mut pg_sys::List;
}

/// The columns of `pg_trigger` that are read, from 0.
const TGRELID: usize = 1;
const TGPARENTID: usize = 2;
const TGFOID: usize = 4;
const TGARGS: usize = 15;

/// No encoding takes more than four bytes for a character.
const MAX_ARGUMENT_BYTES: usize = 4 * limits::MAX_NAME_BYTES;
const NO_WRITERS: c_int = pg_sys::ShareRowExclusiveLock as c_int;

/// A relation of any kind, as its row in `pg_class` was when this was made.
#[derive(Clone, Copy)]
pub struct UserTable(pg_sys::FormData_pg_class);

impl UserTable {
    pub fn find(table: Oid) -> Option<Self> {
        // SAFETY: the cache has one key, an OID. Its tuples start with these fixed columns, which
        // are copied before the tuple is released.
        unsafe {
            let tuple = pg_sys::SearchSysCache1(SysCacheIdentifier::RELOID as c_int, table.into());
            if tuple.is_null() {
                return None;
            }
            let class = *pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(tuple);
            pg_sys::ReleaseSysCache(tuple);
            Some(Self(class))
        }
    }

    pub fn oid(&self) -> Oid {
        self.0.oid
    }

    pub fn owner(&self) -> Oid {
        self.0.relowner
    }

    pub(super) fn schema(&self) -> Oid {
        self.0.relnamespace
    }

    pub(super) fn row_type(&self) -> Oid {
        self.0.reltype
    }

    pub fn name(&self) -> String {
        // SAFETY: a name ends with a zero byte within its array.
        unsafe { from_cstring(self.0.relname.data.as_ptr()) }
    }

    /// With its schema, and quoted for SQL.
    pub fn sql_name(&self) -> String {
        // SAFETY: both names are C strings, but for a missing schema's, which may be null.
        unsafe {
            let schema = pg_sys::get_namespace_name(self.schema());
            from_cstring(pg_sys::quote_qualified_identifier(schema, self.0.relname.data.as_ptr()))
        }
    }

    /// Whether it stores its rows itself.
    pub fn is_plain(&self) -> bool {
        self.0.relkind as u8 == pg_sys::RELKIND_RELATION
    }

    pub fn is_partitioned(&self) -> bool {
        self.0.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE
    }

    pub fn is_partition(&self) -> bool {
        self.0.relispartition
    }

    /// Neither temporary nor unlogged.
    pub fn is_permanent(&self) -> bool {
        self.0.relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT
    }

    pub fn is_temporary(&self) -> bool {
        self.0.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
    }

    pub fn is_subscribed(&self) -> bool {
        !replication::subscriptions(|table| table == self.oid()).is_empty()
    }

    pub fn has_trigger(&self, name: &str) -> bool {
        // SAFETY: takes a C string, and returns no OID for a missing trigger.
        unsafe { pg_sys::get_trigger_oid(self.oid(), to_cstring(name), true) != Oid::INVALID }
    }

    pub fn has_column(&self, name: &str) -> bool {
        // SAFETY: takes a C string, and returns 0 for a missing column.
        unsafe { pg_sys::get_attnum(self.oid(), to_cstring(name)) > 0 }
    }

    /// The table, and those that it is a partition of, nearest first.
    pub fn with_ancestors(self) -> Vec<Self> {
        // SAFETY: returns a list of OIDs, which is empty for a table that is no partition.
        let ancestors = unsafe {
            PgList::<c_void>::from_pg(pg_guard_ffi_boundary(|| get_partition_ancestors(self.0.oid)))
        };
        [self].into_iter().chain(ancestors.iter_oid().filter_map(Self::find)).collect()
    }

    /// Keeps writers out of the table and its partitions until the transaction ends, as CREATE
    /// TRIGGER does. Returns them all, the table first, or none if it has been dropped meanwhile.
    pub fn lock_with_partitions(&self) -> Vec<Self> {
        // SAFETY: a lock needs no open relation.
        unsafe { pg_sys::LockRelationOid(self.oid(), NO_WRITERS) };
        self.find_with_partitions(NO_WRITERS)
    }

    /// Takes the same lock on this table alone, unless that means waiting.
    pub fn try_lock(&self) -> bool {
        // SAFETY: a lock needs no open relation.
        unsafe { pg_sys::ConditionalLockRelationOid(self.oid(), NO_WRITERS) }
    }

    /// Whether another transaction is waiting for a table that this one has locked against all use.
    pub fn is_awaited(&self) -> bool {
        // SAFETY: raises an error if there is no such relation, and warns if the lock is not held.
        unsafe {
            let relation = pg_sys::relation_open(self.oid(), pg_sys::AccessShareLock as c_int);
            let is_awaited =
                pg_sys::LockHasWaitersRelation(relation, pg_sys::AccessExclusiveLock as c_int);
            pg_sys::relation_close(relation, pg_sys::NoLock as c_int);
            is_awaited
        }
    }

    /// The table and its partitions, with no lock on them.
    pub fn with_partitions(&self) -> Vec<Self> {
        self.find_with_partitions(pg_sys::NoLock as c_int)
    }

    fn find_with_partitions(&self, mode: c_int) -> Vec<Self> {
        let table = self.oid();
        if !self.is_partitioned() {
            return Vec::from_iter(Self::find(table));
        }
        // SAFETY: returns a list of OIDs.
        let all = unsafe {
            let all = pg_guard_ffi_boundary(|| find_all_inheritors(table, mode, ptr::null_mut()));
            PgList::<c_void>::from_pg(all)
        };
        all.iter_oid().filter_map(Self::find).collect()
    }

    /// Raises an error if a statement that is running uses the table, or has triggers to fire on it.
    pub fn check_not_in_use(&self, action: &CStr) {
        // SAFETY: raises an error if there is no such relation. The abort then closes it.
        unsafe {
            let relation = pg_sys::relation_open(self.oid(), pg_sys::AccessShareLock as c_int);
            pg_sys::CheckTableNotInUse(relation, action.as_ptr());
            pg_sys::relation_close(relation, pg_sys::NoLock as c_int);
        }
    }

    /// Visits all rows of a plain table that have committed or are this transaction's, whatever the
    /// isolation level, the privileges and the policies.
    pub fn each_row(&self, mut visit: impl FnMut(Row<'_>) -> Result<()>) -> Result<()> {
        assert!(self.is_plain());
        // SAFETY: a scan with no index works on any table. Each tuple is used before the next is
        // fetched, and nothing allocated for it outlives `visit`. After an error, the resource
        // owner ends the scan.
        let scan = || unsafe {
            let table = pg_sys::table_open(self.oid(), pg_sys::AccessShareLock as c_int);
            let (snapshot, no_keys) = (pg_sys::GetActiveSnapshot(), ptr::null_mut());
            let scan = pg_sys::systable_beginscan(table, Oid::INVALID, false, snapshot, 0, no_keys);
            let mut scratch = MemoryContext::new(pg_sys::CurrentMemoryContext);
            let mut result = Ok(());
            while result.is_ok()
                && let Some(tuple) = pg_sys::systable_getnext(scan).as_mut()
            {
                session::check_for_interrupts();
                result = scratch.run(|| visit(Row::new(tuple, (*table).rd_att)));
                scratch.reset();
            }
            pg_sys::systable_endscan(scan);
            pg_sys::table_close(table, pg_sys::NoLock as c_int);
            result
        };
        self.as_owner(|| session::with_latest_snapshot(scan))
    }

    /// Turning a column into JSON can run a cast that the table's owner has written. So that runs
    /// with the owner's rights, as an index's expression does in VACUUM.
    fn as_owner<T>(&self, body: impl FnOnce() -> T) -> T {
        let (mut user, mut flags) = (Oid::INVALID, 0);
        // SAFETY: the user and the settings are put back, here or by the abort.
        unsafe {
            pg_sys::GetUserIdAndSecContext(&mut user, &mut flags);
            let restricted = flags | pg_sys::SECURITY_RESTRICTED_OPERATION as c_int;
            pg_sys::SetUserIdAndSecContext(self.owner(), restricted);
            let level = pg_sys::NewGUCNestLevel();
            session::set(c"search_path", "pg_catalog, pg_temp", pg_sys::GucAction::GUC_ACTION_SAVE);
            let result = body();
            pg_sys::AtEOXact_GUC(false, level);
            pg_sys::SetUserIdAndSecContext(user, flags);
            result
        }
    }
}

/// The table and the first argument of each trigger that runs `function` on a wanted table. Leaves
/// out those that partitions inherit, and those whose argument is too long to be a name.
pub fn triggers_of(
    function: Oid,
    is_wanted: impl Fn(&UserTable) -> bool,
) -> Vec<(UserTable, String)> {
    let (mut found, mode) = (Vec::new(), pg_sys::AccessShareLock as c_int);
    // SAFETY: a scan of a catalog, whose tuples are each used before the next is fetched.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::TriggerRelationId, mode);
        let (no_snapshot, no_keys) = (ptr::null_mut(), ptr::null_mut());
        let scan =
            pg_sys::systable_beginscan(catalog, Oid::INVALID, false, no_snapshot, 0, no_keys);
        while let Some(tuple) = pg_sys::systable_getnext(scan).as_mut() {
            let row = Row::new(tuple, (*catalog).rd_att);
            let oid = |column| {
                row.datum(column, pg_sys::OIDOID)
                    .map_or(Oid::INVALID, |it| (it.value() as u32).into())
            };
            if oid(TGFOID) == function
                && oid(TGPARENTID) == Oid::INVALID
                && let Some(table) = UserTable::find(oid(TGRELID)).filter(&is_wanted)
                && let Ok(first) = CStr::from_bytes_until_nul(row.bytes(TGARGS).unwrap_or_default())
                && first.count_bytes() <= MAX_ARGUMENT_BYTES
            {
                found.push((table, from_server(first.to_bytes()).into_owned()));
            }
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(catalog, mode);
    }
    found
}

pub fn quote_literal(text: &str) -> String {
    // SAFETY: takes and returns a C string.
    unsafe { from_cstring(pg_sys::quote_literal_cstr(to_cstring(text))) }
}

/// Runs a command such as CREATE TRIGGER, with the current user's rights and without its notices.
pub fn execute(command: &str) {
    // SAFETY: the usual use of SPI. Ending the nest level, here or by the abort, restores the setting.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        session::set(c"client_min_messages", "warning", pg_sys::GucAction::GUC_ACTION_SAVE);
        pg_sys::SPI_connect();
        pg_sys::SPI_execute(to_cstring(command), false, 0);
        pg_sys::SPI_finish();
        pg_sys::AtEOXact_GUC(true, level);
    }
}
