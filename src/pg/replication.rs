//! A table's part in logical replication.

use std::ptr;

use pgrx::pg_sys::{self, Oid};

use super::builtin::call;
use super::row::Row;

/// `pg_subscription_rel`, and its columns `srsubid`, `srrelid` and `srsubstate`, from 0.
const SUBSCRIBED_TABLES: u32 = 6102;
const SUBSCRIPTION: usize = 0;
const TABLE: usize = 1;
const STATE: usize = 2;

/// Whether the running trigger was fired by a subscription's change or its first copy, and not by
/// the SQL of another trigger that those have fired.
pub fn is_applying() -> bool {
    // SAFETY: both read the backend's state, and take no argument.
    unsafe { pg_sys::IsLogicalWorker() && call(pg_sys::pg_trigger_depth, []).value() == 1 }
}

/// A number that `initdb` has made to be unique.
pub fn system_identifier() -> u64 {
    // SAFETY: reads the control file's copy in shared memory.
    unsafe { pg_sys::GetSystemIdentifier() }
}

/// How far a subscription has got with a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyState {
    Waiting,
    Copying,
    Ready,
}

/// Each subscription to each of these tables: its OID, and how far it has got.
pub fn subscriptions(is_wanted: impl Fn(Oid) -> bool) -> Vec<(u32, CopyState)> {
    let (mut found, mode) = (Vec::new(), pg_sys::AccessShareLock as i32);
    // SAFETY: a scan of a catalog, whose tuples are each used before the next is fetched.
    unsafe {
        let catalog = pg_sys::table_open(SUBSCRIBED_TABLES.into(), mode);
        let (no_snapshot, no_keys) = (ptr::null_mut(), ptr::null_mut());
        let scan =
            pg_sys::systable_beginscan(catalog, Oid::INVALID, false, no_snapshot, 0, no_keys);
        while let Some(tuple) = pg_sys::systable_getnext(scan).as_mut() {
            let row = Row::new(tuple, (*catalog).rd_att);
            let value = |column, kind| row.datum(column, kind).map_or(0, |datum| datum.value());
            if is_wanted(Oid::from(value(TABLE, pg_sys::OIDOID) as u32)) {
                let state = match value(STATE, pg_sys::CHAROID) as u8 {
                    b'i' => CopyState::Waiting,
                    b'r' => CopyState::Ready,
                    _ => CopyState::Copying,
                };
                found.push((value(SUBSCRIPTION, pg_sys::OIDOID) as u32, state));
            }
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(catalog, mode);
    }
    found
}

/// Whether a publication sends a table's inserts and updates.
///
/// # Safety
/// The relation must be open.
pub(super) unsafe fn is_published(table: pg_sys::Relation) -> bool {
    let mut description = pg_sys::PublicationDesc::default();
    // SAFETY: fills in the description, which the relation then caches.
    unsafe { pg_sys::RelationBuildPublicationDesc(table, &mut description) };
    description.pubactions.pubinsert && description.pubactions.pubupdate
}
