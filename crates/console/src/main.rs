//! The dashboard, forward-auth endpoint and metrics of the `rate_limit` extension.
//!
//! The console is a client like any other: it keeps no counters, so any number of them can share a database.

mod access;
mod actions;
mod check;
mod connection;
mod dashboard;
mod database;
mod failure;
mod metrics;
mod options;
mod page;
mod traffic;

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

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PATIENCE: Duration = Duration::from_secs(5);
/// Finding the busiest keys reads every counter of a rule set, which takes seconds once there are a million.
const SCAN_PATIENCE: Duration = Duration::from_secs(30);
const OBSERVING_CONNECTIONS: usize = 3;
const SCANNING_CONNECTIONS: usize = 2;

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
    let check_access = access.with_token(options.check_token.as_deref())?;
    let connection = Connection::new(options.url.as_deref().unwrap_or_default())
        .context("cannot use the connection URL")?;
    // Separate pools, so that none of these can starve another.
    let deciding = Database::new(&connection, options.pool_size.get(), PATIENCE)?;
    let observing = Database::new(&connection, OBSERVING_CONNECTIONS, PATIENCE)?;
    let scanning = Database::new(&connection, SCANNING_CONNECTIONS, SCAN_PATIENCE)?;
    let sampling = Database::new(&connection, 1, PATIENCE)?;
    let guard = |access| middleware::from_fn_with_state(access, access::guard);
    Ok(dashboard::routes(observing.clone(), scanning)
        .merge(actions::routes(observing.clone(), options.allow_actions))
        .merge(traffic::routes(sampling))
        .merge(metrics::routes(observing))
        .route_layer(guard(access))
        .merge(check::routes(deciding, options.proxies.clone()).route_layer(guard(check_access)))
        .merge(page::routes())
        .layer(middleware::map_response(access::confine)))
}
