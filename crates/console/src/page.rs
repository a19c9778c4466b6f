//! The page's files, embedded. They hold no data, so they are served without the token, which the page asks for.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! embed {
    ($name:literal, $content_type:expr) => {
        (concat!("/", $name), $content_type, include_str!(concat!("../page/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    embed!("style.css", "text/css; charset=utf-8"),
    embed!("icon.svg", "image/svg+xml"),
    embed!("actions.js", SCRIPT),
    embed!("api.js", SCRIPT),
    embed!("app.js", SCRIPT),
    embed!("bars.js", SCRIPT),
    embed!("chart.js", SCRIPT),
    embed!("context.js", SCRIPT),
    embed!("credits.js", SCRIPT),
    embed!("customer.js", SCRIPT),
    embed!("dom.js", SCRIPT),
    embed!("fields.js", SCRIPT),
    embed!("format.js", SCRIPT),
    embed!("forms.js", SCRIPT),
    embed!("header.js", SCRIPT),
    embed!("history.js", SCRIPT),
    embed!("keys.js", SCRIPT),
    embed!("log.js", SCRIPT),
    embed!("lookup.js", SCRIPT),
    embed!("notices.js", SCRIPT),
    embed!("overrides.js", SCRIPT),
    embed!("poll.js", SCRIPT),
    embed!("route.js", SCRIPT),
    embed!("rules.js", SCRIPT),
    embed!("tester.js", SCRIPT),
    embed!("verdict.js", SCRIPT),
];

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, content_type, body)| {
        router.route(path, get(([(CONTENT_TYPE, content_type)], body)))
    })
}
