//! The context of an HTTP request, in the shape of `rl_request()`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::HeaderName;
use axum::http::request::Parts;
use rate_limit_core::http::{client_address, normalize_path};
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
pub struct Context<'a> {
    ip: Option<String>,
    path: String,
    method: String,
    headers: BTreeMap<&'a str, Cow<'a, str>>,
}

impl<'a> Context<'a> {
    /// `appended` is what follows the rule set in the request's path. Envoy puts its client's path there and uses
    /// its client's method, so any forwarded method and path were written by that client.
    pub fn new(request: &'a Parts, appended: &str, peer: IpAddr, proxies: &'a Proxies) -> Self {
        let mut headers = BTreeMap::<_, Cow<str>>::new();
        for (name, value) in &request.headers {
            let value = String::from_utf8_lossy(value.as_bytes());
            headers
                .entry(name.as_str())
                .and_modify(|list| list.to_mut().extend([", ", &value]))
                .or_insert(value);
        }
        let header = |name: &'a str| headers.get(name).map(|value| &**value);
        let ip = match proxies.trusted_proxies {
            0 => Some(peer.to_canonical().to_string()),
            trusted => header(proxies.ip_header.as_str())
                .and_then(|list| client_address(list, trusted))
                .map(str::to_owned),
        };
        let is_forwarded = proxies.trusted_proxies > 0 && appended.is_empty();
        let forwarded = |name| if is_forwarded { header(name) } else { None };
        let method = forwarded("x-forwarded-method").unwrap_or(request.method.as_str());
        let own_path = if appended.is_empty() { request.uri.path() } else { appended };
        let uri = forwarded("x-forwarded-uri").unwrap_or(own_path);
        let path = uri.split_once('?').map_or(uri, |(path, _)| path);
        Self { ip, method: method.to_owned(), path: normalize_path(path), headers }
    }
}
