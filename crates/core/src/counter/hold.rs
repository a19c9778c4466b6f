//! What one open transaction has done to one counter.

use smallvec::SmallVec;

use super::attempts::Attempt;
use super::change::Change;
use super::cover::CoverChange;
use super::held_lines::HeldLines;
use super::notes::{Note, Owner, Remark, Returns};
use super::refunds::Refunds;
use crate::line::Label;
use crate::time::Instant;

/// One step of a hold.
#[derive(Debug, Clone, Copy)]
pub(super) struct HeldChange<R> {
    pub owner: Owner,
    /// The cell that the change is to; none for a bucket.
    pub cell: Option<R>,
    /// That of the cell, which may be gone by the commit.
    pub expires_at: Instant,
    /// For a bucket this includes all earlier steps, so that no call has to add them up.
    pub change: Change,
}

impl<R: PartialEq> HeldChange<R> {
    /// Whether no rollback can drop `next` and keep this.
    fn absorbs(&self, next: &Self) -> bool {
        self.owner >= next.owner && self.cell == next.cell
    }

    fn absorb(&mut self, next: &Self) {
        self.owner = next.owner;
        self.change = if self.cell.is_some() { self.change.then(next.change) } else { next.change };
    }
}

/// The steps of one transaction on one counter, oldest first. `R` reaches a cell, and `P` a line.
#[derive(Debug)]
pub struct Hold<R, P = Label> {
    pub(super) steps: SmallVec<[HeldChange<R>; 1]>,
    /// Some step may be a refund.
    pub(super) refunds: bool,
    /// For the journal record. They are final, so a rollback to a savepoint need not drop them.
    pub(super) attempts: Vec<Attempt>,
    /// The steps on a window, summed by cell. Made when a refund needs it.
    pub(super) by_cell: Option<Box<Refunds<R>>>,
    /// What the steps do to estimates, oldest first.
    pub(super) notes: Vec<Note>,
    /// See [`Returns::lapsed_by`]. Brought up to date for each operation.
    pub(super) lapsed: i128,
    /// What the steps do to a quota's cover, oldest first.
    pub(super) cover_changes: Vec<CoverChange>,
    /// What the steps do to a tally.
    pub(super) lines: Option<Box<HeldLines<P>>>,
}

impl<R, P> Default for Hold<R, P> {
    fn default() -> Self {
        Self {
            steps: SmallVec::new(),
            refunds: false,
            attempts: Vec::new(),
            by_cell: None,
            notes: Vec::new(),
            lapsed: 0,
            cover_changes: Vec::new(),
            lines: None,
        }
    }
}

impl<R: Copy + Ord, P> Hold<R, P> {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whose the latest step is.
    pub fn owner(&self) -> Option<Owner> {
        self.steps.last().map(|step| step.owner)
    }

    /// Whether a rollback of `owner` may drop attempts that later subtransactions have made.
    pub fn has_attempts_of(&self, owner: Owner) -> bool {
        self.lines.as_ref().is_some_and(|lines| lines.last_clearer >= Some(owner))
    }

    /// Has a tally's hold outlast the rollback of any subtransaction after `owner`.
    pub(super) fn start_with(&mut self, owner: Owner) {
        if self.steps.first().is_some_and(|first| first.owner > owner) {
            self.steps
                .insert(0, HeldChange { owner, cell: None, expires_at: 0, change: Change::NONE });
        }
    }

    /// Hands a committed subtransaction's steps to its parent, and returns whether they may be
    /// the parent's first. Does not allocate.
    ///
    /// Only the last step is marked, so that it can absorb the next. The others may keep a higher
    /// owner: the same rollbacks drop them either way.
    pub fn adopt(&mut self, child: Owner, parent: Owner) -> bool {
        let Some(last) = self.steps.last_mut().filter(|last| last.owner >= child) else {
            return false;
        };
        last.owner = parent;
        let earlier = self.steps.iter().rev().nth(1);
        let first = earlier.is_none_or(|earlier| earlier.owner != parent);
        self.fold();
        if let Some(lines) = &mut self.lines {
            lines.adopt(child, parent);
        }
        first
    }

    /// Adds a step, folding what can no longer be rolled back apart and forgetting cells that
    /// are not needed, so that a hold stays small however many calls make it.
    pub(super) fn push(&mut self, mut step: HeldChange<R>, is_needed: impl Fn(R) -> bool) {
        self.refunds |= step.change.refunds;
        if self.steps.is_empty() {
            return self.steps.push(step);
        }
        if step.cell.is_none() {
            let earlier = self.steps.last().filter(|last| last.cell.is_none());
            step.change = earlier.map_or(Change::NONE, |last| last.change).then(step.change);
        }
        if let Some(last) = self.steps.last_mut().filter(|last| last.absorbs(&step)) {
            return last.absorb(&step);
        }
        if self.steps.len() == self.steps.capacity() {
            self.steps.retain(|step| step.cell.is_none_or(&is_needed));
            self.steps.reserve_exact(self.steps.len() + 1);
        }
        self.steps.push(step);
    }

    /// Adds a note to the latest step.
    pub(super) fn note(&mut self, note: Note) {
        let is_refund = |note: &Note| matches!(note.remark, Remark::Refunded);
        if is_refund(&note) {
            self.notes.pop_if(|last| is_refund(last) && last.owner == note.owner);
        }
        self.notes.push(note);
    }

    pub(super) fn returns(&self) -> Option<Returns> {
        self.notes.last()?.returns
    }

    pub(super) fn cover_change(&self) -> CoverChange {
        self.cover_changes.last().copied().unwrap_or_default()
    }

    fn fold(&mut self) {
        while let [.., a, b] = &mut self.steps[..]
            && a.absorbs(b)
        {
            a.absorb(b);
            self.steps.pop();
        }
    }

    /// The whole hold on a bucket, as one change.
    pub(super) fn change(&self) -> Change {
        self.steps.last().map_or(Change::NONE, |last| last.change.refunding_less(self.lapsed))
    }

    /// The steps on a window, with their cells.
    pub(super) fn cell_steps(&self) -> impl Iterator<Item = (R, Change)> {
        self.steps
            .iter()
            .filter_map(|step| Some((step.cell?, step.change.refunding_less(self.lapsed))))
    }
}
