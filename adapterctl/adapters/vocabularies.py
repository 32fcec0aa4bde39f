"""Which of a model's files hold its tokenizer's vocabulary."""

from collections.abc import Collection

from adapterctl.adapters.folders import VOCABULARIES

_ENDINGS = (".tiktoken", ".spm", ".model")


def vocabularies(names: Collection[str]) -> list[str]:
    """Those of the usual names. A tokenizer with its own code may have only one that it named."""
    usual = [name for name in VOCABULARIES if name in names]
    return usual or sorted(name for name in names if name.endswith(_ENDINGS) and "/" not in name)
