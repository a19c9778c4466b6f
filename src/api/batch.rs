//! `rl_batch`: many independent calls in one.

use std::borrow::Cow;

use rate_limit_core::host::Found;
use rate_limit_core::rule::read_cost;
use rate_limit_core::{Act, Amount, Call, Error, ErrorKind, Result};

use super::report::{self, Extras};
use super::{arguments, headers};
use crate::catalog::Right;
use crate::engine::{Clock, Limiter};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::{Encoded, Encoder, Field};
use crate::pg::{Jsonb, JsonbBuf, acl, encodable, session};

crate::sql_functions!(rl_batch, rl_batch_text);

const MAX_CALLS: usize = 10_000;
const NOT_A_CALL: &str = "a call must be a JSON object, or a string that holds one";

fn rl_batch(args: &mut Args<'_>) -> Result<Output> {
    let batch = Batch::new(args)?;
    Ok(Output::Jsonb(Encoder::build_result(|encoder| batch.answer_all(encoder))))
}

/// For a caller outside the database, to whom Postgres would have to write the jsonb out.
fn rl_batch_text(args: &mut Args<'_>) -> Result<Output> {
    let batch = Batch::new(args)?;
    Ok(Output::Text(Encoder::build_text(|encoder| batch.answer_all(encoder))))
}

struct Batch<'a> {
    calls: Jsonb<'a>,
    count: usize,
    brief: bool,
    clock: Clock,
    no_context: JsonbBuf,
}

impl<'a> Batch<'a> {
    fn new(args: &mut Args<'a>) -> Result<Self> {
        let (calls, brief) = (args.jsonb("calls")?, args.bool("brief")?);
        let count =
            calls.array_length().ok_or_else(|| Error::invalid("calls: must be a JSON array"))?;
        if count > MAX_CALLS {
            return Err(Error::past_limit("calls: a batch may have at most 10,000 calls"));
        }
        Ok(Self {
            calls,
            count,
            brief,
            clock: Clock::current()?,
            no_context: JsonbBuf::object(&[]),
        })
    }

    /// Decides each call as its turn comes to be written.
    fn answer_all(&self, encoder: Encoder<'_>) -> Encoded {
        encoder.array(self.count, |encoder, index| {
            session::check_for_interrupts();
            self.calls.with_element(index, |element| match parse_string(element) {
                Ok(Some(call)) => self.answer(encoder, call.get()),
                Ok(None) => self.answer(encoder, element),
                Err(error) => failure(encoder, &error),
            })
        })
    }

    fn answer(&self, encoder: Encoder<'_>, call: Jsonb<'_>) -> Encoded {
        let request = match Request::read(call, self.no_context.get()) {
            Ok(request) => request,
            Err(error) => return failure(encoder, &error),
        };
        let rule_set = match Limiter::get(&request.rule_set, acl::current_user(), Right::Use) {
            Ok(rule_set) => rule_set,
            Err(error) => return failure(encoder, &error),
        };
        let mut evaluation = match rule_set.resolve(&request.context, request.cost) {
            Ok(evaluation) => evaluation,
            Err(error) => return failure(encoder, &error),
        };
        let decision = match evaluation.decide(request.call, self.clock) {
            Ok(decision) => decision,
            Err(error) => return failure(encoder, &error),
        };
        let headers = |encoder: Encoder<'_>| {
            headers::encode(encoder, &headers::summarize(&evaluation, &decision))
        };
        let headers = if request.with_headers { Field::Nested(&headers) } else { Field::Absent };
        let extras = Extras { rules: !self.brief, headers, ..Extras::NONE };
        report::encode(encoder, &evaluation, &decision, extras)
    }
}

/// The call that an element holds, if that is a string. Such a call is parsed by itself, so that
/// what jsonb refuses fails no other.
fn parse_string(element: Jsonb<'_>) -> Result<Option<JsonbBuf>> {
    match element.found() {
        Found::Text(text) => match JsonbBuf::parse(&text) {
            Ok(call) => Ok(Some(call)),
            Err(why) => Err(Error::invalid(why).within(NOT_A_CALL)),
        },
        Found::Unreadable(error) => Err(error),
        _ => Ok(None),
    }
}

/// One element of `calls`.
struct Request<'a> {
    rule_set: Cow<'a, str>,
    context: Jsonb<'a>,
    cost: Amount,
    call: Call,
    with_headers: bool,
}

impl<'a> Request<'a> {
    const FIELDS: [&'static str; 5] = ["rule_set", "context", "cost", "headers", "book"];

    fn read(call: Jsonb<'a>, no_context: Jsonb<'a>) -> Result<Self> {
        let count = call.member_count().ok_or_else(|| Error::invalid(NOT_A_CALL))?;
        let fields = Self::FIELDS.map(|name| call.member(name));
        if fields.iter().flatten().count() < count {
            return Err(Self::unknown_field(call));
        }
        let [rule_set, context, cost, headers, book] = fields;
        let rule_set = match not_null("rule_set", rule_set)?.map(Jsonb::found) {
            Some(Found::Text(name)) => name,
            Some(Found::Unreadable(error)) => return Err(error.within("rule_set")),
            Some(_) => return Err(Error::invalid("rule_set: must be text")),
            None => return Err(Error::invalid("field \"rule_set\" is required")),
        };
        let context = arguments::object(not_null("context", context)?.unwrap_or(no_context))?;
        let cost = match not_null("cost", cost)? {
            Some(cost) => read_cost(cost.found()).map_err(|error| error.within("cost"))?,
            None => Amount::ONE,
        };
        let with_headers = flag("headers", headers)?.unwrap_or(false);
        let books = flag("book", book)?.unwrap_or(true);
        let call = if books { Call::booking(Act::Consume) } else { Call::immediate() };
        Ok(Self { rule_set, context, cost, call, with_headers })
    }

    fn unknown_field(call: Jsonb<'_>) -> Error {
        let mut names = call.members().map(|(name, _)| name);
        let unknown = names.find(|name| !Self::FIELDS.contains(&name.as_ref())).unwrap_or_default();
        Error::invalid(format!("unknown field \"{unknown}\" (known: {})", Self::FIELDS.join(", ")))
    }
}

/// As in `rl_consume`, a null must not pass for the default.
fn not_null<'a>(name: &str, field: Option<Jsonb<'a>>) -> Result<Option<Jsonb<'a>>> {
    if field.is_some_and(Jsonb::is_null) {
        return Err(ErrorKind::Null.error(format!("{name} must not be null")));
    }
    Ok(field)
}

fn flag(name: &str, field: Option<Jsonb<'_>>) -> Result<Option<bool>> {
    match field.map(Jsonb::found) {
        None => Ok(None),
        Some(Found::Bool(flag)) => Ok(Some(flag)),
        Some(_) => Err(Error::invalid(format!("{name}: must be true or false"))),
    }
}

fn failure(encoder: Encoder<'_>, error: &Error) -> Encoded {
    let (code, message) = (str::from_utf8(error.kind.sqlstate()).ok(), encodable(&error.message));
    encoder.object(&[("error", Field::Text(Some(&message))), ("code", Field::Text(code))])
}
