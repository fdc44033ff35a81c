//! Failed VMs that are kept, and what a spare's hook must not be taken for.

use super::*;
use crate::engine::{self, Power};

#[test]
fn of_a_wide_jobs_failed_vms_only_a_few_are_kept_and_only_for_a_while() {
    let policy = "node_count_dynamic_max = 8\nboot_timeout = '5m'\nkeep_failed = '30m'\n\
                  breaker = { failures = 2, trial_after = '6h' }";
    let mut rig = Rig::new(policy, "[[template]]\nname = 't'\nnever_boots = true", &[job("0s", 8, "1m")]);
    assert_eq!(rig.run_to("10m").leaks().vms, 2);
    rig.0.crash(span("1m"), true);
    assert_eq!(rig.run_to("34m").leaks().vms, 2);
    assert_eq!(rig.run_to("38m").leaks(), Leaks::default());
}

#[test]
fn the_hook_for_a_spare_starts_no_second_one() {
    let mut rig = Rig::new("node_count_dynamic_max = 3\nmin_idle = 1", "", &[job("0s", 1, "1m")]);
    // Node 1 stood in while the job had the spare, and has since idled out.
    let spare = NodeId(0);
    assert_eq!([0, 1].map(|node| rig.run_to("30m").view(node).power), [Power::On, Power::Off]);
    rig.0.cluster.obey(&engine::Command::PowerDown, spare);
    // The engine asks Slurm for another spare, and has the hook before any reading shows that node starting.
    let started = |rig: &Rig| rig.notes(EventKind::Started).len();
    let (before, mut at) = (started(&rig), 1_800_000);
    while started(&rig) == before {
        at += 100;
        assert!(at < 1_900_000, "no other spare was started");
        rig.run_to(&format!("{at}ms"));
    }
    let node = rig.records().filter(|(_, record)| record.kind.name() == "started").last().unwrap().1.nodes[0];
    assert_eq!(rig.view(node.0).power, Power::Requested);
    let now = rig.0.now;
    rig.0.tell(engine::Event::Resume { at: now, nodes: &[node], jobs: &[] });
    assert!(rig.0.service.engine.next_for(NodeId(2)).0.contains("when a job needs it"));
    assert_eq!(started(rig.run_to("50m")), before + 1);
}

#[test]
fn a_vm_that_boots_from_before_a_second_resume_is_reset() {
    let mut rig = Rig::new("node_count_dynamic_max = 1", "", &[job("0s", 1, "1m")]);
    let now = rig.run_to("40s").0.now;
    rig.0.tell(engine::Event::Resume { at: now, nodes: &[NodeId(0)], jobs: &[] });
    assert_eq!(rig.run_to("10m").notes(EventKind::Reset).len(), 1);
    assert_eq!((rig.result(0).fate, rig.result(0).requeues), (Fate::Completed, 0));
}
