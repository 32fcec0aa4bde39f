"""Mixtures of experts, hybrids, and the language models of models with other senses."""

import numpy as np
import onnx
import onnxruntime_genai
import peft
import pytest
import torch
import transformers

import adapterctl
from adapterctl.exporters.onnx import rehearsals
from adapterctl.exporters.onnx.weights import arranging, recipes
from tests.support import families, graphs
from tests.support.files import edit_tensors, read_json
from tests.support.graphs import gap
from tests.support.zoo import IDS


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A base by name, and an adapter on all of its language model."""
    found = {}

    def make(name):
        if name not in found:
            base = families.make(name, (folder := tmp_path_factory.mktemp(name)) / "base")
            found[name] = base, families.train(base, folder / "adapter")
        return found[name]

    return make


def nodes(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph.node


@pytest.mark.parametrize("name", families.MODELS)
def test_each_gives_the_attached_logits(made, name, out):
    base, trained = made(name)
    result = adapterctl.export_onnx(trained.folder, out)
    assert (result.exporter, result.difference < 1e-4) == ("onnxruntime-genai", True)
    assert ("text alone" in str(result.notes)) == hasattr(base.load().config, "text_config")
    assert gap(graphs.logits(out), trained.logits) < 1e-4
    generator = graphs.generator(graphs.genai_model(out))
    assert gap(generator.get_logits(), trained.logits[:, -1:]) < 1e-4
    assert gap(base.logits(base.load()), trained.logits) > 1e-2
    assert read_json(out / "genai_config.json")["model"]["eos_token_id"] == [2]


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gemma4", "mistral3"])
def test_genai_generates_from_a_padded_batch(made, name, out):
    """A state that took in the padding would make the short row go wrong after one token."""
    base, trained = made(name)
    adapterctl.export_onnx(trained.folder, out, verify=False)
    model, rows = graphs.genai_model(out), [IDS[0, :12].tolist(), IDS[0, :5].tolist()]
    settings = onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(max_length=40, min_length=30, batch_size=2)
    generator = onnxruntime_genai.Generator(model, settings)
    generator.append_tokens(np.array([rows[0], rows[1] + [0] * 7]))
    for _ in range(3):
        generator.generate_next_token()
        for row, token in zip(rows, generator.get_next_tokens(), strict=True):
            row.append(int(token))
    attached = peft.PeftModel.from_pretrained(base.load(), trained.folder)
    for row, found in zip(rows, generator.get_logits(), strict=True):
        assert gap(found, attached(torch.tensor([row])).logits[0, -1:].detach()) < 1e-4


@pytest.mark.parametrize(
    ("name", "bits"),
    [("gpt_oss", 4), ("qwen2_moe", 8), ("qwen3_5_moe", 4), ("lfm2_moe", 8), ("gemma4", 4)],
)
def test_quantising_takes_the_experts_and_leaves_their_router(made, name, bits, out):
    _, trained = made(name)
    result = adapterctl.export_onnx(trained.folder, out, quantize=f"int{bits}")
    assert result.difference < 1e-4
    assert result.kept == pytest.approx(1, abs=0.1)
    kinds = {node.op_type for node in nodes(out)}
    assert ("MoE" in kinds, "QMoE" in kinds) == (False, name != "gemma4")
    found = graphs.generator(graphs.genai_model(out)).get_logits()
    assert gap(found, graphs.logits(out)[:, -1:]) < 1e-3


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "gemma4", "lfm2"])
def test_genai_swaps_an_adapter_that_leaves_the_experts_alone(made, name, tmp_path, out):
    base, _ = made(name)
    trained = families.train(base, tmp_path / "support", experts=False)
    adapterctl.export_onnx(trained.folder, out, swappable=True, verify=False)
    adapters = graphs.genai_adapters(model := graphs.genai_model(out))
    adapters.load(str(out / "adapters/support.onnx_adapter"), "support")
    found = graphs.generator(model, adapters, "support").get_logits()
    assert gap(found, trained.logits[:, -1:]) < 1e-4
    assert gap(graphs.logits(out), base.logits(base.load())) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_float16(made, name, out):
    _, trained = made(name)
    adapterctl.export_onnx(trained.folder, out, dtype="fp16", verify=False)
    assert gap(graphs.logits(out), trained.logits) < 2e-2


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_experts_too_large_to_hold_give_the_same_bytes(made, name, quantize, monkeypatch, tmp_path):
    def export(folder):
        adapterctl.export_onnx(made(name)[1].folder, folder, quantize=quantize, verify=False)
        return (folder / "model.onnx.data").read_bytes()

    whole = export(tmp_path / "whole")
    monkeypatch.setattr(recipes, "_BAND_BYTES", 5 * 64 * 4)
    monkeypatch.setattr(arranging, "SLAB_BYTES", 10 * 64 * 4)
    assert export(tmp_path / "in parts") == whole


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts_that_are_stored_transposed(quantize, tmp_path, out):
    base = families.make("qwen3_vl_moe", tmp_path / "base", moe_intermediate_size=96)

    def turn(tensors):
        for name in (name for name in tensors if name.endswith("experts.down_proj")):
            tensors[name] = tensors[name].transpose(1, 2).contiguous()  # One each way.

    edit_tensors(base.folder / "model.safetensors", turn)
    trained = families.train(base, tmp_path / "adapter")
    assert adapterctl.export_onnx(trained.folder, out, quantize=quantize).difference < 1e-4


def test_an_adapter_trained_on_the_language_model_alone(made, tmp_path, out):
    base, _ = made("qwen3_5")
    model = base.load(model_class=transformers.AutoModelForCausalLM)
    trained = base.train(tmp_path / "adapter", model=model, target_modules="all-linear")
    adapterctl.export_onnx(trained.folder, out)
    assert gap(graphs.logits(out), trained.logits) < 1e-4


def test_a_router_that_was_trained(made, tmp_path, out):
    base, _ = made("qwen3_moe")
    trained = families.train(base, tmp_path / "support", target_parameters=["mlp.gate.weight"])
    adapterctl.export_onnx(trained.folder, out, swappable=True, quantize="int8")
    assert gap(graphs.logits(out, adapter="adapters/support.onnx_adapter"), trained.logits) < 0.2


def test_vision_layers_that_text_never_trained_are_no_obstacle(made, tmp_path, out):
    base, _ = made("gemma3")
    model = peft.get_peft_model(base.load(), peft.LoraConfig(target_modules=["q_proj"]))
    model(input_ids=IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    model.save_pretrained(tmp_path / "adapter")
    assert b"vision_tower" in (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
    adapterctl.export_onnx(tmp_path / "adapter", out, verify=False)
    assert gap(graphs.logits(out), base.logits(model)) < 1e-4
    assert gap(graphs.logits(out), base.logits(base.load())) > 1e-2


def test_a_merged_folder_gives_its_language_model(made, tmp_path, out):
    base, _ = made("qwen2_5_vl")
    trained = base.train(tmp_path / "adapter", target_modules="all-linear")
    adapterctl.merge(trained.folder, tmp_path / "merged")
    assert "text alone" in str(adapterctl.export_onnx(tmp_path / "merged", out).notes)
    assert gap(graphs.logits(out), trained.logits) < 1e-4


def test_a_language_model_that_the_builder_lacks_is_traced(monkeypatch, tmp_path, out):
    """Gemma 4's small sizes, whose layers have embeddings of their own and share their caches."""
    monkeypatch.setattr(rehearsals, "obstacles", lambda *_: [])  # One trace is slow enough.
    changes = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 72}
    changes |= {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
    changes["layer_types"] = ["sliding_attention", "full_attention", "full_attention"]
    base = families.make("gemma4", tmp_path / "base", **changes)
    trained = families.train(base, tmp_path / "adapter")
    assert adapterctl.export_onnx(trained.folder, out).exporter == "torch.onnx"
    assert gap(graphs.logits(out), trained.logits) < 1e-4
    found = graphs.generator(graphs.genai_model(out)).get_logits()
    assert gap(found, trained.logits[:, -1:]) < 1e-4
