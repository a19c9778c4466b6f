//! The dashboard, forward-auth endpoint and metrics of the `rate_limit` extension.
//!
//! The console is a client like any other: it keeps no counters, so any number of them can share a database.

mod access;
mod check;
mod connection;
mod context;
mod dashboard;
mod database;
mod failure;
mod metrics;
mod options;
mod page;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context as _;
use axum::{Router, middleware};
use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::access::Access;
use crate::connection::Connection;
use crate::database::Database;
use crate::options::Options;

const PATIENCE: Duration = Duration::from_secs(5);
/// Finding the busiest keys reads every counter, which takes seconds once there are a million.
const SCAN_PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let app = router(&options)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {}", options.listen))?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
        .with_graceful_shutdown(async move {
            tokio::select! {
                _ = tokio::signal::ctrl_c() => {}
                _ = terminate.recv() => {}
            }
        })
        .await?;
    Ok(())
}

fn router(options: &Options) -> anyhow::Result<Router> {
    let access = Access::new(options.listen.ip(), options.token.as_deref())?;
    let connection = Connection::new(options.url.as_deref(), |name| std::env::var(name).ok())?;
    // Three pools, so that none of these can starve another, and only one scan runs at a time.
    let deciding = Database::new(&connection, options.pool_size.get(), PATIENCE)?;
    let observing = Database::new(&connection, 3, PATIENCE)?;
    let scanning = Database::new(&connection, 1, SCAN_PATIENCE)?;
    Ok(check::routes(deciding, options.proxies.clone())
        .merge(dashboard::routes(observing.clone(), scanning))
        .merge(metrics::routes(observing))
        .layer(middleware::from_fn_with_state(access, access::guard))
        .merge(page::routes())
        .layer(middleware::map_response(access::confine)))
}
