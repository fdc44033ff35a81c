"""Runs Slurm's commands and reads its records. The working directory is the sandbox's."""

import re
import subprocess
import time
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .evidence import Attempt, Line

# The state of an attempt that someone requeued. 22.05 writes the first.
REQUEUED = ["PENDING", "REQUEUED"]


class Reply(NamedTuple):
    ok: bool
    text: str
    sent: float
    answered: float


def call(*command: str) -> Reply:
    sent = time.time()
    done = subprocess.run(command, check=False, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    text = done.stdout + done.stderr if done.returncode else done.stdout
    return Reply(done.returncode == 0, text.strip(), sent, time.time())


def ask(*command: str) -> str:
    """Waits for an answer through a restart of slurmctld."""
    deadline = time.monotonic() + 120
    while not (reply := call(*command)).ok:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{command[0]} gets no answer: {reply.text}")
        time.sleep(1)
    return reply.text


@cache
def version() -> tuple[int, int]:
    major, minor = re.findall(r"\d+", ask("sinfo", "--version"))[:2]
    return int(major), int(minor)


def names_in(hostlist: str) -> list[str]:
    """Our nodes' names end in a number with no padding."""
    names = []
    for prefix, ranges in re.findall(r"([^,\[]+)(?:\[([^]]*)])?", hostlist):
        if not ranges:
            names.append(prefix)
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            names += [f"{prefix}{index}" for index in range(int(first), int(last or first) + 1)]
    return [name for name in names if name[-1].isdigit()]


class Queued(NamedTuple):
    id: str
    name: str
    state: str
    reason: str
    hostlist: str
    submitted: str


def queue() -> list[Queued]:
    return [Queued(*row.split("|")) for row in ask("squeue", "-ah", "-o", "%i|%j|%T|%r|%N|%V").splitlines()]


class Node(NamedTuple):
    name: str
    state: set[str]
    reason: str


def nodes() -> list[Node]:
    """Unlike sinfo, scontrol shows a node that is in no partition."""
    rows = ask("scontrol", "-a", "-o", "show", "nodes").splitlines()
    found = (re.match(r"NodeName=(\S+).*? State=(\S+)(?:.*? Reason=([^[]*))?", row) for row in rows)
    return [Node(row[1], set(row[2].split("+")), (row[3] or "").strip()) for row in found if row]


def reservations() -> list[str]:
    return re.findall(r"ReservationName=(\S+)", ask("scontrol", "-o", "show", "reservations"))


def moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def attempts() -> Iterator[Attempt]:
    for line in Path("jobs.txt").read_text().splitlines():
        row = dict(re.findall(r"(\w+)=(\S*)", line))
        end = moment(row["EndTime"])
        start = moment(row["StartTime"]) if row["StartTime"][0].isdigit() else end
        task, hosts = int(row.get("ArrayTaskId", 0)), names_in(row["NodeList"])
        yield Attempt(row["Name"], task, int(row["JobId"]), row["JobState"], hosts, start, end)


def log() -> list[Line]:
    lines = re.findall(r"^\[(\S+)] (.*)", Path("slurmctld.log").read_text(errors="replace"), re.MULTILINE)
    return [Line(moment(at), text) for at, text in lines]
