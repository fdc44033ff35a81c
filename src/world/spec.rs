//! What a VM is made from, after template and overrides are merged, and which mixtures are refused.

use super::refusal::require;
use super::{MachineType, Name, Refusal, World, Zone};
use crate::machines::Capacity;
use crate::time::Span;

const MIN_FLEX_RUN: Span = Span::from_mins(10);
const MAX_FLEX_RUN: Span = Span::from_hours(7 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provisioning {
    Standard,
    Spot,
    FlexStart,
    ReservationBound,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Termination {
    Stop,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// Takes a matching reservation that is open to all, and otherwise goes on-demand in silence.
    Any,
    None,
    Specific(ReservationTarget),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReservationTarget {
    pub name: Name,
    /// `None` for the caller's own project.
    pub owner: Option<Name>,
    pub block: Option<Name>,
    pub sub_block: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    pub machine_type: MachineType,
    pub provisioning: Provisioning,
    pub affinity: Affinity,
    /// What preemption, expiry or the end of a reservation does.
    pub termination: Termination,
    pub run_duration: Option<Span>,
    /// The VM stops for host maintenance instead of migrating.
    pub stops_for_maintenance: bool,
    pub automatic_restart: bool,
    pub min_cpu_platform: Option<Name>,
    /// A placement policy in the VM's region.
    pub placement: Option<Name>,
    /// The bare name of the original template, by which the cloud file breaks boots.
    pub image: Option<Name>,
    /// The only zone in which its RDMA network works.
    pub rdma_zone: Option<Zone>,
}

impl Spec {
    /// The capacity that it uses when no reservation is consumed.
    pub(super) fn paid_capacity(&self) -> Capacity {
        match self.provisioning {
            Provisioning::Spot => Capacity::Spot,
            Provisioning::FlexStart => Capacity::FlexStart,
            Provisioning::Standard | Provisioning::ReservationBound => Capacity::OnDemand,
        }
    }
}

impl<P> World<P> {
    /// A valid spec for one kind of capacity that deletes on termination and consumes no reservation.
    /// For [`Capacity::Reservation`] the caller sets `affinity`; for flex-start, `run_duration`.
    pub fn spec(&self, machine_type: MachineType, capacity: Capacity) -> Spec {
        let provisioning = match capacity {
            Capacity::Spot => Provisioning::Spot,
            Capacity::FlexStart => Provisioning::FlexStart,
            Capacity::OnDemand | Capacity::Reservation => Provisioning::Standard,
        };
        let standard = provisioning == Provisioning::Standard;
        Spec {
            machine_type,
            provisioning,
            affinity: Affinity::None,
            termination: Termination::Delete,
            run_duration: None,
            stops_for_maintenance: !standard || !self.live_migrates(machine_type),
            automatic_restart: standard,
            min_cpu_platform: None,
            placement: None,
            image: None,
            rdma_zone: None,
        }
    }

    pub fn live_migrates(&self, machine_type: MachineType) -> bool {
        self.names.machine(machine_type).family.is_none_or(|family| family.live_migrates)
    }

    /// Refuses what could not work in this zone however much capacity there were.
    pub(super) fn check_spec(&self, zone: Zone, spec: &Spec) -> Result<(), Refusal> {
        const MODEL: &str = "scheduling.provisioningModel";
        let family = self.names.machine(spec.machine_type).family;
        let specific = matches!(spec.affinity, Affinity::Specific(_));
        require(
            spec.rdma_zone.is_none_or(|only| only == zone),
            "networkInterfaces",
            "The RDMA network's profile belongs to another zone.",
        )?;
        let standard = spec.provisioning == Provisioning::Standard;
        require(
            spec.stops_for_maintenance || (standard && self.live_migrates(spec.machine_type)),
            "scheduling.onHostMaintenance",
            "This machine type or provisioning model does not support live migration; use TERMINATE.",
        )?;
        match spec.provisioning {
            Provisioning::Standard => require(
                spec.affinity != Affinity::None || family.is_none_or(|family| family.on_demand),
                MODEL,
                "This machine type is not available on demand.",
            ),
            Provisioning::Spot => {
                require(!specific, "reservationAffinity", "Spot VMs cannot use a reservation.")
            }
            Provisioning::ReservationBound => {
                require(specific, MODEL, "RESERVATION_BOUND requires a specific reservation.")
            }
            Provisioning::FlexStart => {
                let sold = family.is_none_or(|family| family.flex_start);
                require(sold, MODEL, "FLEX_START is not supported for this machine type.")?;
                require(!specific, "reservationAffinity", "Flex-start VMs cannot use a reservation.")?;
                require(
                    spec.run_duration.is_some_and(|run| (MIN_FLEX_RUN..=MAX_FLEX_RUN).contains(&run)),
                    "scheduling.maxRunDuration",
                    "FLEX_START requires a run duration between 600 and 604800 seconds.",
                )
            }
        }
    }
}
