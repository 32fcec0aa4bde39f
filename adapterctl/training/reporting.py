"""How a run tells of its progress, and how often it saves it. None of this changes the result."""

from collections.abc import Callable
from dataclasses import dataclass

from adapterctl.parallel import Progress


@dataclass(frozen=True, slots=True)
class Entry:
    step: int
    loss: float  # The cross-entropy since the last entry, in nats per scored token.
    kl: float  # From the base on general text, in nats per token.
    tokens: int  # How many were scored since the last entry.


@dataclass(frozen=True, slots=True)
class Reporting:
    log_every: int | None = None
    save_every: int | None = None
    on_entry: Callable[[Entry], None] | None = None
    progress: Progress | None = None
