//! Errors as RFC 9457 problem details.

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use gpulore_query::{Error, ErrorKind};
use serde_json::json;

pub(crate) const CONTENT_TYPE_PROBLEM: &str = "application/problem+json";

pub(crate) struct Problem {
    status: StatusCode,
    error: Error,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Forbidden,
            StatusCode::TOO_MANY_REQUESTS => ErrorKind::Unavailable,
            _ => ErrorKind::Failed,
        };
        Self { status, error: Error::new(kind, detail) }
    }

    pub fn too_busy() -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "too many queries at once; try again in a second")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::BadArgument => StatusCode::BAD_REQUEST,
            ErrorKind::UnknownGpu | ErrorKind::UnknownJob | ErrorKind::UnknownTool => StatusCode::NOT_FOUND,
            ErrorKind::Unavailable | ErrorKind::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self { status, error }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self { status, error } = self;
        let body = json!({
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "kind": error.kind,
            "detail": error.message,
        });
        let mut response = (status, [(CONTENT_TYPE, CONTENT_TYPE_PROBLEM)], body.to_string()).into_response();
        let headers = response.headers_mut();
        match status {
            StatusCode::UNAUTHORIZED => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            StatusCode::TOO_MANY_REQUESTS => headers.insert(RETRY_AFTER, HeaderValue::from_static("1")),
            _ => None,
        };
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_server_says_when_to_retry() {
        let refusal = Problem::too_busy().into_response();
        assert_eq!((refusal.status(), &refusal.headers()["retry-after"]), (StatusCode::TOO_MANY_REQUESTS, &1.into()));
    }
}
