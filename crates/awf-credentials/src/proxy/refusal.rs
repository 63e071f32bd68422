//! The API proxy's own error responses, in the shape that providers' clients understand.

use http::{HeaderMap, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Reply, json_response};
use crate::provider::Provider;

/// A request that is answered here, and not forwarded.
#[derive(Debug)]
pub(crate) struct Refusal(Box<Parts>);

#[derive(Debug)]
struct Parts {
    status: StatusCode,
    error: Value,
    headers: HeaderMap,
}

impl Refusal {
    pub(crate) fn new(status: u16, kind: &str, message: impl Into<String>) -> Self {
        Self::bare(status, json!({"type": kind, "message": message.into()}))
    }

    fn bare(status: u16, error: Value) -> Self {
        Self(Box::new(Parts {
            status: StatusCode::from_u16(status).expect("a status has three digits"),
            error,
            headers: HeaderMap::new(),
        }))
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, "invalid_request_error", message)
    }

    pub(super) fn not_configured(provider: Provider) -> Self {
        let (name, keys) = (provider.name(), provider.facts().keys.join(" or "));
        let message = format!("{name} is not configured: set {keys} where awf is started");
        match provider {
            Provider::OpenAi => Self::bare(404, message.into()),
            Provider::Gemini | Provider::Vertex => Self::bare(503, message.into()),
            Provider::Anthropic | Provider::Copilot => {
                Self::new(403, "provider_not_configured", message)
                    .with(json!({"provider": name, "port": provider.port(), "retryable": false}))
            }
        }
    }

    /// Adds the fields of `extras` to the error.
    pub(crate) fn with(mut self, extras: Value) -> Self {
        if let (Value::Object(error), Value::Object(extras)) = (&mut self.0.error, extras) {
            error.extend(extras);
        }
        self
    }

    pub(crate) fn with_header(mut self, name: &'static str, value: u64) -> Self {
        self.0.headers.insert(name, value.into());
        self
    }

    pub(crate) fn message(&self) -> &str {
        self.0.error["message"].as_str().unwrap_or_default()
    }

    pub(super) fn into_response(self, provider: Provider) -> Response<Reply> {
        let Parts { status, mut error, headers } = *self.0;
        if provider.is_google() && error.is_object() {
            error["code"] = status.as_u16().into();
            error["status"] = google_status(status).into();
        }
        let mut body = json!({"error": error});
        if provider == Provider::Anthropic {
            body["type"] = "error".into();
        }
        let mut response = json_response(status, &body);
        response.headers_mut().extend(headers);
        response
    }

    /// The same as the answer to a WebSocket's `message`. A client that runs several responses
    /// on one socket finds its answer by the `stream_id`.
    pub(super) fn into_event(self, message: &[u8]) -> String {
        #[derive(Deserialize)]
        struct Lane {
            stream_id: String,
        }

        let mut event =
            json!({"type": "error", "status": self.0.status.as_u16(), "error": self.0.error});
        if let Ok(Lane { stream_id }) = serde_json::from_slice(message) {
            event["stream_id"] = stream_id.into();
        }
        event.to_string()
    }
}

fn google_status(status: StatusCode) -> &'static str {
    match status.as_u16() {
        403 => "PERMISSION_DENIED",
        408 | 504 => "DEADLINE_EXCEEDED",
        429 => "RESOURCE_EXHAUSTED",
        500.. => "UNAVAILABLE",
        _ => "INVALID_ARGUMENT",
    }
}
