"""Write a merged checkpoint: its weights, its other files, its undo data and its receipt."""

import time
from dataclasses import dataclass

from adapterctl.adapters import checks, records
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import fingerprints
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging import stream, undo
from adapterctl.merging.corrections import patch_between
from adapterctl.merging.plan import MergePlan
from adapterctl.merging.quantised import packing
from adapterctl.merging.quantised.packing import PackedStep
from adapterctl.merging.rounding import Retention, Rounding, seed_for
from adapterctl.merging.steps import Step
from adapterctl.outputs.receipts import AdapterRecord, BaseRecord, Receipt
from adapterctl.outputs.shards import ShardWriter
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Workers

_CORRECTIONS_ALLOWANCE = 0.03  # Of the updated tensors' size. Only the merge finds the true figure.


@dataclass(frozen=True, slots=True)
class Job:
    plan: MergePlan
    rounding: Rounding
    keeps_adapters: bool
    keeps_undo: bool
    inherited: list[AdapterRecord]
    least_kept: float | None = None  # Set when the rounding was chosen from a sample.

    @property
    def adapters(self) -> list[Adapter]:
        found = (a for i in self.plan.ingredients for a in (i.adapter, i.initial) if a)
        return list({a.digest: a for a in found}.values())

    @property
    def recorded_adapters(self) -> list[Adapter]:
        return self.adapters if self.keeps_adapters else []

    def space_needed(self) -> int:
        plan, base = self.plan, self.plan.base
        sizes = [step.nbytes for step in plan.steps.values()]
        sizes += [part.nbytes for packed in plan.packed.values() for part in packed.parts.values()]
        sizes += [len(f) if isinstance(f, bytes) else f.stat().st_size for f in plan.files.values()]
        sizes += [t.nbytes for adapter in self.recorded_adapters for t in adapter.tensors.values()]
        if self.keeps_undo:
            updated = [step for step in plan.steps.values() if step.is_updated]
            sizes += [int(step.source.nbytes * _CORRECTIONS_ALLOWANCE) for step in updated]
            sizes += [int(job.step.nbytes * _CORRECTIONS_ALLOWANCE) for job in plan.packed.values()]
            sizes += [t.up.nbytes + t.down.nbytes for s in updated for t in s.terms if not t.origin]
            sizes += [base.tensors[name].nbytes for name in undo.stored_whole(plan)]
            sizes += [base.file(name).nbytes for name in undo.stored_files(plan)]
        return sum(sizes)


@dataclass(frozen=True, slots=True)
class Written:
    receipt: Receipt
    retention: dict[str, Retention]  # For each updated tensor.
    total: Retention
    corrections_bytes: int


class TooLittleKeptError(Exception):
    """The whole merge kept less than `Job.least_kept`, so the sample misled."""

    def __init__(self, kept: float) -> None:
        self.kept = kept


def write(job: Job, stage: Stage, workers: Workers) -> Written:
    plan, base = job.plan, job.plan.base
    started = time.time_ns()
    writer = _Writer(job, stage, workers)
    # The largest first, so that no thread is left with a long one at the end.
    floats = workers.map(writer.make, sorted(plan.steps.values(), key=lambda s: -s.nbytes))
    _write_files(job, stage)  # While the workers start on the tensors.
    for outcome in floats:
        writer.take(outcome)
    for packed in workers.map(
        writer.pack, sorted(plan.packed.values(), key=lambda p: -p.step.nbytes)
    ):
        writer.take_packed(*packed)
    if writer.problems:
        raise InputError(f"Can't merge into {base.label}.", sorted(writer.problems))
    total = sum(writer.retention.values(), Retention())
    if job.least_kept and total.kept is not None and total.kept < job.least_kept:
        raise TooLittleKeptError(total.kept)
    if writer.undoer:
        writer.undoer.finish()
    before = _identify(base, writer.base_digests, started, workers)
    if writer.shards.fingerprint() == before:
        if not total.wanted:
            raise InputError(f"Can't merge into {base.label}.", [checks.IDLE])
        raise RefusedError(
            "The merge changed no weight: rounding erased the whole update.",
            hint="Pass --rounding unbiased, or write a finer type.",
        )
    stored = plan.trained.stored
    identity = before if base is stored else fingerprints.fingerprint_of(stored, workers)
    stage.seal(receipt := _receipt(job, identity, before, total, writer.shards, stage))
    return Written(
        receipt, writer.retention, total, writer.undoer.corrections_bytes if writer.undoer else 0
    )


class _Writer:
    """`make` and `pack` run on the workers. Their results are taken in a fixed order."""

    def __init__(self, job: Job, stage: Stage, workers: Workers) -> None:
        self._job = job
        self.shards = ShardWriter(stage, job.plan.sharding.headers, workers)
        self.undoer = undo.UndoWriter(stage, job.plan) if job.keeps_undo else None
        self.base_digests = fingerprints.recall(job.plan.base)
        self.retention: dict[str, Retention] = {}
        self.problems: list[str] = []

    def _seed(self, name: str) -> int | None:
        digests = [ingredient.adapter.digest for ingredient in self._job.plan.ingredients]
        return seed_for(digests, name) if self._job.rounding == "unbiased" else None

    def make(self, step: Step) -> stream.Outcome:
        unknown = step.base_name is not None and step.base_name not in self.base_digests
        with self.shards.tensor(step.name) as put:
            seed = self._seed(step.name)
            return stream.run(step, seed, put, undo=self._job.keeps_undo, hash_source=unknown)

    def take(self, outcome: stream.Outcome) -> None:
        step = outcome.step
        if step.base_name is not None and step.base_name not in self.base_digests:
            self.base_digests[step.base_name] = (
                outcome.source_digest or self.shards.digests[step.name]
            )
        if step.is_updated:
            self.retention[step.name] = outcome.retention
        if self.undoer:
            self.undoer.add(outcome)
        self.problems += filter(None, [outcome.problem])

    def pack(self, job: PackedStep) -> tuple[PackedStep, Retention | None, list[bytes]]:
        matrix, retention = packing.run(job, self._seed(job.name) if job.step.is_updated else None)
        if matrix is None:
            return job, None, []
        parts = {name: part.bytes() for name, part in packing.named(job.name, matrix).items()}
        for name, data in parts.items():
            with self.shards.tensor(name) as put:
                put(data)
        pairs = zip(parts.values(), job.base_parts.values(), strict=True) if self.undoer else ()
        return job, retention, [patch_between(new, old.bytes()) for new, old in pairs]

    def take_packed(
        self, job: PackedStep, retention: Retention | None, patches: list[bytes]
    ) -> None:
        if retention is None or not retention.is_finite:
            self.problems.append(f"{job.name} would hold NaN or infinity.")
            return
        if job.step.is_updated:
            self.retention[job.name] = retention
        if self.undoer:
            for patch in zip(job.base_parts, job.parts, patches, strict=True):
                self.undoer.add_patch(*patch)


def _write_files(job: Job, stage: Stage) -> None:
    for name, content in (job.plan.files | job.plan.sharding.index).items():
        stage.put(name, content)
    for adapter in job.recorded_adapters:
        for name, chunks in records.contents(adapter).items():
            stage.put_large(name, chunks)


def _identify(
    base: Checkpoint, digests: fingerprints.Digests, started_ns: int, workers: Workers
) -> str:
    unread = [name for name in base.tensors if name not in digests]  # Replaced, or quantised.
    digests |= zip(unread, workers.map(lambda n: base.tensors[n].digest(), unread), strict=True)
    base.check_unchanged()
    for shard in base.shards.values():
        own = {name: digests[name] for name in shard.tensors}
        fingerprints.remember(shard.path, shard.stamp, own, started_ns, shard.view)
    return fingerprints.fingerprint(base.tensors, digests)


def _receipt(
    job: Job,
    base_fingerprint: str,
    restores: str,
    total: Retention,
    shards: ShardWriter,
    stage: Stage,
) -> Receipt:
    route = job.plan.trained.route
    plan, repository = job.plan, job.plan.base.repository
    figures = {"kept": total.kept, "error": total.error}
    switches = {
        "fresh_scales": route.fresh_scales,
        "allow_base_mismatch": any(ingredient.mismatch for ingredient in plan.ingredients),
    }
    return Receipt(
        command="merge",
        base=BaseRecord.of(base_fingerprint, repository),
        adapters=[ingredient.record for ingredient in plan.ingredients],
        inherited=job.inherited,
        settings={
            "dtype": FLOAT_NAMES[plan.dtype],
            "rounding": job.rounding,
            **{name: True for name, is_set in switches.items() if is_set},
        },
        trained_on=route.trained_on,
        quantized=route.output,
        restores=restores if job.keeps_undo else None,
        results={name: value and round(value, 4) for name, value in figures.items()},
        fingerprint=shards.fingerprint(),
        shards=shards.shard_digests(),
        files=dict(sorted(stage.digests.items())),
    )
