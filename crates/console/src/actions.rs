//! What the page can change. Each action is one of the extension's functions, which checks the role's rights itself.

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::Value;
use tokio_postgres::error::SqlState;

use crate::dashboard::{Arguments, answer, from_body};
use crate::database::Database;
use crate::failure::Failure;

/// Ends the query that `action.sql` starts.
macro_rules! select {
    ($rest:literal) => {
        concat!(include_str!("queries/action.sql"), "SELECT ", $rest)
    };
}

/// Each answer has what happened: the `result`, `until` when it lasts, and what it has `replaced`. A credit
/// that is tried again, perhaps with other terms, adds nothing to an `earlier` one with its id.
const ACTIONS: &[(&str, &str)] = &[
    (
        "reset",
        select!(
            "jsonb_build_object('result', sum(rl_reset_key(rule_set, it ->> 'key', it ->> 'rule')))
             FROM given, jsonb_array_elements(counters) AS it"
        ),
    ),
    (
        "block",
        select!(
            "jsonb_build_object('until', (
               SELECT blocked_until FROM rl_usage(rule_set, context) AS usage WHERE usage.rule = given.rule))
             FROM given, rl_block(rule_set, context, duration, rule)"
        ),
    ),
    ("unblock", select!("jsonb_build_object('result', rl_unblock_key(rule_set, key, rule)) FROM given")),
    (
        "override",
        select!(
            "jsonb_build_object('result', rl_override(rule_set, match, factor, to_limit, rule, until, note),
                                'until', until, 'replaced', replaced) FROM given, earlier"
        ),
    ),
    (
        "exempt",
        select!(
            "jsonb_build_object('result', rl_exempt(rule_set, match, rule, until, note),
                                'until', until, 'replaced', replaced) FROM given, earlier"
        ),
    ),
    (
        "ban",
        select!(
            "jsonb_build_object('result', rl_ban(rule_set, match, until, note),
                                'until', until, 'replaced', replaced) FROM given, earlier"
        ),
    ),
    ("lift", select!("jsonb_build_object('result', rl_lift_one(rule_set, match, kind, rule)) FROM given")),
    (
        "credit",
        select!(
            "jsonb_build_object(
               'result', CASE WHEN earlier IS NULL THEN rl_credit(rule_set, context, amount, rule, id, until, note) END,
               'until', until, 'earlier', earlier)
             FROM given LEFT JOIN LATERAL (
               SELECT to_jsonb(credit) FROM rl_credits(rule_set, context) AS credit WHERE credit.id = given.id LIMIT 1
             ) AS retried (earlier) ON true"
        ),
    ),
    ("revoke", select!("jsonb_build_object('result', rl_revoke_credit(rule_set, context, rule, credit_id)) FROM given")),
    (
        "pause",
        select!("jsonb_build_object('result', rl_pause(rule_set, duration, rule), 'until', until) FROM given"),
    ),
    ("resume", select!("jsonb_build_object('result', rl_resume(rule_set, rule)) FROM given")),
];

/// The statements that would give the console's role each right.
const GRANTS: &str = "
    SELECT jsonb_build_object(
      'observe', format('GRANT pg_monitor TO %I;', current_user),
      'use', format('SELECT rl_grant(%L, %L);', $1::jsonb ->> 'rule_set', current_user),
      'manage', format('SELECT rl_grant(%L, %L, manage => true);', $1 ->> 'rule_set', current_user))";

/// Only the extension knows who may manage. Resetting a key that nobody has asks it, and changes nothing.
const PROBE: &str =
    "SELECT to_jsonb(rl_reset_key($1::jsonb ->> 'rule_set', gen_random_uuid()::text))";

pub fn routes(database: Database, allowed: bool) -> Router {
    let refuse = async || {
        let error = "actions are off: start the console with --allow-actions";
        Failure::new(StatusCode::FORBIDDEN, error)
    };
    let rights = get(async move |State(database), Query(arguments)| {
        rights(&database, &arguments, allowed).await
    });
    let mut router = Router::new()
        .route("/api/rights", rights)
        .route("/api/replaced", from_body(select!("replaced FROM earlier")));
    for (name, sql) in ACTIONS {
        let handler = if allowed { from_body(sql) } else { post(refuse) };
        router = router.route(&format!("/api/actions/{name}"), handler);
    }
    router.with_state(database)
}

async fn rights(
    database: &Database,
    arguments: &Arguments,
    allowed: bool,
) -> Result<Json<Value>, Failure> {
    let Json(grants) = answer(database, GRANTS, arguments).await?;
    let manage = allowed
        && arguments.contains_key("rule_set")
        && match answer(database, PROBE, arguments).await {
            Ok(_) => true,
            // The right is checked before anything else.
            Err(failure) if failure.is_refusal() => !failure.is(&SqlState::INSUFFICIENT_PRIVILEGE),
            Err(failure) => return Err(failure),
        };
    Ok(Json(serde_json::json!({"actions": allowed, "manage": manage, "grants": grants})))
}
