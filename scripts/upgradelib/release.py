"""The release that sites upgrade from: its programs, and its tests of the library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from rig import ROOT

COMMIT = "b45e061"
PROGRAMS = ("ebbtide", "ebbtide-prolog", "ebbtide-resume", "ebbtide-resume-fail", "ebbtide-suspend")
LIBRARY_TESTS = ("gce/main.rs", "emulator/main.rs", "agent/main.rs", "simulate/main.rs", "traces.rs")
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
HOME = TARGET / "released" / COMMIT


def source() -> Path:
    if not (HOME / "source").exists():
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=False, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"this clone lacks the commit {COMMIT}; run `git fetch --unshallow`")
        partial = fresh(HOME / "partial")
        # With the commit's dates, cargo would take newer build products for this source's.
        subprocess.run(["tar", "-xm", "-C", partial], check=True, input=archive.stdout)
        partial.rename(HOME / "source")
    return HOME / "source"


def fresh(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def programs() -> Path:
    """Builds them the first time, and returns their directory."""
    if not (HOME / "bin").exists():
        tree, build = source(), fresh(HOME / "build")
        # Most dependencies are today's too, and copying them is quicker than compiling them.
        if (TARGET / "debug").exists():
            subprocess.run(["cp", "-a", TARGET / "debug", build], check=True)
            for file in tree.glob("src/**/*.rs"):
                file.touch()
        command = ["cargo", "build", "--locked", "--bins", f"--target-dir={build}"]
        subprocess.run(command, cwd=tree, check=True, env=os.environ | {"CARGO_INCREMENTAL": "0"})
        partial = fresh(HOME / "partial")
        for name in PROGRAMS:
            shutil.copy(build / "debug" / name, partial)
        partial.rename(HOME / "bin")
        shutil.rmtree(build)
    return HOME / "bin"


def library_tests_compile() -> bool:
    """Checks today's crate with the released tests added, under names that today's tests do not have."""
    tests, crate = source() / "tests", fresh(HOME / "crate")
    for entry in ROOT.iterdir():
        if entry.name not in ("Cargo.toml", "target", ".git"):
            (crate / entry.name).symlink_to(entry)
    manifest, command = (ROOT / "Cargo.toml").read_text(), ["cargo", "check", "--locked"]
    for path in LIBRARY_TESTS:
        name = "released_" + path.removesuffix(".rs").removesuffix("/main")
        manifest += f"\n[[test]]\nname = '{name}'\npath = '{tests / path}'\n"
        command.append(f"--test={name}")
    (crate / "Cargo.toml").write_text(manifest)
    command += ["--keep-going", f"--target-dir={TARGET}"]
    return subprocess.run(command, cwd=crate, check=False).returncode == 0
