"""Run every benchmark in turn, or the one that is named, with its own arguments."""

import subprocess
import sys

BENCHMARKS = (
    "merge",
    "registry",
    "gate",
    "serving",
    "onnx_export",
    "training",
    "algebra",
    "report",
)

if __name__ == "__main__":
    chosen, arguments = sys.argv[1:2] or BENCHMARKS, sys.argv[2:]
    if not set(chosen) <= set(BENCHMARKS):
        sys.exit(f"{__doc__} They are: {', '.join(BENCHMARKS)}.")
    for name in chosen:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
