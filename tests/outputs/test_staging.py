"""All or nothing: whatever stops a merge, inputs are untouched and no half-made output shows."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.outputs import disk, receipts, staging
from tests.support.files import contents, run_cli

STOPPED = """
import os, signal, sys
from adapterctl.cli import main
from adapterctl.merging import undo
from adapterctl.outputs import disk, staging

owner, name, number, swaps = eval(sys.argv[1])
if not swaps:
    staging._exchange = lambda left, right: False
real = getattr(owner, name)

def stop(*arguments, **options):
    if name != "rename" or str(arguments[0]).endswith("-new"):
        setattr(owner, name, real)
        os.kill(os.getpid(), number)
    return real(*arguments, **options)

setattr(owner, name, stop)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
del sys.argv[1]
main()
"""
POINTS = [
    "disk.Disk, 'create'",
    "undo.UndoWriter, 'add'",
    "staging.Stage, 'seal'",
    "staging, '_sync_tree'",
    "staging, '_publish'",
]


def stopped(point, number, *arguments, swaps=True):
    command = [
        sys.executable,
        "-c",
        STOPPED,
        f"{point}, {int(number)}, {swaps}",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("point", POINTS)
def test_sigkill_leaves_no_output_and_the_next_run_clears_up(point, adapter, tmp_path, out):
    before = contents(tmp_path)
    assert stopped(point, signal.SIGKILL, "merge", adapter, "-o", out).returncode == -signal.SIGKILL
    assert not out.exists()
    assert before.items() <= contents(tmp_path).items()
    adapterctl.merge(adapter, out)
    assert names(tmp_path) == {"base", "adapter", "out"}
    assert adapterctl.verify(out, quick=True).passed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("point", POINTS)
def test_an_interrupt_clears_up_after_itself(point, number, adapter, tmp_path, out):
    before = contents(tmp_path)
    done = stopped(point, number, "merge", adapter, "-o", out)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
    assert (contents(tmp_path), names(tmp_path)) == (before, {"base", "adapter"})


@pytest.mark.parametrize("point", POINTS)
def test_force_keeps_the_old_output_until_the_new_one_is_in_place(point, adapter, out):
    adapterctl.merge(adapter, out)
    old = contents(out)
    stopped(point, signal.SIGKILL, "merge", adapter, "-o", out, "--force", "--weights", 2)
    assert contents(out) == old


def test_without_an_atomic_swap_a_kill_between_the_renames_loses_nothing(adapter, tmp_path, out):
    adapterctl.merge(adapter, out)
    old = contents(out)
    arguments = ("merge", adapter, "-o", out, "--force", "--weights", 2)
    stopped("staging.Path, 'rename'", signal.SIGKILL, *arguments, swaps=False)
    assert not out.exists()
    with pytest.raises(adapterctl.InputError, match="--force"):
        adapterctl.merge(adapter, out)
    assert (contents(out), names(tmp_path)) == (old, {"base", "adapter", "out"})


@pytest.mark.parametrize("swaps", [True, False])
def test_force_replaces_an_earlier_output(swaps, adapter, tmp_path, out, monkeypatch):
    if not swaps:
        monkeypatch.setattr(staging, "_exchange", lambda left, right: False)
    adapterctl.merge(adapter, out, max_shard_size="100KB")
    adapterctl.merge(adapter, out, weights=[2], force=True)
    adapterctl.merge(adapter, tmp_path / "fresh", weights=[2])
    assert contents(out) == contents(tmp_path / "fresh")
    assert names(tmp_path) == {"base", "adapter", "out", "fresh"}


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "model.safetensors", ".git/HEAD"])
def test_force_spares_an_output_that_someone_added_to(name, adapter, out):
    adapterctl.merge(adapter, out)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    with pytest.raises(adapterctl.InputError, match="more than its receipt"):
        adapterctl.merge(adapter, out, force=True)
    assert (out / name).read_text() == "mine"


def test_force_spares_a_folder_that_is_not_ours(matrices, adapter, out):
    shutil.copytree(matrices.folder, out)
    with pytest.raises(adapterctl.InputError, match="not an output"):
        adapterctl.merge(adapter, out, force=True)


def test_an_empty_folder_or_a_link_to_one_is_filled(adapter, tmp_path, out):
    (tmp_path / "elsewhere").mkdir()
    out.symlink_to(tmp_path / "elsewhere")
    adapterctl.merge(adapter, out)
    assert out.is_symlink()
    assert (tmp_path / "elsewhere" / "model.safetensors").is_file()


def test_a_private_folder_stays_private(adapter, out):
    out.mkdir(mode=0o700)
    for _ in ("empty", "an earlier output"):
        adapterctl.merge(adapter, out, force=True)
        assert out.stat().st_mode & 0o777 == 0o700


def test_the_current_folder_is_not_replaced_under_the_users_shell(adapter, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    with pytest.raises(adapterctl.InputError, match="current folder"):
        adapterctl.merge(adapter, ".")
    adapterctl.merge(adapter, "merged")
    assert names(out) == {"merged"}


def test_no_name_leads_out_of_the_stage(tmp_path, out):
    with (
        pytest.raises(adapterctl.InputError, match="outside its folder"),
        staging.staged(out, [], 0, force=False) as stage,
    ):
        stage.put("../escaped", b"")
    assert not names(tmp_path)


@pytest.mark.parametrize(("undo", "name"), [(True, "undo.json"), (False, "receipt.json")])
def test_no_record_is_written_that_is_too_large_to_read(undo, name, adapter, out, monkeypatch):
    monkeypatch.setattr(receipts, "MAX_DOCUMENT_BYTES", 300)
    with pytest.raises(adapterctl.InputError, match=f"{name} would be .* the limit is 300 bytes"):
        adapterctl.merge(adapter, out, undo=undo)
    assert not out.exists()


@pytest.mark.parametrize("size", [0, 1, 4096, 8192, 8193, 20_000])
def test_a_file_of_unknown_size_is_written_whole(size, out, monkeypatch):
    monkeypatch.setattr(disk, "_BUFFER_BYTES", 2 * disk.BLOCK)
    wanted = np.random.default_rng(0).bytes(size)
    with staging.staged(out, [], 0, force=False) as stage:
        stage.put_large("file", (wanted[at : at + 3000] for at in range(0, size, 3000)))
    assert (out / "file").read_bytes() == wanted


@pytest.mark.parametrize(
    "where", ["base", "base/merged", "adapter", "adapter/a/b", ".", "link/new"]
)
def test_an_output_that_overlaps_an_input_is_refused_even_with_force(where, adapter, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "base")
    before = contents(tmp_path)
    with pytest.raises(adapterctl.InputError, match="the input"):
        adapterctl.merge(adapter, tmp_path / where, force=True)
    assert contents(tmp_path) == before


def test_an_output_that_the_bases_files_link_into_is_refused(matrices, adapter, tmp_path, out):
    adapterctl.merge(adapter, out)
    (matrices.folder / "model.safetensors").unlink()
    (matrices.folder / "model.safetensors").symlink_to(out / "model.safetensors")
    with pytest.raises(adapterctl.InputError, match="holds the input"):
        adapterctl.merge(adapter, out, force=True)


def test_two_writers_do_not_share_an_output(adapter, out):
    rivals = []

    def rival(done, total):
        rivals.extend([] if rivals else [run_cli("merge", adapter, "-o", out)])

    adapterctl.merge(adapter, out, progress=rival)
    assert "Another process is writing" in rivals[0].stderr
    assert adapterctl.verify(out, quick=True).passed


def test_too_little_space_is_found_before_any_work(adapter, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(adapterctl.InputError, match=r"1\.0 kB free"):
        adapterctl.merge(
            adapter, tmp_path / "new" / "out", progress=lambda *_: pytest.fail("began")
        )
    assert names(tmp_path) == {"base", "adapter"}


@pytest.mark.parametrize("call", ["write", "fsync"])
@pytest.mark.parametrize("after", [0, 1, 2])
def test_a_disk_that_fills_part_way_leaves_nothing(
    call, after, adapter, tmp_path, out, monkeypatch
):
    real, calls = getattr(os, call), iter(range(1000))

    def failing(descriptor, *data):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, *data)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        with pytest.raises(adapterctl.InputError, match="No space left"):
            adapterctl.merge(adapter, out)
    assert names(tmp_path) == {"base", "adapter"}


def test_a_real_limit_on_file_size_gives_a_clear_error(adapter, tmp_path, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = run_cli("merge", adapter, "-o", out, preexec_fn=limit)
    assert (done.returncode, done.stderr) == (1, f"Error: Could not write {out}: File too large.\n")
    assert names(tmp_path) == {"base", "adapter"}


@given(
    sizes=st.lists(st.sampled_from([0, 1, 100, 4095, 4096, 4097, 8192, 20_000]), min_size=1),
    order=st.randoms(),
    direct=st.booleans(),
)
def test_pieces_written_in_any_order_make_the_file(sizes, order, direct, tmp_path_factory):
    sizes = [*sizes, 3]
    wanted = np.random.default_rng(0).integers(0, 256, sum(sizes), np.uint8)
    pieces = list(zip(np.cumsum([0, *sizes[:-1]]).tolist(), sizes, strict=True))
    order.shuffle(pieces)
    path = tmp_path_factory.mktemp("disk") / "file"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "_BUFFER_BYTES", 2 * disk.BLOCK)
        if not direct:
            patch.delattr(os, "O_DIRECT", raising=False)
        writer = disk.Disk()
        file = writer.create(path, len(wanted))
        for start, size in pieces:
            with writer.stream(file, start) as put:
                for chunk in np.array_split(wanted[start : start + size], 3):
                    put(chunk)
        writer.finish()
    assert path.read_bytes() == wanted.tobytes()
