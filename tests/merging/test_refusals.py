"""Bad input gives one error that names every cause, and writes nothing."""

import json
import shutil

import pytest
import torch

import adapterctl
from tests.support.files import WEIGHTS, Matrices, edit_json, edit_tensors, layer

PREFIX = "base_model.model."


@pytest.fixture
def refusal(out):
    def attempt(adapters, kind=adapterctl.InputError, **options):
        before = set(out.parent.iterdir())
        with pytest.raises(kind) as caught:
            adapterctl.merge(adapters, out, **options)
        assert set(out.parent.iterdir()) == before
        return str(caught.value)

    return attempt


def test_every_problem_is_listed_at_once(llama, tmp_path, refusal):
    adapter = llama.train(tmp_path / "adapter").folder

    def spoil(tensors):
        for part in ("lora_A", "lora_B"):
            name = f"{PREFIX}{layer(0)}.{part}.weight"
            tensors[name.replace("q_proj", "z_proj")] = tensors.pop(name)
        tensors[f"{PREFIX}{layer(1)}.lora_A.weight"] = torch.ones(4, 25)
        tensors[f"{PREFIX}{layer(0, 'v_proj')}.lora_B.weight"][3, 3] = float("nan")
        del tensors[f"{PREFIX}{layer(1, 'v_proj')}.lora_B.weight"]

    edit_tensors(adapter / WEIGHTS, spoil)
    for base_option in ({}, {"base": llama.folder}):
        message = refusal(adapter, **base_option)
        assert f"{layer(0, 'z_proj')}.weight is not in the base. The nearest is" in message
        assert "[32, 25] in the adapter and [32, 32] in the base" in message
        assert f"{layer(0, 'v_proj')}.lora_B.weight holds NaN" in message
        assert f"{layer(1, 'v_proj')}: has lora_A.weight but no lora_B.weight" in message


def test_a_base_whose_tensors_contradict_its_config(tiny, tmp_path, refusal):
    adapter = tiny("mixtral").train(tmp_path / "adapter").folder
    base = shutil.copytree(tiny("mixtral").folder, tmp_path / "base")
    edit_tensors(
        base / "model.safetensors", lambda t: t.update({f"{layer()}.weight": torch.ones(40, 32)})
    )
    assert "the config implies [32, 32]" in refusal(adapter, base=base)


def test_a_truncated_base_and_adapter_are_both_named(matrices, adapter, refusal):
    for path in (matrices.folder / "model.safetensors", adapter / WEIGHTS):
        path.write_bytes(path.read_bytes()[:-10])
    message = refusal(adapter, base=matrices.folder)
    assert "base/model.safetensors is truncated" in message
    assert f"{WEIGHTS} is truncated" in message


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_base_that_is_not_finite(value, matrices, adapter, refusal):
    def spoil(tensors):
        for name in matrices.weights:
            tensors[name][-1, -1] = value

    edit_tensors(matrices.folder / "model.safetensors", spoil)
    message = refusal(adapter)
    assert all(f"{name} holds NaN or infinity" in message for name in matrices.weights)


@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_an_update_that_overflows_float16(rounding, tmp_path, refusal):
    Matrices(tmp_path / "base", torch.float16).adapter(tmp_path / "adapter", size=2e6)
    assert "overflows float16" in refusal(tmp_path / "adapter", rounding=rounding)


def test_an_untouched_tensor_that_overflows_float16(matrices, adapter, refusal):
    edit_tensors(matrices.folder / "model.safetensors", lambda t: t["model.norm.weight"].fill_(1e5))
    assert "model.norm.weight overflows float16" in refusal(adapter, dtype="float16")


def test_an_adapter_is_never_merged_twice(matrices, adapter, tmp_path, refusal):
    matrices.adapter(tmp_path / "other", seed=2)
    adapterctl.merge(adapter, tmp_path / "once")
    adapterctl.merge(tmp_path / "other", tmp_path / "both", base=tmp_path / "once")
    copy = shutil.copytree(adapter, tmp_path / "checkpoint-500")
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    for base in ("once", "both"):
        message = refusal(copy, adapterctl.RefusedError, base=tmp_path / base)
        assert f"{base}/.adapterctl/receipt.json" in message
    assert "twice" in refusal([adapter, copy], adapterctl.UsageError)


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8", "mxfp4"])
def test_a_quantised_base(method, matrices, adapter, refusal):
    edit_json(matrices.folder / "config.json", quantization_config={"quant_method": method})
    assert f"is quantised ({method})" in refusal(adapter)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_packed_weights_with_no_word_in_the_config(dtype, matrices, adapter, refusal):
    packed = {name: weight.to(dtype) for name, weight in matrices.weights.items()}
    edit_tensors(matrices.folder / "model.safetensors", lambda t: t.update(packed))
    assert "only float32, float16 and bfloat16 merge" in refusal(adapter)


@pytest.mark.parametrize("shard", ["../model.safetensors", "/etc/hostname", "a\\..\\..\\b", "C:x"])
def test_an_index_that_points_outside_its_folder(shard, matrices, adapter, refusal):
    (matrices.folder / "model.safetensors").rename(matrices.folder.parent / "model.safetensors")
    index = {"weight_map": dict.fromkeys(matrices.weights, shard)}
    (matrices.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "points outside its folder" in refusal(adapter)


def test_a_base_that_has_moved_names_the_flag(matrices, adapter, refusal):
    shutil.rmtree(matrices.folder)
    assert "--base" in refusal(adapter)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1, 2]},
        {"weights": [float("nan")]},
        {"weights": [0]},
        {"dtype": "int8"},
        {"max_shard_size": "five"},
        {"rounding": "up"},
        {"threads": 0},
    ],
)
def test_senseless_arguments(options, adapter, refusal):
    assert refusal(adapter, adapterctl.UsageError, **options)
