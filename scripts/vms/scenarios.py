"""What is tried on the guests. Each scenario can run alone, and after any other or itself."""

import json
from collections.abc import Callable

from . import manual
from .cluster import DATASET, DATASET_SUMS, POLL_S, staging
from .common import check, until
from .fleet import Vm
from .google import emulator
from .lab import Lab

READ_DATA = """set -e
cd "$EBBTIDE_DATA/meshes"
sha256sum *
array=$(basename "$(realpath "$(findmnt -no SOURCE -T .)")")
cat "/sys/block/$array/md/"{level,raid_disks}
"""
RIGHT_OUTPUT = [*DATASET_SUMS, "raid0", "2"]
# A job reports through the console, since the node's disk goes with the node.
SAY = 'say() { logger -t job "job $SLURM_JOB_ID $*"; }\n'
TRAPS = "trap 'say got USR1' USR1\ntrap 'say got TERM' TERM\n"
FIRST_RUN = 'while [ -z "$SLURM_RESTART_COUNT" ]; do say is running; sleep 3; done\n'
SHUTDOWN_BEGINS = "System is powering down"
ONE_NODE = 'node_count_dynamic_max = 1\nidle_timeout = "5m"\n'


def signalling(pool: str) -> str:
    return f'[pool.{pool}.agent]\npreempt_signal = "USR1"\n'


def check_output(lab: Lab, job: str) -> Vm:
    """Waits for a job that ends in READ_DATA, and returns the VM on which it ran."""
    fields = lab.cluster.until_ended(job)
    check(f"job {job} completed", fields["JobState"] == "COMPLETED", fields)
    vm = lab.fleet.newest(fields["NodeList"])
    output = vm.guest.run(f"cat {fields['StdOut']}")
    check("it read the staged data from two striped disks", output.splitlines() == RIGHT_OUTPUT, output)
    return vm


def until_running(lab: Lab, node: str, jobs: list[str]) -> Vm:
    def running() -> Vm | None:
        vms = [vm for vm in list(lab.fleet.vms.values()) if vm.guest.name == node]
        return next(
            (vm for vm in vms if all(f"job {job} is running" in vm.guest.console() for job in jobs)), None
        )

    return until(f"{node} runs job {' and job '.join(jobs)}", running)


def install(lab: Lab) -> None:
    """Step 5 of the install page, with a batch job on the first node."""
    cluster, last_step = lab.cluster, manual.commands("install.md", "5.")
    cluster.type(manual.only(last_step, "doctor --live"))
    until("doctor's VM has gone", lambda: all("-c4d-" not in name for name in live_vms()))
    job = cluster.submit("c4d", READ_DATA)
    output = cluster.type(manual.only(last_step, "srun"))
    check("srun printed a node's name", output.splitlines()[-1].startswith("hpc-c4d-"), output)
    vm = check_output(lab, job)
    shown = cluster.type(f"sudo ebbtide console {vm.guest.name}").splitlines()[-1]
    check("`ebbtide console` shows the guest's console", shown in vm.guest.console(), shown)
    until("the idle VM is being deleted", lambda: vm.power != "on")
    until("its power is off", lambda: vm.power == "off")
    check("nothing held up its shutdown", SHUTDOWN_BEGINS in vm.guest.console())
    until("the pool has no VM", lambda: all("-c4d-" not in name for name in live_vms()))


def live_vms() -> list[str]:
    return list(emulator("/emulator/resources")["vms"])


def preemption(lab: Lab) -> None:
    """Spot takes a node from a job that traps the signal, and from one that traps nothing."""
    cluster = lab.cluster
    cluster.add_pool("spot", f'{ONE_NODE}capacity = [{{ kind = "spot" }}]\n{signalling("spot")}')
    trapping, bare = jobs = [cluster.submit("spot", SAY + traps + FIRST_RUN) for traps in (TRAPS, "")]
    vm = until_running(lab, "hpc-spot-0", jobs)
    emulator("/emulator/events", {"kind": "preempt", "vm": vm.guest.name})
    until("its power is off", lambda: vm.power == "off")
    console = vm.guest.console()
    check("the guest saw its power button", "Power key pressed" in console)
    check("the trapping job got USR1 once", console.count(f"job {trapping} got USR1") == 1)
    afterwards = console.split(f"job {trapping} got USR1")[1]
    check("both jobs ran on", all(f"job {job} is running" in afterwards for job in jobs), afterwards)
    check("the guest never began to shut down", SHUTDOWN_BEGINS not in console and "got TERM" not in console)
    for job in (trapping, bare):
        fields = cluster.until_ended(job)
        outcome = fields["JobState"], fields["Restarts"]
        check(f"job {job} was requeued once, and completed", outcome == ("COMPLETED", "1"), fields)


def maintenance(lab: Lab) -> None:
    """Host maintenance catches a job on a static node, which comes back with blank Local SSD."""
    cluster = lab.cluster
    cluster.add_pool("fixed", f"node_count_static = 1\n{staging('fixed')}{signalling('fixed')}")
    job = cluster.submit("fixed", SAY + TRAPS + FIRST_RUN + READ_DATA)
    vm = until_running(lab, "hpc-fixed-0", [job])
    slurmd = "systemctl show --property MainPID slurmd"
    before, after = vm.guest.run(f"{slurmd}; sudo systemctl restart munge; {slurmd}").splitlines()
    check("slurmd outlives a restart of munge", before == after != "MainPID=0", (before, after))

    fetched, boots = emulator("/emulator/storage")["bytes_downloaded"], vm.boots
    emulator(
        "/emulator/events", {"kind": "maintenance", "vm": vm.guest.name, "starts_in": "0s", "lasts": "90s"}
    )
    until("its power is off", lambda: vm.power == "off")
    check("the job got USR1", f"job {job} got USR1" in vm.guest.console())
    check("the job ran again on the same VM", check_output(lab, job) is vm and vm.boots == boots + 1)
    fetched = emulator("/emulator/storage")["bytes_downloaded"] - fetched
    check("the dataset was fetched anew", fetched >= sum(map(len, DATASET.values())), fetched)


def without_cgroup_conf(lab: Lab) -> None:
    """Takes out the cgroup.conf that `slurm-conf` wrote. The nodes then register, and can run nothing."""
    cluster = lab.cluster
    cluster.add_pool("unfit", ONE_NODE + staging("unfit"))
    cluster.type("sudo mv /etc/slurm/cgroup.conf /root/ && sudo systemctl restart slurmctld")
    status, output = cluster.attempt("sudo ebbtide doctor --live --pool unfit --yes --json 2>/dev/null")
    # The missing file is an error by itself, so the trial's own result is what counts.
    trial = json.loads(output)["live"]
    check(
        "`doctor --live` fails, as its job does",
        status == 1 and trial["job"] and not trial["job_ran"],
        output,
    )

    known = set(lab.fleet.vms)
    job = cluster.submit("unfit", SAY + "say began")
    until("a VM is made for the job", lambda: set(lab.fleet.vms) - known)
    vm = lab.fleet.newest("hpc-unfit-0")
    until("the VM is deleted", lambda: vm.power == "off", POLL_S)
    check("the job never began", f"job {job} began" not in vm.guest.console())
    saved = cluster.type("sudo ebbtide console --saved hpc-unfit-0")
    check("the saved console names the cause", "system.slice" in saved, saved)
    cluster.type(f"scancel {job}; sudo mv /root/cgroup.conf /etc/slurm/ && sudo systemctl restart slurmctld")


SCENARIOS: dict[str, Callable[[Lab], None]] = {
    "install": install,
    "preemption": preemption,
    "maintenance": maintenance,
    "without-cgroup-conf": without_cgroup_conf,
}
