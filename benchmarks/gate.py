"""The gate beside lm-eval, each scoring a base and an adapter on the same questions.

BENCH_QUESTIONS names a file of ARC-Easy's test rows: JSON Lines with query, choices and gold.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

import adapterctl
from benchmarks import inputs
from benchmarks.page import table
from benchmarks.timing import CLI, side_by_side

ROOT = Path(__file__).parents[1]
QUESTIONS = os.environ.get("BENCH_QUESTIONS", ROOT.parent / "shared/data/eval/arc_easy_test.jsonl")
ADAPTER = ROOT / "examples" / "alert-parser"
ROWS, PROMPT = 200, "{query}\nAnswer:"
PEER = "lm-eval, base and adapter"
COLD, STORED = "`gate`, nothing stored", "`gate`, the base's scores stored"


def write_tasks(work):
    lines = Path(QUESTIONS).read_text(encoding="utf-8").splitlines(keepends=True)[:ROWS]
    (work / "rows.jsonl").write_text("".join(lines), encoding="utf-8")
    ours = {"name": "questions", "kind": "choice", "data": "rows.jsonl", "prompt": PROMPT}
    ours |= {"answer": "gold", "metric": "acc", "max_drop": 0.99}  # Any adapter passes.
    (work / "suite.yaml").write_text(yaml.safe_dump({"tasks": [ours]}))
    theirs = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(work / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": PROMPT.replace("{", "{{").replace("}", "}}"),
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


def questions(work):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        return compare(Path(folder), inputs.base(work, inputs.SMALL))


def compare(work, base):
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(work / "datasets")}
    write_tasks(work)
    adapter, suite, scratch = ADAPTER, work / "suite.yaml", work / "scratch"
    options = ["--base", base, "--trained-on", "none", "--device", "cpu"]

    def ours(home, *words):
        places = [f"ADAPTERCTL_HOME={home}", f"ADAPTERCTL_CACHE={home / 'cache'}"]
        return ["env", *places, CLI, *words, *options]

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
        COLD: ours(scratch, *gate),
        STORED: in_turn(*from_stored(*gate), ["cp", "-rT", scratch / "home", work / "both"]),
        "`gate`, all stored": ours(work / "both", *gate),
        # `eval run` does all of the gate's work, and exits with 0 whatever the adapter is like.
        "the general suite instead, the base's scores stored": in_turn(
            *from_stored("eval", "run", adapter)
        ),
    }
    timings = side_by_side(commands, scratch, [base], rounds=1)
    rows = [
        [name, found, found.peak, found.speed_up(timings[PEER]) if name in (COLD, STORED) else ""]
        for name, found in timings.items()
    ]
    lines = [table([f"{ROWS} questions", "Seconds", "Peak MB", "Faster than lm-eval"], rows), ""]
    os.environ["ADAPTERCTL_HOME"] = str(work / "both")
    for name, reference in (("base", None), ("adapter", adapter)):
        found = adapterctl.eval_run(
            reference, suite=suite, base=base, trained_on="none", per_item=True
        )
        samples = max((work / name).rglob("samples_*"))
        lines.append(f"- The {name}: {agreement(samples, found.tasks[0])}.")
    return "\n".join(lines)
