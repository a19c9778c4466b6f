//! Rate-limit response headers, and the client's address behind proxies.

use std::borrow::Cow;
use std::fmt::Write;
use std::net::SocketAddr;

use num_integer::div_ceil;
use percent_encoding::percent_decode_str;

use crate::amount::Amount;
use crate::time::{Instant, SECOND};

pub const REMAINING: &str = "X-RateLimit-Remaining";

/// The largest integer that a structured field can carry.
const MAX_INTEGER: i128 = 999_999_999_999_999;

const MOST_HEADERS: usize = 6;
const USUAL_ITEM_BYTES: usize = 48;

/// What the headers say about one limit.
#[derive(Debug, Clone)]
pub struct Allowance<'a> {
    pub name: Cow<'a, str>,
    pub limit: Amount,
    pub remaining: Amount,
    /// In microseconds.
    pub window: Option<i128>,
    pub reset_at: Option<Instant>,
    /// When more of the limit comes free.
    pub refill_at: Option<Instant>,
}

/// What the headers need of a decision.
#[derive(Debug, Clone)]
pub struct Summary<'a> {
    pub now: Instant,
    /// The enforced rules that have a limit.
    pub rules: Vec<Allowance<'a>>,
    /// The one that speaks for the decision.
    pub leading: Option<Allowance<'a>>,
    /// In microseconds, if the call was denied and can pass later.
    pub retry_after: Option<i128>,
}

impl Summary<'_> {
    /// Names and values, all printable ASCII. `RateLimit` and `RateLimit-Policy` follow draft 11
    /// of the IETF's "RateLimit header fields for HTTP". A limit below 1 is left out, since as a
    /// whole number it would say that nothing is allowed.
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = Vec::with_capacity(MOST_HEADERS);
        let rules = if self.rules.is_empty() { self.leading.as_slice() } else { &self.rules };
        let is_whole = |rule: &&Allowance| rule.limit >= Amount::ONE || rule.limit == Amount::ZERO;
        let rules = &rules.iter().filter(is_whole).collect::<Vec<_>>();
        if !rules.is_empty() {
            let wait = |rule: &Allowance| rule.refill_at.map(|at| seconds((at - self.now).into()));
            let window = |rule: &Allowance| rule.window.map(|window| seconds(window).max(1));
            headers.push((
                "RateLimit",
                list(rules, |r| [("r", Some(units(r.remaining))), ("t", wait(r))]),
            ));
            headers.push((
                "RateLimit-Policy",
                list(rules, |r| [("q", Some(units(r.limit))), ("w", window(r))]),
            ));
        }
        if let Some(leading) = self.leading.as_ref().filter(is_whole) {
            headers.push(("X-RateLimit-Limit", units(leading.limit).to_string()));
            headers.push((REMAINING, units(leading.remaining).to_string()));
            let retry_at = self.retry_after.map_or(0, |wait| i128::from(self.now) + wait);
            let reset = leading.reset_at.map(|at| seconds(retry_at.max(at.into())).to_string());
            headers.extend(reset.map(|reset| ("X-RateLimit-Reset", reset)));
        }
        headers.extend(self.retry_after.map(|wait| ("Retry-After", seconds(wait).to_string())));
        headers
    }
}

fn units(amount: Amount) -> i64 {
    (amount.0 / Amount::ONE.0).clamp(0, MAX_INTEGER) as i64
}

fn seconds(micros: i128) -> i64 {
    div_ceil(micros.max(0), SECOND.into()).min(MAX_INTEGER) as i64
}

/// A structured list of the rules' names with their parameters. Bytes that a name cannot have
/// there are percent-encoded.
fn list(
    rules: &[&Allowance],
    parameters: impl Fn(&Allowance) -> [(&'static str, Option<i64>); 2],
) -> String {
    let mut list = String::with_capacity(USUAL_ITEM_BYTES * rules.len());
    for rule in rules {
        list.push_str(if list.is_empty() { "\"" } else { ", \"" });
        for byte in rule.name.bytes() {
            match byte {
                b'"' | b'\\' => list.extend(['\\', byte.into()]),
                b' '..=b'~' => list.push(byte.into()),
                _ => _ = write!(list, "%{byte:02X}"),
            }
        }
        list.push('"');
        for (name, value) in parameters(rule) {
            if let Some(value) = value {
                list.extend([";", name, "=", itoa::Buffer::new().format(value)]);
            }
        }
    }
    list
}

/// The items of a list that [`Summary::headers`] has made, each with its quoted name.
pub fn list_items(list: &str) -> impl Iterator<Item = (&str, &str)> {
    let starts = [0].into_iter().chain(list.match_indices(", \"").map(|(at, _)| at + 2));
    let mut next = 0;
    starts.filter_map(move |start| {
        if start < next {
            return None;
        }
        let rest = list.get(start..)?;
        let mut escaped = false;
        let close = 1 + rest.strip_prefix('"')?.bytes().position(|byte| {
            let closes = byte == b'"' && !escaped;
            escaped = byte == b'\\' && !escaped;
            closes
        })?;
        let end = rest[close..].find(',').map_or(rest.len(), |comma| close + comma);
        next = start + end;
        Some((&rest[..=close], &rest[..end]))
    })
}

/// A request's path as it is routed: decoded once, with no empty or dot segments.
pub fn normalize_path(raw: &str) -> String {
    let mut path = String::with_capacity(raw.len() + 1);
    for segment in percent_decode_str(raw).decode_utf8_lossy().split('/') {
        match segment {
            "" | "." => {}
            ".." => path.truncate(path.rfind('/').unwrap_or(0)),
            _ => path.extend(["/", segment]),
        }
    }
    match path.as_str() {
        "" => "/".to_owned(),
        _ if path.contains('\0') => path.replace('\0', "\u{FFFD}"),
        _ => path,
    }
}

/// The entry of a forwarding header that the outermost of `trusted_proxies` added. All that is
/// left of it is whatever the client wrote. With fewer entries, the request did not come through
/// those proxies, and there is no address to believe.
pub fn client_address(header: &str, trusted_proxies: usize) -> Option<&str> {
    let entry = header.rsplit(',').nth(trusted_proxies.checked_sub(1)?)?;
    Some(without_port(entry.trim())).filter(|entry| !entry.is_empty())
}

/// Some proxies add the client's port, which differs with each connection.
fn without_port(entry: &str) -> &str {
    let socket = entry.parse::<SocketAddr>().ok().and_then(|_| entry.rsplit_once(':'));
    let host = socket.map_or(entry, |(host, _)| host);
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_whole_numbers_and_safe_text() {
        let rule = Allowance {
            name: "a\"\r\né".into(),
            limit: Amount(2_500_000),
            remaining: Amount(900_000),
            window: Some(500_000),
            reset_at: Some(11_500_000),
            refill_at: Some(11_500_000),
        };
        let (rules, leading) = (vec![rule.clone()], Some(rule));
        let headers = Summary { now: 10 * SECOND, rules, leading, retry_after: Some(1) }.headers();
        let values: Vec<_> = headers.iter().map(|(_, value)| value.as_str()).collect();
        let name = r#""a\"%0D%0A%C3%A9""#;
        assert_eq!(
            values,
            [&format!("{name};r=0;t=2"), &format!("{name};q=2;w=1"), "2", "0", "12", "1"]
        );
    }

    #[test]
    fn a_list_splits_only_between_items() {
        let items: Vec<_> = list_items(r#""a, ";r=1, "b\", \"";r=2;t=3"#).collect();
        assert_eq!(items, [(r#""a, ""#, r#""a, ";r=1"#), (r#""b\", \"""#, r#""b\", \"";r=2;t=3"#)]);
    }

    #[test]
    fn the_address_is_counted_from_the_right() {
        assert_eq!(client_address("junk, 203.0.113.9", 1), Some("203.0.113.9"));
        assert_eq!(client_address("junk,203.0.113.9 , 10.0.0.1", 2), Some("203.0.113.9"));
        assert_eq!(client_address("203.0.113.9", 2), None);
        assert_eq!(client_address("203.0.113.9", 0), None);
    }
}
