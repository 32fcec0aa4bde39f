"""Add a folder that a command has just written to the registry."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from adapterctl.api.registry import Registry
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import AdapterctlError, InputError, RefusedError
from adapterctl.registry.values import Added


def register(
    folder: Path,
    name: str,
    *,
    tags: Mapping[str, str] | None = None,
    parents: Sequence[Location] = (),
    allow_base_mismatch: bool = False,
) -> Added:
    """The work is done by now, so an error says that it is safe, and how to finish."""
    try:
        return Registry().add(
            folder, name, tags=tags, parents=parents, allow_base_mismatch=allow_base_mismatch
        )
    except AdapterctlError as error:
        kind = RefusedError if isinstance(error, RefusedError) else InputError
        again = shlex.join(["adapterctl", "add", str(folder), name])
        raise kind(
            f"Wrote {folder}, but could not register it. {error.summary}",
            error.problems,
            f"{error.hint} Nothing is lost: once that is put right, run `{again}`.".strip(),
        ) from error
