//! Notifications: their words, their delivery, and the queue that retries them. `docs/notifications.md` is the manual.
//!
//! A webhook's URL is known only to [`deliver`], and is in no error.

mod deliver;
mod notice;
mod outbox;
mod worker;

pub use deliver::{Output, deliver, read_url};
pub use notice::Notice;
pub use worker::Worker;
