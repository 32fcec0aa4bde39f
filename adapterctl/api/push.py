"""The ``push`` verb."""

import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from adapterctl import hub, privacy
from adapterctl.adapters import folders, summary
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.provenance import OWN_FILE, Training
from adapterctl.api import drafts, sources, stored
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.files import CONFIG
from adapterctl.documents import read_object
from adapterctl.errors import InputError, RefusedError, UsageError, some
from adapterctl.hub import uploads
from adapterctl.outputs.receipts import RECEIPT, Receipt, read_receipt
from adapterctl.parallel import Workers
from adapterctl.paths import expanded
from adapterctl.registry import addresses, listing, references, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference
from adapterctl.registry.results import quantisation_of
from adapterctl.registry.values import Result
from adapterctl.registry.versions import Draft
from adapterctl.sharing import cards, manifests, outputs, parcels

_TAG = re.compile(r"\w([.-]?\w)*")
_KINDS = {
    "export vllm": ("peft", "adapter"),
    "export gguf": ("gguf", "adapter"),
    "export onnx": ("onnx", "finetune"),
}
# All that still holds of a base's card once an adapter is merged in.
_INHERITED = {"license", "license_name", "license_link", "language", "pipeline_tag"}


@dataclass(frozen=True, slots=True)
class Pushed:
    repository: str
    commit: str
    tag: str
    private: bool
    digest: str  # An adapter's; or a model's fingerprint.
    files: list[str]
    deleted: list[str]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class _Shipment:
    label: str  # For the commit's message, so never a path.
    digest: str
    tag: str
    files: parcels.Files
    card: cards.Card
    facts: cards.Facts
    versions: list[Reference] = field(default_factory=list)  # Those that it goes on record for.
    draft: Draft | None = None  # An adapter's.
    withheld: list[str] = field(default_factory=list)


def push(
    source: Location,
    destination: str,
    claims: drafts.Claims,
    tag: str | None,
    public: bool,
    with_undo: bool,
    workers: Workers,
) -> Pushed:
    repository = hub.parse(destination)
    if repository is None:
        raise UsageError(f"{destination!r} is not of the form ORG/REPO or ORG/REPO@BRANCH.")
    if tag is not None and not _TAG.fullmatch(tag):
        raise UsageError(f"{tag!r} can't be a tag.", hint="Write it like v3 or release-1.2.")
    shipment = _prepare(source, claims, with_undo, workers)
    tag = tag or shipment.tag
    head = uploads.open_for_writing(repository, public)
    name = head.repository.name
    stale = parcels.stale(shipment.files, list(head.hashes), name)
    is_tagged = tag in uploads.tags(head.repository)
    if is_tagged and not _holds(hub.look_up(hub.Repository(name, tag)), shipment):
        raise RefusedError(
            f"{name} has a tag {tag} for something else, and a tag is never moved.",
            hint="Choose another with --tag.",
        )
    theirs = cards.parse(
        cards.text_of(hub.fetch(head, folders.CARD) if folders.CARD in head.hashes else None)
    )
    if head.hashes.keys() & {folders.CONFIG, CONFIG} and not _holds(head, shipment):
        theirs = theirs.without([cards.RESULTS])  # They are of the weights that this replaces.
    card = theirs.over(shipment.card)
    files = shipment.files | {folders.CARD: cards.write(card, name, shipment.facts)}
    with tempfile.TemporaryDirectory(prefix="adapterctl-") as scratch:
        paths = _on_disk(files, Path(scratch))
        tree = uploads.commit(head, repository.revision, paths, stale, f"Push {shipment.label}")
    if not is_tagged:
        uploads.tag(tree, tag)
    commit = str(tree.repository.revision)
    notes = _notes(shipment, head, public, is_tagged and tree.repository != head.repository)
    if shipment.versions:
        receipt = {"repository": name, "commit": commit, "tag": tag, "digest": shipment.digest}
        where = f"{hub.SCHEME}{tree.repository}"
        notes += stored.record_export(shipment.versions, "push", where, receipt)
    return Pushed(name, commit, tag, tree.is_private, shipment.digest, sorted(files), stale, notes)


def _prepare(
    source: Location, claims: drafts.Claims, with_undo: bool, workers: Workers
) -> _Shipment:
    reference, folder = sources.in_registry(source), expanded(source)
    receipt = read_receipt(folder) if reference is None else None
    if receipt and receipt.command == "report":
        raise UsageError(f"{folder} is a report, not an adapter or a model.")
    is_output = receipt is not None and folders.CONFIG not in receipt.files
    if with_undo and not is_output:
        raise UsageError("--with-undo goes with a merged folder.")
    if claims != drafts.Claims() and (reference or is_output):
        raise UsageError("The options about the base go with an adapter's folder.")
    if receipt and is_output:
        return _of_output(folder, receipt, with_undo, workers)
    if reference is None:
        checked = drafts.check(os.fspath(source), folders.locate(source), workers)
        draft = drafts.draft(checked.adapter, claims, None, lambda key: None, workers)
        return _of_adapter(checked.adapter, checked.found, draft, [], None)
    version = stored.fetch(reference, workers)
    with Database().reading() as connection:
        found = listing.details(connection, versions.resolve(connection, version.reference))
    results = [result for result in found.results if not result.imported]
    adapter = stored.as_adapter(version, workers)
    return _of_adapter(adapter, version.found, version.draft, results, version.reference)


def _of_adapter(
    adapter: Adapter,
    found: folders.Found,
    draft: Draft,
    results: list[Result],
    version: Reference | None,
) -> _Shipment:
    base, training = draft.pin.base, Training.from_json(draft.training, "")
    files = parcels.of_adapter(adapter, found, base)
    files[OWN_FILE] = manifests.write(draft, adapter.version, results)
    rows = {
        "Version": adapter.version,
        "Method": summary.kind_of(adapter),
        "Rank": draft.rank,
        "Targets": ", ".join(draft.targets),
        "Trained on": training and (training.scheme or "weights that were not quantised"),
        "Digest": draft.digest,
        "Base": base.repository and f"{base.repository}@{base.revision}",
        "Base fingerprint": base.fingerprint,
        "Parents": ", ".join(parent.reference or parent.digest for parent in draft.parents),
    }
    library = "adapter-transformers" if adapter.method == "BOTTLENECK" else "peft"
    named = read_object(found.files[folders.CONFIG]).get("base_model_name_or_path")
    private = [base.path, named if isinstance(named, str) and hub.parse(named) is None else None]
    card = cards.parse(privacy.prose(cards.text_of(found.files.get(folders.CARD)), private))
    return _Shipment(
        label=adapter.version or f"adapter {draft.digest[:12]}",
        digest=draft.digest,
        tag=f"v{version.number}" if version else draft.digest[:12],
        files=files,
        card=card.without(["base_model", *([cards.RESULTS] if draft.origin else [])]),
        facts=cards.Facts(library, base.repository, "adapter", rows, results),
        versions=[version] if version else [],
        draft=draft,
    )


def _of_output(folder: Path, receipt: Receipt, with_undo: bool, workers: Workers) -> _Shipment:
    held = [*receipt.inherited, *receipt.adapters]
    base, card = receipt.base, cards.parse(privacy.prose(cards.text_of(folder / folders.CARD)))
    rows = {
        "Adapters": ", ".join(adapter.version or adapter.digest for adapter in held),
        "Quantisation": receipt.quantized,
        "Fingerprint": receipt.fingerprint,
        "Base": base.repository and f"{base.repository}@{base.revision}",
        "Base fingerprint": base.fingerprint,
    }
    library, relation = _KINDS.get(receipt.command, ("transformers", "finetune"))
    named = {references.match(adapter.version or "") for adapter in receipt.adapters}
    digests = [
        adapter.digest for adapter in receipt.adapters if addresses.in_use() and adapter.version
    ]
    withheld = outputs.withheld(folder, receipt)
    return _Shipment(
        label=f"model {receipt.fingerprint[:12]}",
        digest=receipt.fingerprint,
        tag=receipt.fingerprint[:12],
        files=outputs.parcel(folder, receipt, withheld, with_undo, workers),
        card=cards.Card(card.without(card.entries.keys() - _INHERITED).entries),
        facts=cards.Facts(library, base.repository, relation, rows),
        versions=[found for d in digests for found in stored.with_digest(d) if found in named],
        withheld=withheld,
    )


def _holds(tree: hub.Tree, shipment: _Shipment) -> bool:
    """Whether a commit has these weights, for this base as it was quantised."""
    draft, name = shipment.draft, OWN_FILE if shipment.draft else RECEIPT
    if name not in tree.hashes:
        return False
    path = hub.fetch(tree, name)
    try:
        if draft is None:
            return read_object(path).get("fingerprint") == shipment.digest
        manifest = manifests.read(path.parent)
        training = Training.from_json(read_object(path), name)
    except InputError:
        return False
    return (
        manifest is not None
        and manifest.digest == draft.digest
        and manifest.pin().is_same_as(draft.pin)
        and quantisation_of(training.as_json() if training else {})
        == quantisation_of(draft.training)
    )


def _on_disk(files: parcels.Files, scratch: Path) -> dict[str, Path]:
    paths = {}
    for number, (name, content) in enumerate(files.items()):
        paths[name] = content if isinstance(content, Path) else scratch / str(number)
        if not isinstance(content, Path):
            with paths[name].open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
    return paths


def _notes(shipment: _Shipment, head: hub.Tree, public: bool, tag_is_behind: bool) -> list[str]:
    notes = {
        "The repository was private already, and stays so.": public and head.is_private,
        "The tag stays on the earlier commit of the same weights.": tag_is_behind,
        "Its base is a folder, so the card gives only the fingerprint.": not shipment.facts.base,
        f"Kept here, as no loader needs them: {some(shipment.withheld, 20)}.": shipment.withheld,
    }
    return [note for note, applies in notes.items() if applies]
