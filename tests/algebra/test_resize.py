import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.fits import Budget
from adapterctl.algebra.truncation import truncate
from tests.support.algebra import assert_computes, attach, least_error, updates_of
from tests.support.files import WEIGHTS, edit_json, edit_tensors, tensors_of
from tests.support.zoo import distance

SIZES = st.integers(1, 24)


@given(SIZES, SIZES, SIZES, SIZES, st.floats(0.2, 1), st.booleans())
def test_truncation_meets_eckart_and_young(outputs, inputs, rank, wanted, decay, is_repeated):
    random = np.random.default_rng(rank)
    up = (random.normal(size=(outputs, rank)) * decay ** np.arange(rank)).astype("f4")
    down = random.normal(size=(rank, inputs)).astype("f4")
    if is_repeated:  # As when an adapter is combined with itself.
        up, down = np.hstack([up, up]), np.vstack([down, -3 * down])
    dense = torch.tensor(-1.5 * up.astype("f8") @ down)
    fit = truncate(LowRank(down, up, -1.5), Budget(wanted))
    found = fit.update.scale * torch.tensor(fit.update.up.astype("f8") @ fit.update.down)
    least = pytest.approx(least_error(dense, wanted), rel=1e-4, abs=1e-6 * float(dense.norm()))
    assert fit.update.rank <= wanted
    assert float((found - dense).norm()) == least
    assert fit.lost**0.5 == least


@pytest.mark.parametrize("nearness", [1e-1, 1e-2, 1e-4, 0])
def test_the_difference_of_two_near_adapters_keeps_its_precision(nearness):
    random = np.random.default_rng(0)
    up, down, step = (
        random.normal(size=shape).astype("f4") for shape in ((60, 6), (6, 50), (60, 6))
    )
    ups, downs = np.hstack([up + np.float32(nearness) * step, -up]), np.vstack([down, down])
    fit = truncate(LowRank(downs, ups, 1), Budget(6))
    wanted = ups.astype("f8") @ downs
    missed = np.linalg.norm(fit.update.up.astype("f8") @ fit.update.down - wanted)
    assert missed < 1e-6 * np.linalg.norm(wanted) + 1e-10


def test_an_energy_gives_each_module_the_least_rank_that_keeps_it(llama, tmp_path, out):
    def fade(tensors):
        for number, key in enumerate(key for key in tensors if "lora_B" in key):
            tensors[key] *= (0.1 + 0.1 * number) ** torch.arange(12)

    folder = llama.train(tmp_path / "adapter", r=12, use_rslora=True).folder
    edit_tensors(folder / WEIGHTS, fade)
    result = adapterctl.resize(folder, out, energy=0.9)
    before, after, model = updates_of(folder), updates_of(out), llama.load()
    assert len({module.rank for module in result.modules}) > 3
    for module in result.modules:
        update = before[name := f"{module.name}.weight"]
        assert len(tensors_of(out)[f"base_model.model.{module.name}.lora_A.weight"]) == module.rank
        assert module.energy == pytest.approx(1 - distance(after[name], update) ** 2)
        assert (
            module.energy >= 0.9 > 1 - (least_error(update, module.rank - 1) / update.norm()) ** 2
        )
        model.get_parameter(name).data += after[name]
    assert_computes(llama, out, llama.logits(model))
    merged = llama.load(adapterctl.merge(out, tmp_path / "merged").output)
    assert distance(llama.logits(merged), llama.logits(model)) < 1e-5


def ia3(*targets, feedforward):
    return peft.IA3Config(target_modules=[*targets, feedforward], feedforward_modules=[feedforward])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", peft.LoraConfig(target_modules=["embed_tokens", "v_proj"], use_dora=True)),
        ("gpt2", peft.LoraConfig(target_modules=["c_proj"], use_dora=True, bias="lora_only")),
        ("qwen2", ia3("k_proj", "v_proj", feedforward="down_proj")),
        ("llama", peft.LoHaConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])),
    ],
)
def test_other_methods_become_lora_with_the_error_stated(tiny, family, config, tmp_path, out):
    trained = (base := tiny(family)).train(tmp_path / "adapter", config, size=0.1)
    assert adapterctl.resize(trained.folder, out, rank=32).error < 1e-4
    assert_computes(base, out, trained.logits)
    exact = updates_of(out)
    result = adapterctl.resize(trained.folder, small := tmp_path / "small", rank=3)
    found = updates_of(small)
    for module in result.modules:
        update = exact[name := f"{module.name}.weight"]
        assert module.error == pytest.approx(distance(found[name], update), rel=1e-3)
        assert module.error < 1.001 * least_error(update, 3) / update.norm()


def test_dora_is_resized_on_the_weights_that_it_was_trained_on(llama, tmp_path, out):
    folder = llama.train(tmp_path / "adapter", use_dora=True).folder
    (folder / "train.yaml").write_text("load_in_4bit: true\n")
    assert adapterctl.resize(folder, out, rank=32).trained_on.startswith("NF4")
    logits = [
        llama.logits(llama.load(adapterctl.merge(source, tmp_path / name).output))
        for name, source in {"from-dora": folder, "from-lora": out}.items()
    ]
    assert distance(*logits) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        peft.AdaLoraConfig(init_r=5, target_modules=["q_proj", "up_proj"], total_step=9),
        peft.LoraConfig(r=5, target_modules=["embed_tokens", "lm_head"], modules_to_save=["norm"]),
        peft.LoraConfig(r=5, target_modules=["v_proj"], trainable_token_indices=[9, 5]),
    ],
)
def test_the_rest_of_an_adapter_passes_through_with_no_base(llama, config, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", config, size=0.1)
    edit_json(trained.folder / "adapter_config.json", base_model_name_or_path=None)
    adapterctl.resize(trained.folder, out, energy=1)
    assert_computes(llama, out, trained.logits)


def test_a_classifier_keeps_its_head(tiny, tmp_path, out):
    base, kind = tiny("roberta"), transformers.RobertaForSequenceClassification
    model = base.load(model_class=kind, num_labels=3)
    trained = base.train(tmp_path / "adapter", model=model, task_type="SEQ_CLS")
    assert adapterctl.resize(trained.folder, out, rank=4).saved
    attached = attach(base.load(model_class=kind, num_labels=3), out)
    assert distance(base.logits(attached), trained.logits) < 1e-5


def test_each_expert_is_resized_by_itself(tiny, tmp_path, out):
    base, names = tiny("qwen3_moe"), ["gate_proj", "up_proj", "down_proj", "q_proj"]
    folder = base.train(tmp_path / "adapter", target_modules=names).folder
    result = adapterctl.resize(folder, out, rank=2)
    before, exact, found = (
        base.load(path and adapterctl.merge(path, f"{path}-merged").output).state_dict()
        for path in (None, folder, out)
    )
    name = "model.layers.1.mlp.experts.gate_up_proj"
    for old, wanted, new in zip(before[name], exact[name], found[name], strict=True):
        assert float((new - wanted).norm()) == pytest.approx(least_error(wanted - old, 2), rel=1e-3)
    assert result.rank == 2
    assert_computes(base, out, base.logits(base.load(f"{out}-merged")))
