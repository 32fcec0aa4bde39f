"""Mixtures of experts: either kind of adapter onto either kind of checkpoint."""

import json
import re

import peft
import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from tests.support.files import WEIGHTS, edit_json, edit_tensors, tensors_of
from tests.support.zoo import Tiny, Trained

BOTH = ["experts.down_proj", "experts.gate_up_proj"]
STORAGE = {"per-expert": {}, "fused": {"save_original_format": False}}
OLD_NAMES = {
    "mixtral": ("block_sparse_moe", ["w1", "w3", "w2"]),
    "qwen3_moe": ("mlp", ["gate_proj", "up_proj", "down_proj"]),
}


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_parameters": BOTH},
        {"target_parameters": ["gate_up_proj"], "target_modules": []},
        {"target_parameters": BOTH, "rank_pattern": {"down_proj": 2}, "use_rslora": True},
    ],
    ids=["both", "one", "patterns"],
)
def test_lora_on_fused_parameters(settings, family, storage, tmp_path, out):
    base = Tiny(family, tmp_path / "base", save=STORAGE[storage])
    base.assert_merges(base.train(tmp_path / "adapter", size=0.1, **settings), out)


@pytest.mark.parametrize("family", OLD_NAMES)
def test_expert_modules_that_peft_rewrites_to_fused_parameters(family, tiny, tmp_path, out):
    base, targets = tiny(family), [*OLD_NAMES[family][1], "gate", "q_proj"]
    base.assert_merges(base.train(tmp_path / "adapter", size=0.1, target_modules=targets), out)


def per_expert_adapter(base, name, folder):
    """As transformers 4 trained it, with a module for each expert."""
    block, modules = OLD_NAMES[name]
    generator = torch.Generator().manual_seed(3)
    experts = base.load().model.layers[0].mlp.experts
    count, hidden, inner = experts.down_proj.shape
    tensors = {}
    for index, expert, module in (
        (i, e, m) for i in range(2) for e in range(count) for m in modules
    ):
        outputs, inputs = (hidden, inner) if module == modules[2] else (inner, hidden)
        key = f"base_model.model.model.layers.{index}.{block}.experts.{expert}.{module}"
        tensors[f"{key}.lora_A.weight"] = 0.1 * torch.randn(4, inputs, generator=generator)
        tensors[f"{key}.lora_B.weight"] = 0.1 * torch.randn(outputs, 4, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": modules}
    config |= {"task_type": "CAUSAL_LM", "base_model_name_or_path": str(base.folder)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    attached = peft.PeftModel.from_pretrained(base.load(), folder)
    return Trained(folder, base.logits(attached), base.model_class)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("family", OLD_NAMES)
def test_lora_on_each_expert(family, storage, tmp_path, out):
    base = Tiny(family, tmp_path / "base", save=STORAGE[storage])
    base.assert_merges(per_expert_adapter(base, family, tmp_path / "adapter"), out)
    assert tensors_of(out).keys() == tensors_of(base.folder).keys()


@pytest.mark.parametrize("inner", [16, 24], ids=["square", "oblong"])
def test_factors_that_peft_0_18_saved_the_other_way_round(inner, tmp_path, out):
    base = Tiny("qwen3_moe", tmp_path / "base", moe_intermediate_size=inner)
    trained = base.train(tmp_path / "adapter", target_parameters=BOTH, target_modules=[], size=0.1)

    def swap(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = up.reshape(-1, 4, 3).permute(2, 1, 0).reshape(12, -1)
            tensors[other] = down.reshape(3, 4, -1).permute(2, 1, 0).reshape(-1, 12)

    edit_tensors(trained.folder / WEIGHTS, swap)
    edit_json(trained.folder / "adapter_config.json", peft_version="0.18.1")
    base.assert_merges(trained, out)


def test_a_square_parameter_of_doubtful_orientation_is_refused(tiny, tmp_path, out):
    trained = tiny("qwen3_moe").train(tmp_path / "adapter", target_parameters=BOTH)
    edit_json(trained.folder / "adapter_config.json", peft_version="0.19.0")
    with pytest.raises(adapterctl.InputError, match="orientation"):
        adapterctl.merge(trained.folder, out)


def test_mlx_experts_which_are_saved_stacked(tiny, tmp_path, out):
    base = tiny("qwen3_moe")
    trained = per_expert_adapter(base, "qwen3_moe", tmp_path / "adapter")
    stacks = {}
    for name, tensor in sorted(tensors_of(trained.folder).items()):
        key = re.sub(r"experts\.\d+", "switch_mlp", name.removeprefix("base_model.model."))
        stacks.setdefault(key.lower().removesuffix(".weight"), []).append(tensor)
    (trained.folder / WEIGHTS).unlink()
    save_file(
        {k: torch.stack(v) for k, v in stacks.items()}, trained.folder / "adapters.safetensors"
    )
    config = {"model": str(base.folder), "lora_parameters": {"rank": 4, "scale": 1.5}}
    (trained.folder / "adapter_config.json").write_text(json.dumps(config))
    base.assert_merges(trained, out)


def test_experts_that_transformers_transposes_under_an_unchanged_name(tmp_path, out):
    base = Tiny("qwen3_vl_moe", tmp_path / "base", save=STORAGE["fused"])
    edit_tensors(
        base.folder / "model.safetensors",
        lambda found: {k: t.mT if ".experts." in k else t for k, t in found.items()},
    )
    base.assert_merges(base.train(tmp_path / "adapter", target_parameters=BOTH, size=0.1), out)
