import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

import adapterctl
from adapterctl import InputError, RefusedError
from adapterctl.algebra import differences
from adapterctl.algebra.fits import Budget
from adapterctl.algebra.sketching import Matrix, approximate
from tests.support.algebra import assert_computes, attach, least_error, updates_of
from tests.support.files import Matrices, edit_json, edit_tensors, layer, tensors_of
from tests.support.zoo import VOCABULARY, distance, shake

MODEL = "model.safetensors"


def planted(tmp_path, dtype, size, shapes=((300, 520), (700, 129))):
    """A base, and a copy with updates of rank 16 added. Returns those too."""
    base = Matrices(tmp_path / "base", dtype, shapes)
    updates = base.adapter(tmp_path / "planted", size, rank=16)
    shutil.copytree(base.folder, tuned := tmp_path / "tuned")
    edit_tensors(tuned / MODEL, lambda t: t | {n: (t[n] + u).to(dtype) for n, u in updates.items()})
    return base.folder, tuned, updates


@pytest.mark.parametrize("budget", [{"rank": 16}, {"rank": 40}, {"energy": 1}])
def test_a_planted_update_is_recovered(budget, tmp_path, out):
    base, tuned, updates = planted(tmp_path, torch.float32, 0.004)
    result = adapterctl.extract(tuned, out, base=base, **budget)
    found = updates_of(out)
    assert max(distance(found[name], update) for name, update in updates.items()) < 1e-4
    assert (result.rank, result.saved) == (budget.get("rank", 16), [])
    assert result.error < 1e-4


@pytest.mark.parametrize("size", [0.001, 0.004, 0.05])
def test_the_noise_of_rounding_is_told_apart_from_the_update(size, tmp_path, out):
    base, tuned, updates = planted(tmp_path, torch.bfloat16, size)
    result = adapterctl.extract(tuned, out, base=base, rank=16)
    before, after, found = tensors_of(base), tensors_of(tuned), updates_of(out)
    moved = {name: after[name].double() - before[name].double() for name in updates}

    def share(others):
        gaps = sum((moved[name] - others[name]).norm() ** 2 for name in moved)
        return float(gaps / sum(update.norm() ** 2 for update in moved.values()))

    assert result.energy == pytest.approx(1 - share(found), rel=1e-4)
    assert result.noise == pytest.approx(share(updates), rel=0.25)
    assert share(found) < share(updates)
    assert "rounding to bfloat16" in result.notes[0]


@pytest.mark.parametrize("power", [0, 0.3, 1, 2])
@pytest.mark.parametrize("budget", [Budget(8), Budget(energy=0.8)])
def test_the_sketch_is_near_the_best_on_any_spectrum(power, budget):
    random = np.random.default_rng(0)
    values = (random.normal(size=(260, 200)) / np.arange(1, 201) ** power).astype("f4")
    fit = approximate(Matrix.of(values), budget)
    error = np.linalg.norm(values - fit.update.up @ fit.update.down)
    assert error < 1.002 * least_error(torch.tensor(values), fit.update.rank)
    assert fit.lost == pytest.approx(error**2, rel=1e-3)
    assert fit.lost <= (1 - (budget.energy or 0)) * fit.energy


def test_a_large_matrix_is_never_in_memory(tmp_path, out, monkeypatch):
    base, tuned, updates = planted(tmp_path, torch.float32, 0.004, [(2000, 1000)])
    monkeypatch.setattr(differences, "_HELD_ELEMENTS", 1000)
    monkeypatch.setattr(differences, "_BAND_ELEMENTS", 1000)
    adapterctl.extract(tuned, tmp_path / "imports", base=base, rank=1)
    tracemalloc.start()
    adapterctl.extract(tuned, out, base=base, rank=16, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * (tuned / MODEL).stat().st_size
    assert all(distance(update, updates[name]) < 1e-4 for name, update in updates_of(out).items())


def tune(base, folder, model=None, only="", **save):
    model = model or base.load()
    shake([p for name, p in model.named_parameters() if only in name], 0.02, seed=3)
    model.save_pretrained(folder, **save)
    return base.logits(model)


@pytest.mark.parametrize(
    ("family", "only", "save"),
    [
        ("llama", "", {"max_shard_size": "20kB"}),
        ("llama", "norm", {}),
        ("qwen2", "", {}),
        ("gemma3", "", {}),
        ("gpt2", "", {}),
        ("t5", "", {}),
        ("bert", "", {}),
        ("whisper", "", {}),
        ("vit", "", {}),
        ("mixtral", "", {}),
        ("qwen3_moe", "experts", {"save_original_format": False}),
        ("gpt_oss", "experts.down_proj_", {}),
    ],
)
def test_at_full_rank_it_is_the_fine_tuned_model(tiny, family, only, save, tmp_path, out):
    wanted = tune(base := tiny(family), tmp_path / "tuned", only=only, **save)
    assert adapterctl.extract(tmp_path / "tuned", out, base=base.folder, rank=40).error < 1e-4
    assert_computes(base, out, wanted)
    merged = adapterctl.merge(out, tmp_path / "merged").output
    assert distance(base.logits(model := base.load(merged)), wanted) < 1e-5
    assert model.all_tied_weights_keys == base.load().all_tied_weights_keys


def test_added_tokens_come_whole_with_their_tokenizer(llama, tmp_path, out):
    def larger():
        (model := llama.load()).resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
        return model

    wanted = tune(llama, tuned := tmp_path / "tuned", larger())
    (tuned / "added_tokens.json").write_text(json.dumps({"<tool>": VOCABULARY + 1}))
    result = adapterctl.extract(tuned, out, base=llama.folder, rank=32)
    assert {"model.embed_tokens.weight", "lm_head.weight"} < set(result.saved)
    assert_computes(llama, out, wanted, larger())
    adapterctl.merge(out, merged := tmp_path / "merged")
    assert (merged / "added_tokens.json").is_file()
    assert distance(llama.logits(llama.load(merged)), wanted) < 1e-5


def test_a_new_head_is_saved_with_its_labels(tiny, tmp_path, out):
    base, kind = tiny("roberta"), transformers.RobertaForSequenceClassification
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    wanted = tune(base, tmp_path / "tuned", base.load(model_class=kind, **labels))
    adapterctl.extract(tmp_path / "tuned", out, base=base.folder, rank=32)
    assert distance(base.logits(attach(base.load(model_class=kind, **labels), out)), wanted) < 1e-4
    merged = base.load(adapterctl.merge(out, tmp_path / "merged").output, kind)
    assert merged.config.id2label[1] == "maybe"


def test_saving_in_a_narrower_type_is_no_change(llama, registry, tmp_path, out):
    model = llama.load().bfloat16()
    model.save_pretrained(tuned := tmp_path / "tuned")
    with pytest.raises(InputError, match="there is no update"):
        adapterctl.extract(tuned, out, base=llama.folder, rank=4)
    tune(llama, tuned, model, only=layer())
    result = adapterctl.extract(tuned, out, base=llama.folder, rank=4, register="taken")
    assert ([module.name for module in result.modules], result.saved) == ([layer()], [])
    assert registry.show("taken").digest == result.digest


@pytest.mark.parametrize(
    ("settings", "change", "error", "message"),
    [
        ({"rms_norm_eps": 0.1}, None, RefusedError, "rms_norm_eps is 0.1"),
        ({"quantization_config": {"quant_method": "awq"}}, None, InputError, "is quantised"),
        ({}, lambda weight: weight / 0, InputError, "q_proj.weight holds NaN"),
        ({}, lambda weight: weight[:8], RefusedError, r"q_proj.weight is \[8, 32\]"),
    ],
)
def test_what_no_adapter_can_hold_is_refused(
    llama, settings, change, error, message, tmp_path, out
):
    tune(llama, tuned := tmp_path / "tuned")
    edit_json(tuned / "config.json", **settings)
    if change:
        name = f"{layer()}.weight"
        edit_tensors(tuned / MODEL, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(error, match=message):
        adapterctl.extract(tuned, out, base=llama.folder, rank=4)
    assert not out.exists()
