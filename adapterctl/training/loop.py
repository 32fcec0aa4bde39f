"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import torch

from adapterctl.errors import AdapterctlError, InputError
from adapterctl.nn.models import lora_layers
from adapterctl.training import resuming
from adapterctl.training.losses import Learner
from adapterctl.training.reporting import Entry, Reporting
from adapterctl.training.resuming import SavedRun
from adapterctl.training.schedule import Schedule
from adapterctl.training.settings import Settings
from adapterctl.training.tokens import Encoded

_LARGEST_GRADIENT = 1.0
_SAVE_SECONDS = 60
_ENTRIES, _FEWEST_STEPS_BETWEEN = 10, 20


@contextmanager
def explained(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (AdapterctlError, OSError):
        raise
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise InputError(
            f"Ran out of memory on {device}.",
            hint="Try --gradient-checkpointing, a lower --batch-size, or --method qlora. "
            "`adapterctl plan train` says what fits.",
        ) from error
    except Exception as error:  # A model's own code can raise anything.
        problem = f"{type(error).__name__}: {error}"
        raise InputError("transformers could not train the model.", [problem]) from error


def optimiser_for(parameters: list[torch.nn.Parameter], paged: bool) -> Any:
    if paged:  # Its state moves to main memory when a long row would fill the device's.
        from bitsandbytes.optim import PagedAdamW

        return PagedAdamW(parameters, weight_decay=0.0)
    return torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)


def take_step(
    learner: Learner, optimiser: Any, rows: list[Encoded], settings: Settings
) -> tuple[float, int]:
    """One update. Returns the rows' summed cross-entropy, and how many tokens were scored.

    Each token weighs the same, so the update does not depend on how the rows are split up.
    """
    tokens = sum(int(sample.scored.sum()) for row in rows for sample in row)
    total = torch.zeros((), device=learner.model.device)
    for start in range(0, len(rows), settings.batch_size):
        samples = [sample for row in rows[start : start + settings.batch_size] for sample in row]
        for loss, kl in learner.losses(samples, with_kl=settings.kl_weight > 0):
            ((loss + settings.kl_weight * kl) / tokens).backward()
            total += loss.detach()
    norm = torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], _LARGEST_GRADIENT)
    optimiser.step()
    optimiser.zero_grad()
    return float(total) if norm.isfinite() else math.nan, tokens


def fit(
    learner: Learner,
    optimiser: Any,
    schedule: Schedule,
    drift: Callable[[], float],
    saved: SavedRun,
    reporting: Reporting,
) -> tuple[list[Entry], int]:
    """Returns the log, and the step that an earlier run had reached."""
    settings, steps = schedule.settings, schedule.steps
    log_every = reporting.log_every or max(math.ceil(steps / _ENTRIES), _FEWEST_STEPS_BETWEEN)
    guarded = explained(learner.model.device)  # As a decorator, it serves any number of calls.
    if state := saved.read():
        guarded(resuming.restore)(optimiser, state)
    state = state or {"step": 0, "log": [], "recent": []}
    done, log, recent = state["step"], [Entry(*entry) for entry in state["log"]], state["recent"]
    dropouts = torch.nn.ModuleList(m.dropout for m in lora_layers(learner.model).values())
    last_saved = time.monotonic()
    for step, rows in itertools.islice(enumerate(schedule.batches(), 1), done, None):
        torch.manual_seed(hash((settings.seed, step)))  # So there is no generator's state to save.
        optimiser.param_groups[0]["lr"] = schedule.learning_rate(step)
        dropouts.train()
        recent.append(guarded(take_step)(learner, optimiser, rows, settings))
        dropouts.eval()
        if not math.isfinite(recent[-1][0]):
            saved.discard()
            raise InputError(f"Training diverged at step {step:,}.", hint="Lower --learning-rate.")
        if step % log_every == 0 or step == steps:
            nats, tokens = map(sum, zip(*recent, strict=True))
            log.append(Entry(step, nats / tokens, guarded(drift)(), tokens))
            recent = []
            if reporting.on_entry:
                reporting.on_entry(log[-1])
        every = reporting.save_every
        if step % every == 0 if every else time.monotonic() - last_saved > _SAVE_SECONDS:
            saved.write(optimiser, step=step, log=list(map(astuple, log)), recent=recent)
            last_saved = time.monotonic()
        if reporting.progress:
            reporting.progress(step, steps)
    return log, done
