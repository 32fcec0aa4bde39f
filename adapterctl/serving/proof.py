"""Judge what a server answers under a name against what PEFT computes. See docs/serving.md."""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from adapterctl.documents import render
from adapterctl.errors import some
from adapterctl.serving.client import NotFoundError, Server

FORMAT = 1

# All in nats, as the root mean square over the probes' tokens.
_FLOAT32_NOISE = 1e-4
_MOST_NOISE = 0.15  # More than this is not 16-bit rounding.
_NOISE_FACTOR = 3.0
_EFFECT_SLACK = 0.02
_STRENGTH_MARGIN = 0.1
_APART = 8.0  # Standard errors between two models, which makes four from either to the middle.


@dataclass(frozen=True, slots=True)
class Expectations:
    """The log-probability of each probe token but the first of each prompt."""

    prompts: list[list[int]]
    base: list[float]
    adapters: dict[str, list[float]]  # By versioned name.
    format: int = FORMAT

    def render(self) -> bytes:
        return render(asdict(self))


@dataclass(frozen=True, slots=True)
class NameCheck:
    name: str
    verdict: Literal["pass", "refuse", "inconclusive"]
    effect: float  # How far its adapter is from the base.
    gap: float | None = None  # How far the server is from its adapter. None if it is not served.
    limit: float | None = None
    strength: float | None = None  # The share of the effect that the server shows.
    problem: str | None = None
    alike: list[str] = field(default_factory=list)  # Neighbours that rounding hides it among.


def _rms(values: NDArray[np.float64]) -> NDArray[np.float64]:
    found: NDArray[np.float64] = np.sqrt(np.mean(values**2, axis=-1))
    return found


class Prover:
    def __init__(self, server: Server, base_name: str, expected: Expectations) -> None:
        self._server, self._prompts = server, expected.prompts
        self._names = [None, *expected.adapters]
        self._rows = np.array([expected.base, *expected.adapters.values()])  # (1 + n, tokens)
        # The base goes through the same kernels and rounding as the adapters do.
        self.noise = float(_rms(self._ask(base_name) - self._rows[0]))

    def _ask(self, name: str) -> NDArray[np.float64]:
        return np.array(self._server.logprobs(name, self._prompts))

    @property
    def base_differs(self) -> bool:
        return not self.noise <= _MOST_NOISE

    def check(self, name: str, adapter: str) -> NameCheck:
        """Whether ``name`` answers as ``adapter``, and not as the base or as another adapter."""
        own = self._names.index(adapter)
        base, wanted = self._rows[0], self._rows[own]
        apart = _rms(self._rows - wanted)
        effect = float(apart[0])
        try:
            found = self._ask(name)
        except NotFoundError:
            return NameCheck(name, "refuse", effect, problem=f"{name} is not served.")
        gaps = _rms(self._rows - found)
        gap, nearest = float(gaps[own]), int(gaps.argmin())
        strength = float(np.mean((found - base) * (wanted - base))) / (effect**2 or math.inf)
        rounding = _MOST_NOISE if self.base_differs else _NOISE_FACTOR * self.noise
        limit = rounding + _FLOAT32_NOISE + _EFFECT_SLACK * effect
        # Along the line between two models, the rounding of many tokens averages out.
        error = max(min(float(gaps[nearest]), rounding), _FLOAT32_NOISE) / math.sqrt(len(found))
        distinct = apart > _APART * error
        figures = (effect, gap, limit, strength)
        if distinct[nearest] and (gaps[nearest] <= limit or gap <= limit):
            other = self._names[nearest] or "the base"
            return NameCheck(name, "refuse", *figures, f"{name} answers as {other}.")
        if not gap <= limit:
            problem = f"{name} is {gap:.2g} from its adapter, and rounding explains {limit:.2g}."
            return NameCheck(name, "refuse", *figures, problem)
        # A weakened adapter can hide in a noisy server's gap, but not along its own effect.
        if distinct[0] and abs(1 - strength) > _STRENGTH_MARGIN + _APART / 2 * error / effect:
            problem = f"{name} shows {strength:.0%} of its adapter's effect."
            return NameCheck(name, "refuse", *figures, problem)
        if not distinct[0]:
            problem = f"{name} changes the probes too little to be told from the base here."
            return NameCheck(name, "inconclusive", *figures, problem)
        alike = [str(self._names[n]) for n in np.flatnonzero(~distinct) if n != own]
        return NameCheck(name, "pass", *figures, alike=alike)

    def notes(self, checks: list[NameCheck]) -> list[str]:
        notes = [
            f"The server's base is {self.noise:.2g} from the bundle's, which is more than "
            "rounding. Check its weights and its quantisation, and that --max-loras has a spare."
        ] * self.base_differs
        if alike := [check.name for check in checks if check.alike]:
            notes.append(f"Within the server's rounding of another adapter: {some(alike)}.")
        return notes
