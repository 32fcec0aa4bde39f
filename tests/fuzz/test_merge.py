"""Damaged undo data and receipts. The receipt is made to match, so that the parser is reached."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import strategies as st

import adapterctl
from adapterctl.merging.kernels.native import kernel
from adapterctl.outputs import loose, receipts
from tests.support.files import contents, edit_json, read_json
from tests.support.fuzzing import damaged, damaged_json, fuzz, mutated, survives

STORED = {path.name: path for path in (Path(__file__).parents[1] / "stored").glob("format-1/*/")}
MANIFEST, DATA, RECEIPT = (f".adapterctl/{n}" for n in ("undo.json", "undo.data", "receipt.json"))
NEAR_MISSES = (-1, 0, 1, 2, 4, 31, 32, 33, 40, 64, 512, 2**31, 2**62, True, None, "column")
DORA = "dora-untied-resharded"


@pytest.fixture(scope="module")
def forged(tmp_path_factory):
    """Puts other bytes in one file of a stored merge, for the length of a ``with`` block."""
    root = tmp_path_factory.mktemp("forged")
    for name, folder in STORED.items():
        adapterctl.unmerge(shutil.copytree(folder, root / name), root / "out")  # Loads the kernels.
        shutil.rmtree(root / "out")

    @contextmanager
    def forge(name, file, data):
        folder = root / name
        (folder / file).write_bytes(data)
        if file != RECEIPT:
            listed = read_json(folder / RECEIPT)["files"]
            edit_json(folder / RECEIPT, files=listed | {file: blake3(data).hexdigest()})
        try:
            yield folder
            assert {path.name for path in root.iterdir()} <= {*STORED, "out"}
        finally:
            shutil.rmtree(root / "out", ignore_errors=True)
            for changed in {file, RECEIPT}:
                shutil.copyfile(STORED[name] / changed, folder / changed)

    return forge


def unmerged(folder):
    """The refusal, which names the folder; or None, when the base's own shards came back."""
    out = folder.with_name("out")
    result = survives(adapterctl.unmerge, folder, out, threads=1, naming=str(folder.parent))
    if isinstance(result, adapterctl.AdapterctlError):
        assert not out.exists()
        return result
    assert result.fingerprint == read_json(STORED[folder.name] / RECEIPT)["restores"]
    assert result.fingerprint == read_json(out / RECEIPT)["fingerprint"]
    return None


def each_folder(file, damage):
    def of(name):
        return st.tuples(st.just(name), st.just(file), damage(STORED[name] / file))

    return st.one_of(*map(of, sorted(STORED)))


def near_misses(path):
    return mutated(read_json(path), NEAR_MISSES).map(lambda value: json.dumps(value).encode())


@fuzz(
    examples=100,
    case=each_folder(MANIFEST, lambda path: damaged_json(read_json(path)))
    | each_folder(MANIFEST, near_misses)
    | each_folder(DATA, lambda path: damaged(path.read_bytes())),
)
def test_damaged_undo_data_gives_the_base_or_nothing(case, forged):
    with forged(*case) as folder:
        unmerged(folder)


@fuzz(case=each_folder(RECEIPT, lambda path: damaged_json(read_json(path))))
def test_a_damaged_receipt_is_read_or_refused(case, forged):
    with forged(*case) as folder:
        survives(receipts.read_receipt, folder, naming="receipt.json")
        survives(adapterctl.verify, folder, quick=True, threads=1)
        unmerged(folder)


@fuzz(
    examples=200,
    stream=st.binary(max_size=40),
    dtype=st.sampled_from(["U8", "BF16", "F32"]),
    first=st.sampled_from([0, 5, 2**40]),
)
def test_no_corrections_reach_past_their_tile(stream, dtype, first):
    memory, state = np.zeros(3 * 1024, np.uint8), np.zeros(2, np.int64)
    count = 1024 // {"U8": 1, "BF16": 2, "F32": 4}[dtype]
    followed = np.frombuffer(stream + bytes([0, 2] * 8), np.uint8)
    kernel("corrections.apply", dtype)(memory[1024:], count, first, state, followed, len(stream))
    assert not memory[:1024].any()
    assert not memory[2048:].any()
    assert state[1] <= len(stream)


def first_derived(manifest):
    return next(iter(manifest["derived"].values()))


def first_term(manifest):
    return first_derived(manifest)["terms"][0]


def stack_terms(manifest):
    first_derived(manifest)["terms"] = [first_term(manifest) | {"gain": None}] * 20_000


def add_file(name):
    return lambda manifest: manifest["files"].update({name: {"digest": "", "data": [0, 0]}})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (add_file("../x"), "outside its folder"),
        (add_file("..\\x"), "outside its folder"),
        (add_file("C:x"), "outside its folder"),
        (add_file("a/" * 2000 + "b"), "no file can have"),
        (add_file("\ud800"), "no file can have"),
        (lambda m: m["files"].update(copy=m["files"]["config.json"]), "spans overlap"),
        (lambda m: first_derived(m).update(corrections=[0, 2**40]), "lie outside"),
        (lambda m: first_derived(m).update(columns=2), "does not have 2 columns"),
        (lambda m: first_term(m).update(row=1), "does not fit"),
        (lambda m: first_term(m).update(scale=float("nan")), "does not fit"),
        (lambda m: first_term(m)["factors"].update(adapter="../../model"), "unknown adapter"),
        (lambda m: m["renamed"].update(dict.fromkeys(m["derived"], "x")), "the same one"),
        (stack_terms, "the limit is 16,384"),
        (lambda m: m.update(format="2"), "positive integer"),
        (lambda m: m.update(format=2), "Upgrade"),
    ],
)
def test_a_hostile_manifest_is_refused_with_its_cause(spoil, cause, forged):
    spoil(manifest := read_json(STORED[DORA] / MANIFEST))
    with forged(DORA, MANIFEST, json.dumps(manifest).encode()) as folder:
        assert cause in str(unmerged(folder))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: r["files"].update({"../x": ""}), "outside its folder"),
        (lambda r: r["shards"].update({"/x": ""}), "outside its folder"),
        (lambda r: r["adapters"][0].update(digest="../../../x"), "no valid digest"),
        (lambda r: r.update(trained_on={"block_size": 3}), "block size"),
        (lambda r: r["files"].pop(DATA), "undo.data has changed"),
        (lambda r: r.update(adapters=[0] * 1_000_000), "adapters.0"),
    ],
)
def test_a_hostile_receipt_is_refused_with_its_cause(spoil, cause, forged):
    spoil(receipt := read_json(STORED[DORA] / RECEIPT))
    with forged(DORA, RECEIPT, json.dumps(receipt).encode()) as folder:
        refusal = unmerged(folder)
    assert cause in str(refusal)
    assert len(refusal.problems) <= 1
    assert not isinstance(refusal, adapterctl.UsageError)


@pytest.mark.parametrize("other", ["notes.txt", "a.gguf/../notes.txt", "a.gguf\0"])
def test_a_files_receipt_can_claim_no_other_file(other, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    shutil.copyfile(STORED[DORA] / RECEIPT, path := tmp_path / "a.gguf.receipt.json")
    edit_json(path, files={"a.gguf": "", other: blake3(b"mine").hexdigest()})
    before = contents(tmp_path)
    with (
        pytest.raises(adapterctl.InputError, match=path.name),
        loose.staged_file(tmp_path / "a.gguf", [], 0, force=True),
    ):
        pytest.fail("began")
    assert contents(tmp_path) == before
