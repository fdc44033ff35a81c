"""What slurmctld's log says of jobs, and of the controller's own stops and deaths."""

import re
from collections.abc import Iterator

from .evidence import Crash, Evidence, Line
from .slurm import names_in

# Lines of slurmctld's log that tell of a change to a job, which a crash can make it forget.
CHANGE = re.compile(
    r"_submit_batch|[aA]llocate|Started JobId|Configuration for|_job_complete|[rR]equeu|REQUEST_KILL_JOB|_suspend"
    r"|_kill_dependent|Killing JobId"
)
# A job's comment may speak of a requeue that is yet to come.
ENDING = re.compile(r"^(?!.*setting comment).*([rR]equeu|Killing|REQUEST_KILL_JOB|_job_complete)")
# Slurm logs the first when it resets a requeued job, and one of the others when it next uses the job.
NEXT_ATTEMPT = re.compile(r"^Requeuing|Allocate JobId|Started JobId|Aborting JobId")
STOPPING = re.compile(r"Terminate signal|Reconfigure signal")
RELOADING = re.compile(STOPPING.pattern + "|Processing Reconfiguration Request")
# The most time between two of Slurm's sweeps of time limits, and between a change and its saving.
SWEEP_S, SAVING_S = 32, 6


def ids_in(text: str) -> set[int]:
    """Slurm writes `JobId=7`, `JobId=7_2(9)` for an array's task and `JobId=7+1(8)` for a component."""
    return {int(own or first) for first, own in re.findall(r"JobId=(\d+)(?:[_+]\d+\((\d+)\))?", text)}


def nodes_set_down(text: str) -> list[str]:
    found = re.search(r"[nN]odes? (\S+) (?:not responding, setting|state set to) DOWN", text)
    return names_in(found[1]) if found else []


def deaths(log: list[Line]) -> Iterator[Line]:
    """Slurm 22.05 may use a lock that it has destroyed as it exits. That is no death, as it was told to stop."""
    stopping = False
    for line in log:
        if line.text.startswith(("Terminate signal", "slurmctld version")):
            stopping = line.text.startswith("Terminate signal")
        elif line.text.startswith("fatal:") and not (
            stopping and "_write_msg: pthread_mutex_lock" in line.text
        ):
            yield line


def unplanned_starts(evidence: Evidence) -> Iterator[Line]:
    """A slurmctld that dies of a signal logs nothing, and the sandbox starts it again."""
    stopping = True
    for line in evidence.log:
        if line.text.startswith("slurmctld version"):
            if not stopping and not any(c.killed - 1 <= line.at <= c.back + 1 for c in evidence.crashes):
                yield line
            stopping = False
        stopping |= bool(STOPPING.search(line.text))


def died_of_preemption(start: Line, log: list[Line]) -> bool:
    """22.05 follows a null pointer when its sweep of time limits meets a job that is still being preempted."""
    return "version 22.05" in start.text and any(
        "preempted JobId=" in line.text and 0 <= start.at - line.at <= SWEEP_S for line in log
    )


def last_saves(log: list[Line]) -> Iterator[Crash]:
    """A slurmctld that stops may resume nodes for a second after it has saved them, and forgets that as in a crash."""
    saved = None
    for line in log:
        if line.text.startswith("Saving all slurm state"):
            saved = line.at
        elif saved and line.text.startswith("slurmctld version"):
            yield Crash(saved, min(saved + 2, line.at), line.at, saved)
            saved = None
