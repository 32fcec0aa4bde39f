"""Repositories' names, and their places in the Hub's cache."""

import re
from dataclasses import dataclass
from pathlib import Path

SCHEME = "hf://"
NAME = r"\w[\w.-]*(/\w[\w.-]*)?"

_REPOSITORY = re.compile(rf"(?P<name>{NAME})(@(?P<revision>[\w./-]+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")

    @property
    def commit(self) -> str | None:
        return self.revision if self.revision and _COMMIT.fullmatch(self.revision) else None


def parse(reference: str) -> Repository | None:
    """The repository that ``reference`` names, or None when it can only be a path."""
    found = _REPOSITORY.fullmatch(reference.removeprefix(SCHEME))
    return Repository(found["name"], found["revision"]) if found else None


def snapshot(repository: Repository) -> Path | None:
    """What this machine last downloaded under that name, which may be only some of its files.

    This reads the cache's documented layout, since the client's own look-up is slow to import.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "--".join(["models", *repository.name.split("/")]))
    commit, ref = repository.commit, root / "refs" / (repository.revision or "main")
    if commit is None and ref.is_file():
        commit = Repository(repository.name, ref.read_text(errors="replace").strip()).commit
    return (
        root / "snapshots" / commit if commit and (root / "snapshots" / commit).is_dir() else None
    )


def snapshot_of(folder: Path) -> Repository | None:
    """The commit that a folder in the Hub's cache is a download of."""
    match folder.parts[-3:]:
        case (root, "snapshots", commit) if root.startswith("models--"):
            found = parse(f"{root.removeprefix('models--').replace('--', '/')}@{commit}")
            return found if found and found.commit else None
    return None
