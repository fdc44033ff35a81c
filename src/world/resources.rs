//! Instance templates and placement policies. Neither can be deleted while it is in use.

use super::refusal::require;
use super::{
    Kind, Name, Operation, OperationId, Provisioning, Refusal, RequestId, Scope, Spec, Topology, Verb, VmId,
    World, Zone,
};
use crate::machines;
use crate::time::Time;

/// Hosts in a sub-block.
const SUB_BLOCK_SIZE: u32 = 22;

#[derive(Clone, Debug)]
pub struct Template<P> {
    pub id: u64,
    /// Unique across scopes, so a regional template's name should include its region.
    pub name: Name,
    pub scope: Scope,
    pub spec: Spec,
    pub payload: P,
    pub created: Time,
    /// It was there from the start, so it is not a leak.
    pub original: bool,
    ready: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// 1 is a sub-block, 2 a block, 3 a cluster.
    pub max_distance: Option<u8>,
    /// Demands exactly this many VMs.
    pub vm_count: Option<u32>,
    /// A workload policy, which only groups can use, and they no other.
    pub workload: bool,
}

#[derive(Clone, Debug)]
pub struct Policy<P> {
    pub id: u64,
    pub region: Name,
    pub name: Name,
    pub placement: Placement,
    pub payload: P,
    pub created: Time,
    /// It belongs to a reservation.
    pub original: bool,
    pub members: u32,
    ready: Time,
}

/// What exists beyond the world's starting state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leaks {
    pub vms: usize,
    pub groups: usize,
    pub open_requests: usize,
    pub templates: usize,
    pub policies: usize,
}

impl<P: Clone + Default> World<P> {
    pub fn leaks(&self) -> Leaks {
        Leaks {
            vms: self.vm_count(),
            groups: self.groups.len(),
            open_requests: self.groups().map(|group| group.open_requests().count()).sum(),
            templates: self.templates().filter(|template| !template.original).count(),
            policies: self.policies().filter(|policy| !policy.original).count(),
        }
    }

    pub fn template(&self, name: Name) -> Result<&Template<P>, Refusal> {
        self.templates.get(&name).ok_or(Refusal::NotFound(Kind::Template, name))
    }

    /// A template that VMs and groups can be made from.
    pub fn ready_template(&self, now: Time, name: Name) -> Result<&Template<P>, Refusal> {
        let template = self.template(name)?;
        if now < template.ready { Err(Refusal::NotReady(Kind::Template, name)) } else { Ok(template) }
    }

    pub fn templates(&self) -> impl Iterator<Item = &Template<P>> {
        self.templates.values()
    }

    /// Adds a template that the site made beforehand.
    pub fn add_original_template(&mut self, now: Time, (scope, name): (Scope, Name), spec: Spec, payload: P) {
        let id = self.next_id();
        self.templates.insert(
            name,
            Template { id, name, scope, spec, payload, created: now, original: true, ready: now },
        );
    }

    pub fn create_template(
        &mut self,
        now: Time,
        (scope, name): (Scope, Name),
        spec: Spec,
        payload: P,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, scope, request_id, |world| {
            if world.templates.contains_key(&name) {
                return Err(Refusal::Exists(Kind::Template, name));
            }
            let (id, ready) = (world.next_id(), world.shortly(now));
            world.templates.insert(
                name,
                Template { id, name, scope, spec, payload, created: now, original: false, ready },
            );
            Ok(world.operate(Operation::new(now, scope, Verb::Insert, Some((Kind::Template, name))), ready))
        })
    }

    pub fn delete_template(
        &mut self,
        now: Time,
        (scope, name): (Scope, Name),
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        self.mutate(now, scope, request_id, |world| {
            world.ready_template(now, name)?;
            if world.groups().any(|group| group.template == name) {
                return Err(Refusal::InUse(Kind::Template, name));
            }
            world.templates.remove(&name);
            let ends = world.shortly(now);
            Ok(world.operate(Operation::new(now, scope, Verb::Delete, Some((Kind::Template, name))), ends))
        })
    }

    pub fn policy(&self, region: Name, name: Name) -> Result<&Policy<P>, Refusal> {
        self.policies.get(&(region, name)).ok_or(Refusal::NotFound(Kind::Policy, name))
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy<P>> {
        self.policies.values()
    }

    pub(super) fn add_original_policy(&mut self, now: Time, region: Name, name: Name) {
        let (id, (placement, payload)) = (self.next_id(), Default::default());
        let policy = Policy {
            id,
            region,
            name,
            placement,
            payload,
            created: now,
            original: true,
            members: 0,
            ready: now,
        };
        self.policies.insert((region, name), policy);
    }

    pub fn create_policy(
        &mut self,
        now: Time,
        (region, name): (Name, Name),
        placement: Placement,
        payload: P,
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        let scope = Scope::Region(region);
        self.mutate(now, scope, request_id, |world| {
            let distance = placement.max_distance.unwrap_or(3);
            require((1..=3).contains(&distance), "groupPlacementPolicy.maxDistance", "Must be 1, 2 or 3.")?;
            if world.policy(region, name).is_ok() {
                return Err(Refusal::Exists(Kind::Policy, name));
            }
            let (id, ready) = (world.next_id(), world.shortly(now));
            let policy = Policy {
                id,
                region,
                name,
                placement,
                payload,
                created: now,
                original: false,
                members: 0,
                ready,
            };
            world.policies.insert((region, name), policy);
            Ok(world.operate(Operation::new(now, scope, Verb::Insert, Some((Kind::Policy, name))), ready))
        })
    }

    pub fn delete_policy(
        &mut self,
        now: Time,
        (region, name): (Name, Name),
        request_id: RequestId,
    ) -> Result<OperationId, Refusal> {
        let scope = Scope::Region(region);
        self.mutate(now, scope, request_id, |world| {
            let policy = world.ready_policy(now, region, name)?;
            let grouped = || {
                world
                    .groups()
                    .any(|group| (world.region(group.zone), group.placement) == (region, Some(name)))
            };
            if policy.members > 0 || policy.original || grouped() {
                return Err(Refusal::InUse(Kind::Policy, name));
            }
            world.policies.remove(&(region, name));
            let ends = world.shortly(now);
            Ok(world.operate(Operation::new(now, scope, Verb::Delete, Some((Kind::Policy, name))), ends))
        })
    }

    fn ready_policy(&self, now: Time, region: Name, name: Name) -> Result<&Policy<P>, Refusal> {
        let policy = self.policy(region, name)?;
        if now < policy.ready { Err(Refusal::NotReady(Kind::Policy, name)) } else { Ok(policy) }
    }

    /// Whether `count` more VMs may join the spec's policy.
    pub(super) fn check_placement(
        &self,
        now: Time,
        zone: Zone,
        spec: &Spec,
        count: u32,
        in_group: bool,
    ) -> Result<(), Refusal> {
        const FIELD: &str = "resourcePolicies";
        let Some(name) = spec.placement else { return Ok(()) };
        let Policy { placement, members, .. } = *self.ready_policy(now, self.region(zone), name)?;
        let why =
            "Managed instance groups take workload policies, and instances take group placement policies.";
        require(placement.workload == in_group, FIELD, why)?;
        let distance = placement.max_distance.unwrap_or(3);
        let family = self.names.machine(spec.machine_type).family;
        let why = "This machine type does not support compact placement policies.";
        require(family.is_none_or(|family| family.takes_placement), FIELD, why)?;
        let is_flex_group = in_group && spec.provisioning == Provisioning::FlexStart;
        let why = "This machine type does not support workload policies with FLEX_START.";
        require(!is_flex_group || family.is_none_or(|family| family.places_flex_groups), FIELD, why)?;
        let allowed =
            family.zip(placement.max_distance).is_none_or(|(family, max)| family.distances.contains(&max));
        require(allowed, FIELD, "The policy's maximum distance is not supported for this machine type.")?;
        let why = "A maximum distance of 1 or 2 requires onHostMaintenance TERMINATE.";
        require(distance == 3 || spec.stops_for_maintenance, FIELD, why)?;
        let limit =
            machines::placement_limit(self.machine_type_name(spec.machine_type), placement.max_distance);
        require(members + count <= limit, FIELD, "The placement policy cannot hold this many instances.")?;
        let exact = placement.vm_count.is_none_or(|exactly| members + count == exactly);
        require(exact, FIELD, "The number of instances must equal the placement policy's vmCount.")
    }

    pub(super) fn join_placement(&mut self, zone: Zone, spec: &Spec, vm: VmId) -> Option<Topology> {
        let key = (self.region(zone), spec.placement?);
        let policy = self.policies.get_mut(&key)?;
        let sub_block = policy.members / SUB_BLOCK_SIZE;
        policy.members += 1;
        Some(Topology { block: policy.id, sub_block, host: vm.0 })
    }

    pub(super) fn leave_placement(&mut self, zone: Zone, spec: &Spec) {
        let region = self.region(zone);
        if let Some(policy) = spec.placement.and_then(|name| self.policies.get_mut(&(region, name))) {
            policy.members -= 1;
        }
    }
}
