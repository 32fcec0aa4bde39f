"""The ``run`` verb."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Unpack

from adapterctl.api import inputs
from adapterctl.api.choices import ModelOptions
from adapterctl.api.subjects import SubjectFinder
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.layout import Role
from adapterctl.errors import InputError, UsageError, io_errors
from adapterctl.evaluation.subjects import Subject, is_causal
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Answer:
    prompt: str
    model: str
    base: str | None  # None for a base itself.
    chat: bool
    text: str


@dataclass(frozen=True, slots=True)
class Generation:
    answers: list[Answer]  # By prompt; then each base, followed by what was made from it.


def run(
    references: Location | Sequence[Location],
    prompt: str | Sequence[str],
    *,
    chat: bool | None = None,
    max_new_tokens: int = 64,
    device: str = "auto",
    trust_remote_code: bool = False,
    **model: Unpack[ModelOptions],
) -> Generation:
    """Generate greedily with each adapter or merged folder, and with its base."""
    given, prompts = inputs.as_list(references), [prompt] if isinstance(prompt, str) else prompt
    if not (given and prompts) or max_new_tokens < 1:
        raise UsageError("Give at least one adapter, one prompt and one new token.")
    if any(text != text.encode(errors="replace").decode() for text in prompts):
        raise UsageError("A prompt is not valid UTF-8.")
    with io_errors(), Workers() as workers, ExitStack() as cleanup:
        finder = SubjectFinder(workers, cleanup, **model)
        families: dict[str, list[Subject]] = {}
        for subject in map(finder.open, dict.fromkeys(given)):
            role = subject.ingredient.adapter.role if subject.ingredient else Role("CAUSAL_LM")
            if not is_causal(subject.checkpoint.config, role):
                raise InputError(f"{subject.label} is not a causal language model.")
            assert subject.base is not None
            families.setdefault(subject.base.key, [subject.base]).append(subject)
        from adapterctl.training.generating import Request, generate

        request = Request(prompts, chat, max_new_tokens)
        written = generate(list(families.values()), request, device, trust_remote_code)
    return Generation(
        [
            Answer(text, s.label, s.base.label if s.base else None, templated, texts[number])
            for number, text in enumerate(prompts)
            for s, templated, texts in written
        ]
    )
