"""Every command and its Python call, at the usual size and at ten times it."""

import multiprocessing
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import httpx2

import adapterctl
from benchmarks import cases
from benchmarks.page import table
from benchmarks.scenes import Scene
from benchmarks.timing import CLI, measure, side_by_side
from tests.support import hub, servers

TITLES = ["Command, s", "10x", "Call, s", "10x", "The call grows", "Peak MB", "10x"]


def timed_call(case):
    start = time.perf_counter()
    case.call()
    return time.perf_counter() - start


def grown(work, dimension):
    usual = Scene(work)
    return usual, replace(usual, **{dimension: 10 * getattr(usual, dimension)})


def rows_of(pairs, prepare):
    """The calls share one process, in which each has run once before it is timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def call(case):
            prepare(case)
            os.sync()
            return process.submit(timed_call, case).result()

        def command(case):
            prepare(case)
            os.sync()
            return measure([CLI, *case.words])

        for pair in pairs:
            call(pair[0])
            small, large = map(call, pair)
            seconds, megabytes = zip(*map(command, pair), strict=True)
            words, comma, remark = pair[0].label.partition(",")
            yield [
                f"`{words}`{comma}{remark}",
                *(f"{value:.2f}" for value in (*seconds, small, large)),
                f"{large / small:.1f}x",
                *(f"{value:,.0f}" for value in megabytes),
            ]


def growth(work, dimension):
    scenes = grown(work, dimension)
    pairs = list(zip(*map(getattr(cases, dimension), scenes), strict=True))
    with hub.serving(work) as server:
        os.environ |= server.machine(work / "scratch")
        for scene in scenes:
            server.publish(f"org/{scene.adapter.name}", scene.adapter)

        def prepare(case):
            scenes[0].clear(case.home)
            server.repos.pop("org/new", None)
            server.received = b""

        rows = list(rows_of(pairs, prepare))
    sizes = " and ".join(f"{getattr(scene, dimension):,}" for scene in scenes)
    return table([f"{dimension.capitalize()}: {sizes}", *TITLES], rows)


def start(work):
    commands = {
        "Python, doing nothing": [sys.executable, "-c", ""],
        "`import adapterctl`": [sys.executable, "-c", "import adapterctl"],
        "`adapterctl --help`": [CLI, "--help"],
        "`adapterctl export onnx --help`": [CLI, "export", "onnx", "--help"],
    }
    return table(
        ["Run", "Seconds (range)"], side_by_side(commands, work / "scratch", [], 9).items()
    )


def layers(work):
    return growth(work, "layers")


def rank(work):
    return growth(work, "rank")


def adapters(work):
    return growth(work, "adapters")


def rows(work):
    return growth(work, "rows")


def versions(work):
    return growth(work, "versions")


def served(work):
    if not os.environ.get("ADAPTERCTL_TEST_VLLM"):
        return "Not measured: ADAPTERCTL_TEST_VLLM did not name vLLM's program."
    scenes, folder = grown(work, "adapters"), work / "served"
    shutil.rmtree(folder, ignore_errors=True)
    adapterctl.export_vllm(scenes[0].adapter, folder / "first", include_base=True, max_loras=48)
    bundles = [folder / str(scene.adapters) for scene in scenes]
    for scene, bundle in zip(scenes, bundles, strict=True):
        adapterctl.export_vllm(scene.many, bundle, with_probes=True)
    options = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with servers.vllm(folder / "first", folder / "log", "--dtype=float32", **options) as url:

        def prepare(case):
            for card in httpx2.get(f"{url}/v1/models").json()["data"]:
                if card["id"].startswith("tenant"):
                    httpx2.post(f"{url}/v1/unload_lora_adapter", json={"lora_name": card["id"]})
            if case.function == "verify_server":
                adapterctl.deploy(*case.positional)

        pairs = zip(*(cases.served(bundle, url) for bundle in bundles), strict=True)
        rows = list(rows_of(pairs, prepare))
    return table([f"Adapters: {' and '.join(bundle.name for bundle in bundles)}", *TITLES], rows)
