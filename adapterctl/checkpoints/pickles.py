"""Tensors from torch's pickled files, read without running anything in them."""

import zipfile
from pathlib import Path

from adapterctl.checkpoints.tensors import FLOATS_BY_NAME, Tensor
from adapterctl.documents import refuse_lfs_pointer
from adapterctl.errors import InputError

_DTYPES = FLOATS_BY_NAME | {
    "float64": "F64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def read(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
    import torch

    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}).",
            hint="Pickled code is never run. Copy the file again, or save it as safetensors.",
        ) from error
    if not isinstance(state, dict):
        raise InputError(f"{path} holds a {type(state).__name__}, not named tensors.")
    tensors = {}
    for name, value in state.items():
        dtype = _DTYPES.get(str(getattr(value, "dtype", "")).removeprefix("torch."))
        if dtype is None or value.is_meta or value.is_sparse:
            raise InputError(f"{path}: {name} is not a plain tensor with values.")
        data = value.detach().contiguous().reshape(-1)
        data = data.view(torch.uint8) if data.numel() else torch.empty(0, dtype=torch.uint8)
        tensors[str(name)] = Tensor(dtype, tuple(value.shape), data.numpy())
    return tensors
