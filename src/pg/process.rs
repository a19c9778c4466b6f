//! Background workers, sleeping, and transactions of a process's own.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use pgrx::pg_sys::{self, Datum, GucAction, Oid};
use rate_limit_core::Result;
use rate_limit_core::time::Span;

use super::function::guard;
use super::session::{self, check_for_interrupts, with_snapshot};

/// Exports `$main: fn(argument: Oid) -> Result<()>` as what [`start_worker`] runs.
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

/// Asks for a worker in the current database. False if there is no free slot.
#[cold]
pub fn start_worker(argument: Oid) -> bool {
    fn put(field: &mut [c_char], text: &CStr) {
        field.iter_mut().zip(text.to_bytes()).for_each(|(to, &from)| *to = from as c_char);
    }
    let argument = u64::from(session::database().to_u32()) << 32 | u64::from(argument.to_u32());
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
    put(&mut worker.bgw_library_name, c"rate_limit");
    put(&mut worker.bgw_function_name, c"rate_limit_worker");
    // SAFETY: the description is complete, and no handle is asked for.
    unsafe { pg_sys::RegisterDynamicBackgroundWorker(&mut worker, ptr::null_mut()) }
}

/// # Safety
/// Must be the first thing that a worker from [`start_worker`] does.
pub unsafe fn enter(argument: Datum, main: fn(Oid) -> Result<()>) {
    unsafe extern "C-unwind" {
        #[cfg_attr(feature = "pg18", link_name = "pqsignal_be")]
        fn pqsignal(signal: c_int, handler: unsafe extern "C-unwind" fn(c_int));
        fn SignalHandlerForConfigReload(signal: c_int);
        fn SignalHandlerForShutdownRequest(signal: c_int);
    }
    let (database, argument) = ((argument.value() >> 32) as u32, argument.value() as u32);
    // SAFETY: the usual start of a worker. The handlers only set a flag and the latch.
    unsafe {
        pqsignal(pg_sys::SIGHUP as c_int, SignalHandlerForConfigReload);
        pqsignal(pg_sys::SIGTERM as c_int, SignalHandlerForShutdownRequest);
        guard(|| {
            pg_sys::BackgroundWorkerUnblockSignals();
            let flags = pg_sys::BGWORKER_BYPASS_ALLOWCONN;
            pg_sys::BackgroundWorkerInitializeConnectionByOid(database.into(), Oid::INVALID, flags);
            belong_to_database_owner()?;
            main(argument.into())
        });
    }
}

/// Lets the database's owner end this process, which DROP DATABASE WITH (FORCE) insists on.
fn belong_to_database_owner() -> Result<()> {
    // SAFETY: a cached row of pg_database starts with this struct, and is released after use.
    transaction(|| unsafe {
        let cache = pg_sys::SysCacheIdentifier::DATABASEOID as c_int;
        let row = pg_sys::SearchSysCache1(cache, session::database().into());
        if !row.is_null() {
            (*pg_sys::MyProc).roleId =
                (*pg_sys::GETSTRUCT(row).cast::<pg_sys::FormData_pg_database>()).datdba;
            pg_sys::ReleaseSysCache(row);
        }
        Ok(())
    })
}

pub fn shutdown_requested() -> bool {
    // SAFETY: a flag that a signal handler sets.
    unsafe { (&raw const pg_sys::ShutdownRequestPending).read_volatile() != 0 }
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

/// Runs `body` in a transaction of its own, in a process that has none open and no client waiting.
/// The commit waits for no disk and no standby, so that its locks are soon free.
pub fn transaction<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the transaction has no snapshot yet when its mode is set. If `body` fails, the
    // error ends the process, which aborts the transaction.
    unsafe {
        assert!(!pg_sys::IsTransactionOrTransactionBlock());
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::XactIsoLevel = pg_sys::XACT_READ_COMMITTED as c_int;
        pg_sys::XactReadOnly = false;
        if pg_sys::synchronous_commit != 0 {
            session::set(c"synchronous_commit", "off", GucAction::GUC_ACTION_SET);
        }
        if pg_sys::LockTimeout != 0 {
            session::set(c"lock_timeout", "0", GucAction::GUC_ACTION_SET);
        }
        let result = with_snapshot(body)?;
        pg_sys::CommitTransactionCommand();
        Ok(result)
    }
}
