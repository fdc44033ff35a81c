//! Shadow mode, the cut-over and teardown.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use serde_json::{Value, json};

use crate::harness::*;

const API: &str = "$EBBTIDE_EMULATOR/compute/v1/projects/lab/zones/us-central1-a";
const CURL: &str = "curl -sSf -H 'authorization: Bearer x'";

fn toolkit_labels(pool: &str) -> Value {
    json!({ "slurm_cluster_name": "t", "slurm_instance_role": "compute", "slurm_nodeset": pool, "ghpc_role": "compute" })
}

/// What Google's resume script does, with its labels and none of ours.
fn resume_as_the_toolkit(name: &str) {
    run(&format!("scontrol update nodename={name} state=power_up"));
    until("Slurm resumes it", || slurm_node(name, "statecomplete").contains("powering_up"));
    plant(name, toolkit_labels(name.split('-').nth(1).unwrap()));
    let address = format!("{CURL} {API}/instances/{name} | jq -er '.networkInterfaces[0].networkIP'");
    until("it has an address", || try_run(&address).status.success());
    run(&format!("scontrol update nodename={name} nodeaddr=$({address})"));
}

/// Slurm's real clients, behind a wrapper that records each call in `calls.txt`.
fn start_shadow() -> Child {
    run(r#"mkdir spy; for name in scontrol sinfo squeue scancel sbatch; do
        printf '#!/bin/sh\necho %s "$*" >>%s/calls.txt\nexec %s "$@"\n' $name $PWD $(which $name) >spy/$name
        done; chmod +x spy/*"#);
    let path = format!("{}/spy:{}", env::current_dir().unwrap().display(), env::var("PATH").unwrap());
    let mut command = Command::new(EBBTIDE);
    command.args(["serve", "--shadow"]).env("PATH", path).env("HOME", dir());
    let child = command.stderr(fs::File::create("shadow.log").unwrap()).spawn().unwrap();
    until("the shadow is ready", || try_run("ebbtide status --json | jq -e .ready").status.success());
    child
}

/// Nodes that one reading of Slurm shows alike share a row, and which do is a matter of timing.
#[track_caller]
fn until_compared(node: &str, action: &str, verdict: &str) {
    until(&format!("{action} of {node} is {verdict}"), || {
        ebbtide("shadow")["comparisons"].as_array().unwrap().iter().any(|row| {
            row["action"] == action
                && row["verdict"] == verdict
                && row["nodes"].as_array().unwrap().contains(&json!(node))
        })
    });
}

/// Whatever code asks them.
fn assert_the_clients_refuse_changes() {
    let policy = ebbtide::policy::Policy::load(&dir().join("ebbtide.toml")).unwrap().policy.into_shadow();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let drained =
            ebbtide::slurm::Client::new(&policy).set_state(&["t-a-0".into()], "drain", Some("no")).await;
        assert!(matches!(drained, Err(ebbtide::slurm::Error::Shadow)));
        let reset =
            ebbtide::gce::Client::new(Arc::new(policy)).unwrap().reset("us-central1-a", "t-a-0").await;
        assert!(reset.unwrap_err().message.contains("shadow mode"));
    });
}

#[test]
fn a_shadow_changes_nothing_and_the_cut_over_restarts_no_job() {
    let pools = "\n[pool.b]\ninstance_template = \"tmpl\"\nmachine_type = \"n2-standard-2\"\nzones = [\"us-central1-a\"]\n\
                 node_count_dynamic_max = 1\ncapacity = [{ kind = \"spot\" }]";
    let policy = policy("orphan_grace = \"2s\"", pools);
    let cloud = "[timing]\nprovision = \"5s\"\nboot = \"4s\"\ndelete = \"4s\"";
    sandbox_with(Setup { policy, cloud, options: &["--no-agent"] }, || {
        kill_service();
        let mut shadow = start_shadow();
        assert_eq!(ebbtide("status")["role"], "shadow");
        assert!(refused("ebbtide breaker reset a").0.contains("changes nothing"));

        ["t-a-0", "t-a-1", "t-b-0"].into_iter().for_each(resume_as_the_toolkit);
        until_compared("t-a-0", "create", "same");
        until_compared("t-b-0", "create", "differs");
        until_compared("t-a-0", "power_down", "only_ebbtide");
        let id = hold_job("-p a -w t-a-0");
        until_job(id, "RUNNING");

        // The other manager is slower to let go of an idle node.
        until_compared("t-a-1", "power_down", "only_ebbtide");
        run("scontrol update nodename=t-a-1 state=power_down");
        until_compared("t-a-1", "delete", "only_ebbtide");
        run(&format!("{CURL} -X DELETE {API}/instances/t-a-1"));
        until_compared("t-a-1", "power_down", "same");
        until_compared("t-a-1", "delete", "same");
        assert_eq!(events("--kind would_power_down --node t-a-1").len(), 1, "a wish is told once");
        let shown = run("ebbtide shadow");
        assert!(
            shown.contains("spot in us-central1-a") && shown.contains("on-demand in us-central1-a"),
            "{shown}"
        );
        assert_the_clients_refuse_changes();
        shadow.kill().and_then(|()| shadow.wait()).unwrap();

        let changes = [calls("POST", "/compute/"), calls("DELETE", "/compute/"), calls("PATCH", "/compute/")];
        assert_eq!(changes.map(|calls| calls.len()), [3, 1, 0], "only the test's own");
        let commands = fs::read_to_string("calls.txt").unwrap();
        let reads = ["sinfo ", "squeue ", "scontrol show ", "scontrol -a -o show "];
        assert!(commands.contains("sinfo ") && commands.contains("scontrol "));
        assert_eq!(commands.lines().find(|line| !reads.iter().any(|read| line.starts_with(read))), None);
        assert!(fs::read_to_string("shadow.log").unwrap().contains("would_delete"));

        revive_service();
        until_node("t-a-0", "busy");
        assert_eq!(events("--kind adopted --node t-a-0").len(), 1);
        assert!(events("--kind would_create").is_empty());
        pass_polls(4);
        assert_eq!((job(id, "State"), restarts(id)), ("RUNNING".into(), 0));
        finish(id);
        until_only(&["t-b-0"]);
        assert_eq!(lifetimes().len(), 3);
    });
}

#[test]
fn teardown_waits_for_jobs_and_removes_what_we_own_and_nothing_else() {
    let pools = "node_count_static = 1\nidle_timeout = \"1h\"\nplacement = \"compact\"\n\
                 [pool.flex]\ninstance_template = \"gpu\"\nmachine_type = \"h4d-highmem-192\"\nzones = [\"us-central1-a\"]\n\
                 node_count_dynamic_max = 2\nidle_timeout = \"1h\"\ncapacity = [{ kind = \"flex-start\" }]";
    sandbox(policy("", pools), "[timing]\nflex_wait = \"1s\"", || {
        plant("t-a-4", json!({ "slurm_cluster_name": "other", "slurm_instance_role": "compute" }));
        plant("t-gone-0", toolkit_labels("gone"));
        run("scontrol update nodename=t-a-3 state=drain reason='bad disk'; \
             scontrol create reservation reservationname=theirs nodes=t-a-3 users=root starttime=now+9days duration=5 flags=maint");
        let (long, brief) = (hold_job("-p a -w t-a-[1-2]"), sbatch("-p flex -N2 -t 30", "true"));
        until_job(long, "RUNNING");
        until_job(brief, "COMPLETED");
        until_node("t-a-0", "idle");
        until("the flex VMs are fenced", || run("scontrol show reservations").contains("ebbtide_t_"));

        let list = ebbtide("teardown --dry-run");
        assert_eq!(list["vms"], json!(["t-a-0", "t-a-1", "t-a-2", "t-flex-0", "t-flex-1"]));
        assert_eq!(
            (&list["busy_nodes"], &list["left_alone"]),
            (&json!(["t-a-1", "t-a-2"]), &json!(["t-gone-0"]))
        );
        for kind in ["instanceGroupManagers", "resourcePolicies", "instanceTemplates"] {
            assert!(list["resources"].to_string().contains(kind), "{list}");
        }
        assert!(run("ebbtide teardown --dry-run").contains("delete 5 VMs: t-a-[0-2],t-flex-[0-1]"));
        assert!(refused("echo yes | ebbtide teardown").0.contains("nothing has changed"));
        assert_eq!((vms().len(), slurm_node("t-a-0", "reason")), (7, "none".into()));

        let mut command = Command::new("sh");
        let mut teardown =
            command.args(["-c", "echo t | ebbtide teardown"]).stdout(Stdio::null()).spawn().unwrap();
        until("the idle VMs are gone", || vms() == ["t-a-1", "t-a-2", "t-a-4", "t-gone-0"]);
        let pending = sbatch("-p a", "true");
        assert!(teardown.try_wait().unwrap().is_none());
        finish(long);
        until("it ends", || teardown.try_wait().unwrap().is_some());
        assert!(teardown.wait().unwrap().success());
        assert_eq!(vms(), ["t-a-4", "t-gone-0"]);
        until_only(&["t-a-4", "t-gone-0"]);
        assert_eq!(run("scontrol -o show reservations | cut -d' ' -f1"), "ReservationName=theirs");

        kill_service();
        revive_service();
        pass_polls(4);
        assert_eq!((lifetimes().len(), restarts(long), job(pending, "State")), (7, 0, "PENDING".into()));
        assert_eq!(slurm_node("t-a-3", "reason"), "bad disk");

        assert!(run("ebbtide doctor || true").contains("a teardown has left nodes drained"));

        // The way back; and then by force, with no service.
        run(&format!("scancel {pending}; scontrol update nodename=t-a-0 state=resume"));
        until_node("t-a-0", "idle");
        let doomed = hold_job("-p a");
        until_job(doomed, "RUNNING");
        kill_service();
        run("timeout 120 ebbtide teardown --yes --force");
        assert_eq!((vms().len(), job(doomed, "State")), (2, "PENDING".into()));
    });
}

/// Runs the commands under a heading of docs/migrating.md, with the sandbox's restarts in place of systemd's.
fn follow_the_manual(heading: &str) {
    let manual = include_str!("../../docs/migrating.md");
    let block = manual.split(heading).nth(1).unwrap().split("```").nth(1).unwrap();
    let mut variables = String::new();
    for line in block.lines().skip(1).map(|line| line.split('#').next().unwrap().trim()) {
        match line {
            "systemctl restart slurmctld" => restart_slurmctld(),
            "systemctl enable --now ebbtide" => revive_service(),
            "systemctl disable --now ebbtide" => kill_service(),
            _ if line.ends_with("slurmcmd.timer") => {}
            _ if line.starts_with("NODES=") => variables = run(&format!("{line}; declare -p NODES")),
            _ => drop(run(&format!("cd $EBBTIDE_SANDBOX\n{variables}\n{line}"))),
        }
    }
}

/// Gives the sandbox the Toolkit's hooks, node lines and gres.conf, and no file of ours.
fn become_a_toolkit_cluster() {
    kill_service();
    // The Toolkit takes an N4A's cores for threads, and so declares half of them.
    let nodes = "\
        NodeName=t-a-[0-3] State=CLOUD RealMemory=1860368 Boards=1 SocketsPerBoard=2 CoresPerSocket=52 ThreadsPerCore=1 CPUs=104 Gres=gpu:8\n\
        NodeSet=a Nodes=t-a-[0-3]\n\
        NodeName=t-arm-[0-1] State=CLOUD RealMemory=31408 Boards=1 SocketsPerBoard=1 CoresPerSocket=4 ThreadsPerCore=1 CPUs=4\n\
        NodeSet=arm Nodes=t-arm-[0-1]\n";
    // It names the GPUs' model here from Slurm 25.05, but never in the node line.
    let gres =
        format!("NodeName=t-a-[0-3] Name=gpu Type=nvidia-h100-80gb File={}/dev/gpu[0-7]\n", dir().display());
    fs::write(dir().join("cloud.conf"), nodes).unwrap();
    fs::write(dir().join("cloud_gres.conf"), gres).unwrap();
    run("cd $EBBTIDE_SANDBOX; sed -E '1d; /^(Prolog|NodeName)/d; s|Program=.*|Program=/bin/true|' ebbtide.conf >>cloud.conf
        sed -i 's/^Include .*/include cloud.conf/' slurm.conf; ln -sf cloud_gres.conf gres.conf
        rm -r ebbtide.conf ebbtide-gres.conf state/*");
    restart_slurmctld();
}

#[test]
fn jobs_outlast_the_manuals_cut_over_and_its_way_back() {
    let pools = "machine_type = \"a3-highgpu-8g\"\nthreads_per_core = 1\nidle_timeout = \"1h\"\n[pool.arm]\n\
        machine_type = \"n4a-standard-8\"\ninstance_template = \"arm\"\nzones = [\"us-central1-a\"]\nnode_count_dynamic_max = 2";
    // Slurm takes a node that reports late, just after a very quick boot, for one that has rebooted.
    sandbox(policy("", pools), "[timing]\nboot = \"15s\"", || {
        hide_systemd();
        become_a_toolkit_cluster();
        ["t-a-0", "t-a-1", "t-a-2", "t-arm-0"].into_iter().for_each(resume_as_the_toolkit);
        let jobs = [
            hold_job("-p a --no-requeue --gres=gpu:8 -w t-a-[0-1]"),
            hold_job("-p arm --no-requeue -w t-arm-0"),
        ];
        jobs.into_iter().for_each(|id| until_job(id, "RUNNING"));
        let devices = |options: &str| run(&format!("srun -p a {options} sh -c 'echo $CUDA_VISIBLE_DEVICES'"));
        let assert_no_harm = || {
            assert!(jobs.into_iter().all(|id| job(id, "State") == "RUNNING" && restarts(id) == 0));
            assert_eq!(run("sinfo -h -O statecomplete: | grep -E 'inval|drain|^down' || true"), "");
        };

        follow_the_manual("## 3. Cut over");
        until_node("t-a-1", "busy");
        assert_eq!(devices("-w t-a-2 --gres=gpu:2"), "0,1");
        assert_eq!(["t-arm-0", "t-arm-1"].map(|name| slurm_node(name, "cpus")), ["4", "8"]);
        assert_eq!(run("srun -p arm -c8 hostname"), "t-arm-1");
        assert_no_harm();

        follow_the_manual("### GPUs by model");
        assert_eq!(devices("-w t-a-3 --gres=gpu:h100:2"), "0,1");
        assert_eq!(devices("-w t-a-2 --gres=gpu:2"), "0,1");
        assert_no_harm();

        run("scontrol update nodename=t-a-3,t-arm-1 state=power_down");
        ["t-a-3", "t-arm-1"].into_iter().for_each(|name| until_node(name, "off"));
        follow_the_manual("## The way back");
        assert!(run("scontrol show config | grep ResumeProgram").ends_with("/bin/true"));
        assert_no_harm();
        assert_eq!(lifetimes().len(), 6);
    });
}
