//! Instance properties: merging overrides into a template's, checking them, and reading a [`Spec`].

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::cloud::World;
use super::errors::Problem;
use super::wire::{duration, items};
use crate::machines::{self, GpuModel};
use crate::names::bare_name;
use crate::world::{Affinity, MachineType, Provisioning, ReservationTarget, Spec, Termination};

const MAX_LABELS: usize = 64;
const MAX_LABEL_LENGTH: usize = 63;
const MAX_METADATA_KEY_LENGTH: usize = 128;
const MAX_METADATA_VALUE_BYTES: usize = 256 << 10;
const RESERVATION_KEY: &str = "compute.googleapis.com/reservation-name";
/// An RDMA network is named for the one zone that it serves, so derived templates stay confined too.
pub const RDMA_NETWORK_PREFIX: &str = "rdma-";

/// RFC 7396: objects merge, a null removes, and anything else, arrays included, replaces.
pub fn merge_patch(target: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in patch {
        match target.as_object_mut() {
            Some(fields) if value.is_null() => drop(fields.remove(key)),
            _ => merge_patch(&mut target[key], value),
        }
    }
}

fn refuse_unless(holds: bool, field: &str, value: &str, why: &str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::invalid(&format!("resource.{field}"), value, why)) }
}

/// `project` is the caller's, which tells a shared reservation from its own.
pub fn read_spec(world: &mut World, project: &str, properties: &Value) -> Result<Spec, Problem> {
    let machine_type = read_machine_type(world, properties)?;
    check_gpus(world, machine_type, items(&properties["guestAccelerators"]))?;
    check_labels(&properties["labels"])?;
    check_metadata(items(&properties["metadata"]["items"]))?;
    let image = boot_image(world.machine_type_name(machine_type), items(&properties["disks"]))?;
    let interfaces = items(&properties["networkInterfaces"]);
    refuse_unless(
        !interfaces.is_empty(),
        "networkInterfaces",
        "",
        "At least one network interface is required.",
    )?;
    let rdma = interfaces
        .iter()
        .filter(|interface| interface["nicType"] == "IRDMA" || interface["nicType"] == "MRDMA");
    let rdma_zone = rdma
        .filter_map(|interface| interface["network"].as_str())
        .find_map(|network| bare_name(network).strip_prefix(RDMA_NETWORK_PREFIX));
    let policies = items(&properties["resourcePolicies"]);
    refuse_unless(
        policies.len() <= 1,
        "resourcePolicies",
        "",
        "An instance can have only one placement policy.",
    )?;

    let scheduling = &properties["scheduling"];
    let provisioning = match scheduling["provisioningModel"].as_str() {
        Some("SPOT") => Provisioning::Spot,
        Some("FLEX_START") => Provisioning::FlexStart,
        Some("RESERVATION_BOUND") => Provisioning::ReservationBound,
        _ if scheduling["preemptible"] == true => Provisioning::Spot,
        _ => Provisioning::Standard,
    };
    let spot = provisioning == Provisioning::Spot;
    refuse_unless(
        !spot || scheduling["preemptible"] != false,
        "scheduling.preemptible",
        "false",
        "preemptible=false and provisioning_model=SPOT is contradicting.",
    )?;
    Ok(Spec {
        machine_type,
        provisioning,
        affinity: read_affinity(world, project, &properties["reservationAffinity"])?,
        termination: read_termination(scheduling, provisioning)?,
        run_duration: duration(&scheduling["maxRunDuration"]),
        stops_for_maintenance: scheduling["onHostMaintenance"]
            .as_str()
            .map_or(spot, |action| action == "TERMINATE"),
        automatic_restart: scheduling["automaticRestart"].as_bool().unwrap_or(!spot),
        min_cpu_platform: properties["minCpuPlatform"].as_str().map(|platform| world.name(platform)),
        placement: policies.first().and_then(Value::as_str).map(|policy| world.name(bare_name(policy))),
        image: image.map(|image| world.name(bare_name(image))),
        rdma_zone: rdma_zone.map(|zone| world.zone(zone)),
    })
}

pub fn known_machine_type(world: &mut World, name: &str) -> Option<MachineType> {
    let known = world.find_name(name).is_some() || machines::machine(name).is_some();
    known.then(|| world.machine_type(name)).filter(|&machine_type| world.hardware(machine_type).is_some())
}

fn read_machine_type(world: &mut World, properties: &Value) -> Result<MachineType, Problem> {
    let name = bare_name(
        properties["machineType"].as_str().ok_or_else(|| Problem::required("resource.machineType"))?,
    );
    known_machine_type(world, name).ok_or_else(|| {
        Problem::invalid("resource.machineType", name, "Machine type with this name does not exist.")
    })
}

/// N1 takes some models in some numbers. Any other type may list only the GPUs that it comes with.
fn check_gpus(world: &World, machine_type: MachineType, listed: &[Value]) -> Result<(), Problem> {
    let is_n1 = machines::series(world.machine_type_name(machine_type)) == "n1";
    listed.iter().try_for_each(|entry| {
        let name = bare_name(entry["acceleratorType"].as_str().unwrap_or_default());
        let count =
            entry["acceleratorCount"].as_u64().and_then(|count| u32::try_from(count).ok()).unwrap_or(0);
        let model = GpuModel::new(name);
        let suits = match world.hardware(machine_type) {
            _ if is_n1 => model.is_some_and(|model| model.attachable_counts().contains(&count)),
            own => {
                own.is_some_and(|own| own.gpus == count && own.gpu_model.is_none_or(|own| model == Some(own)))
            }
        };
        refuse_unless(
            suits,
            "guestAccelerators",
            name,
            "The machine type is not compatible with these accelerators.",
        )
    })
}

fn read_termination(scheduling: &Value, provisioning: Provisioning) -> Result<Termination, Problem> {
    const FIELD: &str = "scheduling.instanceTerminationAction";
    let action =
        scheduling["instanceTerminationAction"].as_str().filter(|action| !action.ends_with("UNSPECIFIED"));
    let timed = !(scheduling["maxRunDuration"].is_null() && scheduling["terminationTime"].is_null());
    match provisioning {
        Provisioning::Spot => {
            let why = "Spot VMs cannot restart automatically.";
            refuse_unless(
                scheduling["automaticRestart"] != true,
                "scheduling.automaticRestart",
                "true",
                why,
            )?;
        }
        Provisioning::FlexStart => {
            refuse_unless(action.is_some(), FIELD, "", "FLEX_START requires a termination action.")?
        }
        Provisioning::Standard => {
            let why = "With the standard provisioning model, a termination action and a run duration require each other.";
            refuse_unless(action.is_some() == timed, FIELD, action.unwrap_or_default(), why)?;
        }
        Provisioning::ReservationBound => {}
    }
    Ok(if action == Some("DELETE") { Termination::Delete } else { Termination::Stop })
}

fn read_affinity(world: &mut World, project: &str, affinity: &Value) -> Result<Affinity, Problem> {
    const FIELD: &str = "reservationAffinity";
    let values = items(&affinity["values"]);
    let kind = affinity["consumeReservationType"].as_str().unwrap_or_default();
    if kind != "SPECIFIC_RESERVATION" {
        refuse_unless(values.is_empty(), FIELD, kind, "Only SPECIFIC_RESERVATION takes a key and values.")?;
        return Ok(if kind == "NO_RESERVATION" { Affinity::None } else { Affinity::Any });
    }
    let key = affinity["key"].as_str().unwrap_or_default();
    let why = format!("SPECIFIC_RESERVATION requires the key {RESERVATION_KEY} and one value.");
    refuse_unless(key == RESERVATION_KEY && values.len() == 1, FIELD, key, &why)?;
    let value = values[0].as_str().unwrap_or_default();
    let parts: Vec<_> = value.split('/').collect();
    let (owner, path) = match &parts[..] {
        ["projects", owner, "reservations", path @ ..] => (*owner, path),
        path => (project, path),
    };
    let (name, block, sub_block) = match *path {
        [name] => (name, None, None),
        [name, "reservationBlocks", block] => (name, Some(block), None),
        [name, "reservationBlocks", block, "reservationSubBlocks", sub_block] => {
            (name, Some(block), Some(sub_block))
        }
        _ => {
            return Err(Problem::invalid(
                "resource.reservationAffinity.values[0]",
                value,
                "The reservation name is malformed.",
            ));
        }
    };
    let (name, named_owner) = (world.name(name), Some(world.name(owner)));
    // A reservation with no stated owner belongs to whichever project calls.
    let stated = world.reservations().iter().any(|each| (each.owner, each.name) == (named_owner, name));
    Ok(Affinity::Specific(ReservationTarget {
        name,
        owner: named_owner.filter(|_| stated || owner != project),
        block: block.map(|block| world.name(block)),
        sub_block: sub_block.map(|sub_block| world.name(sub_block)),
    }))
}

fn check_labels(labels: &Value) -> Result<(), Problem> {
    let Some(labels) = labels.as_object() else { return Ok(()) };
    refuse_unless(labels.len() <= MAX_LABELS, "labels", "", "A resource can have at most 64 labels.")?;
    let plain = |text: &str| {
        text.len() <= MAX_LABEL_LENGTH
            && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-'))
    };
    labels.iter().try_for_each(|(key, value)| {
        let value = value.as_str().unwrap_or_default();
        let valid = key.starts_with(|first: char| first.is_ascii_lowercase()) && plain(key) && plain(value);
        let why = "Label keys and values hold at most 63 lowercase letters, digits, underscores and dashes, and keys start with a letter.";
        refuse_unless(valid, "labels", &format!("{key}={value}"), why)
    })
}

fn check_metadata(entries: &[Value]) -> Result<(), Problem> {
    let mut seen = BTreeSet::new();
    entries.iter().try_for_each(|entry| {
        let key = entry["key"].as_str().unwrap_or_default();
        let plain = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
        let valid = plain && (1..=MAX_METADATA_KEY_LENGTH).contains(&key.len());
        refuse_unless(valid, "metadata", key, "Keys must be a match of regex '[a-zA-Z0-9-_]{1,128}'.")?;
        refuse_unless(seen.insert(key), "metadata", key, "Metadata has duplicate keys.")?;
        let size = entry["value"].as_str().map_or(0, str::len);
        refuse_unless(
            size <= MAX_METADATA_VALUE_BYTES,
            "metadata",
            key,
            "The value is larger than 262144 bytes.",
        )
    })
}

fn boot_image<'a>(machine_type: &str, disks: &'a [Value]) -> Result<Option<&'a str>, Problem> {
    let boot = disks.first().filter(|disk| disk["boot"] == true);
    let boot =
        boot.ok_or_else(|| Problem::invalid("resource.disks", "", "The first disk must be a boot disk."))?;
    let disk_type = bare_name(boot["initializeParams"]["diskType"].as_str().unwrap_or("hyperdisk-balanced"));
    let suits = !machine_type.starts_with("h4d-") || disk_type == "hyperdisk-balanced";
    refuse_unless(
        suits,
        "disks[0].initializeParams.diskType",
        disk_type,
        "The disk type cannot be used by this machine type.",
    )?;
    Ok(boot["initializeParams"]["sourceImage"].as_str())
}
