"""The tokenizer and templates that go with a new adapter."""

from collections.abc import Mapping

from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import read_document
from adapterctl.errors import RefusedError, UsageError, count
from adapterctl.exporters.tokenizers import end_token, template
from adapterctl.merging.companions import Files, added_tokens, document

_TOKENIZER = {*folders.VOCABULARIES, *folders.TOKENIZER_SETTINGS, *folders.TEMPLATES, "merges.txt"}


def of_sum(adapters: list[Adapter], chosen: int | None) -> dict[str, bytes]:
    """Files that serve them all. They may differ in padding and such, but not in meaning."""
    if chosen is not None:
        if not 1 <= chosen <= len(adapters):
            raise UsageError(
                f"--tokenizer-from is {chosen}, for {count(len(adapters), 'adapter')}."
            )
        return adapters[chosen - 1].files
    having = [adapter for adapter in adapters if adapter.files]
    if all(adapter.files == having[0].files for adapter in having[1:]):
        return having[0].files if having else {}
    meanings = {adapter: _meaning(adapter.files) for adapter in having}
    # A tokenizer's files go together, so one adapter's are taken whole: the one that says most.
    fullest = max(having, key=lambda adapter: len(meanings[adapter].keys() - adapter.files.keys()))
    files = {n: data for a in having for n, data in a.files.items() if n not in _TOKENIZER}
    shared = _meaning(files := files | fullest.files)
    if clashes := [
        f"{adapter.label} differs from another in {aspect}."
        for adapter in having
        for aspect, value in meanings[adapter].items()
        if shared.get(aspect) != value
    ]:
        raise RefusedError(
            "The adapters were saved with tokenizers or templates that clash.",
            clashes[:10],
            "To keep the first adapter's all the same, pass --tokenizer-from 1.",
        )
    return files


def of_model(model: Checkpoint, base: Checkpoint) -> tuple[dict[str, bytes], bool]:
    """The model's files, unless they mean what the base's do; and whether it has new tokens."""
    own, other = (
        {n: read_document(found.folder / n) for n in found.others if folders.is_companion(n)}
        for found in (model, base)
    )
    new, old = _meaning(own), _meaning(other)
    differing = [aspect for aspect, value in new.items() if old.get(aspect) != value]
    has_vocabulary = other.keys() & set(folders.VOCABULARIES)
    has_new_tokens = bool(has_vocabulary) and any(a.startswith("token ") for a in differing)
    return own if differing else {}, has_new_tokens


def _meaning(texts: Mapping[str, bytes]) -> dict[str, object]:
    """What decides the tokens that a model sees, by aspect, however the files spell it."""
    files: Files = dict(texts)
    model = document(files, "tokenizer.json").get("model")
    words = model.get("vocab") if isinstance(model, dict) else None
    # Naming one of the vocabulary's own tokens as padding lists it among the added ones.
    listed = words if isinstance(words, dict) else {}
    added = {token: n for token, n in added_tokens(files).items() if listed.get(token) != n}
    found: dict[str, object] = {f"token {number}": token for token, number in added.items()}
    found |= {"the chat template": template(files), "the end token": end_token(files)}
    found["the vocabulary"] = words or [texts[n] for n in folders.VOCABULARIES if n in texts]
    for name in sorted(texts.keys() - _TOKENIZER):
        settings = document(files, name) if name.endswith(".json") else {"": texts[name]}
        found[name] = {k: v for k, v in settings.items() if k != "transformers_version"}
    return {aspect: value for aspect, value in found.items() if value}
