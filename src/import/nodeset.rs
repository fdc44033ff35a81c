//! From a nodeset to a pool: the settings that a blueprint and the generated file have in common.

use toml_edit::InlineTable;

use super::draft::{PoolDraft, rung};
use super::fates;
use super::settings::Settings;
use crate::machines::Capacity;
use crate::policy::FLEX_RUN_RANGE;
use crate::time::Span;

const DEFAULT_DYNAMIC_MAX: u32 = 10;
/// The `ResumeTimeout` of any partition with a flex-start nodeset.
const FLEX_WAIT: Span = Span::from_secs(65_535);
/// Families for which the Toolkit makes no placement policy.
const UNPLACED: [&str; 7] = ["e2", "t2d", "n1", "t2a", "m1", "m2", "m3"];

/// Completes a pool whose template, machine and zones are known.
pub(super) fn read(settings: &mut Settings<'_>, mut pool: PoolDraft, project: &str) -> PoolDraft {
    pool.static_count = settings.count("node_count_static").unwrap_or(0);
    pool.dynamic_max = settings.count("node_count_dynamic_max").unwrap_or(DEFAULT_DYNAMIC_MAX);
    let family = pool.facts.machine_type.split('-').next().unwrap_or_default();
    pool.placement = settings.flag("enable_placement").unwrap_or(true) && !UNPLACED.contains(&family);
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
    let mut kinds = [named, future, flex_start(settings), spot].into_iter().flatten();
    pool.rung = kinds.next();
    if kinds.next().is_some() {
        settings
            .error("has more than one of a reservation, a future reservation, flex-start and Spot; keep one");
    }
    pool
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
