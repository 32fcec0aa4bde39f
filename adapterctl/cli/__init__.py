"""The ``adapterctl`` command. Each verb's module parses, calls the API and renders."""

from adapterctl.cli.group import main as main
