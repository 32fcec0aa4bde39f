"""Run a command beside a new PostgreSQL server and a new S3 server, both on loopback.

    python3 .ci/servers.py python3 run.py test

`initdb`, `postgres` and SeaweedFS's `weed` must be on PATH. The command finds the servers in
ADAPTERCTL_TEST_POSTGRES and ADAPTERCTL_TEST_S3. They stop, and their data goes, when it ends.
"""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

LOOPBACK = "127.0.0.1"
START_SECONDS = 90


def free_ports(number):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(number)]
        return [found.getsockname()[1] for found in sockets]


def start(stack, command, folder, is_ready, stop=signal.SIGKILL, **options):
    log = stack.enter_context((folder / "log").open("w"))
    server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
    stack.callback(server.wait)
    stack.callback(server.send_signal, stop)
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{command[0]} did not start:\n{(folder / 'log').read_text()[-4000:]}")
        time.sleep(0.2)


def postgresql(stack, folder):
    (port,), password = free_ports(1), secrets.token_hex(8)
    (folder / "password").write_text(password)
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    if user:
        shutil.chown(folder, **user)
    subprocess.run(
        ["initdb", "data", "-U", "test", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8"],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        check=True,
        **user,
    )
    command = ["postgres", "-D", "data", "-h", LOOPBACK, "-p", str(port), "-k", ""]
    ask = ["pg_isready", "-q", "-h", LOOPBACK, "-p", str(port)]
    start(stack, command, folder, lambda: not subprocess.call(ask), signal.SIGQUIT, **user)
    return {"ADAPTERCTL_TEST_POSTGRES": f"postgresql://test:{password}@{LOOPBACK}:{port}/postgres"}


def s3(stack, folder):
    secret, parts = secrets.token_hex(8), ("s3", "master", "volume", "filer")
    keys = [{"accessKey": "test", "secretKey": secret}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    settings = dict(zip(names, free_ports(len(names)), strict=True)) | {
        "dir": ".",
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    endpoint = f"http://{LOOPBACK}:{settings['s3.port']}"

    def answers():
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(endpoint, timeout=2)
        except OSError as error:
            return isinstance(error, urllib.error.HTTPError)
        return True

    start(stack, ["weed", "server", *(f"-{k}={v}" for k, v in settings.items())], folder, answers)
    return {"ADAPTERCTL_TEST_S3": f"http://test:{secret}@{LOOPBACK}:{settings['s3.port']}"}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        environment = dict(os.environ)
        for server in (postgresql, s3):
            environment |= server(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        sys.exit(subprocess.call(sys.argv[1:], env=environment))
