"""Keeps one guest for each of the emulator's VMs, and gives it the power that the emulator says it has."""

import codecs
import contextlib
import os
import shutil
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from .common import Failure, say
from .google import Google, emulator
from .guest import Guest

IMAGES = {"debian-12": "plain.raw", "debian-12-slurm": "slurm.raw"}
# Every node gets these, whatever its machine type bundles.
LOCAL_SSDS = 2
POLL_S = 0.2


class Vm:
    def __init__(self, record: dict[str, Any], image: Path, work: Path) -> None:
        self.id, name = record["id"], record["name"]
        instance = emulator(f"/compute/v1/projects/any/zones/{record['zone']}/instances/{name}")
        family = {item["key"]: item["value"] for item in instance["metadata"]["items"]}["test-vms-image"]
        console = work / f"logs/{name}.{self.id}.console"
        self.guest = Guest(
            name, record["address"], image / IMAGES[family], work / self.id, console, LOCAL_SSDS
        )
        # Scenarios see the VM while its disk is still being copied, and take "off" to mean that it has stopped.
        self.boots, self.power, self.relayed = 0, "starting", 0
        self.stopped_for_maintenance = False
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def follow(self, record: dict[str, Any]) -> None:
        guest, power = self.guest, record["power"]
        if record["boots"] > self.boots:
            say(f"  {guest.name} is powered on")
            guest.cut_power()
            guest.power_on(blank_ssds=self.stopped_for_maintenance)
        elif power == "shutting-down" != self.power:
            say(f"  {guest.name} has its power button pressed")
            guest.press_button()
        elif power == "off" != self.power:
            say(f"  {guest.name} loses its power" + ("" if guest.is_running() else ", having shut down"))
            guest.cut_power()
            if record["cause"] == "deleted":
                shutil.rmtree(guest.home)
        self.boots, self.power = record["boots"], power
        self.stopped_for_maintenance = record["cause"] == "maintenance"
        if power != "off":
            self.relay_console()

    def relay_console(self) -> None:
        with self.guest.console_file.open("rb") as file:
            file.seek(self.relayed)
            fresh = file.read()
        # The first write is made even if it is empty, as it replaces the emulator's imagined console.
        if fresh or not self.relayed:
            # The emulator refuses it if the power has gone since the poll.
            with contextlib.suppress(Failure):
                emulator(
                    "/emulator/events", {"kind": "console", "vm": self.id, "text": self.decoder.decode(fresh)}
                )
        self.relayed += len(fresh)


class Fleet:
    def __init__(self, google: Google, image: Path, work: Path) -> None:
        self.google, self.image, self.work = google, image, work
        self.vms: dict[str, Vm] = {}
        threading.Thread(target=self.keep_following, daemon=True).start()

    def newest(self, name: str) -> Vm:
        return [vm for vm in list(self.vms.values()) if vm.guest.name == name][-1]

    def keep_following(self) -> None:
        try:
            while True:
                for record in emulator("/emulator/vms"):
                    if record["id"] not in self.vms and record["power"] == "on":
                        self.vms[record["id"]] = Vm(record, self.image, self.work)
                        self.google.vm_ids[record["address"]] = record["id"]
                    if vm := self.vms.get(record["id"]):
                        vm.follow(record)
                time.sleep(POLL_S)
        except Exception:  # noqa: BLE001
            # Otherwise the scenario would wait for a guest that never comes.
            traceback.print_exc()
            os._exit(1)
