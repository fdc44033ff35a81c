//! Which of a region's quotas limit a rung's VMs, as Google's page "Allocation quotas" assigns them.

use serde::Deserialize;

use crate::machines::{self, Capacity};
use crate::policy::Rung;

/// Series that share the quota `CPUS`.
const SHARING_CPUS: [&str; 4] = ["e2", "f1", "g1", "n1"];
/// Series with a quota such as `C2_CPUS`. Later ones have theirs under `CPUS_PER_VM_FAMILY`.
const WITH_OWN_CPUS: [&str; 10] = ["c2", "c2d", "c3", "m1", "m2", "m3", "n2", "n2d", "t2a", "t2d"];
/// The GPUs with a quota of their own. Later ones have theirs under `GPUS_PER_GPU_FAMILY`.
const WITH_OWN_GPUS: [&str; 7] = ["A100", "A100_80GB", "L4", "P100", "P4", "T4", "V100"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Quota {
    metric: String,
    limit: f64,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Limits<'a> {
    /// The metric that allows the fewest VMs, and how many.
    pub tightest: Option<(&'a str, u64)>,
    /// Quotas that apply too, but that a region's description does not show.
    pub unseen: Vec<&'static str>,
}

pub(super) fn limits<'a>(rung: &Rung, quotas: &'a [Quota]) -> Limits<'a> {
    let named = |metric: &str| quotas.iter().find(|quota| quota.metric == metric);
    // Spot and flex-start use the ordinary quota in a project that has no preemptible one.
    let preemptible = |metric: &str| {
        let applies = matches!(rung.kind, Capacity::Spot | Capacity::FlexStart);
        named(&format!("PREEMPTIBLE_{metric}")).filter(|quota| applies && quota.limit > 0.0)
    };
    let (series, machine) = (machines::series(&rung.machine_type), &rung.machine);
    let (mut used, mut unseen) = (Vec::new(), Vec::new());
    if machine.tpu_chips > 0 {
        unseen.push("the TPU quota");
    } else if machine.gpus == 0 || series == "n1" {
        // A machine that comes with its GPUs needs no CPU quota.
        match preemptible("CPUS") {
            Some(quota) => used.push((Some(quota), machine.vcpus)),
            None if SHARING_CPUS.contains(&series) => used.push((named("CPUS"), machine.vcpus)),
            None if WITH_OWN_CPUS.contains(&series) => {
                used.push((named(&format!("{}_CPUS", series.to_uppercase())), machine.vcpus))
            }
            None => unseen.push("CPUS_PER_VM_FAMILY"),
        }
    }
    if let Some(model) = machine.gpu_model {
        let word = model.name().trim_start_matches("nvidia-").trim_start_matches("tesla-");
        let word = word.to_uppercase().replace('-', "_");
        let metric = format!("NVIDIA_{word}_GPUS");
        match preemptible(&metric) {
            Some(quota) => used.push((Some(quota), machine.gpus)),
            None if WITH_OWN_GPUS.contains(&word.trim_end_matches("_VWS")) => {
                used.push((named(&metric), machine.gpus))
            }
            None => unseen.push("GPUS_PER_GPU_FAMILY"),
        }
    } else if machine.gpus > 0 {
        unseen.push("the GPU quota");
    }
    let allows = |(quota, each): (Option<&'a Quota>, u32)| {
        // A negative limit is none.
        let quota = quota.filter(|quota| quota.limit >= 0.0)?;
        Some((quota.metric.as_str(), (quota.limit as u64).checked_div(u64::from(each))?))
    };
    Limits { tightest: used.into_iter().filter_map(allows).min_by_key(|found| found.1), unseen }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;

    #[test]
    fn each_series_is_held_to_its_own_metric_or_to_none() {
        let quotas = [
            ("CPUS", 24.0),
            ("C2_CPUS", 120.0),
            ("A2_CPUS", 0.0),
            ("PREEMPTIBLE_CPUS", 1920.0),
            ("NVIDIA_L4_GPUS", 16.0),
            ("NVIDIA_A100_80GB_GPUS", 16.0),
            ("NVIDIA_T4_GPUS", 4.0),
            ("PREEMPTIBLE_NVIDIA_L4_GPUS", 0.0),
        ];
        let quotas = quotas.map(|(metric, limit)| Quota { metric: metric.into(), limit });
        let (spot, t4) =
            ("capacity = [{ kind = 'spot' }]", "gpus = { model = 'nvidia-tesla-t4', count = 2 }");
        for (machine_type, keys, tightest, unseen) in [
            ("e2-standard-8", "", Some(("CPUS", 3)), None),
            ("c2-standard-60", "", Some(("C2_CPUS", 2)), None),
            ("h4d-standard-192", "", None, Some("CPUS_PER_VM_FAMILY")),
            ("c3d-standard-8", "", None, Some("CPUS_PER_VM_FAMILY")),
            ("h4d-standard-192", spot, Some(("PREEMPTIBLE_CPUS", 10)), None),
            ("g2-standard-48", spot, Some(("NVIDIA_L4_GPUS", 4)), None),
            ("a2-ultragpu-8g", "", Some(("NVIDIA_A100_80GB_GPUS", 2)), None),
            ("a3-highgpu-8g", "", None, Some("GPUS_PER_GPU_FAMILY")),
            ("n1-standard-4", t4, Some(("NVIDIA_T4_GPUS", 2)), None),
            ("n1-standard-16", t4, Some(("CPUS", 1)), None),
            ("ct6e-standard-4t", "", None, Some("the TPU quota")),
        ] {
            let text = format!(
                "version = 1\ncluster = 'c'\ncloud.project = 'p'\n[pool.a]\nmachine_type = '{machine_type}'\n\
                 instance_template = 't'\nzones = ['us-central1-a']\n{keys}"
            );
            let policy = Policy::parse("test".as_ref(), &text).unwrap().policy;
            let expected = Limits { tightest, unseen: unseen.into_iter().collect() };
            assert_eq!(limits(&policy.pools[0].rungs[0], &quotas), expected, "{machine_type} {keys}");
        }
    }
}
