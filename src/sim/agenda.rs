//! Things to do later. They come out by time, and then in the order in which they went in.

use std::collections::BTreeMap;

use crate::time::Time;

pub(super) struct Agenda<T> {
    items: BTreeMap<(Time, u64), T>,
    added: u64,
    next: Time,
}

impl<T> Default for Agenda<T> {
    fn default() -> Agenda<T> {
        Agenda { items: BTreeMap::new(), added: 0, next: Time::NEVER }
    }
}

impl<T> Agenda<T> {
    pub fn add(&mut self, at: Time, item: T) {
        self.added += 1;
        self.next = self.next.min(at);
        self.items.insert((at, self.added), item);
    }

    /// [`Time::NEVER`] when it is empty.
    pub fn next(&self) -> Time {
        self.next
    }

    /// The first item that is due.
    pub fn pop(&mut self, now: Time) -> Option<T> {
        if self.next > now {
            return None;
        }
        let (_, item) = self.items.pop_first()?;
        self.next = self.items.first_key_value().map_or(Time::NEVER, |((at, _), _)| *at);
        Some(item)
    }
}
