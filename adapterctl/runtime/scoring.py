"""Score language models on a user's examples and on general text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch

from adapterctl.data.examples import Example
from adapterctl.errors import InputError
from adapterctl.runtime import batching, onednn

_GENERAL_ROWS, _GENERAL_LENGTH = 6, 128
_BATCH_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Scores:
    loss: float | None  # On the examples' completions and end tokens, in nats per token.
    general: torch.Tensor  # Log-probabilities, (rows, length, vocabulary).

    def divergence(self, other: "Scores") -> float:
        """KL from these to the other's, in nats per token."""
        return float((self.general.exp() * (self.general - other.general)).sum(-1).mean())


def general_text(tokenizer: Any, longest: int | None) -> torch.Tensor:
    """Tokens that no adapter is about, (rows, length)."""
    wanted = _GENERAL_ROWS * _GENERAL_LENGTH
    tokens = manual_tokens(tokenizer, slice(2 * wanted))[:wanted]
    if len(tokens) < wanted:
        raise InputError("Neither the base nor the adapter has a tokenizer to read text with.")
    return tokens.view(_GENERAL_ROWS, -1)[:, :longest]


class Scorer:
    def __init__(self, tokenizer: Any, examples: Sequence[Example], longest: int | None) -> None:
        self._general = general_text(tokenizer, longest)
        self._examples = [_tokenise(tokenizer, example) for example in examples]
        for number, (ids, _) in enumerate(self._examples, 1):
            if longest and len(ids) > longest:
                raise InputError(
                    f"Row {number} has {len(ids):,} tokens; the model takes {longest:,}."
                )
        sequences = {number: ids for number, (ids, _) in enumerate(self._examples) if ids}
        self._batches = list(batching.rows(sequences, _BATCH_TOKENS))

    def score(self, model: Any) -> Scores:
        total, count = 0.0, 0
        for batch in self._batches:
            logits = _logits(model, torch.as_tensor(batch.tokens)).flatten(0, 1)
            for number, places in batch.places.items():
                ids, start = self._examples[number]
                scored, wanted = logits[places[start - 1 : -1]], torch.tensor(ids[start:]).long()
                total += float(torch.nn.functional.cross_entropy(scored, wanted, reduction="sum"))
                count += len(wanted)
        general = _logits(model, self._general).log_softmax(-1)
        return Scores(total / count if count else None, general)


def _logits(model: Any, tokens: torch.Tensor) -> Any:
    with onednn.products(model.device):
        return model(tokens, use_cache=False).logits


def manual_tokens(tokenizer: Any, words: slice) -> torch.Tensor:
    """General text that needs no download: these words of Python's own manual."""
    text = " ".join(" ".join(topics.values()).split()[words])
    return torch.tensor(tokenizer(text)["input_ids"])


def _tokenise(tokenizer: Any, example: Example) -> tuple[list[int], int]:
    """The tokens, and where the scored ones start. Of a conversation, those are its last turn's."""
    if example.messages:
        turns = list(example.messages[:-1])
        found = tokenizer.apply_chat_template(turns, example.tools, add_generation_prompt=True)
    else:
        found = tokenizer(example.prompt)
    prompt = found["input_ids"]
    completion = tokenizer(example.texts[-1], add_special_tokens=False)["input_ids"]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return prompt + completion + end, max(len(prompt), 1)
