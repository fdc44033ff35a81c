//! Resource quota. Only the metrics that the cloud file lists are limited.
//!
//! Spot and flex-start VMs use preemptible quota where the region has some, and ordinary quota
//! otherwise. A VM in a reservation uses none, as the reservation already did.

use serde::Deserialize;

use super::{MachineType, Name, QuotaEntry, World, Zone};
use crate::machines::Capacity;

/// A GPU model as metrics spell it, and how the names of the machine types that have it begin.
const GPU_MODELS: &[(&str, &str)] = &[
    ("NVIDIA_L4", "g2-"),
    ("NVIDIA_A100", "a2-high"),
    ("NVIDIA_A100_80GB", "a2-ultra"),
    ("NVIDIA_H100", "a3-high"),
    ("NVIDIA_H100_MEGA", "a3-mega"),
    ("NVIDIA_H200", "a3-ultra"),
    ("NVIDIA_B200", "a4-"),
];

/// A quota metric such as `CPUS`, `C2_CPUS`, `NVIDIA_L4_GPUS` or `PREEMPTIBLE_CPUS`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Metric {
    text: String,
    gpus: bool,
    preemptible: bool,
    all_regions: bool,
    machine_type_prefix: String,
}

impl Metric {
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl Default for Metric {
    /// `CPUS`.
    fn default() -> Metric {
        let (text, machine_type_prefix) = ("CPUS".into(), String::new());
        Metric { text, gpus: false, preemptible: false, all_regions: false, machine_type_prefix }
    }
}

impl std::str::FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Metric, String> {
        let unknown = || {
            format!(
                "`{text}` is not a quota metric; write it like CPUS, C2_CPUS, NVIDIA_L4_GPUS or PREEMPTIBLE_CPUS"
            )
        };
        let core = text.trim_start_matches("PREEMPTIBLE_").trim_end_matches("_ALL_REGIONS");
        let (gpus, machine_type_prefix) = match core.rsplit_once('_').unwrap_or(("", core)) {
            ("", unit @ ("CPUS" | "GPUS")) => (unit == "GPUS", String::new()),
            (family, "CPUS") if !family.contains('_') => (false, format!("{}-", family.to_lowercase())),
            (model, "GPUS") => {
                (true, GPU_MODELS.iter().find(|row| row.0 == model).ok_or_else(unknown)?.1.into())
            }
            _ => return Err(unknown()),
        };
        let (preemptible, all_regions) = (text.starts_with("PREEMPTIBLE_"), text.ends_with("_ALL_REGIONS"));
        Ok(Metric { text: text.into(), gpus, preemptible, all_regions, machine_type_prefix })
    }
}

impl TryFrom<String> for Metric {
    type Error = String;

    fn try_from(text: String) -> Result<Metric, String> {
        text.parse()
    }
}

#[derive(Clone, Debug)]
pub struct Quota {
    pub metric: Name,
    pub region: Name,
    pub limit: u32,
    pub usage: u32,
    meaning: Metric,
}

impl<P: Clone + Default> World<P> {
    pub fn quotas(&self) -> &[Quota] {
        &self.quotas
    }

    pub(super) fn set_quota(&mut self, entry: &QuotaEntry) {
        let (metric, region) = (self.name(entry.metric.as_str()), self.name(&entry.region));
        self.quotas.retain(|quota| (quota.metric, quota.region) != (metric, region));
        self.quotas.push(Quota {
            metric,
            region,
            limit: entry.limit,
            usage: 0,
            meaning: entry.metric.clone(),
        });
        self.recount();
    }

    /// How much of a quota one VM uses.
    pub(super) fn charge(
        &self,
        quota: &Quota,
        zone: Zone,
        machine_type: MachineType,
        capacity: Capacity,
    ) -> u32 {
        let covers = |quota: &Quota| {
            (quota.meaning.all_regions || quota.region == self.region(zone))
                && self.machine_type_name(machine_type).starts_with(&quota.meaning.machine_type_prefix)
        };
        let is_preemptible = |other: &Quota| {
            other.meaning.preemptible && other.meaning.gpus == quota.meaning.gpus && covers(other)
        };
        let preemptible = matches!(capacity, Capacity::Spot | Capacity::FlexStart)
            && self.quotas.iter().any(is_preemptible);
        match self.hardware(machine_type) {
            Some(machine) if covers(quota) && quota.meaning.preemptible == preemptible => {
                if quota.meaning.gpus { machine.gpus } else { machine.vcpus }
            }
            _ => 0,
        }
    }
}
