"""Compile a kernel with numba once, and from then on load its machine code without numba.

Importing numba and warming its own cache takes half a second, longer than a small model's whole
merge. So the object code is cached here and loaded through llvmlite, in a tenth of that time.
"""

import base64
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from adapterctl import cache
from adapterctl.documents import digest_of_file
from adapterctl.merging.kernels.processor import target

Kernel = Callable[..., int]

_C_LIBRARY = {"fmaf", "memcpy", "memmove", "memset"}
_lock = threading.Lock()
_owners: list[object] = []  # Machine code lives as long as whatever loaded it.


def kernel(name: str, *variant: str | bool) -> Kernel:
    """The kernel that the function ``name`` ("module.function") builds for ``variant``.

    It takes arrays, which it sees as pointers, and integers, and runs without the GIL.
    """
    with _lock:
        return _load(name, variant)


@functools.cache
def _load(name: str, variant: tuple[str | bool, ...]) -> Kernel:
    import llvmlite.binding as llvm  # It takes 45 ms, and most commands never run a kernel.
    from llvmlite import __version__

    key = [name, variant, _sources(), target(), __version__]
    entry = cache.get("kernels", key)
    if entry is None:
        module, builder = name.split(".")
        compiled = getattr(importlib.import_module(f"{__package__}.{module}"), builder)(*variant)
        arity = len(compiled.ctypes.argtypes)
        code = llvm.parse_assembly(compiled.inspect_llvm())
        if _needs_numba(code):
            _owners.append(compiled)
            return _wrap(compiled.address, arity)
        entry = [
            base64.b64encode(_machine().emit_object(code)).decode(),
            compiled.native_name,
            arity,
        ]
        cache.put("kernels", key, entry)
    encoded, symbol, arity = entry
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(base64.b64decode(encoded)))
    engine.finalize_object()
    _owners.append(engine)
    return _wrap(engine.get_function_address(symbol), arity)


def _needs_numba(code: Any) -> bool:
    imported = {function.name for function in code.functions if function.is_declaration}
    return any(not name.startswith("llvm.") for name in imported - _C_LIBRARY)


def _wrap(address: int, arity: int) -> Kernel:
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arity)(address)

    def call(*arguments: np.ndarray | int) -> int:
        return function(*[a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments])

    return call


@functools.cache
def _sources() -> list[str]:
    return [digest_of_file(path) for path in sorted(Path(__file__).parent.glob("*.py"))]


def _machine() -> Any:
    """As numba's own: with ``jit``, LLVM picks static code on x86, and ELF objects on Windows."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = target()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)
