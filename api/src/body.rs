//! Reads a request's body, before the request joins any queue: a client that stalls here holds up nobody.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use gpulore_model::text::json::{MAX_MESSAGE_BYTES, Outline};
use gpulore_query::Error;
use http_body_util::{BodyExt, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::problem::Problem;
use crate::wire::SLOW_CLIENT;

/// Any number of bodies may be this long, which is plenty for a valid call.
const SMALL_BYTES: usize = 8 << 10;
const MAX_LARGE_BODIES: usize = 8;

pub(crate) struct BodyReader {
    large_bodies: Arc<Semaphore>,
}

struct Received {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyReader {
    pub fn new() -> Self {
        Self { large_bodies: Arc::new(Semaphore::new(MAX_LARGE_BODIES)) }
    }

    pub async fn read(&self, mut body: Body) -> Result<Bytes, Problem> {
        match timeout(SLOW_CLIENT, self.collect(&mut body)).await {
            Ok(Ok(received)) => Ok(Bytes::from_owner(received)),
            Ok(Err(refusal)) => {
                discard(body).await;
                Err(refusal)
            }
            Err(_) => Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "the body took over 10 s to arrive")),
        }
    }

    async fn collect(&self, body: &mut Body) -> Result<Received, Problem> {
        let mut received = Received { bytes: Vec::new(), permit: None };
        let mut outline = Outline::default();
        loop {
            if body.size_hint().lower().saturating_add(received.bytes.len() as u64) > MAX_MESSAGE_BYTES as u64 {
                return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over the limit of 1 MiB"));
            }
            let Some(frame) = body.frame().await else { break };
            let frame = frame.map_err(|error| Error::bad_argument(format!("the body broke off: {error}")))?;
            let Some(data) = frame.data_ref() else { continue };
            if received.bytes.len() + data.len() > SMALL_BYTES && received.permit.is_none() {
                let permit = self.large_bodies.clone().try_acquire_owned();
                received.permit = Some(permit.map_err(|_| Problem::too_busy())?);
            }
            outline.read(data);
            received.bytes.extend_from_slice(data);
        }
        outline.check().map_err(Error::bad_argument)?;
        Ok(received)
    }
}

/// A client that is still sending never reads its refusal, so a modest excess is taken and thrown away.
async fn discard(body: Body) {
    let mut excess = Limited::new(body, 16 * MAX_MESSAGE_BYTES);
    let _ = timeout(Duration::from_millis(500), async { while let Some(Ok(_)) = excess.frame().await {} }).await;
}
