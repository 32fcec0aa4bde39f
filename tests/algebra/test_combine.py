import json
import shutil

import numpy as np
import peft
import pytest
import torch
from peft.utils import merge_utils

import adapterctl
from adapterctl import InputError, RefusedError, UsageError
from adapterctl.adapters.updates import LowRank
from adapterctl.algebra.pruning import Pruning
from adapterctl.checkpoints.layout import Place
from tests.support.algebra import assert_computes, least_error, updates_of
from tests.support.files import (
    WEIGHTS,
    Matrices,
    contents,
    edit_json,
    edit_tensors,
    read_json,
    rename_tensors,
    run_cli,
    tensors_of,
)
from tests.support.zoo import VOCABULARY, distance

CONFIG = "adapter_config.json"
PATTERNS = {"rank_pattern": {"q_proj": 2, "1.mlp.up_proj": 7}, "alpha_pattern": {"v_proj": 13}}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BIASED = {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}


def train_each(base, tmp_path, *settings):
    return [
        base.train(tmp_path / f"in-{n}", seed=n + 1, **s).folder for n, s in enumerate(settings)
    ]


def test_the_sum_is_that_of_float64_and_needs_no_base(llama, tmp_path, out):
    folders = train_each(
        llama,
        tmp_path,
        PATTERNS | {"use_rslora": True},
        {"r": 9, "target_modules": ["q_proj", "k_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*0\.mlp\.(up|gate)_proj"},
    )
    for folder in folders:
        edit_json(folder / CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    weights = [0.7, -1.3, 2]
    result = adapterctl.combine(folders, out, weights=weights)
    wanted = {}
    for folder, weight in zip(folders, weights, strict=True):
        for name, update in updates_of(folder).items():
            wanted[name] = wanted.get(name, 0) + weight * update
    found = updates_of(out)
    assert found.keys() == wanted.keys()
    assert max(distance(found[name], wanted[name]) for name in wanted) < 1e-6
    assert (result.error, result.rank) == (0, 11)
    assert result.parameters == sum(t.numel() for f in folders for t in tensors_of(f).values())
    model = llama.load().double()
    for name, update in wanted.items():
        model.get_parameter(name).data += update
    assert_computes(llama, out, llama.logits(model), tolerance=1e-5)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("gpt2", {}, {"r": 2, "target_modules": ["c_attn"]}),
        ("wav2vec2", {}, {"r": 2}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"]}, {"target_modules": ["lm_head"]}),
        ("llama", {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora", "r": 2}),
        ("llama", {"modules_to_save": ["lm_head"]}, {"modules_to_save": ["input_layernorm"]}),
        ("llama", {"trainable_token_indices": [9, 5]}, {"trainable_token_indices": [11]}),
        ("qwen2", BIASED, BIASED),
        ("qwen2", BIASED, {}),
        ("qwen2", {"bias": "all"}, {}),
        ("mixtral", {"target_parameters": EXPERTS}, {"target_parameters": EXPERTS[1:], "r": 2}),
        ("gpt_oss", {"target_parameters": EXPERTS[:1]}, {"target_parameters": EXPERTS}),
    ],
)
def test_peft_loads_it_as_the_weighted_merge(tiny, family, first, second, tmp_path, out):
    base = tiny(family)
    folders = train_each(base, tmp_path, first, second)
    adapterctl.combine(folders, out, weights=[0.6, -0.8])
    adapterctl.merge(folders, merged := tmp_path / "merged", weights=[0.6, -0.8])
    assert_computes(base, out, base.logits(base.load(merged)))
    assert adapterctl.inspect(out, base=base.folder).mergeable


@pytest.mark.parametrize(
    "settings", [PATTERNS | {"use_rslora": True}, {"use_dora": True}, BIASED | {"bias": "all"}]
)
def test_one_adapter_at_weight_one_is_itself(tiny, settings, tmp_path, out):
    trained = (base := tiny("qwen2")).train(tmp_path / "adapter", **settings)
    assert (
        adapterctl.combine(trained.folder, out).digest == adapterctl.inspect(trained.folder).digest
    )
    assert_computes(base, out, trained.logits, tolerance=1e-6)


def test_names_that_are_spelt_differently_meet_in_one_module(llama, tmp_path, out):
    folders = train_each(llama, tmp_path, {}, {})
    wanted = [updates_of(folder) for folder in folders]
    rename_tensors(folders[1] / WEIGHTS, lambda name: name.replace("model.layers", "layers"))
    assert adapterctl.diff(*folders).modules[0].status == "differs"
    adapterctl.combine(folders, out)
    assert all(distance(u, wanted[0][n] + wanted[1][n]) < 1e-6 for n, u in updates_of(out).items())


@pytest.mark.parametrize(("settings", "rank"), [({}, 4), ({}, None), ({"use_dora": True}, None)])
def test_a_wrong_prefix_in_a_lone_adapter_is_repaired(llama, settings, rank, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", **settings)
    rename_tensors(trained.folder / WEIGHTS, lambda name: name.replace("model.layers", "layers"))
    adapterctl.combine(trained.folder, out, rank=rank)
    assert_computes(llama, out, trained.logits)


def test_names_are_checked_against_a_base_on_the_hub_without_its_weights(llama, hub, tmp_path, out):
    trained = llama.train(tmp_path / "adapter")
    edit_json(trained.folder / CONFIG, base_model_name_or_path="org/base")
    arguments = ("resize", trained.folder, "-o", out, "--rank", "4", "--force", "--json")
    assert json.loads(run_cli(*arguments, env=hub.env).stdout)["notes"] == []
    assert not list((tmp_path / "machine").rglob("*.safetensors"))
    edit_json(trained.folder / CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    assert "--base" in adapterctl.resize(trained.folder, out, rank=4, force=True).notes[0]


def test_a_rank_compresses_the_sum_as_well_as_can_be(pair, out):
    result = adapterctl.combine(list(pair), out, weights=[1, -2], rank=4)
    first, second = pair.values()
    for (name, found), module in zip(updates_of(out).items(), result.modules, strict=True):
        wanted = first[name] - 2 * second[name]
        assert float((found - wanted).norm()) == pytest.approx(least_error(wanted, 4), rel=1e-5)
        assert module.error == pytest.approx(distance(found, wanted), rel=1e-5)


def test_an_adapter_less_itself_is_zero(pair, out):
    folder = next(iter(pair))
    adapterctl.combine([folder, folder], out, weights=[1, -1], rank=4)
    assert all(u.norm() < 1e-7 * pair[folder][name].norm() for name, u in updates_of(out).items())


def test_ties_acts_on_the_updates_and_a_subtracted_one_votes_negated(pair, out):
    result = adapterctl.combine(
        list(pair), out, method="ties", weights=[1, -2], density=0.3, rank=40
    )
    first, second = pair.values()
    for name, found in updates_of(out).items():
        wanted = merge_utils.ties([first[name], -second[name]], torch.tensor([1.0, 2.0]), 0.3)
        assert distance(found, wanted) < 1e-4
    assert result.error < 1e-4


@pytest.mark.parametrize("density", [1e-4, 0.2, 0.9])
def test_ties_of_many_is_pefts(density):
    random = np.random.default_rng(0)
    downs, ups = (random.standard_normal((20, *shape), "f4") for shape in ((5, 30), (40, 5)))
    weights = random.uniform(0.1, 3, 20).tolist()
    updates = [(w, LowRank(a, b, 1.0)) for w, a, b in zip(weights, downs, ups, strict=True)]
    found = Pruning("ties", density, 0)(Place("weight"), updates)
    wanted = merge_utils.ties(list(torch.tensor(ups @ downs)), torch.tensor(weights), density)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("budget", [{}, {"rank": 2}, {"energy": 0.9}])
def test_an_adapter_less_its_copy_is_nothing(budget, pair, tmp_path, out):
    twin = shutil.copytree(first := next(iter(pair)), tmp_path / "twin")
    result = adapterctl.combine([first, twin], out, weights=[1, -1], **budget)
    assert max(update.abs().max() for update in updates_of(out).values()) < 1e-7
    assert "The updates cancel out." in result.notes or not budget


def test_dare_drops_and_rescales_by_its_seed_alone(pair, tmp_path):
    state, runs = torch.get_rng_state(), {"x": (1, 1), "y": (1, 3), "z": (2, 1)}
    for name, (seed, threads) in runs.items():
        options = {"seed": seed, "threads": threads, "density": 0.25, "rank": 40}
        adapterctl.combine(list(pair), tmp_path / name, method="dare", **options)
    assert contents(tmp_path / "x") == contents(tmp_path / "y") != contents(tmp_path / "z")
    assert torch.equal(state, torch.get_rng_state())
    name, found = next(iter(updates_of(tmp_path / "x").items()))
    a, b = (4 * updates[name] for updates in pair.values())
    gaps = torch.stack([found, found - a, found - b, found - a - b]).abs()
    assert gaps.min(0).values.max() < 1e-3 * a.std()
    assert (gaps.argmin(0) == 0).float().mean() == pytest.approx(0.75**2, abs=0.04)


def test_dora_has_no_exact_sum_but_a_nearest_one(llama, tmp_path, out):
    folders = train_each(llama, tmp_path, {"use_dora": True}, {})
    with pytest.raises(RefusedError, match=r"in-0 is DoRA(.|\n)*--rank"):
        adapterctl.combine(folders, out)
    adapterctl.combine(folders, out, rank=32)
    adapterctl.merge(folders, tmp_path / "merged")
    assert_computes(llama, out, llama.logits(llama.load(tmp_path / "merged")))


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"modules_to_save": ["lm_head"]}, {"modules_to_save": ["lm_head"]}, "different values"),
        ({"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}, "a saved module"),
        ({"trainable_token_indices": [5, 9]}, {"trainable_token_indices": [9]}, "token 9"),
        ({"trainable_token_indices": [5]}, {"target_modules": ["embed_tokens"]}, "trained tokens"),
    ],
)
def test_what_clashes_is_refused_by_name(llama, first, second, reason, tmp_path, out):
    with pytest.raises(RefusedError, match=rf"(lm_head|embed_tokens)\.weight: .*{reason}"):
        adapterctl.combine(train_each(llama, tmp_path, first, second), out)
    assert not out.exists()


def test_a_larger_vocabulary_is_kept_unless_another_updates_the_old_one(llama, tmp_path, out):
    def larger():
        torch.manual_seed(0)
        (model := llama.load()).resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        return model

    grown = llama.train(tmp_path / "grown", model=larger(), save={"save_embedding_layers": True})
    plain, head = train_each(llama, tmp_path, {"r": 2}, {"target_modules": ["lm_head"]})
    with pytest.raises(RefusedError, match="differ in its shape"):
        adapterctl.combine([grown.folder, head], out)
    adapterctl.combine([grown.folder, plain], out)
    adapterctl.merge([grown.folder, plain], tmp_path / "merged")
    assert_computes(llama, out, llama.logits(llama.load(tmp_path / "merged")), larger())


def test_bases_are_compared_by_content(pair, matrices, tmp_path, out):
    first, second = pair
    other = Matrices(tmp_path / "other", shapes=((40, 64), (72, 24)), scale=0.03).folder
    edit_json(second / CONFIG, base_model_name_or_path=str(other))
    for base in (None, matrices.folder):
        with pytest.raises(RefusedError, match="were trained on different bases"):
            adapterctl.combine([first, second], out, base=base)
    edit_json(second / CONFIG, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(RefusedError, match=r"record different bases(.|\n)*--base"):
        adapterctl.combine([first, second], out)
    adapterctl.combine([first, second], out, base=matrices.folder)
    shutil.copytree(matrices.folder, tmp_path / "gone")
    assert adapterctl.combine([first, second], out, force=True).base == str(matrices.folder)
    assert adapterctl.verify(out).files_checked == 2


def test_versions_on_one_path_whose_weights_changed_are_refused(pair, matrices, registry, out):
    first, second = pair
    registry.add(first, "a")
    shutil.rmtree(matrices.folder)
    Matrices(matrices.folder, shapes=((40, 64), (72, 24)), scale=0.03)
    registry.add(second, "b")
    assert adapterctl.diff("a", "b").same_base is False
    with pytest.raises(RefusedError, match="different bases"):
        adapterctl.combine(["a", "b"], out)
    with pytest.raises(RefusedError, match="different weights"):
        adapterctl.resize("a", out, rank=2, register="small")


def test_a_registered_sum_has_its_parents_and_their_quantisation(pair, registry, out):
    first, second = pair
    parent = registry.add(first, "a", trained_on="fp4", block_size=128)
    with pytest.raises(UsageError):
        adapterctl.combine(["a", second], out, register="not a name")
    assert not out.exists()
    assert adapterctl.combine(["a", second], out, register="both").registered == "both:1"
    child = registry.show("both")
    parents = [(p.digest, p.reference) for p in child.parents]
    assert parents == [(parent.digest, "a:1"), (adapterctl.inspect(second).digest, None)]
    assert (child.base, child.quantization) == (parent.base, parent.quantization)
    registry.add(second, "b", trained_on="none")
    with pytest.raises(RefusedError, match="--trained-on"):
        adapterctl.combine(["a", "b"], out, force=True)
    assert adapterctl.combine(["a", "b"], out, force=True, trained_on="none").trained_on == "none"


def test_tokenizers_may_differ_in_padding_but_not_in_meaning(pair, out):
    def save(folder, added, **settings):
        tokens = {str(n): {"content": token} for n, token in added.items()}
        settings = {"added_tokens_decoder": tokens, "chat_template": "T"} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    first, second = pair
    save(first, {1: "<a>"}, padding_side="left")
    save(second, {1: "<a>", 2: "<b>"})
    (first / "generation_config.json").write_text('{"top_k": 3}')
    assert "generation_config.json" in adapterctl.combine([first, second], out).files
    assert "2" in read_json(out / "tokenizer_config.json")["added_tokens_decoder"]
    save(first, {2: "<c>"}, chat_template="U")
    with pytest.raises(RefusedError, match=r"token 2(.|\n)*chat template"):
        adapterctl.combine([first, second], out, force=True)
    adapterctl.combine([first, second], out, force=True, tokenizer_from=1)
    assert read_json(out / "tokenizer_config.json")["chat_template"] == "U"


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1]},
        {"weights": [1, float("nan")]},
        {"weights": [1, 1e300]},
        {"weights": [1, -1e-50]},
        {"rank": 0},
        {"rank": 2, "energy": 0.5},
        {"energy": 90},
        {"density": 0.5},
        {"method": "ties", "density": 0},
        {"method": "ties", "seed": 1},
        {"tokenizer_from": 3},
    ],
)
def test_senseless_options_are_refused(pair, options, out):
    with pytest.raises(UsageError):
        adapterctl.combine(list(pair), out, **options)


def test_inputs_that_have_no_sum_are_named(pair, llama, tmp_path, out):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    prompt = llama.train(tmp_path / "prompt", config).folder
    with pytest.raises(InputError, match="prompt: PROMPT_TUNING"):
        adapterctl.combine([*pair, prompt], out)
    edit_tensors(next(iter(pair)) / WEIGHTS, lambda found: found[max(found)].fill_(1e37))
    with pytest.raises(InputError, match="overflows"):
        adapterctl.combine(list(pair), out, weights=[1e6, 1])
    with pytest.raises(InputError, match="is the input"):
        adapterctl.combine(list(pair), next(iter(pair)), force=True)


def test_force_does_not_replace_a_base_that_went_unread(pair, tmp_path):
    first, second = pair
    adapterctl.merge(first, base := tmp_path / "merged")
    edit_json(second / CONFIG, base_model_name_or_path=str(base))
    with pytest.raises(InputError, match="is the input"):
        adapterctl.resize(second, base, rank=2, force=True)


def test_the_command_imports_no_torch(pair, out):
    arguments = ("combine", *pair, "-o", out, "--weights", "-1,2", "--energy", "0.9")
    done = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "worst modules" in done.stdout
    assert "numpy" in done.stderr
    assert " torch" not in done.stderr
