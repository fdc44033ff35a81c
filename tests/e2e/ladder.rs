//! A ladder with the site's own VMs first and the cloud behind them. The provider is the shipped example.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const LADDER: &str = "capacity = [{ provider = 'lab', image = 'one', limit = 2 }, { kind = 'on-demand' }]";

fn lab() -> String {
    format!(
        "[provider.lab]\nkind = 'command'\nprogram = '{ROOT}/tests/data/faulty-provider'\ntimeout = '14s'\nlist_timeout = '10s'\n"
    )
}

/// Each job takes whole nodes. `pool` has more keys for the pool.
fn mixed(pool: &str) -> String {
    let ladder = if pool.contains("capacity") { "" } else { LADDER };
    policy("", &format!("node_count_dynamic_max = 6\n{ladder}\n{pool}\n{}", lab()))
}

fn on_premises_only(pool: &str) -> String {
    format!(
        "version = 1\ncluster = 't'\n{}[pool.a]\nmachine = {{ vcpus = 2, memory_gib = 4 }}\n{pool}",
        lab()
    )
}

fn set_fault(fault: &str) {
    fs::write(dir().join("fault"), fault).unwrap();
}

/// What the provider really has, whatever its fault.
fn site_vms() -> Vec<Value> {
    let files = fs::read_dir(dir().join("example-provider")).into_iter().flatten().flatten();
    let records = files.map(|file| file.path()).filter(|path| path.extension() == Some("vm".as_ref()));
    records.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok()).collect()
}

fn site_names() -> Vec<String> {
    site_vms().iter().map(|vm| text(&vm["name"])).collect()
}

fn nodes_of(id: u32) -> Vec<String> {
    run(&format!("scontrol show hostnames '{}'", job(id, "NodeList"))).lines().map(str::to_owned).collect()
}

/// Starts a job, and returns it with the capacity of each of its nodes once its script has begun.
fn start(options: &str) -> (u32, Vec<String>) {
    let script =
        "echo $SLURM_JOB_NODELIST >>began-$SLURM_JOB_ID; until [ -e done-$SLURM_JOB_ID ]; do sleep 0.2; done";
    let id = sbatch(&format!("--exclusive {options}"), script);
    (id, await_start(id))
}

fn await_start(id: u32) -> Vec<String> {
    until(&format!("job {id} has begun"), || {
        let both: Vec<String> = vms().into_iter().filter(|name| site_names().contains(name)).collect();
        assert_eq!(both, [""; 0], "these have two VMs");
        fs::exists(format!("began-{id}")).unwrap()
    });
    assert_eq!(run(&format!("cat began-{id}")), job(id, "NodeList"), "it began once");
    nodes_of(id).iter().map(|name| text(&node(name)["capacity"])).collect()
}

fn until_empty() {
    until_only(&[]);
    until("the site has no VM", || site_vms().is_empty());
}

fn until_readable(is_readable: bool) {
    until("the provider's state is known", || {
        ebbtide("status")["providers"][0]["error"].is_null() == is_readable
    });
}

fn set_idle_timeout(from: &str, to: &str) {
    edit_policy(&format!("idle_timeout = '{from}'"), &format!("idle_timeout = '{to}'"));
    run("ebbtide reload");
}

#[test]
fn jobs_fill_the_site_and_burst_and_the_burst_vm_goes_first() {
    let ladder = LADDER.replace("on-demand", "spot");
    sandbox(mixed(&format!("idle_timeout = '1h'\n{ladder}")), "", || {
        let jobs = [start(""), start(""), start("")];
        assert_eq!(jobs.each_ref().map(|(_, capacity)| &capacity[0]), ["on-premises", "on-premises", "spot"]);
        assert_eq!(story(jobs[2].0), ["on-premises lab reservation_full", "spot a created"]);
        assert_eq!(ebbtide(&format!("why {}", jobs[0].0))["attempts"][0]["provider"], "lab");
        let status = ebbtide("status");
        assert_eq!(
            status["pools"][0]["room"],
            json!([{ "provider": "lab", "total": 2, "free": 0, "ours": 2 }])
        );
        assert_eq!(run("ebbtide nodes --capacity on-premises"), "t-a-[0-1]");

        finish(jobs[2].0);
        until("the burst VM is free", || slurm_node("t-a-2", "StateComplete").starts_with("idle"));
        let (later, capacity) = start("");
        assert_eq!((capacity, lifetimes().len()), (vec!["spot".to_owned()], 1));

        [jobs[0].0, jobs[1].0, later].into_iter().for_each(finish);
        set_idle_timeout("1h", "6s");
        until_empty();
        let order: Vec<Value> =
            events("--kind power_down").iter().map(|event| event["nodes"].clone()).collect();
        assert_eq!(order[0], json!(["t-a-2"]), "{order:?}");
        let cost = ebbtide("cost --since 1h --by capacity");
        let row = |name: &str| {
            cost["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap()
        };
        assert!(
            row("on-premises")["cost_usd"]["total"] == 0.0 && row("spot")["cost_usd"]["total"] != 0.0,
            "{cost}"
        );
    });
}

#[test]
fn a_job_never_has_nodes_on_both_sides() {
    sandbox(mixed("idle_timeout = '1h'"), "", || {
        // Slurm gives this job a warm node of each kind, and no hook runs.
        let (first, second, burst) = (start("").0, start("").0, start("").0);
        [second, burst].into_iter().for_each(finish);
        until("both are free", || run("sinfo -h -t idle -O statecomplete: -N | grep -cv power") == "2");
        let (split, capacity) = start("-N2");
        assert_eq!((capacity, restarts(split)), (vec!["on-demand".to_owned(); 2], 1));

        // This one gets the site's warm node, beside more than the site has room for.
        finish(first);
        until("it is free", || slurm_node("t-a-0", "StateComplete").starts_with("idle"));
        let (large, capacity) = start("-N3 --no-requeue");
        assert_eq!((capacity, restarts(large)), (vec!["on-demand".to_owned(); 3], 1));
    });
}

#[test]
fn an_srun_outgrows_the_site_and_a_teardown_goes_round_a_provider_that_is_down() {
    sandbox(mixed("idle_timeout = '1h'"), "", || {
        srun("-N2 true");
        assert_eq!(run("srun -N3 hostname | sort -u | wc -l"), "3");
        assert_eq!((site_vms().len(), vms().len()), (2, 1));

        set_fault("crash");
        until_readable(false);
        for flag in ["--dry-run", "--yes"] {
            let (said, _) = refused(&format!("ebbtide teardown {flag} >list"));
            assert!(said.contains("not complete") && said.contains("provider lab: "), "{said}");
            assert!(run("cat list").contains("delete 1 VM"));
        }
        assert_eq!((site_vms().len(), vms().len()), (2, 0));
        until("the stuck VMs are named", || run("ebbtide status").contains("in lab cannot be deleted: "));
        assert!(run("ebbtide doctor || true").contains("in lab cannot be deleted: "));
        set_fault("");
        run("ebbtide teardown --yes");
        assert!(site_vms().is_empty());
    });
}

#[test]
fn jobs_run_in_the_cloud_while_the_provider_hangs_or_crashes() {
    sandbox(mixed(""), "", || {
        for fault in ["hang", "crash", "hang-create"] {
            set_fault(fault);
            let host = run("srun hostname");
            assert!(lifetimes().last().is_some_and(|vm| vm["name"] == host), "{fault}");
            until_empty();
            set_fault("");
            until_readable(true);
        }
        // The listing before each create spared the first two. The third is not tried again for the next job.
        assert_eq!(run("srun true; grep ^create $EBBTIDE_SANDBOX/provider-calls"), "create hang-create");
    });
}

#[test]
fn a_name_that_the_provider_may_hold_gets_no_second_vm() {
    sandbox(mixed("idle_timeout = '1h'"), "", || {
        set_fault("die-in-create");
        let (in_doubt, capacity) = start("");
        assert_eq!((capacity, site_names()), (vec!["on-demand".to_owned()], vec!["t-a-0".to_owned()]));
        assert!(run("ebbtide status").contains("Provider lab cannot be read"));
        set_fault("");
        until("its VM is found", || node("t-a-0")["provider"] == "lab" || site_vms().is_empty());
        finish(in_doubt);
        set_idle_timeout("1h", "2s");
        until_empty();

        // A VM that cannot be deleted keeps its name too.
        until("every node is off", || run("sinfo -h -O statecomplete:").ends_with("powered_down"));
        let (done, capacity) = start("-w t-a-0");
        assert_eq!(capacity, ["on-premises"]);
        set_fault("crash");
        finish(done);
        until("its node is closed", || slurm_node("t-a-0", "Reason").contains("may have a VM of this name"));
        let (next, capacity) = start("");
        assert_eq!(capacity, ["on-demand"]);
        finish(next);
        set_fault("");
        until_empty();
        until("it is open again", || !slurm_node("t-a-0", "StateComplete").contains("drain"));
    });
}

#[test]
fn a_provider_that_hangs_at_the_services_start_holds_up_no_job() {
    sandbox(mixed(""), "", || {
        let (running, _) = start("");
        let before = site_vms()[0]["id"].clone();
        kill_service();
        set_fault("hang");
        let script = "echo $SLURM_JOB_NODELIST >>began-$SLURM_JOB_ID; until [ -e done-$SLURM_JOB_ID ]; do sleep 0.2; done";
        let waiting = sbatch("--exclusive", script);
        until_job(waiting, "CONFIGURING");
        revive_service();
        assert_eq!(await_start(waiting), ["on-demand"]);
        until_readable(false);
        assert_eq!(node("t-a-0")["state"], "busy");
        assert!(run("ebbtide status").contains("provider lab: free count unknown, 1 ours"));
        set_fault("");
        until("its VM is adopted", || node("t-a-0")["capacity"] == "on-premises");
        assert_eq!((&site_vms()[0]["id"], restarts(running), restarts(waiting)), (&before, 0, 0));
        assert!(node("t-a-0")["old_template"].is_null());
        [running, waiting].into_iter().for_each(finish);
        until_empty();
    });
}

#[test]
fn a_vm_that_goes_during_its_providers_outage_and_a_restart_is_billed_until_it_was_last_seen() {
    sandbox(mixed("idle_timeout = '1h'"), "", || {
        let began = now();
        finish(start("").0);
        set_fault("crash");
        until_readable(false);
        let lost = now();
        let example = format!("{ROOT}/packaging/example-provider");
        run(&format!("echo '{}' | {example} delete", site_vms()[0]));
        assert!(site_vms().is_empty());
        until("the cloud has been listed for a while", || now() > lost + 12.0);
        kill_service();
        set_fault("");
        revive_service();
        let cost = || ebbtide("cost --since 1h");
        until("its bill has ended", || cost()["notes"].to_string().contains("until it last saw them"));
        let parts = cost()["node_s"].clone();
        let billed: f64 = ["booting", "busy", "idle"].iter().filter_map(|part| parts[part].as_f64()).sum();
        assert!(billed > 0.0 && billed <= lost - began, "{billed} of {}", lost - began);
    });
}

#[test]
fn a_spent_budget_caps_only_the_cloud_and_a_missing_program_buys_nothing() {
    sandbox(mixed("budget.monthly = 0"), "", || {
        until("the budget is spent", || run("ebbtide why t-a-5").contains("budget"));
        let (free, capacity) = start("-N2");
        assert_eq!(capacity, ["on-premises"; 2]);
        let next = sbatch("--exclusive", "true");
        finish(free);
        until_job(next, "COMPLETED");
        until_empty();

        edit_policy("budget.monthly = 0", "");
        edit_policy("faulty-provider", "faulty-provder");
        assert!(refused("ebbtide check").0.contains("cannot be started"));
        until("no VM is at stake", || try_run("ebbtide reload").status.success());
        let is_refused = |id: u32| story(id).contains(&"on-premises lab config_error".to_owned());
        let stuck = sbatch("", "true");
        until("the job is refused", || is_refused(stuck));
        run(&format!("scancel {stuck}"));
        kill_service();
        revive_service();
        let next = sbatch("", "true");
        until("a service that starts with the mistake refuses a job too", || is_refused(next));
        assert!(lifetimes().is_empty());
    });
}

#[test]
fn providers_come_and_go_by_an_edit_but_never_with_their_vms() {
    sandbox(policy("", "idle_timeout = '1h'\ncapacity = [{ kind = 'on-demand' }]"), "", || {
        let (in_cloud, _) = start("");
        let (plain, ladder) = ("capacity = [{ kind = 'on-demand' }]", format!("{LADDER}\n{}", lab()));
        edit_policy(plain, &ladder);
        run("ebbtide reload");
        let (at_site, capacity) = start("");
        assert_eq!(capacity, ["on-premises"]);
        edit_policy("faulty-provider", "faulty-provder");
        assert!(refused("ebbtide reload").0.contains("provider `lab` would lose sight of its VMs"));
        edit_policy("faulty-provder", "faulty-provider");
        edit_policy(&ladder, plain);
        assert!(refused("ebbtide reload").0.contains("provider `lab` cannot be removed while it has VMs"));
        edit_policy(plain, &format!("{plain}\n{}", lab()));
        run("ebbtide reload");
        [in_cloud, at_site].into_iter().for_each(finish);
        assert_eq!((restarts(in_cloud), restarts(at_site)), (0, 0));
        set_idle_timeout("1h", "2s");
        until_empty();
        edit_policy(&lab(), "");
        until("the provider may go", || try_run("ebbtide reload").status.success());
        assert_eq!(run("srun hostname | wc -l"), "1");
        assert!(ebbtide("status")["providers"].is_null());
    });
}

#[test]
fn a_pool_with_no_cloud_stages_checks_rolls_out_and_is_torn_down() {
    let pool = format!(
        "node_count_static = 1\nnode_count_dynamic_max = 1\ncapacity = [{{ provider = 'lab', image = 'one' }}]\n\
         health.commands = [{{ name = 'ok', run = ['/bin/true'] }}]\nstage = [{{ name = 'near', source = '{ROOT}/tests/data/manual/meshes' }}, \
         {{ name = 'far', source = 'gs://lab/meshes/' }}]"
    );
    let bucket = format!("lab={ROOT}/tests/data/manual");
    sandbox_with(
        Setup { policy: on_premises_only(&pool), cloud: "", options: &["--bucket", &bucket] },
        || {
            until_node("t-a-0", "idle");
            run("srun sh -c 'cmp $EBBTIDE_DATA/near/wing.txt $EBBTIDE_DATA/far/wing.txt'");
            assert_eq!(ebbtide("stage status")["nodes"][0]["datasets"][1]["state"], "ready");
            until("the agent's phases are in", || {
                ebbtide("latency")["pools"][0]["phases_s"]["staging"]["samples"] == 1
            });
            assert!(!run("ebbtide cost; ebbtide budget").contains("Google"));
            let doctor = run("ebbtide doctor --live --yes");
            assert!(doctor.contains("ok       providers") && !doctor.contains("quota"), "{doctor}");

            edit_policy("image = 'one'", "image = 'two'");
            run("ebbtide reload && ebbtide rollout a");
            until("the rollout is done", || ebbtide("status")["pools"][0]["rollout"]["state"] == "done");
            assert!(site_vms().iter().all(|vm| vm["options"]["image"] == "two") && !site_vms().is_empty());

            run("ebbtide teardown --yes");
            assert!(site_vms().is_empty() && calls("GET", "compute/v1").is_empty());
        },
    );
}

#[test]
fn a_hypervisors_window_names_its_jobs_and_moves_its_vms() {
    let pool = "node_count_static = 1\ncapacity = [{ provider = 'lab' }]\n\
                maintenance = { signal_lead = '8s', requeue_lead = '6s' }";
    sandbox(on_premises_only(pool), "", || {
        until_node("t-a-0", "idle");
        let id = hold_job("--time=60");
        until_job(id, "RUNNING");
        assert!(
            refused("ebbtide maintenance schedule --host hall/hv1 --at 1h --for 1h").0.contains("one of lab")
        );
        assert!(run("ebbtide maintenance schedule --host hv2 --at 3d --for 1h").contains("no VM of ours"));
        assert_eq!(ebbtide("maintenance schedule --host hv1 --at 14s --for 1h")["nodes"], json!(["t-a-0"]));
        let impact = ebbtide("maintenance impact");
        assert_eq!(
            (&impact["jobs"][0]["id"], &impact["windows"][0]["host"]),
            (&json!(id), &json!("lab/hv1"))
        );
        until("the job runs on the other host", || {
            node("t-a-0")["block"] == "hv2" && job(id, "State") == "RUNNING"
        });
        assert_eq!(restarts(id), 1);
        let windows = ebbtide("maintenance list")["windows"].clone();
        assert_eq!((&windows[0]["nodes"], &windows[1]["nodes"][0]["name"]), (&json!([]), &json!("t-a-0")));
    });
}
