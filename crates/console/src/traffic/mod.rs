//! Samples the database's totals whether or not a page is open, and gives the chart what was seen.

mod history;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_postgres::error::SqlState;
use tokio_postgres::types;

use self::history::{History, Sample, Series};
use crate::database::Database;
use crate::failure::Failure;

const INTERVAL: Duration = Duration::from_secs(1);
/// With very many rules a sample takes a while. Resting so many times as long bounds the load.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(5);
/// A role that only decides may not observe, and each refusal goes into the server's log.
const REST_WITHOUT_RIGHT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Question {
    /// The seconds in a bar, which chooses the range.
    step: i64,
    series: Series,
    /// Those whose totals are wanted too: in the whole range, or in the bar that starts at `bar`.
    rules: Vec<Series>,
    bar: Option<i64>,
}

/// `database` has one connection, since only the samples of one session can be compared.
pub fn routes(database: Database) -> Router {
    let history = Arc::new(Mutex::new(History::new()));
    tokio::spawn(keep_sampling(database, history.clone()));
    Router::new().route("/api/traffic", post(traffic)).with_state(history)
}

async fn keep_sampling(database: Database, history: Arc<Mutex<History>>) {
    loop {
        let start = Instant::now();
        let rest = match sample(&database).await {
            Ok(sample) => {
                history.lock().await.record(sample, now());
                (start.elapsed() * REST_FACTOR).clamp(INTERVAL, LONGEST_REST)
            }
            Err(failure) if failure.is(&SqlState::INSUFFICIENT_PRIVILEGE) => REST_WITHOUT_RIGHT,
            Err(_) => LONGEST_REST,
        };
        tokio::time::sleep(rest).await;
    }
}

async fn sample(database: &Database) -> Result<Sample, Failure> {
    let row = database.row(include_str!("../queries/sample.sql"), &[]).await?;
    Ok(row.try_get::<_, types::Json<Sample>>(0)?.0)
}

async fn traffic(
    State(history): State<Arc<Mutex<History>>>,
    Json(Question { step, series, rules, bar }): Json<Question>,
) -> Result<Json<Value>, Failure> {
    let (history, now) = (history.lock().await, now());
    let Some(track) = history.track(step) else {
        return Err(Failure::new(StatusCode::BAD_REQUEST, "no range has bars of that length"));
    };
    let rules: Vec<_> = rules.iter().map(|rule| track.total(rule, bar, now)).collect();
    Ok(Json(json!({"bars": track.points(&series, now), "rules": rules})))
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
