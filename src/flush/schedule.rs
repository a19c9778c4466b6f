//! When a database's background work is due.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::time::{SECOND, Span};

use crate::ledger::{Backlog, Job, SharedDatabase};
use crate::pg::session;

/// The pause between two passes of one job, and so how soon an urgent change is saved.
pub const TICK: Span = SECOND / 4;
/// The other backlogs are saved once calls have paused for `QUIET`, and at least every `DEFERRAL`.
const QUIET: Span = SECOND;
pub const DEFERRAL: Span = 10 * SECOND;
/// How long after the last call a worker stays. DROP DATABASE waits five seconds for it.
const LINGER: Span = 2 * SECOND;

/// The position of cleanup in [`SharedDatabase::jobs`], after the backlogs.
pub const CLEANUP: usize = Backlog::ALL.len();

impl Job {
    /// Whether the job goes on or starts now, given whether its own interval has passed.
    fn is_due(&self, interval_has_passed: impl FnOnce() -> bool) -> bool {
        let has_rested = session::has_passed(TICK, self.ended_at.load(Relaxed));
        if self.stalled.load(Relaxed) {
            return has_rested;
        }
        self.is_in_pass.load(Relaxed)
            || self.hurried.load(Relaxed)
            || (has_rested && interval_has_passed())
    }

    /// Has the pass go on with this partition.
    pub fn resume_at(&self, partition: u32) {
        self.next_partition.store(partition, Relaxed);
        self.is_in_pass.store(true, Relaxed);
    }

    pub fn end_pass(&self) {
        self.next_partition.store(0, Relaxed);
        self.is_in_pass.store(false, Relaxed);
        self.folds_all.store(false, Relaxed);
        self.ended_at.store(session::clock(), Relaxed);
    }

    /// Has the pass go on after a rest.
    pub fn pause(&self) {
        self.stalled.store(true, Relaxed);
        self.ended_at.store(session::clock(), Relaxed);
    }
}

impl SharedDatabase {
    fn is_quiet_for(&self, span: Span) -> bool {
        if self.activity.called.load(SeqCst) {
            self.activity.called_at.store(session::clock(), SeqCst);
            self.activity.called.store(false, SeqCst);
        }
        session::has_passed(span, self.activity.called_at.load(SeqCst))
    }

    /// Whether a backlog is to be saved now.
    pub(super) fn is_due(&self, backlog: Backlog) -> bool {
        let job = &self.jobs[backlog as usize];
        !self.queue(backlog).occupied().is_empty()
            && job.is_due(|| {
                matches!(backlog, Backlog::Urgent | Backlog::Flood)
                    || self.is_quiet()
                    || session::has_passed(DEFERRAL, job.ended_at.load(Relaxed))
            })
    }

    pub(super) fn has_due_backlog(&self) -> bool {
        Backlog::ALL.into_iter().any(|backlog| self.is_due(backlog))
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet_for(QUIET)
    }

    pub(super) fn is_cleanup_due(&self) -> bool {
        let job = &self.jobs[CLEANUP];
        job.is_due(|| session::has_passed(SECOND, job.ended_at.load(Relaxed)))
    }

    /// Whether there is, or may soon be, something for a worker to do.
    pub(super) fn needs_worker(&self) -> bool {
        let is_cleaning = self.jobs[CLEANUP].is_in_pass.load(Relaxed);
        !self.activity.abandoned.load(Relaxed)
            && (self.has_backlog() || is_cleaning || !self.is_quiet_for(LINGER))
    }

    /// Has everything saved as soon as can be.
    pub(super) fn hurry(&self) {
        for backlog in Backlog::ALL {
            self.jobs[backlog as usize].hurried.store(true, Relaxed);
        }
    }

    /// Whether some of the backlog can be expected to be saved soon.
    pub(super) fn is_being_saved(&self) -> bool {
        let is_moving = |backlog: Backlog| {
            !self.queue(backlog).occupied().is_empty()
                && !self.jobs[backlog as usize].stalled.load(Relaxed)
        };
        let activity = &self.activity;
        let has_no_worker = activity.refused.load(Relaxed) || activity.abandoned.load(Relaxed);
        !has_no_worker && Backlog::ALL.into_iter().any(is_moving)
    }
}

/// How one batch of a job ended.
#[derive(Clone, Copy)]
pub enum BatchEnd {
    /// The pass goes on with this partition.
    Unfinished(u32),
    Finished,
    /// A table that the job needs is locked or gone, or a subscription is making its first copy.
    Blocked,
    Failed,
}
