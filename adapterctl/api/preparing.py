"""Take adapters, one at a time, to the point where an exporter can write them."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from adapterctl import hub
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding
from adapterctl.api import inputs, sources
from adapterctl.api.choices import ModelChoices
from adapterctl.checkpoints.checkpoint import Checkpoint, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, RefusedError
from adapterctl.exporters import plain
from adapterctl.merging import contributions
from adapterctl.merging.bases import TrainedBase, as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised import route
from adapterctl.merging.quantised.route import Route
from adapterctl.parallel import Workers

Value = TypeVar("Value")
Obstacles = Callable[[Adapter, Binding | None], list[str]]


@dataclass(frozen=True)
class Preparer(ModelChoices):
    """Whatever depends only on the base is worked out once. Any thread may call it."""

    workers: Workers
    trust_remote_code: bool = False
    _known: dict[Hashable, Any] = field(default_factory=dict)
    _lock: Any = field(default_factory=threading.RLock)

    def once(self, key: Hashable, work: Callable[[], Value]) -> Value:
        with self._lock:
            if key not in self._known:
                self._known[key] = work()
            found: Value = self._known[key]
            return found

    def checkpoint(self, first: Adapter) -> Checkpoint:
        """The base that was given, or else that of the first adapter to ask."""
        return self.once("base", lambda: self._open(first))

    def _open(self, first: Adapter) -> Checkpoint:
        given = self.base
        base = (
            inputs.recorded_base([first], self.workers) if given is None else open_checkpoint(given)
        )
        # A download is named by its commit, which holds on any machine.
        return replace(base, repository=base.repository or hub.snapshot_of(base.folder.resolve()))

    def admit(self, adapter: Adapter) -> None:
        """The refusals that need no base."""
        if adapter.problems:
            raise InputError(f"Can't use {adapter.label}.", adapter.problems)
        if found := plain.method_obstacles(adapter):
            raise RefusedError(f"Can't export {adapter.label}.", found)

    def ingredient(self, adapter: Adapter, pin: str | None = None) -> Ingredient:
        """``pin`` is the registry's key for its base, which spares checking that base twice."""
        base, initial = self.checkpoint(adapter), self.initial_adapter
        key = ("same", pin or adapter.base, *sorted(adapter.files))
        mismatch = self.once(key, lambda: self._compare(adapter, base))
        start = None if initial is None else sources.read(initial, self.workers, self.ignore_fields)
        return Ingredient(adapter, 1.0, start, mismatch)

    def _compare(self, adapter: Adapter, base: Checkpoint) -> str | None:
        if adapter.version:
            return sources.check_base(adapter, base, self.allow_base_mismatch, self.workers)
        if self.base is None and adapter.base != base.label:
            own = inputs.recorded_base([adapter], self.workers)
            if fingerprint_of(own, self.workers) != fingerprint_of(base, self.workers):
                raise RefusedError(
                    f"{adapter.label} was trained on {own.label}, and the first adapter on "
                    f"{base.label}, which has other weights.",
                    hint="Make a bundle for each base.",
                )
        return None

    def route(self, adapter: Adapter) -> Route:
        base = self.checkpoint(adapter)
        key = ("route", adapter.training)
        return self.once(key, lambda: route.choose(base, [adapter], self.flags))

    def binding(self, ingredient: Ingredient, obstacles: Obstacles) -> Binding:
        """Its updates of the original base. Raises unless the target takes them all."""
        adapter = ingredient.adapter
        trained = self._trained(adapter)
        binding, problems = plain.reduced(trained, ingredient)
        if problems:
            raise InputError(f"Can't attach {adapter.label} to {trained.stored.label}.", problems)
        if found := obstacles(adapter, binding):
            raise RefusedError(f"Can't export {adapter.label}.", found)
        return contributions.as_plain(trained.weights, binding, ingredient.initial, self.workers)

    def _trained(self, adapter: Adapter) -> TrainedBase:
        base, targets = self.checkpoint(adapter), frozenset(e.target for e in adapter.entries)
        return self.once(
            ("layout", adapter.role, adapter.training, targets),
            lambda: as_trained(base, [adapter], self.flags, self.trust_remote_code),
        )
