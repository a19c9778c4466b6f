//! This process and others: background workers, sleeping and waking.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::Result;
use rate_limit_core::time::Span;

use super::error::guard;
use super::session::{self, check_for_interrupts};
use super::transaction;

/// Exports `$main: fn(argument: u64) -> Result<()>` as what [`start_worker`] runs.
#[macro_export]
macro_rules! worker_main {
    ($main:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn rate_limit_worker(argument: pgrx::pg_sys::Datum) {
            // SAFETY: only the postmaster calls this, and this frame owns nothing.
            unsafe { $crate::pg::process::enter(argument, $main) }
        }
    };
}

pub fn id() -> i32 {
    // SAFETY: set once, when the process starts.
    unsafe { pg_sys::MyProcPid }
}

/// This process's index in the server's array of processes, and the length of that array.
pub fn number_and_count() -> (usize, usize) {
    // SAFETY: `MyProc` is an element of that array, from the process's start to its end.
    unsafe {
        let all = &*pg_sys::ProcGlobal;
        (pg_sys::MyProc.offset_from_unsigned(all.allProcs), all.allProcCount as usize)
    }
}

/// Asks for a worker. False if `max_worker_processes` has no free slot.
pub fn start_worker(argument: u64) -> bool {
    fn put(field: &mut [c_char], text: &CStr) {
        for (to, &from) in field.iter_mut().zip(text.to_bytes()) {
            *to = from as c_char;
        }
    }
    let mut worker = pg_sys::BackgroundWorker {
        bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION)
            as c_int,
        bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
        bgw_restart_time: pg_sys::BGW_NEVER_RESTART,
        bgw_main_arg: argument.into(),
        ..Default::default()
    };
    put(&mut worker.bgw_name, c"rate_limit worker");
    put(&mut worker.bgw_type, c"rate_limit worker");
    put(&mut worker.bgw_library_name, c"$libdir/rate_limit");
    put(&mut worker.bgw_function_name, c"rate_limit_worker");
    // SAFETY: the description is complete, and no handle is asked for.
    unsafe { pg_sys::RegisterDynamicBackgroundWorker(&mut worker, ptr::null_mut()) }
}

/// # Safety
/// Must be the first thing that a worker from [`start_worker`] does.
pub unsafe fn enter(argument: Datum, main: fn(u64) -> Result<()>) {
    unsafe extern "C-unwind" {
        #[cfg_attr(feature = "pg18", link_name = "pqsignal_be")]
        fn pqsignal(signal: c_int, handler: unsafe extern "C-unwind" fn(c_int));
        fn SignalHandlerForConfigReload(signal: c_int);
        fn die(signal: c_int);
    }
    // SAFETY: the usual start of a worker. The handlers only set a flag and the latch.
    unsafe {
        pqsignal(pg_sys::SIGHUP as c_int, SignalHandlerForConfigReload);
        pqsignal(pg_sys::SIGTERM as c_int, die);
        guard(|| {
            pg_sys::BackgroundWorkerUnblockSignals();
            main(argument.value() as u64)
        });
    }
}

/// Connects a worker to its database, or ends it if that is gone.
pub fn connect(database: Oid) -> Result<()> {
    assert!(session::database() == Oid::INVALID, "a process connects only once");
    let flags = pg_sys::BGWORKER_BYPASS_ALLOWCONN;
    // SAFETY: only a worker has no database yet.
    unsafe { pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, flags) };
    // DROP DATABASE WITH (FORCE) insists that the database's owner may end every process in it.
    // SAFETY: a cached row of pg_database starts with this struct, and is released after use.
    transaction::own(|| unsafe {
        let cache = pg_sys::SysCacheIdentifier::DATABASEOID as c_int;
        let row = pg_sys::SearchSysCache1(cache, database.into());
        if !row.is_null() {
            (*pg_sys::MyProc).roleId =
                (*pg_sys::GETSTRUCT(row).cast::<pg_sys::FormData_pg_database>()).datdba;
            pg_sys::ReleaseSysCache(row);
        }
        Ok(())
    })
}

/// What a worker does between transactions. Autovacuum learns of dead rows from these statistics.
pub fn rest(span: Span) {
    // SAFETY: no transaction is open, and the flag is one that a signal handler sets.
    unsafe {
        pg_sys::pgstat_report_stat(false);
        sleep(span);
        if (&raw mut pg_sys::ConfigReloadPending).replace(0) != 0 {
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
    }
}

/// Sleeps for up to `span`. Can be woken early, cancelled and timed out.
pub fn sleep(span: Span) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    let milliseconds = (span.clamp(0, 1_000_000_000) + 999) / 1000;
    // SAFETY: the latch is this process's own.
    unsafe {
        pg_sys::WaitLatch(
            pg_sys::MyLatch,
            events as c_int,
            milliseconds,
            pg_sys::PG_WAIT_EXTENSION,
        );
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    check_for_interrupts();
}

pub fn wake(pid: i32) {
    // SAFETY: process slots are never freed, and waking the wrong process is harmless.
    unsafe {
        let process = pg_sys::BackendPidGetProc(pid);
        if !process.is_null() {
            pg_sys::SetLatch(&raw mut (*process).procLatch);
        }
    }
}

/// Whether a process of this id is connected to a database.
pub fn is_connected(pid: i32) -> bool {
    // SAFETY: only looks through the process array.
    !unsafe { pg_sys::BackendPidGetProc(pid) }.is_null()
}
