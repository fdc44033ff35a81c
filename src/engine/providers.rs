//! What is known of each provider. One that is unread or unreachable holds up only the rungs that need it.

use super::Engine;
use super::capacity::Collection;
use super::fleet::{LocationId, index_by};
use crate::provider::ProviderId;
use crate::time::Time;

#[derive(Debug)]
pub(super) struct ProviderState {
    pub name: String,
    /// We know all its instances and requests, so it may be asked for more.
    pub has_inventory: bool,
    /// The latest call to it failed.
    pub unreachable: bool,
    /// When the last two listings of all its locations began, the earlier first.
    complete_listings: [Option<Time>; 2],
    pub collection: Collection,
}
index_by!(ProviderId, ProviderState);

impl ProviderState {
    pub fn new(name: String) -> ProviderState {
        let collection = Collection::default();
        ProviderState {
            name,
            has_inventory: false,
            unreachable: false,
            complete_listings: [None; 2],
            collection,
        }
    }

    pub fn count_listing(&mut self, as_of: Time, unreachable: &[LocationId]) {
        let [_, latest] = self.complete_listings;
        self.complete_listings = if unreachable.is_empty() { [latest, Some(as_of)] } else { [None; 2] };
    }
}

impl Engine {
    pub fn provider_ids(&self) -> impl Iterator<Item = ProviderId> + use<> {
        (0..self.providers.len() as u8).map(ProviderId)
    }

    pub fn provider_name(&self, provider: ProviderId) -> &str {
        &self.providers[provider].name
    }

    pub fn has_inventory(&self, provider: ProviderId) -> bool {
        self.providers[provider].has_inventory
    }

    pub(super) fn set_reachable(&mut self, provider: ProviderId, reachable: bool) {
        if std::mem::replace(&mut self.providers[provider].unreachable, !reachable) == reachable {
            self.reconsider_demands();
            self.pool_ids().for_each(|pool| self.mark_pool_dirty(pool));
        }
    }

    /// Whether every provider has given two complete listings since then. One listing may lag, and a node may run at
    /// a provider that its ladder no longer names.
    pub(super) fn is_listed_twice_since(&self, since: Time) -> bool {
        self.providers
            .iter()
            .all(|provider| provider.complete_listings[0].is_some_and(|as_of| as_of >= since))
    }

    pub(super) fn has_unread_provider(&self) -> bool {
        self.providers.iter().any(|provider| !provider.has_inventory)
    }
}
