"""What a bad upgrade might do, done on purpose while the service is down. Every check must then fail."""

import shutil
from pathlib import Path

from rig import output

from . import site
from .story import cloud


def do(installed: Path) -> None:
    # The hold, the pause, the window and the rollout; then the events and the cost.
    for file in [Path("state/memory.json"), *Path("state").glob("journal.db*")]:
        file.unlink()
    # These VMs lose their job and their data, and fetch the data again.
    for node in site.STAGED[:2]:
        shutil.rmtree(f"vms/{node}/ssd")
        cloud(f"instances/{node}/reset", "POST")
    output("scontrol", "update", f"nodename={site.DRAINED}", "state=resume")
    output("scontrol", "update", f"nodename={site.GPU[1]}", "state=drain", "reason=unfit")
    cloud(f"instances/{site.FLEX[2]}", "DELETE")
    # The cold node's agent cannot work, and neither can a documented step.
    program = installed / "ebbtide"
    first, rest = program.read_text().split("\n", 1)
    program.write_text(
        f'{first}\n[ "$(hostname)" != {site.STAGED[3]} ] && [ "$1" != doctor ] || exit 1\n{rest}'
    )
