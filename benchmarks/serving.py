"""Time bundling many adapters for vLLM, beside copying their files.

Linux only. It needs 30 GB of disk, and nothing else running.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

import adapterctl
from benchmarks import inputs
from benchmarks.timing import side_by_side

BASE, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
EXPORT = [sys.executable, "-m", "adapterctl", "export", "vllm"]
COPY = "`cp -r` and `sync`"


def fleet(work, number):
    """Adapters from one training script: the same settings, and other values in every tensor."""
    model = inputs.adapter(work, inputs.base(work, BASE), RANK)

    def make(target):
        tensors = load_file(model / "adapter_model.safetensors")
        for n in range(number):
            (folder := target / f"tenant-{n:03}").mkdir()
            shutil.copy(model / "adapter_config.json", folder)
            varied = {key: tensor * (1 + n / number) for key, tensor in tensors.items()}
            save_file(varied, folder / "adapter_model.safetensors", {"format": "pt"})

    return inputs.once(work / f"fleet-{number}", make)


def registered(work, folders):
    def make(target):
        with adapterctl.Registry(target / "registry.db") as registry:
            for folder in folders:
                registry.add(folder, folder.name, base=BASE, tags={"fleet": "bench"})

    return inputs.once(work / f"fleet-{len(folders)}-registry", make)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    arguments = parser.parse_args()
    work, number = arguments.work, arguments.adapters
    folders = sorted((source := fleet(work, number)).iterdir())
    os.environ["ADAPTERCTL_HOME"] = str(home := registered(work, folders))
    os.environ.pop("ADAPTERCTL_DB", None)
    scratch = work / "scratch-serving"
    output = ["--base", inputs.base(work, BASE), "-o", scratch / "out"]

    def run(warm, commands):  # Apart, so that the page cache need hold only one set of inputs.
        return side_by_side(commands, scratch, [warm], arguments.rounds)

    timings = run(
        source,
        {
            COPY: ["cp", "-r", source, scratch / "out"],
            "`export vllm`, from folders": [*EXPORT, *folders, *output],
            f"`export vllm`, {number // 10} of them": [*EXPORT, *folders[: number // 10], *output],
        },
    )
    timings |= run(
        home, {"`export vllm`, from the registry": [*EXPORT, "--tag", "fleet=bench", *output]}
    )
    nbytes = sum(path.stat().st_size for path in source.rglob("*"))
    print(f"{number} adapters of rank {RANK} on {BASE}, {nbytes / 1e9:.1f} GB in all.\n")
    print("| | Seconds | Range | Times the copy | Peak MB |\n|---|---|---|---|---|")
    for name, found in timings.items():
        print(
            f"| {name} | {found.seconds:.1f} | {found.fastest:.1f}-{found.slowest:.1f} "
            f"| {found.seconds / timings[COPY].seconds:.2f} | {found.megabytes:.0f} |"
        )


if __name__ == "__main__":
    main()
