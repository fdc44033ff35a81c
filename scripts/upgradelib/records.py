"""What Slurm, the emulator, the jobs and ebbtide say at one moment. The working directory is the sandbox's."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig import emulator, output

Rows = dict[str, dict[str, str]]


def show(what: str, key: str) -> Rows:
    lines = output("scontrol", "-a", "-o", "show", what).splitlines()
    rows = (dict(re.findall(r"(\w+)=(.*?)(?= +[\w:/]+=| *$)", line)) for line in lines)
    return {row[key]: row for row in rows if key in row}


def jobs() -> Rows:
    return show("jobs", "JobName")


def nodes() -> Rows:
    return show("nodes", "NodeName")


def live_vms() -> dict[str, Any]:
    """The id of each node's VM, whether it is queued or runs."""
    return {vm["name"]: vm["id"] for vm in emulator("vms") if not vm["ended"]}


def ebbtide(*words: str) -> Any:
    """Nothing if the command fails, which the check that reads the answer then reports."""
    done = subprocess.run(["ebbtide", *words, "--json"], check=False, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if done.returncode == 0 else {}


def rollout_state(status: Any) -> str | None:
    return next((pool["rollout"]["state"] for pool in status.get("pools", []) if pool["rollout"]), None)


@dataclass
class Records:
    jobs: Rows
    nodes: Rows
    reservations: Rows
    # What the scripts of each job wrote, over all its starts.
    outputs: dict[str, list[str]]
    vms: list[Any]
    live: dict[str, Any]
    requests: list[str]
    calls: list[Any]
    downloaded: int
    # The rest is ebbtide's own account.
    status: Any
    windows: Any
    staging: Any
    events: list[Any]
    old_cost: Any
    cost: Any

    @staticmethod
    def take(upgraded_at: str) -> "Records":
        return Records(
            jobs=jobs(),
            nodes=nodes(),
            reservations=show("reservations", "ReservationName"),
            outputs={file.stem: file.read_text().splitlines() for file in Path("out").glob("*.txt")},
            vms=emulator("vms"),
            live=live_vms(),
            requests=emulator("resources")["requests"],
            calls=[call for call in emulator("calls") if is_change(call)],
            downloaded=emulator("storage")["bytes_downloaded"],
            status=ebbtide("status"),
            windows=ebbtide("maintenance", "list").get("windows", []),
            staging=ebbtide("stage", "status").get("nodes", []),
            events=ebbtide("events", "--limit=10000").get("events", []),
            old_cost=ebbtide("cost", "--since=1d", f"--until={upgraded_at}"),
            cost=ebbtide("cost", "--since=1d"),
        )

    def vms_of(self, node: str) -> list[Any]:
        return [vm for vm in self.vms if vm["name"] == node]


def is_change(call: Any) -> bool:
    reads = ("/wait", "/listManagedInstances")
    path = call["path"].split("?")[0]
    return call["method"] != "GET" and path.startswith("/compute/") and not path.endswith(reads)


@dataclass
class Run:
    # As the old service stops; once the new one has had time to do harm; and when all work is done.
    before: Records
    after: Records
    end: Records
    paused: bool
    # What went wrong in the documented steps.
    failed_steps: list[str]
    # The template that the request for each live VM named.
    templates: dict[str, str]
