"""The registry's commands with 100,000 versions, beside the same through MLflow's client.

Both use SQLite, and both are filled by copying the rows of a version that was really added.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import adapterctl
from adapterctl.registry import results, verdicts, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import parse
from adapterctl.registry.values import Result
from benchmarks import inputs
from benchmarks.inputs import LARGE as BASE
from benchmarks.page import table
from benchmarks.timing import CLI, side_by_side

NAMES, EACH = 1000, 100
ROUNDS = 5
CLIENT = "import mlflow; c = mlflow.MlflowClient('sqlite:///{0}', 'sqlite:///{0}'); "


def multiply(file, plan):
    """Copy each table's rows once for every ``i``, with the given columns worked out anew."""
    with closing(sqlite3.connect(file)) as database, database:
        for name, (copies, changes) in plan.items():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({name})")]
            values = ", ".join(changes.get(column, f'"{column}"') for column in columns)
            database.execute(
                "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < ?) "
                f"INSERT INTO {name} SELECT {values} FROM n, {name}",
                [copies],
            )


def fill_ours(folder, adapter, base, each=EACH):
    from adapterctl.evaluation.suites import load_suite

    with adapterctl.Registry(folder / "registry.db") as registry:
        registry.add(adapter, "first", base=base, tags={"team": "cx"})
        with Database().writing() as connection:
            subject = results.subject_of(versions.resolve(connection, parse("first")))
            results.put(connection, "key", subject, Result("arc", {"acc": 0.5}, 400))
            verdicts.record(
                connection, subject, "general", load_suite("general").digest, "pass", {}
            )
    total, digest = NAMES * each, "printf('%064d', i)"
    version = {"name": f"'adapter-' || (i % {NAMES})", "number": f"i / {NAMES} + 1"}
    multiply(
        folder / "registry.db",
        {
            "names": (NAMES, {"name": "'adapter-' || i", "last_number": str(each)}),
            "versions": (total, version | {"id": "i + 2", "digest": digest}),
            "files": (total, {"version_id": "i + 2"}),
            "tags": (total, {"version_id": "i + 2"}),
            "results": (total, {"id": "i + 2", "key": "'key' || i", "adapter": digest}),
            "metrics": (total, {"result_id": "i + 2", "value": "i * 7919 % 100003 / 100003.0"}),
            "verdicts": (total, {"id": "i + 2", "adapter": digest}),
            "events": (total, version | {"id": "NULL"}),
        },
    )


def fill_mlflow(folder, python):
    make = "c.create_registered_model('first'); "
    make += "c.create_model_version('first', 's3://b/k', tags={'team': 'cx'})"
    subprocess.run(
        [python, "-c", CLIENT.format(folder / "mlflow.db") + make], cwd=folder, check=True
    )
    version = {"name": f"'adapter-' || (i % {NAMES})", "version": f"i / {NAMES} + 1"}
    multiply(
        folder / "mlflow.db",
        {
            "registered_models": (NAMES, {"name": "'adapter-' || i"}),
            "model_versions": (NAMES * EACH, version),
            "model_version_tags": (NAMES * EACH, version),
        },
    )


def commands(work):
    python = inputs.peer(work, "mlflow", "mlflow==3.19.*").with_name("python")
    base = inputs.base(work, BASE)
    small, large = (inputs.adapter(work, base, rank) for rank in (1, 16))
    ours = inputs.once(work / "registry", lambda folder: fill_ours(folder, small, BASE))
    theirs = inputs.once(work / "mlflow", lambda folder: fill_mlflow(folder, python))

    def client(code):
        return [python, "-c", CLIENT.format(live / "mlflow.db") + code]

    def library(code):
        return [sys.executable, "-c", f"import adapterctl; adapterctl.Registry().{code}"]

    def reset():
        """So that each `add` stores its file, and each `promote` moves its alias."""
        shutil.copytree(ours, live, dirs_exist_ok=True)
        shutil.copytree(theirs, live, dirs_exist_ok=True)

    os.environ["ADAPTERCTL_HOME"] = str(live := work / "scratch")
    megabytes = (large / "adapter_model.safetensors").stat().st_size / 1e6
    pairs = {
        "`list NAME`": (
            "list adapter-500",
            "list('adapter-500')",
            "print(c.search_model_versions(\"name='adapter-500'\"))",
        ),
        "`show`": (
            "show adapter-500:50",
            "show('adapter-500:50')",
            "print(c.get_model_version('adapter-500', 50))",
        ),
        "`promote` to `prod`": (
            "promote adapter-500:50 prod",
            "promote('adapter-500:50', 'prod')",
            "c.set_registered_model_alias('adapter-500', 'prod', 50)",
        ),
        "`list`": ("list", "list()", "print(c.search_registered_models(max_results=1000))"),
        "`list`, the best 10 by a metric": (
            "list --sort arc/acc --reverse --limit 10",
            "list(sort='arc/acc', reverse=True, limit=10)",
            None,
        ),
        "`list --all`": ("list --all", "list(all_versions=True)", None),
        f"`add`, {megabytes:.0f} MB": (
            f"add {large} new --base {BASE}",
            f"add('{large}', 'new', base='{BASE}')",
            None,
        ),
    }
    runs = {}
    for name, (line, call, peer) in pairs.items():
        runs |= {(name, 0): [CLI, *line.split()], (name, 1): library(call)}
        runs |= {(name, 2): client(peer)} if peer else {}
    found, rows = side_by_side(runs, live, [large], ROUNDS, reset), []
    for name in pairs:
        own, call, peer = (found.get((name, n)) for n in range(3))
        beside = [f"{peer.seconds:.2f}", own.speed_up(peer)] if peer else ["", ""]
        rows.append([name, own, own.peak, f"{call.seconds:.2f}", *beside])
    titles = ["Run", "Seconds (range)", "Peak MB", "In Python", "MLflow", "Faster than MLflow"]
    return table(titles, rows)
