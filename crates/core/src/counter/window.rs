//! The level of a window, sliding log or quota: a queue of cells, and their sum.

use num_integer::Integer;

use super::cells::{Cell, Cells};
use super::hold::{Hold, Step};
use crate::error::Result;
use crate::memory::CellQueue;
use crate::policy::{EXACT_CELLS, Shape};
use crate::time::{Instant, instant};

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Window {
    /// The sum of every cell's total.
    pub total: i128,
}

impl Window {
    /// Drops cells that have expired, and empty ones that no hold can refer to.
    pub fn prune<R: Copy>(&mut self, cells: &mut dyn Cells<R>, now: Instant, held: bool) {
        while let Some(front) = cells.front().and_then(|front| cells.get(front))
            && (front.expires_at <= now || (!held && front.total() == 0))
        {
            cells.pop();
            self.total -= front.total();
        }
    }

    /// The cell for a charge that counts until `expires_at`. Where the charge has to share a
    /// cell, the later expiry wins. No usage is added, so a failure later in the call is harmless.
    pub fn open<R: Copy>(
        cells: &mut dyn Cells<R>,
        shape: Shape,
        expires_at: Instant,
        held: bool,
    ) -> Result<R> {
        if let Some((back, cell)) = cells.last() {
            let crowded = cells.count() >= EXACT_CELLS;
            if cell.expires_at >= expires_at {
                return Ok(back);
            }
            if (!held && cell.total() == 0)
                || (crowded && shape.are_neighbours(cell.expires_at, expires_at))
                || cells.count() > 2 * EXACT_CELLS
            {
                cells.set(back, Cell { expires_at, ..cell });
                return Ok(back);
            }
        }
        cells.push(Cell { expires_at, ..Cell::default() })
    }

    /// Changes a cell, unless it has expired.
    pub fn update<R>(&mut self, cells: &mut dyn Cells<R>, at: R, change: impl FnOnce(&mut Cell))
    where
        R: Copy,
    {
        if let Some(mut cell) = cells.get(at) {
            self.total -= cell.total();
            change(&mut cell);
            self.total += cell.total();
            cells.set(at, cell);
        }
    }

    pub fn commit<R: Copy>(&mut self, cells: &mut dyn Cells<R>, at: R, step: &Step<impl Copy>) {
        self.update(cells, at, |cell| {
            cell.kept = step.change.apply(cell.kept, 1);
            cell.held -= step.change.gross;
        });
    }

    /// A copy as it would be once `hold` has committed.
    pub fn with_hold<R: Copy>(mut self, cells: &dyn Cells<R>, hold: &Hold<R>) -> (Self, CellQueue) {
        let mut copy: CellQueue = cells.iter().map(|(_, cell)| cell).collect();
        for step in &hold.steps {
            let cell = step.cell.and_then(|cell| cells.get(cell));
            if let Some(at) = cell.and_then(|cell| copy.position(cell.expires_at)) {
                self.commit(&mut copy, at, step);
            }
        }
        (self, copy)
    }

    /// When the last charge expires, if there is one.
    pub fn empty_at<R: Copy>(&self, cells: &dyn Cells<R>) -> Option<Instant> {
        let charged = |(_, cell): &(R, Cell)| cell.total() > 0;
        let last = cells.last().filter(charged).or_else(|| cells.iter().filter(charged).last());
        last.map(|(_, cell)| cell.expires_at)
    }

    /// What is used at `now`, rounded up.
    pub fn used<R: Copy>(&self, cells: &dyn Cells<R>, shape: Shape, now: Instant) -> i128 {
        let mut used = self.total;
        for (_, cell) in cells.iter() {
            used -= cell.total();
            if cell.expires_at > now {
                return used + Fade::of(shape, &cell).map_or(cell.total(), |fade| fade.left(now));
            }
        }
        used
    }

    /// The first instant at which no more than `target` is used, if that is after `now`.
    pub fn time_to<R: Copy>(
        &self,
        cells: &dyn Cells<R>,
        shape: Shape,
        now: Instant,
        target: i128,
    ) -> Option<Instant> {
        if self.total <= target {
            return None;
        }
        let mut rest = self.total;
        let (_, cell) = cells.iter().find(|(_, cell)| {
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
