"""`python examples/tutorial.py` runs the page for real. This holds it to the CLI in between."""

import click

from adapterctl.cli.group import verbs
from examples.tutorial import ROOT, commands


def test_each_command_of_the_tutorial_parses():
    seen = []
    for (program, *words), code in commands():
        if program == "python":
            assert (ROOT / words[0]).is_file()
            continue
        command = verbs
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        command.make_context(command.name, words)
        seen.append((command.name, code))
    story = [("train", 0), ("gate", 3), ("gate", 0), ("promote", 0), ("merge", 0), ("vllm", 0)]
    assert [step for step in dict.fromkeys(seen) if step in story] == story
