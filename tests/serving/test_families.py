"""The list of what vLLM serves, held to vLLM's own argument parser and loader."""

import subprocess

import numpy as np
import peft
import pytest
import transformers

import adapterctl
from adapterctl.exporters.vllm.rules import FAMILIES
from tests.support import servers, zoo
from tests.support.files import ROOT, read_json

TEXT = zoo.FAMILIES["llama"].settings | {
    "hidden_size": 64,
    "head_dim": 32,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
}
ROUTING = {"num_experts": 3, "num_local_experts": 3, "moe_intermediate_size": 96}
ROUTING |= {"num_experts_per_tok": 2, "norm_topk_prob": True}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
VISION |= {"num_attention_heads": 1, "num_heads": 1, "embed_dim": 32, "out_hidden_size": 64}
VISION |= {"image_size": 32, "patch_size": 2, "deepstack_visual_indexes": []}
SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4]}}


def save_base(name, folder):
    kind = getattr(transformers, name)
    text = TEXT | ROUTING if "experts" in FAMILIES[name].modules else TEXT
    text = text | {"tie_word_embeddings": name != "PhiForCausalLM"}  # vLLM's Phi is never tied.
    if name.endswith("ForCausalLM"):
        config = kind.config_class(**text)
    else:
        defaults = kind.config_class()
        text = text | SECTIONS if "VL" in name else text
        config = kind.config_class(
            text_config=text | {"model_type": defaults.text_config.model_type},
            vision_config=VISION | {"model_type": defaults.vision_config.model_type},
        )
    (model := kind(config)).save_pretrained(folder)
    return model


def train(name, model, folder):
    """LoRA on all that is listed. Returns the squared norm of each matrix's update, by PEFT."""
    family = FAMILIES[name]
    modules = [path for path, _ in model.named_modules() if family.serves(path)]
    fused = [path for path in modules if path.endswith((".experts", ".mlp.gate"))]
    parameters = [n for n, _ in model.named_parameters() if n.rpartition(".")[0] in fused]
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=[path for path in modules if path not in fused],
        target_parameters=[n for n in parameters if not n.endswith("bias")] or None,
    )
    attached = peft.get_peft_model(model, config)
    zoo.shake([p for p in attached.parameters() if p.requires_grad], 0.1, seed=0)
    attached.save_pretrained(folder)
    norms = []
    for layer in attached.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            update = layer.get_delta_weight("default").detach()
            is_split = family.experts and getattr(layer, "parameter_name", "") == "gate_up_proj"
            parts = update.chunk(2, dim=1) if is_split else [update]
            norms += [n for part in parts for n in part.square().sum((-2, -1)).ravel().tolist()]
    return norms


def test_vllm_applies_every_update_of_every_listed_family(subtests, llama, tmp_path):
    environment, wanted = servers.vllm_environment(), {}
    for name in FAMILIES:
        base, adapter = tmp_path / f"{name}-base", tmp_path / f"{name}-adapter"
        wanted[str(tmp_path / name)] = train(name, save_base(name, base), adapter)
        adapterctl.export_vllm(adapter, tmp_path / name, base=base)
    quantised = tmp_path / "qlora"
    adapterctl.export_vllm(llama.train(tmp_path / "adapter").folder, quantised, trained_on="nf4")
    command = ["python", "-P", ROOT / "tests/support/vllm_loader.py", tmp_path / "report"]
    done = subprocess.run([*command, quantised, *wanted], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    reports = read_json(tmp_path / "report")
    assert reports[str(quantised)] == {"quantization": "bitsandbytes"}
    for folder, norms in wanted.items():
        with subtests.test(folder.rpartition("/")[2]):
            report = reports[folder]
            assert report.get("skipped") == [], report.get("error")
            found = np.hstack([part for parts in report["applied"].values() for part in parts])
            assert sorted(found) == pytest.approx(sorted(norms), rel=1e-4)
