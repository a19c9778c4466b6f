//! What the page asks for. Each answer is the JSON that one query builds; `page/api.js` has the shapes.

use axum::extract::{Query, State};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Map, Value};
use tokio_postgres::types;

use crate::database::Database;
use crate::failure::Failure;

/// A query's one parameter. Contexts and amounts are strings in it, so that JavaScript rounds none of their numbers.
pub type Arguments = Map<String, Value>;

/// A query that starts with the rules of `rule_set`.
macro_rules! with_rules {
    ($file:literal) => {
        concat!(include_str!("queries/expanded.sql"), include_str!(concat!("queries/", $file)))
    };
}

pub fn routes(database: Database, scanning: Database) -> Router {
    Router::new()
        .route("/api/overview", from_query(with_rules!("overview.sql")))
        .route("/api/keys", from_query(with_rules!("keys.sql")).with_state(scanning.clone()))
        .route("/api/whole_key", from_body(with_rules!("whole_key.sql")).with_state(scanning))
        .route("/api/events", from_body(with_rules!("events.sql")))
        .route("/api/overrides", from_query(with_rules!("overrides.sql")))
        .route("/api/customer", from_body(with_rules!("customer.sql")))
        .route("/api/peek", from_body(include_str!("queries/peek.sql")))
        .route("/api/explain", from_body(include_str!("queries/explain.sql")))
        .route("/api/consume", from_body(include_str!("queries/consume.sql")))
        .with_state(database)
}

fn from_query(sql: &'static str) -> MethodRouter<Database> {
    get(async move |State(database), Query(arguments)| answer(&database, sql, &arguments).await)
}

/// For arguments that must stay out of access logs, and for changes: no other site's page can send JSON here.
pub fn from_body(sql: &'static str) -> MethodRouter<Database> {
    post(async move |State(database), Json(arguments)| answer(&database, sql, &arguments).await)
}

pub async fn answer(
    database: &Database,
    sql: &str,
    arguments: &Arguments,
) -> Result<Json<Value>, Failure> {
    Ok(Json(database.row(sql, &[&types::Json(arguments)]).await?.try_get(0)?))
}
