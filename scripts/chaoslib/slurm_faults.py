"""Recognises the faults of Slurm that cost a job, each by its traces in the records."""

from dataclasses import replace

from .controller_log import (
    NEXT_ATTEMPT,
    RELOADING,
    STOPPING,
    ids_in,
    nodes_set_down,
)
from .evidence import Attempt
from .history import History
from .slurm import REQUEUED

# These make a slurmd register again.
REREGISTERING = ("resume a node", "reconfigure", "slurmctld is back")
# How far from the start of slurmctld's shutdown it may queue a launch that it never sends.
DROPPED_S = 0.5
# How long slurmctld may take to reach its prologs as it stops, and the service to repeat the launches that it drops.
SHUTDOWN_S, RELAUNCH_S = 5, 20
# How long Slurm tries to send a launch.
LAUNCH_S = 12
UNSENT_LAUNCH = "msg_type=4005: Socket timed out"


class SlurmFaults(History):
    def repeats_a_record(self, attempt: Attempt) -> bool:
        """Slurm gives up an unanswered launch by requeueing its job, even one that is pending again by then."""
        return (attempt.state, attempt.nodes) == ("NODE_FAIL", []) and any(
            other.id == attempt.id and other.nodes and 0 <= attempt.end - other.end <= LAUNCH_S
            for other in self.attempts[attempt.job]
            if other.state == "NODE_FAIL"
        )

    def requeues_of(self, attempt: Attempt) -> list[float]:
        return [
            op.at for op in self.evidence.operations if op.name == "requeue" and attempt.job in op.subjects
        ]

    def met_stale_launch(self, attempt: Attempt) -> bool:
        """Slurm holds an unanswered launch against the next attempt. ebbtide's requeues wait for that, a user's do not."""
        if attempt.state != "NODE_FAIL" or self.started(attempt):
            return False
        unanswered = [
            other
            for other in self.attempts[attempt.job]
            if other.id == attempt.id and other.end < attempt.end <= other.start + LAUNCH_S
            if not self.started(other) and any(0 <= at - other.end <= 2 for at in self.requeues_of(other))
        ]
        return any(
            cause.rule in ("VM lost", "VM hung") and self.applies(cause, other)
            for other in unanswered
            for cause in self.causes
        )

    def was_requeued_after_its_end(self, attempt: Attempt) -> bool:
        """Slurm then writes the job's record again, with its old times."""
        has_ended = replace(attempt, state="COMPLETED") in self.attempts[attempt.job]
        is_asked = any(0 <= at - attempt.end <= 10 for at in self.requeues_of(attempt))
        return attempt.state in REQUEUED and has_ended and is_asked

    def was_preempted(self, attempt: Attempt) -> bool:
        return attempt.state == "PREEMPTED" or any(
            attempt.id in ids_in(line.text.partition(" has been ")[0])
            for line in self.evidence.log
            if "preempted JobId=" in line.text and abs(line.at - attempt.end) <= 3
        )

    def kept_its_preemption(self, attempt: Attempt) -> bool:
        """Without slurmdbd, 22.05 never again moves the end time of a job that it preempted as its nodes powered up."""
        earlier = [
            other
            for other in self.attempts[attempt.job]
            if other.id == attempt.id and other.end < attempt.end
        ]
        refused = attempt.state == "FAILED" and attempt.job in self.evidence.refused_steps
        mislabelled = attempt.state == "TIMEOUT" and any(self.ends_of_runs(attempt))
        return (refused or mislabelled) and any(
            other.state == "PREEMPTED" and (not self.started(other) or self.completed_by_failure(other))
            for other in earlier
        )

    def completed_by_failure(self, attempt: Attempt) -> bool:
        """22.05 does not reset a requeued job that was still completing when its last node went down."""
        went_down = False
        for line in (line for line in self.evidence.log if line.at >= attempt.end):
            if attempt.id in ids_in(line.text) and NEXT_ATTEMPT.search(line.text):
                return went_down and not line.text.startswith("Requeuing")
            went_down |= bool(set(nodes_set_down(line.text)) & set(attempt.nodes))
        return False

    def met_shutdown(self, attempt: Attempt) -> bool:
        """Not if the shutdown caused the launch, by killing the job's prolog: that prolog is ebbtide's."""
        if attempt.state not in ("NODE_FAIL", "TIMEOUT") or self.started(attempt):
            return False
        for stop in (line.at for line in self.evidence.log if STOPPING.search(line.text)):
            near = [line for line in self.evidence.log if abs(line.at - stop) <= DROPPED_S]
            own = " ".join(line.text for line in near if attempt.id in ids_in(line.text))
            if (
                attempt.start - 1 <= stop <= attempt.end
                and "Configuration for" in own
                and "killed" not in own
            ):
                return True
        return False

    def was_relaunched(self, attempt: Attempt) -> bool:
        """A shutdown that kills a prolog launches its job in vain. That may cost the job a requeue, and no more."""
        if attempt.state not in REQUEUED or self.started(attempt):
            return False
        log = self.evidence.log
        stops = [line.at for line in log if STOPPING.search(line.text)]
        own = [line for line in log if attempt.id in ids_in(line.text) and line.at <= attempt.end + 1]
        return any(
            stop - DROPPED_S <= line.at <= stop + SHUTDOWN_S
            and attempt.end <= self.evidence.recovered(line.at, RELAUNCH_S, "slurm", "service")
            for line in own
            if "Configuration for" in line.text
            for stop in stops
        )

    def end_went_unheard(self, attempt: Attempt) -> bool:
        """srun and salloc give an allocation back once. The script has finished, so no work is lost."""
        if attempt.state != "CANCELLED" or self.jobs[attempt.job].kind not in ("srun", "salloc"):
            return False
        ends = [end for end in self.ends_of_runs(attempt) if end]
        return any(map(self.meets_reload, ends)) or any(
            end <= crash.killed + 1 and crash.killed <= attempt.end
            for end in ends
            for crash in self.evidence.crashes
        )

    def meets_reload(self, moment: float) -> bool:
        """Whether slurmctld began to stop or to read its configuration then, which drops messages."""
        return any(
            RELOADING.search(line.text) and abs(line.at - moment) <= DROPPED_S for line in self.evidence.log
        )

    def met_its_forgotten_launch(self, attempt: Attempt) -> bool:
        """A node refuses a job that it has launched before, however long ago slurmctld forgot that launch."""
        runs = [run for run in self.evidence.runs if (run.job, run.task) == (attempt.job, attempt.task)]
        if self.started(attempt) or not any(
            run.start < attempt.start and self.was_forgotten(run) for run in runs
        ):
            return False
        refusals = {f"error: Duplicate jobid on nodes {node}, set to state DRAIN" for node in attempt.nodes}
        return any(line.text in refusals and abs(line.at - attempt.end) <= 2 for line in self.evidence.log)

    def met_reconfiguration(self, attempt: Attempt) -> bool:
        """Slurm 22.05 cannot send while it reads its configuration. `slurm-conf` must avoid that moment."""
        asked = [op.at for op in self.evidence.operations if op.name == "reconfigure"]
        begun = [
            line.at
            for line in self.evidence.log
            if line.text == "Processing Reconfiguration Request"
            and any(0 <= line.at - at <= 3 for at in asked)
        ]
        lines = [line.text for at in begun for line in self.evidence.log if abs(line.at - at) <= DROPPED_S]
        killed = any("Killing interactive" in text and attempt.id in ids_in(text) for text in lines)
        # The line of a launch that could not be sent does not name its job.
        unsent = any(UNSENT_LAUNCH in text for text in lines) and any(
            "Configuration for" in text and attempt.id in ids_in(text) for text in lines
        )
        is_prompt = any(-1 <= attempt.end - at <= LAUNCH_S for at in begun)
        return not self.started(attempt) and (killed or (unsent and is_prompt))

    def start_was_undone(self, attempt: Attempt) -> bool:
        """Backfill starts components one by one, and takes the first back if the next cannot start after all."""
        if self.jobs[attempt.job].kind != "heterogeneous" or len(self.components(attempt)) > 1:
            return False
        near = [line for line in self.evidence.log if -1 <= line.at - attempt.end <= 2]
        own = [line.text for line in near if attempt.id in ids_in(line.text)]
        is_instant = attempt.state in REQUEUED and attempt.start == attempt.end and not self.started(attempt)
        # Backfill alone resets a job twice.
        return is_instant and len(own) == 2 and all(text.startswith("Requeuing") for text in own)

    def leader_was_missed(self, attempt: Attempt) -> bool:
        """A heterogeneous job's script waits for every component, but Slurm expects it once the first is ready."""
        if self.jobs[attempt.job].kind != "heterogeneous" or self.started(attempt):
            return False
        others = {part.id for part in self.components(attempt)} - {attempt.id}
        near = [line for line in self.evidence.log if 0 <= line.at - attempt.end <= 2]
        missed = any(
            "missing from batch node" in line.text and attempt.id in ids_in(line.text) for line in near
        )
        since = self.whole(attempt).start
        ready = {
            id
            for line in self.evidence.log
            if since <= line.at < attempt.end + 1 and "Configuration for" in line.text
            for id in ids_in(line.text)
        }
        prompted = any(
            op.name in REREGISTERING
            and -1 <= attempt.end - op.at <= 10
            and set(op.subjects) <= set(attempt.nodes)
            for op in self.evidence.operations
        )
        return missed and prompted and bool(others - ready)
