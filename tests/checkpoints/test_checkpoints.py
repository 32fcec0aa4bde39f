import contextlib
import json
import os
import time

import pytest
import torch
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

import adapterctl
from adapterctl.checkpoints import architectures, fingerprints, headers, layout
from adapterctl.checkpoints.checkpoint import open_checkpoint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.parallel import Workers
from tests.support.files import edit_tensors, tensors_of
from tests.support.zoo import Tiny


def fingerprint(folder):
    with Workers() as workers:
        return fingerprints.fingerprint_of(open_checkpoint(folder), workers)


def test_the_fingerprint_is_what_the_format_page_says(matrices, adapter, out):
    listed = [
        [name, "BF16", list(t.shape), blake3(t.view(torch.uint8).numpy().tobytes()).hexdigest()]
        for name, t in sorted(tensors_of(matrices.folder).items())
    ]
    wanted = blake3(json.dumps(listed, separators=(",", ":")).encode()).hexdigest()
    assert adapterctl.merge(adapter, out).base_fingerprint == wanted == fingerprint(matrices.folder)


def test_the_fingerprint_survives_resharding_and_moving(llama, tmp_path):
    sharded = Tiny("llama", tmp_path / "sharded", save={"max_shard_size": "12KB"})
    assert len(list(sharded.folder.glob("*.safetensors"))) > 2
    assert fingerprint(sharded.folder) == fingerprint(llama.folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.update(renamed=t.pop("model.norm.weight")),
        lambda t: t.update({"model.norm.weight": t["model.norm.weight"][None]}),
        lambda t: t.update({"model.norm.weight": t["model.norm.weight"].view(torch.float16)}),
        lambda t: t["model.norm.weight"][:1].neg_(),
    ],
    ids=["name", "shape", "dtype", "bytes"],
)
def test_the_fingerprint_notices_any_change(change, matrices):
    before = fingerprint(matrices.folder)
    edit_tensors(matrices.folder / "model.safetensors", change)
    assert fingerprint(matrices.folder) != before


def test_a_merge_caches_the_fingerprint_until_the_file_changes(matrices, adapter, out, monkeypatch):
    time.sleep(0.05)  # A file written within the clock's last tick is never cached.
    merged = adapterctl.merge(adapter, out)
    with monkeypatch.context() as patch:
        patch.setattr(Tensor, "digest", lambda *_: pytest.fail("the base was read again"))
        assert fingerprint(matrices.folder) == merged.base_fingerprint
    path = matrices.folder / "model.safetensors"
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x01\x02")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprint(matrices.folder) != merged.base_fingerprint


def test_a_base_that_changes_during_the_merge_is_refused(matrices, adapter, out):
    def meddle(done, total):
        os.utime(matrices.folder / "model.safetensors", ns=(done, done))

    with pytest.raises(adapterctl.InputError, match="changed while"):
        adapterctl.merge(adapter, out, progress=meddle)
    assert not out.exists()


def test_what_transformers_said_is_cached(tiny, monkeypatch):
    base = open_checkpoint(tiny("mixtral").folder)
    first = layout.layout_of(base, layout.Role(), [])
    monkeypatch.setattr(architectures, "describe", lambda *_: pytest.fail("asked again"))
    assert layout.layout_of(base, layout.Role(), []) == first


tensors = st.builds(
    lambda shape, dtype: torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bfloat16, torch.float32, torch.int64, torch.uint8, torch.bool]),
)
files = st.dictionaries(st.text(min_size=1, max_size=5), tensors, max_size=5).map(save)


def ours(path):
    found = headers.read(path).tensors
    return {name: (t.dtype, list(t.shape), t.bytes().tobytes()) for name, t in found.items()}


def theirs(data):
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in deserialize(data)}


@given(data=files)
def test_headers_are_read_and_written_as_the_safetensors_library_does(data, tmp_path):
    (path := tmp_path / "file").write_bytes(data)
    assert ours(path) == theirs(data)
    found = headers.read(path).tensors
    raw = headers.build(found, {})
    body = b"".join(found[name].bytes().tobytes() for name in headers.parse(raw, path).tensors)
    assert theirs(raw + body) == theirs(data)


@given(data=files, at=st.integers(0, 400), junk=st.binary(max_size=2), cut=st.integers(0, 2))
def test_a_damaged_file_is_refused_or_read_as_the_library_reads_it(data, at, junk, cut, tmp_path):
    data = data[:at] + junk + data[at + cut :]
    (path := tmp_path / "file").write_bytes(data)
    with contextlib.suppress(adapterctl.InputError, SafetensorError):
        assert ours(path) == theirs(data)
