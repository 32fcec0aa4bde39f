"""Take LoRA adapters from the trainer to production, and prove each step."""

import importlib
from typing import TYPE_CHECKING

from adapterctl.version import __version__ as __version__

if TYPE_CHECKING:
    from adapterctl.api.compare import Comparison, compare_bases
    from adapterctl.api.evaluate import Evaluation, eval_import, eval_record, eval_run
    from adapterctl.api.gate import GateInconclusiveError, GateRefusedError, gate
    from adapterctl.api.get import Copy
    from adapterctl.api.inspect import Inspection, inspect
    from adapterctl.api.merge import MergeResult, merge
    from adapterctl.api.push import Pushed
    from adapterctl.api.registry import Registry
    from adapterctl.api.unmerge import UnmergeResult, unmerge
    from adapterctl.api.verify import Verification, VerificationError, verify
    from adapterctl.errors import (
        AdapterctlError,
        InconclusiveError,
        InputError,
        RefusedError,
        UsageError,
    )
    from adapterctl.evaluation.verdicts import Verdict
    from adapterctl.registry.upkeep import Collected, DamageError, Health, Setup, Upgrade
    from adapterctl.registry.values import Added, Details, Event, Move, Protection, Removed, Version

__all__ = [
    "AdapterctlError",
    "Added",
    "Collected",
    "Comparison",
    "Copy",
    "DamageError",
    "Details",
    "Evaluation",
    "Event",
    "GateInconclusiveError",
    "GateRefusedError",
    "Health",
    "InconclusiveError",
    "InputError",
    "Inspection",
    "MergeResult",
    "Move",
    "Protection",
    "Pushed",
    "RefusedError",
    "Registry",
    "Removed",
    "Setup",
    "UnmergeResult",
    "Upgrade",
    "UsageError",
    "Verdict",
    "Verification",
    "VerificationError",
    "Version",
    "compare_bases",
    "eval_import",
    "eval_record",
    "eval_run",
    "gate",
    "inspect",
    "merge",
    "unmerge",
    "verify",
]

_MODULES = {
    "api.compare": ("Comparison", "compare_bases"),
    "api.evaluate": ("Evaluation", "eval_import", "eval_record", "eval_run"),
    "api.gate": ("GateInconclusiveError", "GateRefusedError", "gate"),
    "api.get": ("Copy",),
    "api.inspect": ("Inspection", "inspect"),
    "api.merge": ("MergeResult", "merge"),
    "api.push": ("Pushed",),
    "api.registry": ("Registry",),
    "api.unmerge": ("UnmergeResult", "unmerge"),
    "api.verify": ("Verification", "VerificationError", "verify"),
    "errors": ("AdapterctlError", "InconclusiveError", "InputError", "RefusedError", "UsageError"),
    "evaluation.verdicts": ("Verdict",),
    "registry.upkeep": ("Collected", "DamageError", "Health", "Setup", "Upgrade"),
    "registry.values": ("Added", "Details", "Event", "Move", "Protection", "Removed", "Version"),
}


def __getattr__(name: str) -> object:
    """Import each verb on first use, so that a program pays only for those that it calls."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
