//! The life of a database's background worker.
//!
//! A worker is started by a call and leaves soon after the last one, since DROP DATABASE waits
//! for it. Nobody relies on a worker that is not running yet or any more: a leaving worker first
//! says so and then saves all that is unsaved, and from then on that is each backend's own duty.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64};

use rate_limit_core::Result;
use rate_limit_core::time::{SECOND, Span};

use crate::pg::{Oid, process, session};

const TICK: Span = SECOND / 4;
const LINGER: Span = 2 * SECOND;
const RETRY: Span = SECOND;

/// What backends and their worker know of each other, in shared memory.
#[derive(Default)]
pub struct Worker {
    /// Zero unless a worker is running.
    pid: AtomicI32,
    requested_at: AtomicI64,
    /// The last request found no free slot.
    refused: AtomicBool,
    /// There has been a call since the worker last looked.
    wanted: AtomicBool,
}

impl Worker {
    pub fn is_running(&self) -> bool {
        self.pid.load(SeqCst) != 0
    }

    pub fn is_unavailable(&self) -> bool {
        !self.is_running() && self.refused.load(Relaxed)
    }

    /// Keeps the worker running, or starts one with `argument`. Returns whether one is running.
    #[inline(always)]
    pub fn summon(&self, argument: Oid) -> bool {
        if !self.wanted.load(SeqCst) {
            self.wanted.store(true, SeqCst);
        }
        if self.is_running() {
            return true;
        }
        self.request(argument);
        false
    }

    #[cold]
    fn request(&self, argument: Oid) {
        let last = self.requested_at.load(Relaxed);
        if session::has_passed(RETRY, last)
            && self.requested_at.compare_exchange(last, session::clock(), Relaxed, Relaxed).is_ok()
        {
            self.refused.store(!process::start_worker(argument), Relaxed);
        }
    }

    pub fn wake(&self) {
        process::wake(self.pid.load(Relaxed));
    }

    /// Says that this process is not the worker any more. Returns whether it was.
    pub fn resign(&self) -> bool {
        self.pid.compare_exchange(process::id(), 0, SeqCst, SeqCst).is_ok()
    }

    /// The worker's loop. `tick` is told how long ago the last call was, and returns whether it
    /// has more to do at once.
    pub fn run(&self, mut tick: impl FnMut(Span) -> Result<bool>) -> Result<()> {
        while self.pid.compare_exchange(0, process::id(), SeqCst, SeqCst).is_ok() {
            let mut called_at = session::clock();
            loop {
                if self.wanted.swap(false, SeqCst) {
                    called_at = session::clock();
                }
                let quiet_for = (session::clock() - called_at).abs();
                let busy = tick(quiet_for)?;
                if process::shutdown_requested() {
                    self.requested_at.store(0, Relaxed);
                    return Ok(());
                }
                if quiet_for >= LINGER && !busy {
                    break;
                }
                process::rest(if busy { 0 } else { TICK });
            }
            // A call that came just now has either seen the resignation or is seen here.
            self.requested_at.store(0, Relaxed);
            self.resign();
            if !self.wanted.load(SeqCst) {
                break;
            }
        }
        Ok(())
    }
}
