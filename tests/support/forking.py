"""Run commands as forks of one process that has imported everything, and so start at once.

Each has its own environment, exit code and streams, as a command that a shell starts would.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

_PRELOADED = (
    *(f"adapterctl.api.{name}" for name in ("registry", "add", "push", "merge", "matching")),
    *("adapterctl.cli", "alembic.command", "alembic.config", "pydantic.type_adapter"),
    *("huggingface_hub._commit_api", "huggingface_hub._snapshot_download", "httpcore2"),
    "sqlalchemy.dialects.sqlite",
)


@contextmanager
def commands():
    """Yields a function like `run_cli`."""
    with tempfile.TemporaryDirectory() as folder:
        # Should a setting of the Hub's client outlive the reload below, it reaches nothing.
        isolated = {"HF_ENDPOINT": "none", "HF_HOME": folder, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, folder]
        with subprocess.Popen(command, env=_environment(isolated), **pipes) as parent:

            def run(*arguments, env=()):
                job = [list(map(str, arguments)), _environment(env), str(Path.cwd())]
                print(json.dumps(job), file=parent.stdin, flush=True)
                code = int(parent.stdout.readline())
                streams = (Path(folder, name).read_text() for name in "12")
                return subprocess.CompletedProcess(arguments, code, *streams)

            yield run


def _environment(changes):
    return os.environ | {"PYTHONSAFEPATH": "1"} | dict(changes)


def _serve(folder):
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(_run(folder, *json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run(folder, arguments, environment, directory):
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    try:
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        importlib.reload(sys.modules["huggingface_hub.constants"])
        sys.argv[1:] = arguments
        sys.modules["adapterctl.cli"].main()
    except SystemExit as end:
        return end.code
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
