//! `/metrics`: the views `stats` and `memory` in Prometheus's text format, read afresh for each scrape.

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus::{IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use serde::Deserialize;
use tokio_postgres::types::Json;

use crate::database::Database;
use crate::failure::Failure;

#[derive(Deserialize)]
struct RuleStats {
    rule_set: String,
    rule: String,
    allowed: u64,
    denied: u64,
    shadow_denied: u64,
}

struct Reading {
    rules: Vec<RuleStats>,
    counters: i64,
    used_bytes: i64,
    reserved_bytes: i64,
}

pub fn routes(database: Database) -> Router {
    Router::new().route("/metrics", get(metrics)).with_state(database)
}

/// A database that cannot be read fails the scrape, which Prometheus records as `up 0` along with the status.
async fn metrics(State(database): State<Database>) -> Result<impl IntoResponse, Failure> {
    let row = database.row(include_str!("queries/metrics.sql"), &[]).await?;
    let reading = Reading {
        rules: row.try_get::<_, Json<_>>(0)?.0,
        counters: row.try_get(1)?,
        used_bytes: row.try_get(2)?,
        reserved_bytes: row.try_get(3)?,
    };
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], encode(&reading).map_err(Failure::internal)?))
}

fn encode(reading: &Reading) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("rate_limit".to_owned()), None)?;
    let counter = |name: &str, help: &str, total: fn(&RuleStats) -> u64| {
        let counter = IntCounterVec::new(Opts::new(name, help), &["rule_set", "rule"])?;
        for stats in &reading.rules {
            counter.with_label_values(&[&stats.rule_set, &stats.rule]).inc_by(total(stats));
        }
        registry.register(Box::new(counter))
    };
    let gauge = |name: &str, help: &str, value: i64| {
        let gauge = IntGauge::new(name, help)?;
        gauge.set(value);
        registry.register(Box::new(gauge))
    };
    counter("allowed_total", "Calls that the rule allowed.", |stats| stats.allowed)?;
    counter("denied_total", "Calls that the rule denied.", |stats| stats.denied)?;
    counter("shadow_denied_total", "Calls that the shadow rule would have denied.", |stats| {
        stats.shadow_denied
    })?;
    gauge("memory_counters", "Counters in the server's shared memory.", reading.counters)?;
    gauge("memory_used_bytes", "Shared memory in use.", reading.used_bytes)?;
    gauge("memory_reserved_bytes", "Shared memory taken from the system.", reading.reserved_bytes)?;
    TextEncoder::new().encode_to_string(&registry.gather())
}
