"""How an adapter's tokenizer differs from the base's, which is the only one that a server loads."""

from collections.abc import Collection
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
_SETTINGS = folders.TOKENIZER_SETTINGS[0]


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
    def notes(self) -> list[str]:
        end = self.end_token or f"number {some(map(str, sorted(self.stops)))}"
        note = f"Its end token is {end}, not the base's. Stop on it in each request."
        return [note] if self.stops else []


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
    new = [token for token, number in ids.items() if known.get(token) != number]
    end = end if end != end_token(before) else None
    stops = {*_stops(base, after), *([known[end]] if end in known else [])}
    stops -= {*_stops(base, before), known.get(str(end_token(before)), -1)}
    return Difference(
        own if own != template(before) else None,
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
    return {}


def template(files: Files) -> str | None:
    if (file := files.get(folders.TEMPLATES[0])) is not None:
        return (read_document(file) if isinstance(file, Path) else file).decode(errors="replace")
    found = (document(files, folders.TEMPLATES[1]) or document(files, _SETTINGS)).get(
        "chat_template"
    )
    if isinstance(found, list):
        named = {str(t.get("name")): t.get("template") for t in found if isinstance(t, dict)}
        found = named.get("default")
    # JSON can hold half a surrogate pair, which no file can.
    return found.encode(errors="replace").decode() if isinstance(found, str) else None


def end_token(files: Files) -> str | None:
    token = document(files, _SETTINGS).get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
