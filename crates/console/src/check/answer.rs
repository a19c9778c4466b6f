//! An element of what `rl_batch` returns, as an HTTP response.

use std::collections::BTreeMap;

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::failure::Failure;

/// A brief decision or an error. A proxy shows a 429's body to its client, so that has no `rules`, and so no keys.
/// The members that are only passed on stay as text.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
pub struct Answer<'a> {
    allowed: Option<bool>,
    reason: Option<&'a RawValue>,
    failed_rule: Option<&'a RawValue>,
    limit: Option<&'a RawValue>,
    remaining: Option<&'a RawValue>,
    reset_at: Option<&'a RawValue>,
    retry_after: Option<&'a RawValue>,
    available_at: Option<&'a RawValue>,
    #[serde(skip_serializing)]
    headers: BTreeMap<&'a str, String>,
    #[serde(skip_serializing)]
    code: &'a str,
    #[serde(skip_serializing)]
    error: String,
}

impl Answer<'_> {
    pub fn respond(self) -> Result<Response, Failure> {
        let status = match self.allowed {
            Some(true) => StatusCode::OK,
            Some(false) => StatusCode::TOO_MANY_REQUESTS,
            None => return Err(Failure::refused(self.code, self.error)),
        };
        let body = serde_json::to_vec(&self).map_err(Failure::internal)?;
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in self.headers {
            let name = HeaderName::try_from(name).map_err(Failure::internal)?;
            headers.insert(name, value.try_into().map_err(Failure::internal)?);
        }
        Ok((status, headers, body).into_response())
    }
}
