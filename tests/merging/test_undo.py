import platform
import shutil
from pathlib import Path

import pytest
import torch

import adapterctl
from tests.support.files import (
    Matrices,
    assert_unmerges,
    contents,
    edit_tensors,
    layer,
    read_json,
    run_cli,
    tensors_of,
)
from tests.support.zoo import Tiny

STORED = Path(__file__).parents[1] / "stored"


def test_subtraction_alone_would_miss(matrices, tmp_path, out):
    updates = matrices.adapter(tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", out)
    name, update = next(iter(updates.items()))
    subtracted = (tensors_of(out)[name].double() - update).bfloat16()
    assert not torch.equal(subtracted, matrices.weights[name])
    assert_unmerges(out, matrices.folder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_corrections_stay_under_two_percent(dtype, rounding, tmp_path, out):
    base = Matrices(tmp_path / "base", dtype)
    base.adapter(tmp_path / "adapter", 0.004)
    result = adapterctl.merge(tmp_path / "adapter", out, rounding=rounding)
    assert 0 < result.corrections_bytes < 0.02 * (out / "model.safetensors").stat().st_size


def test_the_merged_folder_alone_is_enough(matrices, adapter, tmp_path, out, monkeypatch):
    wanted = contents(matrices.folder)
    merged = adapterctl.merge(adapter, out)
    shutil.rmtree(matrices.folder)
    shutil.rmtree(adapter)
    out.rename(tmp_path / "moved")
    monkeypatch.setenv("ADAPTERCTL_CACHE", str(tmp_path / "empty"))
    result = adapterctl.unmerge(tmp_path / "moved", tmp_path / "restored")
    assert contents(tmp_path / "restored", records=False) == wanted
    assert result.fingerprint == merged.base_fingerprint


@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [(torch.bfloat16, "nearest"), (torch.float16, "nearest"), (torch.float16, "unbiased")],
)
def test_another_processor_writes_and_undoes_the_same_bytes(dtype, rounding, tmp_path, out):
    base = Matrices(tmp_path / "base", dtype, scale=0.002)
    base.adapter(tmp_path / "adapter", 0.05, rank=24)
    adapterctl.merge(tmp_path / "adapter", out, rounding=rounding)
    elsewhere = {"NUMBA_CPU_NAME": "generic", "OMP_NUM_THREADS": "1"}  # No FMA, no fp16.
    elsewhere |= {"OPENBLAS_CORETYPE": "Nehalem"} if platform.machine() == "x86_64" else {}
    for arguments in (
        ("unmerge", out, "-o", tmp_path / "restored"),
        ("merge", tmp_path / "adapter", "-o", tmp_path / "again", "--rounding", rounding),
    ):
        done = run_cli(*arguments, "--threads", 3, env=elsewhere)
        assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "restored", records=False) == contents(base.folder)
    assert contents(tmp_path / "again", records=False) == contents(out, records=False)


@pytest.mark.parametrize(
    ("source", "target"),
    [(torch.bfloat16, "float32"), (torch.float16, "float32"), (torch.bfloat16, "float16")],
)
@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_a_finer_type_unmerges_to_the_original_one(source, target, rounding, tmp_path, out):
    base = Matrices(tmp_path / "base", source)
    odd = torch.tensor([-0.0, 1e-20, float("-inf"), float("nan")], dtype=source)
    edit_tensors(base.folder / "model.safetensors", lambda t: t.update({"model.mask": odd}))
    base.adapter(tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", out, dtype=target, rounding=rounding)
    assert {t.dtype for t in tensors_of(out).values()} == {getattr(torch, target)}
    assert read_json(out / "config.json")["torch_dtype"] == target
    assert_unmerges(out, base.folder)


@pytest.mark.parametrize("source", [torch.float32, torch.float16])
def test_a_narrower_type_has_no_undo_and_says_so(source, tmp_path, out):
    Matrices(tmp_path / "base", source).adapter(tmp_path / "adapter")
    result = adapterctl.merge(tmp_path / "adapter", out, dtype="bf16")
    assert result.undo_bytes is None
    assert any("No undo" in note for note in result.notes)
    with pytest.raises(adapterctl.InputError, match="no undo data"):
        adapterctl.unmerge(out, tmp_path / "restored")
    assert not (tmp_path / "restored").exists()


def test_no_undo_stores_only_the_receipt(adapter, out):
    adapterctl.merge(adapter, out, undo=False)
    assert [path.name for path in (out / ".adapterctl").rglob("*")] == ["receipt.json"]


def test_resharding_is_undone_too(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.bfloat16, save={"max_shard_size": "12KB"})
    adapterctl.merge(base.train(tmp_path / "adapter").folder, out, max_shard_size="1GB")
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]
    assert_unmerges(out, base.folder)


def test_merges_stack_and_come_off_in_turn(matrices, adapter, tmp_path, out):
    matrices.adapter(tmp_path / "second", seed=2)
    adapterctl.merge(adapter, out)
    adapterctl.merge(tmp_path / "second", tmp_path / "both", base=out)
    adapterctl.unmerge(tmp_path / "both", tmp_path / "first")
    assert contents(tmp_path / "first") == contents(out)
    assert_unmerges(tmp_path / "first", matrices.folder)


def test_an_edited_card_or_config_does_not_reach_the_base(matrices, adapter, out):
    (matrices.folder / "README.md").write_text("The base.")
    adapterctl.merge(adapter, out)
    (out / "README.md").write_text("Fine-tuned.")
    (out / "config.json").write_text("{}")
    assert_unmerges(out, matrices.folder)


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "vocab.txt", ".adapterctl/undo.data", ".adapterctl/adapters/*.tensors"],
)
@pytest.mark.parametrize("damage", [flip_last_byte, Path.unlink])
def test_damage_never_gives_an_approximate_base(name, damage, matrices, adapter, tmp_path, out):
    (matrices.folder / "vocab.txt").write_text("word\n" * 20_000)
    adapterctl.merge(adapter, out)
    damage(path := next(out.glob(name)))
    with pytest.raises(adapterctl.AdapterctlError, match=path.name):
        adapterctl.unmerge(out, tmp_path / "restored")
    assert not (tmp_path / "restored").exists()


def test_a_model_trained_further_is_refused(adapter, tmp_path, out):
    adapterctl.merge(adapter, out)
    edit_tensors(out / "model.safetensors", lambda t: t[f"{layer()}.weight"].mul_(1.5))
    with pytest.raises(adapterctl.RefusedError, match="has changed"):
        adapterctl.unmerge(out, tmp_path / "restored")


def test_a_folder_that_we_did_not_merge_is_refused(matrices, out):
    with pytest.raises(adapterctl.InputError, match="not a merge"):
        adapterctl.unmerge(matrices.folder, out)


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*/*/")), ids=lambda path: path.name)
def test_what_each_release_stored_still_opens(folder, out):
    """Never regenerate these folders: they are what users have on disk."""
    assert adapterctl.verify(folder, quick=True).passed
    adapterctl.unmerge(folder, out)
    assert contents(out, records=False) == read_json(folder.with_suffix(".json"))
