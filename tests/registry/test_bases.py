"""Versions in the other verbs, and the bases that those take and refuse."""

import json
import shutil

import pytest
from safetensors.torch import save_file

import adapterctl
from adapterctl import InputError, RefusedError, UsageError
from tests.support.files import (
    Matrices,
    contents,
    edit_json,
    edit_tensors,
    layer,
    read_json,
    tensors_of,
)
from tests.support.language import save_tokenizer

RECEIPT = ".adapterctl/receipt.json"


def test_a_version_merges_as_its_folder_does(registry, trained, tmp_path, out):
    adapterctl.merge(trained(1), tmp_path / "from-folder")
    registry.promote(registry.add(trained(1), "support").reference, "live")
    shutil.rmtree(trained(1))
    adapterctl.merge("support@live", out)
    assert contents(out, records=False) == contents(tmp_path / "from-folder", records=False)
    receipt = read_json(out / RECEIPT)
    assert receipt["adapters"][0]["version"] == "support:1"
    assert "allow_base_mismatch" not in receipt["settings"]
    (export,) = registry.show("support").exports
    assert (export.command, export.destination, export.receipt) == ("merge", str(out), receipt)


def test_inspect_and_verify_take_references(own, llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter")
    added = own.add(trained.folder, "support")
    assert adapterctl.inspect("support:1", base=llama.folder).digest == added.digest
    adapterctl.merge("support", out, undo=False)
    shutil.rmtree(trained.folder)
    llama.assert_behaves_like(out, trained)
    assert adapterctl.verify(out).modules_checked == 10
    assert adapterctl.verify(out, adapters="support").modules_checked == 10


def test_the_recorded_quantisation_is_the_default(own, trained, tmp_path, out):
    adapterctl.merge(trained(1), tmp_path / "wanted", trained_on="nf4", double_quant=False)
    adapterctl.merge(trained(1), tmp_path / "plain")
    own.add(trained(1), "support", trained_on="nf4", double_quant=False)
    assert "says the registry" in " ".join(adapterctl.merge("support", out).notes)
    own.get("support", tmp_path / "copy")
    adapterctl.merge(tmp_path / "copy", tmp_path / "from-copy")
    adapterctl.merge("support", tmp_path / "original", dequantize=False)
    found = {
        n: contents(tmp_path / n, False)
        for n in ("wanted", "out", "from-copy", "plain", "original")
    }
    assert (
        found["wanted"] == found["out"] == found["from-copy"] != found["plain"] == found["original"]
    )


def test_a_quantised_base_says_how_it_was_trained(own, trained, tmp_path, out):
    adapterctl.merge(trained(1), out, requantize=True, quant_type="fp4", block_size=32)
    found = own.add(trained(2), "support", base=out)
    assert found.quantization == {"kind": "fp4", "block_size": 32, "double": True}
    with pytest.raises(InputError, match="is stored in FP4"):
        own.add(trained(2), "support", base=out, trained_on="nf4")


def test_other_weights_are_refused_unless_allowed(registry, trained, matrices, tmp_path, out):
    registry.add(trained(1), "support")
    other = shutil.copytree(matrices.folder, tmp_path / "other")
    edit_tensors(other / "model.safetensors", lambda t: t[f"{layer(1)}.weight"][0, 0].add_(1))
    for verb in (adapterctl.inspect, lambda ref, base: adapterctl.merge(ref, out, base=base)):
        with pytest.raises(RefusedError, match=f"1 of 3 tensors differ: {layer(1)}.weight"):
            verb("support", base=other)
    assert not out.exists()
    result = adapterctl.merge("support", out, base=other, allow_base_mismatch=True)
    assert "different weights" in result.notes[0]
    assert read_json(out / RECEIPT)["settings"]["allow_base_mismatch"] is True


def test_a_base_that_changed_in_place_is_refused(own, trained, matrices, out):
    own.add(trained(1), "support")
    edit_tensors(matrices.folder / "model.safetensors", lambda t: t.pop("model.norm.weight"))
    with pytest.raises(RefusedError, match="1 of 3 tensors are missing"):
        adapterctl.merge("support", out)


def test_a_base_that_holds_an_earlier_version_says_so(own, trained, tmp_path, out):
    for seed in (1, 2):
        own.add(trained(seed), "support")
    adapterctl.merge("support:1", out)
    with pytest.raises(
        RefusedError, match=r"already has support:1 merged in\. Run `adapterctl unm"
    ):
        adapterctl.merge("support:2", tmp_path / "twice", base=out)


@pytest.mark.parametrize(
    ("settings", "conflict"),
    [
        ({"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}, "use_cache": 0}, None),
        ({"rope_parameters": {"rope_theta": 5e5}}, "rope_theta is 500000.0, not 10000"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type is yarn, not default"),
    ],
)
def test_a_config_counts_only_where_it_changes_behaviour(
    settings, conflict, own, trained, matrices, tmp_path
):
    edit_json(shutil.copytree(matrices.folder, tmp_path / "other") / "config.json", **settings)
    edit_json(matrices.folder / "config.json", rope_theta=10_000, rope_scaling=None, use_cache=1)
    own.add(trained(1), "support")
    if conflict is None:
        assert adapterctl.inspect("support", base=tmp_path / "other").mergeable
    else:
        with pytest.raises(RefusedError, match=conflict):
            adapterctl.inspect("support", base=tmp_path / "other")


def test_settings_that_training_overrode_must_be_the_bases(own, trained, matrices):
    stretched = {"rope_scaling": {"type": "yarn", "factor": 4}}
    edit_json(
        shutil.copy2(matrices.folder / "config.json", trained(1) / "config.json"), **stretched
    )
    with pytest.raises(RefusedError, match="rope_type is yarn, not default"):
        own.add(trained(1), "support")
    edit_json(matrices.folder / "config.json", **stretched)
    assert own.add(trained(1), "support").base_config.items() >= stretched.items()


def move_the_template_into_the_settings(folder):
    template = (folder / "chat_template.jinja").read_text().replace("\n", "\r\n")
    edit_json(folder / "tokenizer_config.json", chat_template=template, name_or_path="other")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer.json")  # In other bytes.


def swap_two_tokens(folder):
    model = read_json(folder / "tokenizer.json")["model"]
    model["vocab"] |= {"y": model["vocab"]["z"], "z": model["vocab"]["y"]}
    edit_json(folder / "tokenizer.json", model=model)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        (move_the_template_into_the_settings, None),
        (swap_two_tokens, "vocabulary"),
        (lambda folder: save_tokenizer(folder, adds_start=False), "post-processor"),
        (lambda folder: save_tokenizer(folder, chat="{{ messages }}"), "chat template"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", eos_token="?"), "eos_token"),
    ],
)
def test_another_tokenizer_is_refused_unless_the_adapter_has_its_own(
    change, part, own, trained, matrices, out
):
    save_tokenizer(matrices.folder)
    save_tokenizer(trained(2))
    for seed in (1, 2):
        own.add(trained(seed), "support")
    change(matrices.folder)
    assert adapterctl.inspect("support:2", base=matrices.folder).mergeable
    if part is None:
        assert adapterctl.inspect("support:1", base=matrices.folder).mergeable
        assert not own.add(trained(1), "support").is_new
    else:
        with pytest.raises(RefusedError, match=f"Its {part} differs"):
            adapterctl.merge("support:1", out)


def test_a_moved_and_resharded_base_passes_and_is_found_again(
    own, trained, matrices, tmp_path, out
):
    fingerprint = own.add(trained(1), "support").base.fingerprint
    moved = matrices.folder.rename(tmp_path / "moved")
    shards = {name: f"model-{n}-of-3.safetensors" for n, name in enumerate(tensors_of(moved), 1)}
    for name, tensor in tensors_of(moved).items():
        save_file({name: tensor}, moved / shards[name])
    (moved / "model.safetensors").unlink()
    (moved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(InputError, match=r"(?s)Can't find the base of support:1.*--base"):
        adapterctl.merge("support", out)
    assert adapterctl.merge("support", out, base=moved).base_fingerprint == fingerprint
    assert adapterctl.merge("support", out, force=True).base_fingerprint == fingerprint


def test_add_needs_a_base_that_is_there_and_fits(own, trained, matrices, tmp_path, out):
    wider = Matrices(tmp_path / "wider").folder
    with pytest.raises(RefusedError, match=r"(?s)does not fit.*\[24, 64\] in the adapter"):
        own.add(trained(1), "support", base=wider)
    moved = matrices.folder.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"(?s)Can't find .*base.*with --base"):
        own.add(trained(1), "support")
    assert own.list() == []
    own.add(trained(1), "support", base=moved)
    own.get("support", out)
    assert read_json(out / "adapter_config.json")["base_model_name_or_path"] == str(moved)


def test_a_word_that_is_a_folder_and_a_name_is_ambiguous(own, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained(1), "support")
    digest = adapterctl.inspect("support").digest
    assert not (tmp_path / "home").exists()
    own.add(trained(2), "support")
    with pytest.raises(UsageError, match=r"(?s)ambiguous.*\./support"):
        adapterctl.inspect("support")
    assert adapterctl.inspect("./support").digest == digest
    assert adapterctl.inspect("support:1").digest != digest


def test_a_with_block_chooses_the_registry_for_every_verb(own, trained, tmp_path):
    mine = own.add(trained(1), "support").digest
    with adapterctl.Registry(tmp_path / "team.db") as team:
        theirs = team.add(trained(2), "support").digest
        assert adapterctl.inspect("support").digest == theirs
    assert adapterctl.inspect("support").digest == mine
