"""``verify --compare-bases``: measure the ways of merging a QLoRA adapter, and recommend one."""

import shutil
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from adapterctl.api import inputs, references
from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.data.rows import read_examples
from adapterctl.errors import InputError, RefusedError, io_errors
from adapterctl.exporters import checkpoint as exporter
from adapterctl.merging import choice
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.plan import plan_merge
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.merging.rounding import Rounding
from adapterctl.outputs.receipts import read_receipt
from adapterctl.outputs.staging import staged
from adapterctl.parallel import Workers

_LOSS_TOLERANCE = 0.02  # Of the gap between no adapter and the best candidate.


@dataclass(frozen=True, slots=True)
class _Way:
    name: str
    rounding: Rounding
    dequantize: bool
    requantize: bool

    @property
    def flags(self) -> str:
        flags = "--dequantize" if self.dequantize else "--no-dequantize"
        return flags + f" --requantize --rounding {self.rounding}" * self.requantize


_WAYS = (
    _Way("dequantised + update", "nearest", dequantize=True, requantize=False),
    _Way("original + update", "nearest", dequantize=False, requantize=False),
    _Way("quantised, nearest code", "nearest", dequantize=True, requantize=True),
    _Way("quantised, unbiased", "unbiased", dequantize=True, requantize=True),
    _Way(
        "quantised, nearest code of original + update", "nearest", dequantize=False, requantize=True
    ),
)


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    flags: str | None  # What to pass to `merge`. None for the two rows that are not merges.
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
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> Comparison:
    """Merge an adapter, or a merged folder's, in each way, and run each result on ``data``."""
    flags = Quantisation(True, False, trained_on, None, block_size, double_quant)
    with io_errors(), Workers(threads) as workers, ExitStack() as cleanup:
        examples = read_examples(Path(data)) if data is not None else []
        folder = Path(adapter).expanduser()
        if receipt := read_receipt(folder):
            ingredients = references.recorded_ingredients(folder, receipt, workers)
            stored, recorded = references.recorded_base(folder, receipt, base, workers, cleanup)
            flags = recorded if recorded.trained_on != "none" and not trained_on else flags
        else:
            ingredients, stored = inputs.open_inputs(
                [adapter], None, None, base, ignore_fields, workers
            )
        trained = as_trained(stored, [i.adapter for i in ingredients], flags, trust_remote_code)
        reference = references.reference_for(trained, ingredients, trust_remote_code)
        scheme, scratch = trained.route.trained_on, references.scratch_folder(cleanup)
        assert scheme is not None
        from adapterctl.runtime.comparing import Judge

        judge = Judge(reference, examples)
        candidates = [
            Candidate("attached adapter", None, False, None, judge.attached.loss, 0.0),
            Candidate("no adapter", None, False, 0.0, *judge.relative(judge.bare)),
        ]
        for way in (way for way in _WAYS if way.dequantize or not trained.route.packed):
            asked = Quantisation(way.dequantize, way.requantize)
            if way.dequantize or way.requantize:
                asked = replace(Quantisation.trained_in(scheme), quant_type=scheme.kind)
                asked = replace(asked, dequantize=way.dequantize, requantize=way.requantize)
            try:
                kept = _merge(
                    stored,
                    ingredients,
                    asked,
                    way.rounding,
                    scratch / "out",
                    trust_remote_code,
                    workers,
                )
            except RefusedError:  # Rounding erased all of it.
                candidates.append(
                    replace(candidates[1], name=way.name, flags=way.flags, quantized=way.requantize)
                )
                continue
            found = judge.relative(judge.score(open_checkpoint(scratch / "out")))
            candidates.append(Candidate(way.name, way.flags, way.requantize, kept, *found))
            shutil.rmtree(scratch / "out")
    best = _recommend(candidates[2:], candidates[1])
    if best is None:
        raise InputError("No way of merging keeps the adapter.", hint="Try --dtype float32.")
    small = _recommend([found for found in candidates if found.quantized], candidates[1])
    return Comparison(str(scheme), candidates, best, small)


def _merge(
    stored: Checkpoint,
    ingredients: list[Ingredient],
    flags: Quantisation,
    rounding: Rounding,
    folder: Path,
    trust_remote_code: bool,
    workers: Workers,
) -> float | None:
    trained = as_trained(stored, [i.adapter for i in ingredients], flags, trust_remote_code)
    plan = plan_merge(trained, ingredients, workers)
    plan, rounding, _ = choice.settle(plan, rounding if flags.requantize else "auto", workers)
    job = exporter.Job(plan, rounding, keeps_adapters=False, keeps_undo=False, inherited=[])
    with staged(folder, [], job.space_needed(), force=False) as stage:
        return exporter.write(job, stage, workers).total.kept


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
