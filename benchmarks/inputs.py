"""The benchmark's bases and adapters. Each is made once, and kept in the work folder."""

import functools
import json
import shutil
import subprocess
import venv
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATE_SIZE = 0.004  # Of the weights' size, as a typical fine-tune's is.
ALPHA_PER_RANK = 2

SHAPED = {
    "llama-8b-shape": transformers.LlamaConfig(
        vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8
    ),
    "moe-1.4b-shape": transformers.Qwen3MoeConfig(
        vocab_size=32_000, num_hidden_layers=4, num_experts=64, head_dim=128
    ),
}


def once(folder, make):
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


def peer(work, program, *requirements):
    """A peer's program, installed in an environment of its own."""
    path = work / f"{program.partition('-')[0]}-environment" / "bin" / program
    if not path.exists():
        venv.create(path.parents[1], with_pip=True)
        install = [path.with_name("python"), "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True)
    return path


def base(work, name):
    """A Hub id, the same with ``:float16`` or ``:nf4`` after it, or one of `SHAPED`."""
    if name in SHAPED:
        return once(work / name, lambda folder: write_shaped(SHAPED[name], folder))
    repository, _, variant = name.partition(":")
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    source = Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*"))
    if not variant:
        return source

    def convert(folder):
        tensors = load_file(source / "model.safetensors")
        save_file({k: t.half() for k, t in tensors.items()}, folder / "model.safetensors")
        config = json.loads((source / "config.json").read_text()) | {"torch_dtype": variant}
        (folder / "config.json").write_text(json.dumps(config))

    def quantise(folder):
        settings = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=settings, device_map="cpu"
        )
        model.save_pretrained(folder, save_original_format=False)

    folder = work / name.replace("/", "-").replace(":", "-")
    return once(folder, quantise if variant == "nf4" else convert)


def write_shaped(config, folder):
    """Gaussian bfloat16 weights under the names that such a checkpoint has, a shard a layer."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    shards = {}
    stored = transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())
    for name, tensor in stored.items():
        group = name.split(".")[2] if ".layers." in name else name
        shards.setdefault(group, {})[name] = tensor.shape
    index = {}
    # Drawing 8 billion numbers would take minutes, so the layers are alike.
    draw = functools.cache(lambda shape, _: torch.empty(shape).normal_(std=0.02).bfloat16())
    for number, shapes in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: draw(shape, n) for n, (name, shape) in enumerate(shapes.items())}
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )


def adapter(work, folder, rank, dora=False, size=UPDATE_SIZE):
    """Random factors on every linear layer of the blocks."""

    def make(target):
        torch.manual_seed(0)
        tensors, targets = {}, set()
        for module, weight in linear_layers(folder):
            outputs, inputs = weight.shape
            spread = size * weight[:64].float().std() / (ALPHA_PER_RANK * rank**0.5)
            key = f"base_model.model.{module}"
            tensors[f"{key}.lora_A.weight"] = torch.randn(rank, inputs) / 50
            tensors[f"{key}.lora_B.weight"] = torch.randn(outputs, rank) * spread * 50
            if dora:
                drift = 1 + UPDATE_SIZE * torch.randn(outputs)
                tensors[f"{key}.lora_magnitude_vector"] = weight.float().norm(dim=1) * drift
            targets.add(module.rpartition(".")[2])
        save_file(tensors, target / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "use_dora": dora, "r": rank}
        config |= {"lora_alpha": ALPHA_PER_RANK * rank, "target_modules": sorted(targets)}
        config |= {"base_model_name_or_path": str(folder)}
        (target / "adapter_config.json").write_text(json.dumps(config))

    return once(work / f"{folder.name}-r{rank}{'-dora' * dora}", make)


def vary(model, folder, number):
    """Adapters from one training script: the same settings, and other values in every tensor."""
    tensors = load_file(model / "adapter_model.safetensors")
    for n in range(number):
        (target := folder / f"tenant-{n:03}").mkdir()
        shutil.copy(model / "adapter_config.json", target)
        varied = {key: tensor * (1 + (n + 1) / number) for key, tensor in tensors.items()}
        save_file(varied, target / "adapter_model.safetensors", {"format": "pt"})
    return sorted(folder.glob("tenant-*"))


def linear_layers(folder):
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                module = name.removesuffix(".weight")
                if name.startswith("h.") and name.endswith(
                    ("c_attn.weight", "c_fc.weight", "c_proj.weight")
                ):
                    yield f"transformer.{module}", file.get_tensor(name).T  # GPT-2
                elif name.endswith("_proj.weight"):
                    yield module, file.get_tensor(name)
