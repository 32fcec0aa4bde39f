"""Bundling many adapters for vLLM, beside copying their files."""

import os
import tempfile
from pathlib import Path

import adapterctl
from benchmarks import inputs
from benchmarks.page import table
from benchmarks.timing import CLI, side_by_side

ADAPTERS, RANK, ROUNDS = 500, 16, 2
EXPORT = [CLI, "export", "vllm"]
COPY = "`cp -r` + `sync`"


def bundle(work):
    base = inputs.base(work, inputs.SMALL)
    with tempfile.TemporaryDirectory(dir=work) as temporary:
        source, home, scratch = (Path(temporary, name) for name in ("fleet", "home", "scratch"))
        source.mkdir()
        folders = inputs.vary(inputs.adapter(work, base, RANK), source, ADAPTERS)
        gigabytes = sum(path.stat().st_size for path in source.rglob("*")) / 1e9
        output, few = ["--base", base, "-o", scratch / "out"], folders[: ADAPTERS // 10]
        commands = {
            COPY: ["cp", "-r", source, scratch / "out"],
            "`export vllm`, from folders": [*EXPORT, *folders, *output],
            f"`export vllm`, {len(few)} of them": [*EXPORT, *few, *output],
        }
        timings = side_by_side(commands, scratch, [source], ROUNDS)

        # Apart, so that the page cache need hold only one set of inputs.
        os.environ["ADAPTERCTL_HOME"] = str(home)
        with adapterctl.Registry() as registry:
            for folder in folders:
                registry.add(folder, folder.name, base=inputs.SMALL, tags={"fleet": "bench"})
        commands = {"`export vllm`, from the registry": [*EXPORT, "--tag", "fleet=bench", *output]}
        timings |= side_by_side(commands, scratch, [home], ROUNDS)
    return table(
        [f"{ADAPTERS} adapters, {gigabytes:.1f} GB", "Seconds (range)", "Of a copy", "Peak MB"],
        [[name, found, found.share(timings[COPY]), found.peak] for name, found in timings.items()],
    )
