"""Real vLLM and llama.cpp servers, on loopback and with their telemetry off."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil

from tests.support.files import unavailable

LOOPBACK = "127.0.0.1"
_START_SECONDS = 600


def vllm_environment():
    """With vLLM's own programs first on the path."""
    if not (program := os.environ.get("ADAPTERCTL_TEST_VLLM")):
        unavailable("vLLM, at ADAPTERCTL_TEST_VLLM")
    switches = ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
    return os.environ | dict.fromkeys(switches, "1") | {
        "PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Else each process compiles vLLM and torch anew.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process fewer to start.
    }  # fmt: skip


@contextmanager
def vllm(bundle, log, *arguments, **environment):
    """Start a bundle by its own script, from another folder. Yields its address."""
    command = [bundle / "start.sh", "--enforce-eager", "--max-model-len", "64"]
    command += ["--max-num-batched-tokens", "256", *arguments]
    with _serving(command, log, vllm_environment() | environment) as address:
        yield address


@contextmanager
def llama_server(base, adapter, log):
    if not shutil.which("llama-server"):
        unavailable("llama-server")
    command = ["llama-server", "-m", base, "--lora", adapter, "--offline", "--no-ui"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--fit", "off"]
    command += ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
    with _serving(command, log, os.environ) as address:
        yield address


@contextmanager
def _serving(command, log, environment):
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    address, deadline = f"http://{LOOPBACK}:{port}", time.monotonic() + _START_SECONDS
    with log.open("w") as file:
        server = subprocess.Popen(
            [*map(str, command), "--host", LOOPBACK, "--port", str(port)],
            cwd=log.parent,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        with httpx2.Client() as client:
            while not _is_ready(client, address):
                assert server.poll() is None, log.read_text()[-4000:]
                assert time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.1)
        root = psutil.Process(server.pid)
        sockets = [s for p in (root, *root.children(recursive=True)) for s in p.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {LOOPBACK}
        yield address
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_ready(client, address):
    try:
        return client.get(f"{address}/health").is_success
    except httpx2.TransportError:
        return False
