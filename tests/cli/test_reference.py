"""The reference names everything that users can type."""

import dataclasses
import inspect
import re

import click

import adapterctl
from adapterctl.api.choices import ModelOptions
from adapterctl.cli.group import verbs
from adapterctl.training.settings import TrainingOptions
from tests.support.files import ROOT

PAGES = [ROOT / "docs/reference.md", *ROOT.glob("docs/reference/*.md")]
REFERENCE = "".join(page.read_text(encoding="utf-8") for page in PAGES)
PUBLIC = {name: getattr(adapterctl, name) for name in adapterctl.__all__}
OPTIONS = {"ModelOptions": ModelOptions, "TrainingOptions": TrainingOptions}


def commands(group, path=()):
    for name in group.list_commands(None):
        if isinstance(command := group.get_command(None, name), click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def absent(words):
    return sorted(word for word in set(words) if not re.search(rf"{word}\b", REFERENCE))


def keywords(function):
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from OPTIONS[
                re.search(r"\w+Options", str(parameter.annotation))[0]
            ].__annotations__
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield parameter.name


def test_it_has_every_command_and_option():
    found = dict(commands(verbs))
    assert {"merge", "export onnx", "db upgrade"} <= found.keys()
    assert not absent(f"(`|adapterctl ){name}" for name in found)
    parameters = [parameter for command in found.values() for parameter in command.params]
    assert not absent(o for p in parameters for o in (*p.opts, *p.secondary_opts) if "--" in o)


def test_it_has_every_public_name_and_keyword():
    methods = {n: f for n, f in vars(adapterctl.Registry).items() if not n.startswith("_")}
    functions = filter(inspect.isfunction, [*PUBLIC.values(), *methods.values()])
    assert not absent([*PUBLIC, *methods])
    assert not absent(word.replace("_", "[_-]") for f in functions for word in keywords(f))


def test_it_has_every_field_of_every_result():
    results = filter(dataclasses.is_dataclass, PUBLIC.values())
    assert not absent(f"`{field.name}" for kind in results for field in dataclasses.fields(kind))
