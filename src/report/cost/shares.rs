//! Finds the jobs that ran on each VM, and divides a shared VM's seconds among them by their CPUs.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::records::{Records, UsageInterval, overlap};
use crate::report::{JobSpan, VmLife};
use crate::time::{Span, Time};

/// For each VM, the runs on it while it could take jobs, as indexes into the records' runs.
pub(super) fn runs_on(lives: &[(&UsageInterval, VmLife)], records: &Records) -> Vec<Vec<(usize, JobSpan)>> {
    let mut by_node: FxHashMap<&str, Vec<(Range<Time>, usize)>> = FxHashMap::default();
    for (index, (interval, life)) in lives.iter().enumerate() {
        let up = life.ready_at.map(|ready| (ready..life.stopping_since, index));
        by_node.entry(&interval.node).or_default().extend(up);
    }
    by_node.values_mut().for_each(|vms| vms.sort_unstable_by_key(|(up, _)| up.end));
    let mut found = vec![Vec::new(); lives.len()];
    for (number, run) in records.runs.iter().enumerate() {
        let ran = run.start..run.end.unwrap_or(records.as_of);
        for vms in run.nodes.iter().filter_map(|node| by_node.get(node.as_str())) {
            let later = &vms[vms.partition_point(|(up, _)| up.end <= ran.start)..];
            for (up, index) in later.iter().take_while(|(up, _)| up.start < ran.end) {
                let Range { start, end } = overlap(up, &ran);
                found[*index]
                    .extend((start < end).then_some((number, JobSpan { start, end, lost: run.lost })));
            }
        }
    }
    found
}

/// Calls `take` for each stretch in which the same jobs ran, with each one's share. The shares sum to its length.
///
/// As in [`Usage`](crate::report::Usage), a second is lost work only if all of its jobs were lost.
pub(super) fn divide(
    spans: &[(usize, JobSpan)],
    records: &Records,
    mut take: impl FnMut(Range<Time>, &[(usize, Span)]),
) {
    let edges = spans.iter().flat_map(|(run, span)| [(span.start, true, *run), (span.end, false, *run)]);
    let mut edges: Vec<(Time, bool, usize)> = edges.collect();
    edges.sort_unstable();
    let (mut running, mut shares) = (Vec::new(), Vec::new());
    for pair in edges.windows(2) {
        let ((from, begins, run), (to, ..)) = (pair[0], pair[1]);
        if begins {
            running.push(run);
        } else {
            running.retain(|other| *other != run);
        }
        if from == to || running.is_empty() {
            continue;
        }
        let all_lost = running.iter().all(|run| records.runs[*run].lost);
        let payers = running.iter().copied().filter(|run| records.runs[*run].lost == all_lost);
        let cpus =
            |run: usize| f64::from(records.runs[run].cpus.max(1)) / records.runs[run].nodes.len() as f64;
        let (all, mut so_far, mut given) = (payers.clone().map(cpus).sum::<f64>(), 0.0, Span::ZERO);
        shares.clear();
        for run in payers {
            so_far += cpus(run);
            let due = Span::from_millis(((to - from).millis() as f64 * so_far / all).round() as i64);
            shares.push((run, due - std::mem::replace(&mut given, due)));
        }
        take(from..to, &shares);
    }
}
