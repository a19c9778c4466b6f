//! What one open transaction has done to one counter.

use smallvec::SmallVec;

use super::change::Change;
use super::notes::{Entry, Note, Owner, Returns};
use super::refunds::Refunds;

#[derive(Debug, Clone, Copy)]
pub(super) struct Step<R> {
    pub owner: Owner,
    /// The cell that the change is to; none for a bucket.
    pub cell: Option<R>,
    /// For a bucket this includes all earlier steps, so that no call has to add them up.
    pub change: Change,
}

impl<R: PartialEq> Step<R> {
    /// Whether no rollback can drop `next` and keep this.
    fn absorbs(&self, next: &Self) -> bool {
        self.owner >= next.owner && self.cell == next.cell
    }

    fn absorb(&mut self, next: &Self) {
        self.owner = next.owner;
        self.change = if self.cell.is_some() { self.change.then(next.change) } else { next.change };
    }
}

/// The steps of one transaction on one counter, oldest first.
#[derive(Debug)]
pub struct Hold<R> {
    pub(super) steps: SmallVec<[Step<R>; 1]>,
    /// Some step may be a refund.
    pub(super) refunds: bool,
    /// See [`super::CounterMut::vouch_for`].
    pub(super) vouches: bool,
    /// The steps on a window, summed by cell. Made when a refund needs it.
    pub(super) by_cell: Option<Box<Refunds<R>>>,
    /// What the steps do to estimates, oldest first.
    pub(super) notes: Vec<Note>,
    /// See [`Returns::forfeited_by`]. Brought up to date for each operation.
    pub(super) forfeited: i128,
}

impl<R> Default for Hold<R> {
    fn default() -> Self {
        Self {
            steps: SmallVec::new(),
            refunds: false,
            vouches: false,
            by_cell: None,
            notes: Vec::new(),
            forfeited: 0,
        }
    }
}

impl<R: Copy + Ord> Hold<R> {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whose the latest step is.
    pub fn owner(&self) -> Option<Owner> {
        self.steps.last().map(|step| step.owner)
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
        first
    }

    /// Adds a step, folding what can no longer be rolled back apart and forgetting cells that
    /// have expired, so that a hold stays small however many calls make it.
    pub(super) fn push(&mut self, step: Step<R>, exists: impl Fn(R) -> bool) {
        self.refunds |= step.change.refunds;
        match self.steps.is_empty() {
            true => self.steps.push(step),
            false => self.push_another(step, exists),
        }
    }

    fn push_another(&mut self, mut step: Step<R>, exists: impl Fn(R) -> bool) {
        if step.cell.is_none() {
            let earlier = self.steps.last().filter(|last| last.cell.is_none());
            step.change = earlier.map_or(Change::NONE, |last| last.change).then(step.change);
        }
        if let Some(last) = self.steps.last_mut().filter(|last| last.absorbs(&step)) {
            return last.absorb(&step);
        }
        if self.steps.len() == self.steps.capacity() {
            self.steps.retain(|step| step.cell.is_none_or(&exists));
            self.steps.reserve_exact(self.steps.len() + 1);
        }
        self.steps.push(step);
    }

    /// Adds a note to the latest step.
    pub(super) fn note(&mut self, note: Note) {
        let is_refund = |note: &Note| matches!(note.entry, Entry::Refunded);
        if is_refund(&note) {
            self.notes.pop_if(|last| is_refund(last) && last.owner == note.owner);
        }
        self.notes.push(note);
    }

    pub(super) fn returns(&self) -> Option<Returns> {
        self.notes.last()?.returns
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
        self.steps.last().map_or(Change::NONE, |last| last.change.forfeit(self.forfeited))
    }

    /// The steps on a window, with their cells.
    pub(super) fn cell_steps(&self) -> impl Iterator<Item = (R, Change)> {
        self.steps.iter().filter_map(|step| Some((step.cell?, step.change.forfeit(self.forfeited))))
    }
}
