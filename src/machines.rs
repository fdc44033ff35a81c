//! Facts about Compute Engine machine types and the ways to buy them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a VM is bought.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Capacity {
    Reservation,
    FlexStart,
    Spot,
    OnDemand,
}

impl Capacity {
    pub const ALL: [Capacity; 4] = [Self::Reservation, Self::FlexStart, Self::Spot, Self::OnDemand];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reservation => "reservation",
            Self::FlexStart => "flex-start",
            Self::Spot => "spot",
            Self::OnDemand => "on-demand",
        }
    }

    pub fn from_name(name: &str) -> Option<Capacity> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A machine type's hardware, with simultaneous multithreading as Google ships it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub vcpus: u32,
    pub memory_mib: u64,
    pub threads_per_core: u32,
    pub gpus: u32,
    /// Bundled 375 GiB Local SSDs.
    pub local_ssds: u32,
}

/// What Google sells for a machine family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Family {
    pub flex_start: bool,
    pub on_demand: bool,
    /// False if the VM must stop for host maintenance.
    pub live_migrates: bool,
    /// The tightest `maxDistance` that a compact placement policy may ask for.
    pub min_distance: u8,
}

/// Name, vCPUs, GiB, threads per core, GPUs, Local SSDs.
const FIXED: &[(&str, u32, u64, u32, u32, u32)] = &[
    ("h4d-standard-192", 192, 720, 1, 0, 0),
    ("h4d-highmem-192", 192, 1488, 1, 0, 0),
    ("h4d-highmem-192-lssd", 192, 1488, 1, 0, 10),
    ("h4d-megamem-192", 192, 3024, 1, 0, 0),
    ("h4d-megamem-192-lssd", 192, 3024, 1, 0, 32),
    ("h3-standard-88", 88, 352, 1, 0, 0),
    ("c4d-standard-384", 384, 1488, 2, 0, 0),
    ("g2-standard-4", 4, 16, 2, 1, 0),
    ("g2-standard-8", 8, 32, 2, 1, 0),
    ("g2-standard-12", 12, 48, 2, 1, 0),
    ("g2-standard-16", 16, 64, 2, 1, 0),
    ("g2-standard-24", 24, 96, 2, 2, 0),
    ("g2-standard-32", 32, 128, 2, 1, 0),
    ("g2-standard-48", 48, 192, 2, 4, 0),
    ("g2-standard-96", 96, 384, 2, 8, 0),
    ("a2-highgpu-1g", 12, 85, 2, 1, 0),
    ("a2-highgpu-2g", 24, 170, 2, 2, 0),
    ("a2-highgpu-4g", 48, 340, 2, 4, 0),
    ("a2-highgpu-8g", 96, 680, 2, 8, 0),
    ("a2-ultragpu-1g", 12, 170, 2, 1, 1),
    ("a2-ultragpu-2g", 24, 340, 2, 2, 2),
    ("a2-ultragpu-4g", 48, 680, 2, 4, 4),
    ("a2-ultragpu-8g", 96, 1360, 2, 8, 8),
    ("a3-highgpu-8g", 208, 1872, 2, 8, 16),
    ("a3-megagpu-8g", 208, 1872, 2, 8, 16),
    ("a3-ultragpu-8g", 224, 2952, 2, 8, 32),
    ("a4-highgpu-8g", 224, 3968, 2, 8, 32),
];

const N2: &[u32] = &[2, 4, 8, 16, 32, 48, 64, 80, 96];
const C2D: &[u32] = &[2, 4, 8, 16, 32, 56, 112];
const C3: &[u32] = &[4, 8, 22, 44, 88, 176];
const C3D: &[u32] = &[4, 8, 16, 30, 60, 90, 180, 360];

/// Series whose memory is proportional to the vCPU count: prefix, GiB per vCPU, sizes sold.
const SERIES: &[(&str, u64, &[u32])] = &[
    ("e2-standard", 4, &[2, 4, 8, 16, 32]),
    ("n2-standard", 4, &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128]),
    ("n2-highmem", 8, N2),
    ("n2-highcpu", 1, N2),
    ("n2d-standard", 4, &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 224]),
    ("c2-standard", 4, &[4, 8, 16, 30, 60]),
    ("c2d-standard", 4, C2D),
    ("c2d-highcpu", 2, C2D),
    ("c2d-highmem", 8, C2D),
    ("c3-standard", 4, C3),
    ("c3-highcpu", 2, C3),
    ("c3-highmem", 8, C3),
    ("c3d-standard", 4, C3D),
    ("c3d-highmem", 8, C3D),
];

/// The hardware of a built-in machine type.
pub fn machine(name: &str) -> Option<Machine> {
    if let Some(&(_, vcpus, gib, threads_per_core, gpus, local_ssds)) = FIXED.iter().find(|row| row.0 == name)
    {
        return Some(Machine { vcpus, memory_mib: gib * 1024, threads_per_core, gpus, local_ssds });
    }
    let (prefix, size) = name.rsplit_once('-')?;
    let &(_, gib_per_vcpu, sizes) = SERIES.iter().find(|row| row.0 == prefix)?;
    let &vcpus = sizes.iter().find(|vcpus| vcpus.to_string() == size)?;
    let memory_mib = u64::from(vcpus) * gib_per_vcpu * 1024;
    Some(Machine { vcpus, memory_mib, threads_per_core: 2, gpus: 0, local_ssds: 0 })
}

/// Every built-in machine type.
pub fn names() -> impl Iterator<Item = String> {
    let series =
        SERIES.iter().flat_map(|(prefix, _, sizes)| sizes.iter().map(move |size| format!("{prefix}-{size}")));
    FIXED.iter().map(|row| row.0.to_owned()).chain(series)
}

/// What is sold for a machine type's family, or `None` if we do not know the family.
pub fn family(machine_type: &str) -> Option<Family> {
    let plain = Family { flex_start: false, on_demand: true, live_migrates: true, min_distance: 1 };
    let scarce = Family { flex_start: true, live_migrates: false, ..plain };
    Some(match machine_type.split('-').next()? {
        "a4" => Family { on_demand: false, min_distance: 2, ..scarce },
        "a3" if machine_type.starts_with("a3-ultra") => {
            Family { on_demand: false, min_distance: 2, ..scarce }
        }
        "h4d" | "a2" | "a3" | "g2" => scarce,
        "h3" => Family { live_migrates: false, ..plain },
        "e2" | "n2" | "n2d" | "c2" | "c2d" | "c3" | "c3d" | "c4d" => plain,
        _ => return None,
    })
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

/// Whether a group of flex-start VMs may have a workload policy. Only A4, A3 Ultra and H4D may.
pub(crate) fn takes_workload_policy(machine_type: &str) -> bool {
    ["a4-", "a3-ultragpu-", "h4d-"].iter().any(|series| machine_type.starts_with(series))
}

/// `us-central1` for `us-central1-a`.
pub fn region_of(zone: &str) -> &str {
    zone.rsplit_once('-').map_or(zone, |(region, _)| region)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_type_has_hardware_and_a_family() {
        for name in names() {
            assert!(machine(&name).is_some() && family(&name).is_some(), "{name}");
        }
    }

    #[test]
    fn a_size_that_is_not_sold_is_unknown() {
        assert_eq!(machine("c2-standard-60").map(|m| m.memory_mib), Some(240 * 1024));
        assert_eq!(machine("c2-standard-61"), None);
        assert_eq!(machine("c2-standard-060"), None);
    }
}
