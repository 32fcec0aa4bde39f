"""Names that differ between an adapter and its base."""

import json
import re
import shutil

import peft
import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from adapterctl.adapters import keys, naming
from tests.support.files import WEIGHTS, contents, edit_json, rename_tensors
from tests.support.zoo import Tiny

PREFIX = "base_model.model."
DAMAGE = {
    "compile": lambda key: "_orig_mod." + key,
    "compile-inside": lambda key: key.replace(PREFIX, PREFIX + "_orig_mod."),
    "fsdp": lambda key: re.sub(r"(layers\.\d\.)", r"\1_fsdp_wrapped_module.", key),
    "checkpointing": lambda key: key.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    "ddp": lambda key: "module." + key,
    "adapter-name": lambda key: re.sub(r"(lora_[AB])", r"\1.support", key),
    "level-short": lambda key: key.replace(PREFIX + "model.", PREFIX),
    "level-long": lambda key: key.replace(PREFIX, PREFIX + "model."),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_names_are_repaired_and_reported(damage, llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter")
    rename_tensors(trained.folder / WEIGHTS, DAMAGE[damage])
    result = llama.assert_merges(trained, out)
    assert any("tensor names" in note for note in result.notes)


def test_a_whole_state_dump_gives_the_adapters_merge(llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", modules_to_save=["norm"], use_dora=True)
    state = peft.PeftModel.from_pretrained(llama.load(), trained.folder).state_dict()
    save_file({name: tensor.clone() for name, tensor in state.items()}, trained.folder / WEIGHTS)
    llama.assert_merges(trained, out)


def vit_in_transformers_4(key):
    key = key.replace(".layers.", ".encoder.layer.").replace("mlp.fc2", "output.dense")
    return key.replace("q_proj", "attention.query").replace("v_proj", "attention.value")


def llava_in_transformers_4_51(key):
    key = key.replace("model.model.language_model", "model.language_model.model")
    key = key.replace("model.model.vision_tower", "model.vision_tower.vision_model")
    return key.replace("model.model.multi", "model.multi")


def llava_in_transformers_4_57(key):
    return key.replace("vision_tower", "vision_tower.vision_model")


def qwen2_vl_in_transformers_4_51(key):
    return key.replace("model.language_model", "model").replace(
        "model.model.visual", "model.visual"
    )


@pytest.mark.parametrize("original_format", [True, False], ids=["old-base", "new-base"])
@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("vit", vit_in_transformers_4),
        ("vit", str),
        ("llava", llava_in_transformers_4_51),
        ("llava", llava_in_transformers_4_57),
        ("llava", str),
        ("qwen2_vl", qwen2_vl_in_transformers_4_51),
        ("qwen2_vl", str),
    ],
)
def test_renames_between_transformers_4_and_5(family, rename, original_format, tmp_path, out):
    base = Tiny(family, tmp_path / "base", save={"save_original_format": original_format})
    trained = base.train(tmp_path / "adapter")
    rename_tensors(trained.folder / WEIGHTS, rename)
    base.assert_merges(trained, out)


def test_patterns_follow_the_names_that_the_adapter_was_trained_with(tiny, tmp_path, out):
    base = tiny("vit")
    trained = base.train(
        tmp_path / "adapter", rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 1}
    )
    rename_tensors(trained.folder / WEIGHTS, vit_in_transformers_4)
    old = {"rank_pattern": {"query": 2}, "alpha_pattern": {"value": 1}}
    edit_json(trained.folder / "adapter_config.json", target_modules=["query", "value"], **old)
    base.assert_merges(trained, out)


def test_a_text_only_adapter_goes_into_a_vision_language_model(tiny, tmp_path, out):
    base = tiny("llava")
    trained = base.train(tmp_path / "adapter", target_modules=r".*language_model.*\.q_proj")
    rename_tensors(trained.folder / WEIGHTS, lambda key: key.replace("language_model.", ""))
    base.assert_merges(trained, out)


def test_gamma_beta_and_a_missing_prefix_in_the_checkpoint(tmp_path, out):
    gpt2, bert = (Tiny(name, tmp_path / name) for name in ("gpt2", "bert"))
    rename_tensors(gpt2.folder / "model.safetensors", lambda k: k.removeprefix("transformer."))
    rename_tensors(
        bert.folder / "model.safetensors",
        lambda k: k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
    )
    for base in (gpt2, bert):
        name = base.folder.name
        trained = base.train(tmp_path / f"{name}-adapter", bias="all")
        base.assert_merges(trained, out / name)


def test_conv1d_is_known_by_its_module_whatever_the_flag_says(tiny, tmp_path, out):
    base = tiny("gpt2")
    trained = base.train(tmp_path / "adapter", target_modules=["attn.c_proj"])  # Square.
    edit_json(trained.folder / "adapter_config.json", fan_in_fan_out=False)
    base.assert_merges(trained, out)


def test_a_prefix_that_could_mean_two_things_is_refused(tiny, tmp_path, out):
    trained = tiny("whisper").train(tmp_path / "adapter", target_modules=r".*encoder.*\.fc2")
    rename_tensors(trained.folder / WEIGHTS, lambda key: key.replace("encoder.", ""))
    with pytest.raises(
        adapterctl.InputError, match=r"could mean model\.decoder.* or model\.encoder"
    ):
        adapterctl.merge(trained.folder, out)


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def own_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(llama.folder, tmp_path / f"own_{abs(hash(tmp_path))}")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(
        folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes
    )
    return folder


def test_an_unknown_architecture_merges_by_name_and_its_code_never_runs(
    own_code, llama, tmp_path, out
):
    trained = llama.train(tmp_path / "adapter")
    adapterctl.merge(trained.folder, out, base=own_code)
    adapterctl.merge(trained.folder, tmp_path / "known")
    assert contents(out)["model.safetensors"] == contents(tmp_path / "known")["model.safetensors"]
    with pytest.raises(adapterctl.InputError, match="--trust-remote-code"):
        adapterctl.verify(out)
    assert not (tmp_path / "ran").exists()


def test_ties_in_an_unknown_architecture_need_its_code(own_code, llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", target_modules=["embed_tokens"])
    with pytest.raises(adapterctl.InputError, match="--trust-remote-code"):
        adapterctl.merge(trained.folder, out, base=own_code)
    adapterctl.merge(trained.folder, out, base=own_code, trust_remote_code=True)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert adapterctl.verify(out, trust_remote_code=True).passed


words = st.sampled_from(["model", "encoder", "decoder", "layers", "attn", "q", "0", "1", "12"])
paths = st.lists(words, min_size=2, max_size=5).map(".".join)
wrappers = st.sampled_from(["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"])


@given(module=paths, inserted=st.lists(st.tuples(st.integers(0, 9), wrappers)), named=st.booleans())
def test_wrappers_come_off_wherever_they_are(module, inserted, named):
    parts = (PREFIX + module).split(".")
    for position, wrapper in inserted:
        parts.insert(position, wrapper)
    key = ".".join([*parts, "lora_A", *["mine"] * named, "weight"])
    repaired = keys.repair([key])
    assert repaired.keys == {key: f"{module}.lora_A.weight"}
    assert bool(repaired.repairs) == (bool(inserted) or named)


@given(
    known=st.sets(paths, min_size=1, max_size=12), strangers=st.sets(paths, min_size=1, max_size=3)
)
def test_a_shift_moves_one_level_and_never_a_layer_number(known, strangers):
    def numbers(name):
        return re.findall(r"\d+", name)

    for way in naming.shift(sorted(strangers), known, lambda name: name if name in known else None):
        assert way.keys() == strangers
        for old, new in way.items():
            assert new in known
            assert abs(old.count(".") - new.count(".")) == 1
            assert numbers(old) == numbers(new)


@given(known=st.sets(paths, min_size=1, max_size=8))
def test_a_dropped_root_is_always_found_again(known):
    full = {f"root.{name}" for name in known}
    ways = naming.shift(sorted(known), full, lambda name: name if name in full else None)
    assert {name: f"root.{name}" for name in known} in ways
