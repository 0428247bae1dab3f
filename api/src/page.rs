//! The page's files, built into the binary. They hold no data, so they need no token.

use axum::Router;
use axum::http::header::{ACCEPT, ALLOW, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

macro_rules! files {
    ($($media_type:literal: $($name:literal),+;)+) => {
        &[$($(($name, $media_type, include_str!(concat!("../page/", $name))),)+)+]
    };
}

const INDEX: &str = include_str!("../page/index.html");
/// Each file's name under `/page/`, its media type and its text.
const FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "style.css", "views.css";
    "text/javascript; charset=utf-8":
        "address.js", "api.js", "chart.js", "connection.js", "context.js", "cursor.js", "dom.js", "format.js",
        "frame.js", "main.js", "parts.js", "search.js", "zoom.js", "views/events.js", "views/gpus.js", "views/hosts.js",
        "views/job.js", "views/jobs.js", "views/moment.js", "views/processes.js", "views/readings.js",
        "views/totals.js", "views/usage.js", "views/usage-chart.js", "views/verdict.js";
};

pub(crate) fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new().route("/", get(index)), |router, &(name, media_type, text)| {
        router.route(&format!("/page/{name}"), get(([(CONTENT_TYPE, media_type)], text)))
    })
}

async fn index(headers: HeaderMap) -> Response {
    // An MCP client whose address is `/` asks here for a stream of notifications, and must hear that there is none.
    if headers
        .get(ACCEPT)
        .and_then(|accept| accept.to_str().ok())
        .is_some_and(|accept| accept.contains("text/event-stream"))
    {
        return (StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "POST")]).into_response();
    }
    ([(CONTENT_TYPE, "text/html; charset=utf-8")], INDEX).into_response()
}
