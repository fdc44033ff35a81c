//! Local SSD on real loop devices, each made by the test that uses it. `scripts/test-striping` has the arrays.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::process::Command;

use reqwest::Method;
use serde_json::json;

use crate::harness::*;

/// A VM whose `by-id` directory and mount point are in the scratch directory.
struct Machine {
    devices: Vec<String>,
    lab: Lab,
}

impl Machine {
    fn start() -> Option<Machine> {
        Machine::with("")
    }

    /// `pool` is more of the pool's lines.
    fn with(pool: &str) -> Option<Machine> {
        if !rustix::process::geteuid().is_root() || !fs::exists("/dev/loop-control").unwrap() {
            eprintln!("skipped: loop devices need root");
            return None;
        }
        let lab = Lab::start();
        fs::create_dir(lab.path("by-id")).unwrap();
        lab.put(&tree(&[("file", 5000)]));
        let mount = lab.path("mount");
        lab.create_vm(&format!(
            "stage = [{{name = 'set', source = 'gs://lab/set'}}]\nagent.data_dir = {mount:?}\n{pool}"
        ));
        Some(Machine { devices: Vec::new(), lab })
    }

    fn attach(&mut self, name: &str) -> String {
        self.attach_sized(name, 32 << 20)
    }

    fn attach_sized(&mut self, name: &str, bytes: u64) -> String {
        let image = self.lab.path(name);
        File::create(&image).unwrap().set_len(bytes).unwrap();
        let device = succeed(Command::new("losetup").args(["--find", "--show"]).arg(image)).trim().to_owned();
        symlink(&device, self.lab.path("by-id").join(name)).unwrap();
        self.devices.push(device.clone());
        device
    }

    fn agent(&self, action: &str) -> Command {
        let mut command = self.lab.ebbtide(&["agent", action]);
        command.env_remove("EBBTIDE_DATA_ROOT");
        command
    }

    fn mounted(&self) -> String {
        let output = Command::new("findmnt").args(["-no", "SOURCE"]).arg(self.lab.path("mount")).output();
        printed(&output.unwrap()).trim().to_owned()
    }

    fn restart(&self) {
        succeed(Command::new("umount").arg(self.lab.path("mount")));
        self.lab.restart();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.lab.path("mount")).output();
        self.devices
            .iter()
            .for_each(|device| drop(Command::new("losetup").args(["--detach", device]).output()));
    }
}

fn write_at(device: &str, offset: u64, bytes: &[u8]) {
    let file = File::options().write(true).open(device).unwrap();
    file.write_all_at(bytes, offset).and_then(|()| file.sync_all()).unwrap();
}

#[test]
fn a_disk_is_formatted_once_remounted_with_its_data_and_staged_again_when_blank() {
    let Some(mut machine) = Machine::start() else { return };
    let ssd = machine.attach("google-local-nvme-ssd-0");
    let others =
        ["google-persistent-disk-1", "google-local-nvme-ssd-0-part1"].map(|name| machine.attach(name));
    let boot = || {
        succeed(&mut machine.agent("boot"));
        assert_eq!(machine.mounted(), ssd);
        assert_holds(&machine.lab.path("mount/ebbtide/data/set"), &tree(&[("file", 5000)]));
        machine.lab.count("downloads")
    };
    let preview = || succeed(machine.agent("boot").arg("--dry-run"));
    assert!(preview().starts_with("Would format") && fs::read(&ssd).unwrap() == vec![0; 32 << 20]);
    assert_eq!([boot(), boot()], [1, 1]);
    machine.restart();
    assert!(preview().starts_with("Would keep") && machine.mounted().is_empty());
    assert_eq!(boot(), 1);
    machine.restart();
    write_at(&ssd, 0, &vec![0; 32 << 20]);
    assert_eq!(boot(), 2);
    assert!(others.iter().all(|other| fs::read(other).unwrap() == vec![0; 32 << 20]));
}

/// Whether the quota itself holds depends on the kernel, so `scripts/test-striping` tries that in a guest.
#[test]
fn tmpdisk_is_enforced_or_said_not_to_be_and_an_older_disk_keeps_its_data() {
    for is_old in [false, true] {
        let Some(mut machine) = Machine::with("agent.tmpdisk = '1G'") else { return };
        let ssd = machine.attach_sized("google-local-nvme-ssd-0", 2 << 30);
        let (lab, mount) = (&machine.lab, machine.lab.path("mount"));
        if is_old {
            write_tree(&lab.path("old"), &tree(&[("kept", 9)]));
            succeed(
                Command::new("mkfs.ext4").args(["-q", "-L", "ebbtide", "-d"]).arg(lab.path("old")).arg(&ssd),
            );
        }
        for _ in 0..2 {
            succeed(&mut machine.agent("boot"));
            succeed(machine.agent("prolog").args(["--job", "5", "--uid", "65534"]));
            assert!(mount.join("ebbtide/jobs/5/tmp").is_dir() && mount.join("kept").exists() == is_old);
            let options = succeed(Command::new("findmnt").args(["-no", "OPTIONS"]).arg(&mount));
            let warned = succeed(&mut machine.agent("status")).contains("tmpdisk is not enforced");
            assert!(warned || (options.contains("prjquota") && !is_old), "{options}");
            succeed(machine.agent("epilog").args(["--job", "5"]));
            machine.restart();
        }
        assert_eq!(lab.count("downloads"), 1);
    }
}

#[test]
fn a_disk_that_holds_anything_else_is_left_as_it_is() {
    type Fill = fn(&str);
    let fillers: [(Fill, &str); 4] = [
        (|disk| drop(succeed(Command::new("mkswap").arg(disk))), "swap"),
        (|disk| write_at(disk, 70_000, b"a file system that blkid has never heard of"), "unknown kind"),
        (
            |disk| {
                write_at(
                    disk,
                    446,
                    &[&[0, 0, 0, 0, 0x83, 0, 0, 0, 1, 0, 0, 0, 9][..], &[0; 51], &[0x55, 0xaa]].concat(),
                )
            },
            "partition table",
        ),
        (|disk| drop(succeed(Command::new("mkfs.ext4").args(["-q", disk]))), "its own ext4"),
    ];
    for (fill, words) in fillers {
        let Some(mut machine) = Machine::start() else { return };
        let disks = ["google-local-ssd-0", "google-local-ssd-1"].map(|name| machine.attach(name));
        fill(&disks[1]);
        let contents = || disks.each_ref().map(|disk| fs::read(disk).unwrap());
        let before = contents();
        fail(&mut machine.agent("boot"), 1, words);
        assert!(contents() == before && machine.mounted().is_empty());
        assert_eq!(machine.lab.published_report().failure.unwrap().cause, ebbtide::agent::Cause::LocalSsd);
    }
}

#[test]
fn a_full_disk_is_named_and_the_version_before_stays() {
    let Some(mut machine) = Machine::start() else { return };
    machine.attach("google-local-nvme-ssd-0");
    succeed(&mut machine.agent("boot"));
    let lab = &machine.lab;
    // One is too large by its listing, and the other only once it is inflated.
    for (bytes, encoding) in [(vec![0; 40 << 20], ""), (gzip(&vec![0; 1 << 20]).repeat(40), "gzip")] {
        lab.json(lab.upload("set/large", &bytes).query(&[("contentEncoding", encoding)]));
        let output = machine.agent("refresh").arg("--json").output().unwrap();
        let outcome: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(outcome["datasets"][0]["failure"]["cause"], json!("disk_full"), "{outcome}");
        assert_holds(&lab.path("mount/ebbtide/data/set"), &tree(&[("file", 5000)]));
    }
    lab.send(lab.request(Method::DELETE, "/storage/v1/b/lab/o/set%2Flarge"));
    succeed(&mut machine.agent("refresh"));
}
