//! Rate-limit response headers, and the client's address behind proxies.

use std::fmt::Write;

use crate::amount::Amount;
use crate::time::{Instant, SECOND};

pub const REMAINING: &str = "X-RateLimit-Remaining";

/// The largest integer that a structured field can carry.
const MAX_INTEGER: i128 = 999_999_999_999_999;

/// What the headers say about one limit.
#[derive(Debug, Clone)]
pub struct Allowance {
    pub name: String,
    pub limit: Amount,
    pub remaining: Amount,
    /// In microseconds.
    pub window: Option<i128>,
    pub reset_at: Option<Instant>,
}

/// What the headers need of a decision.
#[derive(Debug, Clone)]
pub struct Summary {
    pub now: Instant,
    /// The enforced rules that have a limit.
    pub rules: Vec<Allowance>,
    /// The one that speaks for the decision.
    pub leading: Option<Allowance>,
    /// In microseconds, if the call was denied and can pass later.
    pub retry_after: Option<i128>,
}

impl Summary {
    /// Names and values, all printable ASCII. `RateLimit` and `RateLimit-Policy` follow draft 11
    /// of the IETF's "RateLimit header fields for HTTP".
    pub fn headers(&self) -> Vec<(&'static str, String)> {
        let mut headers = Vec::new();
        let rules = if self.rules.is_empty() { self.leading.as_slice() } else { &self.rules };
        if !rules.is_empty() {
            let wait = |rule: &Allowance| rule.reset_at.map(|at| seconds((at - self.now).into()));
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
        if let Some(leading) = &self.leading {
            headers.push(("X-RateLimit-Limit", units(leading.limit).to_string()));
            headers.push((REMAINING, units(leading.remaining).to_string()));
            let reset = leading.reset_at.map(|at| seconds(at.into()).to_string());
            headers.extend(reset.map(|reset| ("X-RateLimit-Reset", reset)));
        }
        headers.extend(self.retry_after.map(|wait| ("Retry-After", seconds(wait).to_string())));
        headers
    }
}

fn units(amount: Amount) -> i128 {
    (amount.0 / Amount::ONE.0).clamp(0, MAX_INTEGER)
}

fn seconds(micros: i128) -> i128 {
    (micros.max(0).unsigned_abs().div_ceil(SECOND as u128) as i128).min(MAX_INTEGER)
}

/// A structured list of the rules' names with their parameters. Bytes that a name cannot have
/// there are percent-encoded.
fn list(
    rules: &[Allowance],
    parameters: impl Fn(&Allowance) -> [(&'static str, Option<i128>); 2],
) -> String {
    let item = |rule: &Allowance| {
        let mut item = String::from('"');
        for byte in rule.name.bytes() {
            let _ = match byte {
                b'"' | b'\\' => write!(item, "\\{}", byte as char),
                b' '..=b'~' => write!(item, "{}", byte as char),
                _ => write!(item, "%{byte:02X}"),
            };
        }
        item.push('"');
        for (name, value) in parameters(rule) {
            item.extend(value.map(|value| format!(";{name}={value}")));
        }
        item
    };
    rules.iter().map(item).collect::<Vec<_>>().join(", ")
}

/// The entry of a forwarding header that the outermost of `trusted_proxies` added. All that is
/// left of it is whatever the client wrote. With fewer entries, the request did not come through
/// those proxies, and there is no address to believe.
pub fn client_address(header: &str, trusted_proxies: usize) -> Option<&str> {
    let entry = header.rsplit(',').nth(trusted_proxies.checked_sub(1)?)?;
    Some(entry.trim()).filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_whole_numbers_and_safe_text() {
        let rule = Allowance {
            name: "a\"\r\né".to_owned(),
            limit: Amount(2_500_000),
            remaining: Amount(900_000),
            window: Some(500_000),
            reset_at: Some(11_500_000),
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
    fn the_address_is_counted_from_the_right() {
        assert_eq!(client_address("junk, 203.0.113.9", 1), Some("203.0.113.9"));
        assert_eq!(client_address("junk,203.0.113.9 , 10.0.0.1", 2), Some("203.0.113.9"));
        assert_eq!(client_address("203.0.113.9", 2), None);
        assert_eq!(client_address("203.0.113.9", 0), None);
    }
}
