//! The level of a token bucket, leaky bucket, GCRA or shaper.
//!
//! `drained` is the total that has drained so far, and a mark `m` means that `m - drained` is
//! used, if that is above zero. Marks are in millionths of a unit times `scale`, which is chosen
//! so that a whole number drains each microsecond. A shaper's marks are in microseconds times
//! `scale`: it drains at the pace of the clock, so a new rate moves no slot.

use num_integer::{Integer, div_ceil};

use super::change::{Change, rescale};
use crate::amount::Amount;
use crate::fraction::Fraction;
use crate::rate::{MAX_SCALE, Rate};
use crate::time::{Instant, NEVER, Span, instant};

/// Packed, as are a window and the estimates, so that a counter in shared memory has no padding.
#[derive(Debug, Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Bucket {
    drained: i128,
    /// The mark of all that is final.
    kept: i128,
    /// The mark of what is final and what is held.
    live: i128,
    /// The sum of open charges, in millionths.
    held: i128,
    /// What drains each microsecond; for a shaper, the length of a slot for one millionth.
    pub rate: i128,
    scale: i64,
    pub shaper: bool,
    /// At some time since the bucket was last free of holds, only open charges kept its level above
    /// the sum of its estimates.
    relies_on_holds: bool,
}

impl Bucket {
    pub fn new(shaper: bool) -> Self {
        Self::restore(shaper, 0, 1, 1)
    }

    pub fn restore(shaper: bool, level: i128, rate: i128, scale: i64) -> Self {
        Self {
            drained: 0,
            kept: level,
            live: level,
            held: 0,
            rate,
            scale,
            shaper,
            relies_on_holds: false,
        }
    }

    pub fn scale(&self) -> i128 {
        self.scale.into()
    }

    /// How far the level falls each microsecond.
    fn pace(&self) -> i128 {
        if self.shaper { self.scale() } else { self.rate }
    }

    /// How far a millionth raises the level.
    fn unit(&self) -> i128 {
        if self.shaper { self.rate } else { self.scale() }
    }

    pub fn live_level(&self) -> i128 {
        self.live - self.drained
    }

    pub fn kept_level(&self) -> i128 {
        (self.kept - self.drained).max(0)
    }

    /// Lets time pass. Marks are moved back to zero when no hold remembers one.
    pub fn drain(&mut self, elapsed: Span, is_held: bool) {
        self.drained += self.pace().saturating_mul(elapsed.into()).min(self.live_level());
        if !is_held {
            (self.kept, self.live, self.drained) = (self.kept_level(), self.live_level(), 0);
            self.relies_on_holds = false;
        }
    }

    /// The whole millionths of the level, counting what is held.
    pub fn live_amount(&self) -> i128 {
        self.live_level() / self.scale()
    }

    /// The same, counting only what is final and `own`.
    pub fn own_amount(&self, own: &Change) -> i128 {
        (own.apply(self.kept, self.scale()).min(self.live) - self.drained).max(0) / self.scale()
    }

    /// What has drained since the bucket was last free of holds, in millionths.
    pub fn drained_amount(&self) -> i128 {
        div_ceil(self.drained, self.scale())
    }

    /// Notes whether the level would be below `estimates` without the open charges.
    pub fn check_reliance_on_holds(&mut self, estimates: i128) {
        self.relies_on_holds |= self.held > 0 && self.live_amount() - self.held < estimates;
    }

    /// How much more the estimates may turn out to have lost if all open charges but `staying` are
    /// rolled back: what has drained of those would have drained of the estimates instead.
    pub fn at_risk(&self, staying: i128) -> i128 {
        if self.relies_on_holds { (self.held - staying).min(self.drained_amount()) } else { 0 }
    }

    /// Takes on a call's rate, unless that would slow the draining of what was charged at a faster
    /// one. A shaper's rate is only the length of its next slot, so it always changes. Returns
    /// whether what is final now drains differently.
    pub fn speed_up(&mut self, rate: Rate) -> bool {
        let is_slower = || {
            let own = Fraction::new(self.rate, self.scale());
            Fraction::new(rate.millionths, rate.micros).is_below(own)
        };
        !self.has_rate(rate)
            && (self.shaper || self.live_level() == 0 || !is_slower())
            && self.set_rate(rate)
    }

    /// Takes on the rate of a charge, if the level is within that charge's capacity. It is judged
    /// without open refunds, so that no rollback leaves a high level at a low rate.
    pub fn slow_down(&mut self, rate: Rate, capacity: Amount) -> bool {
        !self.has_rate(rate) && self.live_level() <= self.size(capacity) && self.set_rate(rate)
    }

    /// A rate as this bucket's `rate` and `scale`.
    fn terms(&self, rate: Rate) -> (i128, i128) {
        if self.shaper { (rate.micros, rate.millionths) } else { (rate.millionths, rate.micros) }
    }

    fn has_rate(&self, rate: Rate) -> bool {
        (self.rate, self.scale()) == self.terms(rate)
    }

    fn set_rate(&mut self, rate: Rate) -> bool {
        let (numerator, needed) = self.terms(rate);
        let before = (self.rate, self.scale());
        let old = self.scale();
        let scale = match old.lcm(&needed) {
            _ if self.live == 0 => needed,
            common if common <= MAX_SCALE => common,
            // Rounding then errs toward denial, by less than 2^-50 of a millionth.
            _ => MAX_SCALE / needed * needed,
        };
        let empty = self.live == self.drained;
        self.drained = rescale(self.drained, old, scale, empty);
        self.kept = rescale(self.kept, old, scale, true);
        self.live = rescale(self.live, old, scale, true);
        (self.rate, self.scale) = (numerator * (scale / needed), scale as i64);
        self.kept_level() > 0 && before != (self.rate, scale)
    }

    /// How far `amount` raises the level.
    pub fn size(&self, amount: Amount) -> i128 {
        amount.0.saturating_mul(self.unit())
    }

    /// The amount that a level stands for, rounded up.
    pub fn amount(&self, level: i128) -> Amount {
        Amount(div_ceil(level, self.unit()))
    }

    /// Whether the marks can rise by `cost` at `now` and stay within range.
    pub fn has_room(&self, cost: Amount, now: Instant) -> bool {
        let size = self.size(cost);
        self.live.saturating_add(size) <= Amount::MAX_USAGE * self.scale()
            && !(self.shaper && self.time_to(now, self.live_level() + size, 0) == Some(NEVER))
    }

    /// When `level` will have drained to `target`, if it is above that.
    pub fn time_to(&self, now: Instant, level: i128, target: i128) -> Option<Instant> {
        (level > target).then(|| instant(i128::from(now) + div_ceil(level - target, self.pace())))
    }

    /// The level as the transaction that holds `own` sees it: never below what any outcome of
    /// the other open transactions would leave.
    pub fn level(&self, own: &Change) -> i128 {
        let others = self.held - own.gross;
        if self.shaper && others > 0 {
            return self.live_level();
        }
        let own = own.apply(self.kept, self.scale()).max(self.drained);
        own.saturating_add(others.saturating_mul(self.scale())).min(self.live) - self.drained
    }

    /// Lowers `live` to the bound that `own` proves, unless that relies on an open refund.
    fn tighten(&mut self, own: &Change) {
        if !own.refunds {
            self.live = self.drained + self.level(own);
        }
    }

    /// Charges `cost`. A shaper's slot starts no sooner than `delay` from now.
    pub fn charge(&mut self, own: &Change, cost: Amount, delay: Span) -> Change {
        self.tighten(own);
        let size = self.size(cost);
        let (add, mark) = if self.shaper {
            let start = self.level(own).max(i128::from(delay) * self.scale());
            self.live = self.live.max(self.drained + start + size);
            (0, self.drained + start + size)
        } else {
            self.live += size;
            (cost.0, self.drained + size)
        };
        self.held += cost.0;
        Change { add, mark, gross: cost.0, scale: self.scale(), refunds: false }
    }

    pub fn refund(&self, amount: i128) -> Change {
        Change::refund(amount, self.drained, self.scale())
    }

    pub fn roll_back(&mut self, dropped_gross: i128, remaining: &Change) {
        self.held -= dropped_gross;
        self.tighten(remaining);
    }

    pub fn commit(&mut self, own: &Change) {
        self.kept = own.apply(self.kept, self.scale()).min(self.live);
        self.held -= own.gross;
        self.tighten(&Change::NONE);
    }
}
