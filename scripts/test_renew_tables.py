"""Runs scripts/renew-tables on a copy of the tables."""

import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from rig import ROOT

PRICING = """---
about:
  timestamp: 1800000000
compute:
  instance:
    a3-highgpu-8g:
      cost:
        us-central1:
          hour: 90.0000004
          hour_spot: 45
          month: 65700
          month_1y: 43800
          month_3y: 65700
      cpu: 208
    custom-1-7680-ext:
      cost:
        us-central1:
          hour: 1
"""


class Renewal(unittest.TestCase):
    def setUp(self) -> None:
        self.data = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(ROOT / "src/machines/data", self.data, dirs_exist_ok=True)

    def renew(self, option: str, text: str) -> subprocess.CompletedProcess[str]:
        (self.data / "input").write_text(text)
        command = [str(ROOT / "scripts/renew-tables"), f"--data={self.data}", f"{option}={self.data}/input"]
        return subprocess.run(command, check=False, capture_output=True, text=True)

    def lines(self, name: str) -> list[str]:
        return (self.data / name).read_text().splitlines()

    def test_a_new_type_takes_after_its_series_and_old_ones_stay(self) -> None:
        gpus = [{"guestAcceleratorType": "nvidia-b300", "guestAcceleratorCount": 2}]
        listing = [
            {"name": "h4d-highcpu-192", "guestCpus": 192, "memoryMb": 393_216},
            {"name": "c2-standard-60", "guestCpus": 60, "memoryMb": 245_760, "architecture": "X86_64"},
            {
                "name": "a9-big-2g",
                "guestCpus": 72,
                "memoryMb": 1024,
                "architecture": "ARM64",
                "accelerators": gpus,
            },
        ]
        old = set(self.lines("types.csv")[1:])
        said = self.renew("--types", json.dumps(listing * 2)).stdout
        new = set(self.lines("types.csv")[1:])
        added = {
            "h4d-highcpu-192,x86_64,192,393216,1,2,0,,0,0,0,false",
            "a9-big-2g,arm64,72,1024,1,1,2,nvidia-b300,0,0,0,false",
        }
        self.assertEqual((new - old, old - new, said.count(" is new")), (added, set(), 2))

    def test_prices_are_hourly_and_dated_by_their_source(self) -> None:
        said = self.renew("--prices", PRICING).stdout
        first, _, *rows = self.lines("prices.csv")
        self.assertEqual((first[:12], rows), ("# 2027-01-15", ["a3-highgpu-8g,us-central1,90,45,60,"]))
        self.assertIn("hides a newer price of a3-highgpu-8g", said)

    def test_another_file_changes_nothing(self) -> None:
        before = [self.lines(name) for name in ("types.csv", "prices.csv")]
        for option in ("--types", "--prices"):
            self.assertIn("cannot use", self.renew(option, "<html>").stderr)
        self.assertEqual([self.lines(name) for name in ("types.csv", "prices.csv")], before)
