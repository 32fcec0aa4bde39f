"""The output folder: which files it has, and which bytes they keep."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import adapterctl
from tests.support.files import assert_unmerges, contents, edit_tensors, read_json, tensors_of
from tests.support.zoo import VOCABULARY, Tiny


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tokenizer(**settings):
    words = {f"w{n}": n for n in range(VOCABULARY)}
    inner = Tokenizer(models.WordLevel(words, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)


def test_untouched_tensors_and_files_keep_their_bytes(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.bfloat16, save={"max_shard_size": "12KB"})
    write(base.folder, {"LICENSE": "terms", "docs/é.md": "text\r\n", ".gitattributes": "* lfs"})
    adapterctl.merge(base.train(tmp_path / "adapter", target_modules=["q_proj"]).folder, out)
    before, after = tensors_of(base.folder), tensors_of(out)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) != ("q_proj" in name) for name in before)
    old, new = contents(base.folder), contents(out, records=False)
    assert old.keys() == new.keys()
    assert all(name.endswith(".safetensors") for name in old if old[name] != new[name])


def test_tensors_and_settings_that_transformers_would_drop_survive(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.bfloat16)
    trained, unbuilt = base.train(tmp_path / "adapter"), torch.randn(8, 32).bfloat16()
    edit_tensors(base.folder / "model.safetensors", lambda t: t | {"mtp.fc.weight": unbuilt})
    config = read_json(base.folder / "config.json")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]  # As transformers 4 has it.
    write(base.folder, {"config.json": json.dumps(config)})
    adapterctl.merge(trained.folder, out, dtype="float32")
    assert tensors_of(out).keys() == tensors_of(base.folder).keys()
    assert torch.equal(tensors_of(out)["mtp.fc.weight"], unbuilt.float())
    assert read_json(out / "config.json") == config | {"dtype": "float32"}


def test_no_adapter_or_stale_weights_reach_the_output(matrices, adapter, out):
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    stale += ["model.gguf", "onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth"]
    stale += ["adapter_config.json", "adapter_model.safetensors", ".git/config", ".env"]
    write(matrices.folder, dict.fromkeys(stale, "old"))
    write(adapter, dict.fromkeys(["optimizer.pt", "README.md", "trainer_state.json"], "run"))
    result = adapterctl.merge(adapter, out)
    assert contents(out, records=False).keys() == {"config.json", "model.safetensors"}
    assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]
    assert not [*out.rglob("*.bin"), *out.rglob("adapter_config.json")]
    assert any("Left out" in note for note in result.notes)


def test_a_sentence_transformers_pipeline_keeps_its_stages(matrices, adapter, out):
    stages = {"1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "dense"}
    write(matrices.folder, stages | {"modules.json": "[]"})
    adapterctl.merge(adapter, out)
    assert stages.keys() < contents(out).keys()
    assert_unmerges(out, matrices.folder)


def test_an_output_holds_no_local_path(adapter, tmp_path, out):
    adapterctl.merge(adapter, out)
    files = [path for path in out.rglob("*") if path.is_file()]
    assert not [path for path in files if tmp_path.name.encode() in path.read_bytes()]


def test_shards_respect_the_size_and_load(llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter")
    llama.assert_merges(trained, out, max_shard_size="20KB")
    index, merged = read_json(out / "model.safetensors.index.json"), tensors_of(out)
    shards = set(index["weight_map"].values())
    assert len(shards) > 2
    for shard in shards:
        assert sum(merged[n].nbytes for n, s in index["weight_map"].items() if s == shard) <= 20_000
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in merged.values())


def test_tensors_that_the_base_keeps_wide_stay_wide(matrices, adapter, out):
    extra = {
        "model.router": torch.rand(3),
        "model.steps": torch.tensor(7),
        "empty": torch.ones(0, 2),
    }
    edit_tensors(matrices.folder / "model.safetensors", lambda t: t.update(extra))
    adapterctl.merge(adapter, out, dtype="float16")
    merged = tensors_of(out)
    assert all(merged[n].dtype == t.dtype and torch.equal(merged[n], t) for n, t in extra.items())
    assert_unmerges(out, matrices.folder)


@pytest.fixture
def chat_base(tmp_path):
    base = Tiny("llama", tmp_path / "base")
    tokenizer(eos_token="w2", chat_template="base").save_pretrained(base.folder)
    write(base.folder, {"special_tokens_map.json": json.dumps({"eos_token": "w2"})})
    return base


def test_the_adapters_tokenizer_and_end_token_win(chat_base, tmp_path, out):
    trained = chat_base.train(tmp_path / "adapter")
    tokenizer(eos_token="w7", chat_template="tuned").save_pretrained(trained.folder)
    chat_base.assert_merges(trained, out)
    loaded = transformers.AutoTokenizer.from_pretrained(out)
    assert (loaded.eos_token, loaded.chat_template) == ("w7", "tuned")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 7]


def test_a_new_generation_config_keeps_the_models_other_tokens(chat_base, tmp_path, out):
    (chat_base.folder / "generation_config.json").unlink()
    trained = chat_base.train(tmp_path / "adapter")
    tokenizer(eos_token="w7").save_pretrained(trained.folder)
    adapterctl.merge(trained.folder, out)
    found = chat_base.load(out).generation_config
    assert (found.pad_token_id, found.bos_token_id, found.eos_token_id) == (0, 1, [2, 7])


def test_a_template_inside_the_adapters_config_beats_the_bases_file(chat_base, tmp_path, out):
    trained = chat_base.train(tmp_path / "adapter")
    tokenizer(eos_token="w2", chat_template="tuned").save_pretrained(
        trained.folder, save_jinja_files=False
    )
    adapterctl.merge(trained.folder, out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "tuned"


def test_new_tokens_with_no_embeddings_are_refused(chat_base, tmp_path, out):
    trained = chat_base.train(tmp_path / "adapter")
    tokenizer(eos_token="<new>").save_pretrained(trained.folder)
    with pytest.raises(adapterctl.InputError, match="save_embedding_layers"):
        adapterctl.merge(trained.folder, out)


def test_adapters_with_different_templates_are_refused(matrices, adapter, tmp_path, out):
    matrices.adapter(tmp_path / "other", seed=2)
    write(adapter, {"chat_template.jinja": "one"})
    write(tmp_path / "other", {"chat_template.jinja": "two"})
    with pytest.raises(adapterctl.InputError, match=r"chat_template\.jinja"):
        adapterctl.merge([adapter, tmp_path / "other"], out)


def test_a_dry_run_names_what_the_merge_then_writes(adapter, tmp_path, out):
    before = contents(tmp_path)
    planned = adapterctl.merge(adapter, out, dry_run=True)
    assert contents(tmp_path) == before
    assert not out.exists()
    assert planned.tensors == {"updated": 2, "copied": 1}
    adapterctl.merge(adapter, out)
    assert planned.files == sorted(contents(out, records=False))
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    assert written <= planned.bytes_needed < 1.1 * written


def test_pickled_bases_and_adapters_merge_to_safetensors(llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", save={"safe_serialization": False})
    pickled = shutil.copytree(llama.folder, tmp_path / "pickled")
    torch.save(llama.load().state_dict(), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    result = adapterctl.merge(trained.folder, out, base=pickled)
    llama.assert_behaves_like(out, trained)
    assert adapterctl.verify(out).passed
    assert adapterctl.unmerge(out, tmp_path / "restored").fingerprint == result.base_fingerprint
    restored = tensors_of(tmp_path / "restored")
    assert all(torch.equal(t, restored[name]) for name, t in llama.load().state_dict().items())


def test_a_slow_tokenizers_new_tokens_need_embeddings_too(llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter")
    write(trained.folder, {"added_tokens.json": json.dumps({"<ent>": VOCABULARY})})
    with pytest.raises(adapterctl.InputError, match="save_embedding_layers"):
        adapterctl.merge(trained.folder, out)
