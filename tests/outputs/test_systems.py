"""Other systems, as far as this one can stand in for them: their missing calls and their rules."""

import errno
import fcntl
import os
import re
import stat
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import psutil
import pytest

import adapterctl
from adapterctl import parallel
from adapterctl.merging.kernels import weights
from adapterctl.outputs import disk, staging
from tests.support.files import assert_unmerges, contents

LINUX_ONLY = ("O_DIRECT", "posix_fallocate", "posix_fadvise", "sched_getaffinity", "fdatasync")
POSIX_ONLY = ("pread", "preadv", "pwrite", "pwritev")
F_FULLFSYNC = 51


def refuse(patch, name, number, when):
    real = getattr(os, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    patch.setattr(os, name, call)


def leave_linux(patch, platform, *missing):
    for module in (disk, staging, parallel):
        patch.setattr(module, "sys", SimpleNamespace(platform=platform))
    for name in (*LINUX_ONLY, *missing):
        patch.delattr(os, name, raising=False)
    patch.delattr(staging, "ctypes")


def macos(patch):
    """Returns the inodes that get a full sync."""
    leave_linux(patch, "darwin")
    synced, real = [], fcntl.fcntl

    def control(descriptor, command, *rest):
        if command != F_FULLFSYNC:
            return real(descriptor, command, *rest)
        return synced.append(os.fstat(descriptor).st_ino)

    patch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    patch.setattr(fcntl, "fcntl", control)
    return synced


def windows(patch):
    def in_use(path, *_):
        return any(Path(file.path).is_relative_to(path) for file in psutil.Process().open_files())

    def read_only(descriptor):
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY

    leave_linux(patch, "win32", *POSIX_ONLY)
    patch.setattr(Path, "is_mount", None)  # Python 3.11 raises.
    refuse(patch, "fsync", errno.EBADF, read_only)  # Which a folder always is.
    refuse(patch, "rename", errno.EEXIST, lambda _, target: Path(target).exists())
    refuse(patch, "rename", errno.EACCES, in_use)


def network_mount(patch):
    patch.setattr(staging, "_exchange", lambda left, right: False)
    refuse(patch, "open", errno.EINVAL, lambda _, flags, *rest: flags & os.O_DIRECT)
    refuse(patch, "posix_fallocate", errno.EOPNOTSUPP, lambda *_: True)
    refuse(patch, "fsync", errno.EINVAL, lambda file: stat.S_ISDIR(os.fstat(file).st_mode))


@pytest.mark.parametrize("system", [macos, windows, network_mount])
def test_a_merge_is_the_same_replaces_an_output_and_unmerges(
    system, matrices, adapter, tmp_path, out, monkeypatch
):
    adapterctl.merge(adapter, tmp_path / "linux", max_shard_size="100KB")
    system(monkeypatch)
    out.mkdir()
    adapterctl.merge(adapter, out, weights=[2])
    adapterctl.merge(adapter, out, max_shard_size="100KB", force=True)
    assert contents(out) == contents(tmp_path / "linux")
    assert_unmerges(out, matrices.folder)
    assert not list(tmp_path.glob(".*"))


def test_macos_empties_the_drives_cache_before_and_after_the_rename(adapter, out, monkeypatch):
    synced = macos(monkeypatch)
    adapterctl.merge(adapter, out)
    assert synced == [out.stat().st_ino, out.parent.stat().st_ino]


def test_the_undos_prediction_compiles_for_arm_with_no_step_fused():
    """Arm's compilers like to fuse a product and a sum, which would change the last bit."""
    code = weights.predict("BF16", "BF16", True, True).inspect_llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for triple, name in (("arm64-apple-darwin", "apple-m1"), ("aarch64-linux-gnu", "neoverse-n1")):
        machine = llvm.Target.from_triple(triple).create_target_machine(name, opt=3, jit=True)
        module = llvm.parse_assembly(re.sub(r"(?m)^target .*", "", code))
        module.triple, module.data_layout = triple, str(machine.target_data)
        assembly = machine.emit_assembly(module)
        assert "fmul" in assembly
        assert not re.search(r"\bfn?(ml[as]|madd|msub)", assembly)
