//! List prices in USD per VM-hour in us-central1, with GPUs and bundled Local SSD, without disks or network.
//!
//! `high` figures come from Google's billing catalogue by way of the Cyclenerd project, `medium` ones from
//! copies of Google's pricing page, and `low` ones from constants in Google's GKE autoscaler.

use super::key::Key;
use super::keys::Price;
use super::kinds::Number;
use crate::machines::Capacity;

/// `None` is unknown or not sold, never free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListPrice {
    pub machine_type: &'static str,
    pub on_demand: Option<f64>,
    pub spot: Option<f64>,
    pub flex_start: Option<f64>,
    pub commit_1y: Option<f64>,
    pub commit_3y: Option<f64>,
    pub confidence: &'static str,
    pub date: &'static str,
}

/// The margin allows for a price that someone has rounded.
pub fn is_same_price(a: f64, b: f64) -> bool {
    (a - b).abs() <= a * 0.005
}

const fn row(
    machine_type: &'static str,
    prices: [Option<f64>; 5],
    confidence: &'static str,
    date: &'static str,
) -> ListPrice {
    let [on_demand, spot, flex_start, commit_1y, commit_3y] = prices;
    ListPrice { machine_type, on_demand, spot, flex_start, commit_1y, commit_3y, confidence, date }
}

#[rustfmt::skip]
const LIST: &[ListPrice] = &[
    row("h4d-standard-192", [Some(7.85328), Some(4.711968), None, None, None], "low", "2026-08-21"),
    row("h4d-highmem-192", [Some(9.62736), Some(5.776416), None, None, None], "low", "2026-08-21"),
    row("h4d-highmem-192-lssd", [Some(10.030586), Some(5.776885), None, None, None], "low", "2026-08-21"),
    row("h3-standard-88", [Some(4.9236), Some(2.68664), None, Some(4.03832), Some(2.95592)], "high", "2026-07-30"),
    row("c2-standard-60", [Some(3.13212), Some(1.4952), None, Some(1.9731), Some(1.25286)], "high", "2026-07-30"),
    row("c2d-standard-112", [Some(5.084688), Some(1.708), None, Some(3.2032), Some(2.287824)], "high", "2026-07-30"),
    row("c3-standard-176", [Some(8.870752), Some(2.1736), None, Some(5.588704), Some(3.991856)], "high", "2026-07-30"),
    row("c3d-standard-360", [Some(16.34364), Some(3.64248), None, Some(10.296), Some(7.35372)], "high", "2026-07-30"),
    row("c4d-standard-384", [Some(18.143126), Some(6.368732), None, Some(11.430197), Some(8.164394)], "high", "2026-07-30"),
    row("n2-standard-2", [Some(0.097118), Some(0.04606), None, Some(0.061182), Some(0.043706)], "high", "2026-07-30"),
    row("g2-standard-48", [Some(4.001665), Some(2.249632), None, Some(2.521049), Some(1.800749)], "high", "2026-07-30"),
    row("a2-highgpu-8g", [Some(29.38708), Some(15.42416), None, Some(18.513656), Some(10.285667)], "high", "2026-07-30"),
    row("a2-ultragpu-8g", [Some(40.550383), Some(22.07637), None, None, None], "high", "2026-07-30"),
    row("a3-highgpu-8g", [Some(88.49), Some(52.962297), Some(38.32), Some(61.383674), Some(38.864383)], "medium", "2026-10-04"),
    row("a3-megagpu-8g", [Some(93.400713), Some(55.894489), Some(40.32), Some(64.206559), Some(40.650103)], "medium", "2026-10-04"),
    row("a3-ultragpu-8g", [Some(84.806908), Some(50.874449), Some(42.4), Some(58.471933), Some(37.208421)], "medium", "2026-10-04"),
    row("a4-highgpu-8g", [None, Some(39.6336), Some(64.44), Some(88.9272), Some(56.7072)], "medium", "2026-10-04"),
];

pub fn list(machine_type: &str) -> Option<&'static ListPrice> {
    LIST.iter().find(|row| row.machine_type == machine_type)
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

impl ListPrice {
    pub fn of(&self, kind: Capacity) -> Option<f64> {
        match kind {
            Capacity::Reservation | Capacity::OnDemand => self.on_demand,
            Capacity::FlexStart => self.flex_start,
            Capacity::Spot => self.spot,
        }
    }
}
