"""What the operations of one run share, and what a run needs from a cloud provider."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from . import slurm
from .evidence import Cause, Evidence, Operation, Outage, Policy, Vm

Document = dict[str, Any]
Act = Callable[["Session", random.Random], None]
# Makes a valid change to a policy, and returns the table and the name of the key that it set.
Edit = Callable[[Document, random.Random], tuple[Document, str]]


class Provider(Protocol):
    """Every provider has the pools `res`, `flex`, `spot` and `od`, which the users' jobs name."""

    faults: Sequence[Act]
    # The keys that only this provider has, or whose values depend on it.
    edits: Mapping[str, Edit]

    def first_policy(self) -> Document: ...

    def sandbox_options(self, directory: Path, seed: int) -> list[str]:
        """Writes the files that the sandbox needs into `directory`."""

    def allowed(self, policy: Document, since: float) -> Policy: ...

    def size(self, pool: Document) -> tuple[float, ...]:
        """What each of a pool's nodes offers to Slurm, such as its CPUs and memory."""

    def vms(self) -> list[Vm]: ...

    def resources(self) -> dict[str, str]:
        """The kind of everything that exists and was made by the service, by name, less what a VM needs."""

    def reboot(self, node: str) -> None: ...

    def causes(self, session: "Session") -> Iterator[Cause]:
        """Those that only the record of VMs shows. `session.evidence` is otherwise complete."""


def nodes_of(policy: Document, pool: str) -> list[str]:
    table = policy["pool"][pool]
    size = table.get("node_count_static", 0) + table.get("node_count_dynamic_max", 0)
    return [f"{policy['cluster']}-{pool}-{index}" for index in range(size)]


class Session:
    def __init__(self, provider: Provider, lasts_s: float) -> None:
        self.provider = provider
        self.evidence = Evidence()
        self.deadline = time.time() + lasts_s
        self.over = threading.Event()
        # Each valid policy, beside what the judge knows of it.
        self.policies: list[Document] = []
        self.put_in_force(provider.first_policy(), 0)
        self.locks: dict[str, threading.Lock] = {}

    @property
    def policy(self) -> Document:
        return self.policies[-1]

    def put_in_force(self, policy: Document, since: float) -> None:
        self.evidence.policies.append(self.provider.allowed(policy, since))
        self.policies.append(policy)

    def policies_between(self, since: float, until: float) -> list[Document]:
        pairs = zip(self.policies, self.evidence.policies, strict=False)
        return [policy for policy, known in pairs if known.since <= until and since <= known.until]

    def lock(self, name: str) -> threading.Lock:
        return self.locks.setdefault(name, threading.Lock())

    def note(self, name: str, detail: object = "", *subjects: str) -> None:
        self.evidence.operations.append(Operation(time.time(), name, str(detail), list(subjects)))

    def blame(self, cause: Cause) -> None:
        self.evidence.causes.append(cause)

    def wait(self, seconds: float) -> None:
        """The end of the run cuts a wait short, so that whatever is in effect is undone at once."""
        self.over.wait(seconds)

    def left_s(self) -> float:
        return self.deadline - time.time()

    @contextmanager
    def outage(self, part: str) -> Iterator[None]:
        since = time.time()
        try:
            yield
        finally:
            self.evidence.outages.append(Outage(part, since, time.time()))

    def pick(self, rng: random.Random, candidates: Callable[[], Sequence[Any]]) -> Any:
        """Waits a while for something to aim at. Without it, the operation is left out."""
        for _ in range(10):
            if self.over.is_set():
                break
            if found := candidates():
                return rng.choice(found)
            self.wait(3)
        raise NoTarget

    def node(self, rng: random.Random) -> str:
        """Any node, but more often one that has a job."""
        busy = [name for job in slurm.queue() for name in slurm.names_in(job.hostlist)]
        every = [name for pool in self.policy["pool"] for name in nodes_of(self.policy, pool)]
        return rng.choice(busy if busy and rng.random() < 0.7 else every)


class NoTarget(Exception):
    pass
