"""The files that go with the merged weights: the tokenizer, the config and the rest."""

from pathlib import Path
from typing import Any

from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import Json, parse_object, read_document, render
from adapterctl.errors import InputError, some
from adapterctl.merging.configs import text_section

Files = dict[str, Path | bytes]
"""By name: the base's own file, or other content."""

_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_GENERATION = "generation_config.json"
_GENERATION_TOKENS = {f"{role}_token_id" for role in ("bos", "eos", "pad", "decoder_start")}


def output_files(
    base: Checkpoint, adapters: list[Adapter], config: Json
) -> tuple[Files, list[str]]:
    """The output's files other than weights, and notes on those that are not the base's."""
    names = [name for name in base.others if not name.startswith(f"{files.RECORDS}/")]
    own: Files = {name: base.edited.get(name, base.folder / name) for name in names}
    saved: dict[str, bytes] = {}
    for adapter in adapters:
        if clashes := [n for n, data in adapter.files.items() if saved.setdefault(n, data) != data]:
            raise InputError(
                f"The adapters were saved with different copies of {some(clashes)}.",
                hint="Keep the one that the merged model should use, and remove the others.",
            )
    differing = {n: data for n, data in saved.items() if n not in own or _bytes(own[n]) != data}
    shadowing = _shadowing(saved) if differing else set()
    result = {name: file for name, file in own.items() if name in saved or name not in shadowing}
    result |= differing
    notes = [f"Took {some(differing, 8)} from the adapter."] if differing else []
    if differing:
        notes += _reconcile(own, result, config)
    notes += _set_padding(result, config)
    if base.config and config != base.config:
        result[files.CONFIG] = render(config)
    return result, notes


def _shadowing(saved: dict[str, bytes]) -> set[str]:
    """The base's files that a loader would let override what was saved with the adapter."""
    names = set()
    if _TOKENIZER_CONFIG in saved:
        names |= set(folders.TOKENIZER_SETTINGS)
    if saved.keys() & set(folders.VOCABULARIES):
        names.add(_TOKENIZER)
    inline = document(dict(saved), _TOKENIZER_CONFIG).get("chat_template")
    if inline or saved.keys() & set(folders.TEMPLATES):
        names |= set(folders.TEMPLATES)
    return names


def _reconcile(own: Files, result: Files, config: Json) -> list[str]:
    """Keep the model and its new tokenizer working together."""
    notes = []
    old, new = (document(found, _TOKENIZER_CONFIG) for found in (own, result))
    template = old.get("chat_template")
    if isinstance(template, str) and not (
        new.get("chat_template") or result.keys() & folders.TEMPLATES
    ):
        result[folders.TEMPLATES[0]] = template.encode()
    ids = added_tokens(result)
    rows = text_section(config).get("vocab_size")
    highest = max(ids.values(), default=0)
    if (
        isinstance(rows, int)
        and highest >= rows
        and highest > max(added_tokens(own).values(), default=0)
    ):
        raise InputError(
            f"The adapter's tokenizer has token {highest:,}; the model has {rows:,} embeddings.",
            hint="The new rows were not saved. Save the adapter with save_embedding_layers=True.",
        )
    end = _content(new.get("eos_token"))
    if end != _content(old.get("eos_token")) and end in ids:
        # transformers takes these from the config only while there is no generation config.
        settings = (text_section(config) | config).items()
        special = {k: v for k, v in settings if k in _GENERATION_TOKENS and v is not None}
        generation = document(result, _GENERATION) or special
        stops = generation.get("eos_token_id", special.get("eos_token_id"))
        stops = stops if isinstance(stops, list) else [stops] * (stops is not None)
        if ids[end] not in stops:
            result[_GENERATION] = render(generation | {"eos_token_id": [*stops, ids[end]]})
            notes.append(f"Added the adapter's end token, {end}, to those that stop generation.")
    return notes


def _set_padding(result: Files, config: Json) -> list[str]:
    """A decoder's classifier takes no batch until its config says which token is padding."""
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if not classifies or text_section(config).get("pad_token_id") is not None:
        return []
    token = special_token(result, "pad_token")
    if (found := added_tokens(result).get(token)) is None:
        return []
    text_section(config)["pad_token_id"] = found
    return [f"Set pad_token_id to the tokenizer's {token}."]


def added_tokens(found: Files) -> dict[str, int]:
    """Their ids, from wherever a fast or a slow tokenizer keeps them."""
    ids = document(found, "added_tokens.json")
    listed = document(found, _TOKENIZER).get("added_tokens")
    if isinstance(listed, list):
        ids |= {_content(token): token.get("id") for token in listed if isinstance(token, dict)}
    numbered = document(found, _TOKENIZER_CONFIG).get("added_tokens_decoder")
    if isinstance(numbered, dict):
        ids |= {_content(token): int(n) for n, token in numbered.items() if n.isdecimal()}
    return {token: number for token, number in ids.items() if isinstance(number, int)}


def special_token(found: Files, role: str) -> str:
    """The text of the tokenizer's ``eos_token``, say."""
    return _content(document(found, _TOKENIZER_CONFIG).get(role))


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def document(found: Files, name: str) -> Json:
    return parse_object(_bytes(found[name]), name) if name in found else {}


def _bytes(file: Path | bytes) -> bytes:
    return read_document(file) if isinstance(file, Path) else file
