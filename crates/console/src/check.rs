//! `/check/<rule_set>`: one decision for each request, as 200 or 429.

use std::collections::HashMap;
use std::net::SocketAddr;

use axum::extract::{ConnectInfo, Path, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::any;
use axum::{Json, Router};
use serde_json::Value;
use tokio_postgres::types;

use crate::context::{Context, Proxies};
use crate::database::Database;
use crate::failure::Failure;

/// A proxy acts on a 200 at once, so a shaper must not book a later slot, as it would for `rl_consume`.
/// A proxy also shows a 429's body to its client, so that leaves out `rules`, which holds keys.
const DECIDE: &str = "
    SELECT (decision -> 'allowed')::boolean, rl_headers(decision), decision - 'rules'
    FROM rl_wait($1, $2, timeout => '0') AS decision";

pub fn routes(database: Database, proxies: Proxies) -> Router {
    Router::new().route("/check/{rule_set}", any(check)).with_state((database, proxies))
}

async fn check(
    State((database, proxies)): State<(Database, Proxies)>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(rule_set): Path<String>,
    request: Parts,
) -> Result<impl IntoResponse, Failure> {
    let context = types::Json(Context::new(&request, peer.ip(), &proxies));
    let row = database.row(DECIDE, &[&rule_set, &context]).await?;
    let status = if row.try_get(0)? { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS };
    let types::Json::<HashMap<String, String>>(headers) = row.try_get(1)?;
    let headers = HeaderMap::try_from(&headers).map_err(Failure::internal)?;
    Ok((status, headers, Json::<Value>(row.try_get(2)?)))
}
