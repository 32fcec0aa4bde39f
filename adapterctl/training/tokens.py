"""Turn examples into tokens, and mark the ones that the loss is on.

A prompt is always encoded alone, as a server will encode it. Encoding it together with its answer
could merge tokens across the join, and train on a prompt that the model never meets again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from adapterctl.errors import InputError, count
from adapterctl.runtime.language import TEMPLATE_DATE, LanguageModel
from adapterctl.training.examples import Example

_PASSAGE_WINDOW = 2048
_LISTED = 10


@dataclass(frozen=True, slots=True)
class Sample:
    tokens: NDArray[np.int32]
    scored: NDArray[np.bool_]  # Whether the loss is on each of them. Never on the first.

    @classmethod
    def of(cls, context: list[int], answer: list[int]) -> "Sample":
        tokens = np.array(context + answer, np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(context))


Encoded = list[Sample]
"""A row. It is one sample, unless a chat template rewrites earlier turns as it goes on."""


@dataclass(frozen=True)
class Encoder:
    model: LanguageModel
    max_length: int | None

    def encode(self, examples: list[Example], skip_long: bool) -> tuple[list[Encoded], list[str]]:
        """The rows, and notes on those that are not simply one row each."""
        limit = min(filter(None, (self.max_length, self.model.longest)), default=None)
        rows: list[Encoded] = []
        long, split = [], 0
        window = min(limit or _PASSAGE_WINDOW, self.max_length or _PASSAGE_WINDOW)
        for example in examples:
            if not (example.prompt or example.messages):
                rows += (pieces := self._passage(example.completion, window))
                split += len(pieces) > 1
                continue
            row = self._conversation(example) if example.messages else [self._pair(example)]
            length = max(len(sample.tokens) for sample in row)
            if limit and length > limit:
                long.append(f"{example.where}, has {length:,} tokens.")
            else:
                rows.append(row)
        if long and not (skip_long and rows):
            raise InputError(
                f"{count(len(long), 'row')} can't be taken whole: the limit is {limit:,} tokens.",
                long[:_LISTED],
                "Shorten them, or raise --max-length if you set it. --skip-long leaves them out.",
            )
        notes = [f"Split {count(split, 'long text')} into pieces, and kept all."] * bool(split)
        if long:
            notes.append(f"Left out {count(len(long), 'long row')}, first {long[0]}")
        if examples and not rows:
            raise InputError(f"{examples[0].where}, has no token to learn, and nor has any other.")
        return rows, notes

    def _passage(self, text: str, window: int) -> list[Encoded]:
        tokens = self._ended(self.model.encode(text))
        step = max(window - 1, 1)  # Each piece begins with the last one's final token.
        starts = range(0, len(tokens) - 1, step)
        return [[Sample.of([tokens[at]], tokens[at + 1 : at + 1 + step])] for at in starts]

    def _pair(self, example: Example) -> Sample:
        context = self.model.encode(example.prompt) or self.model.prompt("", 0, "")
        return Sample.of(context, self._answer(example.prompt, example.completion))

    def _conversation(self, example: Example) -> Encoded:
        samples: Encoded = []
        for prompt, answer in self._turns(example):
            sample = Sample.of(self._plain(prompt), self._answer(prompt, answer))
            # Where the last turn is how this one starts, one pass serves for both.
            shared = len(samples[-1].tokens) if samples else 0
            if shared and np.array_equal(samples[-1].tokens, sample.tokens[:shared]):
                sample.scored[:shared] = samples.pop().scored
            samples.append(sample)
        return samples

    def _turns(self, example: Example) -> Iterator[tuple[str, str]]:
        """For each answer, the text that a server would show the model, and what should follow."""
        for at in example.answers:
            prompt, whole = self._render(example, at, True), self._render(example, at + 1, False)
            start = len(commonprefix([prompt, whole]))  # noqa: RUF071 - These are not paths.
            if start < len(prompt):  # The template opens a new turn otherwise than a past one.
                content = example.messages[at]["content"].strip()
                start = whole.rfind(content, start) if content else -1
            if start < 0:
                raise InputError(
                    f"{example.where}: can't find the answer in what the chat template writes.",
                    hint="Give it as a prompt and a completion, spelt out in the model's format.",
                )
            yield prompt, whole[start:]

    def _render(self, example: Example, turns: int, to_answer: bool) -> str:
        if not self.model.tokenizer.chat_template:
            raise InputError(
                f"{example.where}, is a conversation, and {self.model.label} has no chat template.",
                hint="Use an instruction-tuned base, or give a prompt and a completion as text.",
            )
        try:
            text = self.model.tokenizer.apply_chat_template(
                list(example.messages[:turns]),
                tools=example.tools,
                tokenize=False,
                add_generation_prompt=to_answer,
                strftime_now=TEMPLATE_DATE.strftime,  # Or a run resumed tomorrow would differ.
            )
        except Exception as error:  # Templates raise what they like.
            raise InputError(f"{example.where}: the chat template refuses it: {error}") from error
        return str(text)

    def _answer(self, prompt: str, text: str) -> list[int]:
        """Encoded after something, since many tokenizers put a space before a text's start."""
        for anchor in (prompt, "\n", ""):
            before, tokens = self._plain(anchor), self._plain(anchor + text)
            if tokens[: len(before)] == before:
                break
        return self._ended(tokens[len(before) :])

    def _ended(self, tokens: list[int]) -> list[int]:
        """With an end token, and nothing after it. Without one, the model learns never to stop."""
        for at in reversed(range(len(tokens))):
            if tokens[at] in self._ends:
                return tokens[: at + 1]
            if self.model.tokenizer.decode(tokens[at]).strip():
                break
        return [*tokens, self._ends[0]]

    @cached_property
    def _ends(self) -> list[int]:
        """The tokens that stop generation, with the tokenizer's own first."""
        listed = np.ravel(self.model.network.model.generation_config.eos_token_id).tolist()
        ends = [n for n in (self.model.tokenizer.eos_token_id, *listed) if n is not None]
        if not ends:
            raise InputError(f"{self.model.label} has no end token, so it can't learn to stop.")
        return ends

    def _plain(self, text: str) -> list[int]:
        return list(self.model.tokenizer.encode(text, add_special_tokens=False))
