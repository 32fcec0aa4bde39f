"""Which files of a model's folder are its weights, which go with them, and which are stale."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

from adapterctl.documents import read_object
from adapterctl.errors import InputError, some

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = SINGLE + ".index.json"
RECORDS = ".adapterctl"
"""The folder in each output that holds its receipt, adapters and undo data."""

ENTRY_POINTS = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".index.json", ".npz", ".nemo"),
    *(".h5", ".msgpack", ".ot", ".pb", ".keras", ".tflite", ".mlmodel", ".pte", ".llamafile"),
    *(".onnx", ".onnx_data", ".onnx.data", ".gguf", ".ggml", ".engine"),
)
_NEVER_KEPT = ("adapter_config.json", "trainer_state.json")


@dataclass(frozen=True, slots=True)
class Selection:
    shards: list[str]
    index: str | None
    indexed: dict[str, str]  # Tensor name to shard, as the index has it.
    others: list[str]
    left_out: list[str]


def listing(folder: Path) -> list[str]:
    """Every file under ``folder``. A hidden or linked folder counts as one, and is not entered."""
    names = []
    for parent, folders, files in os.walk(folder):
        closed = [
            name
            for name in folders
            if (name.startswith(".") and name != RECORDS) or Path(parent, name).is_symlink()
        ]
        folders[:] = [name for name in folders if name not in closed]
        inside = Path(parent).relative_to(folder)
        names += [(inside / name).as_posix() for name in files + closed]
    return sorted(names)


def stays_inside(name: str) -> bool:
    """Whether a name taken from a user's file is a path within that file's folder."""
    path = PureWindowsPath(name)  # The stricter reading: it splits at either kind of slash.
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def select(names: Collection[str], fetch: Callable[[str], Path], where: str) -> Selection:
    entry = _entry_point(names, where)
    index = entry if entry.endswith(".json") else None
    indexed = _read_index(fetch(entry)) if index else {}
    shards = sorted(set(indexed.values())) or [entry]
    if missing := [shard for shard in shards if shard not in names]:
        raise InputError(f"{where} lacks shards that its index names: {some(missing)}.")
    rest = [name for name in names if name != index and name not in shards]
    # A folder with weights in it is another copy of the model (onnx/, original/, checkpoint-500/),
    # except for the numbered stages of a sentence-transformers pipeline (2_Dense/).
    stages = {_top(name) for name in rest if "modules.json" in names and name[0].isdigit()}
    copies = {_top(name) for name in rest if name.endswith(_WEIGHT_SUFFIXES)} - stages - {""}
    others = [n for n in rest if _top(n) in stages - {""} or (_top(n) not in copies and _keep(n))]
    return Selection(shards, index, indexed, others, sorted(set(rest) - set(others)))


def _top(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return folder if slash else ""


def _keep(name: str) -> bool:
    if _top(name) == RECORDS or name == ".gitattributes":
        return True
    path = PurePosixPath(name)
    hidden = any(part.startswith(".") for part in path.parts)
    return not (hidden or name.endswith(_WEIGHT_SUFFIXES) or path.name in _NEVER_KEPT)


def _entry_point(names: Collection[str], where: str) -> str:
    for name in ENTRY_POINTS:  # In the order that transformers tries them.
        if name in names:
            return name
    found = [
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith("adapter")
    ]
    if any("-of-" in name for name in found):
        raise InputError(f"{where} has shards but no {INDEX}. Copy or download it again.")
    if len(found) == 1:
        return found[0]
    if "adapter_config.json" in names:
        raise InputError(f"{where} is an adapter, not a model.")
    raise InputError(f"{where} has no {SINGLE}, {INDEX} or pytorch_model.bin.")


def _read_index(path: Path) -> dict[str, str]:
    indexed = read_object(path).get("weight_map")
    if not indexed or not isinstance(indexed, dict):
        raise InputError(f"{path} has no weight_map.")
    for shard in indexed.values():
        if not isinstance(shard, str) or not stays_inside(shard):
            raise InputError(f"{path} points outside its folder, at {shard!r}.")
    return indexed
