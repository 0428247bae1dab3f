//! Which path does what, behind which guards and in which queue.
//!
//! When a client hangs up, its handler is dropped, and with it the [`Caller`] that the work's deadline watches.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Extension, Router};
use gpulore_model::{Caller, Deadline};
use gpulore_query::{Entry, Error, Fitness, Requirements, registry};
use serde::Deserialize;

use crate::connections::Connection;
use crate::extent::Extent;
use crate::format::Format;
use crate::guard::{self, Gate, Guard};
use crate::problem::Problem;
use crate::queue::Queue;
use crate::service::Service;
use crate::state::ServerState;
use crate::wire::{self, HEALTH_PATH, SERVER_PATH, ServerInfo};
use crate::{openapi, page};

type State = axum::extract::State<Arc<ServerState>>;
type Reply = Result<Response, Problem>;

/// The read-only routes, and `more`.
pub(crate) fn router(state: Arc<ServerState>, guard: Guard, more: Router<Arc<ServerState>>) -> Router {
    let gate = Arc::new(Gate::new(guard));
    let mut guarded = (more.route("/", post(mcp)).route("/mcp", any(mcp)).route("/mcp/", any(mcp)))
        .route("/api/v1", get(list_of_routes))
        .route("/api/v1/", get(list_of_routes))
        .route("/metrics", get(|state, connection| scrape(state, connection, |service| service.exposition())))
        .route("/metrics/dcgm", get(|state, connection| scrape(state, connection, |service| service.dcgm_exposition())))
        .route("/api/v1/openapi.json", get(description))
        .route(HEALTH_PATH, get(health))
        .route(SERVER_PATH, get(server_info));
    for question in registry().iter().filter(|question| state.service.tools().contains(question)) {
        let handler = move |state: State, Extension(connection), request| ask(state.0, question, connection, request);
        guarded = guarded.route(&format!("/api/v1/{}", question.short), get(handler).post(handler));
    }
    (guarded.route_layer(from_fn_with_state(gate.clone(), guard::signed_in)))
        .merge(page::routes())
        .fallback(no_route)
        .layer(from_fn_with_state(gate, guard::same_site))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .method_not_allowed_fallback(wrong_method)
        .layer(map_response(guard::with_browser_rules))
        .with_state(state)
}

/// Runs blocking `work` in its turn. The turn lasts until the work ends, even if the client has hung up.
async fn run<T: Send + 'static>(
    queue: &Queue,
    connection: &Connection,
    work: impl FnOnce(Deadline) -> Result<T, Error> + Send + 'static,
) -> Result<T, Problem> {
    let _busy = connection.busy();
    let turn = queue.enter(connection.peer).await?;
    let caller = Caller::default();
    let deadline = caller.deadline().within(Deadline::LONGEST_QUESTION);
    let done = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        work(deadline)
    });
    Ok(done.await.map_err(Error::failed)??)
}

fn json(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

async fn ask(state: Arc<ServerState>, question: &'static Entry, connection: Connection, request: Request) -> Reply {
    let (head, body) = request.into_parts();
    let body = state.bodies.read(body).await?;
    let service = state.service.clone();
    let queue = state.queue_for_question(question, &Extent::of_request(head.uri.query(), &body));
    let answer = move |deadline| {
        let mut call = wire::call_of(&head, &body, deadline)?;
        let format = Format::take(question, &mut call.arguments)?;
        format.reply(question, service.ask(question, &call)?)
    };
    run(queue, &connection, answer).await
}

async fn mcp(state: State, Extension(connection): Extension<Connection>, request: Request) -> Reply {
    let (mut head, body) = request.into_parts();
    let body = state.bodies.read(body).await?;
    let queue = tool_named_in(&body)
        .map_or(&state.quick_calls, |(question, extent)| state.queue_for_question(question, &extent));
    let _busy = connection.busy();
    let turn = Arc::new(queue.enter(connection.peer).await?);
    // The tool keeps the request's extensions, so that hanging up does not free the turn while it still runs.
    head.extensions.insert(turn.clone());
    Ok((state.mcp)(Request::from_parts(head, body)).await.map(Body::new))
}

fn tool_named_in(message: &[u8]) -> Option<(&'static Entry, Extent)> {
    #[derive(Deserialize)]
    struct Message {
        params: Params,
    }
    #[derive(Deserialize)]
    struct Params {
        name: String,
        arguments: Option<Extent>,
    }
    let Params { name, arguments } = serde_json::from_slice::<Message>(message).ok()?.params;
    Some((Entry::find(&name)?, arguments.unwrap_or_default()))
}

async fn scrape(
    state: State,
    Extension(connection): Extension<Connection>,
    render: fn(&dyn Service) -> Result<String, Error>,
) -> Reply {
    let service = state.service.clone();
    let text = run(&state.scrapes, &connection, move |_| render(&*service)).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

async fn health(state: State, Extension(connection): Extension<Connection>, request: Request) -> Reply {
    let mut call = wire::call_of(&request.into_parts().0, &[], Deadline::NEVER)?;
    let timeout_ms = Requirements::of(&call.arguments)?.timeout_ms()?;
    let service = state.service.clone();
    let verdict = run(&state.probes, &connection, move |deadline| {
        call.deadline = deadline;
        service.health(&call)
    });
    let (is_fit, body) = match tokio::time::timeout(Duration::from_millis(timeout_ms.unsigned_abs()), verdict).await {
        Ok(verdict) => verdict?,
        Err(_) => (false, serde_json::to_string(&Fitness::overdue(timeout_ms)).map_err(Error::failed)?),
    };
    Ok((if is_fit { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, json(body)).into_response())
}

async fn description(state: State, Extension(connection): Extension<Connection>) -> Reply {
    let tools = state.service.tools();
    Ok(json(run(&state.quick_calls, &connection, move |_| Ok(openapi::document(tools).to_string())).await?))
}

async fn list_of_routes(state: State) -> Response {
    json(format!("{:#}\n", openapi::routes(state.service.tools())))
}

async fn server_info(state: State) -> Reply {
    let info = ServerInfo::new(state.service.is_lasting(), state.service.tools());
    Ok(json(serde_json::to_string(&info).map_err(Error::failed)?))
}

async fn readiness(state: State) -> Result<&'static str, Problem> {
    state.service.not_ready().map_or(Ok("ok\n"), |why| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)))
}

async fn wrong_method() -> Problem {
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method; see the Allow header")
}

async fn no_route(request: Request) -> Problem {
    let detail = if request.uri().path().contains("/.well-known/") {
        "this server has no OAuth; where it needs a token, send `Authorization: Bearer TOKEN`"
    } else {
        "there is no such route, or --tools or --no-processes has switched it off; /api/v1 lists those there are, and /api/v1/openapi.json describes them"
    };
    Error::new(gpulore_query::ErrorKind::UnknownTool, detail).into()
}
