"""One process that runs all of the manual's examples, so that torch is imported once.

It can't be pytest's own, because huggingface_hub reads the Hub's address as it is imported. For the
same reason, this module imports no library until `start` has set the environment.
"""

import contextlib
import gc
import io
import os
import runpy
import sys
from unittest import mock
from urllib.parse import urlsplit

_variables = {}


def start(environment):
    os.environ.update(environment)
    hub = urlsplit(environment["HF_ENDPOINT"])

    def allow_only_the_hub(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            address = arguments[1] if event == "socket.connect" else arguments
            if address[:2] != (hub.hostname, hub.port):
                raise RuntimeError(f"An example tried to reach {address}.")

    sys.addaudithook(allow_only_the_hub)
    gc.set_threshold(200_000)


def open_page(folder):
    os.chdir(folder)
    os.environ["ADAPTERCTL_HOME"] = str(folder / ".registry")
    _variables.clear()


def run(program, *arguments):
    """Run `adapterctl` or a Python script. Returns its exit code, its output and its errors."""
    output, errors, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            if program == "python":
                with mock.patch("sys.argv", list(arguments)):
                    runpy.run_path(arguments[0], run_name="__main__")
            else:
                from adapterctl.cli.group import verbs

                verbs(arguments, prog_name=program)
        except SystemExit as exit:
            code = exit.code or 0
    gc.freeze()
    return code, output.getvalue(), errors.getvalue()


def execute(source, given):
    """Run a statement after the page's earlier ones. ``given`` makes the names that it lacks."""
    for name, make in given.items():
        if name not in _variables:
            _variables[name] = eval(make, {n: __import__(n) for n in ("torch", "transformers")})
    exec(source, _variables)
