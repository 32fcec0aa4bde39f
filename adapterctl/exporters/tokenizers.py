"""How an adapter's tokenizer differs from the base's, which is the only one that a server loads."""

from dataclasses import dataclass
from pathlib import Path

from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import read_document
from adapterctl.errors import InputError, some
from adapterctl.merging.companions import Files, added_tokens, document, output_files

_SETTINGS = folders.TOKENIZER_SETTINGS[0]


@dataclass(frozen=True, slots=True)
class Difference:
    template: str | None = None  # Its chat template, unless that is the base's.
    end_token: str | None = None  # Likewise.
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
        end = self.end_token
        return (
            [f"Its end token is {end}, not the base's. Stop on it in each request."] if end else []
        )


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
    return Difference(
        own if own != template(before) else None,
        end if end != end_token(before) else None,
        tuple(new),
    )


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
    return token.get("content") if isinstance(token, dict) else token
