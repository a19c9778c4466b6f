//! `/check/<rule_set>[/<path>]`: one decision for each request, as 200 or 429.

mod answer;
mod batch;
mod context;

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::response::Response;
use axum::routing::any;
use percent_encoding::percent_decode_str;
use serde::Serialize;

use self::batch::Batcher;
use self::context::Context;
pub use self::context::Proxies;
use crate::database::Database;
use crate::failure::Failure;

const PREFIX: &str = "/check/";

#[derive(Serialize)]
struct Call<'a> {
    rule_set: Cow<'a, str>,
    context: Context<'a>,
    headers: bool,
    /// A proxy acts on a 200 at once, so a shaper must not book a later slot.
    book: bool,
}

struct Checker {
    batcher: Batcher,
    proxies: Proxies,
}

pub fn routes(database: Database, proxies: Proxies) -> Router {
    let state = Arc::new(Checker { batcher: Batcher::start(database), proxies });
    Router::new().route(&format!("{PREFIX}{{*target}}"), any(check)).with_state(state)
}

async fn check(
    State(checker): State<Arc<Checker>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Result<Response, Failure> {
    let call = call(request, peer, &checker.proxies)?;
    checker.batcher.decide(call).await.map_err(Failure::without_connection_details)
}

/// The request goes before the decision is awaited. Its connection can then use its buffer again, and the response
/// can say whether the connection has to close.
fn call(request: Request, peer: SocketAddr, proxies: &Proxies) -> Result<String, Failure> {
    let (request, _) = request.into_parts();
    let target = request.uri.path().strip_prefix(PREFIX).unwrap_or_default();
    let (rule_set, appended) = target.split_at(target.find('/').unwrap_or(target.len()));
    let call = Call {
        rule_set: percent_decode_str(rule_set).decode_utf8_lossy(),
        context: Context::new(&request, appended, peer.ip(), proxies),
        headers: true,
        book: false,
    };
    serde_json::to_string(&call).map_err(Failure::internal)
}
