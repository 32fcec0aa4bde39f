"""Take local paths and secrets out of what is about to leave this machine."""

import json
import re
from collections.abc import Iterable
from typing import Any

from adapterctl.documents import Json, render
from adapterctl.hub.repositories import NAME
from adapterctl.paths import expanded

LOCAL = "local"
"""Stands in for a model's path. Some loaders insist on a name there."""

_SECRET = re.compile(
    r"\b(hf|api_org)_[A-Za-z0-9]{30,}\b"
    r"|\b(postgres(ql)?|sqlite)(\+\w+)?://[^\s\"'`)]+"
    r"|\b\w+://[^\s/:@\"']*:[^\s/@\"']+@[^\s\"'`)]+"  # Any address with a password.
)
_PATH_KEY = re.compile(r"(^|_)(file|path|dir|folder)$")
_REST = r"[^\s\"'`<>()\[\],|]*"
_ABSOLUTE = re.compile(r"~?/[^/\s]+/|[A-Za-z]:[\\/]|\\\\\w")
_ROOT = r"(?:~|/[\w.-]+)/|[A-Za-z]:\\(?=\w)"
# TRL's cards link to the base by putting its path after the Hub's address.
_PATH_IN_TEXT = re.compile(
    rf"(?<=[\"'`])(?:{_ROOT})[^\n\"'`]*(?=[\"'`])"  # In quotes, it may have spaces.
    rf"|(?<=\w: )(?:{_ROOT})[^\n#]*[^\s#](?= +#|$)"  # So may a setting's value.
    rf"|(?:(?<![\w/.<~*)}}-])|(?<=\.co/)|(?<=file://))(?:{_ROOT}){_REST}",
    re.MULTILINE,
)
_PATH_START = re.compile(r"(?:(?<![\w./])|(?<=\.co/)(?=[/.~])|(?<=file://))(?=\S)")
_TAIL = re.compile(rf"(?!\w){_REST}")
_SAME_EVERYWHERE = re.compile(r"/(v\d+|api|docs|bin|dev|etc|lib|proc|usr|path/to)/|~/\.cache/")


def without_paths(settings: Json) -> Json:
    """Settings less the paths that libraries leave in them. It asks nothing of this machine."""
    cleaned: Json = json.loads(json.dumps(settings), object_hook=_clean)
    return cleaned


def _clean(found: Json) -> Json:
    for key, value in found.items():
        if not isinstance(value, str):
            continue
        if key.endswith("name_or_path") or key == "model_name":
            found[key] = value if re.fullmatch(f"({NAME})?", value) else LOCAL
        elif _SECRET.fullmatch(value) or _is_path(key, value):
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
    text = _SECRET.sub("hidden", text)
    found = {path for path in _PATH_IN_TEXT.findall(text) if not _SAME_EVERYWHERE.match(path)}
    paths = {*found, *filter(None, known), str(expanded("~"))} - {"/", "~"}
    # Axolotl names a model after its output folder, less the first slash.
    paths |= {path[1:] for path in paths if path.startswith("/") and path.count("/") > 1}
    lengths, starts = sorted(set(map(len, paths)), reverse=True), {path[0] for path in paths}
    pieces, done = [], 0
    for at in (start.start() for start in _PATH_START.finditer(text)):
        if at >= done and text[at] in starts:
            ends = (_TAIL.match(text, at + n) for n in lengths if text[at : at + n] in paths)
            if tail := next(filter(None, ends), None):
                pieces += [text[done:at], LOCAL]
                done = tail.end()
    return "".join([*pieces, text[done:]])
