//! What each rung costs: the site's own price, or else the list price of each zone's region.

use super::key::Key;
use super::keys::{self, Price};
use super::kinds::Number;
use super::table::Table;
use super::{Pool, Rung};
use crate::machines::prices::{self, ListPrice};
use crate::machines::{Capacity, region_of};

/// The margin allows for a price that someone has rounded.
pub fn is_same_price(a: f64, b: f64) -> bool {
    (a - b).abs() <= a * 0.005
}

/// The key that sets this kind's price in a pool's `price` table.
pub fn key(kind: Capacity) -> &'static str {
    price_key(kind).name
}

pub(super) fn price_key(kind: Capacity) -> Key<Price, Number> {
    match kind {
        Capacity::Reservation => Price::reservation,
        Capacity::FlexStart => Price::flex_start,
        Capacity::Spot => Price::spot,
        Capacity::OnDemand => Price::on_demand,
    }
}

impl Rung {
    /// USD per VM-hour in a zone. `None` is unknown, never free.
    pub(crate) fn price_in(&self, zone: &str) -> Option<f64> {
        let region = region_of(zone);
        let is_first =
            self.price.is_some() && self.zones.first().is_some_and(|first| region_of(first) == region);
        if !self.is_list_priced || is_first {
            self.price
        } else {
            Some(self.list_price(region)?.usd_per_hour)
        }
    }

    /// That of its most expensive zone.
    pub(crate) fn highest_price(&self) -> Option<f64> {
        self.zones.iter().try_fold(0.0, |most, zone| Some(self.price_in(zone)?.max(most)))
    }

    /// `None` also if the policy states a price. It may be another region's, and then says so.
    pub(crate) fn list_price<'a>(&self, region: &'a str) -> Option<ListPrice<'a>> {
        self.is_list_priced
            .then(|| prices::nearest(&self.machine_type, &self.machine, region, self.kind.into()))?
    }

    /// In the order of its zones, each once.
    pub(crate) fn regions(&self) -> Vec<&str> {
        let mut regions = Vec::new();
        for region in self.zones.iter().map(|zone| region_of(zone)) {
            regions.extend((!regions.contains(&region)).then_some(region));
        }
        regions
    }
}

impl Pool {
    /// The rungs that have no price, one for each kind of capacity and machine type.
    pub(crate) fn unpriced_rungs(&self) -> Vec<&Rung> {
        let mut found: Vec<&Rung> = Vec::new();
        for rung in self.rungs.iter().filter(|rung| rung.price.is_none()) {
            let is_alike =
                |other: &&Rung| (other.kind, &other.machine_type) == (rung.kind, &rung.machine_type);
            found.extend((!found.iter().any(is_alike)).then_some(rung));
        }
        found
    }

    /// Each use of one region's list price for another, with how to end it.
    pub(crate) fn stand_in_prices(&self) -> Vec<(String, String)> {
        let mut found = Vec::new();
        for rung in &self.rungs {
            for region in rung.regions() {
                let Some(list) = rung.list_price(region).filter(|list| list.region != region) else {
                    continue;
                };
                let cause = format!(
                    "has no {} list price for {} in {region}, so its costs use that of {}",
                    rung.kind, rung.machine_type, list.region
                );
                let cure = match prices::knows_region(region) {
                    true => self.how_to_price(rung),
                    false => format!(
                        "check the spelling of {region}; if it is a new region, {}",
                        self.how_to_price(rung)
                    ),
                };
                let finding = (cause, cure);
                found.extend((!found.contains(&finding)).then_some(finding));
            }
        }
        found
    }

    /// The pool's `price` table holds only for the pool's own machine.
    pub(crate) fn how_to_price(&self, rung: &Rung) -> String {
        match rung.machine_type == self.machine_type {
            true => format!("set price = {{ {} = … }} in [pool.{}]", key(rung.kind), self.name),
            false => format!("set `price` on that entry of `capacity` in [pool.{}]", self.name),
        }
    }
}

/// Prices the rungs that have no price of their own. `stated` is the pool's `price` table.
pub(super) fn complete(pool: &mut Pool, stated: &[(Capacity, Option<f64>)], table: &Table<'_, keys::Pool>) {
    let stated = |kind| stated.iter().find(|entry| entry.0 == kind).and_then(|entry| entry.1);
    for rung in &mut pool.rungs {
        // Without a discount, a reservation is billed at the on-demand rate.
        let fallback = if rung.kind == Capacity::Reservation { Capacity::OnDemand } else { rung.kind };
        let of_pool =
            stated(rung.kind).or(stated(fallback)).filter(|_| rung.machine_type == pool.machine_type);
        rung.price = rung.price.or(of_pool);
        rung.is_list_priced = rung.price.is_none();
        if rung.is_list_priced {
            let listed = rung.regions().into_iter().map(|region| Some(rung.list_price(region)?.usd_per_hour));
            rung.price = listed.collect::<Option<Vec<f64>>>().and_then(|all| all.first().copied());
        }
    }
    pool.stand_in_prices().into_iter().for_each(|(cause, cure)| table.warn(cause, cure));
}
