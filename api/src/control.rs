//! The socket's routes for operations.
//!
//! An operation runs on a thread of its own, which reads the request's body and writes the reply as streams. Its client
//! may stall, as `gpulore export | less` does. That is allowed until another operation needs its turn.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{TE, TRAILER};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use gpulore_model::Caller;
use gpulore_query::Error;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::connections::Connection;
use crate::operation::Operation;
use crate::problem::Problem;
use crate::queue::Turn;
use crate::state::ServerState;
use crate::wire::{self, SLOW_CLIENT};

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 2;
/// A client that has read nothing for this long has stalled. One that sends gets longer, to parse its files.
const STALLED_READER: Duration = Duration::from_secs(2);

pub(crate) fn routes() -> Router<Arc<ServerState>> {
    Operation::ALL.into_iter().fold(Router::new(), |router, operation| {
        let handler =
            move |State(state), Extension(connection), request| perform(state, operation, connection, request);
        router.route(&operation.path(), post(handler))
    })
}

/// The body is read to its end even after a refusal, since a client that is still sending would not hear why.
async fn perform(
    state: Arc<ServerState>,
    operation: Operation,
    connection: Connection,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let (sender, input) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let receive = async move {
        let mut body = body.into_data_stream().map_err(io::Error::other);
        while let Some(chunk) = body.next().await {
            let is_broken = chunk.is_err();
            let _ = sender.send(chunk).await;
            if is_broken {
                break;
            }
        }
    };
    tokio::join!(receive, reply(state, operation, connection, head, input)).1
}

async fn reply(
    state: Arc<ServerState>,
    operation: Operation,
    connection: Connection,
    head: Parts,
    input: mpsc::Receiver<io::Result<Bytes>>,
) -> Result<Response, Problem> {
    if operation.is_privileged() && !connection.peer.is_operator() {
        let detail = format!("only root, or the user that gpulore runs as, may {}; try sudo", operation.name());
        return Err(Problem::new(StatusCode::FORBIDDEN, detail));
    }
    let caller = Caller::default();
    let call = wire::call_of(&head, &[], caller.deadline())?;
    let busy = connection.busy();
    let turn = state.queue_for_operation(operation, &call).enter(connection.peer).await?;
    let waiter = Arc::new(ClientWaiter { operation, turn, runtime: Handle::current() });
    let (sender, chunks) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let (report, outcome) = oneshot::channel();
    let work = move || {
        let _busy = busy;
        let input = Input { waiter: waiter.clone(), chunks: input, unread: Bytes::new() };
        let mut output = BufWriter::with_capacity(CHUNK_BYTES, Output { waiter, chunks: sender });
        let done = state.service.perform(operation, &call, Box::new(input), &mut output);
        let done = done.and_then(|()| output.flush().map_err(Error::failed));
        // What is still buffered after a failure is dropped, so that an early one can be the whole reply.
        drop(output.into_parts());
        let _ = report.send(done);
    };
    std::thread::Builder::new().name(operation.name().into()).spawn(work).map_err(Error::failed)?;

    let mut replies = Box::pin(stream::try_unfold((chunks, outcome, caller), |(mut chunks, outcome, caller)| async {
        match chunks.recv().await {
            Some(chunk) => Ok(Some((chunk, (chunks, outcome, caller)))),
            None => outcome.await.unwrap_or_else(|_| Err(Error::failed("it stopped unexpectedly"))).map(|()| None),
        }
    }));
    let Some(first) = replies.try_next().await? else { return Ok(Response::default()) };
    // A part must never pass for the whole: a later failure is a trailer, or else breaks the connection.
    let takes_trailers = head.headers.get(TE).is_some_and(|value| value == "trailers");
    let frames = stream::iter([Ok(first)]).chain(replies).map(move |reply| match reply {
        Ok(chunk) => Ok(Frame::data(chunk)),
        Err(error) if takes_trailers => Ok(Frame::trailers(wire::trailers_of(&error))),
        Err(error) => {
            tracing::warn!("{} failed: {error}", operation.name());
            Err(error)
        }
    });
    Ok(([(TRAILER, wire::FAILURE)], Body::new(StreamBody::new(frames))).into_response())
}

/// Lets an operation's thread wait for its client.
struct ClientWaiter {
    operation: Operation,
    turn: Turn,
    runtime: Handle,
}

impl ClientWaiter {
    /// Fails once the client has taken longer than `patience` and the turn has gone to another.
    fn wait<T>(&self, patience: Duration, client: impl Future<Output = T>) -> io::Result<T> {
        let displaced = async {
            sleep(patience).await;
            while !self.turn.give_way() {
                sleep(Duration::from_millis(100)).await;
            }
            let why = format!("its client had stalled, and another {} was waiting", self.operation.name());
            tracing::warn!("an operation was ended: {why}");
            Err(io::Error::new(io::ErrorKind::TimedOut, why))
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                done = client => Ok(done),
                failure = displaced => failure,
            }
        })
    }
}

struct Input {
    waiter: Arc<ClientWaiter>,
    chunks: mpsc::Receiver<io::Result<Bytes>>,
    unread: Bytes,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(chunk) = self.waiter.wait(SLOW_CLIENT, self.chunks.recv())? else { return Ok(0) };
            self.unread = chunk?;
        }
        let length = buffer.len().min(self.unread.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Ok(length)
    }
}

struct Output {
    waiter: Arc<ClientWaiter>,
    chunks: mpsc::Sender<Bytes>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(CHUNK_BYTES);
        if length > 0 {
            let sent = self.waiter.wait(STALLED_READER, self.chunks.send(Bytes::copy_from_slice(&bytes[..length])))?;
            sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
