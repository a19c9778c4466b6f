//! Advisory locks that `pg_advisory_lock` cannot name, so that no role can stall the limiter.

use pgrx::pg_sys::{self, LockAcquireResult};

/// The SQL functions put 1 or 2 in the tag's last field.
const OWN_CLASS: u16 = u16::from_be_bytes(*b"RL");
const MODE: i32 = pg_sys::ExclusiveLock as i32;

/// An exclusive lock within the current database, held until the transaction ends.
#[derive(Clone, Copy)]
pub enum Lock {
    /// On the rules, grants and generations.
    Catalog,
    /// On the rows of one stripe of counters.
    Stripe(u32),
    Reservation(u32),
}

impl Lock {
    fn tag(self) -> pg_sys::LOCKTAG {
        let (kind, number) = match self {
            Self::Catalog => (0, 0),
            Self::Stripe(number) => (1, number),
            Self::Reservation(number) => (2, number),
        };
        pg_sys::LOCKTAG {
            locktag_field1: super::session::database().into(),
            locktag_field2: kind,
            locktag_field3: number,
            locktag_field4: OWN_CLASS,
            locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
            locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        }
    }

    fn request(self, wait: bool) -> bool {
        // SAFETY: the tag is well formed.
        unsafe {
            pg_sys::LockAcquire(&self.tag(), MODE, false, !wait)
                != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
        }
    }

    pub fn acquire(self) {
        self.request(true);
    }

    pub fn try_acquire(self) -> bool {
        self.request(false)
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
