//! Real Slurm takes each line that `node_conf` leads to as it stands, and runs the jobs that the line promises.

use crate::harness::*;

fn pool(name: &str, machine_type: &str, node_conf: &str) -> String {
    format!(
        "\n[pool.{name}]\nmachine_type = {machine_type:?}\ninstance_template = {name:?}\nzones = [\"us-central1-a\"]\n\
         node_count_dynamic_max = 1\nnode_conf = {node_conf:?}\n"
    )
}

#[test]
fn slurm_resets_no_completed_cpu_layout() {
    let layouts = [
        ("Sockets=2 CoresPerSocket=52", "208 2:52:2"),
        ("Sockets=4", "208 4:26:2"),
        ("Boards=2 SocketsPerBoard=2", "208 4:26:2"),
        ("Boards=2", "208 2:52:2"),
        ("CoresPerSocket=13", "208 8:13:2"),
        ("ThreadsPerCore=1", "208 2:104:1"),
        ("Procs=100", "100 1:50:2"),
        ("CPUs=104 Sockets=2 CoresPerSocket=52 ThreadsPerCore=2", "104 2:52:2"),
    ];
    let pools =
        layouts.iter().enumerate().map(|(at, (conf, _))| pool(&format!("p{at}"), "a3-highgpu-8g", conf));
    sandbox(policy("", &pools.collect::<String>()), "", || {
        for (at, (conf, layout)) in layouts.iter().enumerate() {
            assert_eq!(run(&format!("sinfo -h -p p{at} -o '%c %z'")), *layout, "{conf}");
        }
        assert_eq!(run("grep 'error: NodeNames=' $EBBTIDE_SANDBOX/slurmctld.log || true"), "");
    });
}

#[test]
fn a_job_that_names_no_memory_fits_on_all_that_is_not_set_aside() {
    let asides =
        [("mem", "MemSpecLimit=1500", 4), ("core", "CoreSpecCount=1", 2), ("list", "CpuSpecList=0-1", 2)];
    let pools: String = asides.iter().map(|(name, conf, _)| pool(name, "n2-standard-4", conf)).collect();
    sandbox(policy("", &pools), "", || {
        let whole = |(name, _, cpus)| [format!("-p {name} -N1 -n{cpus}"), format!("-p {name} --exclusive")];
        let jobs: Vec<u32> =
            asides.into_iter().flat_map(whole).map(|options| sbatch(&options, "true")).collect();
        jobs.into_iter().for_each(|id| until_job(id, "COMPLETED"));
    });
}

#[test]
fn jobs_get_gpus_by_type_and_other_resources_by_count() {
    let pools = pool("two", "g2-standard-48", "Gres=gpu:l4:2,gpu:spare:1,licence:3")
        + &pool("shared", "g2-standard-24", "Gres=shard:8");
    sandbox(policy("", &pools), "", || {
        let devices = |options: &str| run(&format!("srun {options} sh -c 'echo $CUDA_VISIBLE_DEVICES'"));
        assert_eq!(devices("-p two --gres=gpu:l4:2"), "0,1");
        assert_eq!(devices("-p two --gres=gpu:spare:1,licence:3"), "2");
        assert_eq!(devices("-p shared --gres=shard:4"), "0");
    });
}
