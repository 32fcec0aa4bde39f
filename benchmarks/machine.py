"""Say what the figures were measured on."""

import os
import platform
from importlib.metadata import version

import llvmlite.binding
import psutil

LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "onnxruntime-genai", "lm-eval")


def description(work):
    disks = [disk for disk in psutil.disk_partitions(True) if work.is_relative_to(disk.mountpoint)]
    disk = max(disks, key=lambda disk: len(disk.mountpoint))
    processor = f"{platform.machine()}, `{llvmlite.binding.get_host_cpu_name()}`"
    return (
        f"- {len(os.sched_getaffinity(0))} cores ({processor}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, {disk.fstype}, "
        f"{platform.system()}, Python {platform.python_version()}\n"
        f"- {', '.join(f'{name} {version(name)}' for name in LIBRARIES)}"
    )
