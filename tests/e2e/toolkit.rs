//! What is particular to a cluster of the Toolkit's: its image, its topology.yaml and its use of reservations.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/toolkit/config.yaml");
const PLACED: &str = "machine_type = \"c2-standard-4\"\nplacement = \"compact\"\nidle_timeout = \"1h\"";
/// In the Toolkit's form, for the sandbox's first four nodes.
const TOPOLOGY: &str = "# Managed by a script.\n---\n\n- topology: topology/tree\n  cluster_default: true\n  tree:\n    switches:\n    \
    - switch: s0\n      children: s0_0\n    - switch: s0_0\n      nodes: t-a-[0-3]\n";

/// Adds a template like the Toolkit's for this nodeset.
fn add_template(name: &str, cluster: &str, nodeset: &str) {
    let curl = "curl -sS --fail-with-body -H 'authorization: Bearer x' -H 'content-type: application/json'";
    let url = "$EBBTIDE_EMULATOR/compute/v1/projects/lab/global/instanceTemplates";
    let mut properties =
        serde_json::from_str::<Value>(&run(&format!("{curl} {url}/tmpl"))).unwrap()["properties"].take();
    properties["labels"] = json!({ "slurm_cluster_name": cluster, "slurm_nodeset": nodeset });
    properties["metadata"]["items"] = json!([{ "key": "slurm_bucket_path", "value": "gs://t12345/t-files" }]);
    run(&format!("{curl} -d '{}' {url}", json!({ "name": name, "properties": properties })));
}

fn doctor(prefix: &str, options: &str) -> String {
    String::from_utf8(try_run(&format!("{prefix} ebbtide doctor {options}")).stdout).unwrap()
}

#[test]
fn doctor_finds_a_pool_that_the_toolkits_image_would_refuse_and_calls_no_such_boot_sound() {
    sandbox(policy("", ""), "[timing]\nboot = \"1h\"", || {
        hide_systemd();
        kill_service();
        fs::write(
            "other.yaml",
            fs::read_to_string(CONFIG).unwrap().replace("nodeset_name: a", "nodeset_name: b"),
        )
        .unwrap();
        let mut current = "tmpl";
        for (template, (cluster, nodeset), config, expected) in [
            ("own", ("t", "a"), "other.yaml", "ok       templates"),
            ("borrowed", ("t", "b"), CONFIG, "ok       templates"),
            (
                "added",
                ("t", "b"),
                "other.yaml",
                "error    templates: pool `a`: template added is the Toolkit's, and other.yaml has no nodeset `a`",
            ),
            (
                "unsure",
                ("t", "b"),
                "none.yaml",
                "warning  templates: pool `a`: template unsure is the Toolkit's, for another nodeset",
            ),
            (
                "foreign",
                ("u", "a"),
                CONFIG,
                "error    templates: pool `a`: template foreign is the Toolkit's, for cluster `u`",
            ),
        ] {
            add_template(template, cluster, nodeset);
            edit_policy(
                &format!("\"{}\"", std::mem::replace(&mut current, template)),
                &format!("\"{template}\""),
            );
            let said = doctor(&format!("SLURM_CONFIG_YAML={config}"), "");
            assert!(said.contains(expected), "{said}");
        }

        edit_policy("\"foreign\"", "\"own\"");
        for (cause, is_sound) in
            [("Exception: could not find nodeset a", false), ("run(systemctl restart slurmd)", true)]
        {
            let looks = calls("GET", "serialPort").len();
            let trial = std::thread::spawn(|| doctor("", "--live --yes --json"));
            until("its console is read", || calls("GET", "serialPort").len() > looks);
            let vm = vms().remove(0);
            assert_eq!(vm.rsplit_once('-').unwrap().0, "t-a", "the Toolkit would look for another nodeset");
            let text = format!("ERROR: Aborting setup...\n{cause}\nFinished running startup scripts.\n");
            post(json!({ "kind": "console", "vm": vm, "text": text }));
            let report: Value = serde_json::from_str(&trial.join().unwrap()).unwrap();
            assert_eq!(
                (report["live"]["boot_s"].is_f64(), report.to_string().contains("set-up refused it")),
                (is_sound, !is_sound)
            );
            assert!(vms().is_empty());
        }
    });
}

#[test]
fn import_points_out_a_reservation_that_the_toolkit_consumed_unasked() {
    let cloud = "[[template]]\nname = \"t-compute-a-20260101\"\nmachine_type = \"c2-standard-8\"\n[[reservation]]\n\
        name = \"open\"\nzone = \"us-central1-a\"\nmachine_type = \"c2-standard-8\"\ncount = 3\nspecific = false";
    sandbox(policy("", ""), cloud, || {
        fs::write(
            "config.yaml",
            fs::read_to_string(CONFIG).unwrap().replace("projects/lab/reservations/res1", "''"),
        )
        .unwrap();
        let notes = ebbtide("import config.yaml")["notes"].clone();
        assert!(
            notes.as_array().unwrap().len() == 1 && text(&notes[0]).contains("name = \"open\""),
            "{notes}"
        );
        assert_eq!(ebbtide(&format!("import {CONFIG}"))["notes"], json!([]));
    });
}

fn is_slurm_at_least(release: [u32; 3]) -> bool {
    let printed = run("sinfo --version");
    let numbers = printed.rsplit(' ').next().unwrap().split('.').map(|number| number.parse::<u32>().unwrap());
    let is = numbers.ge(release);
    if !is {
        println!("skipped: this needs a later Slurm than {printed}");
    }
    is
}

/// The nodes of each leaf that has any.
fn leaves(topology: &str) -> Vec<String> {
    let shown = run(&format!("scontrol show topology {topology}"));
    let lists = shown
        .lines()
        .filter(|line| line.contains(" Level=0 "))
        .filter_map(|line| line.split("Nodes=").nth(1));
    let mut lists: Vec<String> = lists.filter(|list| list.starts_with("t-")).map(str::to_owned).collect();
    lists.sort();
    lists
}

/// Starts two VMs in one block, which Slurm must show beside each other until they go.
fn assert_follows(topology: &str, rest: &str, all: &str) {
    run("srun -w t-a-[0-1] true");
    until("they share a switch", || leaves(topology) == ["t-a-[0-1]", rest]);
    restart_slurmctld();
    run(&format!("scontrol update nodename=t-a-0 topology={topology}:leaf0"));
    until("the move is undone", || leaves(topology) == ["t-a-[0-1]", rest]);
    assert!(doctor("", "").contains("\n0 errors"));
    assert_eq!(run("srun -N4 hostname").lines().count(), 4);
    run("scontrol update nodename=t-a-[0-3] state=power_down_asap");
    until("they are back under their pool's switch", || leaves(topology) == [all]);
}

#[test]
fn topology_conf_follows_each_vm_by_itself() {
    sandbox(policy("", PLACED), "", || {
        if !is_slurm_at_least([25, 11, 3]) {
            return;
        }
        hide_systemd();
        run("ebbtide slurm-conf --topology --apply");
        assert_follows("default", "t-a-[2-3]", "t-a-[0-3]");

        // A move into a tree that has gone would keep slurmctld from starting.
        for is_served in [true, false] {
            run("ebbtide slurm-conf --topology --apply; srun -w t-a-[0-1] true");
            let is_moved = || run("scontrol show node t-a-0").contains("Topology=default:root:");
            until("they have moved", is_moved);
            (!is_served).then(kill_service);
            run("rm $EBBTIDE_SANDBOX/topology.conf");
            until("the service has noticed", || !is_served || !is_moved());
            apply();
            restart_slurmctld();
            assert!(!is_moved());
        }
    });
}

#[test]
fn topology_works_beside_the_toolkits_yaml_file_as_a_pool_grows() {
    sandbox(policy("", PLACED), "", || {
        if !is_slurm_at_least([25, 11, 3]) {
            return;
        }
        hide_systemd();
        fs::write(dir().join("cloud_topology.yaml"), TOPOLOGY).unwrap();
        run("ln -s cloud_topology.yaml $EBBTIDE_SANDBOX/topology.yaml");
        edit_policy("max = 4", "max = 6");
        apply();
        let said = doctor("", "");
        assert!(said.contains("topology lacks t-a-[4-5]") && said.contains("adds an entry"), "{said}");

        run("ebbtide slurm-conf --topology --apply");
        edit_policy("max = 6", "max = 8");
        apply();
        assert_eq!(fs::read_to_string(dir().join("cloud_topology.yaml")).unwrap(), TOPOLOGY);
        assert_follows("ebbtide", "t-a-[2-7]", "t-a-[0-7]");
        assert_eq!(run("srun -w t-a-[3-7] hostname").lines().count(), 5);
        until("they have moved", || leaves("ebbtide") == ["t-a-[0-2]", "t-a-[3-7]"]);

        // The way back, with a job on the nodes that were moved.
        let id = hold_job("-w t-a-3");
        until_job(id, "RUNNING");
        kill_service();
        run("cd $EBBTIDE_SANDBOX; sed -i 's/ Topology=ebbtide//' ebbtide.conf");
        restart_slurmctld();
        run(
            "cd $EBBTIDE_SANDBOX; scontrol update nodename=t-a-[0-7] topology=; ln -sf cloud_topology.yaml topology.yaml",
        );
        restart_slurmctld();
        assert_eq!((leaves("topology/tree"), job(id, "State")), (vec!["t-a-[0-3]".into()], "RUNNING".into()));
    });
}
