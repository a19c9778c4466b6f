//! A calendar quota's periods, with how long each is kept and how long it rolls over.

use std::cell::RefCell;
use std::iter;
use std::rc::Rc;

use crate::calendar::{Anchor, Period};
use crate::host::Host;
use crate::quota::Periods;
use crate::terms::BillingPeriod;
use crate::time::{Instant, Interval, NEVER, instant};

/// The most periods for which an allowance can roll over.
pub(super) const MAX_ROLLOVER: u32 = 120;

/// A calendar quota's cycle.
pub struct Calendar<H: Host> {
    pub(super) period: Period,
    pub zone: H::Zone,
    pub(super) anchor: Option<Anchor>,
    pub(super) keep: Option<Interval>,
    /// For how many periods what is left of an allowance lasts.
    pub rollover: u32,
}

impl<H: Host> Clone for Calendar<H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Host> Copy for Calendar<H> {}

impl<H: Host> PartialEq for Calendar<H> {
    fn eq(&self, other: &Self) -> bool {
        let parts = |it: &Self| (it.period, it.zone, it.anchor, it.keep, it.rollover);
        parts(self) == parts(other)
    }
}

impl<H: Host> Calendar<H> {
    /// The start and end of the period that holds `now`.
    pub(super) fn bounds_at(&self, now: Instant) -> (Instant, Instant) {
        self.period.around::<H>(now, self.zone, self.anchor)
    }

    /// The period that holds `now`.
    pub fn period_at(&self, now: Instant) -> BillingPeriod {
        let (start, end) = self.bounds_at(now);
        let rolls_until = match self.rollover {
            0 => 0,
            periods => self.ends_from(end).take(periods as usize + 1).last().unwrap_or(end),
        };
        self.billing_period(start, end, rolls_until)
    }

    /// For how many periods that one's allowance has rolled over.
    pub(super) fn periods_rolled(&self, period: BillingPeriod) -> u32 {
        let before_expiry = self.ends_from(period.end).take_while(|&end| end < period.rolls_until);
        before_expiry.take(MAX_ROLLOVER as usize).count() as u32
    }

    /// One period's end, and those of all after it.
    fn ends_from(&self, first: Instant) -> impl Iterator<Item = Instant> {
        let next = |&end: &Instant| Some(if end < NEVER { self.bounds_at(end).1 } else { end });
        iter::successors(Some(first), next)
    }

    fn billing_period(&self, start: Instant, end: Instant, rolls_until: Instant) -> BillingPeriod {
        let (kept_until, rolls_until) = (self.kept_until(end).unwrap_or(0), rolls_until.min(NEVER));
        BillingPeriod {
            kept_until,
            rolls_until,
            ..BillingPeriod::new(Some(self.period), start, end)
        }
    }

    pub fn periods_at(&self, now: Instant) -> Periods {
        let (current, rollover) = (self.period_at(now), self.rollover as usize);
        if rollover == 0 {
            return Periods { current, earlier: Vec::new() };
        }
        // The start of each earlier period and of this one, and then this one's end.
        let starts = iter::successors(Some(current.start), |&start| {
            (start > 0).then(|| self.bounds_at(start - 1).0)
        });
        let mut bounds: Vec<_> = starts.take(rollover + 2).filter(|&start| start >= 0).collect();
        let count = bounds.len().saturating_sub(1);
        bounds.reverse();
        bounds.extend(self.ends_from(current.end).take(rollover));
        Periods { current, earlier: (0..count).map(|n| self.period_in(&bounds, n)).collect() }
    }

    /// The periods after one that ends at `end`, until an idle key has all that can roll over to it.
    pub(super) fn periods_after(&self, end: Instant) -> Vec<BillingPeriod> {
        // A period under another anchor can overlap two of them, which then roll nothing over.
        let (rollover, count) = (self.rollover as usize, self.rollover as usize + 2);
        let bounds: Vec<_> = self.ends_from(end).take(count + rollover + 1).collect();
        (0..count).map(|n| self.period_in(&bounds, n)).collect()
    }

    /// The one that starts at the `n`th of consecutive bounds.
    fn period_in(&self, bounds: &[Instant], n: usize) -> BillingPeriod {
        self.billing_period(bounds[n], bounds[n + 1], bounds[n + 1 + self.rollover as usize])
    }

    /// The same calendar with no history.
    pub(crate) fn without_keep(self) -> Self {
        Self { keep: None, ..self }
    }

    /// Until when the history keeps what ends at `end`, if it does.
    pub fn kept_until(&self, end: Instant) -> Option<Instant> {
        let keep = self.keep?;
        let after_months = match keep.months {
            0 => end,
            months => H::instant(self.zone, H::add_months(H::wall_clock(self.zone, end), months)),
        };
        Some(instant(i128::from(after_months) + keep.fixed_part()))
    }
}

/// The periods that a rule was last asked for. Working them out takes longer than the rest of a call.
pub(super) struct LastPeriod<H: Host>(RefCell<Option<(Calendar<H>, Rc<Periods>)>>);

impl<H: Host> LastPeriod<H> {
    pub fn new() -> Self {
        Self(RefCell::new(None))
    }

    pub fn at(&self, calendar: Calendar<H>, now: Instant) -> Rc<Periods> {
        if let Some((last, periods)) = &*self.0.borrow()
            && *last == calendar
            && (periods.current.start..periods.current.end).contains(&now)
        {
            return periods.clone();
        }
        let periods = Rc::new(calendar.periods_at(now));
        let BillingPeriod { start, end, .. } = periods.current;
        // Hourly periods overlap where a zone's offset changes by part of an hour. Those are not
        // remembered.
        let is_whole = calendar.period != Period::Hours(1)
            || [start, end - 1].map(|at| calendar.bounds_at(at)) == [(start, end); 2];
        self.0.replace(is_whole.then(|| (calendar, periods.clone())));
        periods
    }
}
