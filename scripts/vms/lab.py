"""The private network, the emulated cloud and its guests, which all scenarios of one run share."""

import functools
import socket
from pathlib import Path

from . import network
from .cluster import Cluster
from .common import run, start, until
from .fleet import Fleet
from .google import EMULATOR, Google, emulator
from .guest import Guest

# Google gives a preempted guest 30 s, which is short for an emulated one. A real deletion waits for the guest too.
CLOUD = '[timing]\nprovision = "2s"\npreemption_notice = "60s"\ndelete = "60s"\n'
EVIDENCE = {
    "slurmctld.log": "sudo journalctl -u slurmctld",
    "service.log": "sudo journalctl -u ebbtide",
    "state.txt": "set +e; sinfo -NR; scontrol show jobs; sudo ebbtide status; tail /etc/{slurm,ebbtide}/* -n +1",
}


def emulator_listens() -> bool:
    host, port = EMULATOR.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


class Lab:
    def __init__(self, image: Path, work: Path) -> None:
        self.logs, self.deb = work / "logs", next(work.glob("*.deb"))
        network.create(work)
        console = self.logs / "hpc-controller.console"
        self.controller = Guest(
            "hpc-controller", network.CONTROLLER, image / "plain.raw", work / "ctl", console
        )
        run("dpkg-deb", "--extract", self.deb, work / "package")
        (work / "cloud.toml").write_text(CLOUD)
        emulate = ["emulate", "--listen", EMULATOR, "--cloud", f"{work}/cloud.toml"]
        start(self.logs / "emulator.log", work / "package/usr/bin/ebbtide", *emulate)
        until("the emulator listens", emulator_listens)
        self.fleet = Fleet(Google(image, self.logs / "requests.log"), image, work)

    @functools.cached_property
    def cluster(self) -> Cluster:
        """The first scenario that needs the controller boots it, and follows the install page there."""
        self.controller.power_on(blank_ssds=False)
        until("the controller has booted", lambda: "Startup finished" in self.controller.console())
        cluster = Cluster(self.controller, self.logs / "commands.log")
        cluster.install(self.deb)
        return cluster

    def save_evidence(self) -> None:
        (self.logs / "vms.txt").write_text("".join(f"{vm}\n" for vm in emulator("/emulator/vms")))
        if self.controller.is_running():
            for name, script in EVIDENCE.items():
                (self.logs / name).write_text(self.controller.attempt(script)[1])
