"""Measure the tables of docs/performance.md again, and write them and the chart into it.

Linux only. It takes most of an hour, 40 GB of disk and 16 GB of memory, with nothing else running.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import chart, page

QUIET = ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables",
        nargs="*",
        help=f"Only print these, or those of a module: {' '.join(page.names())}",
    )
    parser.add_argument("--write", action="store_true", help="Write the named tables too.")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir(), "adapterctl-bench"),
        help="Where inputs and the peers' environments are kept between runs.",
    )
    arguments = parser.parse_args()
    chosen = [] if arguments.tables else page.names()
    for asked in arguments.tables:
        found = [name for name in page.names() if asked in (name, name.partition(".")[0])]
        chosen += found or parser.error(f"There is no table called {asked}.")
    (work := arguments.work.absolute()).mkdir(parents=True, exist_ok=True)
    os.environ |= dict.fromkeys(QUIET, "1") | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ |= dict.fromkeys(("HF_HUB_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"), "1")
    os.environ |= {"ADAPTERCTL_HOME": str(work / "home"), "ADAPTERCTL_CACHE": str(work / "cache")}
    os.environ.pop("ADAPTERCTL_DB", None)
    for name in chosen:
        # A process each, so that none inherits another's memory or environment.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            text = process.submit(page.measure, name, work).result()
        print(f"{name}\n\n{text}\n", flush=True)
        if arguments.write or not arguments.tables:
            page.put(name, text)
            chart.draw(page.speed_ups(), page.CHART)


if __name__ == "__main__":
    main()
