"""A cleaned adapter, loaded by plain PEFT, against the one that was trained."""

import warnings

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.layout import Layout, Parameter
from adapterctl.checkpoints.routers import routers
from tests.support.conformance import Conformance
from tests.support.files import WEIGHTS, edit_tensors, read_json, rename_tensors, tensors_of
from tests.support.zoo import distance

PATTERNS = {"rank_pattern": {"q_proj": 2, "1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 13}}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


class TestConformance(Conformance):
    target = "peft"

    def export(self, adapter, output, **options):
        return adapterctl.export_peft(adapter, output, **options)


def assert_loads_as(base, folder, trained, model=None):
    config = read_json(folder / "adapter_config.json")
    assert config["lora_alpha"] == config["r"]
    assert not {"use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"} & config.keys()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        attached = peft.PeftModel.from_pretrained(model or base.load(), folder)
    assert distance(base.logits(attached.eval()), trained.logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", PATTERNS | {"use_rslora": True}),
        ("llama", PATTERNS | {"use_dora": True}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("llama", {"init_lora_weights": "olora"}),
        ("llama", {"layers_to_transform": [1], "modules_to_save": ["input_layernorm", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("llama", {"trainable_token_indices": [5, 9]}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("qwen2", {"bias": "all"}),
        ("gpt2", {}),
        ("wav2vec2", {"use_dora": True}),
        ("mixtral", {"target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}),
        ("qwen3_moe", {"target_modules": ["gate", "gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    ],
)
def test_it_does_what_was_trained(tiny, family, settings, tmp_path, out):
    base = tiny(family)
    trained = base.train(tmp_path / "adapter", **settings)
    adapterctl.export_peft(trained.folder, out)
    assert_loads_as(base, out, trained)
    assert distance(base.logits(base.load()), trained.logits) > 1e-3
    assert adapterctl.verify(out).distance < 1e-3


def test_adalora_with_a_wrong_prefix_becomes_lora_under_the_right_names(llama, tmp_path, out):
    config = peft.AdaLoraConfig(init_r=5, target_modules=["q_proj", "up_proj"], total_step=9)
    trained = llama.train(tmp_path / "adapter", config)
    rename_tensors(trained.folder / WEIGHTS, lambda name: name.replace("model.layers", "layers"))
    adapterctl.export_peft(trained.folder, out)
    assert_loads_as(llama, out, trained)


def test_a_classifier_keeps_its_head(tiny, tmp_path, out):
    from transformers import BertForSequenceClassification as Classifier

    base = tiny("bert")
    models = []
    for _ in range(2):
        torch.manual_seed(0)  # The base has no pooler.
        models.append(base.load(model_class=Classifier, num_labels=3))
    saved = {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}
    trained = base.train(tmp_path / "adapter", model=models[0], **saved)
    adapterctl.export_peft(trained.folder, out)
    assert_loads_as(base, out, trained, models[1])


@pytest.mark.parametrize(
    ("stored", "alpha", "written"),
    [
        (torch.bfloat16, 8, torch.bfloat16),
        (torch.bfloat16, 6, torch.float32),
        (torch.float16, 4, torch.float16),
        (torch.float16, 2**20, torch.float32),  # It would overflow.
    ],
)
def test_folding_rounds_nothing_in_a_16_bit_adapter(llama, stored, alpha, written, tmp_path, out):
    folder = llama.train(tmp_path / "adapter", lora_alpha=alpha, size=1).folder
    edit_tensors(folder / WEIGHTS, lambda found: {k: t.to(stored) for k, t in found.items()})
    adapterctl.export_peft(folder, out)
    exported = tensors_of(out)
    for key, tensor in tensors_of(folder).items():
        assert exported[key].dtype == written
        scale = alpha / 4 if "lora_B" in key else 1
        assert torch.equal(exported[key].double(), tensor.double() * scale)


@given(st.integers(0, 5), st.integers(0, 4), st.floats(-1e3, 1e3), st.integers(0, 99))
def test_folding_and_padding_keep_the_product(rank, more, scale, seed):
    random = np.random.default_rng(seed)
    down, up = (random.standard_normal(shape, np.float32) for shape in ((rank, 7), (3, rank)))
    folded = LowRank(down, up, scale).folded(rank + more)
    assert (folded.rank, folded.scale) == (rank + more, 1)
    wanted = scale * up.astype(float) @ down
    assert np.allclose(folded.up.astype(float) @ folded.down, wanted, 0, 1e-5 * abs(scale) + 1e-30)


def test_it_keeps_the_template_and_how_the_base_was_quantised(llama, tmp_path, out):
    folder = llama.train(tmp_path / "adapter").folder
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "optimizer.pt").write_text("state")
    adapterctl.export_peft(folder, out, trained_on="nf4")
    found = adapterctl.inspect(out)
    assert (found.files, found.trained_on) == (["chat_template.jinja"], "NF4 (block 64, double)")
    assert not (out / "optimizer.pt").exists()


def test_verify_finds_an_export_that_is_wrong_under_a_true_receipt(
    llama, tmp_path, out, monkeypatch
):
    folder = llama.train(tmp_path / "adapter").folder
    with monkeypatch.context() as patch:
        patch.setattr(LowRank, "folded", lambda update, rank: update)
        adapterctl.export_peft(folder, out)
    with pytest.raises(adapterctl.VerificationError, match="does not do what") as caught:
        adapterctl.verify(out)
    assert caught.value.result.strength == pytest.approx(4 / 6, abs=1e-3)


def test_verify_asks_for_a_source_that_has_moved(llama, tmp_path, out):
    adapterctl.export_peft(llama.train(tmp_path / "adapter", seed=77).folder, out)
    (tmp_path / "adapter").rename(moved := tmp_path / "moved")
    with pytest.raises(adapterctl.InputError, match="--adapter"):
        adapterctl.verify(out)
    assert adapterctl.verify(out, adapters=moved).passed
    with pytest.raises(adapterctl.RefusedError, match="was not made from"):
        adapterctl.verify(out, adapters=llama.train(tmp_path / "other").folder)


def test_training_on_plain_prompts_is_not_forgotten(llama, tmp_path, out):
    folder = llama.train(tmp_path / "adapter").folder
    (folder / "adapterctl.json").write_text('{"trained_on": null, "plain_prompts": true}')
    adapterctl.export_peft(folder, out)
    for export in (adapterctl.export_vllm, adapterctl.export_gguf):
        notes = export(out, tmp_path / export.__name__).notes
        assert any("no chat template" in note for note in notes)


def test_a_files_name_does_not_become_a_folder(tmp_path):
    with pytest.raises(adapterctl.UsageError, match="reads a folder"):
        adapterctl.export_peft("adapter", tmp_path / "clean.safetensors")


def test_a_class_token_does_not_make_a_router_of_a_gate():
    parameters = {
        "vision.embeddings.cls_token": Parameter((1, 1, 8), "experts"),
        "vision.gate.weight": Parameter((8, 8), "linear"),
        "text.mlp.experts.down_proj": Parameter((4, 8, 8), "experts"),
        "text.mlp.gate.weight": Parameter((4, 8), "linear"),
    }
    assert routers(Layout(None, parameters, {})) == {"text.mlp.gate.weight"}
