"""The copy of an adapter that an output keeps, for `verify` and `unmerge`.

The file names are ones that no loader looks for.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from adapterctl.adapters import settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import assemble
from adapterctl.checkpoints import files, headers
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import read_object, render
from adapterctl.parallel import Workers

_PRIVATE_FIELDS = ("base_model_name_or_path", "revision", "corda_config", "astra_config")
"""These may hold local paths, and a merge's result depends on none of them."""


def tensors_name(digest: str) -> str:
    return f"{files.RECORDS}/adapters/{digest[:16]}.tensors"


def _config_name(digest: str) -> str:
    return tensors_name(digest).removesuffix("tensors") + "json"


def safetensors(tensors: dict[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A file's bytes. Use each piece before asking for the next, which may overwrite it."""
    yield (header := headers.build(tensors, {}))
    for key in headers.parse(header, Path()).tensors:
        yield from (chunk.data for chunk in tensors[key].chunks())


def contents(adapter: Adapter) -> dict[str, Iterator[bytes | memoryview]]:
    config = {
        name: sorted(value) if name.endswith("_modules") and isinstance(value, list) else value
        for name, value in sorted(adapter.config.items())
        if name not in _PRIVATE_FIELDS
    }
    return {
        tensors_name(adapter.digest): safetensors(adapter.tensors),
        _config_name(adapter.digest): iter([render(config)]),
    }


def read_recorded(folder: Path, digest: str, workers: Workers) -> Adapter | None:
    """The adapter that ``folder`` keeps. Its tokenizer is the folder's own, and is not read."""
    config_path, path = folder / _config_name(digest), folder / tensors_name(digest)
    if not path.is_file():
        return None
    config = read_object(config_path)
    settings.validate(config, str(config_path))
    adapter = assemble(f"adapter {digest[:12]}", config, headers.read(path).tensors, {}, workers)
    return replace(adapter, digest=digest)
