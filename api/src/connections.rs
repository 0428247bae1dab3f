//! Keeps a listener's connections, and the memory that they hold, within bounds.
//!
//! A listener that refuses when it is full lets idle clients shut a probe out. This one makes room instead, by closing
//! a connection that is waiting for its client: from the peer that has the most, the one that has waited longest.
//! A connection is never closed while the server works on its request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::peer::Peer;

/// A longer request grows its connection's read buffer, which never shrinks.
const SMALL_REQUEST_BYTES: usize = 8 << 10;
const MAX_GROWN_BUFFERS: usize = 128;
/// Besides the largest reply, so that one of any size can be sent.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub(crate) struct Connections(Arc<Mutex<Table>>);

struct Table {
    limit: usize,
    last_id: u64,
    open: HashMap<u64, ConnectionState>,
}

struct ConnectionState {
    peer: Peer,
    /// Since when the client has been expected to send or read.
    waiting_since: Instant,
    /// How many [`Busy`] guards there are.
    busy: usize,
    request_bytes: usize,
    has_grown_buffer: bool,
    unsent_bytes: usize,
    closed: CancellationToken,
}

/// A handle on one connection, which each of its requests carries.
#[derive(Clone)]
pub(crate) struct Connection {
    pub peer: Peer,
    /// On the socket, if it is in this process's PID namespace or below it.
    pub pid: Option<u32>,
    pub closed: CancellationToken,
    table: Arc<Mutex<Table>>,
    id: u64,
}

/// Keeps a connection open while the server works for it.
pub(crate) struct Busy(Connection);

/// A part of a reply, which counts as unsent until it is dropped.
struct Unsent {
    bytes: Bytes,
    connection: Connection,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Table { limit, last_id: 0, open: HashMap::new() })))
    }

    /// `None` if every connection is busy and there is no room.
    pub fn admit(&self, peer: Peer) -> Option<Connection> {
        let mut table = self.0.lock();
        if table.open.len() >= table.limit && !table.close_one(|_| true) {
            return None;
        }
        table.last_id += 1;
        let id = table.last_id;
        let closed = CancellationToken::new();
        let entry = ConnectionState {
            peer,
            waiting_since: Instant::now(),
            busy: 0,
            request_bytes: 0,
            has_grown_buffer: false,
            unsent_bytes: 0,
            closed: closed.clone(),
        };
        table.open.insert(id, entry);
        Some(Connection { peer, pid: None, closed, table: self.0.clone(), id })
    }

    pub fn free_a_descriptor(&self) {
        self.0.lock().close_one(|_| true);
    }
}

impl Table {
    fn waiting(&self) -> impl Iterator<Item = (u64, &ConnectionState)> {
        self.open.iter().filter(|(_, entry)| entry.busy == 0).map(|(&id, entry)| (id, entry))
    }

    /// Closes one of the waiting connections that are `eligible`, if there is any.
    fn close_one(&mut self, eligible: impl Fn(&ConnectionState) -> bool) -> bool {
        let candidates = || self.waiting().filter(|(_, entry)| eligible(entry));
        let mut counts: HashMap<Peer, usize> = HashMap::new();
        for (_, entry) in candidates() {
            *counts.entry(entry.peer).or_default() += 1;
        }
        let chosen =
            candidates().min_by_key(|&(id, entry)| (std::cmp::Reverse(counts[&entry.peer]), entry.waiting_since, id));
        let chosen = chosen.map(|(id, _)| id);
        chosen.and_then(|id| self.open.remove(&id)).map(|entry| entry.closed.cancel()).is_some()
    }

    fn has_too_much_unsent(&self) -> bool {
        let sizes = || self.waiting().map(|(_, entry)| entry.unsent_bytes);
        sizes().sum::<usize>() - sizes().max().unwrap_or(0) > MAX_UNSENT_BYTES
    }
}

impl Connection {
    fn update<T>(&self, change: impl FnOnce(&mut ConnectionState) -> T) -> Option<T> {
        self.table.lock().open.get_mut(&self.id).map(change)
    }

    pub fn busy(&self) -> Busy {
        self.update(|entry| entry.busy += 1);
        Busy(self.clone())
    }

    pub fn note_received(&self, bytes: usize) {
        let has_just_grown = self.update(|entry| {
            entry.request_bytes = entry.request_bytes.saturating_add(bytes);
            entry.request_bytes > SMALL_REQUEST_BYTES && !std::mem::replace(&mut entry.has_grown_buffer, true)
        });
        if has_just_grown == Some(true) {
            let mut table = self.table.lock();
            while table.waiting().filter(|(_, entry)| entry.has_grown_buffer).count() > MAX_GROWN_BUFFERS {
                table.close_one(|entry| entry.has_grown_buffer);
            }
        }
    }

    /// The same bytes, counted until they have been sent.
    pub fn sending(&self, bytes: Bytes) -> Bytes {
        self.update(|entry| {
            entry.request_bytes = 0;
            entry.waiting_since = Instant::now();
            entry.unsent_bytes += bytes.len();
        });
        // Smaller parts cannot add up to the limit, even with one on every connection.
        if bytes.len() > SMALL_REQUEST_BYTES {
            let mut table = self.table.lock();
            while table.has_too_much_unsent() {
                table.close_one(|entry| entry.unsent_bytes > 0);
            }
        }
        Bytes::from_owner(Unsent { bytes, connection: self.clone() })
    }

    pub fn end(&self) {
        self.table.lock().open.remove(&self.id);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.update(|entry| {
            entry.busy -= 1;
            entry.waiting_since = Instant::now();
        });
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.connection.update(|entry| entry.unsent_bytes -= self.bytes.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admit(connections: &Connections, uid: u32) -> Connection {
        connections.admit(Peer::User { uid }).unwrap()
    }

    fn closed(connections: &[Connection]) -> Vec<usize> {
        (0..connections.len()).filter(|&position| connections[position].closed.is_cancelled()).collect()
    }

    #[test]
    fn room_is_made_from_the_oldest_idle_connection_of_the_peer_that_has_most() {
        let connections = Connections::new(4);
        let open = [1, 2, 2, 2].map(|uid| admit(&connections, uid));
        let _working = open[1].busy();
        let newcomer = admit(&connections, 3);
        assert_eq!(closed(&open), [2]);

        let _working = [&open[0], &open[3], &newcomer].map(Connection::busy);
        assert!(connections.admit(Peer::User { uid: 4 }).is_none());
    }

    #[test]
    fn unread_replies_are_bounded_and_those_that_were_sent_do_not_count() {
        let connections = Connections::new(99);
        let reply = Bytes::from(vec![0; MAX_UNSENT_BYTES / 2]);
        let open = [1; 5].map(|uid| admit(&connections, uid));
        drop(open[0].sending(reply.clone()));
        let _unread: Vec<_> = open[1..].iter().map(|connection| connection.sending(reply.clone())).collect();
        assert_eq!(closed(&open), [1]);
    }

    #[test]
    fn few_connections_may_hold_a_long_request() {
        let connections = Connections::new(999);
        let open: Vec<_> = (0..MAX_GROWN_BUFFERS + 2).map(|_| admit(&connections, 1)).collect();
        open[0].note_received(SMALL_REQUEST_BYTES);
        open[1..].iter().for_each(|connection| connection.note_received(SMALL_REQUEST_BYTES + 1));
        assert_eq!(closed(&open), [1]);
    }
}
