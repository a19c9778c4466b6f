//! PostgREST and Supabase: the current HTTP request, and answering it with 429.

use std::collections::BTreeMap;
use std::ffi::CStr;

use rate_limit_core::host::Found;
use rate_limit_core::http::{self, Summary};
use rate_limit_core::{Call, Error, ErrorKind, Result};
use serde_json::{Map, Value as Json, json};

use super::{arguments, headers, report};
use crate::catalog::Right;
use crate::engine::Clock;
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::Field;
use crate::pg::{Jsonb, JsonbBuf, acl, encodable, session, settings};

crate::sql_functions!(rl_request, rl_enforce_request);

fn bad_setting(name: &CStr, why: impl ToString) -> Error {
    Error::invalid(why.to_string()).within(name.to_string_lossy())
}

/// A setting that PostgREST fills with a JSON object.
fn json_setting(name: &CStr) -> Result<Option<JsonbBuf>> {
    let Some(text) = session::setting(name) else { return Ok(None) };
    JsonbBuf::parse(&text).map(Some).map_err(|why| bad_setting(name, why))
}

/// The current request, with `more` members.
pub fn request(more: &[(&str, Field<'_>)]) -> Result<JsonbBuf> {
    fn text(text: Option<&str>) -> Field<'_> {
        if text.is_some() { Field::Text(text) } else { Field::Absent }
    }
    let headers = json_setting(c"request.headers")?;
    let jwt = json_setting(c"request.jwt.claims")?;
    let (headers, jwt) = (headers.as_ref().map(JsonbBuf::get), jwt.as_ref().map(JsonbBuf::get));
    let ip = headers.and_then(client_address);
    let method = session::setting(c"request.method");
    let path = session::setting(c"request.path").map(|raw| path(&raw));
    let role = acl::outer_user_name();
    let own = [
        ("ip", text(ip.as_deref())),
        ("method", text(method.as_deref())),
        ("path", text(path.as_deref())),
        ("role", text(Some(&role))),
        ("jwt", jwt.map_or(Field::Absent, Field::Jsonb)),
        ("headers", headers.map_or(Field::Absent, Field::Jsonb)),
    ];
    Ok(JsonbBuf::object(&[&own, more].concat()))
}

fn client_address(headers: Jsonb<'_>) -> Option<String> {
    let name = settings::ip_header()?.to_ascii_lowercase();
    let Found::Text(header) = headers.member(&name)?.found() else { return None };
    http::client_address(&header, settings::trusted_proxies()).map(String::from)
}

/// A client can escape characters that the database's encoding lacks. They must not fail a request.
fn path(raw: &str) -> String {
    encodable(&http::normalize_path(raw)).into_owned()
}

fn rl_request(_: &mut Args<'_>) -> Result<Output> {
    request(&[]).map(Output::from)
}

fn rl_enforce_request(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let context = request(&[])?.get().merge(context);
    let (context, earlier) = (context.get(), response_headers()?);
    let mut evaluation = rule_set.resolve(&context, cost).map_err(explain_address)?;
    evaluation.for_request = true;
    let decision = evaluation.decide(Call::immediate(), Clock::current()?)?;
    let summary = headers::summarize(&evaluation, &decision);
    if decision.allowed() {
        add_response_headers(earlier, &summary);
        return report::decision(&evaluation, &decision);
    }
    // A browser cannot read these headers across origins, so the body has the numbers too.
    let details = report::summary(&evaluation, &decision);
    let body = json!({"code": "PT429", "message": report::DENIED, "details": details});
    let headers: Map<_, _> = summary
        .headers()
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.into()))
        .collect();
    Err(ErrorKind::DeniedRequest
        .error(body.to_string())
        .detail(json!({"status": 429, "headers": headers}).to_string()))
}

/// The usual advice for a missing value, a `when`, would leave such requests unlimited.
fn explain_address(error: Error) -> Error {
    if error.placeholder.as_deref() != Some("ip") {
        return error;
    }
    error.hint(
        "The address comes from the header rate_limit.ip_header, \
         which must have rate_limit.trusted_proxies entries or more.",
    )
}

const RESPONSE_HEADERS: &CStr = c"response.headers";

/// Headers by name and value. `response.headers` has an object with one member for each.
type Headers = Vec<(String, Json)>;

/// The headers that have been set so far.
fn response_headers() -> Result<Headers> {
    let Some(objects) = json_setting(RESPONSE_HEADERS)? else { return Ok(Vec::new()) };
    let objects = objects.get().to_value().map_err(|error| error.within("response.headers"))?;
    let objects: Vec<Map<String, Json>> =
        serde_json::from_value(objects).map_err(|why| bad_setting(RESPONSE_HEADERS, why))?;
    Ok(objects.into_iter().flatten().collect())
}

/// `RateLimit` and `RateLimit-Policy` are lists, and may be repeated, but each rule is in them once.
/// The `X-` headers are single numbers, so of two decisions in one request they tell of the one
/// with less remaining.
fn add_response_headers(mut headers: Headers, summary: &Summary<'_>) {
    let is_single = |name: &str| name.starts_with("X-RateLimit-");
    let number = |value: &str| value.parse::<u64>().ok();
    let mut new = summary.headers();
    let before = headers.iter().find(|(name, _)| name == http::REMAINING);
    let before = before.and_then(|(_, value)| number(value.as_str()?)).unwrap_or(u64::MAX);
    let now = new.iter().find(|(name, _)| *name == http::REMAINING);
    if now.and_then(|(_, value)| number(value)).is_some_and(|now| now <= before) {
        headers.retain(|(name, _)| !is_single(name));
    } else {
        new.retain(|(name, _)| !is_single(name));
    }
    for (name, list) in new.iter().filter(|(name, _)| !is_single(name)) {
        headers.retain_mut(|(other, earlier)| other != name || remove_items(earlier, list));
    }
    headers.extend(new.into_iter().map(|(name, value)| (name.to_owned(), value.into())));
    let objects: Vec<_> =
        headers.iter().map(|(name, value)| BTreeMap::from([(name, value)])).collect();
    let text = serde_json::to_string(&objects).expect("JSON values with text keys serialize");
    session::set_local(RESPONSE_HEADERS, &text);
}

/// Takes the rules that `list` names out of an earlier list. Returns whether any of that is left.
fn remove_items(earlier: &mut Json, list: &str) -> bool {
    let Json::String(earlier) = earlier else { return true };
    let is_repeated = |name: &str| {
        session::check_for_interrupts();
        http::list_items(list).any(|(other, _)| other == name)
    };
    if http::list_items(earlier).any(|(name, _)| is_repeated(name)) {
        let others = http::list_items(earlier).filter(|(name, _)| !is_repeated(name));
        *earlier = others.map(|(_, item)| item).collect::<Vec<_>>().join(", ");
    }
    !earlier.is_empty()
}
