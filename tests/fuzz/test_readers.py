"""Damaged adapters and checkpoints. The base is always given as a path, so nothing is looked up."""

import io
import json
import shutil

import pytest
import torch
from hypothesis import strategies as st
from safetensors.torch import save

import adapterctl
from adapterctl import cache
from adapterctl.adapters import patterns
from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.checkpoint import Shard, open_checkpoint
from tests.support.files import WEIGHTS, layer, read_json
from tests.support.fuzzing import damaged, damaged_json, fuzz, mutated, survives

CONFIG, MODEL = "adapter_config.json", "model.safetensors"
MODULE = f"base_model.model.{layer()}"
FACTORS = {f"{MODULE}.lora_A.weight": [2, 4], f"{MODULE}.lora_B.weight": [4, 2]}
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"}
LLAMA |= {"num_hidden_layers": 1, "vocab_size": 6, "hidden_size": 4, "num_attention_heads": 2}


def ones(shapes):
    return {name: torch.ones(shape) for name, shape in shapes.items()}


@pytest.fixture
def put(tmp_path):
    """Write a sound base and adapter, then the given files over them."""

    def write(files):
        weights = {f"{layer()}.weight": [4, 4], "model.embed_tokens.weight": [6, 4]}
        sound = {f"base/{MODEL}": save(ones(weights)), "base/config.json": LLAMA}
        sound |= {f"adapter/{WEIGHTS}": save(ones(FACTORS)), f"adapter/{CONFIG}": LORA}
        for folder in ("adapter", "base"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
            (tmp_path / folder).mkdir()
        for name, data in (sound | files).items():
            if data is not None:
                raw = data if isinstance(data, bytes) else json.dumps(data).encode()
                (tmp_path / name).write_bytes(raw)
        return tmp_path / "adapter", tmp_path / "base"

    return write


def read_both(adapter, base):
    survives(adapterctl.inspect, adapter, base=base, threads=1, naming=base.parent)
    return survives(
        adapterctl.merge, adapter, base.parent / "out", base=base, dry_run=True, threads=1
    )


def test_the_undamaged_pair_is_sound(put):
    assert read_both(*put({})).tensors["updated"] == 1


HEADER = {"__metadata__": {"format": "pt"}} | {
    name: {"dtype": "F32", "shape": shape, "data_offsets": [32 * n, 32 * n + 32]}
    for n, (name, shape) in enumerate(FACTORS.items())
}


def with_header(text):
    return len(text).to_bytes(8, "little") + text + torch.ones(16).numpy().tobytes()


@fuzz(data=damaged_json(HEADER).map(with_header) | damaged(save(ones(FACTORS))))
def test_safetensors_headers(data, put):
    read_both(*put({f"adapter/{WEIGHTS}": data}))


PARTS = ("lora_A.weight", "lora_B.weight", "lora_A", "lora_B", "lora_E", "lora_B.bias", "ia3_l")
PARTS += ("lora_magnitude_vector", "lora_embedding_A", "lora_embedding_B", "weight", "lora_a", "m")
PARTS += ("trainable_tokens_delta", "base_layer.weight", "base_layer.lora_A.weight", "lora_b")
MLX = {"model": "base", "fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 2.0}}
KINDS = [LORA | {"peft_type": method} for method in ("LORA", "ADALORA", "IA3")]
KINDS += [MLX, LORA | {"use_dora": True}, LORA | {"trainable_token_indices": [1, 3]}]
KINDS += [LORA | {"target_modules": [], "target_parameters": ["q_proj.weight"]}]
shapes = st.lists(st.sampled_from([4, 2, 1, 0]), max_size=3)


@fuzz(
    config=st.sampled_from(KINDS),
    parts=st.dictionaries(st.sampled_from(PARTS), shapes, max_size=3),
    paired=st.booleans(),
)
def test_tensors_of_any_name_and_shape(config, parts, paired, put):
    found = (FACTORS if paired else {}) | {f"{MODULE}.{part}": s for part, s in parts.items()}
    read_both(*put({f"adapter/{WEIGHTS}": save(ones(found)), f"adapter/{CONFIG}": config}))


def pickled(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@fuzz(
    data=damaged(pickled(ones(FACTORS)))
    | damaged(pickled(ones(FACTORS), _use_new_zipfile_serialization=False))
    | mutated(ones(FACTORS)).map(pickled)
)
def test_pickles(data, put):
    read_both(*put({f"adapter/{WEIGHTS}": None, "adapter/adapter_model.bin": data}))


FULL = LORA | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"^k_proj": 1}, "bias": "none"}
FULL |= {"task_type": "CAUSAL_LM", "auto_mapping": {"base_model_class": "LlamaForCausalLM"}}
FULL |= {"base_model_name_or_path": "./base", "revision": "main", "peft_version": "0.22.0"}
FULL |= {"modules_to_save": ["score"], "exclude_modules": ["k_proj"], "layers_to_transform": [0]}
FULL |= {"init_lora_weights": True, "use_rslora": False, "trainable_token_indices": None}
FULL |= {"target_parameters": None, "lora_dropout": 0.1}
BOTTLENECK = {"config": {"reduction_factor": 16}, "model_name": "./base"}


@fuzz(80, text=damaged_json(FULL) | st.sampled_from([FULL, MLX, BOTTLENECK]).flatmap(damaged_json))
def test_adapter_configs(text, put, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.3)
    read_both(*put({f"adapter/{CONFIG}": text}))


BASE = LLAMA | {"tie_word_embeddings": True, "id2label": {"0": "no"}, "num_labels": 1}
BASE |= {"text_config": None, "quantization_config": None, "layer_types": ["full_attention"]}


@fuzz(text=damaged_json(BASE))
def test_base_configs(text, put):
    read_both(*put({"base/config.json": text}))


@fuzz(text=damaged_json({"metadata": {"total_size": 64}, "weight_map": {f"{layer()}.weight": "a"}}))
def test_shard_indexes(text, put):
    shard = save(ones({f"{layer()}.weight": [4, 4]}))
    files = {f"base/{MODEL}": None, "base/a": shard, f"base/{MODEL}.index.json": text}
    read_both(*put(files | {"base/config.json": LLAMA | {"vocab_size": None}}))


OWN = {"trained_on": {"kind": "nf4", "block_size": 64, "double": True}, "skips_modules": False}
DECLARED = {"quantization_config": bnb.Scheme().as_config("BF16"), "id2label": {"0": "no"}}
YAML = b"base_model: x\nadapter: qlora\nload_in_4bit: true\n- llm_int8_skip_modules: [lm_head]\n"


@fuzz(
    file=st.tuples(st.just("adapterctl.json"), damaged_json(OWN))
    | st.tuples(st.just("config.json"), damaged_json(DECLARED))
    | st.tuples(st.sampled_from(["README.md", "run.yml"]), damaged(YAML))
)
def test_what_trainers_record(file, put):
    adapter, base = put({f"adapter/{file[0]}": file[1]})
    survives(adapterctl.inspect, adapter, base=base, threads=1, naming=file[0])


PACKED = bnb.Packed.outline(bnb.Scheme(), (4, 32), "BF16")


@fuzz(state=damaged_json(json.loads(PACKED.state())))
def test_quantisation_states(state, put):
    kinds = {"U8": torch.uint8, "F32": torch.float32}
    parts = {part: torch.ones(t.shape, dtype=kinds[t.dtype]) for part, t in PACKED.parts.items()}
    parts[bnb.STATE + "nf4"] = torch.tensor(list(state), dtype=torch.uint8)
    _, base = put({f"base/{MODEL}": save({f"layer.{part}": t for part, t in parts.items()})})
    found = survives(bnb.packed_weights, open_checkpoint(base), naming=base)
    assert isinstance(found, adapterctl.InputError) or found["layer"].blocks == 2


ENTRY = {"weight": ["a", 1]}


@fuzz(data=st.data())
def test_a_damaged_cache_entry_is_a_miss(data):
    cache.put("fuzzed", "key", ENTRY)
    (path,) = cache.folder("fuzzed").iterdir()
    path.write_bytes(data.draw(damaged_json(read_json(path))))
    assert survives(cache.get, "fuzzed", "key") in (None, ENTRY)


@pytest.mark.parametrize(
    "setting", [{"target_modules": "(.*)*(.*)*!"}, {"alpha_pattern": {r"(\w+\.?)+x": 1}}]
)
def test_an_expression_that_would_never_finish(setting, put, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.2)
    adapter, _ = put({f"adapter/{CONFIG}": LORA | setting})
    error = survives(adapterctl.inspect, adapter, naming=next(iter(setting)))
    assert "a repeat inside a repeat" in str(error)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "the limit is 2,000"),
        ({"text_config": {"num_labels": 2**31}}, "the limit is 1,000,000"),
        ({"architectures": "LlamaForCausalLM"}, "must be a list of names"),
        ({"x": json.loads("[" * 70 + "]" * 70)}, "the limit is 64 levels"),
        ({"transformers_weights": "newer.safetensors"}, "other weights"),
    ],
)
def test_a_base_config_past_a_limit(changes, cause, put):
    _, base = put({"base/config.json": LLAMA | changes})
    assert cause in str(survives(open_checkpoint, base, naming="config.json"))


def test_a_label_is_not_taken_for_a_setting(put):
    _, base = put({"base/config.json": LLAMA | {"label2id": {"depth": 3000}}})
    assert open_checkpoint(base).config["label2id"] == {"depth": 3000}


def test_an_old_pickle_is_read_unless_it_claims_gigabytes(tmp_path):
    sound = pickled(ones(FACTORS), _use_new_zipfile_serialization=False)
    (path := tmp_path / "model.bin").write_bytes(sound)
    assert [t.values().sum() for t in Shard.open(path).tensors.values()] == [8, 8]
    path.write_bytes(sound.replace(b"X\x10\0\0\0", b"X\xff\xff\xff\xff"))
    assert "is damaged" in str(survives(Shard.open, path, naming=path))


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"a": torch.ones(1).expand(10**11)}, "larger than the file"),
        ({"a": torch.ones(2, 2).to_sparse()}, "not a plain tensor"),
        ({"a." * 600: torch.ones(1)}, "the limit is 1,000"),
    ],
)
def test_a_pickle_past_a_limit(state, cause, tmp_path):
    torch.save(state, path := tmp_path / "model.bin")
    assert cause in str(survives(Shard.open, path, naming=path))
