"""What the manual's examples take for granted, made small.

A file or folder in `FILES` is made when an example first names it. To add an example that needs
another, add it there. Every model on the loopback Hub is the same tiny Llama.
"""

import json
import shutil
import zlib

import peft
import torch

from tests.support import language
from tests.support.files import ROOT, edit_json

BASE = "meta-llama/Llama-3.1-8B"
MODELS = (BASE, "HuggingFaceTB/SmolLM2-135M-Instruct", "org/llama")

# The smallest that both NF4's blocks and onnxruntime-genai take, with room for the general suite.
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
_SIZES |= {"max_position_embeddings": 2048}
_LLAMA_2_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008}
_LLAMA_2_7B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}

REGISTRY = [
    *(f"add run-{n} support --tag team=cx" for n in range(5)),
    *(f"add run-{n} billing" for n in range(7)),
    "add run-6 legal",
    "promote support:1 staging",
    "promote support:2 staging",
    "promote support:2 prod --override Example.",
    "promote legal:1 prod --override Example.",
]
"""Each page starts with a copy of the registry that these commands make."""


def model(folder):
    """One on which the tutorial's story holds.

    It has learned a little of the general suite's text, so that it has something to forget. It also
    ends texts too often, which replay cures. That makes up for what so small a model must lose.
    """
    base = language.talker(folder, **_SIZES)
    files = (ROOT / "adapterctl/evaluation/builtin/general").glob("*.jsonl")
    rows = [json.loads(line) for file in sorted(files) for line in file.read_bytes().splitlines()]
    text = "\n".join(row["opening"] + row["rest"] for row in rows if "rest" in row)
    ids = torch.tensor(base.tokenizer.encode(text))
    ids[::16] = base.tokenizer.eos_token_id
    windows = ids.unfold(0, 64, 1)
    optimiser = torch.optim.Adam((network := base.load()).parameters(), 5e-3)
    for chosen in torch.randint(len(windows), (10, 8), generator=torch.Generator().manual_seed(0)):
        network(windows[chosen], labels=windows[chosen]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    network.save_pretrained(folder)
    return base


def adapter(base, path):
    """One that is gentle enough for any gate, and differs by its folder's name."""
    base.train(path, size=0.01, seed=zlib.crc32(path.name.encode()))
    edit_json(path / "adapter_config.json", base_model_name_or_path=BASE)


def _qlora(base, path):
    adapter(base, path)
    _json({"trained_on": {"kind": "nf4"}})(base, path / "adapterctl.json")


def _merged_by_peft(base, path):
    if not (source := path.parent / "out" / "final").exists():
        adapter(base, source)
    peft.PeftModel.from_pretrained(base.load(), source).merge_and_unload().save_pretrained(path)
    base.tokenizer.save_pretrained(path)


def _text(text):
    def write(base, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    return write


def _json(value):
    return _text(json.dumps(value))


def _suite(base, path):
    language.write_suite(path.parent, language.text_task(), rows=language.questions(40))


def _rows(base, path):
    rows = ({"prompt": q["question"], "completion": f" {q['text']}"} for q in language.questions())
    language.write_rows(path, rows)


def _lm_eval_results(base, path):
    results = {"results": {"piqa": {"acc,none": 0.7}}, "configs": {"piqa": {"task": "piqa"}}}
    results |= {"n-samples": {"piqa": {"effective": 100}}, "config": {}}
    _json(results)(base, path / "results_2026-01-01T00-00-00.json")


_RECORDED = {"name": "photos", "kind": "recorded", "metric": "acc", "max_drop": 0.02}
_ADAPTERS = ("out", "out/checkpoint-500", "out/final", "style", "facts", "tone")

FILES = {
    **dict.fromkeys((*_ADAPTERS, "examples/alert-parser"), adapter),
    "smollm2-ticket-router-nf4": _qlora,
    "llama": lambda base, path: shutil.copytree(base.folder, path),
    "llama-2-7b": lambda base, path: _json(_LLAMA_2_7B)(base, path / "config.json"),
    **dict.fromkeys(("llama-tuned", "theirs"), _merged_by_peft),
    **dict.fromkeys(("suite.yaml", "evals/suite.yaml"), _suite),
    "vision.yaml": _json({"tasks": [_RECORDED]}),
    "rows.jsonl": _rows,
    **dict.fromkeys(("tuned.csv", "base.csv"), _text("id,acc\n1,1\n2,0\n3,1\n")),
    "lm-eval-output": _lm_eval_results,
    # A string is the command that makes it.
    "merged": "merge support:1 -o merged",
    "bundle": "export vllm support:1 -o bundle",
    "model/adapters/support-3.onnx_adapter": "export onnx support:3 --swappable -o model --force",
}

VARIABLES = {
    "model": f"transformers.AutoModelForCausalLM.from_pretrained('{BASE}')",
    "base": "torch.nn.Linear(8, 6)",
    **dict.fromkeys(("a0", "a1"), "torch.ones(2, 8)"),
    **dict.fromkeys(("b0", "b1"), "torch.ones(6, 2)"),
    "x": "torch.ones(4, 3, 8)",
}
"""For the Python blocks that use a name and do not define it."""
