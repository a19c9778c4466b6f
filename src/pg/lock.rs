//! Heavyweight locks. Ours are advisory locks that `pg_advisory_lock` cannot name, so that no role
//! can stall the limiter.

use pgrx::pg_sys::{self, LockAcquireResult, Oid};

use super::{process, session};

/// The SQL functions put 1 or 2 in the tag's last field.
const OWN_CLASS: u16 = u16::from_be_bytes(*b"RL");
const MODE: i32 = pg_sys::ExclusiveLock as i32;

/// A lock within the current database. It is exclusive unless taken by [`Lock::share`], and is held
/// until the transaction ends or [`Lock::release`].
#[derive(Clone, Copy)]
pub enum Lock {
    /// On the rules, grants and generations.
    Catalog,
    /// On the rows of one stripe of counters.
    Stripe(u32),
    Reservation(u32),
    /// On what one transaction of a hosted database has given back.
    Receipt(u32),
    /// Shared by the reports that are reading those for a rule set.
    Reports(u32),
    /// On the overrides of one value.
    Override(u32),
    /// On the names that the overrides of some rule sets are kept under.
    OverrideNames(u32),
}

fn advisory(database: Oid, kind: u32, number: u32) -> pg_sys::LOCKTAG {
    pg_sys::LOCKTAG {
        locktag_field1: database.into(),
        locktag_field2: kind,
        locktag_field3: number,
        locktag_field4: OWN_CLASS,
        locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
        locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
    }
}

impl Lock {
    fn tag(self) -> pg_sys::LOCKTAG {
        let (kind, number) = match self {
            Self::Catalog => (0, 0),
            Self::Stripe(number) => (1, number),
            Self::Reservation(number) => (2, number),
            Self::Receipt(number) => (3, number),
            Self::Reports(number) => (4, number),
            Self::Override(number) => (10, number),
            Self::OverrideNames(number) => (11, number),
        };
        advisory(session::database(), kind, number)
    }

    fn request(self, mode: i32, wait: bool) -> bool {
        // SAFETY: the tag is well formed.
        unsafe {
            pg_sys::LockAcquire(&self.tag(), mode, false, !wait)
                != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
        }
    }

    pub fn acquire(self) {
        self.request(MODE, true);
    }

    pub fn try_acquire(self) -> bool {
        self.request(MODE, false)
    }

    /// Keeps out whoever wants the lock alone.
    pub fn share(self) {
        self.request(pg_sys::ShareLock as i32, true);
    }

    pub fn try_share(self) -> bool {
        self.request(pg_sys::ShareLock as i32, false)
    }

    /// Shares it until the result is dropped.
    pub fn share_briefly(self) -> SessionLock {
        let (tag, mode) = (self.tag(), pg_sys::ShareLock as i32);
        // A wait can be granted and cancelled at once, and an abort frees no session's lock. So the
        // transaction waits, and the session then has it without waiting.
        self.share();
        // SAFETY: the tag is well formed, and the transaction has just got the lock.
        unsafe {
            pg_sys::LockAcquire(&tag, mode, true, false);
            pg_sys::LockRelease(&tag, mode, false);
        }
        SessionLock(tag, mode)
    }

    /// Waits for those who have it now, in any mode.
    pub fn wait_for_holders(self) {
        self.acquire();
        self.release();
    }

    /// Lets go early.
    pub fn release(self) {
        // SAFETY: warns if the lock is not held.
        unsafe { pg_sys::LockRelease(&self.tag(), MODE, false) };
    }
}

pub fn wait_for_transaction(xid: pg_sys::TransactionId) {
    // SAFETY: with no operation named, the relation and tuple are not used.
    unsafe {
        pg_sys::XactLockTableWait(
            xid,
            std::ptr::null_mut(),
            std::ptr::null_mut(),
            pg_sys::XLTW_Oper::XLTW_None,
        );
    }
}

/// A lock of the process's own, which needs no transaction and goes when this is dropped.
pub struct SessionLock(pg_sys::LOCKTAG, i32);

impl SessionLock {
    fn try_acquire(tag: pg_sys::LOCKTAG, mode: i32) -> Option<Self> {
        // SAFETY: the tag is well formed.
        let result = unsafe { pg_sys::LockAcquire(&tag, mode, true, true) };
        (result != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL).then(|| Self(tag, mode))
    }

    /// The one lock of the whole server, on setting up shared memory. This polls, because a worker
    /// that has not yet connected has no deadlock timer and so cannot queue.
    pub fn set_up() -> Self {
        loop {
            match Self::try_acquire(advisory(Oid::INVALID, 0, 0), MODE) {
                Some(lock) => return lock,
                None => process::sleep(1000),
            }
        }
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        // SAFETY: the lock is held.
        unsafe { pg_sys::LockRelease(&self.0, self.1, true) };
    }
}

/// Whether another process has an object locked against all use, or is waiting to.
fn is_locked_exclusively(database: Oid, catalog: Oid, object: Oid) -> bool {
    let tag = pg_sys::LOCKTAG {
        locktag_field1: database.into(),
        locktag_field2: catalog.into(),
        locktag_field3: object.into(),
        locktag_field4: 0,
        locktag_type: pg_sys::LockTagType::LOCKTAG_OBJECT as u8,
        locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
    };
    SessionLock::try_acquire(tag, pg_sys::AccessShareLock as i32).is_none()
}

/// Whether a command such as DROP DATABASE is waiting for this process to leave.
pub fn is_database_wanted() -> bool {
    is_locked_exclusively(Oid::INVALID, pg_sys::DatabaseRelationId, session::database())
}

/// Whether another transaction has begun DROP EXTENSION.
pub fn is_extension_being_dropped() -> bool {
    // SAFETY: a catalog lookup, which gives no OID for a missing name.
    let extension = unsafe { pg_sys::get_extension_oid(c"rate_limit".as_ptr(), true) };
    is_locked_exclusively(session::database(), pg_sys::ExtensionRelationId, extension)
}
