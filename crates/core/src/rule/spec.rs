//! One case of a rule's policy: an algorithm whose parameters may come from the context.

use serde_json::Value;

use super::param::{Param, Reader};
use super::periods::Calendar;
use super::value;
use crate::amount::{Amount, Decimal};
use crate::calendar::{Anchor, Period};
use crate::error::{Error, Result};
use crate::host::{Absence, Context, Found, Host, Step};
use crate::names::{self, Fields, choose, missing, text};
use crate::policy::{HeldBy, Policy, Shape};
use crate::rate::{MAX_SCALE, Rate};
use crate::reads::Reads;
use crate::terms::{BillingPeriod, UNLIMITED};
use crate::time::{Interval, SECOND, Span};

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

const QUOTA_OPTIONS: Names = &["period", "time_zone", "anchor", "keep", "overage", "rollover"];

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
    ("quota", (Algorithm::Quota, &["limit"], QUOTA_OPTIONS)),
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
    /// Its value is `None` if it is unlimited.
    overage: Option<Param<H, Option<Amount>>>,
    rollover: Option<Param<H, u32>>,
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
            overage: param(source, &["overage"], value::quota_limit)?,
            rollover: param(source, &["rollover"], value::rollover)?,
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
        if spec.period.is_none() && spec.rollover.is_some() {
            return Err(Error::invalid("\"rollover\" needs a \"period\""));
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
                let zone = get(&self.zone, context)?.map_or_else(utc::<H>, Ok)?;
                let (anchor, keep) = (get(&self.anchor, context)?, get(&self.keep, context)?);
                let rollover = get(&self.rollover, context)?.unwrap_or(0);
                Some(Calendar { period, zone, anchor, keep, rollover })
            }
            _ => None,
        };
        let burst = get(&self.burst, context)?.unwrap_or_default();
        let overage = get(&self.overage, context)?;
        let overage = overage.map_or(Amount::ZERO, |overage| overage.unwrap_or(Amount(UNLIMITED)));
        Ok((Policy { burst, overage, ..Policy::new(shape, limit, rate) }, calendar))
    }

    /// The calendar as far as a partial context tells. What that lacks is taken from a period in
    /// which the key has been charged, and the time zone is then taken to be UTC.
    pub fn likely_calendar(
        &self,
        period: Period,
        context: &impl Context<H>,
        latest: Option<BillingPeriod>,
    ) -> Option<Calendar<H>> {
        let (zone, anchor) = (get(&self.zone, Some(context)), get(&self.anchor, Some(context)));
        let is_known = zone.is_ok() && anchor.is_ok();
        let zone = zone.ok().flatten().or_else(|| utc::<H>().ok())?;
        let keep = get(&self.keep, Some(context)).ok().flatten();
        let mut calendar =
            Calendar { period, zone, anchor: anchor.ok().flatten(), keep, rollover: 0 };
        if !is_known {
            // A short month moves one bound of a period off the anchor's day, but never both.
            let BillingPeriod { start, end, .. } = latest?;
            calendar.anchor = Some(Anchor::At(start));
            if calendar.bounds_at(start).1 != end {
                calendar.anchor = Some(Anchor::At(end));
            }
        }
        calendar.rollover = match get(&self.rollover, Some(context)) {
            Ok(rollover) => rollover.unwrap_or(0),
            Err(_) => latest.map_or(0, |latest| calendar.periods_rolled(latest)),
        };
        Some(calendar)
    }

    pub fn needs_account(&self) -> bool {
        self.keep.is_some() || self.needs_account_to_decide()
    }

    pub fn needs_account_to_decide(&self) -> bool {
        self.rollover.as_ref().is_some_and(|it| it.fixed() != Some(0))
            || self.overage.as_ref().is_some_and(|it| it.fixed() != Some(Some(Amount::ZERO)))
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

    /// The policy, if the context has no say in it.
    pub fn constant(&self) -> Option<Policy> {
        self.fixed.map(|(policy, _)| policy)
    }

    /// A shape that depends on the context could be any.
    pub fn can_have(&self, shape: Shape) -> bool {
        if shape.is_account() {
            return self.algorithm == Algorithm::Quota;
        }
        self.shape(NO_CONTEXT).ok().is_none_or(|own| own == shape)
    }

    pub fn is_allocation(&self) -> bool {
        self.algorithm == Algorithm::Allocation
    }

    pub fn is_concurrency(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
    }

    pub fn fixed_limit(&self, shape: Shape) -> Option<Amount> {
        let limit = self.limit.as_ref()?.fixed()?;
        if shape == Shape::Block || self.can_have(shape) { limit } else { None }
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

fn utc<H: Host>() -> Result<H::Zone> {
    value::zone::<H>(Found::Text("GMT".into()))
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
