//! Sends one request until the backend has said yes or no to it, waiting out whatever is plainly an outage.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::Timestamp;
use gpulore_model::exported::{Instrument, Kind};

use super::progress::{Progress, StopSignal, Stopped};
use crate::series::{Attributes, Point};
use crate::transport::{Outcome, Refusal, Transport};
use crate::wire::Payload;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
pub const INSTANCE_KEY: &str = "service.instance.id";

/// A series of its own: a backend that takes no late points would refuse the backlog of any other after it.
const PROBE: Instrument = Instrument {
    name: "gpulore.export.probe",
    unit: "",
    kind: Kind::Gauge,
    description: "1, sent after a refusal to learn whether the backend refuses those points or takes none at all",
};

pub struct Sender {
    pub transport: Transport,
    pub resource: Vec<(String, String)>,
    pub host: Attributes,
    pub interval: Duration,
    pub progress: Arc<Progress>,
    pub stop: StopSignal,
    /// How often it has backed off for the batch at hand.
    pub pauses: u32,
}

impl Sender {
    /// `None` once the points are taken.
    pub async fn send(&mut self, points: &[&Point]) -> Result<Option<Refusal>, Stopped> {
        loop {
            match self.transport.send(Payload::metrics(&self.resource, points)).await {
                Outcome::Accepted { rejected: 0, .. } => return Ok(None),
                Outcome::Accepted { rejected, why } => {
                    self.progress.refuse(rejected.min(points.len() as u64), why);
                    return Ok(None);
                }
                Outcome::Retry { after, why } => self.back_off(why, after).await?,
                Outcome::Refused(refusal) => return Ok(Some(refusal)),
            }
        }
    }

    /// Whether the backend takes a real point. An empty request proves nothing, since gateways answer it themselves.
    ///
    /// `usual` is tried second, for a backend that takes no new series.
    pub async fn probe(&mut self, now: Timestamp, usual: Option<&Point>) -> bool {
        // Prometheus makes a series of the resource too, so the probe needs its own.
        let mut resource = self.resource.clone();
        for (_, instance) in resource.iter_mut().filter(|(key, _)| key == INSTANCE_KEY) {
            instance.push_str("/probe");
        }
        let probe = Point { series: self.host.series(PROBE), at: now, value: 1.0 };
        let usual = usual.map(|point| Payload::metrics(&self.resource, &[point]));
        for payload in [Some(Payload::metrics(&resource, &[&probe])), usual].into_iter().flatten() {
            match self.transport.send(payload).await {
                Outcome::Accepted { rejected: 0, .. } => return true,
                Outcome::Retry { .. } => return false,
                _ => {}
            }
        }
        false
    }

    pub async fn back_off(&mut self, why: String, asked_for: Option<Duration>) -> Result<(), Stopped> {
        self.progress.fail(why);
        let doubled = FIRST_BACKOFF.min(self.interval) * (1 << self.pauses.min(5));
        self.pauses = self.pauses.saturating_add(1);
        // The jitter keeps a fleet from coming back all at once.
        let own = doubled.min(LONGEST_BACKOFF).min(4 * self.interval).mul_f64(0.5 + fastrand::f64() / 2.0);
        self.stop.sleep(own.max(asked_for.unwrap_or_default().min(LONGEST_RETRY_AFTER))).await
    }
}
