"""Digests of a base's tokenizer, in parts that stay the same when transformers saves it again.

Saving moves the template between files, and rewrites tokenizer.json, so bytes won't do.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from adapterctl import cache
from adapterctl.adapters.folders import TEMPLATES, VOCABULARIES
from adapterctl.adapters.vocabularies import vocabularies
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import Json, digest_of, digest_of_file, read_document, read_object
from adapterctl.errors import InputError

_FAST, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_VOCABULARY, _FRAME, _TEMPLATE = "vocabulary", "post-processor", "chat template"
_TOKENS = ("bos_token", "eos_token")


def of_checkpoint(checkpoint: Checkpoint) -> dict[str, str]:
    return digests(checkpoint.others, checkpoint.folder.joinpath)


def digests(names: Collection[str], fetch: Callable[[str], Path]) -> dict[str, str]:
    """A short digest of each part that these files have."""
    settings = _settings(fetch(_SETTINGS)) if _SETTINGS in names else {}
    parts = {role: settings.get(role) for role in _TOKENS}
    parts = {role: t.get("content") if isinstance(t, dict) else t for role, t in parts.items()}
    if _FAST in names:
        parts |= _fast(fetch(_FAST))
    else:
        parts |= {name: digest_of_file(fetch(name)) for name in vocabularies(names)}
    parts[_TEMPLATE] = _template(names, fetch, settings)
    return {part: digest_of(value)[:16] for part, value in parts.items() if value}


def inherited(parts: dict[str, str], own: Collection[str]) -> dict[str, str]:
    """Those that matter to an adapter which was saved with the files ``own``."""
    replaced: set[str] = set()
    for files, theirs in (
        (VOCABULARIES, (_VOCABULARY, _FRAME, *vocabularies(parts))),
        ((_SETTINGS,), (*_TOKENS, _TEMPLATE)),  # The template may be among the settings.
        (TEMPLATES, (_TEMPLATE,)),
    ):
        replaced.update(theirs if any(name in own for name in files) else ())
    return {part: digest for part, digest in parts.items() if part not in replaced}


def _settings(path: Path) -> Json:
    with suppress(InputError):  # Whatever needs the tokenizer will say what is wrong with it.
        return read_object(path)
    return {}


def _fast(path: Path) -> Json:
    """Cached, since parsing a large one would take as long as the rest of an `add`."""
    content = digest_of_file(path)
    parts: Json | None = cache.get("tokenizer-parts", content)
    if parts is None:
        match found := _settings(path):
            case {"model": {"vocab": dict(ids)}}:
                vocabulary = digest_of(sorted(ids.items()))
            case {"model": {"vocab": list(scored)}}:  # Saving may change a score's last digit.
                vocabulary = digest_of([pair[:1] for pair in scored if isinstance(pair, list)])
            case _:
                vocabulary = content
        parts = {_VOCABULARY: vocabulary, _FRAME: _frame(found.get("post_processor")) or [None]}
        cache.put("tokenizer-parts", content, parts)
    return parts


def _frame(processor: object) -> list[object]:
    """The tokens that go round a text, which is None."""
    match processor:
        case {"processors": list(steps)}:
            return next(filter(None, map(_frame, steps)), [])
        case {"cls": [first, _], "sep": [last, _]}:
            return [first, None, last]
        case {"single": list(pieces)}:
            return list(map(_special, pieces))
    return []


def _special(piece: object) -> object:
    match piece:
        case {"SpecialToken": {"id": token}}:
            return token
    return None


def _template(names: Collection[str], fetch: Callable[[str], Path], settings: Json) -> str:
    """The default one. A file of its own comes before the settings, as in transformers."""
    if TEMPLATES[0] in names:
        found = read_document(fetch(TEMPLATES[0])).decode("utf-8-sig", errors="replace")
    elif isinstance(found := settings.get("chat_template") or "", list):
        named = (one for one in found if isinstance(one, dict) and one.get("name") == "default")
        found = next(named, {}).get("template", "")
    return "\n".join(str(found).splitlines())  # As Jinja reads it.
