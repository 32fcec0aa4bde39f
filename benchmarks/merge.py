"""Merges, beside a file copy and beside PEFT."""

import json
import shutil
import subprocess
import sys

from benchmarks import inputs
from benchmarks.inputs import LARGE, SMALL
from benchmarks.page import table
from benchmarks.timing import CLI, side_by_side

ROUNDS = 3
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
adapter, base, output, flag = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
model = PeftModel.from_pretrained(model.dequantize() if flag == "--dequantize" else model, adapter)
model.merge_and_unload().save_pretrained(output, save_original_format=False)
"""
PYTHON_CALL = "import sys, adapterctl; adapterctl.merge(sys.argv[1], sys.argv[3], base=sys.argv[2])"


class Bench:
    def __init__(self, work, name):
        self.work = work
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
        paths = self.adapter(), self.base, self.output
        self.commands[label] = [sys.executable, "-c", script, *paths, *more]

    def merge(self, label, *options, keep=False, **adapter):
        """Add a merge, and run it once, which warms adapterctl's own caches."""
        command = [CLI, "merge", self.adapter(**adapter), "--base", self.base, *options]
        self.commands[label] = [*command, "-o", self.output]
        shutil.rmtree(kept := self.work / "merged", ignore_errors=True)
        done = subprocess.run([*command, "-o", kept, "--json"], check=True, capture_output=True)
        result = json.loads(done.stdout)
        self.undo[label] = (result["corrections_bytes"] or 0) / self.size()
        return kept if keep else shutil.rmtree(kept)

    def first_ever(self, label):
        cold = ["env", f"ADAPTERCTL_CACHE={self.scratch / 'cache'}"]
        self.commands[f"{label}, first-ever run"] = [*cold, *self.commands[label]]

    def size(self):
        return sum(path.stat().st_size for path in self.base.glob("*.safetensors"))

    def report(self):
        timings = side_by_side(self.commands, self.scratch, self.warm, ROUNDS)
        shutil.rmtree(self.work / "merged", ignore_errors=True)
        peft = timings.get(PEFT)
        rows = [
            [
                *(label, found, found.share(timings[COPY])),
                found.speed_up(peft) if peft and label.startswith(("merge", "`adapterctl")) else "",
                found.peak,
                f"{self.undo[label]:.2%}" if self.undo.get(label) else "",
            ]
            for label, found in timings.items()
        ]
        titles = ["Seconds (range)", "Of a copy", "Faster than PEFT", "Peak MB", "Corrections"]
        return table([f"{self.size() / 1e9:.2f} GB", *titles], rows)


def against_peft(work, name, direct=False):
    bench = Bench(work, name)
    if direct:
        ends = f"if={bench.base / 'model.safetensors'}", f"of={bench.output}"
        bench.commands["`dd`, past the page cache"] = ["dd", *ends, "bs=16M", "oflag=direct"]
    bench.script(PEFT, PEFT_MERGE)
    merged = bench.merge("merge", keep=True)
    bench.script("`adapterctl.merge()`", PYTHON_CALL)
    bench.first_ever("merge")
    bench.warm.add(merged)
    bench.commands["unmerge"] = [CLI, "unmerge", merged, "-o", bench.output]
    bench.commands["verify --quick"] = [CLI, "verify", merged, "--quick"]
    return bench.report()


def from_nf4(work, flag):
    bench = Bench(work, f"{LARGE}:nf4")
    bench.script(PEFT, PEFT_QLORA, flag)
    bench.merge(f"merge {flag}", flag)
    bench.first_ever(f"merge {flag}")
    return bench.report()


def alone(work, name):
    bench = Bench(work, name)
    bench.merge("merge")
    try:
        return bench.report()
    finally:
        shutil.rmtree(bench.base)  # It is quick to make, and large.


def headline(work):
    return against_peft(work, LARGE, direct=True)


def small(work):
    return against_peft(work, SMALL)


def gpt2(work):
    return against_peft(work, "openai-community/gpt2")


def experts(work):
    return against_peft(work, "moe-1.4b-shape")


def dequantize(work):
    return from_nf4(work, "--dequantize")


def requantize(work):
    return from_nf4(work, "--requantize")


def float16(work):
    return alone(work, f"{LARGE}:float16")


def large(work):
    return alone(work, "llama-8b-shape")


def options(work):
    bench = Bench(work, LARGE)
    for rank in (8, 16, 64, 256):
        bench.merge(f"rank {rank}", rank=rank)
    bench.merge("rank 16, unbiased", "--rounding", "unbiased")
    bench.merge("rank 16, DoRA", dora=True)
    bench.merge("rank 16, --dequantize", "--dequantize")
    bench.merge("rank 16, --requantize", "--requantize")
    return bench.report()
