"""``verify --compare-bases``: measure the ways of merging a QLoRA adapter, and recommend one."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from adapterctl.api import inputs, references, sources
from adapterctl.checkpoints.bitsandbytes import Kind, Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.data.examples import read_examples
from adapterctl.errors import InputError, RefusedError, io_errors
from adapterctl.evaluation.subjects import text_files
from adapterctl.exporters import checkpoint as exporter
from adapterctl.merging import choice
from adapterctl.merging.bases import TrainedBase, as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.plan import MergePlan, plan_merge
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.merging.rounding import Rounding
from adapterctl.outputs.receipts import read_merge_receipt
from adapterctl.outputs.staging import staged
from adapterctl.parallel import Workers
from adapterctl.paths import expanded

if TYPE_CHECKING:
    from adapterctl.runtime.comparing import Judge

_LOSS_TOLERANCE = 0.02  # Of the gap between no adapter and the best candidate.


@dataclass(frozen=True, slots=True)
class _Way:
    name: str
    rounding: Rounding | Literal["auto"]
    dequantize: bool
    requantize: bool
    fresh_scales: bool = False

    @property
    def flags(self) -> str:
        flags = "--dequantize" if self.dequantize else "--no-dequantize"
        flags += f" --requantize --rounding {self.rounding}" * self.requantize
        return flags + " --fresh-scales" * self.fresh_scales

    def asked(self, scheme: Scheme) -> Quantisation:
        if not (self.dequantize or self.requantize):
            return Quantisation(dequantize=False)
        return replace(
            Quantisation.trained_in(scheme),
            quant_type=scheme.kind,
            dequantize=self.dequantize,
            requantize=self.requantize,
            fresh_scales=self.fresh_scales,
        )


_WAYS = (
    _Way("dequantised + update", "auto", dequantize=True, requantize=False),
    _Way("original + update", "auto", dequantize=False, requantize=False),
    _Way("quantised, nearest code", "nearest", dequantize=True, requantize=True),
    _Way("quantised, unbiased", "unbiased", dequantize=True, requantize=True),
    _Way(
        "quantised, unbiased, fresh scales",
        "unbiased",
        dequantize=True,
        requantize=True,
        fresh_scales=True,
    ),
    _Way(
        "quantised, nearest code of original + update", "nearest", dequantize=False, requantize=True
    ),
)


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    flags: str | None  # What to pass to `merge`. None for a row that it does not write.
    quantized: bool
    kept: float | None
    task_loss: float | None
    kl: float  # From the attached adapter, on general text, in nats per token.


@dataclass(frozen=True, slots=True)
class Comparison:
    trained_on: str
    candidates: list[Candidate]
    recommended: str  # The flags for the best output of all.
    recommended_quantized: str | None  # And for the best one that stays quantised.


def compare_bases(
    adapter: Location,
    *,
    data: Location | None = None,
    base: Location | None = None,
    trained_on: Kind | Literal["none"] | None = None,
    block_size: int | None = None,
    double_quant: bool | None = None,
    allow_base_mismatch: bool = False,
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> Comparison:
    """Merge an adapter, or a merged folder's, in each way, and run each result on ``data``."""
    flags = Quantisation(True, False, trained_on, None, block_size, double_quant)
    with io_errors(), Workers(threads) as workers, ExitStack() as cleanup:
        examples = read_examples(Path(data)) if data is not None else []
        folder = expanded(adapter)
        if not sources.in_registry(adapter) and (receipt := read_merge_receipt(folder)):
            ingredients = references.recorded_ingredients(folder, receipt, workers)
            stored, recorded = references.recorded_base(folder, receipt, base, workers, cleanup)
            flags = recorded if recorded.trained_on != "none" and not trained_on else flags
        else:
            ingredients, stored = inputs.open_inputs(
                [adapter], None, None, base, ignore_fields, workers, allow_base_mismatch
            )
        adapters = [ingredient.adapter for ingredient in ingredients]
        trained = as_trained(stored, adapters, flags, trust_remote_code)
        reference = references.reference_for(trained, ingredients, trust_remote_code)
        scheme, scratch = trained.route.trained_on, references.scratch_folder(cleanup)
        assert scheme is not None
        from adapterctl.runtime.comparing import Judge

        judge = Judge(reference, text_files(stored, adapters), examples)
        attached = Candidate("attached adapter", None, False, None, judge.attached.loss, 0.0)
        bare = Candidate("no adapter", None, False, 0.0, *judge.relative(judge.bare))
        trials = _Trials(stored, ingredients, trust_remote_code, workers, scratch / "out", judge)
        ways = [way for way in _WAYS if way.dequantize or not trained.route.packed]
        merges = [trials.merge(way, scheme) for way in ways]
        feedback = trials.error_feedback(trained)
    best = _recommend(merges, bare)
    if best is None:
        raise InputError("No way of merging keeps the adapter.", hint="Try --dtype float32.")
    small = _recommend([found for found in merges if found.quantized], bare)
    return Comparison(str(scheme), [attached, bare, *merges, feedback], best, small)


@dataclass(frozen=True, slots=True)
class _Trials:
    """Writes each candidate, scores it and removes it, so that one is on disk at a time."""

    stored: Checkpoint
    ingredients: list[Ingredient]
    trust_remote_code: bool
    workers: Workers
    folder: Path
    judge: "Judge"

    def merge(self, way: _Way, scheme: Scheme) -> Candidate:
        adapters = [ingredient.adapter for ingredient in self.ingredients]
        trained = as_trained(self.stored, adapters, way.asked(scheme), self.trust_remote_code)
        plan = plan_merge(trained, self.ingredients, self.workers)
        kept: float | None
        try:
            with self._written(plan, way.rounding) as (output, kept):
                scores = self.judge.score(output)
        except RefusedError:  # Rounding erased all of it.
            kept, scores = 0.0, self.judge.bare
        return Candidate(way.name, way.flags, way.requantize, kept, *self.judge.relative(scores))

    def error_feedback(self, trained: TrainedBase) -> Candidate:
        # In float32, so that the only rounding is the one being measured.
        plan = plan_merge(trained, self.ingredients, self.workers, dtype="F32")
        before = {
            trained.layout.places[step.base_name].parameter: step.source
            for step in plan.steps.values()
            if step.is_updated and step.base_name and step.base_name in trained.grids
        }
        with self._written(plan, "nearest") as (output, _):
            kept, scores = self.judge.score_with_feedback(output, before)
        name = "quantised, GPTQ-style error feedback"
        return Candidate(name, None, True, kept, *self.judge.relative(scores))

    @contextmanager
    def _written(
        self, plan: MergePlan, asked: Rounding | Literal["auto"]
    ) -> Iterator[tuple[Checkpoint, float | None]]:
        """The output, and how much of the update it kept."""
        plan, rounding, _ = choice.settle(plan, asked, self.workers)
        job = exporter.Job(plan, rounding, keeps_adapters=False, keeps_undo=False, inherited=[])
        with staged(self.folder, [], job.space_needed(), force=False) as stage:
            kept = exporter.write(job, stage, self.workers).total.kept
        yield open_checkpoint(self.folder), kept
        shutil.rmtree(self.folder)


def _recommend(candidates: list[Candidate], bare: Candidate) -> str | None:
    """Of those that keep the adapter and do the task about as well as any, the closest in KL."""
    sound = [
        found for found in candidates if found.kept is None or found.kept >= choice.ENOUGH_KEPT
    ]
    if sound and bare.task_loss is not None:
        lowest = min(found.task_loss or 0 for found in sound)
        limit = lowest + _LOSS_TOLERANCE * abs(bare.task_loss - lowest)
        sound = [found for found in sound if (found.task_loss or 0) <= limit]
    return min(sound, key=lambda found: found.kl).flags if sound else None
