"""The files that a push sends: nothing that is not listed, and no local path in any of them."""

import re
from pathlib import Path

from adapterctl import privacy
from adapterctl.adapters import folders, keys, records
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.base_names import with_base
from adapterctl.checkpoints import files, headers
from adapterctl.documents import Json, parse_object, read_document, read_object, render
from adapterctl.errors import RefusedError, some
from adapterctl.outputs.staging import Content
from adapterctl.registry.values import Base

Files = dict[str, Content]

_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_PROSE = re.compile(r".*(\.md|\.ya?ml|NOTICE(\.txt)?)")
_CODE = (".py", ".jinja")


def of_adapter(adapter: Adapter, found: folders.Found, base: Base) -> Files:
    """In the form that PEFT loads whole. None of these changes alters its digest."""
    parcel = {n: cleaned(n, path) for n, path in found.files.items() if n != folders.CARD}
    config, weights = read_object(found.files[folders.CONFIG]), found.files[found.weights]
    if adapter.method != "BOTTLENECK":
        is_plain = "peft_type" in config and found.weights == folders.WEIGHTS[0]
        if adapter.repairs or not is_plain or privacy.remaining(headers.read(weights).metadata):
            del parcel[found.weights]
            parcel[folders.WEIGHTS[0]] = records.safetensors(
                {keys.as_saved(key): tensor for key, tensor in adapter.tensors.items()}
            )
        config = config if "peft_type" in config else _spelt_out(adapter)
    config = privacy.without_paths(with_base(config, base.repository, base.revision))
    require_clean(folders.CONFIG, config)
    return parcel | {folders.CONFIG: render(config)}


def _spelt_out(adapter: Adapter) -> Json:
    return adapter.config | {"target_modules": sorted({e.module for e in adapter.entries})}


def may_hold_paths(name: str) -> bool:
    return privacy.is_settings_file(name) or name.endswith(_CODE) or bool(_PROSE.fullmatch(name))


def cleaned(name: str, path: Path) -> Content:
    if not may_hold_paths(name):
        return path
    data = read_document(path)
    clean = clean_bytes(name, data)
    if privacy.is_settings_file(name) and name != folders.CONFIG:
        require_clean(name, parse_object(clean, name))
    return path if clean == data else clean


def clean_bytes(name: str, data: bytes) -> bytes:
    if privacy.is_settings_file(name):
        return privacy.settings_file(name, data)
    text = data.decode(errors="surrogateescape")
    if name.endswith(_CODE):
        require_clean(name, {"its text": text})
        return data
    return privacy.prose(text).encode(errors="surrogateescape")


def require_clean(name: str, settings: Json) -> None:
    if fields := list(dict.fromkeys(privacy.remaining(settings))):
        raise RefusedError(
            f"{name} has a local path or a secret in {some(fields)}, so it was not pushed.",
            hint="It may affect behaviour, so it can't simply be dropped. Edit it and try again.",
        )


def stale(parcel: Files, remote: list[str], repository: str) -> list[str]:
    """The remote files of an earlier push that a loader would mix with this one's."""
    has_model, holds_model = (any(map(_MODEL_WEIGHTS.fullmatch, n)) for n in (parcel, remote))
    if (holds_model and not has_model) or (
        folders.CONFIG in remote and folders.CONFIG not in parcel
    ):
        raise RefusedError(
            f"{repository} holds {'a whole model' if holds_model else 'an adapter'}, which this "
            "would delete or be mixed with.",
            hint="Push to another repository.",
        )
    return [
        name
        for name in remote
        if name not in parcel
        if name in (*folders.WEIGHTS, files.CONFIG)
        or folders.is_companion(name)
        or _MODEL_WEIGHTS.fullmatch(name)
        or name.startswith(f"{files.RECORDS}/")
    ]
