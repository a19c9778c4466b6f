//! The level of a window, sliding log or quota: a queue of cells, and their sum.

use num_integer::Integer;

use super::cells::{Cell, Cells};
use super::change::Change;
use super::cover::Cover;
use super::refunds::{Refunds, Versions};
use crate::error::Result;
use crate::policy::{EXACT_CELLS, Shape};
use crate::time::{Instant, instant};

#[derive(Debug, Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(super) struct Window {
    /// The sum of every cell's total.
    pub total: i128,
    /// All cells that expire later are empty. Refunds can leave many such at the back.
    pub charged_until: Instant,
    pub versions: Versions,
    /// What is final of the cells that expire sooner is as it was last saved.
    pub changed_from: Instant,
    pub cover: Cover,
}

impl Window {
    /// Drops cells that have expired, and empty ones that no hold can refer to.
    pub fn prune<C: Cells>(
        &mut self,
        cells: &mut C,
        now: Instant,
        is_held: bool,
        keep_after: Instant,
    ) {
        let now = self.cover.time(now);
        while let Some(front) = cells.front().and_then(|front| cells.get(front))
            && (front.expires_at <= now || (!is_held && front.total() == 0))
            && (front.expires_at <= keep_after || front.kept == 0)
        {
            cells.pop();
            self.total -= front.total();
        }
    }

    /// The cell for a charge that counts until `expires_at`. Where the charge has to share a
    /// cell, the later expiry wins. No usage is added, so a failure later in the call is harmless.
    pub fn open<C: Cells>(
        &mut self,
        cells: &mut C,
        shape: Shape,
        expires_at: Instant,
        is_held: bool,
    ) -> Result<C::Ref> {
        if let Some((back, cell)) = cells.last() {
            let crowded = cells.count() >= EXACT_CELLS;
            if cell.expires_at >= expires_at {
                // A rewind leaves empty cells with the expiry of the one before them.
                let first = (cell.total() == 0).then(|| cells.first_from(cell.expires_at));
                return Ok(first.flatten().unwrap_or(back));
            }
            if (!is_held && cell.total() == 0)
                || (crowded && shape.are_neighbours(cell.expires_at, expires_at))
                || cells.count() > 2 * EXACT_CELLS
            {
                self.changed_from = self.changed_from.min(cell.expires_at);
                cells.set(back, Cell { expires_at, ..cell });
                return Ok(back);
            }
        }
        cells.push(Cell { expires_at, ..Cell::default() })
    }

    /// Changes a cell, unless it has expired.
    pub fn update<C: Cells>(&mut self, cells: &mut C, at: C::Ref, change: impl FnOnce(&mut Cell)) {
        if let Some(mut cell) = cells.get(at) {
            self.total -= cell.total();
            change(&mut cell);
            self.total += cell.total();
            cells.set(at, cell);
        }
    }

    pub fn charge<C: Cells>(&mut self, cells: &mut C, at: C::Ref, cost: i128) {
        self.update(cells, at, |cell| cell.held += cost);
        self.charged_until =
            self.charged_until.max(cells.get(at).map_or(0, |cell| cell.expires_at));
        self.versions.charges = self.versions.charges.wrapping_add(1);
    }

    pub fn commit<C: Cells>(&mut self, cells: &mut C, at: C::Ref, change: &Change) {
        self.update(cells, at, |cell| {
            cell.kept = change.apply(cell.kept, 1);
            cell.held -= change.gross;
        });
        if let Some(cell) = cells.get(at) {
            self.changed_from = self.changed_from.min(cell.expires_at);
        }
        self.versions.refunds = self.versions.refunds.wrapping_add(change.refunds.into());
    }

    pub fn view<'a, C: Cells>(
        &'a mut self,
        cells: &'a C,
        refunds: Option<&'a mut Refunds<C::Ref>>,
    ) -> WindowView<'a, C> {
        WindowView { window: self, cells, refunds }
    }
}

/// A window as one transaction sees it: less that transaction's own refunds.
pub(super) struct WindowView<'a, C: Cells> {
    window: &'a mut Window,
    cells: &'a C,
    refunds: Option<&'a mut Refunds<C::Ref>>,
}

impl<C: Cells> WindowView<'_, C> {
    pub fn total(&self) -> i128 {
        self.window.total - self.refunds.as_ref().map_or(0, |refunds| refunds.total)
    }

    fn own(&self, (at, cell): (C::Ref, Cell)) -> Cell {
        let refunded = self.refunds.as_ref().map_or(0, |refunds| refunds.refunded(at));
        Cell { held: cell.held - refunded, ..cell }
    }

    /// The cell that expires last of those that are not empty.
    pub fn last_charged(&mut self) -> Option<(C::Ref, Cell)> {
        if self.total() <= 0 {
            return None;
        }
        let back = self.cells.last()?;
        if self.own(back).total() > 0 {
            return Some(back);
        }
        let own_bound = self.refunds.as_ref().map_or(Instant::MAX, |own| own.charged_until);
        let start = self.cells.first_from(own_bound.min(self.window.charged_until));
        let last = (self.cells.iter_back(start.or(Some(back.0))))
            .find(|&cell| self.own(cell).total() > 0)?;
        match &mut self.refunds {
            Some(refunds) if refunds.total > 0 => refunds.charged_until = last.1.expires_at,
            _ => self.window.charged_until = last.1.expires_at,
        }
        Some(last)
    }

    /// When the last charge expires, if there is one.
    pub fn empty_at(&mut self) -> Option<Instant> {
        self.last_charged().map(|(_, cell)| cell.expires_at)
    }

    /// What is used at `now`, rounded up.
    pub fn used(&self, shape: Shape, now: Instant) -> i128 {
        let mut used = self.total();
        for cell in self.cells.iter().map(|cell| self.own(cell)) {
            used -= cell.total();
            if cell.expires_at > now {
                return used + Fade::of(shape, &cell).map_or(cell.total(), |fade| fade.left(now));
            }
        }
        used
    }

    /// The first instant at which no more than `target` is used, if that is after `now` and
    /// within the first `most` cells.
    pub fn time_to(
        &self,
        shape: Shape,
        now: Instant,
        target: i128,
        most: usize,
    ) -> Option<Instant> {
        let mut rest = self.total();
        if rest <= target {
            return None;
        }
        let cell = self.cells.iter().take(most).map(|cell| self.own(cell)).find(|cell| {
            rest -= cell.total();
            rest <= target
        })?;
        let at = Fade::of(shape, &cell).map_or(cell.expires_at, |fade| fade.time_to(target - rest));
        (at > now).then_some(at)
    }
}

/// A sliding counter's cell, which fades evenly during the last slice of its life. Times are
/// multiplied by the number of slices, so that a slice is exactly `window` long.
struct Fade {
    amount: i128,
    end: i128,
    window: i128,
    slices: i128,
}

impl Fade {
    fn of(shape: Shape, cell: &Cell) -> Option<Self> {
        let Shape::SlidingCounter { window, slices } = shape else { return None };
        let (window, slices) = (i128::from(window), i128::from(slices));
        let end = i128::from(cell.expires_at) * slices / window * window;
        Some(Self { amount: cell.total(), end, window, slices })
    }

    fn left(&self, now: Instant) -> i128 {
        let overlap = (self.end - i128::from(now) * self.slices).clamp(0, self.window);
        Integer::div_ceil(&(self.amount * overlap), &self.window)
    }

    /// When no more than `left` remains, which is less than the whole amount.
    fn time_to(&self, left: i128) -> Instant {
        instant(Integer::div_ceil(&(self.end - left * self.window / self.amount), &self.slices))
    }
}
