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
use crate::pg::{Jsonb, JsonbBuf, JsonbWriter, Members, acl, session};

crate::sql_functions!(rl_batch, rl_batch_text);

const MAX_CALLS: usize = 10_000;

/// Decides the calls as it encodes them.
type Decisions<'a> = &'a mut dyn FnMut(Encoder<'_>) -> Encoded;

fn rl_batch(args: &mut Args<'_>) -> Result<Output> {
    decide_all(args, |decisions| Output::Jsonb(Encoder::build_result(decisions)))
}

/// For a caller outside the database, to whom Postgres would have to write the jsonb out.
fn rl_batch_text(args: &mut Args<'_>) -> Result<Output> {
    decide_all(args, |decisions| Output::Text(Encoder::build_text(decisions)))
}

fn decide_all(args: &mut Args<'_>, build: fn(Decisions<'_>) -> Output) -> Result<Output> {
    let (calls, brief) = (args.jsonb("calls")?, args.bool("brief")?);
    let count =
        calls.array_length().ok_or_else(|| Error::invalid("calls: must be a JSON array"))?;
    if count > MAX_CALLS {
        return Err(Error::past_limit("calls: a batch may have at most 10,000 calls"));
    }
    let (clock, no_context) = (Clock::current()?, JsonbWriter::object(|_| ()));
    let mut answer = |encoder: Encoder<'_>, index: usize| {
        session::check_for_interrupts();
        calls.with_element(index, |element| {
            // A call in a string is parsed by itself, so that a bad one fails no other.
            let parsed = match element.found() {
                Found::Text(text) => match JsonbBuf::parse(&text) {
                    Ok(call) => Some(call),
                    Err(why) => return failure(encoder, &Error::invalid(why)),
                },
                _ => None,
            };
            let call = parsed.as_ref().map_or(element.members(), |call| call.get().object());
            match Request::read(call, no_context.get()) {
                Ok(request) => request.answer(encoder, brief, clock),
                Err(error) => failure(encoder, &error),
            }
        })
    };
    Ok(build(&mut |encoder| encoder.array(count, &mut answer)))
}

/// One element of `calls`.
struct Request<'a> {
    rule_set: Cow<'a, str>,
    context: Jsonb<'a>,
    cost: Amount,
    with_headers: bool,
    books: bool,
}

impl<'a> Request<'a> {
    const FIELDS: [&'static str; 5] = ["rule_set", "context", "cost", "headers", "book"];

    fn read(call: Option<Members<'a>>, no_context: Jsonb<'a>) -> Result<Self> {
        let call = call.ok_or_else(|| Error::invalid("a call must be a JSON object"))?;
        let (mut rule_set, mut context, mut cost) = (None, no_context, Amount::ONE);
        let (mut with_headers, mut books, mut unread) = (false, true, call.count());
        for name in Self::FIELDS {
            let Some(value) = (unread > 0).then(|| call.get(name)).flatten() else { continue };
            unread -= 1;
            match (name, value.found()) {
                ("headers", Found::Bool(flag)) => with_headers = flag,
                ("book", Found::Bool(flag)) => books = flag,
                ("headers" | "book", _) => {
                    return Err(Error::invalid(format!("{name}: must be true or false")));
                }
                // As in rl_consume, a null must not pass for the default.
                (_, Found::Null) => {
                    return Err(ErrorKind::Null.error(format!("{name} must not be null")));
                }
                ("context", _) => context = arguments::object(value.to_jsonb())?,
                ("cost", found) => cost = read_cost(found).map_err(|error| error.within("cost"))?,
                (_, Found::Text(text)) => rule_set = Some(text),
                _ => return Err(Error::invalid("rule_set: must be text")),
            }
        }
        if unread > 0 {
            let unknown = call.names().into_iter().find(|name| !Self::FIELDS.contains(&&**name));
            let (unknown, known) = (unknown.unwrap_or_default(), Self::FIELDS.join(", "));
            return Err(Error::invalid(format!("unknown field \"{unknown}\" (known: {known})")));
        }
        let rule_set = rule_set.ok_or_else(|| Error::invalid("field \"rule_set\" is required"))?;
        Ok(Self { rule_set, context, cost, with_headers, books })
    }

    fn answer(&self, encoder: Encoder<'_>, brief: bool, clock: Clock) -> Encoded {
        let rule_set = match Limiter::get(&self.rule_set, acl::current_user(), Right::Use) {
            Ok(rule_set) => rule_set,
            Err(error) => return failure(encoder, &error),
        };
        let call = if self.books { Call::booking(Act::Consume) } else { Call::immediate() };
        let decided = rule_set.resolve(&self.context, self.cost).and_then(|mut evaluation| {
            let decision = evaluation.decide(call, clock)?;
            Ok((evaluation, decision))
        });
        let (evaluation, decision) = match &decided {
            Ok(decided) => decided,
            Err(error) => return failure(encoder, error),
        };
        let headers = |encoder: Encoder<'_>| {
            headers::encode(encoder, &headers::summarize(evaluation, decision))
        };
        let headers = if self.with_headers { Field::Nested(&headers) } else { Field::Absent };
        report::encode(
            encoder,
            evaluation,
            decision,
            Extras { rules: !brief, headers, ..Extras::NONE },
        )
    }
}

fn failure(encoder: Encoder<'_>, error: &Error) -> Encoded {
    let code = str::from_utf8(error.kind.sqlstate()).ok();
    encoder.object(&[("code", Field::Text(code)), ("error", Field::Text(Some(&error.message)))])
}
