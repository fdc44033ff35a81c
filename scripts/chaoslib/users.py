"""What users do. Jobs sleep, and write when they began and ended."""

import itertools
import math
import random
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from . import slurm
from .evidence import Cause, Evidence, Job, Run
from .history import task_of
from .session import Act, Session

# With a third argument the sleep is a step, which must reach every node of the job.
SCRIPT = """#!/bin/bash
[ "${SLURM_PROCID:-0}" = 0 ] || exec sleep "$2"
run="runs/$1.${SLURM_ARRAY_TASK_ID:-0}.$EPOCHREALTIME"
: >"$run"
${3:+srun} sleep "$2" && echo "$EPOCHREALTIME" >"$run"
"""
POOLS = ["res", "flex", "spot", "od"]
LIMIT = "--time=4"
SLEEPS_S = [1, 2, 4, 6, 10, 20]
CUT_OFF = re.compile(
    r"error: Unable to (create step|confirm allocation|allocate resources).*"
    r"(Connection reset by peer|Zero Bytes were transmitted|Broken pipe|Unable to contact slurm controller"
    r"|Transport endpoint is not connected|Unexpected missing socket error)"
)
REFUSED_STEP = re.compile(r"Unable to create step for job \d+: Job/step already completing or completed")
STEP_LAUNCH_S = 3
LAUNCH_FAILED = "launch failed requeued held"
numbers = itertools.count(1)
# The names of jobs whose srun or salloc has exited, and when.
abandoned: dict[str, float] = {}


def prepare() -> None:
    for name in ("runs", "output"):
        Path(name).mkdir()
    Path("job").write_text(SCRIPT)
    Path("job").chmod(0o755)


def runs() -> Iterator[Run]:
    for path in Path("runs").iterdir():
        job, task, start = path.name.split(".", 2)
        yield Run(job, int(task), float(start), float(path.read_text() or 0) or None)


def runs_of(job: slurm.Queued) -> list[Run]:
    own = (run for run in runs() if (run.job, run.task) == (job.name, task_of(job.id)))
    return sorted(own, key=lambda run: run.start)


def jobs_that_say(pattern: re.Pattern[str]) -> list[str]:
    return [
        path.name for path in Path("output").iterdir() if pattern.search(path.read_text(errors="replace"))
    ]


def cut_off(session: Session) -> Iterator[Cause]:
    """srun and salloc do not repeat a call that slurmctld cuts off as it stops."""
    for name in jobs_that_say(CUT_OFF):
        for outage in session.evidence.outages:
            if outage.part == "slurm":
                yield Cause("call cut off by slurmctld", outage.since, outage.until + 30, job=name)


def unknown_nodes(evidence: Evidence, name: str, output: str) -> Iterator[Cause]:
    """srun reads slurm.conf once. It cannot find a node that was added since, if a restart has dropped its address."""
    sent = next(job.sent for job in evidence.jobs if job.name == name)
    for before, after in itertools.pairwise(evidence.policies):
        added = after.offers.keys() - before.offers.keys()
        if sent < before.until and added & set(re.findall(r"can't find address for host ([\w-]+)", output)):
            yield Cause("node unknown to srun", after.since, math.inf, job=name, states=["FAILED"])


def added_after_start(session: Session) -> Iterator[Cause]:
    for job in session.evidence.jobs:
        if job.kind in ("srun", "salloc") and (path := Path("output", job.name)).exists():
            yield from unknown_nodes(session.evidence, job.name, path.read_text(errors="replace"))


def shape(rng: random.Random, partition: str = "") -> list[str]:
    whole = ["--exclusive"] * (rng.random() < 0.6)
    return [f"--partition={partition or rng.choice(POOLS)}", f"--nodes={rng.choice([1, 1, 2])}", *whole]


def script(name: str, rng: random.Random, step: bool) -> list[str]:
    return ["./job", name, str(rng.choice(SLEEPS_S)), *["step"] * step]


def sbatch(
    session: Session, rng: random.Random, kind: str, options: list[str], tasks: int = 1, after_ok: str = ""
) -> tuple[str, str]:
    """Returns the job's name and id, which is empty if Slurm refused it."""
    name = f"j{next(numbers)}"
    own = [f"--job-name={name}", LIMIT]
    words = [part for word in options for part in ([word, *own] if word == ":" else [word])]
    output = [f"--output=output/{name}", "--open-mode=append"]
    step = "--nodes=2" in options
    reply = slurm.call("sbatch", "--parsable", *output, *own, *words, *script(name, rng, step))
    if not reply.ok:
        session.note("refused by Slurm", reply.text, name)
        return name, ""
    session.evidence.jobs.append(Job(name, kind, reply.sent, reply.answered, tasks, after_ok))
    session.note(kind, f"{name} is job {reply.text}: {' '.join(options)}", name)
    return name, reply.text


def attended(session: Session, rng: random.Random, program: str) -> None:
    name, options, sent = f"j{next(numbers)}", shape(rng), time.time()
    session.note(program, f"{name}: {' '.join(options)}", name)
    command = [program, "-v", f"--job-name={name}", LIMIT, *options, *script(name, rng, program == "salloc")]
    with Path("output", name).open("w") as output:
        pipe = subprocess.PIPE
        client = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=pipe, text=True)
        accepted = False
        for line in client.stderr or []:
            print(f"{time.time():.3f} {line}", end="", file=output, flush=True)
            if not accepted and re.search(r"job \d+ queued|job allocation \d+|Waiting for|jobid \d+", line):
                accepted = True
                session.evidence.jobs.append(Job(name, program, sent, time.time()))
        client.wait()
    abandoned[name] = time.time()


def batch(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "batch", shape(rng))


def no_requeue(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "no-requeue", ["--no-requeue", *shape(rng)])


def srun(session: Session, rng: random.Random) -> None:
    attended(session, rng, "srun")


def salloc(session: Session, rng: random.Random) -> None:
    attended(session, rng, "salloc")


def array(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "array", ["--array=0-2", f"--partition={rng.choice(POOLS)}"], tasks=3)


def heterogeneous(session: Session, rng: random.Random) -> None:
    first, second = rng.sample(POOLS, 2)
    sbatch(session, rng, "heterogeneous", [f"--partition={first}", ":", f"--partition={second}"])


def multi_partition(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "multi-partition", shape(rng, ",".join(rng.sample([*POOLS, "any"], 2))))


def multi_pool(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "multi-pool", shape(rng, "any"))


def dependency(session: Session, rng: random.Random) -> None:
    name, parent = sbatch(session, rng, "batch", shape(rng))
    if parent:
        when = rng.choice(["afterok", "afterany"])
        options = [f"--dependency={when}:{parent}", "--kill-on-invalid-dep=yes", *shape(rng)]
        sbatch(session, rng, "dependent", options, after_ok=name if when == "afterok" else "")


def preempting(session: Session, rng: random.Random) -> None:
    sbatch(session, rng, "batch", ["--partition=od", "--nodes=2", "--exclusive"])
    session.wait(rng.uniform(1, 10))
    sbatch(session, rng, "preempting", ["--partition=urgent", "--nodes=2", "--exclusive"])


def scancel(session: Session, name: str) -> None:
    reply = slurm.call("scancel", f"--name={name}")
    session.note("cancel", name, name)
    # A job that dies of the signal first is FAILED, and srun's may even be COMPLETED.
    session.blame(Cause("cancel", reply.sent, reply.answered + 10, job=name))


def change_of_mind(session: Session, rng: random.Random) -> None:
    """Jobs are cancelled while their nodes start, and others arrive for the same nodes."""
    options = ["--no-requeue", "--exclusive", f"--partition={rng.choice(['flex', 'flex', 'spot', 'od'])}"]
    for _ in range(3):
        name, _ = sbatch(session, rng, "no-requeue", options)
        session.wait(rng.uniform(0.5, 2))
        scancel(session, name)
        session.wait(rng.uniform(0, 2))
    sbatch(session, rng, "no-requeue", options)


def job_in(session: Session, rng: random.Random, *states: str, kinds: tuple[str, ...] = ()) -> slurm.Queued:
    def candidates() -> list[slurm.Queued]:
        names = {job.name for job in session.evidence.jobs if not kinds or job.kind in kinds}
        return [job for job in slurm.queue() if job.state in states and job.name in names]

    found: slurm.Queued = session.pick(rng, candidates)
    return found


def cancel(session: Session, rng: random.Random) -> None:
    scancel(session, job_in(session, rng, "PENDING", "CONFIGURING", "RUNNING").name)


def hold_job(session: Session, rng: random.Random) -> None:
    job = job_in(session, rng, "PENDING", "CONFIGURING")
    if slurm.call("scontrol", "uhold", job.id).ok:
        session.note("hold a job", job.id, job.name)
        session.wait(rng.uniform(2, 15))
        slurm.call("scontrol", "release", job.id)


def may_be_launching_a_step(job: slurm.Queued) -> bool:
    """A suspension then stops srun before the step has connected to it, and the node's slurmd waits for minutes."""
    starts = [run.start for run in runs_of(job) if not run.end]
    return len(slurm.names_in(job.hostlist)) > 1 and not (
        starts and time.time() > max(starts) + STEP_LAUNCH_S
    )


def suspend(session: Session, rng: random.Random) -> None:
    job = job_in(session, rng, "RUNNING")
    while may_be_launching_a_step(job):
        session.wait(1)
        job = job_in(session, rng, "RUNNING")
    if slurm.call("scontrol", "suspend", job.id).ok:
        session.note("suspend", job.id, job.name)
        session.wait(rng.uniform(5, 25))
        slurm.call("scontrol", "resume", job.id)
        session.note("resume a job", job.id, job.name)


def requeue(session: Session, rng: random.Random) -> None:
    job = job_in(session, rng, "CONFIGURING", "RUNNING", kinds=("batch", "array", "multi-partition"))
    reply = slurm.call("scontrol", "requeue", job.id)
    session.note("requeue", job.id, job.name)
    session.blame(Cause("requeue", reply.sent, reply.answered, job=job.name, states=slurm.REQUEUED))


def longer_limit(session: Session, rng: random.Random) -> None:
    job = job_in(session, rng, "PENDING", "CONFIGURING", "RUNNING")
    if slurm.call("scontrol", "update", f"jobid={job.id}", f"timelimit={rng.choice([6, 30])}").ok:
        session.note("longer limit", job.id, job.name)


def outlives_its_script(session: Session, job: slurm.Queued) -> bool:
    """Slurm runs a job to its time limit if a crash has made it forget that the job's script ended."""
    crashes = [crash for crash in session.evidence.crashes if time.time() > crash.back + 45]
    # A requeue resets the time of submission. The new attempt has a script of its own to run.
    crashes = [crash for crash in crashes if slurm.moment(job.submitted) <= crash.killed]
    if job.state != "RUNNING" or not crashes:
        return False
    if not (own := runs_of(job)):
        return False
    start, end = own[-1].start, own[-1].end
    requeues = [op.at for op in session.evidence.operations if (op.name, op.detail) == ("requeue", job.id)]
    # The job's time of submission shows whether Slurm remembers a requeue that killed the script.
    ends = [end] if end else [at for at in requeues if max(start, slurm.moment(job.submitted) + 2) < at]
    return any(crash.saved - 1 <= at <= crash.killed for at in ends for crash in crashes)


def missed_its_resumption(session: Session, job: slurm.Queued) -> bool:
    """slurmctld may forget a suspension in a crash, or drop a resumption as it stops. The processes then stay stopped."""
    asked = [op.at for op in session.evidence.operations if (op.name, op.detail) == ("resume a job", job.id)]
    if job.state != "RUNNING" or not asked or time.time() < asked[-1] + max(SLEEPS_S) + 15:
        return False
    own = runs_of(job)
    return bool(own) and not own[-1].end and own[-1].start < asked[-1]


def is_requeued_alone(session: Session, job: slurm.Queued, queue: list[slurm.Queued]) -> bool:
    """When its first node is set down, Slurm 22.05 requeues a heterogeneous job's first component and ends the rest.

    Only an admin's command counts. Where ebbtide has downed the node, it must requeue the rest itself.
    """
    if not job.id.endswith("+0") or job.state != "PENDING" or sum(it.name == job.name for it in queue) > 1:
        return False
    own = [attempt for attempt in slurm.attempts() if attempt.id == int(job.id.removesuffix("+0"))]
    downs = [cause for cause in session.evidence.causes if cause.rule == "down"]
    return any(down.nodes[0] in last.nodes and down.covers(last.end) for last in own[-1:] for down in downs)


def tidy(session: Session, queue: list[slurm.Queued]) -> None:
    """Spares the run long waits that are Slurm's own. It explains nothing to the judge but its own requeues."""
    suspended = {op.subjects[0] for op in session.evidence.operations if op.name == "suspend"}
    for job in queue:
        if time.time() - abandoned.get(job.name, time.time()) > 10 and job.state != "COMPLETING":
            session.note("cancel an abandoned allocation", job.id, job.name)
            slurm.call("scancel", job.id)
        elif outlives_its_script(session, job):
            session.note("cancel a job that has ended", job.id, job.name)
            # The components of a heterogeneous job share the script, so they go together.
            slurm.call("scancel", job.id.partition("+")[0])
        elif missed_its_resumption(session, job):
            slurm.call("scontrol", "suspend", job.id)
            session.note("suspend", job.id, job.name)
            # The node must get the two messages in order.
            time.sleep(1)
            slurm.call("scontrol", "resume", job.id)
            session.note("resume a job", job.id, job.name)
        elif is_requeued_alone(session, job, queue):
            reply = slurm.call("scontrol", "requeue", job.id.partition("+")[0])
            session.note("requeue the rest of a job", job.id, job.name)
            session.blame(Cause("requeue", reply.sent, reply.answered, job=job.name, states=slurm.REQUEUED))
        elif job.reason == "BeginTime" and time.time() - slurm.moment(job.submitted) > 20:
            slurm.call("scontrol", "update", f"jobid={job.id}", "starttime=now")
        # A suspension sets the priority to 0, so a job that is requeued meanwhile comes back held.
        elif (job.reason == "JobHeldAdmin" and job.name in suspended) or job.reason == LAUNCH_FAILED:
            slurm.call("scontrol", "release", job.id)
        # A crash of slurmctld can undo a resumption or a release.
        elif session.over.is_set() and job.state == "SUSPENDED":
            slurm.call("scontrol", "resume", job.id)
        elif session.over.is_set() and job.reason == "JobHeldUser":
            slurm.call("scontrol", "release", job.id)


SUBMISSIONS: list[Act] = [batch, batch, no_requeue, no_requeue, srun, srun, salloc, array, heterogeneous]
SUBMISSIONS += [multi_partition, multi_pool, dependency, preempting, change_of_mind]
CHANGES: list[Act] = [cancel, hold_job, suspend, suspend, requeue, longer_limit]
