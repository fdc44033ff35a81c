"""What admins do, other than to edit the policy. Each undoes its own change."""

import random
import re
import signal
import time
from pathlib import Path

import rig

from . import daemons, slurm
from .evidence import Cause
from .session import Act, NoTarget, Session

REASON = "admin at work"
# slurmd runs this on the node. `reboot_guests` then does what a real reboot would.
REBOOT_PROGRAM = '#!/bin/sh\ntouch "{directory}/reboots/$(hostname)"\n'


def offer_default_munge_socket() -> None:
    """Slurm 22.05 looks there while it reads its configuration again. The mount is the sandbox's alone."""
    resolver, socket = Path("/etc/resolv.conf").resolve(), Path("/run/munge/munge.socket.2")
    slurm.ask("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    for link, own in ((socket, "munge.sock"), (resolver, "resolv.conf")):
        if link.is_relative_to("/run"):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path.cwd() / own)


def prepare() -> None:
    offer_default_munge_socket()
    Path("reboots").mkdir()
    Path("reboot").write_text(REBOOT_PROGRAM.format(directory=Path.cwd()))
    Path("reboot").chmod(0o755)

    def use_small_disk() -> None:
        Path("state").rename("state.first")
        Path("state").mkdir()
        slurm.ask("mount", "-t", "tmpfs", "-o", "size=16m,mode=755", "tmpfs", "state")
        slurm.ask("cp", "-a", "state.first/.", "state")

    rig.restart_service(signal.SIGTERM, use_small_disk)
    daemons.within(90, daemons.service_listens)


def reboot_guests(session: Session) -> None:
    for request in Path("reboots").iterdir():
        request.unlink()
        session.note("a guest reboots", request.name, request.name)
        session.provider.reboot(request.name)


def resume_nodes(session: Session, nodes: list[slurm.Node]) -> None:
    """An admin resumes only the nodes that still have the admin's reason."""
    for node in nodes:
        # From 24.11, Slurm may add " : Not responding".
        if node.reason.startswith(REASON) and node.state & {"DRAIN", "DOWN"}:
            slurm.call("scontrol", "update", f"nodename={node.name}", "state=resume")
            session.note("resume a node", node.name, node.name)


def tidy(session: Session, nodes: list[slurm.Node]) -> None:
    """After the faults, undoes again whatever a crash of slurmctld brought back, and does as a reason says."""
    reboot_guests(session)
    resume_nodes(session, nodes)
    if any("restart slurmctld" in node.reason and node.state & {"DOWN", "DRAIN"} for node in nodes):
        restarts = [op.at for op in session.evidence.operations if op.name == "slurmctld is back"]
        if time.time() > max(restarts, default=0) + 20:
            daemons.restart_slurmctld(session, signal.SIGTERM)
    for name in slurm.reservations():
        if name.startswith("admin"):
            slurm.call("scontrol", "delete", f"reservationname={name}")


def take_out(session: Session, rng: random.Random, state: str) -> None:
    name = session.node(rng)
    reply = slurm.call("scontrol", "update", f"nodename={name}", f"state={state}", f"reason={REASON}")
    session.note(state, name, name)
    # Slurm requeues the job of a node that is drained while it powers up.
    session.blame(Cause(state, reply.sent, reply.answered, [name], unstarted=state == "drain"))
    session.wait(rng.uniform(2, 20))
    resume_nodes(session, [node for node in slurm.nodes() if node.name == name])


def drain(session: Session, rng: random.Random) -> None:
    take_out(session, rng, "drain")


def down(session: Session, rng: random.Random) -> None:
    take_out(session, rng, "down")


def reboot(session: Session, rng: random.Random) -> None:
    def up() -> list[str]:
        return [node.name for node in slurm.nodes() if node.state <= {"IDLE", "MIXED", "ALLOCATED", "CLOUD"}]

    name, how = session.pick(rng, up), rng.choice([["asap", "nextstate=resume"], ["asap"], []])
    if slurm.call("scontrol", "reboot", *how, name).ok:
        session.note("reboot", " ".join([*how, name]), name)


def reserve(session: Session, rng: random.Random) -> None:
    node, name = session.node(rng), f"admin{rng.randrange(10**6)}"
    start, flags = rng.choice(["now", "now+10", "now+60"]), rng.choice(["maint", "overlap"])
    words = [f"nodes={node}", f"starttime={start}", "duration=5", "users=root", f"flags={flags},ignore_jobs"]
    if slurm.call("scontrol", "create", "reservation", f"reservationname={name}", *words).ok:
        session.note("reserve", " ".join(words), node)
        session.wait(rng.uniform(5, 20))
        slurm.call("scontrol", "delete", f"reservationname={name}")


def partitions() -> dict[str, list[str]]:
    lines = re.findall(r"^PartitionName=(\S+).*? Nodes=(\S+)", Path("ebbtide.conf").read_text(), re.MULTILINE)
    return {name: slurm.names_in(hostlist) for name, hostlist in lines}


def set_partition(name: str, setting: str) -> None:
    slurm.call("scontrol", "update", f"partitionname={name}", setting)


def leave_partitions(session: Session, rng: random.Random) -> None:
    with session.lock("partitions"):
        node = session.node(rng)
        own = {name: nodes for name, nodes in partitions().items() if node in nodes}
        for name, nodes in own.items():
            set_partition(name, "nodes=" + ",".join(other for other in nodes if other != node))
        session.note("take a node out of its partitions", node, node)
        session.wait(rng.uniform(10, 25))
        for name in own:
            set_partition(name, "nodes=" + ",".join(partitions()[name]))
        session.note("put a node back in its partitions", node, node)


def close_partition(session: Session, rng: random.Random) -> None:
    name, state = rng.choice(sorted(partitions())), rng.choice(["down", "drain"])
    set_partition(name, f"state={state}")
    session.note("close a partition", f"{name} {state}")
    session.wait(rng.uniform(3, 12))
    set_partition(name, "state=up")


def reconfigure(session: Session, _rng: random.Random) -> None:
    # Slurm 22.05 dies if it is reconfigured between a change of nodes and the restart that follows it.
    with session.lock("slurm.conf"):
        # `slurm-conf --apply` may have put that restart off, and said so.
        advice = Path("apply-again")
        if advice.exists() and "does not have the new configuration yet" in advice.read_text():
            raise NoTarget
        with session.lock("slurmctld"), session.outage("slurm"):
            session.note("reconfigure")
            slurm.call("scontrol", "reconfigure")


def restart_slurmctld(session: Session, rng: random.Random) -> None:
    daemons.restart_slurmctld(session, signal.SIGTERM, rng.uniform(0, 4))


def kill_slurmctld(session: Session, rng: random.Random) -> None:
    daemons.restart_slurmctld(session, signal.SIGKILL, rng.uniform(0, 4))


def restart_service(session: Session, _rng: random.Random) -> None:
    daemons.restart_service(session, signal.SIGTERM)


def kill_service(session: Session, rng: random.Random) -> None:
    daemons.restart_service(session, signal.SIGKILL, lambda: session.wait(rng.uniform(0, 6)))


def fill_disk(session: Session, rng: random.Random) -> None:
    with session.lock("disk"), session.outage("disk"):
        filler, until = Path("state/filler"), time.time() + min(rng.uniform(4, 10), session.left_s())
        session.note("fill the state directory's disk")
        with filler.open("wb", buffering=0) as file:
            while time.time() < until:
                try:
                    file.write(bytes(1 << 18))
                except OSError:
                    time.sleep(0.1)
        filler.unlink()


def order(session: Session, *words: str) -> bool:
    reply = slurm.call("ebbtide", *words)
    nodes = [word for word in words if word.startswith(session.policy["cluster"] + "-")]
    name = f"ebbtide {words[0]}" + ("" if reply.ok else ", refused")
    session.note(name, f"{' '.join(words[1:])}: {reply.text[:200]}", *nodes)
    return reply.ok


def undo(session: Session, *words: str) -> None:
    daemons.within(30, lambda: order(session, *words), 3)


def hold(session: Session, rng: random.Random) -> None:
    node = session.node(rng)
    if order(session, "hold", node, "--for", "30s"):
        session.wait(rng.uniform(5, 20))
        order(session, "release", node)


def pause(session: Session, rng: random.Random) -> None:
    with session.lock("pause"), session.outage("api"):
        order(session, "pause")
        session.wait(rng.uniform(3, 12))
        undo(session, "unpause")


def rollout(session: Session, rng: random.Random) -> None:
    how = rng.choice([[], [], ["--canary", "1"], ["--max-unavailable", "2"], ["--reverse"]])
    order(session, "rollout", rng.choice(["res", "od"]), "--yes", *how)


def start_maintenance(session: Session, _rng: random.Random) -> None:
    order(session, "maintenance", "start")


OPERATIONS: list[Act] = [drain, drain, down, reboot, reserve, leave_partitions, close_partition, reconfigure]
OPERATIONS += [restart_slurmctld, kill_slurmctld, restart_service, kill_service, fill_disk]
OPERATIONS += [hold, pause, rollout, start_maintenance]
