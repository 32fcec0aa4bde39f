"""What can't be exported is named before anything is traced."""

import re
import shutil

import peft
import psutil
import pytest
import transformers

import adapterctl
from adapterctl.exporters.onnx import rehearsals, templates
from adapterctl.exporters.onnx.builder import coverage
from tests.support import families
from tests.support.files import edit_json, edit_tensors
from tests.support.zoo import Tiny


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setattr(templates, "traced", lambda *_: pytest.fail("It went on to trace."))
    monkeypatch.setattr(rehearsals, "obstacles", lambda *_: [])  # It has tests of its own.


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("mixtral", {"head_dim": 8}, "is a mixture of experts.* a multiple of 16"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "can't follow its mlp_only_layers"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "has state-space layers"),
        ("lfm2", {"conv_bias": True}, "has conv layers.* conv_bias"),
        (
            "gemma4",
            {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1}
            | {"moe_intermediate_size": 8},
            "GEGLU, only on CUDA",
        ),
    ],
)
def test_an_architecture_with_no_graph(name, changes, reason, tmp_path, out):
    base = families.make(name, tmp_path / "base", **changes)
    adapter = families.train(base, tmp_path / "adapter", experts=False).folder
    with pytest.raises(adapterctl.InputError, match=reason):
        adapterctl.export_onnx(adapter, out)
    assert re.search(reason, adapterctl.inspect(adapter, base=base.folder).exports["onnx"][0])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"target_modules": ["q_proj"]}, r"model\.vision_tower\."),
        ({"modules_to_save": ["multi_modal_projector"]}, r"model\.multi_modal_projector\."),
    ],
)
def test_an_adapter_that_trains_another_sense(options, named, tmp_path, out):
    base = families.make("gemma3", tmp_path / "base")
    adapter = families.train(base, tmp_path / "adapter", **options).folder
    with pytest.raises(adapterctl.InputError, match=f"trains {named}"):
        adapterctl.export_onnx(adapter, out)
    assert re.search(named, adapterctl.inspect(adapter, base=base.folder).exports["onnx"][0])


def test_options_that_experts_cannot_take(tmp_path, out):
    base = families.make("mixtral", tmp_path / "base", intermediate_size=40)
    adapter = families.train(base, tmp_path / "adapter").folder
    with pytest.raises(adapterctl.InputError) as failure:
        adapterctl.export_onnx(adapter, out, swappable=True, quantize="int4")
    swapping, quantising = failure.value.problems
    assert ("without --swappable" in swapping, "multiples of 32" in quantising) == (True, True)


def test_attention_that_changes_with_length(tmp_path, out):
    base = Tiny("bert", tmp_path / "base", model_class="BigBirdForMaskedLM")
    with pytest.raises(adapterctl.InputError, match="once a text is long"):
        adapterctl.export_onnx(base.folder, out)


def test_too_little_memory_to_verify(trained, monkeypatch, out):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(adapterctl.InputError, match="--no-verify"):
        adapterctl.export_onnx(trained.folder, out)


def test_classifiers_that_pad_with_different_tokens(built, tmp_path, out):
    for padding in (3, 4):
        kind = transformers.LlamaForSequenceClassification
        model = built.load(model_class=kind, pad_token_id=padding)
        run = built.train(tmp_path / str(padding), model=model, task_type="SEQ_CLS", seed=padding)
        model.config.save_pretrained(run.folder)
    with pytest.raises(adapterctl.InputError, match="pad with different tokens"):
        adapterctl.export_onnx([tmp_path / "3", tmp_path / "4"], out, swappable=True)


def test_an_unknown_architecture(matrices, adapter, out):
    edit_json(matrices.folder / "config.json", model_type="novel", architectures=["Novel"])
    with pytest.raises(adapterctl.InputError, match="does not know the architecture"):
        adapterctl.export_onnx(adapter, out)


@pytest.mark.parametrize("odd", [None, "64", [64], float("nan"), 10**400], ids=lambda v: str(v)[:4])
def test_a_size_that_is_no_number_is_left_to_transformers(odd):
    text = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}
    for name in ("hidden_size", "num_attention_heads", "head_dim", "rope_scaling"):
        assert coverage.gap("LlamaForCausalLM", text | {name: odd}) is None


def test_an_adapter_that_no_weight_holds(built, tmp_path, out):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(adapterctl.InputError, match="PROMPT_TUNING adds learned tokens"):
        adapterctl.export_onnx(built.train(tmp_path / "adapter", config).folder, out)


def test_every_adapter_that_cannot_be_swapped_at_once(built, trained, tmp_path, out):
    dora = built.train(tmp_path / "dora", use_dora=True).folder
    ia3 = built.train(tmp_path / "ia3", peft.IA3Config(task_type="CAUSAL_LM")).folder
    with pytest.raises(adapterctl.InputError) as failure:
        adapterctl.export_onnx([trained.folder, dora, ia3], out, swappable=True)
    first, second = failure.value.problems
    assert ("DoRA" in first, "IA3" in second, "without --swappable" in second) == (True,) * 3


def test_adapters_for_other_heads_or_bases(built, trained, tmp_path, out):
    model = built.load(model_class=transformers.LlamaForSequenceClassification)
    other = built.train(tmp_path / "other", model=model, task_type="SEQ_CLS").folder
    (other / "trl.yaml").write_text("load_in_4bit: true")
    with pytest.raises(adapterctl.InputError) as failure:
        adapterctl.export_onnx([trained.folder, other], out, swappable=True)
    head, base = failure.value.problems
    assert ("other is for SEQ_CLS" in head, "Pass --trained-on" in base) == (True, True)


def test_an_output_that_exists(trained, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(adapterctl.InputError, match="is not an output"):
        adapterctl.export_onnx(trained.folder, out, force=True)


def test_a_merged_folder_whose_weights_were_edited(trained, tmp_path, out):
    adapterctl.merge(trained.folder, merged := tmp_path / "merged")
    edit_tensors(merged / "model.safetensors", lambda found: found["model.norm.weight"].add_(1))
    with pytest.raises(adapterctl.RefusedError, match="does not match its receipt"):
        adapterctl.export_onnx(merged, out)


def test_wrong_usage(built, trained, tmp_path, out):
    other = shutil.copytree(trained.folder, tmp_path / "other")
    for message, (given, options) in {
        "takes one adapter": ([trained.folder, other], {}),
        "Give an adapter": ([], {}),
        "exported alone": ([built.folder, other], {"swappable": True}),
        "must be one of float32": (other, {"dtype": "bf16"}),
        "int8 or int4": (other, {"quantize": "nf4"}),
    }.items():
        with pytest.raises(adapterctl.UsageError, match=message):
            adapterctl.export_onnx(given, out, **options)
