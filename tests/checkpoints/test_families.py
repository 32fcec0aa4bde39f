"""The table of families, against what transformers says of each class."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as tf
from transformers.core_model_loading import revert_weight_conversion

from adapterctl.checkpoints.architectures import describe
from adapterctl.checkpoints.checkpoint import Checkpoint, Shard, open_checkpoint
from adapterctl.checkpoints.families import FAMILIES
from adapterctl.checkpoints.layout import Role
from adapterctl.checkpoints.recognising import recognise
from adapterctl.checkpoints.tensors import Tensor
from tests.support import zoo
from tests.support.files import run_cli

SETTINGS = {
    **{name: zoo.FAMILIES[name].settings for name in ("gpt2", "t5", "whisper", "vit")},
    "distilbert": zoo.OTHER_FAMILIES["distilbert"].settings,
    "gpt_neo": {"vocab_size": 72, "hidden_size": 32, "num_layers": 2, "num_heads": 4}
    | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 64},
}
PRETRAINED = {"vit": "ViTModel", "bert": "BertForPreTraining"} | {
    name: FAMILIES[name].heads[0].architecture.replace("Model", "ForMaskedLM")
    for name in ("distilbert", "roberta", "xlm-roberta")
}


def outline(folder, config, shapes):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: Tensor("F32", tuple(shape), folder) for name, shape in shapes.items()}
    return Checkpoint(
        "base", folder, config, {"": Shard(folder, None, tensors, None)}, None, [], []
    )


def saved(name, **changes):
    """The config and shapes that save_pretrained writes, less the setting for ties."""
    kind = getattr(tf, PRETRAINED.get(name, FAMILIES[name].heads[0].architecture))
    settings = SETTINGS.get(name, zoo.FAMILIES["qwen2"].settings) | changes
    with torch.device("meta"):
        model = kind(kind.config_class(**settings, architectures=[kind.__name__]))
    state = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    config = json.loads(model.config.to_json_string())
    config.pop("tie_word_embeddings", None)
    return config | changes, {n: t.shape for n, t in revert_weight_conversion(model, state).items()}


def assert_agrees(base, role, names=()):
    found, asked = recognise(base, role, names), describe(base, role, list(names), False)
    assert found.parameters == asked.parameters
    assert found == asked


@pytest.mark.parametrize("name", FAMILIES)
def test_every_class_is_as_transformers_builds_it(name, tmp_path):
    family = FAMILIES[name]
    base = outline(tmp_path, *saved(name))
    for head in family.heads:
        assert_agrees(base, Role(head.task))
        by_class = recognise(base, Role(None, head.architecture), [])
        assert replace(by_class, role=Role(head.task)) == recognise(base, Role(head.task), [])
    if family.heads[0].generates:
        base = outline(tmp_path, *saved(name, tie_word_embeddings=not family.tied))
        assert_agrees(base, Role())


@pytest.mark.parametrize(
    ("name", "task", "leftovers"),
    [
        ("gpt2", "CAUSAL_LM", ["h.0.attn.bias", "h.0.attn.masked_bias"]),
        ("gpt2", "SEQ_CLS", ["lm_head.weight"]),
        ("gpt_neox", "CAUSAL_LM", ["layers.0.attention.rotary_emb.inv_freq"]),
        ("bert", "TOKEN_CLS", ["embeddings.position_ids"]),
        ("t5", "SEQ_2_SEQ_LM", ["decoder.block.0.EncDecAttention.relative_attention_bias.weight"]),
    ],
)
def test_old_checkpoints_with_no_prefix_and_with_leftovers(name, task, leftovers, tmp_path):
    config, shapes = saved(name)
    shapes = {
        n.removeprefix(FAMILIES[name].body).replace("Norm.weight", "Norm.gamma"): shape
        for n, shape in shapes.items()
        if not n.startswith("cls.")
    }
    assert_agrees(outline(tmp_path, config, shapes | dict.fromkeys(leftovers, (1, 8))), Role(task))


def test_the_names_of_transformers_4_are_placed(tmp_path):
    names = ["vit.encoder.layer.1.attention.attention.query.weight"]
    assert_agrees(outline(tmp_path, *saved("vit")), Role("SEQ_CLS"), names)


@pytest.mark.parametrize(
    ("changes", "extra", "names"),
    [
        ({"num_hidden_layers": 1}, {}, []),
        ({"vocab_size": 70}, {}, []),
        ({"architectures": ["OtherForCausalLM"]}, {}, []),
        ({}, {"model.projector.weight": (4, 4)}, []),
        ({}, {"model.layers.0.mlp.up_proj.weight_scale_inv": (1, 1)}, []),
        ({}, {}, ["model.layers.0.mlp.experts.*"]),
    ],
)
def test_anything_out_of_the_ordinary_is_left_to_transformers(changes, extra, names, tmp_path):
    config, shapes = saved("llama")
    base = outline(tmp_path, config | changes, shapes | extra)
    assert recognise(base, Role("CAUSAL_LM"), names) is None


@pytest.mark.parametrize(
    ("name", "depth"), [("t5", "num_decoder_layers"), ("whisper", "decoder_layers")]
)
def test_a_decoder_has_a_depth_of_its_own(name, depth, tmp_path):
    config, shapes = saved(name, **{depth: 3})
    assert_agrees(outline(tmp_path, config, shapes), Role())
    config, shapes = saved(name)
    assert recognise(outline(tmp_path, config | {depth: 3}, shapes), Role(), []) is None


@pytest.mark.parametrize(("model", "task"), [("gpt2", "CAUSAL_LM"), ("roberta-base", "SEQ_CLS")])
def test_published_checkpoints(model, task, hub_model):
    assert_agrees(open_checkpoint(hub_model(model)), Role(task))


def test_a_first_plan_imports_neither_torch_nor_transformers(tiny, tmp_path, out):
    folder = tiny("gpt2").train(tmp_path / "adapter", modules_to_save=["lm_head"]).folder
    fresh = {"ADAPTERCTL_CACHE": str(tmp_path / "cache"), "PYTHONPROFILEIMPORTTIME": "1"}
    done = run_cli("merge", folder, "-o", out, "--dry-run", env=fresh)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert imported & {"numpy", "torch", "transformers"} == {"numpy"}
