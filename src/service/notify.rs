//! Tells people of events, without ever holding up the engine.

use crate::policy::Policy;
use crate::store::journal::Entry;

#[derive(Default)]
pub(super) struct Notifier {}

impl Notifier {
    /// Called with every turn's new entries.
    pub fn consider(&mut self, _policy: &Policy, _entries: &[Entry]) {}
}
