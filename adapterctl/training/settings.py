"""What a training run is asked to do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict, get_args

from adapterctl.adapters.targets import ALL_LINEAR, Targets
from adapterctl.errors import UsageError

Method = Literal["lora", "qlora", "dora", "bottleneck", "prompt", "prefix"]
DType = Literal["float32", "bfloat16"]

LOW_RANK = ("lora", "qlora", "dora")
VIRTUAL = ("prompt", "prefix")
RANK, BOTTLENECK, VIRTUAL_TOKENS, BATCH_SIZE = 16, 64, 16, 8
REPLAY_RATIO = 0.2

_LEARNING_RATE, _VIRTUAL_LEARNING_RATE = 2e-4, 5e-3
_OWNERS = {
    **dict.fromkeys(("rank", "alpha", "targets", "dropout", "rslora"), LOW_RANK),
    "bottleneck_size": ("bottleneck",),
    "virtual_tokens": VIRTUAL,
}
_WHOLE = (
    *("rank", "bottleneck_size", "virtual_tokens", "steps"),
    *("batch_size", "gradient_accumulation", "max_length"),
)


class TrainingOptions(TypedDict, total=False):
    """The fields of `Settings`, as `train` takes them."""

    method: Method
    rank: int | None
    alpha: float | None
    targets: Targets | None
    dropout: float
    rslora: bool
    bottleneck_size: int | None
    virtual_tokens: int | None
    chat: bool
    max_length: int | None
    skip_long: bool
    epochs: float | None
    steps: int | None
    batch_size: int
    gradient_accumulation: int
    learning_rate: float | None
    replay_ratio: float | None
    kl_weight: float
    dtype: DType | None
    seed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """All that decides the result, beside the base and the data. None stands for a default."""

    method: Method = "lora"
    rank: int | None = None
    alpha: float | None = None
    targets: Targets | None = None
    dropout: float = 0.0
    rslora: bool = False
    bottleneck_size: int | None = None
    virtual_tokens: int | None = None
    chat: bool = False
    max_length: int | None = None
    skip_long: bool = False
    epochs: float | None = None
    steps: int | None = None
    batch_size: int = BATCH_SIZE
    gradient_accumulation: int = 1
    learning_rate: float | None = None
    replay_ratio: float | None = None
    kl_weight: float = 0.0
    dtype: DType | None = None
    seed: int = 0

    def completed(self, replays: bool) -> "Settings":
        """With the method's defaults filled in. Raises UsageError for what makes no sense."""
        if problems := self._misplaced(replays) or self._out_of_range():
            raise UsageError(problems[0], problems[1:])
        found = replace(
            self,
            epochs=None if self.steps else float(self.epochs or 1),
            learning_rate=self.learning_rate
            or (_VIRTUAL_LEARNING_RATE if self.method in VIRTUAL else _LEARNING_RATE),
            replay_ratio=self.replay_ratio or (REPLAY_RATIO if replays else None),
        )
        if self.method in VIRTUAL:
            return replace(found, virtual_tokens=self.virtual_tokens or VIRTUAL_TOKENS)
        if self.method == "bottleneck":
            return replace(found, bottleneck_size=self.bottleneck_size or BOTTLENECK)
        rank = self.rank or RANK
        alpha = float(self.alpha or 2 * rank)
        return replace(found, rank=rank, alpha=alpha, targets=names(self.targets))

    def _misplaced(self, replays: bool) -> list[str]:
        if self.method not in get_args(Method):
            return [f"The method must be one of {', '.join(get_args(Method))}."]
        problems = [
            f"{flag(name)} goes with --method {' or '.join(methods)}."
            for name, methods in _OWNERS.items()
            if getattr(self, name) and self.method not in methods
        ]
        rules = {
            "Give --epochs or --steps, not both.": self.epochs and self.steps,
            "--replay-ratio goes with --replay.": self.replay_ratio and not replays,
            "--dtype must be float32 or bfloat16.": self.dtype not in (None, *get_args(DType)),
        }
        return problems + [rule for rule, is_broken in rules.items() if is_broken]

    def _out_of_range(self) -> list[str]:
        rules: dict[str, tuple[Callable[[Any], bool], str]] = {
            **dict.fromkeys(_WHOLE, (lambda n: type(n) is int and n > 0, "a whole number from 1")),
            **dict.fromkeys(
                ("alpha", "epochs", "learning_rate"), (lambda x: 0 < x < math.inf, "above 0")
            ),
            "dropout": (lambda x: 0 <= x < 1, "from 0 to under 1"),
            "replay_ratio": (lambda x: 0 < x <= 0.9, "above 0 and at most 0.9, such as 0.2"),
            "kl_weight": (lambda x: 0 <= x < math.inf, "0 or more"),
            "seed": (lambda n: 0 <= n < 1 << 32, "from 0 to 4294967295"),
        }
        return [
            f"{flag(name)} must be {wanted}, not {value}."
            for name, (holds, wanted) in rules.items()
            if (value := getattr(self, name)) is not None and not holds(value)
        ]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names(targets: Targets | None) -> list[str]:
    """From a list, or from text such as ``q_proj,v_proj``."""
    given = ALL_LINEAR if targets is None else targets
    return sorted(set(given.replace(",", " ").split() if isinstance(given, str) else given))
