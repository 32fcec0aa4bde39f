"""Every one of PEFT's methods, as PEFT saves it, and AdapterHub's bottlenecks."""

import json

import peft
import pytest
import torch

import adapterctl
from tests.support.files import WEIGHTS, contents, tensors_of
from tests.support.zoo import shake

PROMPTS = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
SETTINGS = {
    "ADALORA": {"r": 8, "total_step": 10},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 4},
    "CARTRIDGE": PROMPTS,
    "CPT": {"task_type": "CAUSAL_LM", "cpt_token_ids": [3, 4], "cpt_mask": [1, 1]}
    | {"cpt_tokens_type_mask": [1, 2]},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MULTITASK_PROMPT_TUNING": PROMPTS,
    "OFT": {"r": 0, "oft_block_size": 4},
    "P_TUNING": PROMPTS,
    "POLY": {"task_type": "CAUSAL_LM"},
    "PREFIX_TUNING": PROMPTS,
    "PROMPT_TUNING": PROMPTS,
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None, "task_type": "CAUSAL_LM"},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 4]},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}


@pytest.mark.parametrize("method", [kind.value for kind in peft.PeftType])
def test_each_of_pefts_methods_can_be_registered(method, own, tiny, llama, tmp_path, out):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    usual = {"target_modules": ["q_proj"], "r": 4}
    settings = {name: value for name, value in usual.items() if name in kind.__dataclass_fields__}
    settings |= SETTINGS.get(method, {})
    if method == "XLORA":
        experts = {str(n): str(llama.train(tmp_path / str(n), seed=n).folder) for n in range(2)}
        settings |= {"task_type": "CAUSAL_LM", "hidden_size": 32, "adapters": experts}
    base = tiny("qwen2") if method == "BEFT" else llama  # It trains biases.
    model = peft.get_peft_model(base.load(use_cache=False), kind(**settings))
    shake([p for p in model.parameters() if p.requires_grad], 0.05, seed=1)
    model.save_pretrained(folder := tmp_path / "adapter")
    added = own.add(folder, "any")
    assert added.method == method
    assert added.parameters == sum(tensor.numel() for tensor in tensors_of(folder).values()) > 0
    own.get("any", out)
    assert contents(out)[WEIGHTS] == contents(folder)[WEIGHTS]
    assert adapterctl.inspect(out).digest == added.digest


def test_a_bottleneck_is_known_by_its_settings_and_its_head_too(own, llama, tmp_path, out):
    (folder := tmp_path / "adapter").mkdir()
    torch.save(
        {"layer.0.adapters.sst.adapter_up.weight": torch.ones(8, 2)}, folder / "pytorch_adapter.bin"
    )
    for number, (activation, head) in enumerate([("relu", 1), ("gelu", 1), ("gelu", 2)], 1):
        config = {"config": {"non_linearity": activation}, "model_name": str(llama.folder)}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        torch.save({"heads.sst.weight": torch.ones(head)}, folder / "pytorch_model_head.bin")
        added = own.add(folder, "sst")
        assert (added.method, added.version) == ("BOTTLENECK", number)
    own.get("sst", out)
    assert contents(out, records=False) == contents(folder)
    assert adapterctl.inspect("sst").parameters == 16
