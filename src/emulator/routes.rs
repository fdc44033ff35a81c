//! Which method and path mean what. Anything else is a 404.

use axum::extract::Query;
use http::request::Parts;

use super::call::Call;
use super::cloud::{Cloud, World};
use super::errors::{Problem, Reply};
use super::mask::Mask;
use super::script::Script;
use super::wire::{is_name, own_id};
use crate::machines::region_of;
use crate::time::Time;
use crate::world::{Name, Scope, VmId, Zone};

pub fn answer(
    cloud: &mut Cloud,
    now: Time,
    request: &Parts,
    raw_body: &[u8],
    script: Option<&Script>,
) -> Reply {
    let full = request.uri.path();
    let (beta, path) = match (full.strip_prefix("/compute/v1/"), full.strip_prefix("/compute/beta/")) {
        (Some(path), _) => (false, path),
        // Beta is served for placement policies, the operations that they return, and reservations.
        (_, Some(path))
            if ["/resourcePolicies", "/operations", "/reservations"]
                .iter()
                .any(|part| path.contains(part)) =>
        {
            (true, path)
        }
        _ => return Err(unserved(request)),
    };
    let parts: Vec<_> = path.split('/').collect();
    let ["projects", project, rest @ ..] = &parts[..] else { return Err(unserved(request)) };
    let Query(query) =
        Query::try_from_uri(&request.uri).map_err(|error| Problem::new(400, "invalid", error.body_text()))?;
    let Cloud { world, servers, .. } = cloud;
    let mut call = Call {
        world,
        servers,
        now,
        beta,
        project,
        scope: Scope::Global,
        path,
        query,
        mask: None,
        raw_body,
        script,
    };
    call.mask = call.parameter("fields").map(Mask::parse).transpose()?;
    let method = request.method.as_str();
    let reply = match rest {
        ["zones", zone, ..] if !is_zone(zone) => Some(Err(Problem::invalid("zone", zone, "Unknown zone."))),
        ["regions", region, ..] if !is_region(region) => {
            Some(Err(Problem::invalid("region", region, "Unknown region.")))
        }
        ["zones", zone, rest @ ..] => {
            let zone = call.world.zone(zone);
            call.scope = Scope::Zone(zone);
            if call.world.reachable(now, zone) {
                zonal(&mut call, zone, method, rest)
            } else {
                Some(Err(Problem::injected(503)))
            }
        }
        ["regions", region, rest @ ..] => {
            let region = call.world.name(region);
            call.scope = Scope::Region(region);
            regional(&mut call, region, method, rest)
        }
        ["global", rest @ ..] => templates(&mut call, method, rest),
        ["aggregated", collection] if method == "GET" => aggregated(&call, collection),
        _ => None,
    };
    let mut reply = reply.ok_or_else(|| unserved(request))??;
    if let Some(mask) = &call.mask {
        mask.trim(&mut reply);
    }
    Ok(reply)
}

fn unserved(request: &Parts) -> Problem {
    Problem::new(
        404,
        "notFound",
        format!("The emulator does not serve {} {}", request.method, request.uri.path()),
    )
}

fn is_region(text: &str) -> bool {
    is_name(text) && text.contains('-') && text.ends_with(|last: char| last.is_ascii_digit())
}

fn is_zone(text: &str) -> bool {
    is_name(text) && is_region(region_of(text))
}

fn zonal(call: &mut Call, zone: Zone, method: &str, path: &[&str]) -> Option<Reply> {
    // Google's description lets an instance's id stand for its name, which cannot begin with a digit.
    if let ["instances", id, rest @ ..] = path
        && let Ok(id @ 1..) = id.parse()
    {
        let Some(vm) = own_id(id).and_then(|id| call.world.vm(VmId(id))).filter(|vm| vm.zone == zone) else {
            return Some(call.repeated().and_then(|first| first.ok_or_else(|| call.not_found())));
        };
        let name = call.world.text(vm.name).to_owned();
        return zonal(call, zone, method, &[&["instances", &name], rest].concat());
    }
    Some(match (method, path) {
        ("GET", ["instances"]) => call.list_instances(),
        ("POST", ["instances"]) => call.insert_instance(zone),
        ("POST", ["instances", "bulkInsert"]) => call.bulk_insert(zone),
        ("GET", ["instances", name]) => call.get_instance(zone, name),
        ("DELETE", ["instances", name]) => call.change_instance(zone, name, World::delete),
        ("POST", ["instances", name, "reset"]) => call.change_instance(zone, name, World::reset),
        ("POST", ["instances", name, "performMaintenance"]) => {
            call.change_instance(zone, name, World::perform_maintenance)
        }
        ("POST", ["instances", name, "start"]) => call.change_instance(zone, name, World::start_vm),
        ("POST", ["instances", name, "reportHostAsFaulty"]) => call.report_faulty(zone, name),
        ("GET", ["instances", name, "serialPort"]) => call.serial_port(zone, name),
        ("GET", ["instances", name, "getGuestAttributes"]) => call.guest_attributes(zone, name),
        ("GET", ["machineTypes", name]) => call.get_machine_type(zone, name),
        ("GET", ["reservations"]) => call.list_reservations(),
        ("POST", ["reservations"]) => call.insert_reservation(zone),
        ("DELETE", ["reservations", name]) => call.delete_reservation(zone, name),
        ("GET", ["reservations", name]) => call.get_reservation(zone, name),
        ("GET", ["reservations", name, "reservationBlocks", block]) => {
            call.get_block(zone, name, block, None)
        }
        ("GET", ["reservations", name, "reservationBlocks", block, "reservationSubBlocks", sub_block]) => {
            call.get_block(zone, name, block, Some(sub_block))
        }
        ("GET", ["futureReservations", name]) => call.get_future_reservation(zone, name),
        ("GET", ["instanceGroupManagers"]) => call.list_groups(),
        ("POST", ["instanceGroupManagers"]) => call.insert_group(zone),
        (_, ["instanceGroupManagers", name, rest @ ..]) => match call.name("instanceGroupManager", name) {
            Ok(name) => group(call, (zone, name), method, rest)?,
            Err(problem) => Err(problem),
        },
        _ => operations(call, method, path)?,
    })
}

fn group(call: &mut Call, group: (Zone, Name), method: &str, path: &[&str]) -> Option<Reply> {
    Some(match (method, path) {
        ("GET", []) => call.get_group(group),
        ("DELETE", []) => call.mutate(|world, now, id| world.delete_group(now, group, id)),
        ("POST", ["deleteInstances"]) => call.delete_members(group),
        ("POST", ["listManagedInstances"]) => call.list_members(group),
        ("GET", ["resizeRequests"]) => call.list_requests(group),
        ("POST", ["resizeRequests"]) => call.insert_request(group),
        ("GET", ["resizeRequests", name]) => call.get_request(group, name),
        ("DELETE", ["resizeRequests", name]) => call.change_request(group, name, World::delete_request),
        ("POST", ["resizeRequests", name, "cancel"]) => {
            call.change_request(group, name, World::cancel_request)
        }
        _ => return None,
    })
}

fn regional(call: &mut Call, region: Name, method: &str, path: &[&str]) -> Option<Reply> {
    Some(match (method, path) {
        ("GET", []) => Ok(call.region_view(region)),
        ("GET", ["resourcePolicies"]) => call.list_policies(),
        ("POST", ["resourcePolicies"]) => call.insert_policy(region),
        ("GET", ["resourcePolicies", name]) => call.get_policy(region, name),
        ("DELETE", ["resourcePolicies", name]) => call.delete_policy(region, name),
        _ => templates(call, method, path)?,
    })
}

fn templates(call: &mut Call, method: &str, path: &[&str]) -> Option<Reply> {
    Some(match (method, path) {
        ("GET", ["instanceTemplates"]) => call.list_templates(),
        ("POST", ["instanceTemplates"]) => call.insert_template(),
        ("GET", ["instanceTemplates", name]) => call.get_template(name),
        ("DELETE", ["instanceTemplates", name]) => call.delete_template(name),
        _ => operations(call, method, path)?,
    })
}

fn operations(call: &Call, method: &str, path: &[&str]) -> Option<Reply> {
    Some(match (method, path) {
        ("GET", ["operations"]) => call.list_operations(),
        ("GET", ["operations", name]) | ("POST", ["operations", name, "wait"]) => call.get_operation(name),
        _ => return None,
    })
}

fn aggregated(call: &Call, collection: &str) -> Option<Reply> {
    Some(match collection {
        "instances" => call.list_instances(),
        "operations" => call.list_operations(),
        "instanceGroupManagers" => call.list_groups(),
        "instanceTemplates" => call.list_templates(),
        "resourcePolicies" => call.list_policies(),
        "reservations" => call.list_reservations(),
        _ => return None,
    })
}
