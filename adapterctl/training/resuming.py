"""The state that lets a killed run go on as if it had not stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.outputs.disk import sync

_RESTART = "pass --restart to discard it"


@dataclass(frozen=True, slots=True)
class SavedRun:
    path: Path
    identity: Json  # Everything that the result depends on, by the name that users know it by.

    def read(self) -> Json | None:
        if not self.path.exists():
            return None
        try:
            state: Json = torch.load(self.path, map_location="cpu", weights_only=True)
            was = dict(state["identity"])
        except Exception as error:  # A damaged archive fails in many ways.
            raise InputError(f"{self.path} is damaged.", hint=f"To go on, {_RESTART}.") from error
        if differing := [
            f"{name} was {was.get(name)}, and is now {now}."
            for name, now in self.identity.items()
            if was.get(name) != now
        ]:
            raise InputError(
                f"{self.path} holds {state['step']:,} steps of another run.",
                differing,
                f"Give the same arguments to resume it, or {_RESTART}.",
            )
        return state

    def write(self, optimiser: torch.optim.Optimizer, **progress: Any) -> None:
        def plain(value: Any) -> Any:  # A paged tensor would be saved with its marks.
            return value.detach().cpu() if isinstance(value, torch.Tensor) else value

        tensors = [
            (plain(parameter), {k: plain(v) for k, v in optimiser.state[parameter].items()})
            for parameter in optimiser.param_groups[0]["params"]
        ]
        with self._partial.open("wb") as file:
            torch.save({"identity": self.identity, "tensors": tensors} | progress, file)
        sync(self._partial)
        self._partial.replace(self.path)

    def discard(self) -> None:
        for path in (self.path, self._partial):
            path.unlink(missing_ok=True)

    @property
    def _partial(self) -> Path:
        return self.path.with_name(f"{self.path.name}.partial")


@torch.no_grad()
def restore(optimiser: torch.optim.Optimizer, state: Json) -> None:
    """Fill the optimiser's own buffers. `load_state_dict` would swap paged ones for plain ones."""
    saved = list(zip(optimiser.param_groups[0]["params"], state["tensors"], strict=True))
    for parameter, (_, moments) in saved:
        parameter.grad = torch.zeros_like(parameter) if moments else None
    optimiser.step()  # It makes its buffers at its first step.
    optimiser.zero_grad()
    for parameter, (values, moments) in saved:
        parameter.copy_(values)
        for name, value in moments.items():
            if isinstance(value, torch.Tensor):
                optimiser.state[parameter][name].copy_(value)
            else:
                optimiser.state[parameter][name] = value
