"""Time whole processes side by side."""

import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CLI = Path(sys.executable).with_name("adapterctl")

# A child's peak memory starts at its parent's, so a small process does the starting.
LAUNCHER = """
import os, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
os.sync()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median.
    fastest: float
    slowest: float
    megabytes: float

    def __str__(self):
        median, low, high = (
            f"{value:.{2 if self.seconds < 10 else 1}f}"
            for value in (self.seconds, self.fastest, self.slowest)
        )
        return median if low == high else f"{median} ({low}-{high})"

    @property
    def peak(self):
        return f"{self.megabytes:,.0f}"

    def speed_up(self, peer):
        return f"{peer.seconds / self.seconds:.1f}x"

    def share(self, copy):
        return f"{self.seconds / copy.seconds:.2f}x"


def measure(command):
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *map(str, command)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    seconds, kilobytes = done.stdout.split()
    return float(seconds), int(kilobytes) * 1024 / 1e6


def side_by_side(commands, scratch, warm, rounds, prepare=lambda: None):
    """Run each command in turn, ``rounds`` times. ``scratch`` is cleared before ``prepare``."""
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            prepare()
            for path in (p for folder in warm for p in folder.rglob("*") if p.is_file()):
                with path.open("rb", buffering=0) as file:
                    while file.read(1 << 20):
                        pass
            os.sync()
            runs[name].append(measure(command))
    shutil.rmtree(scratch)
    timings = {}
    for name, found in runs.items():
        seconds, megabytes = zip(*found, strict=True)
        timings[name] = Timing(
            statistics.median(seconds), min(seconds), max(seconds), max(megabytes)
        )
    return timings
