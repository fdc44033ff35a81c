//! The fields and types that request bodies may have, from Google's API description.
//!
//! Integers are accepted as numbers or strings, as Google accepts them, and stored as it returns them.

use serde_json::Value;

use super::errors::Problem;
use Shape::{Choice, Flag, Int32, Int64, List, Map, Object, Opaque, Text};

type Fields = &'static [(&'static str, Shape)];

pub enum Shape {
    Text,
    Flag,
    Int32,
    Int64,
    Choice(&'static [&'static str]),
    List(&'static Shape),
    Map(&'static Shape),
    Object(&'static [Fields]),
    /// An object that the emulator keeps but does not look into.
    Opaque,
}

impl Shape {
    /// A null passes anywhere, since in an override it removes the template's value.
    pub fn conform(&self, value: &mut Value, at: &str) -> Result<(), Problem> {
        let integer = value.as_i64().or_else(|| value.as_str()?.parse().ok());
        match (self, &mut *value, integer) {
            (_, Value::Null, _)
            | (Text, Value::String(_), _)
            | (Flag, Value::Bool(_), _)
            | (Opaque, Value::Object(_), _) => {}
            (Choice(choices), Value::String(text), _) if choices.contains(&text.as_str()) => {}
            (Int64, _, Some(integer)) => *value = integer.to_string().into(),
            (Int32, _, Some(integer)) if i32::try_from(integer).is_ok() => *value = integer.into(),
            (List(shape), Value::Array(items), _) => {
                for (index, item) in items.iter_mut().enumerate() {
                    shape.conform(item, &format!("{at}[{index}]"))?;
                }
            }
            (Map(shape), Value::Object(entries), _) => {
                entries
                    .iter_mut()
                    .try_for_each(|(key, entry)| shape.conform(entry, &format!("{at}.{key}")))?;
            }
            (Object(groups), Value::Object(fields), _) => {
                for (key, field) in fields {
                    let Some((_, shape)) = groups.iter().copied().flatten().find(|known| known.0 == key)
                    else {
                        let message = format!(
                            "Invalid JSON payload received. Unknown name \"{key}\" at '{at}': Cannot find field."
                        );
                        return Err(Problem::new(400, "invalid", message));
                    };
                    shape.conform(field, &format!("{at}.{key}"))?;
                }
            }
            _ => {
                return Err(Problem::invalid(
                    at,
                    &value.to_string(),
                    "The value is not of the field's type.",
                ));
            }
        }
        Ok(())
    }
}

const TEXTS: Shape = List(&Text);
const DURATION: Shape = Object(&[&[("seconds", Int64), ("nanos", Int32)]]);

/// A new resource's name, and the output fields that a client may send back.
#[rustfmt::skip]
const NAMED: Fields = &[
    ("name", Text), ("description", Text), ("kind", Text), ("id", Int64), ("creationTimestamp", Text),
    ("selfLink", Text), ("region", Text), ("zone", Text),
];

#[rustfmt::skip]
const SCHEDULING: Shape = Object(&[&[
    ("provisioningModel", Choice(&["STANDARD", "SPOT", "FLEX_START", "RESERVATION_BOUND"])),
    ("onHostMaintenance", Choice(&["MIGRATE", "TERMINATE"])),
    ("instanceTerminationAction", Choice(&["DELETE", "STOP", "INSTANCE_TERMINATION_ACTION_UNSPECIFIED"])),
    ("automaticRestart", Flag), ("preemptible", Flag), ("maxRunDuration", DURATION), ("terminationTime", Text),
    ("preemptionNoticeDuration", DURATION), ("localSsdRecoveryTimeout", DURATION), ("availabilityDomain", Int32),
    ("exposeHostTopology", Flag), ("gracefulShutdown", Opaque), ("hostErrorTimeoutSeconds", Int32),
    ("locationHint", Text), ("minNodeCpus", Int32), ("nodeAffinities", List(&Opaque)),
    ("onInstanceStopAction", Opaque), ("protectionTier", Text), ("skipGuestOsShutdown", Flag),
]]);

#[rustfmt::skip]
const MACHINE: Fields = &[
    ("machineType", Text), ("description", Text), ("labels", Map(&Text)), ("scheduling", SCHEDULING),
    ("metadata", Object(&[&[
        ("items", List(&Object(&[&[("key", Text), ("value", Text)]]))), ("kind", Text), ("fingerprint", Text),
    ]])),
    ("reservationAffinity", Object(&[&[
        ("consumeReservationType", Choice(&["ANY_RESERVATION", "NO_RESERVATION", "SPECIFIC_RESERVATION", "UNSPECIFIED"])),
        ("key", Text), ("values", TEXTS),
    ]])),
    ("advancedMachineFeatures", Object(&[&[
        ("threadsPerCore", Int32), ("visibleCoreCount", Int32), ("enableNestedVirtualization", Flag),
        ("enableUefiNetworking", Flag), ("performanceMonitoringUnit", Text), ("turboMode", Text),
    ]])),
    ("resourcePolicies", TEXTS), ("disks", List(&Opaque)), ("networkInterfaces", List(&Opaque)),
    ("serviceAccounts", List(&Opaque)), ("guestAccelerators", List(&Opaque)), ("tags", Opaque),
    ("canIpForward", Flag), ("confidentialInstanceConfig", Opaque), ("keyRevocationActionType", Text),
    ("localSsdEncryptionMode", Text), ("minCpuPlatform", Text), ("networkPerformanceConfig", Opaque),
    ("privateIpv6GoogleAccess", Text), ("shieldedInstanceConfig", Opaque), ("workloadIdentityConfig", Opaque),
];

const PROPERTIES: Shape = Object(&[MACHINE, &[("resourceManagerTags", Map(&Text))]]);

pub const TEMPLATE: Shape = Object(&[NAMED, &[("properties", PROPERTIES)]]);

#[rustfmt::skip]
pub const INSTANCE: Shape = Object(&[NAMED, MACHINE, &[
    ("hostname", Text), ("deletionProtection", Flag), ("displayDevice", Opaque),
    ("params", Object(&[&[("requestValidForDuration", DURATION), ("resourceManagerTags", Map(&Text))]])),
]]);

#[rustfmt::skip]
pub const BULK_INSERT: Shape = Object(&[&[
    ("count", Int64), ("minCount", Int64), ("namePattern", Text), ("sourceInstanceTemplate", Text),
    ("perInstanceProperties", Map(&Object(&[&[("name", Text), ("hostname", Text)]]))),
    ("instanceProperties", PROPERTIES), ("locationPolicy", Opaque),
]]);

#[rustfmt::skip]
pub const GROUP: Shape = Object(&[NAMED, &[
    ("baseInstanceName", Text), ("instanceTemplate", Text), ("targetSize", Int32),
    ("versions", List(&Object(&[&[("instanceTemplate", Text), ("name", Text), ("targetSize", Opaque)]]))),
    ("resourcePolicies", Object(&[&[("workloadPolicy", Text)]])),
    ("instanceLifecyclePolicy", Object(&[&[
        ("defaultActionOnFailure", Choice(&["DO_NOTHING", "REPAIR"])), ("forceUpdateOnRepair", Text),
        ("onFailedHealthCheck", Text), ("onRepair", Opaque),
    ]])),
    ("allInstancesConfig", Opaque), ("distributionPolicy", Opaque), ("updatePolicy", Opaque),
    ("listManagedInstancesResults", Choice(&["PAGELESS", "PAGINATED"])), ("namedPorts", List(&Opaque)),
]]);

#[rustfmt::skip]
pub const RESIZE_REQUEST: Shape = Object(&[NAMED, &[
    ("resizeBy", Int32), ("requestedRunDuration", DURATION),
    ("instances", List(&Object(&[&[("name", Text), ("preservedState", Opaque)]]))),
]]);

#[rustfmt::skip]
pub const REPORT_FAULTY: Shape = Object(&[&[
    ("disruptionSchedule", Choice(&["DISRUPTION_SCHEDULE_UNSPECIFIED", "FUTURE", "IMMEDIATE"])),
    ("faultReasons", List(&Object(&[&[("description", Text), ("behavior", Choice(&[
        "BEHAVIOR_UNSPECIFIED", "CHIP_ERROR", "PERFORMANCE", "SILENT_DATA_CORRUPTION", "UNRECOVERABLE_GPU_ERROR",
    ]))]]))),
]]);

pub const DELETE_INSTANCES: Shape =
    Object(&[&[("instances", TEXTS), ("skipInstancesOnValidationError", Flag)]]);

#[rustfmt::skip]
const GROUP_PLACEMENT: Fields = &[
    ("collocation", Choice(&["COLLOCATED", "UNSPECIFIED_COLLOCATION"])), ("vmCount", Int32),
    ("availabilityDomainCount", Int32), ("gpuTopology", Text), ("acceleratorTopologyMode", Text),
];

#[rustfmt::skip]
const WORKLOAD: Fields = &[("workloadPolicy", Object(&[&[
    ("type", Choice(&["HIGH_THROUGHPUT", "HIGH_AVAILABILITY"])),
    ("maxTopologyDistance", Choice(&["SUBBLOCK", "BLOCK", "CLUSTER"])),
    ("acceleratorTopology", Text), ("acceleratorTopologyMode", Text),
]]))];

pub const POLICY: Shape = Object(&[NAMED, WORKLOAD, &[("groupPlacementPolicy", Object(&[GROUP_PLACEMENT]))]]);

pub const BETA_POLICY: Shape = Object(&[
    NAMED,
    WORKLOAD,
    &[("groupPlacementPolicy", Object(&[GROUP_PLACEMENT, &[("maxDistance", Int32)]]))],
]);
