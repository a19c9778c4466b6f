//! Where this database's tables are.

use std::ffi::CStr;

use rate_limit_core::{Error, ErrorKind, Result};

use crate::pg::relation::{self, Access, Relation, ScanIndex, TableLock};
use crate::pg::replication::{self, CopyState};
use crate::pg::{Backend, Oid, hooks, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TableName {
    Rules,
    Grants,
    Generations,
    UnloggedCounters,
    LoggedCounters,
    Reservations,
    Journal,
    Overrides,
}

/// Each table, and the index on its first column, in the order of [`TableName`].
const TABLES: [(&CStr, &CStr); 8] = [
    (c"rules", c"rules_rule_set_idx"),
    (c"grants", c"grants_pkey"),
    (c"generations", c"generations_pkey"),
    (c"unlogged_counters", c"unlogged_counters_pkey"),
    (c"logged_counters", c"logged_counters_pkey"),
    (c"reservations", c"reservations_pkey"),
    (c"journal", c"journal_pkey"),
    (c"overrides", c"overrides_pkey"),
];

impl TableName {
    fn first_index(self) -> ScanIndex {
        ScanIndex { name: TABLES[self as usize].1, column: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Schema([Oid; TABLES.len()]);

/// Each is as of a number of [`hooks::changes`].
static CACHED: Backend<Option<(u64, Schema)>> = Backend::new(None);
static SUBSCRIPTION: Backend<Option<(u64, Option<u32>)>> = Backend::new(None);

impl Schema {
    pub fn find() -> Option<Self> {
        let changes = hooks::changes();
        match CACHED.with(|cached| *cached) {
            Some((seen, schema)) if seen == changes => Some(schema),
            _ => Self::look_up(changes),
        }
    }

    fn look_up(changes: u64) -> Option<Self> {
        let mut schema = Self([Oid::INVALID; TABLES.len()]);
        for (oid, (name, _)) in schema.0.iter_mut().zip(TABLES) {
            *oid = relation::find(name)?;
        }
        hooks::watch(schema.oid(TableName::Rules));
        hooks::watch_overrides(schema.oid(TableName::Overrides));
        CACHED.with(|cached| *cached = Some((changes, schema)));
        Some(schema)
    }

    pub fn current() -> Result<Self> {
        Self::find().ok_or_else(missing)
    }

    pub fn oid(&self, table: TableName) -> Oid {
        self.0[table as usize]
    }

    pub fn is_subscriber(&self) -> bool {
        self.subscription().is_some()
    }

    /// The OID of the oldest subscription to the journal, which stands for all the tables.
    pub fn subscription(&self) -> Option<u32> {
        let changes = hooks::changes();
        if let Some((seen, subscription)) = SUBSCRIPTION.with(|cached| *cached)
            && seen == changes
        {
            return subscription;
        }
        let all = replication::subscriptions(|table| table == self.oid(TableName::Journal));
        let oldest = all.iter().map(|&(oid, _)| oid).min();
        SUBSCRIPTION.with(|cached| *cached = Some((changes, oldest)));
        oldest
    }

    /// Whether a subscription is making its first copy. That takes each table as of another moment,
    /// so nothing may be concluded from two of them.
    pub fn is_being_copied(&self) -> bool {
        let tables = replication::subscriptions(|oid| self.0.contains(&oid));
        ![CopyState::Waiting, CopyState::Ready]
            .iter()
            .any(|all| tables.iter().all(|(_, state)| state == all))
    }

    /// Which of the tables this is.
    pub fn table(&self, oid: Oid) -> Option<TableName> {
        use TableName::*;
        [
            Rules,
            Grants,
            Generations,
            UnloggedCounters,
            LoggedCounters,
            Reservations,
            Journal,
            Overrides,
        ]
        .into_iter()
        .find(|&table| self.oid(table) == oid)
    }

    /// Waits for the table's lock, unless the extension is being dropped.
    pub fn open(&self, table: TableName, access: Access) -> Result<Relation> {
        self.open_by(table, table.first_index(), access)
    }

    /// Opens a table for scans on another index.
    pub fn open_by(&self, table: TableName, index: ScanIndex, access: Access) -> Result<Relation> {
        let oid = self.oid(table);
        let lock = match TableLock::try_acquire(oid, access) {
            Some(lock) => lock,
            // DROP EXTENSION may be waiting for another table that this transaction has locked.
            None if lock::is_extension_being_dropped() => {
                return Err(ErrorKind::NotFound.error("extension \"rate_limit\" is being dropped"));
            }
            None => TableLock::acquire(oid, access),
        };
        Relation::open(lock, index).ok_or_else(missing)
    }

    /// For background work: `None` if the table is locked, or has been dropped.
    pub fn try_open(&self, table: TableName, access: Access) -> Option<Relation> {
        let lock = TableLock::try_acquire(self.oid(table), access)?;
        // A reader takes no index: background work reads small tables whole.
        Relation::open(lock, table.first_index())
            .filter(|table| access == Access::Read || table.try_lock_indexes())
    }
}

fn missing() -> Error {
    match relation::find(TABLES[TableName::Rules as usize].0) {
        Some(_) => Error::mismatch(),
        None => ErrorKind::NotFound.error("the tables of extension \"rate_limit\" do not exist"),
    }
}
