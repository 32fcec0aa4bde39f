"""Many adapters in one run: in turn, and on a real Dask cluster."""

import json
import os
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import dask
import peft
import pytest
from click.testing import CliRunner
from distributed import LocalCluster
from distributed.utils import get_mp_context

import adapterctl
from adapterctl.adapters import reading
from adapterctl.api import stored
from adapterctl.cli.gate import command
from tests.support import backends
from tests.support.files import WEIGHTS, edit_tensors
from tests.support.language import choice_task, text_task, write_suite


@pytest.fixture
def suite(tmp_path):
    return write_suite(tmp_path, choice_task(max_drop=0.5), text_task())


@pytest.fixture
def forked_workers():
    """Workers, and a dead one's successor, fork from a new process that imports torch once."""
    settings = {"multiprocessing-method": "forkserver", "profile.enabled": False}
    with dask.config.set({f"distributed.worker.{name}": to for name, to in settings.items()}):
        get_mp_context().set_forkserver_preload(["tests.support.worker"])
        yield


def fleet_of(*arguments, **options):
    try:
        return adapterctl.gate_many(*arguments, **options)
    except adapterctl.FleetError as error:
        return error.result


def scores_of(verdict):
    return pytest.approx([task.candidate for task in verdict.tasks], abs=1e-4)


def test_each_scores_as_it_does_alone_on_a_base_that_is_loaded_once(
    base, gentle, harsh, suite, tmp_path, loads, monkeypatch
):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    others = [
        base.train(tmp_path / "dora", use_dora=True).folder,
        base.train(tmp_path / "head", target_modules=["lm_head", "embed_tokens"]).folder,
        base.train(tmp_path / "prompt", prompt).folder,
    ]
    fleet = fleet_of([harsh, *others, gentle], suite=suite)
    assert len(loads) == 1
    assert (fleet.verdict, fleet.adapters[-1].verdict) == ("refuse", "pass")
    assert fleet_of([harsh, *others, gentle], suite=suite) == fleet
    assert len(loads) == 1
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "another"))
    for gated in fleet.adapters:
        try:
            alone = adapterctl.gate(gated.reference, suite=suite)
        except adapterctl.AdapterctlError as error:
            alone = error.result
        assert [task.candidate for task in gated.details.tasks] == scores_of(alone)


def test_it_goes_past_a_broken_adapter_to_the_gravest_code(gentle, harsh, suite, tmp_path):
    (shutil.copytree(gentle, broken := tmp_path / "broken") / WEIGHTS).write_bytes(b"cut")

    def run(*arguments):
        return CliRunner().invoke(command, [*map(str, arguments), "--suite", suite])

    found = run(broken, "absent", gentle, "--junit", tmp_path / "fleet.xml")
    assert found.exit_code == 1
    assert [line.split()[1] for line in found.stdout.splitlines()[1:]] == ["error", "error", "pass"]
    assert ElementTree.parse(tmp_path / "fleet.xml").getroot().get("errors") == "2"
    found = run(broken, harsh, "--json", "--markdown", tmp_path / "fleet.md")
    assert (found.exit_code, json.loads(found.stdout)["verdict"]) == (3, "refuse")
    assert "1 refused, 1 not run" in (tmp_path / "fleet.md").read_text()


def test_a_row_for_missing_scores_says_how_to_record_them(gentle, tmp_path):
    task = {"name": "judge", "kind": "recorded", "metric": "acc", "max_drop": 0.1}
    (gated,) = fleet_of([gentle], suite=write_suite(tmp_path, task)).adapters
    assert gated.verdict == "inconclusive"
    assert "eval record" in gated.reasons[0]


def test_a_path_is_not_taken_for_a_name_and_threads_keep_no_base(gentle, suite):
    adapterctl.Registry().add(gentle, "absent")
    with ThreadPoolExecutor(1) as threads:
        found = fleet_of([Path("absent"), "absent"], suite=suite, scheduler=threads)
    assert [gated.verdict for gated in found.adapters] == ["error", "pass"]
    assert not adapterctl.api.fleet._judges


def test_an_alias_and_tags_choose_versions_and_each_meets_its_own_release(gentle, harsh, suite):
    registry = adapterctl.Registry()
    for name, team in (("a", "cx"), ("b", "cx"), ("c", "ops")):
        registry.promote(registry.add(harsh, name).reference, "live")
        registry.promote(registry.add(gentle, name, tags={"team": team}).reference, "next")
    fleet = fleet_of("a@next", alias="next", tags={"team": "cx"}, against="@live", suite=suite)
    assert [(g.reference, g.details.against) for g in fleet.adapters] == [
        ("a:2", "a:1"),
        ("b:2", "b:1"),
    ]


def test_the_plan_takes_one_look_at_the_registry_and_none_at_tensors(
    gentle, harsh, suite, monkeypatch
):
    for name in "abc":
        adapterctl.Registry().add(gentle, name, tags={"team": name})
    asked, read = [], []
    look_up, assemble = stored.look_up, reading.assemble
    monkeypatch.setattr(stored, "look_up", lambda refs: asked.append(len(refs)) or look_up(refs))
    monkeypatch.setattr(reading, "assemble", lambda *a: read.append(a[0]) or assemble(*a))
    fleet_of([str(harsh), "a", "b:1"], tags={"team": "c"}, suite=suite)
    assert (asked[0], sorted(read)) == (3, sorted([str(harsh), "a:1", "b:1", "c:1"]))
    found = fleet_of(["a", "b:7", "c"], suite=suite).adapters
    assert [(g.reference, g.verdict) for g in found] == [
        ("a:1", "pass"),
        ("b:7", "error"),
        ("c:1", "pass"),
    ]


def test_a_base_that_is_written_again_during_a_run_is_loaded_again(
    base, gentle, harsh, suite, tmp_path, loads
):
    copy = shutil.copytree(base.folder, tmp_path / "copy")

    def rewrite(done, total):
        edit_tensors(copy / "model.safetensors", lambda t: t["model.norm.weight"].neg_())

    first, second = fleet_of([gentle, harsh], suite=suite, base=copy, progress=rewrite).adapters
    assert len(loads) == 2
    assert first.details.tasks[1].baseline != second.details.tasks[1].baseline


def test_a_cluster_that_loses_a_worker_gives_the_verdicts_of_a_serial_run(
    base, harsh, suite, tmp_path, monkeypatch, forked_workers
):
    folders = [harsh, *(base.train(tmp_path / str(n), size=0.01, seed=n).folder for n in range(7))]

    def register():
        for number, folder in enumerate(folders):
            adapterctl.Registry().add(folder, f"tenant-{number}", tags={"fleet": "all"})

    register()
    serial = fleet_of(tags={"fleet": "all"}, suite=suite)
    with backends.backend("postgresql", tmp_path, monkeypatch) as shared:
        (registry := adapterctl.Registry()).init(shared.store)
        register()
        options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
        # Even with no dashboard, the scheduler serves HTTP, and by default on a fixed port.
        http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs=http, **options) as c:
            sharing = []

            def kill_a_busy_worker(done, total):
                busy = [w for w in c.scheduler.workers.values() if w.processing]
                if done == 2:
                    sharing.extend(busy)
                    os.kill(busy[0].pid, signal.SIGKILL)

            spread = fleet_of(
                tags={"fleet": "all"},
                suite=suite,
                scheduler=c.scheduler_address,
                progress=kill_a_busy_worker,
            )
        gated = Counter(event.name for event in registry.log() if event.action == "gate")
    assert len(sharing) == 2
    assert gated == {f"tenant-{number}": 1 for number in range(len(folders))}
    assert {found.verdict for found in serial.adapters} == {"pass", "refuse"}
    for ours, theirs in zip(serial.adapters, spread.adapters, strict=True):
        assert (ours.reference, ours.verdict) == (theirs.reference, theirs.verdict)
        assert [task.candidate for task in theirs.details.tasks] == scores_of(ours.details)
