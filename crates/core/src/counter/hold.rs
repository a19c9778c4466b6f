//! What one open transaction has done to one counter.

use std::hint::cold_path;

use smallvec::SmallVec;

use crate::wide::times;

/// The subtransaction that a step belongs to. One that starts later has a higher number.
pub type Owner = u32;

/// Charges and refunds, folded into the function `m ↦ max(m + add, mark)` on a counter's mark.
///
/// A plain sum will not do: a bucket that has drained since a charge must not get that charge
/// back a second time when it is rolled back.
#[derive(Debug, Clone, Copy)]
pub(super) struct Change {
    /// In millionths.
    pub add: i128,
    /// In millionths, times `scale`.
    pub mark: i128,
    /// The charges alone: this change's share of what the counter has as held.
    pub gross: i128,
    pub scale: i128,
    pub refunds: bool,
}

impl Change {
    pub const NONE: Self = Self { add: 0, mark: 0, gross: 0, scale: 1, refunds: false };

    /// `zero` is the mark of an empty counter.
    pub fn refund(amount: i128, zero: i128, scale: i128) -> Self {
        Self { add: -amount, mark: zero, gross: 0, scale, refunds: true }
    }

    /// Applies this to a mark of the given scale.
    #[inline(always)]
    pub fn apply(&self, mark: i128, scale: i128) -> i128 {
        let floor = rescale(self.mark, self.scale, scale, true);
        mark.saturating_add(times(self.add, scale)).max(floor)
    }

    pub fn then(self, next: Self) -> Self {
        Self {
            add: self.add.saturating_add(next.add),
            mark: next.apply(rescale(self.mark, self.scale, next.scale, true), next.scale),
            gross: self.gross + next.gross,
            scale: next.scale,
            refunds: self.refunds || next.refunds,
        }
    }
}

/// `value * to / from`, for a value that is not negative.
pub(super) fn rescale(value: i128, from: i128, to: i128, round_up: bool) -> i128 {
    if from == to || value == 0 {
        return value;
    }
    cold_path();
    let part = (value % from * to + if round_up { from - 1 } else { 0 }) / from;
    (value / from).saturating_mul(to).saturating_add(part)
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Step<R> {
    pub owner: Owner,
    /// The cell that the change is to; none for a bucket.
    pub cell: Option<R>,
    pub change: Change,
}

impl<R: PartialEq> Step<R> {
    fn absorbs(&self, next: &Self) -> bool {
        self.owner == next.owner && self.cell == next.cell
    }
}

/// The steps of one transaction on one counter, oldest first.
#[derive(Debug)]
pub struct Hold<R> {
    pub(super) steps: SmallVec<[Step<R>; 1]>,
    /// Some step may be a refund.
    pub(super) refunds: bool,
}

impl<R> Default for Hold<R> {
    fn default() -> Self {
        Self { steps: SmallVec::new(), refunds: false }
    }
}

impl<R: Copy + PartialEq> Hold<R> {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whose the latest step is.
    pub fn owner(&self) -> Option<Owner> {
        self.steps.last().map(|step| step.owner)
    }

    /// Hands a committed subtransaction's steps to its parent, and returns whether they are the
    /// parent's first. Does not allocate.
    pub fn adopt(&mut self, child: Owner, parent: Owner) -> bool {
        let older = self.steps.iter().rposition(|step| step.owner < child);
        let (older, adopted) = self.steps.split_at_mut(older.map_or(0, |last| last + 1));
        adopted.iter_mut().for_each(|step| step.owner = parent);
        !adopted.is_empty() && older.last().is_none_or(|step| step.owner != parent)
    }

    /// Adds a step, folding what can no longer be rolled back apart and forgetting cells that
    /// have expired, so that a hold stays small however many calls make it.
    #[inline(always)]
    pub(super) fn push(&mut self, step: Step<R>, exists: impl Fn(R) -> bool) {
        self.refunds |= step.change.refunds;
        if self.steps.is_empty() || !self.absorb(&step, exists) {
            self.steps.push(step);
        }
    }

    /// Folds `step` into the last one if it can, and otherwise makes room for it.
    #[inline(never)]
    fn absorb(&mut self, step: &Step<R>, exists: impl Fn(R) -> bool) -> bool {
        self.fold();
        if let Some(last) = self.steps.last_mut().filter(|last| last.absorbs(step)) {
            last.change = last.change.then(step.change);
            return true;
        }
        if self.steps.len() == self.steps.capacity() {
            self.steps.retain(|step| step.cell.is_none_or(&exists));
            self.steps.reserve_exact(self.steps.len() + 1);
        }
        false
    }

    fn fold(&mut self) {
        while let [.., a, b] = &mut self.steps[..]
            && a.absorbs(b)
        {
            a.change = a.change.then(b.change);
            self.steps.pop();
        }
    }

    /// The whole hold on a bucket, as one change.
    pub(super) fn change(&self) -> Change {
        match &self.steps[..] {
            [] => Change::NONE,
            [only] => only.change,
            [first, rest @ ..] => {
                cold_path();
                rest.iter().fold(first.change, |all, step| all.then(step.change))
            }
        }
    }
}
