"""Turn examples into tokens, and mark the ones that the loss is on.

A prompt is always encoded alone, as a server will encode it. Encoding it together with its answer
could merge tokens across the join, and train on a prompt that the model never meets again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from adapterctl.data.examples import Example
from adapterctl.errors import InputError, count
from adapterctl.runtime.language import TEMPLATE_DATE, LanguageModel

_PASSAGE_WINDOW = 2048
_LISTED = 10
_USUAL_ROLES = ("system", "user", "assistant", "tool", "ipython")
_STAND_IN = "\0"  # For an answer, to see what a template writes after one.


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


def _extend(row: Encoded, sample: Sample) -> None:
    """Where the last turn is how this one starts, one pass serves for both."""
    shared = len(row[-1].tokens) if row else 0
    if shared and np.array_equal(row[-1].tokens, sample.tokens[:shared]):
        sample.scored[:shared] = row.pop().scored
    row.append(sample)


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
            row: Encoded = []
            for sample in (
                self._conversation(example) if example.messages else [self._pair(example)]
            ):
                if limit and len(sample.tokens) > limit:
                    long.append(f"{example.where}, reaches {len(sample.tokens):,} tokens.")
                    break
                _extend(row, sample)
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

    def _conversation(self, example: Example) -> Iterator[Sample]:
        """Each answer, after the text that a server would show the model."""
        for before, at in pairwise((0, *example.answers)):
            prompt, whole = self._render(example, at, True), self._render(example, at + 1, False)
            for message in example.messages[before:at]:  # Templates skip roles that they lack.
                if message["role"] not in _USUAL_ROLES and message["content"].strip() not in prompt:
                    raise InputError(
                        f"{example.where}: the chat template leaves out {message['role']!r} turns.",
                        hint="Use the roles system, user, assistant and tool.",
                    )
            start = len(commonprefix([prompt, whole]))  # noqa: RUF071 - These are not paths.
            if start < len(prompt):  # The template opens a new turn otherwise than a past one.
                start = self._find_answer(example, at, whole, start)
            yield Sample.of(self._plain(prompt), self._answer(prompt, whole[start:]))

    def _find_answer(self, example: Example, at: int, whole: str, earliest: int) -> int:
        """A short answer, such as "d", may also be in what closes a turn, such as <|im_end|>."""
        *asked, answer = example.messages[: at + 1]
        blanked = replace(example, messages=(*asked, answer | {"content": _STAND_IN}))
        closing = self._render(blanked, at + 1, False).rpartition(_STAND_IN)[2]
        content = answer["content"].strip()
        if not content or (start := whole.removesuffix(closing).rfind(content, earliest)) < 0:
            raise InputError(
                f"{example.where}: can't find the answer in what the chat template writes.",
                hint="Give it as a prompt and a completion, spelt out in the model's format.",
            )
        return start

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
