"""Plants each kind of violation in the evidence of a sound run. From scripts/: python3 -m unittest"""

import copy
import json
import math
import operator
import random
import tempfile
import tomllib
import unittest
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import rig

from . import driver, editing, gce_faults, gke, keys, ledger, slurm, users
from .evidence import Attempt, Cause, Crash, Evidence, Job, Line, Operation, Outage, Policy, Run, Vm
from .gce import GPU_MODELS, ComputeEngine, needless
from .judge import Judge
from .ladder import Ladder
from .session import Session

NODE, OTHER = "c-od-0", "c-od-1"


def vm(created: float, ended: float, offer: str = "small", name: str = NODE) -> Vm:
    times = (created, created, created + 1, created + 4, ended)
    return Vm(name, "on-demand", offer, *times, "deleted", ended - created - 1)


class Case(unittest.TestCase):
    """One job has run from 110 to 120, on a VM that lived from 100 to 201."""

    def setUp(self) -> None:
        self.evidence = Evidence(
            jobs=[Job("j1", "batch", 99, 99.1)],
            attempts=[Attempt("j1", 0, 1, "COMPLETED", [NODE], 110, 120)],
            runs=[Run("j1", 0, 110.5, 120.5)],
            vms=[vm(100, 201)],
            policies=[Policy(0, math.inf, {NODE: ["small"]}, {NODE: {"on-demand": 36}})],
        )

    def lose(self, state: str = "NODE_FAIL", started: bool = True, kind: str = "batch") -> None:
        """A second job has the node from 130 to 140."""
        self.evidence.jobs.append(Job("j2", kind, 125, 125.1))
        self.evidence.attempts.append(Attempt("j2", 0, 2, state, [NODE], 130, 140))
        self.evidence.runs += [Run("j2", 0, 130.5, None)] * started

    def finds(self, *kinds: str) -> None:
        self.assertEqual([found.kind for found in Judge(self.evidence).violations()], list(kinds))

    def given(self, cause: Cause, *kinds: str) -> None:
        with self.subTest(cause):
            self.evidence.causes = [cause]
            self.finds(*kinds)


class Jobs(Case):
    def test_a_sound_run_passes(self) -> None:
        self.finds()

    def test_any_bad_end_needs_a_cause(self) -> None:
        for state in ("NODE_FAIL", "FAILED", "CANCELLED", "TIMEOUT", "PENDING", "REQUEUED", "COMPLETED"):
            with self.subTest(state):
                self.setUp()
                self.lose(state)
                self.finds("lost job")

    def test_a_requeue_is_a_loss_even_if_the_job_then_ends_well(self) -> None:
        self.lose()
        self.evidence.attempts.append(Attempt("j2", 0, 2, "COMPLETED", [NODE], 150, 160))
        self.evidence.runs.append(Run("j2", 0, 150.5, 160.5))
        self.finds("lost job")

    def test_a_cause_must_fit_the_node_the_job_and_the_time(self) -> None:
        self.lose()
        cause = Cause("down", 140.2, 140.4, [NODE])
        self.given(cause)
        self.given(replace(cause, nodes=[], job="j2"))
        for wrong in (
            replace(cause, nodes=[OTHER]),
            replace(cause, nodes=[], job="j1"),
            replace(cause, since=141, until=150),
            replace(cause, since=130, until=139.9),
            replace(cause, states=["REQUEUED"]),
            replace(cause, min_nodes=2),
            replace(cause, unstarted=True),
        ):
            self.given(wrong, "lost job")

    def test_a_shortage_explains_only_a_node_with_no_vm(self) -> None:
        self.lose(started=False)
        cause = Cause("shortage", 125, 145, [NODE], without_vm=True)
        self.given(cause, "lost job")
        self.evidence.vms = [vm(100, 124)]
        self.given(cause)

    def test_a_lost_vm_does_not_explain_a_loss_on_its_successor(self) -> None:
        self.lose()
        cause = Cause("VM lost", 121, 221, [NODE], one_vm=True)
        self.given(cause)
        self.evidence.vms = [vm(100, 121), vm(123, 201)]
        self.given(cause, "lost job")

    def test_a_hung_vm_explains_a_loss_until_it_has_gone(self) -> None:
        self.lose()
        session = Session(ComputeEngine(), 0)
        session.evidence = self.evidence
        for rule, gone, found in (
            (gce_faults.HUNG, 201, []),
            (gce_faults.HUNG, 135, ["lost job"]),
            ("VM lost", 201, ["lost job"]),
        ):
            self.evidence.vms = [vm(10, gone)]
            self.evidence.causes = [Cause(rule, 30, 130, [NODE], one_vm=True)]
            self.given(next(gce_faults.recorded_causes(session)), *found)

    def test_a_suspended_job_ends_when_the_log_says(self) -> None:
        self.lose("CANCELLED")
        self.evidence.log = [Line(150.2, "REQUEST_KILL_JOB JobId=2 uid 0")]
        self.given(Cause("cancel", 150.1, 151, job="j2"), "lost job")
        self.evidence.operations = [Operation(140.5, "suspend", "2", ["j2"])]
        self.finds()

    def test_a_comment_is_not_the_end_of_a_suspended_job(self) -> None:
        self.lose("PENDING")
        comment = Line(143, "_update_job: setting comment to it is requeued 4s before for JobId=2")
        self.evidence.log = [comment, Line(150.2, "Requeuing JobId=2")]
        self.evidence.operations = [Operation(140.5, "suspend", "2", ["j2"])]
        self.given(Cause("maintenance", 148, 160, [NODE]))
        self.given(Cause("maintenance", 142, 144, [NODE]), "lost job")

    def test_a_job_may_run_and_end_well_while_slurm_calls_it_suspended(self) -> None:
        self.evidence.runs = [Run("j1", 0, 121.2, 125)]
        self.evidence.log = [Line(125.2, "_job_complete: JobId=1 done")]
        self.evidence.operations = [Operation(120.8, "suspend", "1", ["j1"])]
        self.finds()
        self.evidence.runs[0].end = None
        self.finds("lost job", "nothing ran")

    def test_the_suspension_of_one_task_does_not_move_the_end_of_another(self) -> None:
        self.lose("PENDING")
        self.evidence.log = [Line(150.2, "_job_complete: JobId=2 done")]
        self.evidence.operations = [Operation(143, "suspend", "2_1", ["j2"])]
        self.given(Cause("requeue", 140.1, 140.3, job="j2"))
        self.given(Cause("cancel", 150.1, 151, job="j2"), "lost job")

    def test_components_share_a_cause(self) -> None:
        self.lose(kind="heterogeneous")
        self.evidence.attempts.append(Attempt("j2", 0, 3, "CANCELLED", [OTHER], 130, 141))
        self.finds("lost job", "lost job")
        self.given(Cause("down", 140, 141, [NODE]))

    def test_preemption_explains_its_victim_only(self) -> None:
        self.lose("PENDING")
        text = "preempted JobId={} has been requeued to reclaim resources for JobId={}"
        self.evidence.log = [Line(140.3, text.format(9, 2))]
        self.finds("lost job")
        self.evidence.log = [Line(140.3, text.format("1_4(2)", 9))]
        self.finds()

    def test_an_old_preemption_explains_only_a_refused_step_of_a_job_that_slurm_never_reset(self) -> None:
        self.lose("FAILED")
        self.evidence.refused_steps = ["j2"]
        self.finds("lost job")
        self.evidence.attempts.append(Attempt("j2", 0, 2, "PREEMPTED", [OTHER], 126, 128))
        self.finds()
        self.evidence.refused_steps = []
        self.finds("lost job")
        self.evidence.refused_steps = ["j2"]
        self.evidence.runs.append(Run("j2", 0, 126.5, None))
        self.finds("lost job")
        down = Line(129, f"error: Nodes {OTHER} not responding, setting DOWN")
        allocated = Line(130, "sched: Allocate JobId=2 NodeList=c-od-0")
        for log, found in (
            ([allocated], ["lost job"]),
            ([down, allocated], []),
            ([replace(down, text=f"update_node: node {OTHER} state set to DOWN"), allocated], []),
            ([replace(down, text=down.text.replace(OTHER, "c-od-[2-3]")), allocated], ["lost job"]),
            ([down, Line(129.5, "Requeuing JobId=2"), allocated], ["lost job"]),
        ):
            self.evidence.log = log
            self.finds(*found)

    def test_an_old_preemption_explains_a_timeout_only_if_the_script_finished(self) -> None:
        self.lose("TIMEOUT")
        self.evidence.attempts.append(Attempt("j2", 0, 2, "PREEMPTED", [OTHER], 126, 128))
        self.finds("lost job")
        self.evidence.runs[1].end = 140.1
        self.finds()

    def test_a_shutdown_explains_only_a_launch_that_met_it_by_chance(self) -> None:
        self.lose("TIMEOUT", started=False)
        launch = Line(130.4, "prolog_running_decr: Configuration for JobId=2 is complete")
        stop = Line(130.5, "Terminate signal (SIGINT or SIGTERM) received")
        self.evidence.log = [launch, replace(stop, at=131.5)]
        self.finds("lost job")
        self.evidence.log = [
            launch,
            stop,
            Line(130.6, "_run_script: JobId=2 PrologSlurmctld killed by signal 9"),
        ]
        self.finds("lost job")
        self.evidence.log = [launch, stop]
        self.finds()
        self.evidence.runs.append(Run("j2", 0, 130.5, None))
        self.finds("lost job")

    def test_a_launch_that_a_killed_prolog_caused_may_cost_only_a_prompt_requeue(self) -> None:
        self.lose("REQUEUED", started=False)
        stop = Line(128, "Terminate signal (SIGINT or SIGTERM) received")
        launch = Line(130, "prolog_running_decr: Configuration for JobId=2 is complete")
        self.evidence.log = [launch]
        self.finds("lost job")
        self.evidence.log = [replace(stop, at=100), replace(launch, at=101)]
        self.finds("lost job")
        self.evidence.outages = [Outage("service", 105, 125)]
        self.finds()
        self.evidence.outages, self.evidence.log = [], [stop, launch]
        self.finds()
        self.evidence.attempts[-1].state = "NODE_FAIL"
        self.finds("lost job")

    def test_a_crash_that_forgets_a_cancellation_explains_the_time_limit(self) -> None:
        self.lose("TIMEOUT")
        self.evidence.attempts[-1].end = 370
        self.evidence.log = [Line(133, "_slurm_rpc_suspend(suspend) for JobId=2")]
        self.evidence.crashes = [Crash(saved=132, killed=134, back=135)]
        self.finds("lost job")
        self.evidence.log = [Line(133, "REQUEST_KILL_JOB JobId=2 uid 0")]
        self.finds()

    def test_a_slurmctld_that_starts_unasked_has_died_unless_its_own_preemption_did_that(self) -> None:
        first, second = (Line(at, "slurmctld version 22.05.8 started") for at in (10, 135))
        self.evidence.log = [first, second]
        self.finds("slurmctld died")
        self.evidence.log = [first, Line(130, "Terminate signal (SIGINT or SIGTERM) received"), second]
        self.finds()
        self.evidence.log = [first, Line(130, "preempted JobId=9 has been requeued"), second]
        self.finds()
        self.evidence.log[1].at = 90
        self.finds("slurmctld died")

    def test_a_stop_explains_an_unexpected_boot_only_if_the_power_up_followed_its_last_save(self) -> None:
        self.lose(started=False)
        self.evidence.log = [
            Line(99.5, "Saving all slurm state"),
            Line(103, "slurmctld version 22.05.8 started"),
            Line(140.2, f"validate_node_specs: Node {NODE} unexpectedly rebooted"),
        ]
        self.finds()
        self.evidence.log[0].at = 100.5
        self.finds("lost job")

    def test_a_second_record_of_one_loss_is_no_second_loss(self) -> None:
        self.lose(started=False)
        self.evidence.attempts.append(Attempt("j2", 0, 2, "NODE_FAIL", [], 150, 150))
        self.finds("lost job")
        self.evidence.attempts[-1].end = 160
        self.finds("lost job", "lost job")

    def test_a_start_counts_unless_a_crash_made_slurm_forget_it(self) -> None:
        self.lose()
        self.evidence.causes = [Cause("failed boot", 100, 150, [NODE], unstarted=True)]
        began = self.evidence.runs[1].start
        self.evidence.crashes = [Crash(saved=began + 1, killed=began + 2, back=began + 3)]
        self.finds("lost job")
        self.evidence.crashes[0].saved = began - 1
        self.finds()

    def test_a_crash_explains_only_a_job_that_changed_after_the_last_save(self) -> None:
        self.lose()
        self.evidence.log = [Line(130.1, f"sched: Allocate JobId=2 NodeList={NODE}")]
        self.evidence.crashes = [Crash(saved=133, killed=135, back=138)]
        self.finds("lost job")
        self.evidence.crashes = [Crash(saved=129, killed=133, back=138)]
        self.finds()

    def test_a_crash_explains_only_a_power_down_that_was_not_saved(self) -> None:
        self.lose(started=False)
        self.evidence.vms = [vm(100, 126)]
        self.evidence.log = [Line(125, f"powering down node {NODE}")]
        self.evidence.crashes = [Crash(saved=127, killed=128, back=129, nodes_saved=127)]
        self.finds("lost job")
        self.evidence.crashes[0].nodes_saved = 124
        self.finds()

    def test_a_registration_that_a_crash_lost_explains_nothing(self) -> None:
        self.lose(started=False)
        self.evidence.log = [Line(131, f"Node {NODE} now responding")]
        self.evidence.crashes = [Crash(saved=133, killed=134, back=135, nodes_saved=130)]
        self.finds("lost job")

    def test_a_crash_explains_an_allocations_timeout_only_if_its_step_was_not_saved(self) -> None:
        self.lose("TIMEOUT", kind="salloc")
        self.evidence.attempts[-1].end = 370
        self.evidence.log = [Line(133, "_slurm_rpc_suspend(resume) for JobId=2")]
        self.evidence.crashes = [Crash(saved=132, killed=134, back=135)]
        self.finds("lost job")
        self.evidence.crashes[0].saved = 130
        self.finds()

    def test_a_stale_launch_needs_a_lost_vm_and_a_users_requeue(self) -> None:
        self.lose("PENDING", started=False)
        self.evidence.attempts[-1].end = 132
        self.evidence.attempts.append(Attempt("j2", 0, 2, "NODE_FAIL", [OTHER], 133, 141))
        lost, asked = Cause("VM lost", 129, 229, [NODE]), Cause("requeue", 132, 132.3, job="j2")
        self.given(lost, "lost job")
        self.evidence.operations = [Operation(132.3, "requeue", "2", ["j2"])]
        self.given(asked, "lost job")
        self.given(lost)
        self.evidence.attempts[-1].end = 150
        self.given(lost, "lost job")

    def test_a_users_requeue_of_a_finished_job_repeats_its_record(self) -> None:
        self.evidence.attempts.append(replace(self.evidence.attempts[0], state="PENDING"))
        self.finds("lost job")
        self.evidence.operations = [Operation(121.5, "requeue", "1", ["j1"])]
        self.finds()
        self.evidence.attempts[-1].start = 111
        self.finds("lost job")

    def test_a_component_does_not_share_the_next_attempt_of_its_job(self) -> None:
        self.lose(started=False, kind="heterogeneous")
        self.evidence.attempts += [
            Attempt("j2", 0, 3, "NODE_FAIL", [OTHER], 130, 140),
            Attempt("j2", 0, 2, "COMPLETED", [NODE], 142, 144),
            Attempt("j2", 0, 3, "COMPLETED", [OTHER], 142, 144),
        ]
        self.evidence.runs.append(Run("j2", 0, 142.5, 144.2))
        self.given(Cause("failed boot", 125, 141, [NODE], unstarted=True))

    def test_a_failed_boot_counts_although_a_reset_has_cured_it(self) -> None:
        cause, late = Cause(gce_faults.NO_BOOT, 100, 105), replace(vm(100, 201), booted=170, resets=[166])
        self.assertTrue(gce_faults.failed_by(cause, late))
        self.assertFalse(gce_faults.failed_by(cause, replace(late, booted=104)))

    def test_only_an_admins_reconfiguration_explains_a_launch_that_it_cut_off(self) -> None:
        self.lose(started=False)
        launch = Line(139.4, "job_time_limit: Configuration for JobId=2 complete")
        unsent = Line(
            139.5, "error: slurm_msg_sendto: address:port=127.1.0.3:6818 msg_type=4005: Socket timed out"
        )
        self.evidence.log = [launch, Line(139.5, "Processing Reconfiguration Request"), unsent]
        self.finds("lost job")
        self.evidence.operations = [Operation(139.2, "reconfigure")]
        self.finds()
        self.evidence.log.remove(unsent)
        self.finds("lost job")

    def test_a_crash_explains_an_allocation_that_was_left_only_if_its_script_had_finished(self) -> None:
        self.lose("CANCELLED", kind="salloc")
        self.evidence.crashes = [Crash(saved=133, killed=134, back=135)]
        for end, found in ((None, ["lost job"]), (138, ["lost job"]), (133.9, [])):
            self.evidence.runs[1].end = end
            self.finds(*found)

    def test_a_missing_leader_is_slurms_doing_only_while_a_component_waits(self) -> None:
        self.lose(started=False, kind="heterogeneous")
        self.evidence.attempts.append(Attempt("j2", 0, 3, "NODE_FAIL", [OTHER], 130, 140))
        self.evidence.log = [Line(140.5, f"Batch JobId=2+0(2) missing from batch node {NODE}")]
        self.evidence.operations = [Operation(139, "slurm-conf --apply")]
        self.finds("lost job", "lost job")
        self.evidence.operations = [Operation(139, "resume a node", NODE, [NODE])]
        self.finds()
        self.evidence.log.append(Line(135, "Configuration for JobId=2+1(3) is complete"))
        self.finds("lost job", "lost job")

    def test_only_an_admins_reconfiguration_explains_an_allocation_that_it_cut_off(self) -> None:
        self.lose("FAILED", started=False, kind="srun")
        killed = Line(139.6, "Killing interactive JobId=2: Communication connection failure")
        self.evidence.log = [Line(139.5, "Processing Reconfiguration Request"), killed]
        self.finds("lost job")
        self.evidence.operations = [Operation(139.2, "reconfigure")]
        self.finds()
        killed.at = 140.5
        self.finds("lost job")

    def test_a_crash_explains_an_unexpected_boot_only_if_the_power_up_was_not_saved(self) -> None:
        self.lose(started=False)
        self.evidence.crashes = [Crash(saved=99, killed=102, back=103, nodes_saved=99)]
        self.finds("lost job")
        self.evidence.log = [Line(140.2, f"validate_node_specs: Node {NODE} unexpectedly rebooted")]
        self.finds()
        self.evidence.crashes[0].nodes_saved = 101
        self.finds("lost job")

    def test_a_forgotten_registration_explains_only_a_pod_on_a_node_that_was_removed(self) -> None:
        self.lose(started=False)
        self.evidence.attempts.append(Attempt("j2", 0, 2, "COMPLETED", [OTHER], 150, 160))
        self.evidence.runs.append(Run("j2", 0, 150.5, 160.5))
        pod, crash = replace(vm(130, 140.2), can_reset=False), Crash(132, 135, 136, nodes_saved=132)
        policies = [replace(self.evidence.policies[0], until=137), Policy(137, math.inf, {})]
        log = [Line(134.5, f"Node {NODE} now responding")]
        explained = replace(self.evidence, vms=[pod], crashes=[crash], log=log, policies=policies)
        for unexplained in (
            replace(explained, vms=[replace(pod, can_reset=True)]),
            replace(explained, policies=self.evidence.policies),
            replace(explained, crashes=[replace(crash, nodes_saved=136, killed=136.5)]),
            replace(explained, attempts=explained.attempts[:-1], runs=explained.runs[:-1]),
        ):
            self.evidence = unexplained
            self.finds("lost job")
        self.evidence = explained
        self.finds()

    def test_a_withdrawn_node_must_requeue_its_batch_job(self) -> None:
        self.lose(started=False)
        cause = Cause("node withdrawn by an edit", 135, 150, [NODE], requeued=True)
        self.given(cause, "lost job")
        self.evidence.attempts.append(Attempt("j2", 0, 2, "COMPLETED", [OTHER], 150, 160))
        self.evidence.runs.append(Run("j2", 0, 150.5, 160.5))
        self.given(cause)

    def test_an_srun_may_miss_only_a_node_that_was_added_after_it_began(self) -> None:
        self.lose("FAILED", started=False, kind="srun")
        for applied, missed, found in (
            (127, NODE, []),
            (120, NODE, ["lost job"]),
            (127, OTHER, ["lost job"]),
        ):
            offers = {OTHER: ["small"]}
            self.evidence.policies = [
                Policy(0, applied, offers),
                Policy(99, math.inf, offers | {NODE: ["small"]}),
            ]
            output = f"srun: error: can't find address for host {missed}, check slurm.conf"
            self.evidence.causes = list(users.unknown_nodes(self.evidence, "j2", output))
            self.finds(*found)

    def test_a_preemption_comes_long_before_the_vms_end_only_while_deletions_are_slow(self) -> None:
        self.lose()
        self.evidence.vms = [replace(vm(100, 147), cause="preempted")]
        session = Session(ComputeEngine(), 0)
        session.evidence = self.evidence
        for slowed_at, found in ((130, []), (60, ["lost job"])):
            self.evidence.causes = []
            self.evidence.operations = [Operation(slowed_at, "cloud: timing", "{'delete': '8s'}")]
            self.given(next(gce_faults.recorded_causes(session)), *found)

    def test_a_machine_with_other_gpus_is_smaller(self) -> None:
        size, plain = ComputeEngine().size, {"machine_type": "n1-standard-4"}
        t4, p4 = (size(plain | {"gpus": {"model": model, "count": 1}}) for model in GPU_MODELS)
        self.assertTrue(any(map(operator.lt, p4, t4)) and any(map(operator.lt, size(plain), t4)))
        self.assertFalse(any(map(operator.lt, t4, size(plain))))

    def test_a_reload_explains_only_an_end_that_met_it(self) -> None:
        for at, found in ((135.1, []), (137, ["lost job"])):
            self.setUp()
            self.lose("CANCELLED", kind="srun")
            self.evidence.log = [Line(at, "Processing Reconfiguration Request")]
            self.finds("lost job")
            self.evidence.runs[1].end = 135
            self.finds(*found)
            self.evidence.runs[1].end, self.evidence.attempts[1].state = None, "TIMEOUT"
            self.finds("lost job")

    def test_a_node_may_refuse_a_job_as_a_duplicate_only_after_a_forgotten_launch(self) -> None:
        self.lose("CANCELLED", started=False)
        self.evidence.runs.append(Run("j2", 0, 21, None))
        self.evidence.crashes = [Crash(saved=19, killed=22, back=25)]
        self.finds("lost job")
        self.evidence.log = [Line(140.5, f"error: Duplicate jobid on nodes {NODE}, set to state DRAIN")]
        self.finds()
        self.evidence.crashes[0].saved = 21.5
        self.finds("lost job")

    def test_backfill_may_take_back_only_a_component_that_it_has_just_started(self) -> None:
        self.lose("PENDING", started=False, kind="heterogeneous")
        reset = Line(140.1, "Requeuing JobId=2+0(2)")
        self.evidence.log = [reset, reset]
        self.finds("lost job")
        self.evidence.attempts[1].start = 140
        self.finds()
        self.evidence.log = [Line(140.1, "requeue job JobId=2+0(2) due to failure of node c-od-0"), reset]
        self.finds("lost job")

    def test_a_dependency_explains_a_cancellation_only_if_it_failed(self) -> None:
        self.evidence.jobs.append(Job("j3", "dependent", 100, 100.1, after_ok="j1"))
        self.evidence.attempts.append(Attempt("j3", 0, 3, "CANCELLED", [], 141, 141))
        self.finds("lost job")
        self.lose()
        self.evidence.jobs[1].after_ok = "j2"
        self.given(Cause("down", 140, 141, [NODE]))

    def test_a_crash_explains_a_cancellation_for_a_dependency_only_if_that_was_not_saved(self) -> None:
        self.evidence.jobs.append(Job("j3", "dependent", 100, 100.1, after_ok="j1"))
        self.evidence.attempts.append(Attempt("j3", 0, 3, "CANCELLED", [], 141, 141))
        self.evidence.log = [Line(141.4, "_kill_dependent: cancelling JobId=3")]
        self.evidence.crashes = [Crash(saved=143, killed=144, back=146)]
        self.finds("lost job")
        self.evidence.crashes[0].saved = 139
        self.finds()

    def test_a_job_with_no_record_is_lost_or_stuck(self) -> None:
        self.evidence.jobs.append(Job("j2", "batch", 125, 125.1))
        self.finds("lost job")
        self.evidence.queued = {"j2": "PENDING (Resources)"}
        self.finds("stuck job")

    def test_a_missing_task_is_lost(self) -> None:
        self.evidence.jobs[0].tasks = 2
        self.finds("lost job")

    def test_a_start_that_slurm_did_not_record_is_a_loss(self) -> None:
        self.evidence.runs.append(Run("j1", 0, 105, None))
        self.finds("lost job")

    def test_a_crash_explains_a_second_start_only_if_the_launch_was_not_saved(self) -> None:
        self.evidence.runs.append(Run("j1", 0, 105, None))
        self.evidence.log = [Line(104.8, "prolog_running_decr: Configuration for JobId=1 is complete")]
        self.evidence.crashes = [Crash(saved=106, killed=106.5, back=108)]
        self.finds("lost job")
        self.evidence.crashes[0].saved = 104
        self.finds()

    def test_slurmctld_may_trip_on_its_own_lock_only_as_it_stops(self) -> None:
        stop, fatal = Line(1, "Terminate signal received"), Line(3, "fatal: _write_msg: pthread_mutex_lock()")
        self.evidence.log = [stop, fatal]
        self.finds()
        for log in (
            [stop, Line(2, "slurmctld version 22.05.8 started"), fatal],
            [stop, Line(3, "fatal: other")],
        ):
            self.evidence.log = log
            self.finds("slurmctld died")

    def test_a_run_in_which_nothing_worked_fails(self) -> None:
        self.evidence = Evidence(log=[Line(1, "fatal: the nodes changed")], errors=["TimeoutError()"])
        self.finds("slurmctld died", "operation failed", "nothing ran")


class Money(Case):
    def test_a_leftover_is_a_leak(self) -> None:
        self.evidence.leftovers = {NODE: "left among the vms"}
        self.finds("leak")

    def test_a_node_is_billed_from_when_it_registered_and_no_later(self) -> None:
        node = vm(100, 201, name="gke-od-0000")
        for registered, least in ((103, 97), (130, 71)):
            listed = gke.as_listed(node, registered)
            self.assertEqual(ledger.life_range(self.evidence, listed, 300), (least, least + ledger.POLL_S))
        self.assertIsNone(gke.as_listed(node, None).running)

    def test_only_a_placement_policy_that_holds_a_vm_is_needed(self) -> None:
        listing = {"items": {"zones/a": {"instances": [{"resourcePolicies": ["regions/r/used"]}]}}}
        found = needless({"vms": [NODE], "policies": ["used", "empty"]}, listing)
        self.assertEqual(found, {NODE: "vms", "empty": "policies"})

    def test_a_purchase_needs_its_node_and_its_offer_in_the_policy(self) -> None:
        for wrong in (vm(300, 400, offer="large"), vm(300, 400, name=OTHER)):
            self.evidence.vms[1:] = [wrong]
            self.finds("bought outside the policy")

    def test_a_replaced_policy_lasts_only_until_the_service_can_act(self) -> None:
        self.evidence.policies[0].until = 90
        self.finds()
        self.evidence.policies[0].until = 70
        self.finds("bought outside the policy")
        self.evidence.outages = [Outage("api", 90, 99)]
        self.finds("bought outside the policy")
        self.evidence.outages = [Outage("api", 75, 99)]
        self.finds()

    def test_a_node_has_one_vm(self) -> None:
        self.evidence.vms.append(vm(150, 300))
        self.finds("two VMs for one node")

    def test_the_ledger_must_match(self) -> None:
        for seconds, usd, wrong in ((100, 1.0, 0), (100, 1.05, 1), (100, 0.97, 1), (120, 1.0, 1), (0, 0, 2)):
            parts = {"total": seconds, "minimum": 0, "unused_reservation": 0}
            cost = {
                "until": 300,
                "rows": [{"name": "on-demand", "node_s": parts, "cost_usd": {"total": usd}}],
            }
            self.assertEqual(len(list(ledger.violations(self.evidence, cost))), wrong, (seconds, usd))

    def test_only_a_vm_that_stopped_and_ran_again_has_two_minimums(self) -> None:
        parts = {"total": 120, "minimum": 21, "unused_reservation": 0}
        cost = {"until": 300, "rows": [{"name": "on-demand", "node_s": parts, "cost_usd": {"total": 1.2}}]}
        for billed_s, wrong in ((100, 1), (99, 0)):
            self.evidence.vms[0].billed_s = billed_s
            self.assertEqual(len(list(ledger.violations(self.evidence, cost))), wrong, billed_s)

    def test_a_vm_owes_its_minimum_only_once_it_has_ended(self) -> None:
        parts = {"total": 20, "minimum": 0, "unused_reservation": 0}
        cost = {"until": 121, "rows": [{"name": "on-demand", "node_s": parts, "cost_usd": {"total": 0.2}}]}
        for young, wrong in ((vm(100, 121), 1), (replace(vm(100, 101), ended=None, cause=None), 0)):
            self.evidence.vms = [young]
            self.assertEqual(len(list(ledger.violations(self.evidence, cost))), wrong, young)

    def test_a_lost_spot_vm_is_free_only_in_its_first_minute(self) -> None:
        parts = {"total": 0, "minimum": 0, "unused_reservation": 0}
        cost = {"until": 300, "rows": [{"name": "spot", "node_s": parts, "cost_usd": {"total": 0}}]}
        self.evidence.policies[0].prices[NODE]["spot"] = 36
        for cause, ended, wrong in (("died", 150, 0), ("preempted", 201, 2), ("deleted", 150, 2)):
            self.evidence.vms = [replace(vm(100, ended), capacity="spot", cause=cause)]
            self.assertEqual(len(list(ledger.violations(self.evidence, cost))), wrong, cause)


def leaves(schema: Any, path: str) -> Iterator[str]:
    """The keys of the policy's schema. A table of free-form keys counts as one."""
    inner = schema.get("additionalProperties")
    if "properties" in schema:
        for key, item in schema["properties"].items():
            # Of the kinds of provider, only `command` has its keys edited.
            if "command" in item.get("x-kinds", ["command"]):
                yield from leaves(item, f"{path}.{key}")
    elif isinstance(inner, dict) and "properties" in inner:
        yield from leaves(inner, f"{path}.*")
    elif "properties" in schema.get("items", {}):
        yield from leaves(schema["items"], f"{path}[]")
    else:
        yield path[1:]


class Driver(Case):
    def test_every_policy_key_has_an_edit(self) -> None:
        schema = json.loads((rig.ROOT / "packaging/policy.schema.json").read_text())
        missing = set(leaves(schema, "")) - set(keys.EDITS) - set(Ladder.edits)
        self.assertEqual(missing, set(), "give these keys valid values in scripts/chaoslib/keys.py")

    def test_every_edit_gives_toml_and_spares_the_first_policy(self) -> None:
        provider = Ladder()
        policy, first = provider.first_policy(), copy.deepcopy(provider.first_policy())
        for key, edit in (keys.EDITS | dict(provider.edits)).items():
            edit(policy, random.Random(key))
            self.assertEqual(tomllib.loads(editing.toml(policy)).keys(), policy.keys())
        self.assertEqual(provider.first_policy(), first)

    def test_the_seed_fixes_the_schedule(self) -> None:
        def draw(seed: int) -> list[object]:
            return [(at, act, rng.random()) for at, act, rng in driver.schedule(seed, 300, ComputeEngine())]

        self.assertEqual(draw(1), draw(1))
        self.assertNotEqual(draw(1), draw(2))

    def test_hostlists_are_expanded(self) -> None:
        self.assertEqual(slurm.names_in("c-a-[0-1,3],c-b-2"), ["c-a-0", "c-a-1", "c-a-3", "c-b-2"])
        self.assertEqual(slurm.names_in("(null)"), [])

    def test_evidence_survives_its_file(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            self.evidence.save(Path(directory, "evidence.json"))
            self.assertEqual(Evidence.load(Path(directory, "evidence.json")), self.evidence)
