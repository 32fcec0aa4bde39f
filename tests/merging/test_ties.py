import pytest
import torch

import adapterctl
from tests.support.files import contents, edit_json, edit_tensors, read_json, tensors_of
from tests.support.zoo import Tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [9, 5]}, True),
        ({"trainable_token_indices": {"embed_tokens": [9], "lm_head": [5]}}, False),
        ({"save": {"save_embedding_layers": True}}, True),
    ],
    ids=str,
)
def test_weights_are_untied_exactly_when_they_differ(settings, tied, llama, tmp_path, out):
    llama.assert_merges(llama.train(tmp_path / "adapter", **settings), out)
    assert read_json(out / "config.json")["tie_word_embeddings"] == tied
    assert (HEAD in tensors_of(out)) != tied
    if tied:
        assert contents(out)["config.json"] == contents(llama.folder)["config.json"]


def test_lora_on_a_tied_head_leaves_the_embedding_alone(llama, tmp_path, out):
    adapterctl.merge(llama.train(tmp_path / "adapter", target_modules=["lm_head"]).folder, out)
    assert torch.equal(tensors_of(out)[EMBEDDING], tensors_of(llama.folder)[EMBEDDING])


def test_a_saved_copy_of_the_bases_embedding_costs_the_undo_nothing(llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", save={"save_embedding_layers": True})
    assert "replaced" not in adapterctl.merge(trained.folder, out).tensors


def test_trained_rows_are_exact_and_the_rest_untouched(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.bfloat16)
    trained = base.train(tmp_path / "adapter", trainable_token_indices=[9, 5])
    adapterctl.merge(trained.folder, out)
    (rows,) = (t for name, t in tensors_of(trained.folder).items() if "trainable_tokens" in name)
    wanted = tensors_of(base.folder)[EMBEDDING].clone()
    wanted[[9, 5]] = rows.bfloat16()
    assert torch.equal(tensors_of(out)[EMBEDDING], wanted)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q"]},
        {"trainable_token_indices": [9, 5]},
    ],
    ids=str,
)
def test_a_head_that_is_stored_apart_stays_apart_as_in_flan_t5(settings, tmp_path, out):
    base = Tiny("t5", tmp_path / "base")
    edit_json(base.folder / "config.json", tie_word_embeddings=False)
    head = {HEAD: torch.randn(72, 32, generator=torch.Generator().manual_seed(0))}
    edit_tensors(base.folder / "model.safetensors", lambda tensors: tensors.update(head))
    base.assert_merges(base.train(tmp_path / "adapter", **settings), out)


def test_a_grown_vocabulary_on_a_base_that_stores_both_names(tmp_path, out):
    base = Tiny("llama", tmp_path / "base")
    edit_tensors(
        base.folder / "model.safetensors", lambda t: t.update({HEAD: t[EMBEDDING].clone()})
    )
    model = base.load()
    model.resize_token_embeddings(80, mean_resizing=False)
    base.assert_merges(base.train(tmp_path / "adapter", model=model), out)
