//! Lists of cases, of which the first that holds is taken.

use serde_json::{Value, json};

use super::condition::Condition;
use super::param::{Param, Path};
use super::value;
use crate::amount::Amount;
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::member_path::MemberPath;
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

    /// A document for this cost that reads none of the `secrets`. What does read one is worked out
    /// now, from the context.
    pub fn without(&self, secrets: &[&MemberPath], context: &impl Context<H>) -> Value {
        let reads_secret = |reads: &Reads| secrets.iter().any(|path| reads.touches_path(path));
        if !reads_secret(&self.reads) {
            return self.source.clone();
        }
        let is_secret = |path: &Path<H>| {
            let mut reads = Reads::default();
            Path::<H>::with_canonical_text(&path.text.as_str().into(), &mut reads).is_err()
                || reads_secret(&reads)
        };
        let mut cases = Vec::new();
        for (when, cost) in &self.cases.0 {
            let cost = match (cost, cost.get(context)) {
                (Param::Path { path, .. }, _) if !is_secret(path) => path.text.clone(),
                (_, Ok(amount)) => amount.to_string(),
                (_, Err(_)) => continue,
            };
            match when {
                Some(when) if !is_secret(&when.path) => {
                    cases.push(json!({"when": when.text(), "cost": cost}));
                }
                Some(when) if when.holds(context) != Ok(true) => {}
                _ => {
                    cases.push(json!({"cost": cost}));
                    break;
                }
            }
        }
        cases.into()
    }
}
