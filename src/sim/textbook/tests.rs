//! The disciplines on small cases, and against a plain scan under requeues and lost nodes.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

fn queue_of(discipline: Discipline, jobs: &[(u32, i64)]) -> Queue {
    let mut queue = Queue::new(discipline);
    for (job, &(nodes, limit_s)) in (0..).zip(jobs) {
        queue.submit(job, nodes, Span::from_secs(limit_s));
    }
    queue
}

fn pass(queue: &mut Queue, now_s: i64, free: u32) -> Vec<u32> {
    let mut started = Vec::new();
    queue.pass(Time::from_secs(now_s), free, &mut started);
    started.iter().map(|start| start.job).collect()
}

#[test]
fn only_easy_starts_a_short_job_behind_a_blocked_head() {
    let jobs = [(3, 100), (4, 100), (1, 101), (1, 100)];
    assert_eq!(pass(&mut queue_of(Discipline::Fcfs, &jobs), 0, 4), [0]);
    assert_eq!(pass(&mut queue_of(Discipline::Easy, &jobs), 0, 4), [0, 3]);
}

#[test]
fn extra_nodes_count_every_job_that_ends_at_the_shadow() {
    let jobs = [(2, 100), (2, 100), (5, 100), (2, 500), (1, 500)];
    assert_eq!(pass(&mut queue_of(Discipline::Easy, &jobs), 0, 7), [0, 1, 3]);
}

#[test]
fn a_head_that_no_deadline_satisfies_holds_nobody_back() {
    assert_eq!(pass(&mut queue_of(Discipline::Easy, &[(9, 10), (2, 900), (2, 900)]), 0, 4), [1, 2]);
}

#[test]
fn a_requeued_job_keeps_its_place() {
    let mut queue = queue_of(Discipline::Fcfs, &[(1, 100), (1, 100)]);
    assert_eq!(pass(&mut queue, 0, 1), [0]);
    queue.requeue(Ticket(0));
    assert_eq!(pass(&mut queue, 5, 1), [0]);
    assert!(!queue.is_empty());
}

#[test]
fn a_later_deadline_widens_the_backfill_window() {
    let mut queue = queue_of(Discipline::Easy, &[(3, 100), (4, 100), (1, 150)]);
    assert_eq!(pass(&mut queue, 0, 4), [0]);
    queue.set_deadline(Ticket(0), Time::from_secs(180));
    assert_eq!(pass(&mut queue, 10, 1), [2]);
}

/// EASY with no index and no memory of earlier passes. `running` holds jobs and their deadlines.
fn plain_pass(
    jobs: &[(u32, i64)],
    waiting: &mut Vec<u32>,
    running: &mut Vec<(u32, i64)>,
    now: i64,
    mut free: u32,
) -> Vec<u32> {
    let (mut started, mut promise) = (Vec::new(), None);
    for &job in waiting.iter() {
        let (nodes, limit) = jobs[job as usize];
        if nodes > free {
            let free_at = |at| {
                let back = running.iter().filter(|run| run.1 <= at).map(|run| jobs[run.0 as usize].0);
                free + back.sum::<u32>()
            };
            promise.get_or_insert_with(|| {
                let shadow = running.iter().map(|run| run.1).filter(|&at| free_at(at) >= nodes).min();
                shadow.map_or((i64::MAX, 0), |at| (at, free_at(at) - nodes))
            });
            continue;
        }
        match &mut promise {
            Some((shadow, extra)) if now + limit > *shadow && nodes > *extra => continue,
            Some((shadow, extra)) if now + limit > *shadow => *extra -= nodes,
            _ => {}
        }
        free -= nodes;
        running.push((job, now + limit));
        started.push(job);
    }
    waiting.retain(|job| !started.contains(job));
    started
}

#[test]
fn easy_matches_a_plain_scan_under_requeues_and_lost_nodes() {
    for seed in 0..20 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut queue = Queue::new(Discipline::Easy);
        let (mut jobs, mut waiting, mut running) = (Vec::new(), Vec::new(), Vec::<(u32, i64)>::new());
        for now in 0..1500 {
            if random.random_bool(0.4) {
                let (nodes, limit) = (1 << random.random_range(0..6), random.random_range(1..40));
                queue.submit(jobs.len() as u32, nodes, Span::from_secs(limit));
                waiting.push(jobs.len() as u32);
                jobs.push((nodes, limit));
            }
            if !running.is_empty() {
                let pick = random.random_range(0..running.len());
                let job = running[pick].0;
                match random.random_range(0..10) {
                    0..3 => queue.finished(Ticket(running.swap_remove(pick).0)),
                    3 => {
                        queue.requeue(Ticket(running.swap_remove(pick).0));
                        waiting.insert(waiting.partition_point(|&other| other < job), job);
                    }
                    4 => {
                        running[pick].1 += 7;
                        queue.set_deadline(Ticket(job), Time::from_secs(running[pick].1));
                    }
                    _ => {}
                }
            }
            let busy: u32 = running.iter().map(|run| jobs[run.0 as usize].0).sum();
            let free = (34 - busy).saturating_sub(random.random_range(0..4));
            let expected = plain_pass(&jobs, &mut waiting, &mut running, now, free);
            assert_eq!(pass(&mut queue, now, free), expected, "seed {seed}, second {now}");
        }
    }
}
