"""Fetch files from the Hub into its usual cache."""

from collections.abc import Callable
from glob import escape
from pathlib import Path

from adapterctl.errors import InputError, RefusedError, some
from adapterctl.hub.failures import OfflineError, explained
from adapterctl.hub.repositories import Repository, snapshot
from adapterctl.hub.trees import Tree, has_hash, look_up

Choose = Callable[[list[str], Callable[[str], Path]], list[str]]
"""Picks from a repository's file names, given a function that fetches one of them."""


def fetch(tree: Tree, name: str) -> Path:
    """One file, checked against its hash."""
    from huggingface_hub import hf_hub_download

    repository = tree.repository
    for again in (False, True):  # The first copy may be a damaged one from the cache.
        with explained(repository):
            path = Path(
                hf_hub_download(
                    repository.name, name, revision=repository.revision, force_download=again
                )
            )
        if has_hash(path, tree.hashes[name]):
            return path
    for copy in (path.resolve(), path):  # So that no later command finds it in the cache.
        copy.unlink(missing_ok=True)
    raise RefusedError(
        f"{name} of {repository} does not have the hash that the Hub gives for it.",
        hint="It was downloaded twice. Check any proxy or mirror on the way.",
    )


def download(
    repository: Repository, choose: Choose, checked: bool = False
) -> tuple[Path, Repository]:
    """Download the files that ``choose`` picks. Returns their folder and the pinned repository.

    What comes now is checked against its hash; with ``checked``, so is what the cache had.
    Offline, it answers from the cache, where nothing can be.
    """
    from huggingface_hub import snapshot_download

    name = repository.name
    try:
        tree = look_up(repository, or_folder=True)
    except OfflineError as error:
        if cached := snapshot(repository):
            return cached, Repository(name, cached.name)
        summary = f"{repository} is neither a folder here nor in the Hub's cache."
        raise InputError(summary, [error.summary], error.hint) from error
    wanted = choose(list(tree.hashes), lambda file: fetch(tree, file))
    earlier = None if checked else snapshot(tree.repository)
    unchecked = [file for file in wanted if not (earlier and (earlier / file).exists())]
    with explained(repository):
        # By the revision's own name, so that the cache can answer to that name offline.
        patterns = list(map(escape, wanted))
        folder = Path(
            snapshot_download(name, revision=repository.revision, allow_patterns=patterns)
        )
    if folder.name != tree.repository.revision:
        raise InputError(f"{repository} moved on while {some(wanted)} came. Run this again.")
    for file in unchecked:
        fetch(tree, file)
    return folder, tree.repository
