"""The files that a push sends of a merged or exported folder."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from blake3 import blake3

from adapterctl.adapters import folders
from adapterctl.checkpoints import files, headers
from adapterctl.checkpoints.checkpoint import open_checkpoint
from adapterctl.documents import read_object
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.exporters.vllm import bundle
from adapterctl.merging.restoring import Restorer
from adapterctl.outputs.receipts import RECEIPT, Receipt, audit
from adapterctl.parallel import Workers
from adapterctl.sharing import parcels

_THE_HUBS_OWN = (folders.CARD, ".gitattributes")  # These change there, so no receipt lists them.
_WHERE_THE_BASE_IS_COPIED = {"merge": "", "unmerge": "", "export vllm": f"{bundle.BASE}/"}
_PART_OF_A_MODEL = re.compile(
    r".*\.safetensors(\.index\.json)?|(pytorch_)?model.*\.bin(\.index\.json)?"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|(configuration|modeling|(image_|video_)?processing|feature_extraction)\w*\.py"
    f"|{folders.RARE_TOKENIZER_OR_LICENCE.pattern}"
)


def _is_needed(name: str) -> bool:
    """Whether a file from a base's folder is one that a loader reads, or its licence."""
    inside = re.sub(r"^\d+_\w+/", "", name)  # A stage of a sentence-transformers pipeline.
    is_usual = folders.is_kept(inside) or name in _THE_HUBS_OWN
    return is_usual or ("/" not in inside and bool(_PART_OF_A_MODEL.fullmatch(inside)))


def withheld(folder: Path, receipt: Receipt) -> list[str]:
    """A merge copies whatever lay in its base's folder, which may be a training run's."""
    under = _WHERE_THE_BASE_IS_COPIED.get(receipt.command)
    if under is None or receipt.base.repository:
        return []
    names = receipt.files.keys() - receipt.records
    copied = [name.removeprefix(under) for name in names if name.startswith(under)]
    unneeded = {name for name in copied if not _is_needed(name)} - _own_code(folder / under, copied)
    return sorted(under + name for name in unneeded)


def _own_code(folder: Path, names: list[str]) -> set[str]:
    """The modules that its configs name, and those that they import."""
    wanted = [
        module
        for name in names
        if name.endswith("config.json") and _is_needed(name)
        for module in re.findall(r"(\w+)\.\w+", str(read_object(folder / name).get("auto_map")))
    ]
    found = set()
    while wanted:
        if (name := f"{wanted.pop()}.py") in names and name not in found:
            found.add(name)
            source = (folder / name).read_text("utf-8", errors="replace")
            wanted += re.findall(r"^\s*from \.(?: import )?(\w+)", source, re.MULTILINE)
    return found


def parcel(
    folder: Path, receipt: Receipt, private: list[str], with_undo: bool, workers: Workers
) -> parcels.Files:
    """All but the ``private`` files, with a receipt that a download of them matches."""
    if with_undo and receipt.restores is None:
        raise InputError(f"{folder} has no undo data to push.")
    left_out = {*_THE_HUBS_OWN, *private, *(() if with_undo else receipt.records)}
    receipt = replace(
        receipt,
        files={name: digest for name, digest in receipt.files.items() if name not in left_out},
        restores=receipt.restores if with_undo else None,
    )
    audit(folder, receipt, workers, cached=False).require_intact(
        folder, "Only an output that is as it was written can be pushed."
    )
    names = [*receipt.shards, *receipt.files]
    for name in names:
        if name in receipt.records and name.endswith(".json"):
            parcels.require_clean(name, read_object(folder / name))
        elif name.endswith(".safetensors"):
            parcels.require_clean(name, headers.read(folder / name).metadata)
    if with_undo and not receipt.base.repository:
        _require_clean_undo(folder, private)
    sent = {name: parcels.cleaned(name, folder / name) for name in names}
    edited = {n: blake3(data).hexdigest() for n, data in sent.items() if isinstance(data, bytes)}
    return sent | {RECEIPT: replace(receipt, files=receipt.files | edited).render()}


def _require_clean_undo(folder: Path, private: list[str]) -> None:
    """The undo gives the base's files back bit for bit, so nothing can be taken out of them."""
    restorer, leaking = Restorer(open_checkpoint(folder)), []
    for name in restorer.manifest.files:
        # An earlier merge's undo can't be looked into from here.
        if name in private or PurePosixPath(name).is_relative_to(files.RECORDS):
            leaking.append(name)
        elif parcels.may_hold_paths(name):
            data = b"".join(chunk.tobytes() for chunk in restorer.files[name].chunks())
            leaking += [name] * (parcels.clean_bytes(name, data) != data)
    if leaking:
        raise RefusedError(
            f"The undo data of {folder} may hold local paths, in the base's {some(leaking)}.",
            hint="Push it without --with-undo.",
        )
