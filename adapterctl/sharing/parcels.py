"""The files that a push sends: nothing that is not listed, and no local path in any of them."""

import re
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from adapterctl import privacy
from adapterctl.adapters import folders, keys, records
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import open_checkpoint
from adapterctl.documents import Json, parse_object, read_document, read_object, render
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.merging.restoring import Restorer
from adapterctl.outputs.receipts import RECEIPT, Receipt, audit
from adapterctl.outputs.staging import Content
from adapterctl.parallel import Workers
from adapterctl.registry.values import Base

Files = dict[str, Content]

_MODEL_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_THE_HUBS_OWN = (folders.CARD, ".gitattributes")  # These change there, so no receipt lists them.


def of_adapter(adapter: Adapter, found: folders.Found, base: Base) -> Files:
    """In the form that PEFT loads whole. None of these changes alters its digest."""
    parcel = {n: _cleaned(n, path) for n, path in found.files.items() if n != folders.CARD}
    saved = read_object(found.files[folders.CONFIG])
    if adapter.method == "BOTTLENECK":
        config = saved | {"model_name": base.repository}
    else:
        config = saved if "peft_type" in saved else _spelt_out(adapter)
        config |= {"base_model_name_or_path": base.repository, "revision": base.revision}
        if adapter.repairs or found.weights != folders.WEIGHTS[0] or "peft_type" not in saved:
            del parcel[found.weights]
            parcel[folders.WEIGHTS[0]] = records.safetensors(
                {_peft_key(key): tensor for key, tensor in adapter.tensors.items()}
            )
    config = privacy.without_paths(config)
    _require_clean(folders.CONFIG, config)
    return parcel | {folders.CONFIG: render(config)}


def _spelt_out(adapter: Adapter) -> Json:
    return adapter.config | {"target_modules": sorted({e.module for e in adapter.entries})}


def _peft_key(key: str) -> str:
    """Prompts, and tensors that all modules share, lie outside the wrapped model."""
    return key if key.startswith("base_model.") or "." not in key else keys.PEFT_PREFIX + key


def of_output(folder: Path, receipt: Receipt, with_undo: bool, workers: Workers) -> Files:
    """With a receipt of what is sent, so that a download of it passes `verify`."""
    listed = {n: digest for n, digest in receipt.files.items() if n not in _THE_HUBS_OWN}
    receipt = replace(receipt, files=listed)
    if not with_undo:
        sent = {name: digest for name, digest in listed.items() if name not in receipt.records}
        receipt = replace(receipt, files=sent, restores=None)
    elif receipt.restores is None:
        raise InputError(f"{folder} has no undo data to push.")
    audit(folder, receipt, workers, cached=False).require_intact(
        folder, "Only an output that is as it was written can be pushed."
    )
    if with_undo:
        _require_clean_undo(folder)
    parcel = {name: _cleaned(name, folder / name) for name in (*receipt.shards, *receipt.files)}
    for name in (name for name in receipt.records if name.endswith(".json")):
        _require_clean(name, read_object(folder / name))
    edited = {n: blake3(data).hexdigest() for n, data in parcel.items() if isinstance(data, bytes)}
    return parcel | {RECEIPT: replace(receipt, files=receipt.files | edited).render()}


def _require_clean_undo(folder: Path) -> None:
    """The undo gives the base's files back bit for bit, so nothing can be taken out of them."""
    restorer, leaking = Restorer(open_checkpoint(folder)), []
    for name in restorer.manifest.files:
        if name.startswith(f"{files.RECORDS}/"):
            leaking.append(name)  # An earlier merge's undo, which can't be looked into from here.
        elif _may_hold_paths(name):
            data = b"".join(chunk.tobytes() for chunk in restorer.file(name))
            leaking += [name] * (_clean_bytes(name, data) != data)
    if leaking:
        raise RefusedError(
            f"The undo data of {folder} may hold local paths, in the base's {some(leaking)}.",
            hint="Push it without --with-undo.",
        )


def _may_hold_paths(name: str) -> bool:
    return privacy.is_settings_file(name) or name.endswith((".md", ".yml", ".yaml"))


def _cleaned(name: str, path: Path) -> Content:
    if not _may_hold_paths(name):
        return path
    data = read_document(path)
    cleaned = _clean_bytes(name, data)
    if privacy.is_settings_file(name) and name != folders.CONFIG:
        _require_clean(name, parse_object(cleaned, name))
    return path if cleaned == data else cleaned


def _clean_bytes(name: str, data: bytes) -> bytes:
    if privacy.is_settings_file(name):
        return privacy.settings_file(name, data)
    text = data.decode(errors="surrogateescape")
    return privacy.prose(text).encode(errors="surrogateescape")


def _require_clean(name: str, settings: Json) -> None:
    if fields := list(dict.fromkeys(privacy.remaining(settings))):
        raise RefusedError(
            f"{name} has a local path or a secret in {some(fields)}, so it was not pushed.",
            hint="It may affect behaviour, so it can't simply be dropped. Edit it and try again.",
        )


def stale(parcel: Files, remote: list[str], repository: str) -> list[str]:
    """The remote files of an earlier push that a loader would mix with this one's."""
    is_adapter = folders.CONFIG in parcel
    holds_model = any(map(_MODEL_WEIGHTS.fullmatch, remote))
    if holds_model if is_adapter else folders.CONFIG in remote:
        held = "a whole model" if is_adapter else "an adapter"
        raise RefusedError(
            f"{repository} holds {held}, and loaders would mix the two.",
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
