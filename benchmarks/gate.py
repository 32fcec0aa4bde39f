"""Time the gate beside lm-eval, each scoring a base and an adapter on the same questions.

Linux only. It needs the lm-eval extra, and nothing else running.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

import adapterctl
from benchmarks.timing import side_by_side

ROOT = Path(__file__).parents[1]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERCTL = [sys.executable, "-m", "adapterctl"]
PEER = "lm-eval, base and adapter"
GENERAL = "the general suite instead, the base's scores stored"


def write_tasks(work, data, rows, prompt):
    lines = data.read_text(encoding="utf-8").splitlines(keepends=True)[:rows]
    (work / "rows.jsonl").write_text("".join(lines), encoding="utf-8")
    ours = {"name": "questions", "kind": "choice", "data": "rows.jsonl", "prompt": prompt}
    ours |= {"answer": "gold", "metric": "acc", "max_drop": 0.99}  # Any adapter passes.
    (work / "suite.yaml").write_text(yaml.safe_dump({"tasks": [ours]}))
    theirs = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(work / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": prompt.replace("{", "{{").replace("}", "}}"),
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (work / "tasks").mkdir()
    (work / "tasks" / "questions.yaml").write_text(yaml.safe_dump(theirs))


def in_turn(*commands):
    return ["sh", "-c", " && ".join(shlex.join(map(str, command)) for command in commands)]


def lm_eval(work, name, model):
    return [
        *(sys.executable, "-m", "lm_eval", "--model", "hf", "--device", "cpu"),
        *("--model_args", f"{model},dtype=float32", "--batch_size", "16"),
        *("--include_path", work / "tasks", "--tasks", "questions"),
        *("--log_samples", "--output_path", work / name),
    ]


def agreement(samples, ours):
    rows = [json.loads(line) for line in samples.read_text(encoding="utf-8").splitlines()]
    gap = max(
        abs(float(row["filtered_resps"][int(row["target"])][0]) - mine["loglikelihood"])
        for row, mine in zip(rows, ours.per_item, strict=True)
    )
    figures = [
        f"{name} {ours.metrics[name]:.4f} (lm-eval {sum(r[name] for r in rows) / len(rows):.4f})"
        for name in ("acc", "acc_norm")
    ]
    return f"{', '.join(figures)}; no item's log-likelihood differs by more than {gap:.1e}"


def main(arguments, work):
    base = Path(snapshot_download(BASE, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(work / "datasets")}
    write_tasks(work, arguments.data, arguments.rows, arguments.prompt.replace("\\n", "\n"))
    adapter, suite, scratch = arguments.adapter, work / "suite.yaml", work / "scratch"
    options = ["--base", base, "--trained-on", "none", "--device", "cpu"]

    def ours(home, *words):
        places = [f"ADAPTERCTL_HOME={home}", f"ADAPTERCTL_CACHE={home / 'cache'}"]
        return ["env", *places, *ADAPTERCTL, *words, *options]

    def from_stored(*words):
        return ["cp", "-r", work / "stored", scratch / "home"], ours(scratch / "home", *words)

    for name in (suite, "general"):
        storing = ours(work / "stored", "eval", "run", "--suite", name)
        subprocess.run(storing, check=True, stdout=subprocess.DEVNULL)
    gate = ["gate", adapter, "--suite", suite]
    commands = {
        PEER: in_turn(
            lm_eval(work, "base", f"pretrained={base}"),
            lm_eval(work, "adapter", f"pretrained={base},peft={adapter}"),
        ),
        "gate, nothing stored": ours(scratch, *gate),
        "gate, the base's scores stored": in_turn(
            *from_stored(*gate), ["cp", "-rT", scratch / "home", work / "both"]
        ),
        "gate, all stored": ours(work / "both", *gate),
        # `eval run` does all of the gate's work, and exits with 0 whatever the adapter is like.
        GENERAL: in_turn(*from_stored("eval", "run", adapter)),
    }
    timings = side_by_side(commands, scratch, [base], arguments.rounds)
    print(f"| {arguments.rows} questions | Median | Range | Peak memory | Speed-up |")
    print("|---|---|---|---|---|")
    for name, found in timings.items():
        ratio = "" if name == GENERAL else f"{timings[PEER].seconds / found.seconds:.1f}x"
        print(
            f"| {name} | {found.seconds:.1f} s | {found.fastest:.1f}-{found.slowest:.1f} s "
            f"| {found.megabytes / 1000:.2f} GB | {ratio} |"
        )
    os.environ["ADAPTERCTL_HOME"] = str(work / "both")
    for name, reference in (("base", None), ("adapter", adapter)):
        found = adapterctl.eval_run(
            reference, suite=suite, base=base, trained_on="none", per_item=True
        )
        print(f"\n{name}: {agreement(max((work / name).rglob('samples_*')), found.tasks[0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        default=ROOT.parent / "shared/data/eval/arc_easy_test.jsonl",
        help="JSON Lines, with choices and gold in each row.",
    )
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--prompt", default="{query}\\nAnswer:")
    parser.add_argument("--adapter", type=Path, default=ROOT / "examples" / "alert-parser")
    parser.add_argument("--rounds", type=int, default=1)
    with tempfile.TemporaryDirectory(prefix="adapterctl-bench-") as folder:
        main(parser.parse_args(), Path(folder))
