//! An element of what `rl_batch` returns, as an HTTP response.

use std::fmt;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::Response;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::failure::Failure;

/// A brief decision or an error. A proxy shows a 429's body to its client, so that has no `rules`, and so no keys.
pub struct Answer(pub Result<Response, Failure>);

impl<'de> Deserialize<'de> for Answer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members)
    }
}

/// Makes a response's headers of the member `headers`, and passes the others on in its body.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Answer;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a decision or an error")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Answer, A::Error> {
        let (mut body, mut headers) = (String::with_capacity(256), Ok(HeaderMap::new()));
        let (mut status, mut code, mut error) = (None, "", String::new());
        while let Some(name) = members.next_key()? {
            match name {
                "headers" => headers = members.next_value::<Headers>()?.0,
                "code" => code = members.next_value()?,
                "error" => error = members.next_value()?,
                _ => {
                    let value = members.next_value::<&RawValue>()?.get();
                    body.extend([if body.is_empty() { "{\"" } else { ",\"" }, name, "\":", value]);
                    match (name, value) {
                        ("allowed", "true") => status = Some(StatusCode::OK),
                        ("allowed", "false") => status = Some(StatusCode::TOO_MANY_REQUESTS),
                        _ => {}
                    }
                }
            }
        }
        Ok(Answer(match status {
            Some(status) => headers.map(|headers| respond(status, headers, body + "}")),
            None => Err(Failure::refused(code, error)),
        }))
    }
}

fn respond(status: StatusCode, mut headers: HeaderMap, body: String) -> Response {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let mut response = Response::new(Body::from(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

/// A bad header fails its own call, and not the batch.
struct Headers(Result<HeaderMap, Failure>);

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Ok(HeaderMap::with_capacity(12))))
    }
}

impl<'de> Visitor<'de> for Headers {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("names and values of headers")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut headers: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = headers.next_entry::<&str, String>()? {
            self.0 = self.0.and_then(|mut map| {
                let name = HeaderName::try_from(name).map_err(Failure::internal)?;
                map.insert(name, HeaderValue::try_from(value).map_err(Failure::internal)?);
                Ok(map)
            });
        }
        Ok(self)
    }
}
