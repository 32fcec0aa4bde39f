"""Write a merged checkpoint: its weights, its other files, its undo data and its receipt."""

import time
from dataclasses import dataclass

from adapterctl.adapters import records
from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import fingerprints
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging import stream, undo
from adapterctl.merging.plan import MergePlan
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
        sizes += [len(f) if isinstance(f, bytes) else f.stat().st_size for f in plan.files.values()]
        sizes += [t.nbytes for adapter in self.recorded_adapters for t in adapter.tensors.values()]
        if self.keeps_undo:
            updated = [step for step in plan.steps.values() if step.is_updated]
            sizes += [int(step.source.nbytes * _CORRECTIONS_ALLOWANCE) for step in updated]
            sizes += [t.up.nbytes + t.down.nbytes for s in updated for t in s.terms if not t.origin]
            sizes += [base.tensors[name].nbytes for name in undo.stored_whole(plan)]
            sizes += [(base.folder / name).stat().st_size for name in undo.stored_files(plan)]
        return sum(sizes)


@dataclass(frozen=True, slots=True)
class Written:
    receipt: Receipt
    retention: dict[str, Retention]  # For each updated tensor.
    corrections_bytes: int


def write(job: Job, stage: Stage, workers: Workers) -> Written:
    plan, base = job.plan, job.plan.base
    started = time.time_ns()
    base_digests = fingerprints.recall(base)
    shards = ShardWriter(stage, plan.sharding.headers, workers)
    undoer = undo.UndoWriter(stage, plan) if job.keeps_undo else None
    digests = [ingredient.adapter.digest for ingredient in plan.ingredients]

    def make(step: Step) -> stream.Outcome:
        seed = seed_for(digests, step.name) if job.rounding == "unbiased" else None
        unknown = step.base_name is not None and step.base_name not in base_digests
        with shards.tensor(step.name) as put:
            return stream.run(step, seed, put, undo=job.keeps_undo, hash_source=unknown)

    # The largest first, so that no thread is left with a long one at the end.
    outcomes = workers.map(make, sorted(plan.steps.values(), key=lambda step: -step.nbytes))
    _write_files(job, stage)  # While the workers start on the tensors.
    retention: dict[str, Retention] = {}
    problems: list[str] = []
    for outcome in outcomes:
        step = outcome.step
        if step.base_name is not None and step.base_name not in base_digests:
            base_digests[step.base_name] = outcome.source_digest or shards.digests[step.name]
        if step.is_updated:
            retention[step.name] = outcome.retention
        if undoer:
            undoer.add(outcome)
        problems += filter(None, [outcome.problem])
    if problems:
        raise InputError(f"Can't merge into {base.label}.", sorted(problems))
    if undoer:
        undoer.finish()
    base_fingerprint = _identify_base(plan, base_digests, started, workers)
    if shards.fingerprint() == base_fingerprint:
        raise RefusedError(
            f"The merge changed no weight: {FLOAT_NAMES[plan.dtype]} rounded the update away.",
            hint="Pass --rounding unbiased, or a wider --dtype.",
        )
    receipt = _receipt(job, base_fingerprint, sum(retention.values(), Retention()), shards, stage)
    stage.seal(receipt)
    return Written(receipt, retention, undoer.corrections_bytes if undoer else 0)


def _write_files(job: Job, stage: Stage) -> None:
    for name, content in (job.plan.files | job.plan.sharding.index).items():
        stage.put(name, content)
    for adapter in job.recorded_adapters:
        for name, chunks in records.contents(adapter).items():
            stage.put(name, chunks)


def _identify_base(
    plan: MergePlan, digests: fingerprints.Digests, started_ns: int, workers: Workers
) -> str:
    base = plan.base
    unread = [name for name in base.tensors if name not in digests]  # Those that were replaced.
    digests |= zip(unread, workers.map(lambda n: base.tensors[n].digest(), unread), strict=True)
    base.check_unchanged()
    for shard in base.shards.values():
        own = {name: digests[name] for name in shard.tensors}
        fingerprints.remember(shard.path, shard.stamp, own, started_ns)
    return fingerprints.fingerprint(base.tensors, digests)


def _receipt(
    job: Job, base_fingerprint: str, total: Retention, shards: ShardWriter, stage: Stage
) -> Receipt:
    plan, repository = job.plan, job.plan.base.repository
    figures = {"kept": total.kept, "error": total.error}
    return Receipt(
        command="merge",
        base=BaseRecord(
            base_fingerprint, *((repository.name, repository.revision) if repository else ())
        ),
        adapters=[
            AdapterRecord(
                i.adapter.digest,
                i.adapter.fingerprint,
                i.weight,
                i.adapter.method,
                i.initial.digest if i.initial else None,
            )
            for i in plan.ingredients
        ],
        inherited=job.inherited,
        settings={
            "dtype": FLOAT_NAMES[plan.dtype],
            "rounding": job.rounding,
            "undo": job.keeps_undo,
        },
        results={name: value and round(value, 4) for name, value in figures.items()},
        fingerprint=shards.fingerprint(),
        shards=shards.shard_digests(),
        files=dict(sorted(stage.digests.items())),
    )
