"""A run from its base and examples to its adapter's files. Slow to import."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from adapterctl.adapters.peft_layers import import_bitsandbytes
from adapterctl.checkpoints.architectures import quietly
from adapterctl.data.examples import Example
from adapterctl.documents import Json
from adapterctl.errors import InputError, count
from adapterctl.evaluation.opening import reference_to
from adapterctl.evaluation.subjects import Subject
from adapterctl.runtime import hosting
from adapterctl.runtime.language import LanguageModel
from adapterctl.runtime.scoring import general_text
from adapterctl.training import bases, loop, methods
from adapterctl.training.losses import Drift, Learner, recompute_activations
from adapterctl.training.reporting import Entry, Reporting
from adapterctl.training.resuming import SavedRun
from adapterctl.training.schedule import Schedule
from adapterctl.training.settings import Settings, flag
from adapterctl.training.tokens import Encoder


@dataclass(frozen=True, slots=True)
class Outcome:
    files: dict[str, bytes]
    schedule: Schedule
    parameters: int
    log: list[Entry]
    resumed_from: int
    notes: list[str]


class Session:
    def __init__(self, settings: Settings, device: str, resume: Path, inputs: Json) -> None:
        """``inputs`` has the digests of the base and the data."""
        self.device = hosting.choose_device(device)
        self.settings = replace(settings, dtype=settings.dtype or bases.default_dtype(self.device))
        named = {flag(name): value for name, value in asdict(self.settings).items()}
        self.saved = SavedRun(resume, inputs | named | {"The device": self.device.type})

    def run(
        self,
        base: Subject,
        data: list[Example],
        replay: list[Example],
        reporting: Reporting,
        checkpointing: bool,
        trust_remote_code: bool,
    ) -> Outcome:
        settings, virtual = self.settings, self.settings.virtual_tokens or 0
        self.saved.read()  # To refuse another run's state before the model is loaded.
        with self._training(), ExitStack() as preparing:
            preparing.enter_context(loop.explained(self.device))
            reference = reference_to(base, trust_remote_code)
            model = bases.load(reference, getattr(torch, str(settings.dtype)), self.device)
            tokenizer = hosting.load_tokenizer(base.files, model.config, trust_remote_code)
            language = LanguageModel(
                base.checkpoint.label, Learner(model, None, virtual), tokenizer
            )
            if language.longest is not None and language.longest < 2:
                raise InputError(f"{virtual:,} virtual tokens leave no room for a row.")
            encoder = Encoder(language, settings.max_length)
            rows, notes = encoder.encode(data, settings.skip_long)
            replayed, more_notes = encoder.encode(replay, settings.skip_long)
            schedule = Schedule(settings, rows, replayed)
            if replayed and not schedule.replayed:
                raise InputError(
                    f"A run of {count(schedule.rows, 'row')} is too short to replay any.",
                    hint="Train for longer, or raise --replay-ratio.",
                )

            tokens = (n for row in itertools.cycle(rows) for n in row[0].tokens.tolist())
            opening = torch.tensor(list(itertools.islice(tokens, virtual)))
            torch.manual_seed(settings.seed)
            tuning = methods.tune(model, settings, *_recorded_name(base), opening)
            learner = Learner(model, tuning.runner, virtual)
            if checkpointing:
                recompute_activations(model)
            drift = Drift(learner, general_text(tokenizer, language.longest))
            paged = base.trained_on is not None and self.device.type == "cuda"
            optimiser = loop.optimiser_for(tuning.parameters, paged)
            preparing.close()  # What the caller's own callbacks raise is theirs to catch.
            log, resumed = loop.fit(learner, optimiser, schedule, drift, self.saved, reporting)
            size = sum(parameter.numel() for parameter in tuning.parameters)
            return Outcome(tuning.files(), schedule, size, log, resumed, notes + more_notes)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Leaves the caller's random state as it was."""
        import_bitsandbytes()
        devices = [self.device] if self.device.type == "cuda" else []
        with quietly(), torch.enable_grad(), torch.random.fork_rng(devices):
            yield


def _recorded_name(base: Subject) -> tuple[str, str | None]:
    if repository := base.checkpoint.repository:
        return repository.name, repository.revision
    return str(base.checkpoint.folder.resolve()), None
