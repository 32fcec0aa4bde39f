"""Time merges beside a file copy and beside PEFT, and print the tables of docs/performance.md.

Linux only. It needs about 60 GB of disk, and nothing else running.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.timing import side_by_side

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERCTL = [sys.executable, "-m", "adapterctl"]
COPY, PEFT = "`cp` + `sync`", "PEFT"

PEFT_MERGE = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
adapter, base, output = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(output)
"""
PEFT_QLORA = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
adapter, base, output, dequantize = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
model = PeftModel.from_pretrained(model.dequantize() if dequantize else model, adapter)
model.merge_and_unload().save_pretrained(output, save_original_format=False)
"""
PYTHON_CALL = "import sys, adapterctl; adapterctl.merge(sys.argv[1], sys.argv[3], base=sys.argv[2])"


class Bench:
    def __init__(self, work, name, rounds):
        self.work, self.name, self.rounds = work, name, rounds
        self.base = inputs.base(work, name)
        self.floats = inputs.base(work, name.removesuffix(":nf4"))
        self.scratch = work / "scratch"
        self.output = self.scratch / "output"
        self.commands = {COPY: ["cp", "-rL", "--reflink=never", self.base, self.output]}
        self.warm = {self.base}
        self.undo = {}

    def adapter(self, rank=16, dora=False):
        self.warm.add(folder := inputs.adapter(self.work, self.floats, rank, dora))
        return folder

    def script(self, label, script, *more):
        self.commands[label] = [
            sys.executable,
            "-c",
            script,
            self.adapter(),
            self.base,
            self.output,
            *more,
        ]

    def merge(self, label, *options, **adapter):
        """Add a merge, and run it once, which warms adapterctl's own caches."""
        command = [*ADAPTERCTL, "merge", self.adapter(**adapter), "--base", self.base, *options]
        self.commands[label] = [*command, "-o", self.output]
        shutil.rmtree(kept := self.work / "merged", ignore_errors=True)
        done = subprocess.run([*command, "-o", kept, "--json"], check=True, capture_output=True)
        result = json.loads(done.stdout)
        self.undo[label] = (result["corrections_bytes"] or 0) / self.size()
        return kept

    def first_ever(self, label):
        cold = ["env", f"ADAPTERCTL_CACHE={self.scratch / 'cache'}"]
        self.commands[f"{label}, first-ever run"] = [*cold, *self.commands[label]]

    def size(self):
        return sum(path.stat().st_size for path in self.base.glob("*.safetensors"))

    def report(self):
        timings = side_by_side(self.commands, self.scratch, self.warm, self.rounds)
        shutil.rmtree(self.work / "merged")
        print(f"\n### {self.name.rpartition('/')[2]}, {self.size() / 1e9:.2f} GB\n")
        print("| Run | Seconds (range) | Of a copy | Faster than PEFT | Peak MB | Corrections |")
        print("|---|---|---|---|---|---|")
        for label, found in timings.items():
            beside_peft = PEFT in timings and label.startswith(("merge", "`adapterctl"))
            cells = [
                label,
                f"{found.seconds:.2f} ({found.fastest:.2f}-{found.slowest:.2f})",
                f"{found.seconds / timings[COPY].seconds:.2f}x",
                f"{timings[PEFT].seconds / found.seconds:.1f}x" if beside_peft else "",
                f"{found.megabytes:,.0f}",
                f"{self.undo[label]:.2%}" if self.undo.get(label) else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def against_peft(bench):
    bench.script(PEFT, PEFT_MERGE)
    merged = bench.merge("merge")
    bench.script("`adapterctl.merge()`", PYTHON_CALL)
    bench.first_ever("merge")
    bench.warm.add(merged)
    bench.commands["unmerge"] = [*ADAPTERCTL, "unmerge", merged, "-o", bench.output]
    bench.commands["verify --quick"] = [*ADAPTERCTL, "verify", merged, "--quick"]


def variants(bench):
    for rank in (8, 16, 64, 256):
        bench.merge(f"rank {rank}", rank=rank)
    bench.merge("rank 16, unbiased", "--rounding", "unbiased")
    bench.merge("rank 16, DoRA", dora=True)
    bench.merge("rank 16, --dequantize", "--dequantize")
    bench.merge("rank 16, --requantize", "--requantize")


def dequantised(bench):
    bench.script(PEFT, PEFT_QLORA, "dequantize")
    bench.merge("merge --dequantize", "--dequantize")
    bench.first_ever("merge --dequantize")


def requantised(bench):
    bench.script(PEFT, PEFT_QLORA, "")
    bench.merge("merge --requantize", "--requantize")
    bench.first_ever("merge --requantize")


def alone(bench):
    bench.merge("merge")


SUITES = {
    "headline": (LARGE, against_peft),
    "variants": (LARGE, variants),
    "dequantize": (f"{LARGE}:nf4", dequantised),
    "requantize": (f"{LARGE}:nf4", requantised),
    "float16": (f"{LARGE}:float16", alone),
    "8b": ("llama-8b-shape", alone),
    "moe": ("moe-1.4b-shape", against_peft),
    "small": (SMALL, against_peft),
    "gpt2": ("openai-community/gpt2", against_peft),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"Any of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    arguments = parser.parse_args()
    for suite in arguments.suites or SUITES:
        name, fill = SUITES[suite]
        fill(bench := Bench(arguments.work, name, arguments.rounds))
        bench.report()
