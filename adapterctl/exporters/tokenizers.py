"""How an adapter's tokenizer differs from the base's, which is the only one that a server loads."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import Json, read_document
from adapterctl.errors import InputError, some
from adapterctl.merging.companions import Files, added_tokens, document, output_files
from adapterctl.merging.configs import text_section

GENERATION = "generation_config.json"
_SETTINGS, _SPECIAL_TOKENS, _ = folders.TOKENIZER_SETTINGS


@dataclass(frozen=True, slots=True)
class Difference:
    template: str | None = None  # Its chat template, unless that is the base's.
    end_token: str | None = None  # Likewise.
    stops: frozenset[int] = frozenset()  # The tokens that end its answers, and not the base's.
    new_tokens: tuple[str, ...] = ()

    @property
    def obstacles(self) -> list[str]:
        new = some(self.new_tokens)
        return (
            [f"Its tokenizer has tokens that the base lacks or numbers otherwise: {new}."]
            if new
            else []
        )

    @property
    def about_stops(self) -> str:
        end = self.end_token or f"number {some(map(str, sorted(self.stops)))}"
        return f"Its end token is {end}, not the base's."


def difference(base: Checkpoint, adapter: Adapter) -> Difference:
    if not adapter.files:
        return Difference()
    try:
        return _compare(base, adapter)
    except InputError as error:
        summary = f"Can't compare the tokenizer of {adapter.label} with the base's."
        raise InputError(summary, error.lines) from error


def _compare(base: Checkpoint, adapter: Adapter) -> Difference:
    # No config, so no complaint about the embedding's size: any new token is refused here.
    before, after = (output_files(base, found, {})[0] for found in ([], [adapter]))
    own, end = template(after), end_token(after)
    # Naming one of the base's own tokens as padding lists it among the added ones.
    known = (words := _vocabulary(before)) | added_tokens(before)
    ids = (_vocabulary(after) if words else {}) | added_tokens(after)
    if not words:  # SentencePiece's file is not read, so its special tokens are known by name.
        named = _special_tokens(before).values()
        known = {token: number for token, number in ids.items() if token in named} | known
    new = [token for token, number in ids.items() if known.get(token) != number]
    end = end if end != end_token(before) else None
    stops = {*_stops(base, after), *([known[end]] if end in known else [])}
    stops -= {*_stops(base, before), known.get(str(end_token(before)), -1)}
    return Difference(
        None if own is None or _as_read(own) in map(_as_read, _templates(before)) else own,
        end,
        frozenset(stops),
        tuple(new),
    )


def stopping_at(base: Checkpoint, stops: Collection[int]) -> Json:
    """The base's generation settings, with these tokens among those that end an answer."""
    files = output_files(base, [], {})[0]
    return document(files, GENERATION) | {"eos_token_id": [*_stops(base, files), *sorted(stops)]}


def _stops(base: Checkpoint, files: Files) -> list[int]:
    settings = text_section(base.config) | base.config | document(files, GENERATION)
    found = settings.get("eos_token_id")
    return [n for n in (found if isinstance(found, list) else [found]) if type(n) is int]


def _vocabulary(files: Files) -> dict[str, int]:
    match document(files, "tokenizer.json"):
        case {"model": {"vocab": dict(ids)}}:
            return ids
        case {"model": {"vocab": list(pieces)}}:  # Unigram's, each with its score.
            return {str(p[0]): n for n, p in enumerate(pieces) if isinstance(p, list) and p}
    return {token: n for token, n in document(files, "vocab.json").items() if type(n) is int}


def template(files: Files) -> str | None:
    return next(_templates(files), None)


def _templates(files: Files) -> Iterator[str]:
    """A processor's may differ from its tokenizer's, and saving either makes its own the first."""
    if (file := files.get(folders.TEMPLATES[0])) is not None:
        yield (read_document(file) if isinstance(file, Path) else file).decode(errors="replace")
    for name in (folders.TEMPLATES[1], _SETTINGS):
        found = document(files, name).get("chat_template")
        if isinstance(found, list):
            named = {str(t.get("name")): t.get("template") for t in found if isinstance(t, dict)}
            found = named.get("default")
        if isinstance(found, str):  # JSON can hold half a surrogate pair, which no file can.
            yield found.encode(errors="replace").decode()


def _as_read(template: str) -> str:
    """Jinja takes every kind of line end alike, and drops the last."""
    return re.sub(r"\r\n?", "\n", template).removesuffix("\n")


def end_token(files: Files) -> str | None:
    return _special_tokens(files).get("eos_token")


def _special_tokens(files: Files) -> dict[str, str]:
    """By role."""
    settings = document(files, _SPECIAL_TOKENS) | document(files, _SETTINGS)
    texts = {role: t.get("content") if isinstance(t, dict) else t for role, t in settings.items()}
    return {role: t for role, t in texts.items() if role.endswith("_token") and isinstance(t, str)}
