//! Lists of cases, of which the first that holds is taken.

use serde_json::Value;

use super::condition::Condition;
use super::param::Param;
use super::value;
use crate::amount::Amount;
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::names::{self, Fields};
use crate::reads::Reads;

pub(super) struct Cases<H: Host, T>(Vec<(Option<Condition<H>>, T)>);

impl<H: Host, T> Cases<H, T> {
    /// Reads a list of objects that may each have a `when`, or one such object.
    pub fn parse(
        value: &Value,
        reads: &mut Reads,
        read: impl Fn(&Value, &mut Reads) -> Result<T>,
    ) -> Result<Self> {
        let mut case = |case: &Value| {
            H::check_for_interrupts();
            let body = read(case, reads)?;
            let when = case.as_object().and_then(|case| names::find(case, "when"));
            let when =
                when.filter(|when| !when.is_null()).map(|when| Condition::parse(when, reads));
            Ok((when.transpose().map_err(|error| error.within("when"))?, body))
        };
        let cases: Result<_> = match value {
            Value::Array(cases) if cases.is_empty() => Err(Error::invalid("has no cases")),
            Value::Array(cases) => (cases.iter().zip(1..))
                .map(|(value, n)| {
                    case(value).map_err(|e: Error| e.within(format_args!("case {n}")))
                })
                .collect(),
            _ => case(value).map(|case| vec![case]),
        };
        cases.map(Self)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, value)| value)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition<H>> {
        self.0.iter().filter_map(|(when, _)| when.as_ref())
    }

    pub fn choose(&self, context: &impl Context<H>) -> Result<(usize, &T)> {
        for (index, (when, value)) in self.0.iter().enumerate() {
            if when.as_ref().map_or(Ok(true), |when| when.holds(context))? {
                return Ok((index, value));
            }
        }
        Err(Error::invalid("no case matches the context")
            .hint("End the list with a case that has no \"when\"."))
    }
}

/// A rule's own way to price a call.
pub struct Cost<H: Host> {
    pub(super) cases: Cases<H, Param<H, Amount>>,
    pub reads: Reads,
    /// The document that this was compiled from.
    pub source: Value,
}

impl<H: Host> Cost<H> {
    pub fn parse(source: &Value) -> Result<Self> {
        let mut reads = Reads::default();
        let amount =
            |value: &Value, reads: &mut Reads| Param::parse("cost", value, value::cost, reads);
        let cases = match source {
            Value::Array(_) | Value::Object(_) => {
                Cases::parse(source, &mut reads, |case, reads| {
                    Fields::new(case, &["when", "cost"])?
                        .required("cost", |value| amount(value, reads))
                })?
            }
            _ => Cases(vec![(None, amount(source, &mut reads)?)]),
        };
        Ok(Self { cases, reads, source: source.clone() })
    }

    pub fn of(&self, context: &impl Context<H>) -> Result<Amount> {
        let (_, cost) = self.cases.choose(context).map_err(|error| error.within("cost"))?;
        cost.get(context)
    }
}
