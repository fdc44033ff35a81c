"""What the scripts that drive a sandbox share. Such a script starts one, and runs itself again inside."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
T = TypeVar("T")


def program(directory: Path | None) -> Path:
    """`ebbtide` in a directory of ready-made programs, or in a release build that is made now."""
    if directory is None:
        subprocess.run(["cargo", "build", "--quiet", "--release", "--locked"], cwd=ROOT, check=True)
        directory = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
    if not (directory / "ebbtide").is_file():
        print(f"{directory} has no `ebbtide`; name the directory with all five programs", file=sys.stderr)
        sys.exit(2)
    return directory.resolve() / "ebbtide"


def in_sandbox(ebbtide: Path, policy: str, cloud: str, options: Sequence[str], args: Sequence[str]) -> Any:
    """Runs the calling script with `args` in a new sandbox, and returns the JSON that it prints."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "policy.toml").write_text(policy)
        Path(directory, "cloud.toml").write_text(cloud)
        files = ["--policy", f"{directory}/policy.toml", "--cloud", f"{directory}/cloud.toml"]
        inside = [sys.executable, str(Path(sys.argv[0]).resolve()), *args]
        command = [str(ebbtide), "sandbox", *files, *options, "--", *inside]
        # Whatever the script puts in $STAND_INS is found before the real program of that name.
        environment = os.environ | {"STAND_INS": directory, "PATH": f"{directory}:{os.environ['PATH']}"}
        done = subprocess.run(command, check=False, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"the sandbox ended with status {done.returncode}")
    return json.loads(done.stdout)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def emulator(route: str, event: dict[str, Any] | None = None) -> Any:
    body = None if event is None else json.dumps(event).encode()
    with urllib.request.urlopen(f"{os.environ['EBBTIDE_EMULATOR']}/emulator/{route}", body) as reply:
        return json.load(reply)


def seconds(moment: str | float) -> float:
    if isinstance(moment, str):
        return datetime.fromisoformat(moment).timestamp()
    return moment


def wait_for(
    what: str, condition: Callable[[], T | None], patience_s: float = 300, pause_s: float = 0.1
) -> T:
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(pause_s)
    return result


def pid_of(daemon: str) -> int:
    return int(Path(os.environ["EBBTIDE_SANDBOX"], f"{daemon}.pid").read_text())


def restart_service(signal: int, meanwhile: Callable[[], object]) -> None:
    hold, old = Path(os.environ["EBBTIDE_SANDBOX"], "service.hold"), pid_of("service")
    hold.touch()
    os.kill(old, signal)
    wait_for("the service to stop", lambda: not Path(f"/proc/{old}").exists())
    meanwhile()
    hold.unlink()
    wait_for("the service to start", lambda: pid_of("service") != old)


class Log:
    """Counts the nodes in the service's events, by kind. Unlike asking it, this costs the service nothing."""

    def __init__(self) -> None:
        self.file = Path(os.environ["EBBTIDE_SANDBOX"], "service.log").open()  # noqa: SIM115
        self.rest = ""
        self.counts: Counter[str] = Counter()

    def count(self, kind: str) -> int:
        *lines, self.rest = (self.rest + self.file.read()).split("\n")
        for event in (json.loads(line) for line in lines if line.startswith("{")):
            name = "created" if event["message"].endswith(": created") else event.get("kind", "")
            nodes = event.get("nodes", "")
            ranges = re.findall(r"[\[,](\d+)-(\d+)", nodes)
            self.counts[name] += 1 + nodes.count(",") + sum(int(last) - int(first) for first, last in ranges)
        return self.counts[kind]
