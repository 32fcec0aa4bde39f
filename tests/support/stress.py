"""Run in a process of its own: it forks writers, and harms them.

python -m tests.support.stress crowd|kill|fill ADAPTERS...
"""

import errno
import functools
import gc
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress

import botocore.loaders
import botocore.session
import s3fs
import sqlalchemy as sa

import adapterctl

FORK = multiprocessing.get_context("fork")
WRITERS = 16


def warm_up(adapter):
    """Do once what every child would: import, and read the description of S3's API."""
    with tempfile.TemporaryDirectory() as folder:
        registry = adapterctl.Registry(f"{folder}/registry.db")
        registry.add(adapter, "first")
        registry.gc()
    if os.environ.get("ADAPTERCTL_DB", "").startswith("postgresql"):
        sa.create_engine("postgresql+psycopg://")
        files = botocore.loaders.JSONFileLoader
        files.load_file = staticmethod(functools.cache(files().load_file))
        botocore.session.Session().create_client("s3")
    gc.disable()


def start(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    return process


def finish(process):
    process.join()
    return process.exitcode


def crowd(adapters):
    """All add the first adapter, and then their own, while blobs are made garbage and collected."""
    barrier, done, answers = FORK.Barrier(WRITERS + 1), FORK.Event(), FORK.SimpleQueue()

    def write(own):
        registry = adapterctl.Registry()
        barrier.wait()
        for adapter in (adapters[0], *own):
            registry.rm(registry.add(adapter, f"scratch-{os.getpid()}").reference)
            added = registry.add(adapter, "support")
            move = registry.promote(added.reference, "live")
            answers.put([adapter, added.version, added.is_new, move.previous])

    def collect():
        barrier.wait()
        while not done.wait(0.02):
            adapterctl.Registry().gc()

    collector = start(collect)
    writers = [start(write, adapters[1 + n :: WRITERS]) for n in range(WRITERS)]
    codes = list(map(finish, writers))
    done.set()
    codes.append(finish(collector))
    found = []
    while not answers.empty():
        found.append(answers.get())
    return {"codes": codes, "answers": found}


def before_each_write(action, on_rows):
    """Call ``action`` before each change to a file, a row or an object, and before each commit."""

    def on_file(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.chmod"):
            action()

    def on_statement(connection, cursor, statement, *_):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            connection.info["wrote"] = True
            action()

    def on_call(system, method, *arguments, call=s3fs.S3FileSystem._call_s3, **options):
        if method.startswith(("put", "delete")):
            action()
        return call(system, method, *arguments, **options)

    sys.dont_write_bytecode = True
    sys.addaudithook(on_file)
    s3fs.S3FileSystem._call_s3 = on_call
    if not on_rows:
        return
    sa.event.listen(sa.Engine, "before_cursor_execute", on_statement)
    sa.event.listen(
        sa.Engine, "commit", lambda connection: connection.info.get("wrote") and action()
    )


def interrupt(adapters, harm):
    """Take an adapter through its life, harmed at the first write, then the second, and so on."""

    def live(step):
        check()  # What the last one left. The parent stays clear of S3, whose client can't fork.
        steps, registry = itertools.count(), adapterctl.Registry()
        before_each_write(lambda: next(steps) == step and harm(), harm is not fill_the_disk)
        with suppress(adapterctl.InputError):
            reference = registry.add(adapters[step + 1], "support", tags={"a": "b"}).reference
            registry.promote(reference, "live")
            registry.rollback("support@live")
            registry.rm(reference)
            registry.gc()
        sys.exit(10 if next(steps) <= step else 0)

    def check():
        registry = adapterctl.Registry()
        registry.fsck()
        found, holder = set(), None
        for event in registry.log("support"):
            found ^= {event.version} if event.action in ("add", "rm") else set()
            holder = event.version if event.action in ("promote", "rollback") else holder
        versions = registry.list("support")
        assert {version.version for version in versions} == found
        assert all(version.tags for version in versions[1:])
        assert registry.show("support@live").version == holder
        if holder != 1:
            registry.rollback("support@live")
        for version in versions[1:]:
            registry.rm(version.reference)
        registry.gc()

    def begin():
        adapterctl.Registry().add(adapters[0], "support")
        adapterctl.Registry().promote("support", "live")

    finish(start(begin))
    outcomes = []
    while (code := finish(start(live, len(outcomes)))) != 10:
        outcomes.append(code)
    return outcomes


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


if __name__ == "__main__":
    mode, *folders = sys.argv[1:]
    warm_up(folders[0])
    harms = {"kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "fill": fill_the_disk}
    print(json.dumps(crowd(folders) if mode == "crowd" else interrupt(folders, harms[mode])))
