//! Everything of ours that exists or is on its way, for a service that has no record of it.
//!
//! Requests are read before VMs, so one that ends in between shows in the later reading.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;

use super::api::Call;
use super::errors::{ApiError, Kind};
use super::instances::Instance;
use super::operations::{self, Operation, begun_since};
use super::{Attempt, Client, Inventory, Vm, names};
use crate::machines::Capacity;
use crate::provider::{Failure, VmStatus};
use crate::retry::Retry;
use crate::time::{Span, Time};

/// Listings lag by less than this.
const RECENT: Span = Span::from_mins(10);

/// By zone and name, each with the VM to assume if none can be read.
type Expected = BTreeMap<(String, String), Option<Vm>>;

impl Client {
    /// Fails if any zone of the policy cannot be read.
    pub async fn inventory(&self) -> Result<Inventory, Failure> {
        let (mut queued, mut expected) = self.group_requests().await?;
        let zones: Vec<_> = self.zones().into_iter().map(|zone| self.recent_inserts(zone)).collect();
        expected.extend(try_join_all(zones).await?.into_iter().flatten());
        let (listing, waiting) = self.list_with_queued().await?;
        self.require_reachable(&listing.unreachable)?;
        queued.extend(waiting);

        let (mut vms, cluster) = (listing.vms, &self.policy.cluster);
        // One that is listed without its address is read again too.
        vms.retain(|vm| {
            let key = (vm.zone.clone(), vm.name.clone());
            if vm.address.is_none() && expected.contains_key(&key) {
                return false;
            }
            expected.remove(&key);
            true
        });
        let calls: Vec<Call> = expected.keys().map(|(zone, name)| self.instance_call(zone, name)).collect();
        let reads: Vec<_> = calls.iter().map(|call| self.fetch::<Instance>(call)).collect();
        for (((zone, _), assumed), instance) in expected.into_iter().zip(try_join_all(reads).await?) {
            queued.extend(instance.as_ref().and_then(|instance| instance.queued_attempt(cluster, &zone)));
            vms.extend(instance.map_or(assumed, |instance| instance.into_vm(cluster, &zone)));
        }
        vms.sort_by(|a, b| (&a.name, &a.zone).cmp(&(&b.name, &b.zone)));
        queued.sort_by_key(|attempt| attempt.serial);
        queued.dedup_by_key(|attempt| attempt.serial);
        Ok(Inventory { vms, queued })
    }

    fn require_reachable(&self, unreachable: &[String]) -> Result<(), ApiError> {
        match self.zones().into_iter().find(|zone| unreachable.iter().any(|other| other == zone)) {
            Some(zone) => {
                Err(ApiError::new(Kind::Unreachable, format!("Compute Engine cannot reach {zone}")))
            }
            None => Ok(()),
        }
    }

    /// The open requests of our groups, and the VMs that the others may have made.
    async fn group_requests(&self) -> Result<(Vec<Attempt>, Expected), ApiError> {
        let (groups, unreachable) = self.list_groups().await?;
        self.require_reachable(&unreachable)?;
        let lists: Vec<_> = groups.iter().map(|group| self.list_requests(group)).collect();
        let (mut queued, mut expected) = (Vec::new(), Expected::new());
        for (group, requests) in groups.iter().zip(try_join_all(lists).await?) {
            for request in requests {
                let names = request.instances.iter().map(|instance| instance.name.clone());
                if request.is_open() {
                    queued.push(Attempt {
                        serial: group.serial,
                        pool: group.pool.clone(),
                        zone: group.zone.clone(),
                        capacity: Capacity::FlexStart,
                        names: names.collect(),
                        sent_at: request.creation_timestamp.unwrap_or_else(Time::now),
                    });
                } else if group.group.target_size > 0 {
                    expected.extend(names.map(|name| ((group.zone.clone(), name), None)));
                }
            }
        }
        Ok((queued, expected))
    }

    async fn recent_inserts(&self, zone: &str) -> Result<Expected, ApiError> {
        let list = |filter: String| {
            let call = Call::list(self.zone_path(zone, "operations")).with("filter", filter);
            self.list_all::<Operation>(call, operations::FIELDS)
        };
        let mut retry = Retry::new(self.shared.options.retry_outage_for);
        let operations = loop {
            let mut operations = list("status != \"DONE\"".to_owned()).await?;
            operations
                .extend(list(begun_since(Time::now() - RECENT) + " AND (operationType = \"insert\")").await?);
            let inserts = operations.iter().filter(|operation| operation.operation_type == "insert");
            let named: BTreeSet<&str> = inserts.map(|insert| insert.operation_group_id.as_str()).collect();
            let nameless = operations.iter().any(|operation| {
                operation.operation_type == "bulkInsert"
                    && !named.contains(operation.operation_group_id.as_str())
            });
            if !nameless || !retry.pause().await {
                break operations;
            }
        };
        // An operation that is in both lists is as the later one says.
        let latest: BTreeMap<&str, &Operation> =
            operations.iter().map(|one| (one.name.as_str(), one)).collect();
        let mut expected = Expected::new();
        for insert in latest.into_values().filter(|operation| operation.operation_type == "insert") {
            let Some(name) = names::after(&insert.target_link, "instances") else { continue };
            let Some(pool) = names::pool_of_node(&self.policy, name) else { continue };
            if insert.error().is_some() {
                continue;
            }
            let assumed = expected.entry((zone.to_owned(), name.to_owned())).or_default();
            if !insert.is_done() {
                // How it is bought is a guess until a reading shows the VM.
                *assumed = Some(Vm {
                    name: name.to_owned(),
                    zone: zone.to_owned(),
                    id: insert.target_id.0,
                    status: VmStatus::Starting,
                    address: None,
                    capacity: pool.rungs.first().map_or(Capacity::OnDemand, |rung| rung.kind),
                    rung: None,
                    reservation: None,
                    placement: None,
                    machine_type: pool.machine_type.clone(),
                    created_at: insert.insert_time.unwrap_or_else(Time::now),
                    started_at: None,
                    expires_at: None,
                    block: None,
                    maintenance: None,
                    template: None,
                });
            }
        }
        Ok(expected)
    }
}
