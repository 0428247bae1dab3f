//! A fair queue: a few calls run, and a bounded number wait.
//!
//! Peers take turns in rounds, so a peer's first call goes ahead of another's tenth. One peer never holds every turn,
//! and an operator always has one. When too many wait, the peer with the most waiting loses its newest call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::peer::Peer;
use crate::problem::Problem;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// At least 2.
    pub running: usize,
    pub waiting: usize,
    pub longest_wait: Duration,
}

pub(crate) struct Queue(Arc<Mutex<Calls>>);

/// The right to run, until dropped.
pub(crate) struct Turn {
    calls: Arc<Mutex<Calls>>,
    id: u64,
}

struct Calls {
    limits: Limits,
    last_id: u64,
    /// The round of the call that started last.
    round: u64,
    running: HashMap<u64, Peer>,
    /// In the order of arrival.
    waiting: Vec<Waiter>,
}

struct Waiter {
    id: u64,
    peer: Peer,
    round: u64,
    /// Dropping it refuses the call.
    start: oneshot::Sender<()>,
}

impl Queue {
    pub fn new(limits: Limits) -> Self {
        let calls = Calls { limits, last_id: 0, round: 0, running: HashMap::new(), waiting: Vec::new() };
        Self(Arc::new(Mutex::new(calls)))
    }

    pub async fn enter(&self, peer: Peer) -> Result<Turn, Problem> {
        let longest_wait = self.0.lock().limits.longest_wait;
        let (turn, started) = self.join(peer);
        match tokio::time::timeout(longest_wait, started).await {
            Ok(Ok(())) => Ok(turn),
            _ => Err(Problem::too_busy()),
        }
    }

    fn join(&self, peer: Peer) -> (Turn, oneshot::Receiver<()>) {
        let (start, started) = oneshot::channel();
        let mut calls = self.0.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        let own_last_round = calls.waiting.iter().rfind(|waiter| waiter.peer == peer).map(|waiter| waiter.round);
        let round = own_last_round.unwrap_or(0).max(calls.round) + 1;
        calls.waiting.push(Waiter { id, peer, round, start });
        calls.start_next();
        calls.refuse_excess();
        (Turn { calls: self.0.clone(), id }, started)
    }
}

impl Turn {
    /// Ends the turn if that lets a waiting call start, and says whether it did.
    pub fn give_way(&self) -> bool {
        let mut calls = self.calls.lock();
        let Some(peer) = calls.running.remove(&self.id) else { return true };
        let is_wanted = calls.next().is_some();
        if is_wanted {
            calls.start_next();
        } else {
            calls.running.insert(self.id, peer);
        }
        is_wanted
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut calls = self.calls.lock();
        calls.running.remove(&self.id);
        calls.waiting.retain(|waiter| waiter.id != self.id);
        calls.start_next();
    }
}

impl Calls {
    fn may_start(&self, peer: Peer) -> bool {
        let own = self.running.values().filter(|&&running| running == peer).count();
        (self.running.len() < self.limits.running && own + 1 < self.limits.running)
            || (peer.is_operator() && !self.running.values().any(|running| running.is_operator()))
    }

    /// The position of the waiting call that may start now.
    fn next(&self) -> Option<usize> {
        let startable = self.waiting.iter().enumerate().filter(|(_, waiter)| self.may_start(waiter.peer));
        startable.min_by_key(|(_, waiter)| waiter.round).map(|(position, _)| position)
    }

    fn start_next(&mut self) {
        while let Some(position) = self.next() {
            let waiter = self.waiting.remove(position);
            self.round = self.round.max(waiter.round);
            self.running.insert(waiter.id, waiter.peer);
            let _ = waiter.start.send(());
        }
    }

    fn refuse_excess(&mut self) {
        if self.waiting.len() <= self.limits.waiting {
            return;
        }
        let mut counts: HashMap<Peer, usize> = HashMap::new();
        for waiter in &self.waiting {
            *counts.entry(waiter.peer).or_default() += 1;
        }
        let greediest = self.waiting.iter().max_by_key(|waiter| counts[&waiter.peer]).map(|waiter| waiter.id);
        self.waiting.retain(|waiter| Some(waiter.id) != greediest);
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError::{Closed, Empty};

    use super::*;

    fn queue(running: usize, waiting: usize) -> Queue {
        Queue::new(Limits { running, waiting, longest_wait: Duration::ZERO })
    }

    fn user(uid: u32) -> Peer {
        Peer::User { uid }
    }

    #[test]
    fn one_peer_leaves_a_turn_for_others_and_an_operator_always_has_one() {
        let queue = queue(2, 9);
        let operators = [1, 2].map(|pid| Peer::Operator { pid, uid: 0 });
        let mut calls = [user(1), user(1), user(2), user(3), operators[0], operators[1]].map(|peer| queue.join(peer));
        assert_eq!(calls.each_mut().map(|call| call.1.try_recv().is_ok()), [true, false, true, false, true, false]);
    }

    #[test]
    fn a_newcomer_waits_one_round_however_many_calls_others_have_waiting() {
        let queue = queue(2, 999);
        let mut calls: Vec<_> = (0..100).map(|call| queue.join(user(call % 5))).collect();
        let mut newcomer = queue.join(user(9));
        let mut finished = 0;
        while newcomer.1.try_recv().is_err() {
            let running = calls.iter_mut().position(|call| call.1.try_recv().is_ok());
            calls.remove(running.unwrap());
            finished += 1;
        }
        assert!(finished <= 10, "{finished}");
    }

    #[test]
    fn a_full_queue_refuses_the_greediest_peer_at_once() {
        let queue = queue(2, 2);
        let mut calls = [0, 1, 1, 1, 1, 2].map(|uid| queue.join(user(uid)));
        let outcomes = calls.each_mut().map(|call| call.1.try_recv());
        assert_eq!(outcomes, [Ok(()), Ok(()), Err(Empty), Err(Closed), Err(Closed), Err(Empty)]);
    }

    #[test]
    fn a_turn_is_given_up_only_to_a_call_that_waits_for_it() {
        let queue = queue(2, 9);
        let stalled = [1, 2].map(|uid| queue.join(user(uid)).0);
        assert!(!stalled[0].give_way());
        let mut waiting = queue.join(user(3));
        assert_eq!(stalled.each_ref().map(Turn::give_way), [true, false]);
        assert_eq!(waiting.1.try_recv(), Ok(()));
    }
}
