"""Write the base that a merged checkpoint came from, and prove that it is that base."""

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import digest_of_file
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging import undo
from adapterctl.merging.restoring import Restorer
from adapterctl.outputs.receipts import RECEIPT, Audit, Receipt, audit
from adapterctl.outputs.shards import ShardWriter
from adapterctl.outputs.staging import Stage
from adapterctl.parallel import Workers

_NEVER_APPROXIMATE = "The base can't be restored exactly, so nothing was written."


def open_undo(merged: Checkpoint, receipt: Receipt, workers: Workers) -> Restorer:
    if receipt.restores is None:
        origin = receipt.base.repository
        raise InputError(
            f"{merged.label} has no undo data: it was merged with --no-undo, or into a narrower "
            "format, which drops bits of the base for good.",
            hint=f"Its base is {origin}@{receipt.base.revision} on the Hub." if origin else "",
        )
    names = list(dict.fromkeys([undo.MANIFEST, undo.DATA, *receipt.records]))
    present = [name for name in names if (merged.folder / name).is_file()]
    digests = workers.map(digest_of_file, [merged.folder / name for name in present])
    found = dict(zip(present, digests, strict=True))
    changed = [name for name, digest in found.items() if digest != receipt.files.get(name)]
    missing = [name for name in names if name not in found]
    Audit(missing, changed, []).require_intact(merged.folder, _NEVER_APPROXIMATE)
    return Restorer(merged)


def space_needed(restorer: Restorer) -> int:
    return sum(item.nbytes for item in (*restorer.tensors.values(), *restorer.files.values()))


def write(
    restorer: Restorer, merged: Checkpoint, receipt: Receipt, stage: Stage, workers: Workers
) -> None:
    for name, content in restorer.files.items():
        stage.put(name, (chunk.data for chunk in content.chunks()))
        if stage.digests[name] != restorer.manifest.files[name].digest:
            Audit([], [name], []).require_intact(merged.folder, _NEVER_APPROXIMATE)
    shards = ShardWriter(stage, restorer.headers, workers)

    def make(name: str) -> None:
        with shards.tensor(name) as put:
            for chunk in restorer.tensor(name):
                put(chunk)

    list(workers.map(make, sorted(restorer.tensors, key=lambda n: -restorer.tensors[n].nbytes)))
    if shards.fingerprint() != receipt.restores:
        audit(merged.folder, receipt, workers, cached=False).require_intact(
            merged.folder, _NEVER_APPROXIMATE
        )
        raise RefusedError(
            f"Undoing {merged.label} gave other weights than its base had.", hint=_NEVER_APPROXIMATE
        )
    if RECEIPT not in stage.digests:  # A base that was itself an output has its own receipt back.
        stage.seal(
            Receipt(
                command="unmerge",
                base=receipt.base,
                settings={"unmerged": receipt.fingerprint},
                inherited=receipt.inherited,
                fingerprint=shards.fingerprint(),
                shards=shards.shard_digests(),
                files=dict(sorted(stage.digests.items())),
            )
        )
