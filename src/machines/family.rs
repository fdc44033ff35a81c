//! What Google sells and allows for a machine type: kinds of capacity, live migration and placement.

use super::Capacity;
use super::types::{predefined, series, sibling};

/// Series that take no compact placement policy. Nor does any TPU type.
const UNPLACED: [&str; 9] = ["e2", "f1", "g1", "m1", "m2", "m3", "n1", "t2a", "t2d"];

/// What Google sells for a machine type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family {
    /// For N1, only with GPUs attached.
    pub flex_start: bool,
    pub on_demand: bool,
    /// False if the VM must stop for host maintenance.
    pub live_migrates: bool,
    /// The tightest `maxDistance` that a compact placement policy may ask for.
    pub min_distance: u8,
    pub(crate) is_arm: bool,
    pub(crate) has_tpus: bool,
    pub(crate) takes_placement: bool,
    /// The values that a placement policy's `maxDistance` may have.
    pub(crate) distances: &'static [u8],
    /// An instance group of its flex-start VMs can have a workload policy.
    pub(crate) places_flex_groups: bool,
}

/// What is sold for a machine type, or `None` if we do not know its series.
pub fn family(machine_type: &str) -> Option<Family> {
    let row = predefined(machine_type).or_else(|| sibling(machine_type))?;
    let (series, has_tpus) = (series(machine_type), row.machine.tpu_chips > 0);
    let is = |start: &str| machine_type.starts_with(start);
    let distances: &[u8] = match series {
        "n2" | "n2d" => &[],
        "a3" if is("a3-ultra") => &[2],
        "a3" if is("a3-high") || is("a3-mega") => &[2, 3],
        "a4" => &[2, 3],
        _ => &[1, 2, 3],
    };
    let is_scarce = series == "a4" || is("a3-ultra");
    Some(Family {
        flex_start: matches!(series, "h4d" | "n1") || has_tpus || (row.machine.gpus > 0 && series != "a4x"),
        on_demand: !is_scarce && series != "a4x",
        live_migrates: row.live_migrates && !machine_type.ends_with("-metal"),
        min_distance: distances.first().copied().unwrap_or(3),
        is_arm: row.is_arm,
        has_tpus,
        takes_placement: !has_tpus && !UNPLACED.contains(&series),
        distances,
        places_flex_groups: is_scarce || series == "h4d",
    })
}

/// Why Google would refuse to place some VMs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unplaceable {
    Tpu,
    Series,
    FlexStart,
    /// With the distances that it would take.
    Distance(&'static [u8]),
}

/// Whether several VMs of one request can be placed. A series that we do not know is left for the API to judge.
pub(crate) fn check_placement(
    machine_type: &str,
    kind: Capacity,
    max_distance: Option<u8>,
) -> Result<(), Unplaceable> {
    let Some(family) = family(machine_type) else { return Ok(()) };
    match max_distance {
        _ if family.has_tpus => Err(Unplaceable::Tpu),
        _ if !family.takes_placement => Err(Unplaceable::Series),
        _ if kind == Capacity::FlexStart && !family.places_flex_groups => Err(Unplaceable::FlexStart),
        Some(distance) if !family.distances.contains(&distance) => {
            Err(Unplaceable::Distance(family.distances))
        }
        _ => Ok(()),
    }
}

/// Whether a group of flex-start VMs is known to take a workload policy.
pub(crate) fn takes_workload_policy(machine_type: &str) -> bool {
    family(machine_type).is_some_and(|family| family.places_flex_groups)
}

/// How many VMs one compact placement policy holds at a `maxDistance`.
pub fn placement_limit(machine_type: &str, max_distance: Option<u8>) -> u32 {
    match max_distance {
        Some(1) => 22,
        Some(2) if machine_type.starts_with("a3-") => 256,
        Some(2) => 150,
        _ => 1500,
    }
}
