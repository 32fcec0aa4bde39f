"""Take local paths and secrets out of what is about to leave this machine."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from adapterctl.documents import Json, render

LOCAL = "local"
"""Stands in for a model's path. Some loaders insist on a name there."""

_SECRET = re.compile(
    r"\b(hf|api_org)_[A-Za-z0-9]{30,}\b"
    r"|\b(postgres(ql)?|sqlite)(\+\w+)?://[^\s\"'`)]+"
    r"|\b\w+://[^\s/:@\"']*:[^\s/@\"']+@[^\s\"'`)]+"  # Any address with a password.
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH_KEY = re.compile(r"(^|_)(file|path|dir|folder)$")
_ABSOLUTE = re.compile(r"~?/[^/\s]+/|[A-Za-z]:[\\/]|\\\\\w")
# TRL's cards link to the base by putting its path after the Hub's address.
_PATH_IN_TEXT = re.compile(
    r"(?:(?<![\w/.<:-])|(?<=\.co/)|(?<=adapter:)|(?<=file://))"
    r"(?P<path>(?:~|\.\.?|/(?P<root>[\w.-]+))/[^\s\"'`<>()\[\],|]*|[A-Za-z]:\\[^\s\"'`<>()|]*)"
)
_USUAL_ROOTS = {
    *("home", "Users", "root", "mnt", "tmp", "data", "workspace", "scratch", "content", "kaggle"),
    *("opt", "var", "srv", "media", "Volumes", "fsx", "lustre", "gpfs", "nfs", "work", "models"),
}


def without_paths(settings: Json) -> Json:
    """Settings less the paths that libraries leave in them. It asks nothing of this machine."""
    cleaned: Json = json.loads(json.dumps(settings), object_hook=_clean)
    return cleaned


def _clean(found: Json) -> Json:
    for key, value in found.items():
        if not isinstance(value, str):
            continue
        if key.endswith("name_or_path") and value and not _HUB_ID.fullmatch(value):
            found[key] = LOCAL
        elif _SECRET.fullmatch(value) or (_is_path(key, value) and "name_or_path" not in key):
            found[key] = None
    return found


def _is_path(key: str, value: str) -> bool:
    return bool(_PATH_KEY.search(key)) and ("/" in value or "\\" in value)


def is_settings_file(name: str) -> bool:
    return name.endswith("config.json")


def settings_file(name: str, data: bytes) -> bytes:
    """The same for a file. Any that has nothing to hide keeps its bytes."""
    try:
        found = json.loads(data) if is_settings_file(name) else None
        cleaned = without_paths(found) if isinstance(found, dict) else found
    except (ValueError, RecursionError):
        return data
    return data if json.dumps(cleaned) == json.dumps(found) else render(cleaned)


def remaining(value: Any, field: str = "") -> list[str]:
    """The fields that still hold a path or a secret. Taking those out could change behaviour."""
    if isinstance(value, str):
        return [field] if _ABSOLUTE.match(value) or _SECRET.search(value) else []
    if isinstance(value, dict):
        return [name for key, item in value.items() for name in remaining(item, field or key)]
    items = value if isinstance(value, list) else []
    return [name for item in items for name in remaining(item, field)]


def prose(text: str, known: Iterable[str | None] = ()) -> str:
    """Text less its secrets, the ``known`` paths, and whatever else looks like a path here."""

    def hide(found: re.Match[str]) -> str:
        root = found["root"]
        is_path = not root or root in _USUAL_ROOTS or os.path.isdir(f"/{root}")  # noqa: PTH112
        # "./LICENSE" is a link within the repository.
        return LOCAL if is_path and not found["path"].startswith("./") else found[0]

    text = _SECRET.sub("hidden", text)
    for path in sorted({*filter(None, known), str(Path.home())} - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(path)}(?!\w)[^\s\"'`<>()\[\],|]*", LOCAL, text)
    return _PATH_IN_TEXT.sub(hide, text)
