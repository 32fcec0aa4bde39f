"""The ``train`` verb."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from adapterctl.adapters import provenance
from adapterctl.adapters.reading import read_adapter
from adapterctl.api import inputs, registering
from adapterctl.api.promotion import open_suite
from adapterctl.api.registry import Registry
from adapterctl.api.subjects import SubjectFinder
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.layout import Role
from adapterctl.data import examples
from adapterctl.data.examples import Example
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, UsageError, count, io_errors
from adapterctl.evaluation import suites
from adapterctl.evaluation.subjects import Subject, is_causal
from adapterctl.outputs.receipts import BaseRecord, Receipt
from adapterctl.outputs.staging import Stage, staged
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded
from adapterctl.registry import references
from adapterctl.training import overlap
from adapterctl.training.reporting import Entry, Reporting
from adapterctl.training.settings import Settings, TrainingOptions

if TYPE_CHECKING:
    from adapterctl.training.session import Outcome

_LISTED = 20


@dataclass(frozen=True, slots=True)
class Trained:
    output: str
    digest: str
    version: str | None  # As NAME:NUMBER, when it was registered.
    method: str
    trained_on: Scheme | None
    parameters: int
    steps: int
    rows: int
    replayed: int
    resumed_from: int
    loss: float
    kl: float
    log: list[Entry]
    settings: Json
    notes: list[str]


def train(
    base: Location,
    data: Location,
    output: Location,
    *,
    replay: Location | None = None,
    suite: Location | Sequence[Location] | None = None,
    register: str | None = None,
    gradient_checkpointing: bool = False,
    log_every: int | None = None,
    save_every: int | None = None,
    restart: bool = False,
    force: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
    on_entry: Callable[[Entry], None] | None = None,
    progress: Progress | None = None,
    **settings: Unpack[TrainingOptions],
) -> Trained:
    """Train an adapter on one device.

    After a kill, the same call goes on from the last saved step, to the same result.
    """
    asked = Settings(**settings).completed(replays=replay is not None)
    if any(every is not None and every < 1 for every in (log_every, save_every)):
        raise UsageError("--log-every and --save-every must be at least 1.")
    paths = [expanded(path) for path in (data, replay) if path is not None]
    folder = expanded(output)
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        gates = _suites(inputs.as_list(suite), register)
        rows = examples.read_examples(paths[0], asked.chat)
        replayed = examples.read_examples(paths[1], asked.chat) if paths[1:] else []
        notes = _check_overlap(rows, replayed, gates)
        subject = _open_base(SubjectFinder(workers, cleanup, base=base), asked)
        digests = {"data": examples.digest(rows), "replay": replayed and examples.digest(replayed)}

        with staged(folder, [*subject.checkpoint.paths, *paths], 0, force) as stage:
            from adapterctl.training.session import Session

            target = Path(os.path.realpath(folder))
            identity = {f"The digest of --{name}": value for name, value in digests.items()}
            identity["The base's digest"] = subject.key
            resume = target.with_name(f".{target.name}.adapterctl-resume")
            session = Session(asked, device, resume, identity)
            if restart:
                session.saved.discard()
            reporting = Reporting(log_every, save_every, on_entry, progress)
            outcome = session.run(
                subject, rows, replayed, reporting, gradient_checkpointing, trust_remote_code
            )
            recorded = {k: v for k, v in (digests | asdict(session.settings)).items() if v}
            recorded["seed"] = asked.seed
            plain = any(row.prompt for row in rows) and not any(row.messages for row in rows)
            digest = _write(stage, subject, outcome, recorded, plain, workers)
        session.saved.discard()
    schedule = outcome.schedule
    result = Trained(
        output=os.fspath(output),
        digest=digest,
        version=None,
        method=asked.method,
        trained_on=subject.trained_on,
        parameters=outcome.parameters,
        steps=schedule.steps,
        rows=schedule.rows - schedule.replayed,
        replayed=schedule.replayed,
        resumed_from=outcome.resumed_from,
        loss=outcome.log[-1].loss,
        kl=outcome.log[-1].kl,
        log=outcome.log,
        settings=recorded,
        notes=notes + outcome.notes,
    )
    return replace(result, version=_register(folder, register, recorded)) if register else result


def _suites(given: list[Location], name: str | None) -> list[suites.Suite]:
    """The default one, those given, and those that guard the aliases of ``name``."""
    if name is not None:
        references.check_name(name)
        guards = [rule for rule in Registry().protect() if rule.name in (None, name)]
        given = [*given, *(f"{name}@{rule.alias}" for rule in guards if rule.suite_digest)]
    return [open_suite(location) for location in (suites.DEFAULT, *given)]


def _check_overlap(
    rows: list[Example], replayed: list[Example], gates: list[suites.Suite]
) -> list[str]:
    if found := overlap.overlaps(replayed, gates):
        raise InputError(
            f"The gate's own items are in {count(len(found), 'row')} of the replay data.",
            found[:_LISTED],
            "Delete those rows. Replaying them would hide the forgetting that the gate looks for.",
        )
    found = overlap.overlaps(rows, gates)
    warning = f"The gate will flatter it: its items are in {count(len(found), 'row')} of the data."
    return [f"{warning} {found[0]}"] if found else []


def _open_base(finder: SubjectFinder, settings: Settings) -> Subject:
    base = finder.open(None)
    if not is_causal(base.checkpoint.config, Role("CAUSAL_LM")):
        raise InputError(f"{base.label} is not a causal language model.")
    if base.trained_on and base.trained_on.kind == "int8":
        raise InputError(
            f"{base.checkpoint.label} is stored in int8, which `train` does not take.",
            hint="Give its 16-bit original, with --method qlora to save memory.",
        )
    quantises = settings.method == "qlora" and not base.trained_on
    return replace(base, trained_on=Scheme()) if quantises else base


def _write(
    stage: Stage, base: Subject, outcome: "Outcome", settings: Json, plain: bool, workers: Workers
) -> str:
    """Returns the adapter's digest, from reading it back."""
    for name, content in outcome.files.items():
        stage.put(name, content)
    adapter = read_adapter(stage.folder, workers)
    if adapter.problems:
        raise InputError("Training did not give a usable adapter.", adapter.problems)
    training = provenance.Training(base.trained_on, "train", plain_prompts=plain)
    stage.put(provenance.OWN_FILE, render({"digest": adapter.digest} | training.as_json()))
    record = BaseRecord.of(base.fingerprint, base.checkpoint.repository)
    results = {"digest": adapter.digest, "log": list(map(asdict, outcome.log))}
    stage.seal(
        Receipt.of_files(
            "train",
            record,
            stage.digests,
            settings=settings,
            trained_on=base.trained_on,
            results=results,
        )
    )
    return adapter.digest


def _register(folder: Path, name: str, settings: Json) -> str:
    tags = {
        f"train.{key}": ",".join(value) if isinstance(value, list) else str(value)
        for key, value in settings.items()
    }
    return registering.register(folder, name, tags=tags).reference
