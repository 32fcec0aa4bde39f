"""Time ONNX exports beside PEFT's merge and onnxruntime-genai's builder, and their graphs' speed.

Linux only. The larger model needs 25 GB of disk and 12 GB of memory, for the peer.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.merge import ADAPTERCTL, LARGE, SMALL
from benchmarks.timing import measure, side_by_side

PEER = "PEFT merge + builder"
PEER_SCRIPT = """
import sys
from onnxruntime_genai.models import builder
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
adapter, base, output = sys.argv[1:]
merged = output + "-merged"
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(merged)
AutoTokenizer.from_pretrained(base).save_pretrained(merged)
del model
job = (None, merged, output, "fp32", "cpu", output + "-cache")
builder.create_model(*job, **builder.parse_extra_options(*job, ["hf_token=false"]))
"""
SUITES = {"small": (SMALL, 3), "large": (LARGE, 1)}  # With their rounds.
PROMPT, TOKENS, TRIES = 32, 48, 7


def exports(work, name, rounds):
    base, scratch, cache = inputs.base(work, name), work / "scratch", work / "onnx-cache"
    first, second = (inputs.adapter(work, base, rank) for rank in (8, 16))
    kept = work / "onnx-graphs"

    def export(adapter, output, *options, cache=cache):
        command = [*ADAPTERCTL, "export", "onnx", adapter, "--base", base, "-o", output]
        return ["env", f"ADAPTERCTL_CACHE={cache}", *command, "--no-verify", *options]

    def peer(output):
        return [sys.executable, "-c", PEER_SCRIPT, second, base, output]

    def new_base():
        """A cache that has the merge's machine code, and has never seen this base."""
        shutil.copytree(cache / "kernels", scratch / "cache/kernels")

    for folder in (kept, cache / "graphs"):
        shutil.rmtree(folder, ignore_errors=True)
    measure(export(first, kept / "merged"))
    if name == SMALL:
        measure(peer(kept / "builder"))
        measure(export(second, kept / "swappable", "--swappable"))
        for bits in ("int8", "int4"):
            measure(export(second, kept / bits, "--quantize", bits))
    commands = {
        PEER: peer(scratch / "out"),
        "first export": export(second, scratch / "out", cache=scratch / "cache"),
        "next adapter": export(second, scratch / "out"),
    }
    timings = side_by_side(commands, scratch, [base, second], rounds, new_base)
    print(f"\n### {name.rpartition('/')[2]}, float32\n")
    print("| Run | Seconds (range) | Faster than the peer | Peak MB |\n|---|---|---|---|")
    for label, found in timings.items():
        seconds = f"{found.seconds:.2f} ({found.fastest:.2f}-{found.slowest:.2f})"
        ratio = timings[PEER].seconds / found.seconds
        print(f"| {label} | {seconds} | {ratio:.1f}x | {found.megabytes:,.0f} |", flush=True)
    if name == SMALL:
        speeds(kept)
    shutil.rmtree(kept)


def speeds(kept):
    """Greedy decoding on one thread, by processor time, with the graphs taking turns."""
    import onnxruntime_genai as genai

    models = {}
    for label in ("builder", "merged", "swappable", "int8", "int4"):
        config = genai.Config(str(kept / label))
        config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
        models[label] = genai.Model(config), None
    adapters = genai.Adapters(swappable := models["swappable"][0])
    adapters.load(str(next((kept / "swappable/adapters").iterdir())), "active")
    models["swappable, rank 16 active"] = swappable, adapters
    rates = {label: [] for label in models}
    for _ in range(TRIES):
        for label, (model, active) in models.items():
            settings, length = genai.GeneratorParams(model), PROMPT + TOKENS + 1
            settings.set_search_options(min_length=length, max_length=length, do_sample=False)
            generator = genai.Generator(model, settings)
            if active:
                generator.set_active_adapter(active, "active")
            generator.append_tokens(list(range(1000, 1000 + PROMPT)))
            generator.generate_next_token()
            start = time.process_time()
            for _ in range(TOKENS):
                generator.generate_next_token()
            rates[label].append(TOKENS / (time.process_time() - start))
    print("\n| Graph | Tokens a second (range) | Of the builder's |\n|---|---|---|")
    for label, found in rates.items():
        share = statistics.median(a / b for a, b in zip(found, rates["builder"], strict=True))
        rate = f"{statistics.median(found):.1f} ({min(found):.1f}-{max(found):.1f})"
        print(f"| {label} | {rate} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"Any of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--rounds", type=int)
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-bench")
    )
    arguments = parser.parse_args()
    # Importing PEFT would otherwise wait for the Hub. This process's own downloads are unaffected.
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    for suite in arguments.suites or SUITES:
        name, rounds = SUITES[suite]
        exports(arguments.work, name, arguments.rounds or rounds)
