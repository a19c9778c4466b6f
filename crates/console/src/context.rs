//! The context of an HTTP request, in the shape of `rl_request()`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::HeaderName;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Serialize;

#[derive(Clone, clap::Args)]
pub struct Proxies {
    /// How many proxies stand in front. Above 0, /check believes the address that many entries from the right of
    /// --ip-header, and X-Forwarded-Method and X-Forwarded-Uri
    #[arg(long, value_name = "N", default_value_t = 0)]
    trusted_proxies: usize,

    /// Header in which the proxies list addresses
    #[arg(
        long,
        value_name = "NAME",
        default_value = "x-forwarded-for",
        requires = "trusted_proxies"
    )]
    ip_header: HeaderName,
}

#[derive(Debug, Serialize)]
pub struct Context {
    ip: String,
    method: String,
    path: String,
    headers: BTreeMap<String, String>,
}

impl Context {
    pub fn new(request: &Parts, peer: IpAddr, proxies: &Proxies) -> Self {
        let mut headers = BTreeMap::new();
        for name in request.headers.keys() {
            let values = request.headers.get_all(name).iter();
            let values: Vec<_> =
                values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
            headers.insert(name.to_string(), values.join(", "));
        }
        let forwarded = |name: &str| {
            headers.get(name).filter(|_| proxies.trusted_proxies > 0).map(String::as_str)
        };
        // Entries further left are whatever the client wrote. A list too short did not pass every proxy.
        let ip = forwarded(proxies.ip_header.as_str())
            .and_then(|list| list.rsplit(',').nth(proxies.trusted_proxies - 1))
            .map_or_else(|| peer.to_canonical().to_string(), |entry| entry.trim().to_owned());
        let method = forwarded("x-forwarded-method").unwrap_or(request.method.as_str());
        let uri = forwarded("x-forwarded-uri").unwrap_or(request.uri.path());
        let path = uri.split_once('?').map_or(uri, |(path, _)| path);
        Self { ip, method: method.to_owned(), path: normalized(path), headers }
    }
}

/// The path as an application would route it, so that no other spelling gets past a rule.
fn normalized(path: &str) -> String {
    // jsonb cannot hold a NUL.
    let decoded = percent_decode_str(path).decode_utf8_lossy().replace('\0', "\u{fffd}");
    let mut segments = Vec::new();
    for segment in decoded.split('/') {
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            name => segments.push(name),
        }
    }
    segments.extend(decoded.ends_with('/').then_some(""));
    format!("/{}", segments.join("/"))
}

#[cfg(test)]
mod tests {
    use axum::http::Request;

    use super::*;

    fn context(trusted_proxies: usize, headers: &[(&str, &str)]) -> Context {
        let request = headers
            .iter()
            .fold(Request::get("/check/api?a=1"), |r, (name, value)| r.header(*name, *value));
        let proxies =
            Proxies { trusted_proxies, ip_header: HeaderName::from_static("x-forwarded-for") };
        Context::new(
            &request.body(()).unwrap().into_parts().0,
            "::ffff:127.0.0.1".parse().unwrap(),
            &proxies,
        )
    }

    #[test]
    fn the_address_is_counted_from_the_right_across_repeated_headers() {
        let headers =
            [("x-forwarded-for", "junk, 198.51.100.1"), ("x-forwarded-for", "203.0.113.9")];
        for (proxies, ip) in
            [(0, "127.0.0.1"), (1, "203.0.113.9"), (2, "198.51.100.1"), (4, "127.0.0.1")]
        {
            assert_eq!(context(proxies, &headers).ip, ip, "{proxies} proxies");
        }
    }

    #[test]
    fn every_spelling_of_a_path_is_one_path() {
        for path in ["/login", "/%6cogin", "//login", "/./login", "/a/../login", "/%2e%2e/login"] {
            assert_eq!(context(1, &[("x-forwarded-uri", path)]).path, "/login", "{path}");
        }
        assert_eq!(["/", "/a/", "/%00%ff"].map(normalized), ["/", "/a/", "/\u{fffd}\u{fffd}"]);
    }

    #[test]
    fn the_forwarded_method_and_path_count_only_behind_a_proxy() {
        let headers = [("x-forwarded-method", "POST"), ("x-forwarded-uri", "/login?next=/")];
        for (proxies, method, path) in [(0, "GET", "/check/api"), (1, "POST", "/login")] {
            let context = context(proxies, &headers);
            assert_eq!((context.method.as_str(), context.path.as_str()), (method, path));
        }
    }
}
