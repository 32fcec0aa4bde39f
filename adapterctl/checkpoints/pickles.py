"""Tensors from torch's pickled files, read without running anything in them."""

import io
import os
import warnings
import zipfile
from pathlib import Path

from adapterctl.checkpoints.tensors import FLOATS_BY_NAME, Tensor, name_fault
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


class _Bounded(io.BufferedReader):
    """A damaged pickle asks for gigabytes, and Python allocates them before it reads."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, os.fstat(self.fileno()).st_size))


def read(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
    import torch

    try:
        zipped = zipfile.is_zipfile(path)
        with _Bounded(io.FileIO(path)) as old, warnings.catch_warnings(action="ignore"):
            state = torch.load(path if zipped else old, "cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}).",
            hint="Pickled code is never run. Copy the file again, or save it as safetensors.",
        ) from error
    if not isinstance(state, dict):
        raise InputError(f"{path} holds a {type(state).__name__}, not named tensors.")
    tensors, limit = {}, path.stat().st_size
    for name, value in state.items():
        dtype = _DTYPES.get(str(getattr(value, "dtype", "")).removeprefix("torch."))
        dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
        if dtype is None or not dense or value.is_meta:
            raise InputError(f"{path}: {str(name)[:200]} is not a plain tensor with values.")
        # A view can repeat one stored number any number of times.
        fault = "is larger than the file" if value.nbytes > limit else name_fault(str(name))
        if fault:
            raise InputError(f"{path}: {str(name)[:200]} {fault}.")
        data = value.detach().contiguous().reshape(-1)
        data = data.view(torch.uint8) if data.numel() else torch.empty(0, dtype=torch.uint8)
        tensors[str(name)] = Tensor(dtype, tuple(value.shape), data.numpy())
    return tensors
