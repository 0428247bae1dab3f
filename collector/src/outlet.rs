//! Where records and memos go, until the collector stops. A stuck thread that wakes later finds it closed.

use std::sync::Arc;

use gpulore_model::{Memos, Record, Sink};
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

struct Store {
    sink: Arc<dyn Sink>,
    memos: Arc<dyn Memos>,
}

/// The default one is closed.
#[derive(Default)]
pub(crate) struct Outlet(RwLock<Option<Store>>);

impl Outlet {
    pub(crate) fn to(sink: Arc<dyn Sink>, memos: Arc<dyn Memos>) -> Self {
        Self(RwLock::new(Some(Store { sink, memos })))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.read().is_some()
    }

    pub(crate) fn record(&self, record: Record) {
        if let Some(store) = &*self.0.read() {
            store.sink.record(record);
        }
    }

    pub(crate) fn recall<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(&self.0.read().as_ref()?.memos.memo(key)?).ok()
    }

    pub(crate) fn remember(&self, key: &str, value: &impl Serialize) {
        if let (Some(store), Ok(json)) = (&*self.0.read(), serde_json::to_string(value)) {
            store.memos.set_memo(key, json);
        }
    }

    pub(crate) fn close(&self) {
        *self.0.write() = None;
    }
}

/// Keeps what it is given as a store does: a later event replaces an earlier one of the same identity.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct MemoryStore {
    events: parking_lot::Mutex<Vec<gpulore_model::Event>>,
    memos: parking_lot::Mutex<std::collections::HashMap<String, String>>,
}

#[cfg(test)]
impl MemoryStore {
    pub(crate) fn outlet(self: &Arc<Self>) -> Arc<Outlet> {
        Arc::new(Outlet::to(self.clone(), self.clone()))
    }

    /// Oldest first.
    pub(crate) fn events(&self) -> Vec<gpulore_model::Event> {
        let mut events = self.events.lock().clone();
        events.sort_by_key(|event| event.at);
        events
    }
}

#[cfg(test)]
impl Sink for MemoryStore {
    fn record(&self, record: Record) {
        if let Record::Event(_, new) = record {
            let mut events = self.events.lock();
            events.retain(|old| (old.at, old.kind, &old.reason, old.xid) != (new.at, new.kind, &new.reason, new.xid));
            events.push(new);
        }
    }
}

#[cfg(test)]
impl Memos for MemoryStore {
    fn memo(&self, key: &str) -> Option<String> {
        self.memos.lock().get(key).cloned()
    }

    fn set_memo(&self, key: &str, value: String) {
        self.memos.lock().insert(key.into(), value);
    }
}
