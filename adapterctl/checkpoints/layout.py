"""How a checkpoint's tensors become a model's parameters.

Adapters name the model's modules, and those are often not the checkpoint's names. transformers
knows the mapping but takes seconds to import, so the commonest families are recognised without it,
and its answers for the rest are cached.
"""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from adapterctl import cache
from adapterctl.checkpoints.checkpoint import Checkpoint, Stamp
from adapterctl.checkpoints.tensors import Shape
from adapterctl.version import __version__

Kind = Literal[
    "linear",  # (out, in)
    "transposed",  # (in, out): GPT-2's Conv1D
    "embedding",  # (vocabulary, width), which is (in, out) too
    "convolution",  # (out, in, *kernel)
    "grouped",  # A convolution with groups.
    "experts",  # (experts, out, in)
    "transposed experts",  # (experts, in, out)
    "attention",  # The weights of torch.nn.MultiheadAttention.
    "other",
    "unknown",  # transformers does not know the architecture.
]
Counted = Literal["vocabulary", "labels"]


@dataclass(frozen=True, slots=True)
class Role:
    """What an adapter says of the model class that it was trained in."""

    task: str | None = None  # PEFT's task_type.
    model_class: str | None = None


@dataclass(frozen=True, slots=True)
class Parameter:
    shape: Shape
    kind: Kind
    sized_by: Counted | None = None
    axis: int = 0  # The dimension that counts them.
    quantised: bool = False  # Whether load_in_4bit or load_in_8bit would quantise it.

    @property
    def experts(self) -> int:
        return self.shape[0] if self.kind in ("experts", "transposed experts") else 0

    @property
    def is_transposed(self) -> bool:
        return self.kind in ("transposed", "embedding", "transposed experts")

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The outputs and inputs of the layer, or of each expert."""
        first, *rest = self.shape[bool(self.experts) :]
        return (math.prod(rest), first) if self.is_transposed else (first, math.prod(rest))


@dataclass(frozen=True, slots=True)
class Place:
    """The parameter, or the part of it, that a tensor's name stands for."""

    parameter: str
    expert: int | None = None
    part: int = 0  # Which of `parts` equal shares of the outputs: gate or up, say.
    parts: int = 1
    flipped: bool = False  # Stored with its last two dimensions swapped.
    unsupported: str | None = None  # A conversion that an update can't be carried through.

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]

    @property
    def is_whole(self) -> bool:
        return self == Place(self.parameter)

    def require_supported(self) -> None:
        if self.unsupported:
            raise ValueError(
                f"goes through {self.unsupported} on loading, which an update can't follow"
            )

    def shape_within(self, whole: Shape) -> Shape:
        shape = whole[self.expert is not None :]
        shape = (shape[0] // self.parts, *shape[1:]) if shape else shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape


@dataclass(frozen=True, slots=True)
class Layout:
    architecture: str | None  # The model class, or None when transformers has none.
    parameters: dict[str, Parameter]  # In the model's order.
    places: dict[str, Place]  # For the checkpoint's names, and the others that were asked about.
    ties: dict[str, str] = field(default_factory=dict)  # Alias to source.
    role: Role = Role()  # The one that picked the class.
    has_head: bool = False
    prefix: str = ""  # Set when the checkpoint is a bare body: "transformer.", say.
    embedding: str | None = None
    flag_unties: bool = True  # False for T5, where tie_word_embeddings means something else.
    needs_code: bool = False  # The architecture is in the checkpoint's own Python files.

    def place(self, name: str) -> Place | None:
        return Place(name) if name in self.parameters else self.places.get(name)

    def is_conv1d(self, name: str) -> bool:
        place = self.place(name)
        return place is not None and self.parameters[place.parameter].kind == "transposed"


def layout_of(
    base: Checkpoint, role: Role, names: Collection[str], trust_remote_code: bool = False
) -> Layout:
    """The layout of ``base``, with places for as many of ``names`` as transformers knows."""
    from adapterctl.checkpoints.recognising import recognise

    if known := recognise(base, role, names):
        return known
    layout = _ask(base, role, [], trust_remote_code)
    strangers = sorted(name for name in names if layout.place(name) is None)
    if strangers and layout.architecture:
        return _ask(base, role, strangers, trust_remote_code)
    return layout


def _ask(base: Checkpoint, role: Role, names: list[str], trust_remote_code: bool) -> Layout:
    shapes = [[name, tensor.shape] for name, tensor in sorted(base.tensors.items())]
    key = [__version__, _installed(), base.config, shapes, asdict(role), names]
    # A checkpoint's own code is not part of the key, so its answers are not cached.
    cacheable = not (trust_remote_code and "auto_map" in base.config)
    if cacheable and (known := cache.get("layouts", key)):
        return _restore(known)
    from adapterctl.checkpoints.architectures import describe

    layout = describe(base, role, names, trust_remote_code)
    if cacheable:
        cache.put("layouts", key, asdict(layout))
    return layout


def _installed() -> list[int]:
    """Identifies the installed transformers, and our own reading of it, without importing them."""
    spec = find_spec("transformers")
    paths = [Path(__file__).with_name("architectures.py")]
    paths += [Path(spec.origin)] if spec and spec.origin else []
    return [Stamp.of(path).changed_ns for path in paths]


def _restore(known: dict[str, Any]) -> Layout:
    parameters = {
        name: Parameter(**found | {"shape": tuple(found["shape"])})
        for name, found in known["parameters"].items()
    }
    places = {name: Place(**found) for name, found in known["places"].items()}
    return replace(
        Layout(**known), parameters=parameters, places=places, role=Role(**known["role"])
    )
