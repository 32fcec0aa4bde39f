"""Time `combine --rank` beside PEFT's add_weighted_adapter, and `extract` beside mergekit's.

mergekit is installed into an environment of its own in the work folder. Each error is worked out
here, in float64, from the files that the tool wrote.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks import inputs
from benchmarks.timing import side_by_side

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLI = Path(sys.executable).with_name("adapterctl")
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


def mergekit(work):
    script = work / "mergekit-environment" / "bin" / "mergekit-extract-lora"
    if not script.exists():
        venv.create(script.parents[1], with_pip=True)
        install = ["-m", "pip", "install", "-q", "torch==2.13.0", "mergekit==0.1.5"]
        subprocess.run([script.with_name("python"), *install], check=True)
    return script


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    peer, base = mergekit(work), inputs.base(work, BASE)
    pair = [inputs.adapter(work, base, rank) for rank in (16, 32)]
    tuned = inputs.once(work / f"{base.name}-tuned", lambda folder: fine_tune(base, folder))
    scratch, kept = work / "algebra-scratch", work / "algebra-outputs"
    before, after = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    first, second = map(updates, pair)

    def peft(options):
        script = PEFT.format(weights=list(WEIGHTS), rank=RANK, options=options)
        return [sys.executable, "-c", script, base, *pair]

    jobs = {
        f"Ranks 16 and 32, combined into {RANK}": (
            lambda module: WEIGHTS[0] * first(module) + WEIGHTS[1] * second(module),
            {
                "adapterctl": [CLI, "combine", *pair, "--weights=1,-0.5", f"--rank={RANK}", "-o"],
                "PEFT, svd": peft(""),
                "PEFT, svd_full_matrices=False": peft("svd_full_matrices=False"),
            },
        ),
        f"Rank {RANK} from a full fine-tune": (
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
    print("| Job | Tool | Seconds (range) | Peak MB | Error | adapterctl is faster by |")
    print("|---|---|---|---|---|---|")
    for job, (wanted, tools) in jobs.items():
        found = {}
        for tool, command in tools.items():
            timed = side_by_side(
                {tool: [*command, kept]},
                scratch,
                [base, tuned, *pair],
                arguments.rounds,
                lambda: shutil.rmtree(kept, ignore_errors=True),
            )
            own = found[tool] = timed[tool]
            print(
                f"| {job} | {tool} | {own.seconds:.2f} ({own.fastest:.2f}-{own.slowest:.2f}) | "
                f"{own.megabytes:.0f} | {error(kept, modules, wanted):.5f} | "
                f"{own.seconds / found['adapterctl'].seconds:.1f}x |",
                flush=True,
            )
    shutil.rmtree(kept)


if __name__ == "__main__":
    main()
