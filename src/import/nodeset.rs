//! From a nodeset to a pool: the settings that a blueprint and the generated file have in common.

use toml_edit::InlineTable;

use super::draft::{PoolDraft, rung};
use super::fates;
use super::settings::Settings;
use crate::machines::{self, Capacity, Unplaceable};
use crate::policy::FLEX_RUN_RANGE;
use crate::policy::machine::SLICES;
use crate::time::Span;

const DEFAULT_DYNAMIC_MAX: u32 = 10;
/// The `ResumeTimeout` of any partition with a flex-start nodeset.
const FLEX_WAIT: Span = Span::from_secs(65_535);

/// Completes a pool whose template, machine and zones are known.
pub(super) fn read(settings: &mut Settings<'_>, mut pool: PoolDraft, project: &str) -> PoolDraft {
    pool.static_count = settings.count("node_count_static").unwrap_or(0);
    pool.dynamic_max = settings.count("node_count_dynamic_max").unwrap_or(DEFAULT_DYNAMIC_MAX);
    refuse_tpu_slice(settings, &pool);
    let choices = choosing_variables(settings);
    let wants_placement = settings.flag("enable_placement").unwrap_or(true);
    pool.max_distance = settings.count("placement_max_distance");
    for (key, value) in settings.pairs("node_conf") {
        if key.eq_ignore_ascii_case("State") {
            settings.findings.leave(settings.path("node_conf.State"), "Replaced: every node starts as CLOUD");
        } else {
            pool.node_conf.extend(value.map(|value| (key, value)));
        }
    }
    if settings.peek("zone_target_shape").is_ok_and(|shape| shape == "ANY_SINGLE_ZONE") {
        settings.text("zone_target_shape");
    }

    let spot = (pool.facts.capacity == Some(Capacity::Spot)).then(|| rung(Capacity::Spot));
    let [named, future] = ["reservation_name", "future_reservation"].map(|key| {
        let mut rung = reservation(&settings.text(key)?, project);
        rung.extend((key == "future_reservation").then_some(("future", true)));
        // As the Toolkit does. Ours would keep them, since their slots are billed anyway.
        rung.extend((pool.dynamic_max > 0).then_some(("keep_idle", false)));
        Some(rung)
    });
    let flex = flex_start(settings);
    let kind = if flex.is_some() { Capacity::FlexStart } else { Capacity::OnDemand };
    // The Toolkit too leaves a series unplaced that takes no placement policy.
    let placeable = machines::check_placement(&pool.facts.machine_type, kind, None);
    pool.placement = wants_placement && placeable.is_ok();
    if wants_placement && placeable == Err(Unplaceable::FlexStart) {
        let fate = "Dropped: Google places flex-start VMs only of A3 Ultra, A4 and H4D";
        settings.findings.leave(settings.path("enable_placement"), fate);
    }
    let distance =
        pool.max_distance.and_then(|distance| u8::try_from(distance).ok()).filter(|distance| *distance <= 3);
    if pool.placement && machines::check_placement(&pool.facts.machine_type, kind, distance).is_err() {
        let fate = format!("Dropped: Google does not place {} VMs at that distance", pool.facts.machine_type);
        settings.findings.leave(settings.path("placement_max_distance"), fate);
        pool.max_distance = None;
    }
    let mut kinds = [named, future, flex, spot].into_iter().flatten();
    pool.rung = kinds.next();
    if kinds.next().is_some() {
        settings
            .error("has more than one of a reservation, a future reservation, flex-start and Spot; keep one");
    }
    let is_sold = machines::family(&pool.facts.machine_type).is_none_or(|family| family.on_demand);
    if !is_sold && pool.rung.is_none() && pool.facts.capacity.is_none() {
        let machine_type = &pool.facts.machine_type;
        settings.error(format!(
            "buys {machine_type} VMs on demand, which Google does not sell; set one of {choices}"
        ));
    }
    pool
}

/// The variables with which a blueprint lets its user choose how the VMs are bought, or else the settings themselves.
fn choosing_variables(settings: &Settings<'_>) -> String {
    const KEYS: [&str; 3] = ["reservation_name", "dws_flex", "enable_spot_vm"];
    let written: String =
        KEYS.iter().filter_map(|key| Some(settings.values.get(*key)?.to_string())).collect();
    let names = written
        .split("vars.")
        .skip(1)
        .filter_map(|rest| rest.split(|c: char| c != '_' && !c.is_alphanumeric()).next());
    match Vec::from_iter(names).join(", ") {
        names if names.is_empty() => KEYS.join(", "),
        names => format!("these variables with --vars: {names}"),
    }
}

/// A topology of more chips than one VM has is a slice, whose VMs would be of no use one by one.
fn refuse_tpu_slice(settings: &mut Settings<'_>, pool: &PoolDraft) {
    let machine = machines::machine(&pool.facts.machine_type).or(pool.facts.machine);
    let Some(chips) = machine.map(|machine| machine.tpu_chips).filter(|chips| *chips > 0) else { return };
    let Some(topology) = settings.text("accelerator_topology") else { return };
    let all = topology.split('x').try_fold(1, |all: u32, side| all.checked_mul(side.parse().ok()?));
    if all.is_none_or(|all| all > chips) {
        settings.error(format!("has the topology {topology}, and {SLICES}; remove that nodeset"));
    }
}

fn reservation(link: &str, project: &str) -> InlineTable {
    let name = match link.split('/').collect::<Vec<_>>()[..] {
        ["projects", owner, "zones", _, "futureReservations", name] if owner == project => name.to_owned(),
        ["projects", owner, "zones", _, kind, name] => format!("projects/{owner}/{kind}/{name}"),
        ["projects", owner, "reservations", ref rest @ ..] if owner == project => rest.join("/"),
        _ => link.to_owned(),
    };
    let mut rung = rung(Capacity::Reservation);
    rung.extend([("name", name)]);
    rung
}

fn flex_start(settings: &mut Settings<'_>) -> Option<InlineTable> {
    let mut flex = settings.section("dws_flex")?;
    // Even an empty map turns it on.
    if !flex.flag("enabled").unwrap_or(true) {
        return None;
    }
    let longest =
        flex.count("max_run_duration").map_or(FLEX_RUN_RANGE.1, |secs| Span::from_secs(secs.into()));
    let life = if flex.flag("use_job_duration") == Some(true) { "job".into() } else { longest.to_string() };
    flex.finish(fates::NOT_KNOWN);
    let mut rung = rung(Capacity::FlexStart);
    rung.extend([("wait", FLEX_WAIT.to_string()), ("run_duration", life)]);
    Some(rung)
}
