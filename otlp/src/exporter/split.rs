//! Saves what can be saved of a batch that the backend refuses whole, as Prometheus does for one point in it.
//!
//! The batch is sent again a step at a time, oldest first, and a step that is refused is halved down to single points.
//! A point is given up only if it is refused alone, between two probes that are taken.
//!
//! Two short cuts keep a long backlog from taking a request for each point. A step is given up whole if a sample of its
//! points are each refused, as when it is too old. And series that were refused before are sent apart from the rest.

use std::collections::HashSet;
use std::hash::BuildHasher;

use gpulore_model::{Timestamp, exported};

use super::horizon::Horizon;
use super::progress::Stopped;
use super::sender::Sender;
use crate::series::Point;

const SAMPLE_SIZE: usize = 8;
/// For series whose last points were refused.
const SUSPECT_SAMPLE_SIZE: usize = 3;
const MAX_REFUSED_SERIES: usize = 100_000;

/// The series whose latest point was refused, by their hashes.
#[derive(Default)]
pub struct RefusedSeries(HashSet<u64>);

impl RefusedSeries {
    fn key(&self, point: &Point) -> u64 {
        self.0.hasher().hash_one((point.series.instrument.name, &point.series.attributes))
    }

    fn contains(&self, point: &Point) -> bool {
        self.0.contains(&self.key(point))
    }

    fn insert(&mut self, point: &Point) {
        if self.0.len() >= MAX_REFUSED_SERIES {
            self.0.clear();
        }
        self.0.insert(self.key(point));
    }

    fn remove(&mut self, point: &Point) {
        self.0.remove(&self.key(point));
    }
}

/// The first `gpulore.gpu.up` point from a time on: the likeliest to be taken, and harmless if it is sent twice.
pub fn up_point<'a>(points: &[&'a Point], from: Timestamp) -> Option<&'a Point> {
    points.iter().copied().find(|point| point.at >= from && is_up(point))
}

fn is_up(point: &Point) -> bool {
    point.series.instrument == exported::GPU_UP
}

pub struct Splitter<'a> {
    sender: &'a mut Sender,
    horizon: &'a mut Horizon,
    refused_series: &'a mut RefusedSeries,
    batch: &'a [&'a Point],
    /// The sender's count of pauses when a probe was last taken. A later pause means that there was an outage.
    pauses_at_probe: u32,
    last_refusal: String,
}

impl<'a> Splitter<'a> {
    /// A probe must have been taken just before.
    pub fn new(
        sender: &'a mut Sender,
        horizon: &'a mut Horizon,
        refused_series: &'a mut RefusedSeries,
        batch: &'a [&'a Point],
    ) -> Self {
        Self { pauses_at_probe: sender.pauses, sender, horizon, refused_series, batch, last_refusal: String::new() }
    }

    pub async fn run(mut self) -> Result<(), Stopped> {
        for step in self.batch.chunk_by(|one, next| one.at == next.at) {
            let (suspects, others) = step.iter().partition(|point| self.refused_series.contains(point));
            self.save(others, SAMPLE_SIZE).await?;
            self.save(suspects, SUSPECT_SAMPLE_SIZE).await?;
        }
        Ok(())
    }

    /// `points` are of one step, so their order does not matter to the backend.
    async fn save(&mut self, mut points: Vec<&Point>, sample_size: usize) -> Result<(), Stopped> {
        if points.is_empty() || self.is_taken(&points).await? {
            return Ok(());
        }
        if points.len() > sample_size {
            let up = points.iter().position(|point| is_up(point));
            let stride = points.len() / sample_size;
            let spread = (fastrand::usize(..stride)..points.len()).step_by(stride);
            let sample: Vec<usize> = up.into_iter().chain(spread).take(sample_size).collect();
            match self.first_taken_alone(&points, &sample).await? {
                Some(position) => drop(points.remove(position)),
                None => {
                    self.give_up(&points);
                    return Ok(());
                }
            }
        }
        let mut parts = vec![&points[..]];
        while let Some(part) = parts.pop() {
            if part.len() == 1 {
                // Twice, in case a balancer takes turns with a replica that is down.
                if self.first_taken_alone(part, &[0, 0]).await?.is_none() {
                    self.give_up(part);
                }
            } else if !self.is_taken(part).await? {
                parts.extend(part.chunks(part.len().div_ceil(2)));
            }
        }
        Ok(())
    }

    /// Sends the points at `positions` one by one, until one is taken. `None` if the backend is up and refuses each.
    async fn first_taken_alone(&mut self, points: &[&Point], positions: &[usize]) -> Result<Option<usize>, Stopped> {
        loop {
            for &position in positions {
                if self.is_taken(&[points[position]]).await? {
                    return Ok(Some(position));
                }
            }
            let usual = up_point(self.batch, points[0].at);
            if !self.sender.probe(self.horizon.present(), usual).await {
                self.sender.back_off(self.last_refusal.clone(), None).await?;
            } else if std::mem::replace(&mut self.pauses_at_probe, self.sender.pauses) == self.sender.pauses {
                return Ok(None);
            }
        }
    }

    async fn is_taken(&mut self, points: &[&Point]) -> Result<bool, Stopped> {
        if let Some(refusal) = self.sender.send(points).await? {
            self.last_refusal = refusal.why;
            return Ok(false);
        }
        for point in points {
            self.refused_series.remove(point);
        }
        Ok(true)
    }

    fn give_up(&mut self, points: &[&Point]) {
        for point in points {
            self.refused_series.insert(point);
        }
        self.sender.progress.refuse(points.len() as u64, self.last_refusal.clone());
    }
}
