//! A pool of connections that are made on demand, so the console starts and lives on without its database.

use std::time::Duration;

use axum::http::StatusCode;
use deadpool::managed::{self, Metrics, Object, Pool, RecycleError, RecycleResult};
use deadpool_postgres::{ClientWrapper, Runtime};
use tokio::time::timeout;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use crate::connection::Connection;
use crate::failure::Failure;

/// A server that has not even reported a statement's timeout this long after it is gone.
const GRACE: Duration = Duration::from_secs(2);

/// Makes the `rl_*` functions visible wherever they were installed. No row: no extension.
/// The planner overrates the page's recursive queries, and would take longer to compile them than to run them.
const SET_UP: &str = "
    SELECT set_config('search_path', extnamespace::regnamespace::text, false),
           set_config('statement_timeout', $1, false),
           set_config('jit', 'off', false)
    FROM pg_catalog.pg_extension WHERE extname = 'rate_limit'";

#[derive(Clone)]
pub struct Database {
    pool: Pool<Sessions>,
}

impl Database {
    /// `patience` bounds the wait for a free connection, and then the statement.
    pub fn new(connection: &Connection, size: usize, patience: Duration) -> anyhow::Result<Self> {
        let pool = Pool::builder(Sessions { connection: connection.clone(), patience })
            .max_size(size)
            .runtime(Runtime::Tokio1)
            .wait_timeout(Some(patience))
            .build()?;
        Ok(Self { pool })
    }

    pub fn max_size(&self) -> usize {
        self.pool.status().max_size
    }

    pub fn patience(&self) -> Duration {
        self.pool.manager().patience
    }

    /// Runs a statement that returns one row, in a transaction of its own.
    pub async fn row(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Row, Failure> {
        let mut busy = Busy(None);
        let client = busy.0.insert(self.pool.get().await?);
        let query =
            async { client.query_one(&client.prepare_cached(sql).await?, parameters).await };
        let row = timeout(self.patience() + GRACE, query).await.map_err(Failure::unreachable)?;
        drop(busy.0.take());
        Ok(row?)
    }
}

/// Opens the pool's connections, and sets each up.
struct Sessions {
    connection: Connection,
    patience: Duration,
}

impl managed::Manager for Sessions {
    type Type = ClientWrapper;
    type Error = Failure;

    async fn create(&self) -> Result<ClientWrapper, Failure> {
        let client = self.connection.open().await.map_err(Failure::unreachable)?;
        let milliseconds = self.patience.as_millis().to_string();
        let extension = timeout(self.patience, client.query_opt(SET_UP, &[&milliseconds])).await;
        if extension.map_err(Failure::unreachable)?.map_err(Failure::unreachable)?.is_none() {
            let error = "the rate_limit extension is not installed in this database";
            return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, error));
        }
        Ok(client)
    }

    async fn recycle(&self, client: &mut ClientWrapper, _: &Metrics) -> RecycleResult<Failure> {
        if client.is_closed() { Err(RecycleError::message("closed")) } else { Ok(()) }
    }
}

/// A connection that owes an answer. If the wait is given up, it is closed, so that nobody queues behind it.
struct Busy(Option<Object<Sessions>>);

impl Drop for Busy {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
