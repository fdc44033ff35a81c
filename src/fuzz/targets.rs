//! The parsers that the whole crate can reach. A private one has its `fuzz_` test beside it.

use super::{run, run_on_text};
use crate::agent::report::Report;
use crate::policy::Policy;
use crate::policy::metadata::Config;
use crate::slurm::{hostlist, resume_file};
use crate::trace;
use crate::world::CloudFile;

macro_rules! sample {
    ($path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $path))
    };
}

#[test]
fn fuzz_hostlists() {
    run_on_text("hostlists", &["hpc-a-[0-3,7,010-012],login", "r[1-2]n[01-03]-ib a1 b", "n5"], |text| {
        let mut names = Vec::new();
        let counted =
            hostlist::for_each(text, |name| names.extend((names.len() < 1000).then(|| name.to_owned())));
        // A stray bracket is kept in a name, as Slurm keeps it, and such a name has no hostlist.
        if !names.iter().any(|name| name.contains(['[', ']'])) {
            assert_eq!(hostlist::expand(&hostlist::compress(&names)).as_ref(), Ok(&names));
        }
        counted.is_ok()
    });
}

#[test]
fn fuzz_resume_files() {
    let samples = [
        sample!("tests/data/slurm/22.05/resume-file.json"),
        sample!("tests/data/slurm/24.11/resume-file.json"),
    ];
    run_on_text("resume-files", &samples, |text| {
        resume_file::parse(text)
            .is_ok_and(|jobs| jobs.iter().all(|job| hostlist::for_each(&job.nodes, |_| {}).is_ok()))
    });
}

#[test]
fn fuzz_traces() {
    let texts = [
        sample!("tests/data/traces/sacct.psv"),
        sample!("tests/data/traces/sacct.txt"),
        sample!("tests/data/traces/sacct.json"),
        sample!("tests/data/traces/jobcomp.txt"),
        sample!("tests/data/traces/small.swf"),
    ];
    let mut samples = texts.map(|text| text.as_bytes().to_vec()).to_vec();
    samples.push(texts[0].replace('|', "\t").replace("2024-03-14T", "14/03/2024 ").into());
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packed, &samples[0]).unwrap();
    samples.push(packed.finish().unwrap());
    run("traces", &samples, |bytes| {
        let read = trace::read_from(bytes, &trace::Options::default());
        read.inspect(|trace| assert!(trace.jobs.is_sorted_by_key(|job| job.submit))).is_ok()
    });
}

#[test]
fn fuzz_guest_attributes() {
    let report = r#"{"version": 1, "uptime_s": 93.2, "failure": {"cause": "denied", "message": "a read was refused"},
        "marks": [{"name": "install", "at_s": 18.4}, {"name": "disks", "at_s": 41.0}, {"name": "ready", "at_s": 93.1}],
        "unhealthy": {"cause": "health", "message": "gpus: 7 of 8 \u0041"}, "datasets": [{"name": "meshes",
        "state": "ready", "version": "4d4b", "bytes_done": 21, "bytes_total": 2100, "bytes_fetched": 21}]}"#;
    run_on_text("guest-attributes", &[report], |text| {
        let Ok(report) = Report::parse(text) else { return false };
        assert!(report.phases().marked.iter().all(|(_, span)| span.millis() >= 0));
        let mut faults = report.failure.iter().chain(&report.unhealthy);
        assert!(faults.all(|fault| !fault.message.contains(char::is_control)));
        true
    });
}

#[test]
fn fuzz_policies() {
    let samples =
        [sample!("policies/h4d.toml"), sample!("policies/gpu-static.toml"), sample!("policies/spot.toml")];
    run_on_text("policies", &samples, |text| {
        let Ok(loaded) = Policy::parse("fuzz".as_ref(), text) else { return false };
        // What a policy allows, the agent must take.
        loaded.policy.pools.iter().for_each(|pool| drop(Config::parse(&Config::of(pool).to_json()).unwrap()));
        true
    });
}

#[test]
fn fuzz_cloud_files() {
    let cloud = "seed = 1\ntiming = { provision = { median = '40s', p95 = '90s' }, boot = '1m' }\n\
        faults = { api_errors = 0.1, spot_lifetime = '4h' }\nmaintenance = { every = '30d', notice = '7d', lasts = '4h' }\n\
        quota = [{ metric = 'C2_CPUS', region = 'us-central1', limit = 800 }]\n\
        [[reservation]]\nname = 'r'\nzone = 'us-central1-a'\nmachine_type = 'c2-standard-8'\ncount = 4\nends = '2h'\n\
        blocks = [{ name = 'b', sub_blocks = ['s1', 's2'] }]\n\
        [[event]]\nat = '10m'\nkind = 'reservation'\nname = 'r'\ncount = 9";
    run_on_text("cloud-files", &[cloud], |text| {
        use crate::time::Time;
        use crate::world::{Timing, World};
        let Ok(cloud) = CloudFile::parse(text, "fuzz") else { return false };
        World::<()>::new(&cloud, Timing::simulator(), Time::EPOCH)
            .advance(Time::from_secs(86_400), &mut Vec::new());
        true
    });
}
