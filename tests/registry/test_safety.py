import json
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

import adapterctl
from tests.support.files import ROOT, Matrices, contents


def stress(mode, adapters):
    command = [sys.executable, "-m", "tests.support.stress", mode, *map(str, adapters)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_sixteen_writers_beside_gc_lose_and_duplicate_nothing(registry, trained, tmp_path):
    adapters = [trained(seed) for seed in range(33)]
    found = stress("crowd", adapters)  # On SQLite they also race to create the database.
    assert found["codes"] == [0] * 17
    numbers = {adapter: number for adapter, number, is_new, _ in found["answers"] if is_new}
    assert sum(is_new for _, _, is_new, _ in found["answers"]) == 33
    assert sorted(numbers.values()) == list(range(1, 34))
    assert all(numbers[adapter] == number for adapter, number, *_ in found["answers"])
    assert registry.fsck().passed
    for adapter in adapters:
        files = registry.show(f"support:{numbers[str(adapter)]}").files
        assert {file.name: file.sha256 for file in files} == contents(adapter)
    moves = [event for event in registry.log("support") if event.action == "promote"]
    assert len(moves) == sum(number != previous for _, number, _, previous in found["answers"])
    assert all(later.details["previous"] == earlier.version for earlier, later in pairwise(moves))
    assert registry.show("support@live").version == moves[-1].version


def test_sigkill_before_each_write_leaves_it_whole(registry, trained):
    outcomes = stress("kill", map(trained, range(60)))
    assert len(outcomes) > 25
    assert outcomes == [-signal.SIGKILL] * len(outcomes)


def test_no_space_at_each_file_is_a_clear_error_and_leaves_it_whole(own, trained):
    outcomes = stress("fill", map(trained, range(60)))
    assert len(outcomes) > 8
    assert outcomes == [0] * len(outcomes)


def test_a_disk_that_really_fills_leaves_it_whole(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.call(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]):
        pytest.skip("needs the right to mount a tmpfs")
    try:
        registry, base = adapterctl.Registry(disk / "registry.db"), Matrices(tmp_path / "large")
        for seed, rank in enumerate((1, 2, 256)):
            base.adapter(tmp_path / f"rank-{rank}", rank=rank, seed=seed)
        registry.add(tmp_path / "rank-1", "support")
        with pytest.raises(adapterctl.InputError, match="No space left"):
            registry.add(tmp_path / "rank-256", "support")
        with (disk / "ballast").open("wb", buffering=0) as file:
            file.write(bytes(1 << 20))
        with pytest.raises(adapterctl.InputError, match="disk is full"):
            registry.promote("support", "live")
        assert registry.fsck().passed
        (disk / "ballast").unlink()
        assert registry.add(tmp_path / "rank-2", "support").version == 2
    finally:
        subprocess.check_call(["umount", disk])
