"""Read and edit checkpoints and adapters with the safetensors library, never with our own code."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import adapterctl

ROOT = Path(__file__).parents[2]
WEIGHTS = "adapter_model.safetensors"


def unavailable(what):
    """Skip a test that lacks something, except in CI, where everything must be there."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is required in CI")
    pytest.skip(f"needs {what}")


def tensors_of(folder):
    return {
        k: t for path in sorted(folder.glob("*.safetensors")) for k, t in load_file(path).items()
    }


def contents(folder, records=True):
    """Each file's SHA-256, by name."""
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file() and (records or ".adapterctl" not in path.parts)
    }


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def edit_tensors(path, change):
    """``change`` takes the tensors by name, and edits them or returns others."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    save_file({k: t.contiguous() for k, t in tensors.items()}, path, {"format": "pt"})


def rename_tensors(path, rename):
    edit_tensors(path, lambda tensors: {rename(name): t for name, t in tensors.items()})


def assert_unmerges(merged, base):
    restored = merged.with_name(merged.name + "-unmerged")
    adapterctl.unmerge(merged, restored)
    assert contents(restored, records=False) == contents(base, records=False)


def run_cli(*arguments, env=None, **options):
    command = [sys.executable, "-m", "adapterctl", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


def layer(index=0, module="q_proj"):
    return f"model.layers.{index}.self_attn.{module}"


class Matrices:
    """A base of bare Gaussian matrices, for arithmetic that needs no model."""

    def __init__(self, folder, dtype=torch.bfloat16, shapes=((300, 520), (129, 1000)), scale=0.02):
        self.folder, self.scale = folder, scale
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            f"{layer(index)}.weight": (scale * torch.randn(shape, generator=generator)).to(dtype)
            for index, shape in enumerate(shapes)
        }
        untouched = {"model.norm.weight": torch.rand(37, generator=generator).to(dtype)}
        folder.mkdir()
        save_file(self.weights | untouched, folder / "model.safetensors", {"format": "pt"})
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        config["torch_dtype"] = str(dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config))

    def adapter(self, folder, size=0.004, rank=8, seed=1):
        """Write an adapter whose update is ``size`` of the weights. Returns it in float64."""
        generator = torch.Generator().manual_seed(seed)
        tensors, updates = {}, {}
        for name, weight in self.weights.items():
            down = torch.randn(rank, weight.shape[1], generator=generator)
            up = torch.randn(len(weight), rank, generator=generator)
            up *= size * self.scale / (3 * rank**0.5)
            module = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            updates[name] = 3 * up.double() @ down.double()
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3 * rank}
        config |= {"target_modules": ["q_proj"], "base_model_name_or_path": str(self.folder)}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return updates
