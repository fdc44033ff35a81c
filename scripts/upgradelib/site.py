"""The cluster that is upgraded: its policy, its cloud, and the part that each node and job plays."""

from typing import NamedTuple


def pool(name: str, keys: str, machine_type: str = "n2-standard-2", template: str = "old") -> str:
    return (
        f'[pool.{name}]\nmachine_type = "{machine_type}"\ninstance_template = "{template}"\n'
        f'zones = ["us-central1-a"]\nprice = {{ on_demand = 36, flex_start = 36 }}\n{keys}\n'
    )


def policy(rolled_template: str) -> str:
    stage = 'stage = [{ name = "meshes", source = "gs://lab/meshes/" }]'
    flex_start = 'capacity = [{ kind = "flex-start" }]'
    return "".join(
        [
            'version = 1\ncluster = "u"\ncloud.project = "lab"\ncloud.orphan_grace = "5s"\n',
            pool("data", f'node_count_dynamic_max = 4\nidle_timeout = "1h"\n{stage}'),
            pool("brief", 'node_count_dynamic_max = 2\nidle_timeout = "1s"'),
            pool("roll", "node_count_static = 3\nmax_unavailable = 1", template=rolled_template),
            pool("flex", f'node_count_dynamic_max = 3\nidle_timeout = "1s"\n{flex_start}', "g2-standard-4"),
            pool("gpu", 'node_count_dynamic_max = 3\nidle_timeout = "1h"', "a3-highgpu-8g", "gpu"),
            # The sandbox's cloud has only the templates that its first policy names.
            pool("none", "", template="new"),
        ]
    )


CLOUD = '[timing]\nflex_wait = "1h"\n'
# Slurm must remember every job to the end, and not give up on a node while the machine is loaded.
SLURM_CONF = ("MinJobAge=3600", "SlurmdTimeout=120")
DATASET = bytes(range(256)) * 16_384
STAGED = ("u-data-0", "u-data-1", "u-data-2", "u-data-3")
ROLLED = ("u-roll-0", "u-roll-1", "u-roll-2")
FLEX = ("u-flex-0", "u-flex-1", "u-flex-2")
# The release gave these one socket and GPUs of no type. At the upgrade they are busy, idle and off.
GPU = ("u-gpu-0", "u-gpu-1", "u-gpu-2")
LAST_VMS = STAGED + ROLLED + GPU
HELD, DRAINED = "u-brief-0", "u-brief-1"
DRAIN_REASON = "a fan rattles"


class Job(NamedTuple):
    options: str
    # It runs until the file of this name exists.
    until: str = "/"
    reads_data: bool = False


JOBS = {
    # These four run through the upgrade.
    "long": Job("-p data -w u-data-[0-1]", "finish", reads_data=True),
    "drained": Job(f"-p brief -w {DRAINED} --no-requeue", "finish"),
    "rolled": Job("-p roll -w u-roll-[1-2]", "finish"),
    "gpus": Job(f"-p gpu -w {GPU[0]} --gres=gpu:8 --no-requeue", "finish"),
    # It leaves an idle VM.
    "gpus-before": Job(f"-p gpu -w {GPU[1]} --gres=gpu:2"),
    # These come after the upgrade: to that VM on its old line, and to a new VM on a new line.
    "gpus-after": Job(f"-p gpu -w {GPU[1]} --gres=gpu:2"),
    "gpus-by-model": Job(f"-p gpu -w {GPU[2]} --gres=gpu:h100:2"),
    # It ends once its node is held, so only the hold keeps that VM.
    "held": Job(f"-p brief -w {HELD}", "held"),
    # Its node is halfway through a download.
    "staging": Job("-p data -w u-data-2", reads_data=True),
    # Flex-start has one kind of request for several VMs, and another for one.
    "flex-pair": Job("-p flex -w u-flex-[0-1]"),
    "flex-single": Job("-p flex -w u-flex-2"),
    # It comes while the service is down, so the old hook's call is the new service's to read.
    "cold": Job("-p data -w u-data-3", reads_data=True),
}
