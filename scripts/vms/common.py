"""Running programs, waiting and checking."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
# An emulated boot that installs Slurm takes minutes on an idle machine, and several times that on a busy one.
PATIENCE_S = 1800
BEGAN = time.monotonic()
T = TypeVar("T")


class Failure(Exception):
    """A check failed, or the rig could not do its part."""


def say(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - BEGAN), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", flush=True)


def run(*command: str | Path) -> str:
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    if done.returncode:
        words = " ".join(map(str, command))
        raise Failure(f"`{words}` ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def start(log: Path, *command: str | Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as file:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def until(what: str, condition: Callable[[], T | None], pause_s: float = 1) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Failure(f"gave up waiting until {what}")
        time.sleep(pause_s)
    say(f"  ok: {what}")
    return result


def check(what: str, holds: object, evidence: object = "") -> None:
    if not holds:
        raise Failure(f"it is not so that {what}\n{evidence}")
    say(f"  ok: {what}")
