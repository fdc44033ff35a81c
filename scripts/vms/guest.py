"""One QEMU guest: its disks, power, serial console and shell."""

import functools
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import network
from .common import PATIENCE_S, Failure, run, say, start

QEMU = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-m", "1024"]
KVM = ["-accel", "kvm", "-cpu", "host"]
# Every Compute Engine CPU has these. Without them, a debug agent takes minutes to decrypt the dataset.
EMULATION = ["-accel", "tcg", "-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+aes,+pclmulqdq"]
KVM_PROBE_S = 15
SSD_BYTES = 256 << 20
NEEDLESS_UNITS = [
    *(f"systemd-{name}.service" for name in ("hostnamed", "binfmt", "random-seed", "update-utmp")),
    *(
        f"sys-{name}.mount"
        for name in ("kernel-debug", "kernel-tracing", "kernel-config", "fs-fuse-connections")
    ),
    "modprobe@.service",
]
KERNEL_ARGUMENTS = [
    # The kernel has NVMe built in, so it needs no initrd.
    "root=/dev/nvme0n1 rw rootwait",
    # Google's images copy their logs to the console too.
    "console=ttyS0 loglevel=5 systemd.journald.forward_to_console=1 systemd.show_status=0",
    # Software emulation translates a program anew for each address at which it is loaded.
    "norandmaps",
    "no_timer_check mitigations=off init_on_alloc=0 cryptomgr.notests net.ifnames=0",
    "systemd.default_timeout_start_sec=600",
    *(f"systemd.mask={unit}" for unit in NEEDLESS_UNITS),
]


@functools.cache
def accelerator(kernel: Path) -> list[str]:
    """Some hosts accept KVM and then run nothing with it, so a kernel must get as far as looking for its disk."""
    if os.access("/dev/kvm", os.R_OK | os.W_OK):
        boot = [*QEMU, *KVM, "-serial", "stdio", "-kernel", str(kernel), "-append", "console=ttyS0 panic=-1"]
        limited = ["timeout", "--signal=KILL", str(KVM_PROBE_S), *boot]
        said = subprocess.run(limited, check=False, stdin=subprocess.DEVNULL, capture_output=True).stdout
        if b"Unable to mount root fs" in said:
            say("Using KVM")
            return KVM
    say("Using software emulation, as KVM booted no kernel")
    return EMULATION


@dataclass
class Guest:
    name: str
    address: str
    image: Path
    """The boot disk's origin. The kernel and the key for logging in lie beside it."""
    home: Path
    console_file: Path
    ssds: int = 0
    process: subprocess.Popen[bytes] | None = None

    def __post_init__(self) -> None:
        self.console_file.touch()

    def power_on(self, *, blank_ssds: bool) -> None:
        disks = {"boot": self.home / "boot.raw"}
        if not self.home.exists():
            self.home.mkdir()
            run("cp", "--sparse=always", self.image, disks["boot"])
        for number in range(self.ssds):
            disk = disks[f"ssd-{number}"] = self.home / f"ssd-{number}.raw"
            with disk.open("wb" if blank_ssds else "ab") as file:
                file.truncate(SSD_BYTES)
        kernel = self.image.with_name("vmlinuz")
        arguments = " ".join([*KERNEL_ARGUMENTS, f"systemd.hostname={self.name}"])
        command = [*QEMU, *accelerator(kernel), "-kernel", str(kernel), "-append", arguments]
        for serial, disk in disks.items():
            command += ["-drive", f"file={disk},if=none,format=raw,cache=unsafe,id={serial}"]
            command += ["-device", f"nvme,drive={serial},serial={serial}"]
        command += ["-netdev", f"tap,id=net,ifname={network.tap(self.address)},script=no,downscript=no"]
        command += ["-device", f"virtio-net,netdev=net,romfile=,mac={network.mac(self.address)}"]
        command += ["-device", "virtio-rng", "-monitor", f"unix:{self.home}/monitor,server=on,wait=off"]
        command += ["-chardev", f"file,id=console,append=on,path={self.console_file}"]
        self.process = start(self.console_file.with_name("qemu.log"), *command, "-serial", "chardev:console")

    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def press_button(self) -> None:
        if self.is_running():
            with socket.socket(socket.AF_UNIX) as monitor:
                monitor.connect(str(self.home / "monitor"))
                monitor.sendall(b"system_powerdown\n")
                # Its prompt comes once as a greeting, and again when the command has run.
                replies = b""
                while replies.count(b"(qemu)") < 2 and (reply := monitor.recv(4096)):
                    replies += reply

    def cut_power(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def console(self) -> str:
        return self.console_file.read_text(errors="replace")

    def attempt(self, script: str, stdin: bytes = b"") -> tuple[int, str]:
        """Runs shell commands as the user `admin`, and returns their status and all their output."""
        options = {
            "IdentityFile": self.image.with_name("key"),
            "BatchMode": "yes",
            "LogLevel": "error",
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "KexAlgorithms": "curve25519-sha256",
            "ServerAliveInterval": 30,
            "ControlMaster": "auto",
            "ControlPath": self.home / "ssh",
            "ControlPersist": 300,
        }
        ssh = ["ssh", "-F", "none", *(f"-o{key}={value}" for key, value in options.items())]
        done = subprocess.run(
            [*ssh, f"admin@{self.address}", f"set -eo pipefail\n{script}"],
            check=False,
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=2 * PATIENCE_S,
        )
        return done.returncode, done.stdout.decode(errors="replace").strip()

    def run(self, script: str, stdin: bytes = b"") -> str:
        status, output = self.attempt(script, stdin)
        if status:
            raise Failure(f"on {self.name}, this ended with status {status}:\n{script}\n{output}")
        return output
