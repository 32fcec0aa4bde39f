"""How alike two adapters' updates are, module by module, from their factors."""

import math
import re
from dataclasses import dataclass

import numpy as np

from adapterctl.adapters import naming
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.entries import BASE_LAYER
from adapterctl.adapters.keys import prefixes
from adapterctl.adapters.norms import factors_of, norm_of
from adapterctl.adapters.updates import LowRank, OnParameter

_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True, slots=True)
class ModuleDifference:
    name: str
    status: str  # "same", "differs", "only first" or "only second".
    ranks: list[int | None]  # None where it is absent, or has no factors.
    norms: list[float | None]
    cosine: float | None


def compare(first: Adapter, second: Adapter) -> list[ModuleDifference]:
    left, right = factors_of(first), factors_of(second)
    own, spelt = {name: name for name in left}, _spelling(list(right), list(left))
    if _parameters(first) != _parameters(second):
        own, spelt = _by_shape(first, left, own), _by_shape(second, right, spelt)
    left = {own[name]: shares for name, shares in left.items()}
    right = {spelt[name]: shares for name, shares in right.items()}
    contents = _contents(first, own), _contents(second, spelt)
    found = []
    for name in left | right:
        one, other = left.get(name, []), right.get(name, [])
        is_same = contents[0].get(name) == contents[1].get(name) and (
            [share.scale for share in one] == [share.scale for share in other]
        )
        status = "same" if is_same else "differs"
        if name not in left or name not in right:
            status = "only first" if name in left else "only second"
        (rank, norm), (other_rank, other_norm) = _size(one), _size(other)
        shapes = [[(len(s.up), s.down.shape[1]) for s in shares] for shares in (one, other)]
        cosine = None
        if norm and other_norm and shapes[0] == shapes[1]:
            cosine = min(max(sum(map(_inner, one, other)) / (norm * other_norm), -1), 1)
        found.append(ModuleDifference(name, status, [rank, other_rank], [norm, other_norm], cosine))
    return found


def are_comparable(first: Adapter, second: Adapter) -> bool:
    """Only the base can match updates of single experts to those of a stack of them."""
    return not any(
        any(isinstance(entry.update, OnParameter) for entry in stacked.entries)
        and any(_EXPERT.search(entry.target) for entry in single.entries)
        for stacked, single in ((first, second), (second, first))
    )


def overall(modules: list[ModuleDifference]) -> tuple[list[float], float | None]:
    """The norms and cosine of all the factored updates, each side's taken as one vector."""
    first, second = (math.hypot(*(m.norms[side] or 0 for m in modules)) for side in (0, 1))
    inner = sum((m.cosine or 0) * (m.norms[0] or 0) * (m.norms[1] or 0) for m in modules)
    return [first, second], min(max(inner / first / second, -1), 1) if first and second else None


def _size(shares: list[LowRank]) -> tuple[int | None, float | None]:
    return (shares[0].rank, norm_of(shares)) if shares else (None, None)


def _inner(one: LowRank, other: LowRank) -> float:
    """``<B A, B' A'>`` is ``<B.T B', A A'.T>``."""
    ups = one.up.T.astype(np.float64) @ other.up
    return (
        one.scale * other.scale * float(np.sum(ups * (one.down.astype(np.float64) @ other.down.T)))
    )


def _spelling(names: list[str], known: list[str]) -> dict[str, str]:
    """Each name as the other adapter has it, where their prefixes are one level apart."""
    strangers = sorted(set(names) - set(known))
    ways = naming.shift(strangers, known, {n: n for n in known}.get) if strangers else []
    moved = ways[0] if len(ways) == 1 and set(names).isdisjoint(ways[0].values()) else {}
    return {name: moved.get(name, name) for name in names}


def _parameters(adapter: Adapter) -> set[str]:
    return {name.rpartition(".")[2] for name in adapter.config.get("target_parameters") or ()}


def _by_shape(
    adapter: Adapter, factors: dict[str, list[LowRank]], spelt: dict[str, str]
) -> dict[str, str]:
    """PEFT names a bare parameter by its turn among the targeted ones, so its shape must tell."""
    named = dict(spelt)
    for entry in adapter.entries:
        if isinstance(entry.update, OnParameter) and (shares := factors[entry.module]):
            shape = f"{len(shares[0].up)}x{shares[0].down.shape[1]}"
            named[entry.module] = f"{spelt[entry.module].replace(BASE_LAYER, '')}[{shape}]"
    return named if len(set(named.values())) == len(named) else spelt


def _contents(adapter: Adapter, spelt: dict[str, str]) -> dict[str, dict[str, str]]:
    """The digests of each module's tensors, by the rest of their names."""
    found: dict[str, dict[str, str]] = {}
    for key, tensor in adapter.tensors.items():
        if module := next((name for name in (key, *prefixes(key)) if name in spelt), None):
            found.setdefault(spelt[module], {})[key.removeprefix(module)] = tensor.digest()
    return found
