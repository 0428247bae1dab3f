//! Which path does what, and behind which guards.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use gpulore_query::{Entry, Error, registry};

use crate::admission::read_body;
use crate::guard::{self, Guard};
use crate::problem::Problem;
use crate::wire::{self, HEALTH_PATH, SERVER_PATH, ServerInfo};
use crate::{Server, openapi, page};

impl Server {
    /// The read-only routes, and `more`.
    pub(crate) fn router(&self, guard: Guard, more: Router<Server>) -> Router {
        let guard = Arc::new(guard);
        let mut guarded = (more.route("/", post(mcp)).route("/mcp", any(mcp)).route("/mcp/", any(mcp)))
            .route("/metrics", get(exposition))
            .route("/api/v1/openapi.json", get(description))
            .route(HEALTH_PATH, get(health))
            .route(SERVER_PATH, get(server_info));
        for question in registry().iter().filter(|question| self.service.tools().contains(question)) {
            let handler = move |State(server), request| ask(server, question, request);
            guarded = guarded.route(&format!("/api/v1/{}", question.short), get(handler).post(handler));
        }
        (guarded.route_layer(from_fn_with_state(guard.clone(), guard::signed_in)))
            .merge(page::routes())
            .fallback(no_route)
            .layer(from_fn_with_state(guard, guard::same_site))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .method_not_allowed_fallback(wrong_method)
            .layer(map_response(guard::with_browser_rules))
            .with_state(self.clone())
    }
}

fn json(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

async fn ask(server: Server, question: &'static Entry, request: Request) -> Result<Response, Problem> {
    let (ticket, (head, body)) = (server.questions.join()?, request.into_parts());
    let body = read_body(body).await?;
    let answer = ticket.run(move || server.service.ask(question, &wire::call_of(&head, &body)?)).await??;
    Ok(json(answer))
}

async fn mcp(State(server): State<Server>, request: Request) -> Result<Response, Problem> {
    let (ticket, (head, body)) = (server.questions.join()?, request.into_parts());
    let request = Request::from_parts(head, read_body(body).await?);
    let turn = ticket.wait().await?;
    // On a task of its own, so that hanging up does not free the turn while the question still runs.
    let reply = tokio::spawn(async move { ((server.mcp)(request).await, turn).0 }).await;
    Ok(reply.map_err(Error::failed)?.map(Body::new))
}

async fn exposition(State(server): State<Server>) -> Result<Response, Problem> {
    let text = server.questions.join()?.run(move || server.service.exposition()).await??;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

async fn health(State(server): State<Server>, request: Request) -> Result<Response, Problem> {
    let call = wire::call_of(&request.into_parts().0, &[])?;
    let (is_fit, body) = server.probes.join()?.run(move || server.service.health(&call)).await??;
    Ok((if is_fit { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, json(body)).into_response())
}

async fn description(State(server): State<Server>) -> Result<Response, Problem> {
    Ok(json(server.questions.join()?.run(move || openapi::document(server.service.tools()).to_string()).await?))
}

async fn server_info(State(server): State<Server>) -> Result<Response, Problem> {
    let info = ServerInfo::new(server.service.is_lasting(), server.service.tools());
    Ok(json(serde_json::to_string(&info).map_err(Error::failed)?))
}

async fn readiness(State(server): State<Server>) -> Result<&'static str, Problem> {
    server.service.not_ready().map_or(Ok("ok\n"), |why| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)))
}

async fn wrong_method() -> Problem {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method; see the Allow header")
}

async fn no_route(request: Request) -> Problem {
    let detail = if request.uri().path().contains("/.well-known/") {
        "this server has no OAuth; where it needs a token, send `Authorization: Bearer TOKEN`"
    } else {
        "there is no such route, or --tools or --no-processes has switched it off; /api/v1/openapi.json lists those there are"
    };
    Error::new(gpulore_query::ErrorKind::UnknownTool, detail).into()
}
