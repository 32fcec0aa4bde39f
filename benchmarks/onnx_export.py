"""ONNX exports beside PEFT's merge and onnxruntime-genai's builder, and their graphs' speed."""

import os
import shutil
import statistics
import sys
import time

from benchmarks import inputs
from benchmarks.page import table
from benchmarks.timing import CLI, measure, side_by_side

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
PROMPT, TOKENS, TRIES = 32, 48, 9

# Importing PEFT would otherwise wait for the Hub. This process's own downloads are unaffected.
os.environ["HF_HUB_OFFLINE"] = "1"


def export(base, adapter, output, *options):
    return [CLI, "export", "onnx", adapter, "--base", base, "-o", output, "--no-verify", *options]


def peer(base, adapter, output):
    return [sys.executable, "-c", PEER_SCRIPT, adapter, base, output]


def exports(work, name, rounds):
    base, scratch = inputs.base(work, name), work / "scratch"
    first, second = (inputs.adapter(work, base, rank) for rank in (8, 16))

    def new_base():
        """A cache that has the merge's machine code, and has never seen this base."""
        shutil.copytree(work / "cache/kernels", scratch / "cache/kernels")

    side_by_side({"fill the cache": export(base, first, scratch / "out")}, scratch, [], 1)
    ours = export(base, second, scratch / "out")
    commands = {
        PEER: peer(base, second, scratch / "out"),
        "first export": ["env", f"ADAPTERCTL_CACHE={scratch / 'cache'}", *ours],
        "next adapter": ours,
    }
    timings = side_by_side(commands, scratch, [base, second], rounds, new_base)
    rows = [
        [label, found, "" if label == PEER else found.speed_up(timings[PEER]), found.peak]
        for label, found in timings.items()
    ]
    return table(["Run", "Seconds (range)", "Faster than the peer", "Peak MB"], rows)


def small(work):
    return exports(work, inputs.SMALL, rounds=3)


def large(work):
    return exports(work, inputs.LARGE, rounds=1)


def decoding(work):
    base = inputs.base(work, inputs.SMALL)
    adapter = inputs.adapter(work, base, 16)
    shutil.rmtree(kept := work / "scratch", ignore_errors=True)
    measure(export(base, adapter, kept / "merged"))
    measure(peer(base, adapter, kept / "builder"))
    measure(export(base, adapter, kept / "swappable", "--swappable"))
    for bits in ("int8", "int4"):
        measure(export(base, adapter, kept / bits, "--quantize", bits))
    return speeds(kept)


def rate(folder, with_adapter):
    """Greedy decoding on one thread, by processor time."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = genai.Model(config)
    settings, length = genai.GeneratorParams(model), PROMPT + TOKENS + 1
    settings.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = genai.Generator(model, settings)
    if with_adapter:
        adapters = genai.Adapters(model)
        adapters.load(str(next((folder / "adapters").iterdir())), "active")
        generator.set_active_adapter(adapters, "active")
    generator.append_tokens(list(range(1000, 1000 + PROMPT)))
    generator.generate_next_token()
    start = time.process_time()
    for _ in range(TOKENS):
        generator.generate_next_token()
    return TOKENS / (time.process_time() - start)


def speeds(kept):
    """The graphs take turns. Each is loaded anew, since its speed differs from load to load."""
    graphs = {name: (name, False) for name in ("builder", "merged", "swappable")}
    graphs["swappable, rank 16 active"] = "swappable", True
    graphs |= {name: (name, False) for name in ("int8", "int4")}
    rates = {label: [] for label in graphs}
    for _ in range(TRIES):
        for label, (name, with_adapter) in graphs.items():
            rates[label].append(rate(kept / name, with_adapter))
    rows = []
    for label, found in rates.items():
        share = statistics.median(a / b for a, b in zip(found, rates["builder"], strict=True))
        spread = f"{statistics.median(found):.1f} ({min(found):.1f}-{max(found):.1f})"
        rows.append([label, spread, f"{share:.1%}"])
    return table(["Graph", "Tokens a second (range)", "Of the builder's"], rows)
