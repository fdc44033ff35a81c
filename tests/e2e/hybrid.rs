//! ebbtide as a guest in a slurm.conf that has settings, nodes and power-saving programs of its own.

use std::fs;

use crate::harness::*;

fn with_site(pool: &str, site: &str, body: impl FnOnce()) {
    sandbox_with(Setup { policy: policy("", pool), cloud: "", options: &["--slurm-conf", site] }, body);
}

fn doctor() -> String {
    String::from_utf8(try_run("ebbtide doctor").stdout).unwrap()
}

#[test]
fn a_setting_survives_in_every_form_that_slurm_reads() {
    with_site("", "PrivateData=jobs", || {
        let main = dir().join("slurm.conf");
        let plain = fs::read_to_string(&main).unwrap();
        fs::write(dir().join("t.conf"), "PrivateData=users\n").unwrap();
        for (form, kept) in [
            ("privatedata = usage\r", "usage"),
            ("PrivateData=nodes,\\\naccounts # not users", "accounts"),
            ("PrivateData=jobs\nPrivateData=\"events\"", "events"),
            ("include %c.conf", "users"),
        ] {
            fs::write(&main, plain.replace("PrivateData=jobs", form)).unwrap();
            apply();
            until(&format!("Slurm has {kept}"), || {
                try_run(&format!("scontrol show config | grep ^PrivateData | grep {kept}")).status.success()
            });
        }
        fs::write(&main, plain.replace("power_save_interval=1", "power_save_interval=2")).unwrap();
        assert!(doctor().contains("SlurmctldParameters"), "{}", doctor());
    });
}

#[test]
fn the_sites_nodes_keep_their_own_power_saving() {
    let site = "ResumeProgram=/bin/true\nSuspendProgram=/bin/true\nNodeName=cellar[1-2] NodeAddr=127.0.9.[1-2] State=CLOUD\n\
        PartitionName=cellar Nodes=cellar[1-2] ResumeTimeout=5 Default=YES";
    with_site("", site, || {
        assert!(doctor().contains("error    slurm-conf: ebbtide's hook replaces ResumeProgram=/bin/true"));
        // Each program records its call, and then hangs.
        run("for name in resume suspend resume_fail; do
            printf '#!/bin/sh\\necho $1 $(cat $SLURM_RESUME_FILE </dev/null) >>$0.log\\nexec sleep 300\\n' >$name
            chmod +x $name; echo \"site_$name = '$PWD/$name'\"; done >keys
            sed -i '/^ResumeProgram/d; /^SuspendProgram/d' $EBBTIDE_SANDBOX/slurm.conf");
        edit_policy("[pool.a]", &format!("[slurm]\n{}\n[pool.a]", run("cat keys")));
        apply();
        let calls = |name: &str| fs::read_to_string(format!("{name}.log")).unwrap_or_default();

        let theirs = sbatch("-w cellar1", "true");
        until("the site's node is woken", || calls("resume").starts_with("cellar1 {"));
        assert!(calls("resume").contains(&format!("\"job_id\":{theirs}")));
        until("it has failed to start", || calls("resume_fail").starts_with("cellar1\n"));
        run(&format!("scancel {theirs}; scontrol update nodename=cellar2,t-a-0 state=power_up"));
        assert_eq!(run("srun -p a -w t-a-0 hostname"), "t-a-0");
        run("scontrol update nodename=cellar2 state=power_down_force");
        until("the other is suspended", || calls("suspend").contains("cellar2"));
        until_only(&[]);
        assert!(calls("resume").contains("cellar2") && !run("cat *.log").contains("t-a-"));
    });
}

#[test]
fn our_nodes_take_no_hardware_from_the_sites_defaults() {
    let site = "GresTypes=nic\nNodeName=DEFAULT Boards=2 SocketsPerBoard=4 TmpDisk=900000 Gres=nic:2 MemSpecLimit=500\n\
        PartitionName=DEFAULT ResumeTimeout=1 Default=YES MaxTime=60";
    with_site("", site, || {
        assert_eq!(run("sinfo -h -o '%c %z %d %l'"), "2 1:1:2 0 1:00:00");
        assert!(!run("sinfo -h -o %G").contains("nic"));
        until_job(sbatch("-N1 -n2", "true"), "COMPLETED");
        assert_eq!(lifetimes().len(), 1);
        assert!(doctor().contains("inherit MemSpecLimit=500 from NodeName=DEFAULT"));
    });
}

#[test]
fn doctor_finds_a_missing_cgroup_conf_and_nodes_outside_the_topology() {
    with_site("", "", || {
        run("cd $EBBTIDE_SANDBOX; echo 'SwitchName=s Nodes=t-a-[0-1]' >topology.conf
            sed -i '1a TopologyPlugin=topology/tree' slurm.conf");
        restart_slurmctld();
        assert!(doctor().contains("error    slurm-conf: Slurm's topology lacks t-a-[2-3]"), "{}", doctor());
        run("cd $EBBTIDE_SANDBOX; sed -i /^ProctrackType/d slurm.conf; rm -f cgroup.conf");
        assert!(doctor().contains("cgroup.conf is missing"));
        run("echo CgroupPlugin=disabled >$EBBTIDE_SANDBOX/cgroup.conf");
        assert!(doctor().contains("proctrack/cgroup can start no job"));
    });
}

#[test]
fn slurmctld_outlives_an_apply_after_the_site_has_added_nodes() {
    with_site("", "NodeName=cellar1 NodeAddr=127.0.9.1 State=CLOUD", || {
        assert_eq!(apply()["restart_needed"], false);
        run(
            "sed -i 's/^NodeName=cellar1.*/&\\nNodeName=cellar2 NodeAddr=127.0.9.2 State=CLOUD/' $SLURM_CONF",
        );
        apply();
        until("Slurm has the node", || try_run("scontrol show node cellar2").status.success());
        assert!(!run("cat $EBBTIDE_SANDBOX/slurmctld.log").contains("fatal"));
    });
}
