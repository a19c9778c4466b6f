//! Why a request failed. A failure is never a 200, and never a 429.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use deadpool::managed::PoolError;
use serde::Serialize;
use tokio_postgres::error::{DbError, Severity, SqlState};

const UNREACHABLE: &str = "the database is unreachable";

#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    /// The SQLSTATE, if the database refused a statement.
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into(), code: None }
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn unreachable(cause: impl Into<anyhow::Error>) -> Self {
        let error = format!("{UNREACHABLE}: {}", cause.into().root_cause());
        Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
    }

    pub fn busy() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "every database connection is busy")
    }

    /// An error of the database's, with its SQLSTATE.
    pub fn refused(code: &str, error: String) -> Self {
        let status = match code {
            "42704" => StatusCode::NOT_FOUND,
            "42501" => StatusCode::FORBIDDEN,
            // Bad data, and data past a limit.
            _ if code.starts_with("22") || code.starts_with("54") => StatusCode::BAD_REQUEST,
            // A lost connection, no memory or connections left, a timeout, or a shutdown.
            _ if ["08", "53", "57"].iter().any(|class| code.starts_with(class)) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error, code: Some(code.to_owned()) }
    }

    /// For an answer that a proxy may show to anyone. Why a connection failed can name hosts and roles.
    pub fn without_connection_details(self) -> Self {
        if self.error.starts_with(UNREACHABLE) { Self::new(self.status, UNREACHABLE) } else { self }
    }

    /// Whether the database answered, with an error.
    pub fn is_refusal(&self) -> bool {
        self.code.is_some()
    }

    pub fn is(&self, state: &SqlState) -> bool {
        self.code.as_deref() == Some(state.code())
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            // What ends the session is no fault of the call, whatever its code: a pooler may say `FATAL XX000`.
            Some(refusal) if !ends_session(refusal) => {
                Self::refused(refusal.code().code(), refusal.message().to_owned())
            }
            _ => Self::unreachable(error),
        }
    }
}

/// A pooler may send only the severity that can be translated.
fn ends_session(error: &DbError) -> bool {
    matches!(error.parsed_severity(), Some(Severity::Fatal | Severity::Panic))
        || error.severity() == "FATAL"
}

impl From<PoolError<Self>> for Failure {
    fn from(error: PoolError<Self>) -> Self {
        match error {
            PoolError::Backend(failure) => failure,
            _ => Self::busy(),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
