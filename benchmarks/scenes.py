"""Inputs for every command, at the usual size or with one dimension ten times as large.

The base is of a family and a shape that no other benchmark uses. It is narrow, so that what a
command does for each tensor, row or adapter is not hidden behind arithmetic.
"""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

import adapterctl
from benchmarks import algebra, histories, inputs, registry

SHAPE = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64, "vocab_size": 49_152}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass
class Scene:
    work: Path
    layers: int = 12
    rank: int = 16
    adapters: int = 4
    rows: int = 100
    versions: int = 10_000

    @property
    def out(self):
        return self.work / "scratch" / "out"

    def kept(self, name, make):
        return inputs.once(self.work / name, make)

    @cached_property
    def base(self):
        def make(folder):
            torch.manual_seed(0)
            config = transformers.Qwen3Config(num_hidden_layers=self.layers, **SHAPE, **HEADS)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder)
            source = inputs.base(self.work, inputs.SMALL)
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)

        return self.kept(f"base-{self.layers}", make)

    @cached_property
    def adapter(self):
        return inputs.adapter(self.work, self.base, self.rank, size=0.05)

    @cached_property
    def many(self):
        name = f"{self.adapter.name}-x{self.adapters}"
        folder = self.kept(name, lambda folder: inputs.vary(self.adapter, folder, self.adapters))
        return sorted(folder.iterdir())

    @cached_property
    def merged(self):
        return self.kept(f"{self.adapter.name}-merged", lambda f: adapterctl.merge(self.adapter, f))

    @cached_property
    def tuned(self):
        return self.kept(f"{self.base.name}-tuned", lambda f: algebra.fine_tune(self.base, f))

    @cached_property
    def data(self):
        """Questions, which also serve to train on and as recorded scores; and their suite."""

        def make(folder):
            with (folder / "rows.jsonl").open("w") as file:
                for n, (a, b) in enumerate(
                    np.random.default_rng(0).integers(999, size=(self.rows, 2))
                ):
                    choices = [str(a + b + miss) for miss in range(4)]
                    row = {"id": n, "prompt": f"What is {a} and {b}?", "completion": choices[0]}
                    print(
                        json.dumps(row | {"choices": choices, "answer": 0, "f1": n % 2}), file=file
                    )
            task = {"name": "sums", "kind": "choice", "data": "rows.jsonl", "prompt": "{prompt}"}
            task |= {"answer_as": "index", "max_drop": 0.99}  # Any adapter passes.
            (folder / "suite.yaml").write_text(yaml.safe_dump({"tasks": [task]}))

        return self.kept(f"rows-{self.rows}", make) / "rows.jsonl"

    @property
    def suite(self):
        return self.data.with_name("suite.yaml")

    @cached_property
    def results(self):
        """What lm-eval writes, for ten times as many questions."""

        def make(folder):
            size, config = 10 * self.rows, {"task": "sums", "output_type": "multiple_choice"}
            results = {
                "results": {"sums": {"acc,none": 0.5}},
                "configs": {"sums": config},
                "n-samples": {"sums": {"effective": size}},
                "config": {"model_args": {"pretrained": str(self.base)}},
            }
            (folder / "results_0.json").write_text(json.dumps(results))
            row = {"target_hash": "", "filter": "none", "metrics": ["acc"], "resps": [[[-1.5]]] * 4}
            with (folder / "samples_sums_0.jsonl").open("w") as file:
                for n in range(size):
                    own = {"doc_id": n, "doc_hash": str(n), "arguments": [[f"Q{n}"]], "acc": n % 2}
                    print(json.dumps(row | own), file=file)

        return self.kept(f"results-{self.rows}", make)

    @cached_property
    def holding(self):
        """A registry's folder, with the adapter as `support`."""

        def make(folder):
            with adapterctl.Registry(folder / "registry.db") as opened:
                opened.add(self.adapter, "support")

        return self.kept(f"{self.adapter.name}-registry", make)

    @cached_property
    def crowded(self):
        """A registry's folder, in which adapter-5@staging has been at two versions."""

        def make(folder):
            registry.fill_ours(folder, self.adapter, self.base, self.versions // registry.NAMES)
            with adapterctl.Registry(folder / "registry.db") as opened:
                for number in (1, 2):
                    opened.promote(f"adapter-5:{number}", "staging")

        return self.kept(f"registry-{self.versions}", make)

    @cached_property
    def judged(self):
        """A registry's folder, with a tenth as many versions, each with a whole verdict."""
        total = self.versions // 10
        return self.kept(
            f"judged-{total}", lambda f: histories.fill(f, self.base, self.adapter, total)
        )

    def clear(self, home):
        """No stored scores, traced graphs or downloads; and a copy of a registry, if given one."""
        for folder in (self.out.parent, self.work / "cache" / "graphs"):
            shutil.rmtree(folder, ignore_errors=True)
        self.out.parent.mkdir()
        if home:
            shutil.copytree(home, self.out.parent / "registry")
