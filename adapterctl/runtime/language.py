"""A network with its tokenizer. Text becomes tokens as it does in lm-eval, so scores agree."""

import datetime
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from adapterctl.documents import Json
from adapterctl.errors import InputError
from adapterctl.parallel import Progress
from adapterctl.runtime.likelihoods import Request
from adapterctl.runtime.networks import Network

_DEFAULT_WINDOW = 2048  # For passages, where a model has no limit of its own.
_NO_LIMIT = 10**9  # Tokenizers without a limit report 1e30.
_GENERATED_AT_A_TIME = 16
# Some chat templates print today's date, and a stored score must hold tomorrow.
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)


@dataclass(frozen=True)
class LanguageModel:
    """Its methods raise InputError, naming ``where``, for text that it can't take whole."""

    label: str
    network: Network
    tokenizer: Any
    progress: Progress | None = None

    @cached_property
    def longest(self) -> int | None:
        names = ("n_positions", "max_position_embeddings", "n_ctx")
        limits = [getattr(self.network.config, name, None) for name in names]
        limit = next((n for n in (*limits, self.tokenizer.model_max_length) if n), _NO_LIMIT)
        return int(limit) - self.network.virtual_tokens if 0 < limit < _NO_LIMIT else None

    @cached_property
    def _start(self) -> tuple[int, str]:
        """The token that stands before text which has no prompt, and its spelling."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return token, self.tokenizer.decode(token)
        raise InputError(f"The tokenizer of {self.label} has neither a start nor an end token.")

    def encode(self, text: str) -> list[int]:
        started = text.startswith(self._start[1])  # By a chat template.
        return list(self.tokenizer.encode(text, add_special_tokens=not started))

    def chat(self, messages: Sequence[Json], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{self.label} has no chat template.", hint="Set chat: false in the suite."
            )
        return str(
            self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                strftime_now=TEMPLATE_DATE.strftime,
            )
        )

    def request(self, prompt: str, ending: str, where: str) -> Request:
        return self.requests(prompt, [ending], where)[0]

    def requests(self, prompt: str, endings: Sequence[str], where: str) -> list[Request]:
        # A prompt's trailing space belongs to the next word's token.
        context = self.encode(prompt.rstrip()) if prompt.strip() else []
        return [self._request(context, prompt, ending, where) for ending in endings]

    def _request(self, context: list[int], prompt: str, ending: str, where: str) -> Request:
        if context:
            whole = context + self.encode(prompt + ending)[len(context) :]
        else:
            context = [self._start[0]]
            whole = self.tokenizer.encode(prompt + ending, add_special_tokens=False)
            whole = whole if whole[:1] == context else context + whole
        if len(whole) == len(context):
            raise InputError(
                f"{where}: {ending[:40]!r} adds no token to its prompt.",
                hint="Start it with a space, or end the prompt earlier.",
            )
        self._require_fit(len(whole) - 1, where)
        return Request(context, whole[len(context) :])

    def windows(self, passage: str, where: str) -> list[Request]:
        """Requests that score each of its tokens once, each with as much context as fits."""
        tokens, width = [self._start[0], *self.encode(passage)], self.longest or _DEFAULT_WINDOW
        if len(tokens) == 1:
            raise InputError(f"{where}: {passage[:40]!r} has no tokens.")
        requests = []
        for start in range(1, len(tokens), width):
            end = min(start + width, len(tokens))
            requests.append(Request(tokens[max(end - width - 1, 0) : start], tokens[start:end]))
        return requests

    def prompt(self, text: str, most_new: int, where: str) -> list[int]:
        tokens = self.encode(text) or [self._start[0]]
        self._require_fit(len(tokens) + most_new, where)
        return tokens

    def _require_fit(self, length: int, where: str) -> None:
        if self.longest and length > self.longest:
            raise InputError(
                f"{where} needs {length:,} tokens, and {self.label} takes {self.longest:,}.",
                hint="Shorten it, or ask for fewer shots or new tokens.",
            )

    def generate(
        self,
        prompts: Sequence[list[int]],
        until: Sequence[str],
        most_new: int,
        at_a_time: int = _GENERATED_AT_A_TIME,
        announce: Callable[[list[int]], None] | None = None,
    ) -> list[str]:
        """The greedy continuations, each cut before the first of ``until``.

        ``announce`` is told which prompts each batch holds, before it runs.
        """
        network = self.network
        texts: dict[int, str] = {}
        # Padding goes on the left here, which only a model that follows masks is blind to.
        pads = network.follows_masks and network.rescaled_beyond == float("inf")
        order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
        for _, group in itertools.groupby(order, lambda n: pads or len(prompts[n])):
            while batch := list(itertools.islice(group, at_a_time)):
                if announce:
                    announce(batch)
                found = self._continue([prompts[n] for n in batch], until, most_new)
                texts.update(zip(batch, found, strict=True))
                if self.progress:
                    self.progress(len(texts), len(prompts))
        return [texts[n] for n in range(len(prompts))]

    def _continue(self, prompts: list[list[int]], until: Sequence[str], most_new: int) -> list[str]:
        model, width = self.network.model, len(prompts[-1])
        ends = model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}

        def text_of(row: list[int]) -> str:
            written = itertools.takewhile(lambda token: token not in ends, row[width:])
            return str(self.tokenizer.decode(list(written), skip_special_tokens=True))

        def has_stopped(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            found = [any(s in text for s in until) for text in map(text_of, tokens.tolist())]
            return torch.tensor(found, device=tokens.device)

        pad = min(ends, default=self._start[0])
        tokens = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        output = self.network.runner.generate(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            do_sample=False,
            num_beams=1,
            max_new_tokens=most_new,
            eos_token_id=sorted(ends) or None,
            pad_token_id=pad,
            stopping_criteria=transformers.StoppingCriteriaList([has_stopped] if until else []),
        )
        texts = [text_of(row) for row in output.tolist()]
        return [min((text.partition(s)[0] for s in until), key=len, default=text) for text in texts]
