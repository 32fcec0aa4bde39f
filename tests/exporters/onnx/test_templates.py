"""The graph cache, and the mapping that fills a cached graph with weights."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl import cache
from adapterctl.exporters.onnx import templates
from adapterctl.exporters.onnx.capture import mapping
from adapterctl.exporters.onnx.weights import arranging
from adapterctl.exporters.onnx.weights.recipes import Part, Recipe
from tests.support import graphs
from tests.support.files import contents, edit_tensors
from tests.support.graphs import BUILT, gap
from tests.support.zoo import VOCABULARY, Tiny

IMPORTS = """
import sys, adapterctl
print(adapterctl.export_onnx(*sys.argv[1:], verify=False).cached)
print(*{"torch", "transformers", "peft", "onnx", "onnx_ir", "onnxruntime"} & sys.modules.keys())
"""


def test_the_next_adapter_needs_no_exporter(built, trained, tmp_path, out):
    adapterctl.export_onnx(trained.folder, tmp_path / "first", verify=False)
    other = built.train(tmp_path / "other", seed=3, r=2, target_modules=["k_proj", "gate_proj"])
    done = subprocess.run([sys.executable, "-c", IMPORTS, other.folder, out], capture_output=True)
    assert done.stdout.split() == [b"True"]
    assert gap(graphs.logits(out), other.logits) < 1e-5


def test_zero_biases_and_equal_norms_are_there_for_the_next_adapter(tmp_path, out):
    def as_new(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 1:
                tensor.fill_("norm" in name)

    base = Tiny("qwen2", tmp_path / "base", intermediate_size=48, **BUILT)
    edit_tensors(base.folder / "model.safetensors", as_new)
    first = base.train(tmp_path / "first").folder
    said = []
    options = {"verify": False, "on_step": said.append}
    assert not adapterctl.export_onnx(first, tmp_path / "graph", **options).cached
    second = base.train(tmp_path / "second", bias="all", modules_to_save=["input_layernorm"])
    assert adapterctl.export_onnx(second.folder, out, **options).cached
    assert [line.partition(".")[0] for line in said] == ["Tracing Qwen2ForCausalLM"]
    assert gap(graphs.logits(out), second.logits) < 1e-5


def test_new_tying_or_shapes_are_traced_again(tmp_path):
    base = Tiny("llama", tmp_path / "base", intermediate_size=56, **BUILT)
    torch.manual_seed(0)
    (grown := base.load()).resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    runs = {
        "plain": {},
        "untied": {"target_modules": ["lm_head"]},
        "grown": {"model": grown, "save": {"save_embedding_layers": True}},
    }
    for name, settings in runs.items():
        trained = base.train(tmp_path / name, **settings)
        assert not adapterctl.export_onnx(trained.folder, out := tmp_path / f"{name}.out").cached
        assert gap(graphs.logits(out), trained.logits) < 1e-5
    with pytest.raises(adapterctl.InputError, match=r"resizes .* without --swappable"):
        adapterctl.export_onnx(tmp_path / "grown", tmp_path / "no", swappable=True)


def test_a_damaged_cache_is_traced_again_to_the_same_bytes(trained, tmp_path, out):
    adapterctl.export_onnx(trained.folder, first := tmp_path / "first", verify=False)
    for path in cache.folder("graphs").iterdir():
        if not path.suffix and b"GroupQueryAttention" in (data := path.read_bytes()):
            path.write_bytes(data[:-1])
    assert not adapterctl.export_onnx(trained.folder, out, verify=False, threads=3).cached
    assert contents(out) == contents(first)


def test_the_oldest_graphs_make_way_for_new_ones(trained, tmp_path, monkeypatch, out):
    monkeypatch.setenv("ADAPTERCTL_CACHE", str(tmp_path / "cache"))
    cache.folder("graphs").mkdir(parents=True)
    for age, name in enumerate(["older", "old"]):
        with (path := cache.folder("graphs") / name).open("wb") as file:
            file.truncate(templates.CACHE_BYTES // 2)
        os.utime(path, (age, age))
    adapterctl.export_onnx(trained.folder, out, verify=False)
    assert [path.name for path in cache.folder("graphs").glob("old*")] == ["old"]
    assert adapterctl.export_onnx(trained.folder, out, verify=False, force=True).cached


def test_a_mapping_that_misses_the_exporters_bytes_is_never_cached(tmp_path, monkeypatch, out):
    def with_k_and_v_exchanged(*arguments):
        found = discover(*arguments)
        name = next(name for name, recipe in found.items() if len(recipe.parts) == 3)
        q, k, v = found[name].parts
        return found | {name: dataclasses.replace(found[name], parts=(q, v, k))}

    base, discover = (
        Tiny("llama", tmp_path / "base", intermediate_size=24, **BUILT),
        mapping.discover,
    )
    adapter = base.train(tmp_path / "adapter").folder
    with monkeypatch.context() as patch:
        patch.setattr(mapping, "discover", with_k_and_v_exchanged)
        with pytest.raises(adapterctl.RefusedError, match="qkv_proj"):
            adapterctl.export_onnx(adapter, out, verify=False)
    assert not adapterctl.export_onnx(adapter, out, verify=False).cached


@given(
    heights=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    columns=st.integers(1, 20),
    tile=st.integers(1, 30),
    slab=st.integers(1, 4000),
    transposed=st.booleans(),
)
def test_any_slabs_and_tiles_give_numpys_arrangement(
    heights, columns, tile, slab, transposed, monkeypatch
):
    monkeypatch.setattr(arranging, "SLAB_BYTES", slab)
    random = np.random.default_rng(0)
    values = {str(n): random.random((h + 2, columns), np.float32) for n, h in enumerate(heights)}
    parts = tuple(Part(name, 1, len(found) - 1) for name, found in values.items())
    recipe = Recipe("F32", (sum(heights), columns), parts, transposed, shift=1)

    def tiles(_):
        for found in values.values():
            yield from np.split(found[1:-1], range(tile, len(found) - 2, tile))

    wanted = np.vstack([found[1:-1] for found in values.values()]) + 1
    wanted = wanted.T if transposed else wanted
    assert (
        b"".join(chunk.tobytes() for chunk in arranging.chunks(recipe, tiles)) == wanted.tobytes()
    )
    assert np.array_equal(arranging.whole(recipe, tiles), wanted)
