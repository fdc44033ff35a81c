//! The API of a region: its placement and workload policies, and its quotas.

use std::sync::Arc;

use serde_json::{Value, json};

use super::call::Call;
use super::cloud::Payload;
use super::errors::{Problem, Reply};
use super::listing::Row;
use super::shapes;
use super::wire::{Object, Wanted};
use crate::world::{Kind, Name, Placement, Policy, Scope};

/// A region shows only older metrics. Quota for newer families, such as H4D, binds unseen.
#[rustfmt::skip]
const SHOWN_METRICS: &[&str] = &[
    "CPUS", "A2_CPUS", "C2_CPUS", "C2D_CPUS", "C3_CPUS", "E2_CPUS", "N2_CPUS", "N2D_CPUS", "PREEMPTIBLE_CPUS",
    "NVIDIA_A100_GPUS", "NVIDIA_A100_80GB_GPUS", "NVIDIA_L4_GPUS", "PREEMPTIBLE_NVIDIA_A100_GPUS",
    "PREEMPTIBLE_NVIDIA_A100_80GB_GPUS", "PREEMPTIBLE_NVIDIA_H100_GPUS", "PREEMPTIBLE_NVIDIA_L4_GPUS",
];

fn read_placement(body: &Value) -> Result<Placement, Problem> {
    let (group, workload) = (&body["groupPlacementPolicy"], &body["workloadPolicy"]);
    if group["collocation"] == "COLLOCATED" && workload.is_null() {
        Ok(Placement {
            max_distance: group["maxDistance"].as_i64().map(|distance| distance.try_into().unwrap_or(0)),
            vm_count: group["vmCount"].as_i64().map(|count| count.try_into().unwrap_or(0)),
            workload: false,
        })
    } else if workload["type"] == "HIGH_THROUGHPUT" && group.is_null() {
        let mut distances = (1..).zip(["SUBBLOCK", "BLOCK", "CLUSTER"]);
        let max_distance =
            distances.find(|(_, name)| workload["maxTopologyDistance"] == *name).map(|pair| pair.0);
        Ok(Placement { max_distance, vm_count: None, workload: true })
    } else {
        let why = "Give either a COLLOCATED groupPlacementPolicy or a HIGH_THROUGHPUT workloadPolicy.";
        Err(Problem::invalid("resource", "", why))
    }
}

impl Call<'_> {
    pub fn insert_policy(&mut self, region: Name) -> Reply {
        let body = self.body(if self.beta { &shapes::BETA_POLICY } else { &shapes::POLICY })?;
        let (name, placement) = (self.new_name(&body)?, read_placement(&body)?);
        self.mutate(|world, now, id| world.create_policy(now, (region, name), placement, Arc::new(body), id))
    }

    pub fn delete_policy(&mut self, region: Name, name: &str) -> Reply {
        let name = self.name("resourcePolicy", name)?;
        self.mutate(|world, now, id| world.delete_policy(now, (region, name), id))
    }

    pub fn get_policy(&mut self, region: Name, name: &str) -> Reply {
        let name = self.name("resourcePolicy", name)?;
        Ok(self.policy_view(self.world.policy(region, name).map_err(|refusal| self.refuse(refusal))?, None))
    }

    pub fn list_policies(&self) -> Reply {
        let rows =
            self.world.policies().map(|item| Row { id: item.id, scope: Scope::Region(item.region), item });
        self.list("resourcePolicy", rows, |policy, wanted| self.policy_view(policy, wanted))
    }

    fn policy_view(&self, policy: &Policy<Payload>, wanted: Wanted) -> Value {
        let (scope, placement) = (Scope::Region(policy.region), policy.placement);
        let group = Object::new(None)
            .put("collocation", || "COLLOCATED")
            .put("vmCount", || placement.vm_count)
            .put("maxDistance", || placement.max_distance.filter(|_| self.beta))
            .done();
        Object::new(wanted)
            .resource("resourcePolicy", policy.id, self.world.text(policy.name), policy.created)
            .put("region", || self.scope_link(scope))
            .put("selfLink", || self.link(scope, Kind::Policy, policy.name))
            .put("status", || "READY")
            .put("groupPlacementPolicy", || (!placement.workload).then_some(group))
            .rest(&policy.payload)
            .done()
    }

    pub fn region_view(&self, region: Name) -> Value {
        let quotas = self.world.quotas().iter().filter_map(|quota| {
            let metric = self.world.text(quota.metric);
            let shown = quota.region == region && SHOWN_METRICS.contains(&metric);
            shown.then(|| json!({"metric": metric, "limit": f64::from(quota.limit), "usage": f64::from(quota.usage)}))
        });
        json!({
            "kind": "compute#region",
            "name": self.world.text(region),
            "status": "UP",
            "selfLink": self.scope_link(self.scope),
            "quotas": quotas.collect::<Vec<_>>(),
        })
    }
}
