//! Gets points to the backend in batches, and tells a backend that refuses some points from one that is down.
//!
//! A refusal alone proves nothing: a gateway in trouble refuses everything. So a refused batch is kept and sent again
//! for as long as a probe is refused too. Only once probes are taken is the batch split, by `split`.

use gpulore_model::Timestamp;

use super::horizon::Horizon;
use super::progress::Stopped;
use super::sender::Sender;
use super::split::{RefusedSeries, Splitter, up_point};
use crate::series::Point;
use crate::transport::RefusalKind;

/// Before compression. A gRPC server takes 4 MiB by default, and nginx 1 MiB.
const MAX_REQUEST_BYTES: usize = 1_000_000;
/// How many rounds a server error must last, while probes are taken, before the points are suspected.
const SERVER_ERROR_ROUNDS: u32 = 6;

pub struct Delivery {
    sender: Sender,
    /// Shrinks to what the backend takes.
    request_bytes: usize,
    /// `Some` from the first batch that is split until one is taken whole.
    refused_series: Option<RefusedSeries>,
}

impl Delivery {
    pub fn new(sender: Sender) -> Self {
        Self { sender, request_bytes: MAX_REQUEST_BYTES, refused_series: None }
    }

    /// Tries until the backend has taken or refused the first few of `points`, and returns how many those are.
    pub async fn deliver_some(&mut self, points: &[Point], horizon: &mut Horizon) -> Result<usize, Stopped> {
        let refused_before = self.sender.progress.refused_points();
        let mut rounds = 0;
        self.sender.pauses = 0;
        loop {
            let batch: Vec<&Point> = points[..fitting(points, self.request_bytes)].iter().collect();
            let Some(refusal) = self.sender.send(&batch).await? else {
                return Ok(self.taken_whole(&batch, refused_before));
            };
            if refusal.kind == RefusalKind::TooLarge {
                // A backend that finds one point too large says nothing about sizes.
                let half = batch.iter().map(|point| point.series.point_bytes).sum::<usize>() / 2;
                if batch.len() > 1 {
                    self.request_bytes = half;
                    continue;
                }
                self.request_bytes = MAX_REQUEST_BYTES;
            }
            if self.sender.probe(horizon.present(), up_point(&batch, Timestamp::EPOCH)).await {
                // The outage may have ended just before the probe.
                if self.sender.send(&batch).await?.is_none() {
                    return Ok(self.taken_whole(&batch, refused_before));
                }
                rounds += 1;
                let is_settled = refusal.kind == RefusalKind::Invalid || self.refused_series.is_some();
                if is_settled || rounds == SERVER_ERROR_ROUNDS {
                    let refused_series = self.refused_series.get_or_insert_default();
                    Splitter::new(&mut self.sender, horizon, refused_series, &batch).run().await?;
                    return Ok(batch.len());
                }
            } else {
                rounds = 0;
                self.refused_series = None;
            }
            self.sender.back_off(refusal.why, None).await?;
        }
    }

    fn taken_whole(&mut self, batch: &[&Point], refused_before: u64) -> usize {
        self.refused_series = None;
        if self.sender.progress.refused_points() == refused_before {
            self.sender.progress.succeed();
        }
        batch.len()
    }
}

/// How many of the first points go in one request: at least one, and whole steps where one fits.
fn fitting(points: &[Point], request_bytes: usize) -> usize {
    let mut bytes = 0;
    let overflows = |point: &Point| {
        bytes += point.series.point_bytes;
        bytes > request_bytes
    };
    let Some(first_left) = points.iter().position(overflows) else { return points.len() };
    let whole_steps = points.partition_point(|point| point.at < points[first_left].at);
    if whole_steps > 0 { whole_steps } else { first_left.max(1) }
}
