//! What a result takes for granted, in sentences for its reader.

use super::summary::prices_of;
use super::{Scheduler, Setup};
use crate::machines::Capacity;
use crate::report::html::number;
use crate::trace::job::Format;
use crate::world::{Delay, Event, Timing};

const NO_SPOT: &str = "Preemption: assumed not to happen, as no Spot VM is bought.";

fn delay(delay: Delay) -> String {
    match delay {
        Delay::Fixed(span) => span.to_string(),
        Delay::Spread { median, p95 } => format!("{median} (p95 {p95})"),
    }
}

pub(crate) fn of(setup: &Setup) -> Vec<String> {
    let Setup { policy, cloud, trace, scheduler, .. } = setup;
    let buys = |kind| policy.pools.iter().any(|pool| pool.has(kind));
    let timing = cloud.timing.over(Timing::simulator());
    let source = match trace.format {
        Format::Generated => "generated, not observed".to_owned(),
        _ => format!("{} from a history (skipped: {})", number(trace.jobs.len() as f64, 0), trace.skipped),
    };
    let rules = match scheduler {
        Scheduler::Slurm => "a model of Slurm without priorities or limits",
        Scheduler::Easy => "textbook EASY backfilling",
        Scheduler::Fcfs => "first come, first served",
    };
    let scripted = |is: fn(&Event) -> bool| cloud.event.iter().filter(|timed| is(&timed.event)).count();
    let changes = scripted(|event| matches!(event, Event::Stock(_) | Event::Quota(_)));
    let mut all = vec![
        format!("Jobs: {source}, scheduled by {rules}. Users are assumed not to react to waiting."),
        match cloud.stock.len() + cloud.quota.len() + changes {
            0 => "Stockouts: assumed never to happen, and quota to be unlimited.".to_owned(),
            count => format!(
                "Stockouts: assumed, not measured, from the cloud file's limits on stock and quota ({count})."
            ),
        },
        match (
            cloud.faults.spot_lifetime,
            scripted(|event| matches!(event, Event::Preempt { .. } | Event::Faults(_))),
        ) {
            _ if !buys(Capacity::Spot) => NO_SPOT.to_owned(),
            (Some(life), _) => {
                format!("Preemption: assumed, not measured: a Spot VM lasts {life} on average.")
            }
            (None, 0) => {
                "Preemption: assumed never to happen, which flatters Spot; set faults.spot_lifetime."
                    .to_owned()
            }
            (None, _) => "Preemption: assumed, not measured, from the cloud file's events.".to_owned(),
        },
        format!(
            "Timings: a VM is assumed to take {} to provision, {} to boot and {} to delete.",
            delay(timing.provision),
            delay(timing.boot),
            delay(timing.delete)
        ),
    ];
    if buys(Capacity::FlexStart) {
        all.push(format!("Flex-start: a request is assumed to queue for {}.", delay(timing.flex_wait)));
    }
    if policy.pools.iter().any(|pool| !pool.datasets.is_empty()) {
        all.push(format!("Staging: assumed to take {} on each new VM.", delay(timing.staging)));
    }
    all.extend(prices_of(policy).iter().map(|price| format!("{price}.")));
    for pool in policy.pools.iter().filter(|pool| pool.commitment.count > 0) {
        let (held, price) = (&pool.commitment, pool.commitment.price().unwrap_or_default());
        let term = held.term.adjective();
        all.push(format!(
            "Held: a {term} commitment for {} nodes of {}, at {price:.4} USD an hour.",
            held.count, pool.name
        ));
    }
    all.push("Costs are estimates for VMs at these prices, without disks, network or licences.".into());
    all
}

/// Those of several setups. A subject on which many differ is named, and not listed.
pub(crate) fn common<'a>(setups: impl Iterator<Item = &'a Setup>) -> Vec<String> {
    let mut subjects: Vec<(String, Vec<String>)> = Vec::new();
    for sentence in setups.flat_map(of) {
        let subject = sentence.split(':').next().unwrap_or_default();
        match subjects.iter_mut().find(|(known, _)| known == subject) {
            Some((_, said)) if said.contains(&sentence) => {}
            Some((_, said)) => said.push(sentence),
            None => subjects.push((subject.to_owned(), vec![sentence])),
        }
    }
    let shorten = |(subject, said): (String, Vec<String>)| match said.len() {
        ..=8 => said,
        count => vec![format!("{subject}: assumed in {count} different ways, as the sweep says.")],
    };
    for (_, said) in subjects.iter_mut().filter(|(_, said)| said.len() > 1) {
        said.retain(|sentence| sentence != NO_SPOT);
    }
    subjects.into_iter().flat_map(shorten).collect()
}
