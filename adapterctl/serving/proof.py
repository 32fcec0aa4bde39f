"""Judge what a server answers under a name against what PEFT computes. See docs/serving.md."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from adapterctl.serving.client import NotFoundError, Server
from adapterctl.serving.probes import Expectations

# All in nats, as the root mean square over the probes' tokens.
_FLOAT32_NOISE = 1e-4
_MOST_NOISE = 0.15  # More than this is not 16-bit rounding.
_NOISE_FACTOR = 3.0
_EFFECT_SLACK = 0.02
_STRENGTH_MARGIN = 0.1
_APART = 8.0  # Standard errors between two models, which makes four from either to the middle.
_SLOTS = "On a CPU, vLLM does that once every LoRA slot has been used: restart the server."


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


class Prover:
    def __init__(self, server: Server, base_name: str, expected: Expectations) -> None:
        self._server, self._prompts, self._base_name = server, expected.prompts, base_name
        self._names = [None, *expected.adapters]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._base = np.array(expected.base)
        # Each model's shift from the base, (1 + adapters, tokens).
        self._rows = np.array([expected.base, *expected.adapters.values()]) - self._base
        self._squares = np.vecdot(self._rows, self._rows)
        # The base goes through the same kernels and rounding as the adapters do.
        self.noise = float(self._distances(self._ask(base_name))[0])

    def _ask(self, name: str) -> NDArray[np.float64]:
        found = self._server.logprobs(name, self._prompts)
        return np.asarray(found - self._base, np.float64)

    def _distances(self, shift: NDArray[np.float64]) -> NDArray[np.float64]:
        """From every model. One product, since this is done twice for each of their names."""
        squares = self._squares - 2 * (self._rows @ shift) + shift @ shift
        found: NDArray[np.float64] = np.sqrt(squares.clip(min=0) / len(shift))
        return found

    def base_problem(self) -> str | None:
        """Why the base's name does not answer as the base now. A load can change that."""
        gaps = self._distances(self._ask(self._base_name))
        nearest, tokens = int(gaps.argmin()), len(self._base)
        error = max(float(gaps[nearest]), _FLOAT32_NOISE) / math.sqrt(tokens)
        is_other = math.sqrt(self._squares[nearest] / tokens) > _APART * error
        if is_other and gaps[nearest] <= _MOST_NOISE:
            return f"The base answers as {self._names[nearest]}. {_SLOTS}"
        if gaps[0] > min(_MOST_NOISE, _NOISE_FACTOR * self.noise + _FLOAT32_NOISE):
            return (
                f"The server's base is {gaps[0]:.2g} from the bundle's, which is more than "
                f"rounding. Check its weights and its quantisation. {_SLOTS}"
            )
        return None

    def check(self, name: str, adapter: str) -> NameCheck:
        """Whether ``name`` answers as ``adapter``, and not as the base or as another adapter."""
        wanted = self._rows[own := self._numbers[adapter]]
        apart = self._distances(wanted)
        effect = float(apart[0])
        try:
            found = self._ask(name)
        except NotFoundError:
            return NameCheck(name, "refuse", effect, problem=f"{name} is not served.")
        gaps = self._distances(found)
        gap, nearest = float(gaps[own]), int(gaps.argmin())
        strength = float(np.mean(found * wanted)) / (effect**2 or math.inf)
        rounding = _MOST_NOISE if self.noise > _MOST_NOISE else _NOISE_FACTOR * self.noise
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
