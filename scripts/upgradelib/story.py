"""Inside the sandbox: the old programs begin work of every kind, and the new ones take it over."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import rig
from rig import emulator, output, wait_for

from . import records, release, site
from .records import Records, Run, ebbtide, live_vms

# Longer than the policy's `orphan_grace` and idle timeouts, so a service that has lost track of a VM deletes it.
GRACE_S = 15
PATIENCE_S = 180


def say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def until(what: str, condition: Callable[[], object]) -> None:
    wait_for(what, condition, PATIENCE_S, 1)


def within(patience_s: float, condition: Callable[[], object]) -> None:
    """For the new programs: if they never get there, the checks say what is missing."""
    deadline = time.monotonic() + patience_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(1)


def submit(*names: str) -> None:
    for name in names:
        job = site.JOBS[name]
        step = "srun sh -c 'cksum <$EBBTIDE_DATA/meshes/wing'" if job.reads_data else "srun true"
        script = f"set -e; echo started; {step}; until [ -e {job.until} ]; do sleep 1; done; {step}"
        options = [f"-J{name}", f"-oout/{name}.txt", "--open-mode=append", "-t60", "--exclusive"]
        output("sbatch", *options, *job.options.split(), f"--wrap={script}")


def have_started(*names: str) -> bool:
    files = [Path(f"out/{name}.txt") for name in names]
    return all(file.exists() and file.read_text() for file in files)


def is_idle(node: str) -> bool:
    return set(records.nodes()[node]["State"].split("+")) - {"CLOUD", "PLANNED"} == {"IDLE"}


def cloud(path: str, method: str = "GET") -> Any:
    url = f"{os.environ['EBBTIDE_EMULATOR']}/compute/v1/projects/lab/zones/us-central1-a/{path}"
    request = urllib.request.Request(url, method=method, headers={"Authorization": "Bearer test"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def resolve_names() -> None:
    """Stands in for Compute Engine's internal DNS, which the release's sandbox lacks.

    After a restart of slurmctld before 23.11, a job's steps find its nodes by name.
    """
    while True:
        # A VM that boots replaces its file.
        with suppress(FileNotFoundError):
            files = {file: file.read_text().splitlines() for file in Path("vms").glob("*/hosts")}
            files = {file: lines for file, lines in files.items() if len(lines) > 1}
            # A guest's second line has its own address and name.
            entries = {" ".join(lines[1].split()[:2]) for lines in files.values()}
            for file, lines in files.items():
                with file.open("r+") as hosts:
                    hosts.seek(0, os.SEEK_END)
                    hosts.writelines(f"{entry}\n" for entry in entries - set(lines))
        time.sleep(0.1)


def begin_work() -> None:
    Path("out").mkdir()
    submit("long", "drained", "held", "flex-pair", "flex-single", "gpus", "gpus-before")
    until("the static nodes", lambda: all(map(is_idle, site.ROLLED)))
    submit("rolled")
    until(
        "the jobs to start", lambda: have_started("long", "drained", "held", "rolled", "gpus", "gpus-before")
    )
    output("ebbtide", "hold", site.HELD, "--for=1d")
    Path("held").touch()
    output("scontrol", "update", f"nodename={site.DRAINED}", "state=drain", f"reason={site.DRAIN_REASON}")
    output("ebbtide", "maintenance", "schedule", "--pool=roll", "--at=2d", "--for=4h")

    say("jobs run; beginning a rollout")
    Path("ebbtide.toml").write_text(site.policy("new"))
    output("ebbtide", "reload")
    output("ebbtide", "rollout", "roll")
    canary, *busy = site.ROLLED
    until("the canary's new VM", lambda: sum(vm["name"] == canary for vm in emulator("vms")) == 2)
    until("the next drain", lambda: any("DRAIN" in records.nodes()[node]["State"] for node in busy))
    until("the flex-start requests", lambda: emulator("resources")["requests"] and site.FLEX[2] in live_vms())
    until("the held node's job to end", lambda: is_idle(site.HELD))

    emulator("events", {"kind": "download", "how": "hold", "after_bytes": len(site.DATASET) // 2})
    submit("staging")
    until("a download to be half done", lambda: emulator("storage")["held"])


def install(programs: Path, installed: Path) -> None:
    """Replaces the controller's programs as a package does. The nodes' image keeps the old agent."""
    os.link(installed / "ebbtide", installed / "image")
    for name in release.PROGRAMS:
        (installed / "next").symlink_to(programs / name)
        (installed / "next").replace(installed / name)
    (installed / "ebbtide").unlink()
    (installed / "ebbtide").write_text(
        f'#!/bin/sh\n[ "$1" != agent ] || exec "{installed}/image" "$@"\nexec "{programs}/ebbtide" "$@"\n'
    )
    (installed / "ebbtide").chmod(0o755)


def follow_the_docs() -> list[str]:
    """The steps of docs/install.md after the restart. Returns those that failed."""
    failed = []
    for step in ("ebbtide slurm-conf --apply", "ebbtide doctor"):
        done = subprocess.run(step.split(), check=False, capture_output=True, text=True)
        with Path("steps.log").open("a") as log:
            log.write(f"$ {step}\n{done.stdout}{done.stderr}")
        if done.returncode:
            failed.append(f"`{step}` exits with {done.returncode}:\n{done.stdout}{done.stderr}")
        elif "Restart slurmctld now" in done.stdout:
            restart_slurmctld()
    return failed


def restart_slurmctld() -> None:
    def is_back() -> bool:
        ping = subprocess.run(["scontrol", "ping"], check=False, capture_output=True, text=True)
        return "UP" in ping.stdout and Path("slurmctld.pid").read_text() != old

    old = Path("slurmctld.pid").read_text()
    output("scontrol", "shutdown", "slurmctld")
    until("slurmctld to restart", is_back)


def is_ready() -> bool:
    done = subprocess.run(["ebbtide", "status", "--json"], check=False, capture_output=True)
    return done.returncode == 0 and bool(json.loads(done.stdout)["ready"])


def is_done() -> bool:
    if output("squeue", "-h") or live_vms().keys() != set(site.LAST_VMS):
        return False
    staged = [node for node in ebbtide("stage", "status").get("nodes", []) if node["datasets"]]
    return (
        records.rollout_state(ebbtide("status")) == "done"
        and len(staged) == len(site.STAGED)
        and "POWERED_DOWN" in records.nodes()[site.DRAINED]["State"]
    )


def finish_work(paused: bool, patience_s: float) -> None:
    for words in [["release", site.HELD]] + [["unpause"]] * paused:
        subprocess.run(["ebbtide", *words], check=False, stdout=subprocess.DEVNULL)
    emulator("events", {"kind": "release"})
    emulator("events", {"kind": "grant"})
    Path("finish").touch()
    within(patience_s, is_done)
    # The drain is put back a moment after the suspension that clears it.
    within(15, lambda: site.DRAIN_REASON in records.nodes()[site.DRAINED].get("Reason", ""))


def run(programs: Path, installed: Path, paused: bool, harm: Callable[[Path], None] | None) -> Run:
    os.chdir(os.environ["EBBTIDE_SANDBOX"])
    say(f"{release.COMMIT} is up")
    threading.Thread(target=resolve_names, daemon=True).start()
    begin_work()
    if paused:
        output("ebbtide", "pause")
    # The cost up to a moment is settled once the cloud has been listed again.
    moment = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    time.sleep(3)
    before = Records.take(moment)

    def while_down() -> None:
        submit("cold")
        until("the old hook's call", lambda: any(Path("state/spool").iterdir()))
        install(programs, installed)
        if harm:
            harm(installed)

    say("upgrading")
    rig.restart_service(signal.SIGTERM, while_down)
    within(60, is_ready)
    failed_steps = follow_the_docs()
    time.sleep(GRACE_S)
    after = Records.take(moment)

    say("letting the work finish")
    submit("gpus-after", "gpus-by-model")
    finish_work(paused, 45 if harm else PATIENCE_S)
    end = Records.take(moment)
    templates = {vm["name"]: vm["labels"].get("ebbtide_template") for vm in cloud("instances")["items"]}
    return Run(before, after, end, paused, failed_steps, templates)
