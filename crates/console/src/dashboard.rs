//! What the page asks for. Each answer is the JSON that one query builds; `page/api.js` has the shapes.

use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::Value;
use tokio_postgres::types::ToSql;

use crate::database::Database;
use crate::failure::Failure;

const OVERVIEW: &str = include_str!("queries/overview.sql");
const KEYS: &str = include_str!("queries/keys.sql");
const EVENTS: &str = include_str!("queries/events.sql");
const CONSUME: &str = include_str!("queries/consume.sql");

type Answer = Result<Json<Value>, Failure>;

/// A rule set with all that it includes, or one rule of those.
#[derive(Deserialize)]
struct Scope {
    rule_set: String,
    rule: Option<String>,
}

/// The context and cost stay as they were typed, so that JavaScript rounds none of their numbers.
#[derive(Deserialize)]
struct Call {
    rule_set: String,
    context: String,
    cost: String,
}

pub fn routes(database: Database, scanning: Database) -> Router {
    Router::new()
        .route("/api/overview", get(overview))
        .route("/api/keys", get(keys).with_state(scanning))
        .route("/api/events", get(events))
        .route("/api/consume", post(consume))
        .with_state(database)
}

async fn overview(State(database): State<Database>) -> Answer {
    answer(&database, OVERVIEW, &[]).await
}

async fn keys(State(database): State<Database>, Query(scope): Query<Scope>) -> Answer {
    answer(&database, KEYS, &[&scope.rule_set, &scope.rule]).await
}

async fn events(State(database): State<Database>, Query(scope): Query<Scope>) -> Answer {
    answer(&database, EVENTS, &[&scope.rule_set, &scope.rule]).await
}

async fn consume(State(database): State<Database>, Json(call): Json<Call>) -> Answer {
    answer(&database, CONSUME, &[&call.rule_set, &call.context, &call.cost]).await
}

async fn answer(database: &Database, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Answer {
    Ok(Json(database.row(sql, parameters).await?.try_get(0)?))
}
