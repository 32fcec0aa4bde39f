"""Learn a base's names without reading or downloading its weights."""

from contextlib import suppress
from pathlib import Path

from adapterctl import hub
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import shared_layout
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Checkpoint, open_checkpoint
from adapterctl.checkpoints.layout import Layout
from adapterctl.documents import read_object
from adapterctl.errors import InputError


def layout(base: str, adapters: list[Adapter], trust_remote_code: bool) -> Layout | None:
    """None when the base can't be found, or only its weights could tell."""
    with suppress(InputError):
        found = shared_layout(outline(base), adapters, trust_remote_code)
        return found if found.parameters else None
    return None


def outline(base: str) -> Checkpoint:
    """Its headers if it is on this machine, and else its config from the Hub."""
    repository = hub.parse(base)
    if repository is None or Path(base).exists():
        return open_checkpoint(Path(base))
    if folder := hub.snapshot(repository):
        with suppress(InputError):
            return open_checkpoint(folder)
    if files.CONFIG not in (tree := hub.look_up(repository)).hashes:
        raise InputError(f"{base} has no {files.CONFIG}.")
    path = hub.fetch(tree, files.CONFIG)
    return Checkpoint(base, path.parent, read_object(path), {}, None, [files.CONFIG], [])
