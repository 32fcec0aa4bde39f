"""Write a bundle's adapters: several at a time, each as soon as it is read."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from blake3 import blake3

from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import read_files, read_sibling
from adapterctl.api.preparing import Preparer
from adapterctl.api.selection import Candidate
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Stamp
from adapterctl.documents import Json, digest_of, render
from adapterctl.errors import AdapterctlError, InputError, RefusedError, count, some
from adapterctl.exporters import peft, stencils, tokenizers
from adapterctl.exporters.stencils import Stencil
from adapterctl.exporters.tokenizers import Difference
from adapterctl.exporters.vllm import bundle, rules
from adapterctl.merging.contributions import Ingredient
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Job, Progress, Result, Workers

_MOST_STENCILS = 128  # Each holds an adapter's header.


class Inline(Workers):
    """For a job on a worker thread, which would wait for ever on jobs queued behind it."""

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        return map(work, jobs)


@dataclass(frozen=True, slots=True)
class _Form:
    """What adapters of one shape and settings come out as."""

    config: Json
    dtype: str
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Written:
    candidate: Candidate
    ingredient: Ingredient  # Without its tensors.
    draft: str  # Its folder in the stage. Its name may depend on its digest, so that comes last.
    rank: int
    dtype: str
    trained_on: Scheme | None
    tokenizer: Difference
    notes: list[str]


class Bundler:
    def __init__(self, preparer: Preparer, stage: Stage, base_fields: Json) -> None:
        self._preparer, self._stage, self._base_fields = preparer, stage, base_fields
        self._stencils: dict[str | None, tuple[Stencil, Adapter, _Form]] = {}
        self._seen: set[str | None] = set()
        self._abandoned: list[str] = []

    def write(
        self, candidates: list[Candidate], workers: Workers, progress: Progress | None
    ) -> list[Written]:
        """Raises one error for all that can't be served."""
        outcomes = []
        for done, outcome in enumerate(workers.map(self._attempt, enumerate(candidates)), 1):
            outcomes.append(outcome)
            if progress:
                progress(done, len(candidates))
        written = [outcome for outcome in outcomes if isinstance(outcome, Written)]
        if failures := [outcome for outcome in outcomes if not isinstance(outcome, Written)]:
            gravest = max(failures, key=lambda failure: failure.exit_code)
            summary = f"{len(failures):,} of {count(len(candidates), 'adapter')} can't be bundled."
            lines = [line for failure in failures for line in failure.lines]
            raise gravest if len(candidates) == 1 else type(gravest)(summary, lines)
        _require_one_quantisation(written)
        return written

    def name(self, written: list[Written], names: list[str]) -> None:
        """Move each adapter's folder to its name, and clear the abandoned ones away."""
        stage = self._stage
        stage.disk.finish()
        for item, name in zip(written, names, strict=True):
            (stage.folder / item.draft).rename(stage.folder / name)
            for file in (folders.CONFIG, peft.WEIGHTS):
                stage.digests[f"{name}/{file}"] = stage.digests.pop(f"{item.draft}/{file}")
        for draft in self._abandoned:
            shutil.rmtree(stage.folder / draft)
            del stage.digests[f"{draft}/{peft.WEIGHTS}"]

    def _attempt(self, job: tuple[int, Candidate]) -> Written | AdapterctlError:
        draft, candidate = f"{bundle.ADAPTERS}/.{job[0]}", job[1]
        try:
            return self._by_stencil(draft, candidate) or self._in_full(f"{draft}-full", candidate)
        except (InputError, RefusedError) as error:
            return type(error)(error.summary, error.problems, error.hint)  # No frames, no tensors.

    def _by_stencil(self, draft: str, candidate: Candidate) -> Written | None:
        """None when no stencil fits it, or when anything about its tensors is in doubt."""
        # Its digest is worked out here anyway, which spares the store's own check of its weights.
        found, as_version = candidate.fetch(self._preparer.workers, unchecked=[peft.WEIGHTS])
        if (known := self._stencils.get(stencils.shape_of(found))) is None:
            return None
        (stencil, like, form), weights = known, found.files[found.weights]
        stamp = Stamp.of(weights)
        if fingerprint := stencil.follow(weights, self._stage, f"{draft}/{peft.WEIGHTS}"):
            saved = read_sibling(like, candidate.label, found, fingerprint, stamp)
            if (adapter := as_version(saved)).digest == saved.digest:
                self._stage.put(f"{draft}/{folders.CONFIG}", render(form.config))
                ingredient = self._preparer.ingredient(adapter, candidate.pin)
                return self._checked(candidate, ingredient, draft, form)
        self._abandoned.append(draft)
        return None

    def _in_full(self, draft: str, candidate: Candidate) -> Written:
        preparer = self._preparer
        found, as_version = candidate.fetch(preparer.workers)
        shape = stencils.shape_of(found)
        saved = read_files(candidate.label, found, preparer.workers, preparer.ignore_fields)
        preparer.admit(adapter := as_version(saved))
        ingredient = preparer.ingredient(adapter, candidate.pin)
        binding = rules.as_served(preparer.binding(ingredient, rules.obstacles))
        clean = peft.clean(binding, self._base_fields)
        for name, content in clean.files().items():
            self._stage.put(f"{draft}/{name}", content)
        form = _Form(clean.config, clean.dtype, [*adapter.repairs, *binding.repairs])
        # Past the first, a shape must recur: one-offs would crowd out those that do.
        recurs = shape in self._seen or not self._seen
        self._seen.add(shape)
        wanted = shape and recurs and len(self._stencils) < _MOST_STENCILS
        if wanted and (learnt := Stencil.learn(found.files[found.weights], clean)):
            self._stencils[shape] = (learnt, _emptied(saved), form)
        return self._checked(candidate, ingredient, draft, form)

    def _checked(
        self, candidate: Candidate, ingredient: Ingredient, draft: str, form: _Form
    ) -> Written:
        """The checks that depend on more than its tensors' shapes and its settings."""
        preparer, adapter = self._preparer, ingredient.adapter
        route, base = preparer.route(adapter), preparer.checkpoint(adapter)
        texts = digest_of({name: blake3(data).hexdigest() for name, data in adapter.files.items()})
        tokenizer = preparer.once(texts, lambda: tokenizers.difference(base, adapter))
        if found := rules.base_obstacles(adapter, route, tokenizer):
            raise RefusedError(f"Can't export {adapter.label}.", found)
        ingredient = replace(ingredient, adapter=_emptied(adapter))
        is_assumed = not (adapter.training or preparer.trained_on or route.packed)
        notes = [*form.notes, route.note] if is_assumed else form.notes
        rank, scheme = form.config["r"], route.trained_on
        return Written(candidate, ingredient, draft, rank, form.dtype, scheme, tokenizer, notes)


def _emptied(adapter: Adapter) -> Adapter:
    return replace(adapter, tensors={}, entries=[], files={}, model_config={})


def have_one_format(written: list[Written], may_differ: bool) -> bool:
    """Whether one chat template and one set of end tokens serve them all."""
    groups: dict[object, list[str]] = {}
    for item in written:
        key = item.tokenizer.template, item.tokenizer.stops
        groups.setdefault(key, []).append(item.candidate.label)
    if len(groups) > 1 and not may_differ:
        raise RefusedError(
            "A server has one chat template and one end token, and these adapters have several.",
            [f"One for {some(labels)}." for labels in groups.values()],
            "Make a bundle for each. If your clients format their own prompts and give their own "
            "stop tokens, pass --allow-mixed-templates.",
        )
    return len(groups) == 1


def _require_one_quantisation(written: list[Written]) -> None:
    groups: dict[str, list[str]] = {}
    for item in written:
        groups.setdefault(str(item.trained_on or "16 bits"), []).append(item.candidate.label)
    if len(groups) > 1:
        raise RefusedError(
            "One server has one base, and these adapters' bases were quantised differently.",
            [f"{scheme}: {some(labels)}." for scheme, labels in groups.items()],
            "Make a bundle for each, or choose one form for all with --trained-on.",
        )
