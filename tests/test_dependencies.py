"""pyproject.toml against the package's imports. `python3 run.py walk` tests a real install."""

import ast
import re
import sys
import tomllib

from tests.support.files import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = {n: e for n, e in PROJECT["optional-dependencies"].items() if n not in ("all", "dev")}
DECLARED = [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)]

DISTRIBUTIONS = {"yaml": "pyyaml", "pydantic_core": "pydantic"}  # pydantic pins its core exactly.
DRIVERS = {"psycopg", "s3fs"}  # SQLAlchemy and fsspec load these, by a URL's scheme.


def imports():
    for path in (ROOT / "adapterctl").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_what_is_imported_is_what_is_declared():
    modules = {name.partition(".")[0] for name in imports()} - sys.stdlib_module_names
    used = {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in modules - {"adapterctl"}}
    assert used | DRIVERS == {re.match(r"[\w-]+", line)[0] for line in DECLARED}


def test_each_dependency_has_a_floor():
    assert not [line for line in DECLARED if ">=" not in line]


def test_all_is_every_extra():
    assert PROJECT["optional-dependencies"]["all"] == [f"adapterctl[{','.join(sorted(EXTRAS))}]"]
