"""Finds lost jobs, leaks and purchases outside the policy.

docs/contributing/chaos-judge.md lists every rule that explains a loss.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from .controller_log import (
    CHANGE,
    ENDING,
    deaths,
    ids_in,
    last_saves,
)
from .evidence import Attempt, Cause, Crash, Evidence, Job, Vm
from .slurm_faults import SlurmFaults

# How long a request that is on its way may outlive its policy.
WITHDRAWAL_S = 15
# How long a restarted slurmctld may take to find that its saved state is wrong.
DISCOVERY_S = 60


@dataclass
class Violation:
    kind: str
    # A job's name or a node's, or empty.
    subject: str
    text: str
    at: float = math.inf


class Judge(SlurmFaults):
    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        evidence = self.evidence
        self.forgotten = [(crash, self.changed_before(crash)) for crash in evidence.crashes]
        self.causes += [self.forgotten_power_downs(crash) for crash in evidence.crashes]
        stops = [*evidence.crashes, *last_saves(evidence.log)]
        self.causes += [self.forgotten_power_ups(stop) for stop in stops]
        self.causes += [cause for stop in stops for cause in self.forgotten_registrations(stop)]
        # How many attempts ended well, and how many each rule explained.
        self.tally: Counter[str] = Counter()

    def violations(self) -> list[Violation]:
        evidence = self.evidence
        found = [violation for job in evidence.jobs for violation in self.check_job(job)]
        found += self.check_purchases()
        found += [Violation("leak", name, state) for name, state in evidence.leftovers.items()]
        died = [*deaths(evidence.log), *self.deaths]
        found += [Violation("slurmctld died", "", line.text, line.at) for line in died][:1]
        found += [Violation("operation failed", "", error) for error in evidence.errors]
        if not self.tally["ended well"]:
            found.append(Violation("nothing ran", "", "no job ended well, so the run shows nothing"))
        return sorted(found, key=lambda violation: violation.at)

    def check_job(self, job: Job) -> Iterator[Violation]:
        attempts = self.attempts[job.name]
        for attempt in attempts:
            if rule := "ended well" if self.ended_well(attempt) else self.explain(job, attempt):
                self.tally[rule] += 1
            else:
                when = "as it ran" if self.started(attempt) else "before it started"
                where = ",".join(attempt.nodes) or "no node"
                text = f"{job.kind} job {attempt.id} was {attempt.state} on {where} {when}"
                yield Violation("lost job", job.name, text, attempt.end)
        if job.name in self.evidence.queued:
            yield Violation("stuck job", job.name, f"{job.kind} job is {self.evidence.queued[job.name]}")
        elif not self.met_crash(job):
            runs = [run for run in self.evidence.runs if run.job == job.name]
            starts = Counter(run.task for run in runs if not self.was_forgotten(run))
            records = Counter(attempt.task for attempt in attempts)
            if starts - records:
                yield Violation("lost job", job.name, "its script started more often than Slurm recorded")
            # Slurm writes one line for all of an array's tasks that are cancelled while pending.
            elif len(records) < job.tasks and all(attempt.state != "CANCELLED" for attempt in attempts):
                yield Violation("lost job", job.name, f"{job.kind} job left the queue with no record")

    def explain(self, job: Job, attempt: Attempt) -> str | None:
        for part in self.components(attempt):
            for cause in self.causes:
                if self.applies(cause, part):
                    return cause.rule
            if self.was_preempted(part):
                return "partition preemption"
            if self.kept_its_preemption(part):
                return "preemption never cleared"
            if self.met_shutdown(part):
                return "launch dropped by slurmctld"
            if self.was_relaunched(part):
                return "launch dropped and repeated"
            if self.end_went_unheard(part):
                return "end not heard by slurmctld"
            if self.met_its_forgotten_launch(part):
                return "launch lost in a crash"
            if self.met_reconfiguration(part):
                return "message cut off by a reconfiguration"
            if self.start_was_undone(part):
                return "heterogeneous start undone"
            if self.leader_was_missed(part):
                return "waiting leader taken for missing"
            for crash, ids in self.forgotten:
                # Slurm may go on for minutes with a job whose end it has forgotten.
                had_ended = any(end and end <= crash.killed for end in self.ends_of_runs(part))
                had_ended |= self.started(part) and part.id in self.changed_before(crash, ENDING)
                # An srun whose step Slurm has forgotten is never told of its end.
                is_attended = job.kind in ("srun", "salloc") and part.state == "TIMEOUT"
                hangs = is_attended and self.started(part) and self.start_was_forgotten(part)
                until = math.inf if had_ended or hangs else crash.back + DISCOVERY_S
                if part.id in ids and crash.saved - 2 <= part.end <= until:
                    return "state lost in a crash"
        if not attempt.nodes and any(map(self.repeats_a_record, self.components(attempt))):
            return "recorded twice"
        if self.met_stale_launch(attempt):
            return "stale launch"
        if self.was_requeued_after_its_end(attempt):
            return "requeue"
        if job.after_ok and attempt.state == "CANCELLED" and not attempt.nodes:
            parent = self.attempts[job.after_ok]
            if not parent or parent[-1].state != "COMPLETED":
                return "failed dependency"
        return None

    def changed_before(self, crash: Crash, change: re.Pattern[str] = CHANGE) -> set[int]:
        """The jobs that changed after slurmctld last saved them. Saving takes up to a second."""
        lines = [line.text for line in self.evidence.log if crash.saved - 1 <= line.at <= crash.killed]
        return {id for text in lines if change.search(text) for id in ids_in(text)}

    def forgotten_power_downs(self, crash: Crash) -> Cause:
        """Slurm gives jobs to these nodes, whose VMs have gone, until the service tells it."""
        lines = [line.text for line in self.evidence.log if crash.nodes_saved - 1 <= line.at <= crash.killed]
        nodes = [text.split()[-1] for text in lines if text.startswith("powering down node ")]
        until = self.evidence.recovered(crash.back, WITHDRAWAL_S, "service", "slurm")
        return Cause("power-down lost in a crash", crash.killed, until, nodes, without_vm=True)

    def forgotten_power_ups(self, crash: Crash) -> Cause:
        """Slurm downs a node whose VM it has forgotten asking for, as one that rebooted unexpectedly."""
        until = crash.back + DISCOVERY_S
        log = " ".join(line.text for line in self.evidence.log if crash.killed <= line.at <= until)
        asked = [vm.name for vm in self.evidence.vms if crash.nodes_saved <= vm.created <= crash.killed]
        nodes = [name for name in asked if f"Node {name} unexpectedly rebooted" in log]
        return Cause("power-up lost in a crash", crash.killed, until, nodes, unstarted=True, one_vm=True)

    def forgotten_registrations(self, crash: Crash) -> Iterator[Cause]:
        """A Pod that Slurm has forgotten must be replaced, and no Pod may be made for a node that an edit removed."""
        evidence = self.evidence
        lines = [line.text for line in evidence.log if crash.nodes_saved - 1 <= line.at <= crash.killed]
        for vm in evidence.vms:
            if (
                vm.can_reset
                or vm.cause != "deleted"
                or not (vm.ended and vm.created < crash.killed < vm.ended)
            ):
                continue
            in_force = [policy for policy in evidence.policies if policy.since <= vm.ended <= policy.until]
            if f"Node {vm.name} now responding" in lines and any(vm.name not in p.offers for p in in_force):
                until = evidence.recovered(vm.ended, WITHDRAWAL_S, "service", "slurm", "api")
                rule = "registration lost on a withdrawn node"
                yield Cause(rule, vm.ended, until, [vm.name], unstarted=True, without_vm=True, requeued=True)

    def met_crash(self, job: Job) -> bool:
        own = {attempt.id for attempt in self.attempts[job.name]}
        return any(
            own & ids or (crash.saved - 1 <= job.accepted and job.sent <= crash.killed)
            for crash, ids in self.forgotten
        )

    def check_purchases(self) -> Iterator[Violation]:
        for name, vms in self.vms.items():
            for vm in vms:
                if vm.bought and not self.was_allowed(vm, vm.bought):
                    yield Violation("bought outside the policy", name, vm.offer, vm.bought)
            for earlier, later in pairwise(vm for vm in vms if vm.running):
                if later.running and later.running < (earlier.ended or math.inf):
                    yield Violation(
                        "two VMs for one node", name, f"{earlier.offer}; {later.offer}", later.running
                    )

    def was_allowed(self, vm: Vm, moment: float) -> bool:
        return any(
            policy.since <= moment <= self.evidence.recovered(policy.until, WITHDRAWAL_S, "service", "api")
            for policy in self.evidence.policies
            if vm.offer in policy.offers.get(vm.name, [])
        )
