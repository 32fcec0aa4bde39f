"""Shell completion of the registry's references."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem

import adapterctl
from adapterctl.errors import AdapterctlError


def references(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    from adapterctl.registry import addresses

    with suppress(AdapterctlError):  # An error would land in the middle of the user's line.
        if addresses.in_use() and "/" not in typed:
            return list(map(CompletionItem, adapterctl.Registry().complete(typed)))
    return []


def adapters(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[CompletionItem]:
    return references(context, parameter, typed) or [CompletionItem(typed, type="file")]
