"""What the Hub says of a commit's files, and whether files here are those."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterctl.hub.failures import TIMEOUT_SECONDS, explained
from adapterctl.hub.repositories import Repository


@dataclass(frozen=True, slots=True)
class Tree:
    repository: Repository  # At a commit.
    is_private: bool
    hashes: dict[str, str]  # By file: "sha256:", "xet:" or, for a small one, "git:" and its value.


def look_up(repository: Repository, or_folder: bool = False) -> Tree:
    from huggingface_hub.hf_api import HfApi, RepoFile

    name, api = repository.name, HfApi()
    with explained(repository, or_folder):
        info = api.model_info(name, revision=repository.revision, timeout=TIMEOUT_SECONDS)
        entries = api.list_repo_tree(name, recursive=True, revision=info.sha)
        hashes = {file.path: _stated(file) for file in entries if isinstance(file, RepoFile)}
    return Tree(Repository(name, info.sha), bool(info.private), hashes)


def _stated(file: Any) -> str:
    if file.lfs:
        return f"sha256:{file.lfs.sha256}"
    return f"xet:{file.xet_hash}" if file.xet_hash else f"git:{file.blob_id}"


def has_hash(path: Path, stated: str) -> bool:
    if not path.is_file():
        return False
    kind, _, value = stated.partition(":")
    if kind == "git":
        from huggingface_hub.utils.sha import git_hash

        return git_hash(path.read_bytes(), "sha256" if len(value) == 64 else "sha1") == value
    if kind == "xet":
        from hf_xet import hash_files

        return bool(hash_files([str(path)])[0].hash == value)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == value
