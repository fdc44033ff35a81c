"""What must hold across an upgrade. Each check yields what is wrong, and its docstring is its line in the report."""

import re
import subprocess
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from rig import seconds

from . import site
from .records import Records, Run, rollout_state

Faults = Iterator[str]


def differs(what: str, found: object, expected: object) -> Faults:
    if found != expected:
        yield f"{what}: {found}, not {expected}"


def steps(run: Run) -> Faults:
    """The documented steps succeed, and the new service is ready"""
    yield from run.failed_steps
    yield from differs("ready", run.after.status.get("ready"), True)
    yield from differs("the policy's error", run.after.status.get("policy", {}).get("error"), None)


def vms(run: Run) -> Faults:
    """Every VM keeps its id, and none boots again or is left over"""
    for node, vm_id in run.before.live.items():
        yield from differs(f"the VM of {node}", run.after.live.get(node), vm_id)
    for node in run.end.nodes.keys() - site.ROLLED:
        yield from differs(f"the VMs of {node}", len(run.end.vms_of(node)), 1)
    restarts = [call["path"] for call in run.end.calls if re.search(r"/(reset|start|stop)\b", call["path"])]
    yield from differs("the restarts", restarts, [])
    yield from differs("the last VMs", sorted(run.end.live), sorted(site.LAST_VMS))


def jobs(run: Run) -> Faults:
    """Every job starts once and completes"""
    for name in site.JOBS:
        old, job = run.before.jobs.get(name), run.end.jobs[name]
        yield from differs(f"job {name}", (job["JobState"], job["Restarts"]), ("COMPLETED", "0"))
        yield from differs(f"the starts of job {name}", run.end.outputs.get(name, []).count("started"), 1)
        if old and old["JobState"] == "RUNNING":
            yield from differs(f"job {name} after the upgrade", run.after.jobs[name]["JobState"], "RUNNING")
            yield from differs(f"the start of job {name}", job["StartTime"], old["StartTime"])


def node_lines(run: Run) -> Faults:
    """A GPU node gets its true sockets and its GPUs' model once it is off, and no node becomes invalid"""

    def lines(records: Records) -> list[tuple[str, str]]:
        return [(records.nodes[node]["Sockets"], records.nodes[node]["Gres"]) for node in site.GPU]

    old, new = ("1", "gpu:8"), ("2", "gpu:h100:8")
    yield from differs("the release's lines", lines(run.before), [old, old, old])
    for records in (run.after, run.end):
        yield from differs("the lines", lines(records), [old, old, new])
        unfit = [node for node in site.GPU if re.search("INVALID|DRAIN|^DOWN", records.nodes[node]["State"])]
        yield from differs("the unfit nodes", unfit, [])


def hold(run: Run) -> Faults:
    """The hold keeps an idle VM until it is released"""

    def held_until(records: Records) -> list[str | None]:
        return [
            node.get("held_until") for node in records.status.get("nodes", []) if node["name"] == site.HELD
        ]

    yield from differs("the hold's end", held_until(run.after), held_until(run.before))
    yield from differs("the held VM", run.after.live.get(site.HELD), run.before.live[site.HELD])
    yield from differs("the released VM", run.end.live.get(site.HELD), None)


def drain(run: Run) -> Faults:
    """The admin's drain stays, also once its node's VM has gone"""
    for records in (run.after, run.end):
        node = records.nodes[site.DRAINED]
        found = ("DRAIN" in node["State"], node.get("Reason", "").split(" [")[0])
        yield from differs("drained, and the reason", found, (True, site.DRAIN_REASON))


def window(run: Run) -> Faults:
    """The site's maintenance window stays, and so does its reservation in Slurm"""

    def fences(records: Records) -> list[tuple[str, str, str]]:
        rows = records.reservations.values()
        return [(row["Nodes"], row["StartTime"], row["EndTime"]) for row in rows if "roll" in row["Nodes"]]

    def windows(records: Records) -> list[tuple[Any, ...]]:
        return [(each["id"], each["starts"], each["ends"], len(each["nodes"])) for each in records.windows]

    yield from differs(
        "the old service's windows and fences", (len(run.before.windows), len(fences(run.before))), (1, 1)
    )
    for records in (run.after, run.end):
        yield from differs("the reservations", fences(records), fences(run.before))
        yield from differs("the windows", windows(records), windows(run.before))


def rollout(run: Run) -> Faults:
    """The rollout finishes, replacing each VM once and one at a time"""
    yield from differs("its state", rollout_state(run.after.status), rollout_state(run.before.status))
    yield from differs("its last state", rollout_state(run.end.status), "done")
    gaps = []
    for node in site.ROLLED:
        lives = run.end.vms_of(node)
        yield from differs(f"the VMs of {node}", len(lives), 2)
        yield from differs(f"the template of {node}", run.templates.get(node), "new")
        gaps += [
            (seconds(old["ended"]), seconds(new["booted"])) for old, new in pairwise(lives) if new["booted"]
        ]
    if any(gone < back for (_, back), (gone, _) in pairwise(sorted(gaps))):
        yield "two nodes were without a VM at once"


def flex_start(run: Run) -> Faults:
    """The queued flex-start requests are followed to their grant, and not sent again"""
    yield from differs("the open requests", run.after.requests, run.before.requests)
    sent = [call for call in run.end.calls if call["path"].split("?")[0].endswith("/resizeRequests")]
    yield from differs("the resize requests sent", len(sent), 1)
    single = site.FLEX[2]
    yield from differs(
        "the single VM", [vm["id"] for vm in run.end.vms_of(single)], [run.before.live[single]]
    )
    for node in site.FLEX:
        found = [(vm["capacity"], bool(vm["booted"])) for vm in run.end.vms_of(node)]
        yield from differs(f"the capacity of {node}, and whether it booted", found, [("flex-start", True)])
    yield from differs("the last open requests", run.end.requests, [])


def staging(run: Run) -> Faults:
    """Each node fetches the data once, even the one that was halfway"""
    yield from differs("the copies fetched", run.end.downloaded / len(site.DATASET), len(site.STAGED))


def old_agent(run: Run) -> Faults:
    """The old agent gives jobs their data, also on a VM that the new service made, and its reports are read"""
    cksum = subprocess.run(["cksum"], check=True, input=site.DATASET, stdout=subprocess.PIPE).stdout
    for name in (name for name, job in site.JOBS.items() if job.reads_data):
        read = run.end.outputs.get(name, []).count(cksum.decode().strip())
        # Each node reads the data in two steps.
        yield from differs(
            f"the right readings of job {name}", read, 2 * int(run.end.jobs[name]["NumNodes"][0])
        )
    states = {node["name"]: [each["state"] for each in node["datasets"]] for node in run.end.staging}
    yield from differs("`stage status`", states, {node: ["ready"] for node in site.STAGED})


def events(run: Run) -> Faults:
    """The old events are still shown, with every field"""
    yield from differs("the old service has events", bool(run.before.events), True)
    lost = [old for old in run.before.events if not any(old.items() <= new.items() for new in run.end.events)]
    if lost:
        yield f"{len(lost)} of {len(run.before.events)} are lost or changed, such as {lost[0]}"


def cost(run: Run) -> Faults:
    """The old cost is still shown, and no VM is counted twice or dropped"""

    def usd(statement: Any) -> dict[str, float]:
        return {row["name"]: round(row["cost_usd"]["total"], 2) for row in statement.get("rows", [])}

    yield from differs("the old service has costs", any(usd(run.before.old_cost).values()), True)
    # Not at the end: a VM that has since ended in its first minute is billed whole in the later period.
    yield from differs("USD before the upgrade", usd(run.after.old_cost), usd(run.before.old_cost))
    if not run.end.cost:
        yield "`ebbtide cost` fails"
        return
    now, ran = seconds(run.end.cost["until"]), [vm for vm in run.end.vms if vm["running"]]
    lived = sum(seconds(vm["ended"] or now) - seconds(vm["running"]) for vm in ran)
    counted = sum(row["node_s"]["total"] - row["node_s"]["minimum"] for row in run.end.cost["rows"])
    # The service knows a VM's start and end only to within a poll.
    if abs(counted - lived) > 2 * len(ran):
        yield f"the ledger has {counted:.0f} VM-seconds, and the emulator {lived:.0f}"


def pause(run: Run) -> Faults:
    """The pause stays, and nothing changes in the cloud until it ends"""
    yield from differs("paused", run.after.status.get("paused"), True)
    yield from differs("the changes", [call["path"] for call in run.after.calls[len(run.before.calls) :]], [])


def of(run: Run) -> list[Callable[[Run], Faults]]:
    always = [steps, vms, jobs, node_lines, hold, drain, window, rollout, flex_start]
    always += [staging, old_agent, events, cost]
    return [*always, pause] if run.paused else [*always]
