"""Take LoRA adapters from the trainer to production, and prove each step."""

import importlib
from typing import TYPE_CHECKING

from adapterctl.version import __version__ as __version__

if TYPE_CHECKING:
    from adapterctl.api.compare import Comparison, compare_bases
    from adapterctl.api.inspect import Inspection, inspect
    from adapterctl.api.merge import MergeResult, merge
    from adapterctl.api.unmerge import UnmergeResult, unmerge
    from adapterctl.api.verify import Verification, VerificationError, verify
    from adapterctl.errors import AdapterctlError, InputError, RefusedError, UsageError

__all__ = [
    "AdapterctlError",
    "Comparison",
    "InputError",
    "Inspection",
    "MergeResult",
    "RefusedError",
    "UnmergeResult",
    "UsageError",
    "Verification",
    "VerificationError",
    "compare_bases",
    "inspect",
    "merge",
    "unmerge",
    "verify",
]

_MODULES = {
    "api.compare": ("Comparison", "compare_bases"),
    "api.inspect": ("Inspection", "inspect"),
    "api.merge": ("MergeResult", "merge"),
    "api.unmerge": ("UnmergeResult", "unmerge"),
    "api.verify": ("Verification", "VerificationError", "verify"),
    "errors": ("AdapterctlError", "InputError", "RefusedError", "UsageError"),
}


def __getattr__(name: str) -> object:
    """Import each verb on first use, so that a program pays only for those that it calls."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
