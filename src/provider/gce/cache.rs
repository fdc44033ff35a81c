//! Readings that a create needs, kept so that it does not wait for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const FRESH_FOR: Duration = Duration::from_secs(60);

pub(super) struct Cache<K, V>(Mutex<BTreeMap<K, (Instant, Arc<V>)>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Cache(Mutex::default())
    }
}

impl<K: Ord, V> Cache<K, V> {
    /// The reading, and whether this caller should refresh it. Only one a minute is told to.
    pub fn get(&self, key: &K) -> Option<(Arc<V>, bool)> {
        let mut entries = self.0.lock().expect("no holder panics");
        let (since, value) = entries.get_mut(key)?;
        let stale = since.elapsed() > FRESH_FOR;
        if stale {
            *since = Instant::now();
        }
        Some((value.clone(), stale))
    }

    pub fn put(&self, key: K, value: V) -> Arc<V> {
        let value = Arc::new(value);
        self.0.lock().expect("no holder panics").insert(key, (Instant::now(), value.clone()));
        value
    }

    pub fn forget(&self, key: &K) {
        self.0.lock().expect("no holder panics").remove(key);
    }
}
