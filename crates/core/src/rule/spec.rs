//! One case of a rule's policy: an algorithm whose parameters may come from the context.

use std::cell::Cell;

use serde_json::Value;

use super::param::{Param, Reader};
use super::value;
use crate::amount::{Amount, Decimal};
use crate::calendar::{Anchor, Period};
use crate::error::{Error, Result};
use crate::host::{Absence, Context, Found, Host, Step};
use crate::names::{self, Fields, choose, missing, text};
use crate::policy::{HeldBy, Policy, Shape};
use crate::rate::{MAX_SCALE, Rate};
use crate::reads::Reads;
use crate::time::{Instant, Interval, SECOND, Span, instant};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Algorithm {
    FixedWindow,
    SlidingLog,
    SlidingCounter,
    TokenBucket,
    LeakyBucket,
    Shaper,
    Gcra,
    Quota,
    Allocation,
    Concurrency,
    Unlimited,
}

type Names = &'static [&'static str];

/// Each algorithm's name, its required parameters and its optional ones.
const ALGORITHMS: [(&str, (Algorithm, Names, Names)); 12] = [
    ("fixed_window", (Algorithm::FixedWindow, &["limit", "window"], &["start"])),
    ("sliding_window", (Algorithm::SlidingLog, &["limit", "window"], &[])),
    ("sliding_log", (Algorithm::SlidingLog, &["limit", "window"], &[])),
    ("sliding_window_counter", (Algorithm::SlidingCounter, &["limit", "window"], &["slices"])),
    ("token_bucket", (Algorithm::TokenBucket, &["capacity"], &["refill_rate", "per"])),
    ("leaky_bucket", (Algorithm::LeakyBucket, &["capacity", "leak_rate"], &["per"])),
    ("shaping_leaky_bucket", (Algorithm::Shaper, &["leak_rate"], &["per", "capacity", "burst"])),
    ("gcra", (Algorithm::Gcra, &["burst", "interval"], &[])),
    ("quota", (Algorithm::Quota, &["limit"], &["period", "time_zone", "anchor", "keep"])),
    ("allocation", (Algorithm::Allocation, &["limit"], &[])),
    ("concurrency", (Algorithm::Concurrency, &["limit"], &["held_by"])),
    ("unlimited", (Algorithm::Unlimited, &[], &[])),
];

pub(super) struct Spec<H: Host> {
    algorithm: Algorithm,
    /// The limit, the capacity, or GCRA's burst. Its value is `None` for an unlimited quota.
    limit: Option<Param<H, Option<Amount>>>,
    /// A shaper's burst.
    burst: Option<Param<H, Amount>>,
    starts_at_first_call: Option<Param<H, bool>>,
    held_by: Option<Param<H, HeldBy>>,
    keep: Option<Param<H, Interval>>,
    /// The window, or the time that the rate is for.
    span: Option<Param<H, Span>>,
    rate: Option<Param<H, Decimal>>,
    slices: Option<Param<H, u32>>,
    period: Option<Param<H, Period>>,
    zone: Option<Param<H, H::Zone>>,
    anchor: Option<Param<H, Anchor>>,
    /// The result, if it is the same for every context.
    fixed: Option<Built<H>>,
}

pub(super) type Built<H> = (Policy, Option<Calendar<H>>);

/// A calendar quota's cycle.
pub struct Calendar<H: Host> {
    period: Period,
    pub zone: H::Zone,
    anchor: Option<Anchor>,
    keep: Option<Interval>,
}

impl<H: Host> Clone for Calendar<H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H: Host> Copy for Calendar<H> {}

/// The period that a rule was last asked for. Working one out takes longer than the rest of a call.
pub(super) struct LastPeriod<H: Host>(Cell<Option<(Calendar<H>, Term)>>);

/// A period's start and end, and until when the history keeps it.
type Term = ((Instant, Instant), Option<Instant>);

impl<H: Host> LastPeriod<H> {
    pub fn new() -> Self {
        Self(Cell::new(None))
    }

    pub fn at(&self, calendar: Calendar<H>, now: Instant) -> Term {
        let parts = |it: Calendar<H>| (it.period, it.zone, it.anchor, it.keep);
        let known = (self.0.get()).filter(|&(last, ((start, end), _))| {
            parts(last) == parts(calendar) && (start..end).contains(&now)
        });
        known.map(|(_, term)| term).unwrap_or_else(|| {
            let period = calendar.period_at(now);
            let term = (period, calendar.kept_until(period.1));
            // Hourly periods overlap where a zone's offset changes by part of an hour. Those are
            // not remembered.
            let is_whole = calendar.period != Period::Hours(1)
                || [period.0, period.1 - 1].map(|at| calendar.period_at(at)) == [period; 2];
            self.0.set(is_whole.then_some((calendar, term)));
            term
        })
    }
}

impl<H: Host> Calendar<H> {
    /// The start and end of the period that holds `now`.
    pub fn period_at(&self, now: Instant) -> (Instant, Instant) {
        self.period.around::<H>(now, self.zone, self.anchor)
    }

    /// Until when the history keeps a period that ends at `end`, if it does.
    pub fn kept_until(&self, end: Instant) -> Option<Instant> {
        let keep = self.keep?;
        let after_months = match keep.months {
            0 => end,
            months => H::instant(self.zone, H::add_months(H::wall_clock(self.zone, end), months)),
        };
        Some(instant(i128::from(after_months) + keep.fixed_part()))
    }
}

/// Reads the parameter that goes by one of `names`. No algorithm knows more than one of them.
fn param<H: Host, T: Copy>(
    (fields, reads): &mut (&Fields<'_>, &mut Reads),
    names: Names,
    read: Reader<T>,
) -> Result<Option<Param<H, T>>> {
    let mut given = names.iter().filter_map(|&name| {
        fields.optional(name, |value| Param::parse(name, value, read, reads)).transpose()
    });
    given.next().transpose()
}

/// A parameter's value. Without a context, only a fixed one has a value.
fn get<H: Host, T: Copy>(
    param: &Option<Param<H, T>>,
    context: Option<&impl Context<H>>,
) -> Result<Option<T>> {
    let value = param.as_ref().map(|param| match context {
        Some(context) => param.get(context),
        None => param.fixed().ok_or_else(|| Error::invalid("depends on the context")),
    });
    value.transpose()
}

impl<H: Host> Spec<H> {
    pub fn parse(case: &Value, reads: &mut Reads) -> Result<Self> {
        let object = case.as_object().ok_or_else(|| Error::invalid("must be a JSON object"))?;
        let name = names::find(object, "algorithm").ok_or_else(|| missing("algorithm"))?;
        let name = text(name).map_err(|error| error.within("algorithm"))?;
        let (algorithm, required, optional) = choose("algorithm", name, &ALGORITHMS)?;
        let fields = Fields::new(case, &[&["algorithm", "when"], required, optional].concat())?;
        for name in required {
            fields.required(name, |_| Ok(()))?;
        }
        let paths = fields.iter().filter(|(name, _)| *name != "when");
        let is_fixed =
            !paths.filter_map(|(_, value)| value.as_str()).any(|text| text.contains('$'));
        let source = &mut (&fields, reads);
        let (limit_names, burst_names): (Names, Names) = match algorithm {
            Algorithm::Shaper => (&["capacity"], &["burst"]),
            _ => (&["limit", "capacity", "burst"], &[]),
        };
        let read_limit: Reader<_> = match algorithm {
            Algorithm::Quota | Algorithm::Allocation => value::quota_limit,
            _ => |found| value::limit(found).map(Some),
        };
        let mut spec = Self {
            algorithm,
            limit: param(source, limit_names, read_limit)?,
            burst: param(source, burst_names, value::limit)?,
            starts_at_first_call: param(source, &["start"], value::start)?,
            held_by: param(source, &["held_by"], value::held_by)?,
            keep: param(source, &["keep"], value::keep::<H>)?,
            span: param(source, &["window", "per", "interval"], value::duration::<H>)?,
            rate: param(source, &["refill_rate", "leak_rate"], value::rate)?,
            slices: param(source, &["slices"], value::slices)?,
            period: param(source, &["period"], value::period::<H>)?,
            zone: param(source, &["time_zone"], value::zone::<H>)?,
            anchor: param(source, &["anchor"], value::anchor::<H>)?,
            fixed: None,
        };
        if algorithm == Algorithm::TokenBucket && spec.rate.is_none() && spec.span.is_none() {
            return Err(Error::invalid("field \"refill_rate\" or \"per\" is required"));
        }
        if spec.period.is_none() && (spec.zone.is_some() || spec.anchor.is_some()) {
            return Err(Error::invalid("\"time_zone\" and \"anchor\" need a \"period\""));
        }
        if spec.period.is_none() && spec.keep.is_some() {
            return Err(Error::invalid("\"keep\" needs a \"period\""));
        }
        spec.fixed = is_fixed.then(|| spec.build(NO_CONTEXT)).transpose()?;
        Ok(spec)
    }

    pub fn shape(&self, context: Option<&impl Context<H>>) -> Result<Shape> {
        let window = || get(&self.span, context)?.ok_or_else(|| missing("window"));
        Ok(match self.algorithm {
            Algorithm::FixedWindow => match get(&self.starts_at_first_call, context)? {
                Some(true) => Shape::FirstCallWindow { window: window()? },
                _ => Shape::FixedWindow { window: window()? },
            },
            Algorithm::Concurrency => Shape::Concurrency {
                held_by: get(&self.held_by, context)?.unwrap_or(HeldBy::Reservation),
            },
            Algorithm::SlidingLog => Shape::SlidingLog { window: window()? },
            Algorithm::SlidingCounter => {
                let (window, slices) = (window()?, get(&self.slices, context)?.unwrap_or(1));
                if window < slices.into() {
                    return Err(Error::invalid("slices: a slice is at least a microsecond long"));
                }
                Shape::SlidingCounter { window, slices }
            }
            Algorithm::Quota => Shape::Quota { period: get(&self.period, context)? },
            Algorithm::Allocation => Shape::Allocation,
            Algorithm::TokenBucket => Shape::TokenBucket,
            Algorithm::LeakyBucket => Shape::LeakyBucket,
            Algorithm::Shaper => Shape::Shaper,
            Algorithm::Gcra => Shape::Gcra,
            Algorithm::Unlimited => Shape::Unlimited,
        })
    }

    pub fn build(&self, context: Option<&impl Context<H>>) -> Result<Built<H>> {
        self.fixed.map_or_else(|| self.build_anew(context), Ok)
    }

    fn build_anew(&self, context: Option<&impl Context<H>>) -> Result<Built<H>> {
        let shape = self.shape(context)?;
        let limit = get(&self.limit, context)?.flatten();
        let rate = shape.is_bucket().then(|| self.build_rate(limit, context)).transpose()?;
        let calendar = match shape {
            Shape::Quota { period: Some(period) } => {
                let utc = || value::zone::<H>(Found::Text("GMT".into()));
                let zone = get(&self.zone, context)?.map_or_else(utc, Ok)?;
                let (anchor, keep) = (get(&self.anchor, context)?, get(&self.keep, context)?);
                Some(Calendar { period, zone, anchor, keep })
            }
            _ => None,
        };
        let burst = get(&self.burst, context)?.unwrap_or_default();
        Ok((Policy { burst, ..Policy::new(shape, limit, rate) }, calendar))
    }

    fn build_rate(&self, limit: Option<Amount>, context: Option<&impl Context<H>>) -> Result<Rate> {
        let units = get(&self.rate, context)?.unwrap_or(match (self.algorithm, limit) {
            (Algorithm::TokenBucket, Some(capacity)) => capacity.max(Amount(1)).into(),
            _ => Amount::ONE.into(),
        });
        let field =
            if self.algorithm == Algorithm::TokenBucket { "refill_rate" } else { "leak_rate" };
        match Rate::new(units, get(&self.span, context)?.unwrap_or(SECOND)) {
            Ok(rate) if self.algorithm == Algorithm::Shaper && rate.millionths > MAX_SCALE => {
                Err(Error::past_limit("the rate has too many digits").within(field))
            }
            rate => rate.map_err(|error| error.within(field)),
        }
    }

    /// The policy, if the context has no say in it and it keeps no history.
    pub fn constant(&self) -> Option<Policy> {
        let (policy, calendar) = self.fixed?;
        calendar.is_none_or(|calendar| calendar.keep.is_none()).then_some(policy)
    }

    /// A shape that depends on the context could be any.
    pub fn can_have(&self, shape: Shape) -> bool {
        match shape.is_account() {
            true => self.algorithm == Algorithm::Quota,
            false => self.shape(NO_CONTEXT).ok().is_none_or(|own| own == shape),
        }
    }

    pub fn is_allocation(&self) -> bool {
        self.algorithm == Algorithm::Allocation
    }

    pub fn is_concurrency(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
    }

    pub fn fixed_limit(&self, shape: Shape) -> Option<Amount> {
        self.limit.as_ref()?.fixed()?.filter(|_| shape == Shape::Block || self.can_have(shape))
    }

    /// For how long a charge can matter, in microseconds, if that has a bound.
    pub fn memory(&self) -> Option<i128> {
        let span = || get(&self.span, NO_CONTEXT).ok().flatten().map(i128::from);
        match self.algorithm {
            Algorithm::Unlimited => Some(0),
            Algorithm::Quota | Algorithm::Allocation => None,
            Algorithm::Concurrency => {
                (self.shape(NO_CONTEXT).ok()?.held_by()? == HeldBy::Transaction).then_some(0)
            }
            Algorithm::FixedWindow | Algorithm::SlidingLog => span(),
            Algorithm::TokenBucket if self.rate.is_none() => span(),
            Algorithm::SlidingCounter => {
                let slices = get(&self.slices, NO_CONTEXT).ok().flatten().unwrap_or(1);
                span().map(|window| window + window / i128::from(slices))
            }
            _ => self.fixed?.0.window(),
        }
    }
}

/// The type of a context that is not there.
enum NoContext {}

const NO_CONTEXT: Option<&NoContext> = None;

impl<H: Host> Context<H> for NoContext {
    fn member(&self, _: &[Step]) -> Found<'_> {
        match *self {}
    }

    fn absence(&self, _: &[Step]) -> Absence {
        match *self {}
    }

    fn matches(&self, _: &H::Path) -> std::result::Result<Option<bool>, String> {
        match *self {}
    }

    fn query(&self, _: &H::Path) -> std::result::Result<Found<'_>, String> {
        match *self {}
    }
}
