"""`combine --rank` beside PEFT's add_weighted_adapter, and `extract` beside mergekit's.

Each error is worked out here, in float64, from the files that the tool wrote.
"""

import json
import math
import shutil
import sys

import torch
from safetensors.torch import load_file, save_file

from benchmarks import inputs
from benchmarks.page import table
from benchmarks.timing import CLI, side_by_side

ROUNDS = 2
RANK, WEIGHTS = 16, (1, -0.5)
TUNING_SIZE = 0.05  # Of the weights' size.
PEFT = """
import sys, peft, torch, transformers
base, first, second, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
model = peft.PeftModel.from_pretrained(model, first, "first")
model.load_adapter(second, "second")
model.add_weighted_adapter(["first", "second"], {weights}, "default", "svd", {rank}, {options})
model.save_pretrained(output, selected_adapters=["default"])
"""


def fine_tune(base, folder):
    """Move every tensor. A matrix's update has full rank, with singular values of 1 / √n."""
    torch.manual_seed(0)
    tensors = load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        update = torch.randn(tensor.shape)
        if tensor.ndim == 2:
            directions = torch.linalg.qr(torch.randn(tensor.shape[1], tensor.shape[1])).Q
            update = update / torch.arange(1, tensor.shape[1] + 1).sqrt() @ directions
        update *= TUNING_SIZE * tensor.float().norm() / update.norm()
        tensors[name] = (tensor + update).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for path in base.glob("*.json"):
        shutil.copyfile(path, folder / path.name)


def updates(folder):
    """A function that gives a layer's update. Every adapter here has one scale."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")

    def update(module):
        down, up = (tensors[f"base_model.model.{module}.lora_{s}.weight"].double() for s in "AB")
        return config["lora_alpha"] / config["r"] * up @ down

    return update


def error(folder, modules, wanted):
    """Over the blocks' linear layers, relative to their updates."""
    found, missed, total = updates(folder), 0.0, 0.0
    for module in modules:
        update = wanted(module)
        missed, total = missed + (found(module) - update).norm() ** 2, total + update.norm() ** 2
    return math.sqrt(missed / total)


def jobs(work):
    peer = inputs.peer(work, "mergekit-extract-lora", "torch==2.13.0", "mergekit==0.1.5")
    base = inputs.base(work, inputs.SMALL)
    pair = [inputs.adapter(work, base, rank) for rank in (16, 32)]
    tuned = inputs.once(work / f"{base.name}-tuned", lambda folder: fine_tune(base, folder))
    scratch, kept = work / "algebra-scratch", work / "algebra-outputs"
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    first, second = map(updates, pair)

    def peft(options):
        script = PEFT.format(weights=list(WEIGHTS), rank=RANK, options=options)
        return [sys.executable, "-c", script, base, *pair]

    contests = {
        "`combine`": (
            lambda module: WEIGHTS[0] * first(module) + WEIGHTS[1] * second(module),
            {
                "adapterctl": [CLI, "combine", *pair, "--weights=1,-0.5", f"--rank={RANK}", "-o"],
                "PEFT's `svd`": peft(""),
                "PEFT's `svd_full_matrices=False`": peft("svd_full_matrices=False"),
            },
        ),
        "`extract`": (
            lambda module: after[f"{module}.weight"].double() - before[f"{module}.weight"],
            {
                "adapterctl": [CLI, "extract", tuned, "--base", base, f"--rank={RANK}", "-o"],
                # By default it copies the embedding, where adapterctl also factors that.
                "mergekit": [
                    *(peer, "--model", tuned, "--base-model", base),
                    *(f"--max-rank={RANK}", "--out-path"),
                ],
            },
        ),
    }
    modules = [module for module, _ in inputs.linear_layers(base)]

    def run(command, wanted):
        def clear():
            shutil.rmtree(kept, ignore_errors=True)

        warm = [base, tuned, *pair]
        [found] = side_by_side({"": [*command, kept]}, scratch, warm, ROUNDS, clear).values()
        return found, [found, found.peak, f"{error(kept, modules, wanted):.5f}"]

    rows = []
    for job, (wanted, tools) in contests.items():
        ours, cells = run(tools.pop("adapterctl"), wanted)
        rows.append([job, *cells, ""])
        for tool, command in tools.items():
            theirs, cells = run(command, wanted)
            rows.append([f"{job}'s peer: {tool}", *cells, ours.speed_up(theirs)])
    shutil.rmtree(kept)
    return table(["Run", "Seconds (range)", "Peak MB", "Error", "Faster than it by"], rows)
