//! Runs a function that may block for good on other threads, so that the asker need not wait for it.
//!
//! One thread does all the work until a lookup holds it up, and then another is started, up to a limit. Askers of one
//! key share one lookup, so a process that is stuck on eight GPUs holds one thread.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::source::spawn;

const MAX_THREADS: usize = 8;
/// A lookup that has taken this long no longer holds up the ones behind it.
const SLOW: Duration = Duration::from_millis(50);
/// And one that has taken this long is reported.
const STUCK: Duration = Duration::from_secs(2);
/// At this length, the queue drops the lookups that nobody waits for any more.
const LONG_QUEUE: usize = 1024;

/// An asker's claim to an answer.
pub(super) struct Ticket<V> {
    answer: Arc<OnceLock<V>>,
    deadline: Instant,
}

struct Queue<K, V> {
    waiting: VecDeque<K>,
    /// Of the lookups that wait or run.
    answers: HashMap<K, Weak<OnceLock<V>>>,
    /// For each thread, since when it has been on its present lookup.
    busy_since: Vec<Option<Instant>>,
    /// The length at which the queue is next cleared of lookups without an asker.
    clear_at: usize,
    is_closed: bool,
}

struct Pool<K, V> {
    name: &'static str,
    look_up: Box<dyn Fn(&K) -> V + Send + Sync>,
    queue: Mutex<Queue<K, V>>,
    asked: Condvar,
    answered: Condvar,
}

pub(super) struct Lookups<K, V>(Arc<Pool<K, V>>);

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> Lookups<K, V> {
    pub(super) fn new(name: &'static str, look_up: impl Fn(&K) -> V + Send + Sync + 'static) -> Self {
        let queue = Queue {
            waiting: VecDeque::new(),
            answers: HashMap::new(),
            busy_since: Vec::new(),
            clear_at: LONG_QUEUE,
            is_closed: false,
        };
        let look_up = Box::new(look_up);
        Self(Arc::new(Pool {
            name,
            look_up,
            queue: Mutex::new(queue),
            asked: Condvar::new(),
            answered: Condvar::new(),
        }))
    }

    /// `deadline` is how long [`Lookups::collect`] will wait for it.
    pub(super) fn ask(&self, key: K, deadline: Instant) -> Ticket<V> {
        let queue = &mut *self.0.queue.lock();
        if queue.waiting.len() >= queue.clear_at {
            queue.answers.retain(|_, answer| answer.strong_count() > 0);
            queue.waiting.retain(|key| queue.answers.contains_key(key));
            queue.clear_at = LONG_QUEUE.max(2 * queue.waiting.len());
        }
        if let Some(answer) = queue.answers.get(&key).and_then(Weak::upgrade) {
            return Ticket { answer, deadline };
        }
        let answer = Arc::new(OnceLock::new());
        if queue.answers.insert(key.clone(), Arc::downgrade(&answer)).is_none() {
            queue.waiting.push_back(key);
        }
        self.0.asked.notify_one();
        Ticket { answer, deadline }
    }

    /// The answer, which uses the ticket up. `None` if it has not come by the ticket's deadline.
    pub(super) fn collect(&self, ticket: &mut Option<Ticket<V>>) -> Option<V> {
        let Ticket { answer, deadline } = ticket.as_ref()?;
        let mut queue = self.0.queue.lock();
        while answer.get().is_none() {
            self.add_thread_if_held_up(&mut queue);
            let now = Instant::now();
            if now >= *deadline {
                return None;
            }
            self.0.answered.wait_until(&mut queue, (now + SLOW).min(*deadline));
        }
        ticket.take()?.answer.get().cloned()
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.0.queue.lock().busy_since.iter().flatten().any(|since| since.elapsed() > STUCK)
    }

    fn add_thread_if_held_up(&self, queue: &mut Queue<K, V>) {
        let number = queue.busy_since.len();
        let all_are_slow = queue.busy_since.iter().all(|since| since.is_some_and(|since| since.elapsed() >= SLOW));
        if all_are_slow && !queue.waiting.is_empty() && number < MAX_THREADS {
            let pool = self.0.clone();
            if spawn(self.0.name.into(), move || pool.work(number)).is_some() {
                queue.busy_since.push(None);
            }
        }
    }
}

impl<K: Eq + Hash, V> Pool<K, V> {
    fn work(&self, number: usize) {
        let mut queue = self.queue.lock();
        while !queue.is_closed {
            let Some(key) = queue.waiting.pop_front() else {
                self.asked.wait(&mut queue);
                continue;
            };
            if let Some(answer) = queue.answers.get(&key).and_then(Weak::upgrade) {
                queue.busy_since[number] = Some(Instant::now());
                let value = MutexGuard::unlocked(&mut queue, || (self.look_up)(&key));
                queue.busy_since[number] = None;
                _ = answer.set(value);
                self.answered.notify_all();
            }
            queue.answers.remove(&key);
        }
    }
}

impl<K, V> Drop for Lookups<K, V> {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.asked.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::RwLock;

    use super::*;

    #[test]
    fn blocked_lookups_hold_up_no_other_and_cost_bounded_threads_and_memory() {
        let gate = Arc::new(RwLock::new(()));
        let closed = gate.write();
        let for_lookups = gate.clone();
        let lookups = Lookups::new("test", move |key: &u32| {
            if key % 2 == 1 {
                drop(for_lookups.read());
            }
            key * 10
        });
        let patiently = Instant::now() + Duration::from_secs(60);
        let mut blocked = [1, 1, 1].map(|key| Some(lookups.ask(key, Instant::now())));
        assert_eq!(lookups.collect(&mut blocked[0]), None);
        assert_eq!(lookups.collect(&mut Some(lookups.ask(2, patiently))), Some(20));
        assert_eq!(lookups.0.queue.lock().busy_since.len(), 2);

        let _held: Vec<_> = (1..=20).map(|half| lookups.ask(2 * half + 1, patiently)).collect();
        while lookups.0.queue.lock().busy_since.len() < MAX_THREADS {
            lookups.collect(&mut Some(lookups.ask(99, Instant::now() + SLOW)));
        }
        for key in 100..10_000 {
            lookups.collect(&mut Some(lookups.ask(key, Instant::now())));
        }
        assert_eq!(lookups.0.queue.lock().busy_since.len(), MAX_THREADS);
        assert!(lookups.0.queue.lock().waiting.len() <= LONG_QUEUE);

        drop(closed);
        blocked[1].as_mut().unwrap().deadline = patiently;
        assert_eq!(lookups.collect(&mut blocked[1]), Some(10));
    }
}
