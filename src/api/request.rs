//! PostgREST and Supabase: the current HTTP request, and answering it with 429.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;

use rate_limit_core::host::Found;
use rate_limit_core::http::{self, Summary};
use rate_limit_core::{Call, Error, ErrorKind, Result};
use serde_json::{Map, Value as Json, json};

use super::{arguments, headers, report};
use crate::catalog::Right;
use crate::engine::Clock;
use crate::pg::function::{Args, Output};
use crate::pg::{Backend, JsonbBuf, JsonbWriter, acl, is_encodable, session, settings};

crate::sql_functions!(rl_request, rl_enforce_request);

fn bad_setting(name: &CStr, why: impl ToString) -> Error {
    Error::invalid(why.to_string()).within(name.to_string_lossy())
}

/// A setting that PostgREST fills with a JSON object, and what it was when last parsed.
struct ObjectSetting {
    name: &'static CStr,
    last: Backend<Option<(String, Rc<JsonbBuf>)>>,
}

static HEADERS: ObjectSetting = ObjectSetting::new(c"request.headers");
static CLAIMS: ObjectSetting = ObjectSetting::new(c"request.jwt.claims");

impl ObjectSetting {
    const fn new(name: &'static CStr) -> Self {
        Self { name, last: Backend::new(None) }
    }

    fn get(&self) -> Result<Option<Rc<JsonbBuf>>> {
        let last = self.last.with(Option::take);
        let Some(text) = session::setting(self.name) else { return Ok(None) };
        let object = match last {
            Some((last, object)) if last == text => object,
            _ => Rc::new(JsonbBuf::parse(&text).map_err(|why| bad_setting(self.name, why))?),
        };
        self.last.with(|last| *last = Some((text, object.clone())));
        Ok(Some(object))
    }
}

/// The current request. `more` adds members.
pub fn request(more: impl FnOnce(&mut JsonbWriter)) -> Result<JsonbBuf> {
    let (headers, jwt) = (HEADERS.get()?, CLAIMS.get()?);
    let header = headers.as_ref().zip(settings::ip_header());
    let header = header.map(|(headers, name)| headers.get().find(&[name.to_ascii_lowercase()]));
    let ip = match &header {
        Some(Found::Text(header)) => http::client_address(header, settings::trusted_proxies()),
        _ => None,
    };
    let method = session::setting(c"request.method");
    let path = session::setting(c"request.path").map(|raw| path(&raw));
    let role = acl::outer_user_name();
    Ok(JsonbWriter::object(|request| {
        let texts = [
            ("ip", ip),
            ("method", method.as_deref()),
            ("path", path.as_deref()),
            ("role", Some(&role)),
        ];
        for (name, text) in texts.into_iter().filter(|(_, text)| text.is_some()) {
            request.key(name).text(text);
        }
        for (name, object) in [("jwt", &jwt), ("headers", &headers)] {
            object.iter().for_each(|object| request.key(name).jsonb(object.get()));
        }
        more(request);
    }))
}

/// A client can escape characters that the database's encoding lacks. They must not fail a request.
fn path(raw: &str) -> String {
    let path = http::normalize_path(raw);
    match path.is_ascii() || is_encodable(&path) {
        true => path,
        false => path.replace(|character: char| !character.is_ascii(), "?"),
    }
}

fn rl_request(_: &mut Args<'_>) -> Result<Output> {
    request(|_| ()).map(Output::from)
}

fn rl_enforce_request(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let context = request(|_| ())?.get().merge(context);
    let earlier = response_headers()?;
    let mut evaluation = rule_set.resolve(&context.get(), cost).map_err(explain_address)?;
    evaluation.for_request = true;
    let decision = evaluation.decide(Call::immediate(), Clock::current()?)?;
    let summary = headers::summarize(&evaluation, &decision);
    if decision.allowed() {
        add_response_headers(earlier, &summary);
        return report::decision(&evaluation, &decision);
    }
    // A browser cannot read these headers across origins, so the body has the numbers too.
    let body = json!({"code": "PT429", "message": report::DENIED, "details": report::summary(&evaluation, &decision)});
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
    match error.message.contains("{ip}") {
        true => error.hint(
            "The address comes from the header rate_limit.ip_header, \
             which must have rate_limit.trusted_proxies entries or more.",
        ),
        false => error,
    }
}

const RESPONSE_HEADERS: &CStr = c"response.headers";

/// Headers by name and value. `response.headers` has an object with one member for each.
type Headers = Vec<(String, Json)>;

/// What was last put in `response.headers`, as text and parsed.
static LAST_RESPONSE: Backend<(String, Headers)> = Backend::new((String::new(), Vec::new()));

/// The headers that have been set so far.
fn response_headers() -> Result<Headers> {
    let (last, headers) = LAST_RESPONSE.with(std::mem::take);
    match session::setting(RESPONSE_HEADERS) {
        None => Ok(Vec::new()),
        Some(text) if text == last => Ok(headers),
        Some(text) => serde_json::from_str::<Vec<Map<String, Json>>>(&text)
            .map(|objects| objects.into_iter().flatten().collect())
            .map_err(|why| bad_setting(RESPONSE_HEADERS, why)),
    }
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
    match now.and_then(|(_, value)| number(value)).is_some_and(|now| now <= before) {
        true => headers.retain(|(name, _)| !is_single(name)),
        false => new.retain(|(name, _)| !is_single(name)),
    }
    for (name, list) in new.iter().filter(|(name, _)| !is_single(name)) {
        headers.retain_mut(|(other, earlier)| other != name || remove_items(earlier, list));
    }
    headers.extend(new.into_iter().map(|(name, value)| (name.to_owned(), value.into())));
    let objects: Vec<_> =
        headers.iter().map(|(name, value)| BTreeMap::from([(name, value)])).collect();
    let text = serde_json::to_string(&objects).expect("JSON values with text keys serialize");
    session::set_local(RESPONSE_HEADERS, &text);
    LAST_RESPONSE.with(|last| *last = (text, headers));
}

/// Takes the rules that `list` names out of an earlier list. Returns whether any of that is left.
fn remove_items(earlier: &mut Json, list: &str) -> bool {
    let Json::String(earlier) = earlier else { return true };
    let is_repeated = |name: &str| http::list_items(list).any(|(other, _)| other == name);
    if http::list_items(earlier).any(|(name, _)| is_repeated(name)) {
        let others = http::list_items(earlier).filter(|(name, _)| !is_repeated(name));
        *earlier = others.map(|(_, item)| item).collect::<Vec<_>>().join(", ");
    }
    !earlier.is_empty()
}
