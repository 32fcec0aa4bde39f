"""An adapter that lacks a part of what its config says was trained."""

import pytest
import torch

import adapterctl
from tests.merging.test_experts import per_expert_adapter
from tests.support.files import WEIGHTS, edit_json, edit_tensors, rename_tensors


def drop(folder, part):
    edit_tensors(folder / WEIGHTS, lambda found: {k: t for k, t in found.items() if part not in k})


@pytest.mark.parametrize(
    ("family", "settings", "lost", "named"),
    [
        ("llama", {}, "layers.1.", "5 modules .* model.layers.1.mlp.down_proj"),
        ("llama", {"target_modules": r".*\.(q|v)_proj"}, "v_proj", "2 modules"),
        ("llama", {"layers_to_transform": [1]}, "o_proj", "1 module "),
        ("gpt2", {}, "h.0.attn.c_attn", "transformer.h.0.attn.c_attn"),
        ("llama", {"modules_to_save": ["lm_head"]}, "lm_head", "modules_to_save has lm_head"),
    ],
)
def test_a_part_of_an_adapter_is_refused(family, settings, lost, named, tiny, tmp_path, out):
    folder = tiny(family).train(tmp_path / "adapter", **settings).folder
    assert adapterctl.inspect(folder, base=tiny(family).folder).problems == []
    drop(folder, lost)
    with pytest.raises(adapterctl.InputError, match=named):
        adapterctl.merge(folder, out)


def test_one_ranks_share_of_the_experts_is_refused(tiny, tmp_path, out):
    folder = per_expert_adapter(tiny("mixtral"), "mixtral", tmp_path / "adapter").folder
    drop(folder, "experts.2.")
    with pytest.raises(adapterctl.InputError, match=r"6 modules .*experts\.2\.w1"):
        adapterctl.merge(folder, out)


def test_a_gap_is_found_under_older_names_and_can_be_vouched_for(tiny, tmp_path, out):
    folder = tiny("qwen2_vl").train(tmp_path / "adapter").folder
    rename_tensors(folder / WEIGHTS, lambda key: key.replace("model.language_model", "model"))
    drop(folder, "layers.1.mlp")
    with pytest.raises(adapterctl.InputError, match=r"for: model\.layers\.1\.mlp\.down_proj\."):
        adapterctl.merge(folder, out)
    edit_json(folder / "adapter_config.json", exclude_modules=["model.layers.1.mlp.down_proj"])
    assert adapterctl.merge(folder, out).kept > 0.99


def test_a_tower_that_its_own_model_lacked_is_not_missed(tiny, tmp_path, out):
    folder = tiny("llava").train(tmp_path / "adapter", target_modules=["q_proj"]).folder
    drop(folder, "vision_tower")
    assert adapterctl.merge(folder, out, dry_run=True).tensors["updated"] == 2


def test_a_layer_that_the_model_lacks_is_left_out_only_if_it_never_trained(llama, tmp_path, out):
    def add_a_layer(up):
        name = "base_model.model.model.layers.1.self_attn.unused.lora_{}.weight"
        factors = {name.format("A"): torch.ones(4, 32), name.format("B"): torch.full((32, 4), up)}
        edit_tensors(trained.folder / WEIGHTS, lambda found: found | factors)

    trained = llama.train(tmp_path / "adapter")
    add_a_layer(0.1)
    with pytest.raises(adapterctl.InputError, match=r"unused\.weight is not in the base"):
        adapterctl.merge(trained.folder, out)
    add_a_layer(0.0)
    assert "Left out 1 module " in " ".join(llama.assert_merges(trained, out).notes)
